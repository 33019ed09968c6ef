// The per-thread buffers that events go into while a profile is recorded. Adding to one never fails: what
// finds no room is counted.
#pragma once

#include <deque>
#include <unordered_map>

#include "profiler/site.h"

namespace taper::detail::profiling {

// In nanoseconds, on the clock of all records.
int64_t now();

struct Record {
  // In place of a site. A claim gives memory that is already allocated to the event that first writes it.
  static constexpr uint32_t kAllocation = UINT32_MAX, kClaim = kAllocation - 1;
  static constexpr int64_t kOpen = INT64_MAX;

  int64_t start;
  int64_t end;  // Or the bytes of an allocation.
  // A backward step's sequence number, an allocation's address, or the record that launched work on a device.
  int64_t tag;
  uint32_t site;
  int32_t stream = 0;
};

struct Log {
  int64_t thread = 0;
  std::string thread_name;
  std::deque<Record> records;  // But for a device's, in the order of their starts, which all differ.
  std::vector<std::shared_ptr<const Site>> sites;
  std::vector<std::pair<int64_t, uint32_t>> steps;  // A sequence number, and the record that made that step.
};

// How much more a profile may keep. Once either is spent, it keeps nothing more.
struct Room {
  int64_t events = 0, site_bytes = int64_t{64} << 20;
};

// What was recorded without a pause.
struct Recording {
  int64_t start = 0, end = 0;  // It ends early if the room ran out.
  std::vector<Log> logs;
  std::array<int64_t, kKinds> dropped = {};
  int64_t dropped_time = 0;
  int64_t idle_time = 0;  // Of the recordings after it in which nothing happened.
};

// One may be open at a time. In the child of a fork, an open one is closed and has nothing.
uint32_t open_recording(const Room& room, ProfilerHooks& profiler_hooks, FunctionRef<void()> prepare);
Recording close_recording(uint32_t recording, Room& room);

// Names a site: `key` is equal only for equal ones, and `make` is called for a new one.
struct SiteName {
  FunctionRef<void(std::string&)> key;
  FunctionRef<Site()> make;
};

// With no recording or no room, the mark is empty.
Mark begin_event(Kind kind, const SiteName& site, int64_t tag = -1) noexcept;
Mark begin_event(Kind kind, std::string_view name, int64_t tag = -1) noexcept;
void end_event(const Mark& mark) noexcept;
void set_site(const Mark& mark, const SiteName& site) noexcept;
void add_step(const Mark& maker, int64_t sequence) noexcept;
void add_allocation(const void* address, int64_t bytes, bool is_claim = false) noexcept;
// For a device's back end, which gives times on the clock of now(). Any thread may call it.
void add_device_event(const Mark& launcher, std::string_view name, int device, int stream, int64_t start,
                      int64_t end) noexcept;

// Its way to add the events that are still running, before a recording closes.
extern constinit std::atomic<void (*)()> finish_device_events;

}  // namespace taper::detail::profiling
