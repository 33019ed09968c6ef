// The per-thread buffers into which events are recorded. Adding an event never fails: an event that exceeds
// the budget is dropped and counted.
#pragma once

#include <deque>
#include <unordered_map>

#include "profiler/event_info.h"

namespace taper::detail::profiling {

// Returns the time in nanoseconds, on the clock that all records use.
int64_t now();

// One event or one allocation, in the compact form in which it is recorded.
struct Record {
  // The values of `info` for memory records. A claim attributes memory that is already allocated to the event
  // that first writes it.
  static constexpr uint32_t kAllocation = UINT32_MAX;
  static constexpr uint32_t kClaim = kAllocation - 1;
  static constexpr int64_t kOpen = INT64_MAX;  // The `end` of an event that has not ended.

  int64_t start;
  int64_t end;  // For a memory record, the number of bytes, which is negative for a release.
  // A backward node's sequence number, an allocation's address, or the index of the record that launched a
  // device's event.
  int64_t tag;
  uint32_t info;  // An index into ThreadLog::infos.
  int32_t stream = 0;
};

// What one thread has recorded.
struct ThreadLog {
  int64_t thread = 0;
  std::string thread_name;
  // Apart from a device's events, the records are in order of their start times, which are all different.
  std::deque<Record> records;
  std::vector<std::shared_ptr<const EventInfo>> infos;
  // Each backward node's sequence number, with the index of the record that created the node.
  std::vector<std::pair<int64_t, uint32_t>> backward_nodes;
};

// How much more a profile may keep. Once either budget is spent, nothing more is recorded.
struct RecordingBudget {
  int64_t events = 0;
  int64_t info_bytes = int64_t{64} << 20;
};

// Everything that was recorded in one stretch, without a pause.
struct Recording {
  int64_t start = 0;
  int64_t end = 0;  // If the budget ran out, this is when it did.
  std::vector<ThreadLog> logs;
  std::array<int64_t, kKinds> dropped = {};  // The number of dropped events, by Kind.
  int64_t dropped_time = 0;                  // How long the recording went on after the budget ran out.
  int64_t idle_time = 0;                     // The length of the empty recordings that followed this one.
};

// Calls `prepare`, installs the hooks and returns the recording's id. Only one recording may be open at a
// time. In the child of a fork, the parent's recording is closed and empty.
uint32_t open_recording(const RecordingBudget& budget, ProfilerHooks& profiler_hooks,
                        FunctionRef<void()> prepare);
// Removes the hooks, returns the logs, and sets `budget` to what remains.
Recording close_recording(uint32_t recording, RecordingBudget& budget);

// Describes an event lazily. `key` appends bytes that are equal only for equal EventInfos, and `make` is
// called only for a key that this thread has not seen.
struct EventInfoFactory {
  FunctionRef<void(std::string&)> key;
  FunctionRef<EventInfo()> make;
};

// Returns the mark to pass to end_event(). The mark is empty if nothing is being recorded or the budget is
// spent.
Mark begin_event(Kind kind, const EventInfoFactory& info, int64_t tag = -1) noexcept;
Mark begin_event(Kind kind, std::string_view name, int64_t tag = -1) noexcept;
void end_event(const Mark& mark) noexcept;
// Replaces an event's description, once more is known about the event.
void set_event_info(const Mark& mark, const EventInfoFactory& info) noexcept;
// Notes that the event `creator` created the backward node with that sequence number.
void add_backward_node(const Mark& creator, int64_t sequence) noexcept;
// Records an allocation, or a release if `bytes` is negative.
void add_allocation(const void* address, int64_t bytes, bool is_claim = false) noexcept;
// Records work on a device. Its back end gives the times on the clock of now(). Any thread may call this.
void add_device_event(const Mark& launcher, std::string_view name, int device, int stream, int64_t start,
                      int64_t end) noexcept;

// A device's back end sets this to a function that adds its outstanding events. It is called before a
// recording closes.
extern constinit std::atomic<void (*)()> finish_device_events;

}  // namespace taper::detail::profiling
