#include "profiler/log.h"

#include <chrono>
#include <mutex>

#include "base/platform/process.h"
#include "base/platform/threads.h"

namespace taper::detail::profiling {
namespace {

// One thread's buffer. Only that thread begins events in it, but any thread may end them, and the thread that
// closes the recording takes the log. Slots are never freed, so a mark that outlives its recording is safe to
// use.
struct Slot {
  std::mutex mutex;
  uint32_t recording = 0;
  int64_t latest = 0;
  ThreadLog log;
  std::unordered_map<std::string, uint32_t> infos;  // Indices into log.infos, by key.
  std::string key;                                  // Reused, so that building a key seldom allocates.

  // Returns a time later than any in the log, so that the nesting of events is clear however coarse the clock
  // is.
  int64_t tick() {
    latest = std::max(now(), latest + 1);
    return latest;
  }
};

struct SlotPool {
  std::mutex mutex;
  std::vector<Slot*> all;
  size_t used = 0;  // How many slots the open recording has handed out.
  int64_t start = 0;
};

// The state of the open recording, which all threads share. A thread changes the budgets and the counts only
// under the lock of the pool or of a slot, after it has seen there that its recording is still open. Closing
// takes all those locks, so a thread that is late cannot touch the next recording.
constinit std::atomic<uint32_t> open_recording_id{0};  // 0 if none is open.
constinit uint32_t recording_count = 0;
constinit std::atomic<int64_t> event_budget{0};
constinit std::atomic<int64_t> info_budget{0};
constinit std::atomic<int64_t> full_since{0};  // When the budget ran out, or 0.
constinit std::array<std::atomic<int64_t>, kKinds> dropped{};
constinit thread_local Mark own_slot;

SlotPool*& slot_pool() {
  // The child of a fork starts with a new pool, because a thread of the parent may have held any of the
  // locks.
  static SlotPool* current = [] {
    const auto start_afresh = [] {
      active_profiler_hooks = nullptr;
      profiler_reads_arguments = false;
      open_recording_id = 0;
      slot_pool() = new SlotPool;
    };
    platform::add_fork_handlers({.in_child = start_afresh});
    return new SlotPool;
  }();
  return current;
}

void mark_budget_spent() {
  int64_t never = 0;
  full_since.compare_exchange_strong(never, now());
  event_budget = 0;
}

// Takes one event from the budget, and returns false if there is none left.
bool take_from_budget() {
  if (event_budget.load(std::memory_order_relaxed) > 0 &&
      event_budget.fetch_sub(1, std::memory_order_relaxed) > 0)
    return true;
  if (full_since.load(std::memory_order_relaxed) == 0) mark_budget_spent();
  return false;
}

// Calls body(slot) under the slot's lock, if the mark belongs to the open recording. Running out of memory
// counts as running out of budget.
template <class Body>
void with_slot(const Mark& mark, Body body) noexcept {
  if (!mark.log || mark.recording != open_recording_id.load(std::memory_order_acquire)) return;
  auto& slot = *static_cast<Slot*>(mark.log);
  const std::lock_guard lock(slot.mutex);
  try {
    if (slot.recording == mark.recording) body(slot);
  } catch (const std::exception&) {
    mark_budget_spent();
  }
}

void count_dropped(Kind kind) { dropped[static_cast<size_t>(kind)].fetch_add(1, std::memory_order_relaxed); }

// Makes the pool's next slot this thread's own, and returns false if memory runs out. The caller holds the
// pool's lock.
bool take_next_slot(SlotPool& pool, uint32_t recording) noexcept try {
  pool.all.reserve(pool.used + 1);
  if (pool.used == pool.all.size()) pool.all.push_back(new Slot);
  Slot& slot = *pool.all[pool.used++];
  const std::lock_guard own(slot.mutex);
  slot.recording = recording;
  slot.log.thread = platform::thread_id();
  slot.log.thread_name = platform::thread_name();
  own_slot = {&slot, recording};
  info_budget -= 4096;  // The slot's own cost, which bounds the memory of a program with very many threads.
  return true;
} catch (const std::exception&) {
  return false;
}

// Gives this thread a slot in the recording, unless the recording is closed or full. If it is full, the event
// of that kind counts as dropped.
bool claim_slot(uint32_t recording, Kind kind) noexcept {
  SlotPool& pool = *slot_pool();
  const std::lock_guard lock(pool.mutex);
  if (open_recording_id != recording) return false;
  if (event_budget > 0 && take_next_slot(pool, recording)) return true;
  mark_budget_spent();
  count_dropped(kind);
  return false;
}

// Calls body(slot) to add one record to the mark's log, or counts the record as dropped.
template <class Body>
void add_to_slot(const Mark& mark, Kind kind, Body body) noexcept {
  with_slot(mark, [&](Slot& slot) {
    try {
      if (take_from_budget()) return body(slot);
    } catch (const std::exception&) {
      mark_budget_spent();
    }
    count_dropped(kind);
  });
}

// The same for this thread's log.
template <class Body>
void add_record(Kind kind, Body body) noexcept {
  const uint32_t recording = open_recording_id.load(std::memory_order_acquire);
  if (recording == 0) return;
  if (own_slot.recording == recording || claim_slot(recording, kind)) add_to_slot(own_slot, kind, body);
}

// Estimates the memory that an EventInfo takes.
int64_t size_of(const EventInfo& info) {
  size_t bytes =
      sizeof info + 128 + info.name.size() + info.fused.size() +
      (info.input_shapes.size() + info.output_shapes.size()) * (sizeof(Shape) + sizeof(std::string));
  for (const auto& [op, module, source, share] : info.origins) bytes += 160 + module.size() + source.size();
  for (const std::string& frame : info.stack) bytes += 48 + frame.size();
  return static_cast<int64_t>(bytes);
}

// Returns the index of the description in the slot's log, and adds the description if it is new.
uint32_t intern_info(Slot& slot, const EventInfoFactory& factory) {
  slot.key.clear();
  factory.key(slot.key);
  if (const auto found = slot.infos.find(slot.key); found != slot.infos.end()) return found->second;
  const auto info = std::make_shared<const EventInfo>(factory.make());
  info_budget -= size_of(*info) + std::ssize(slot.key);
  if (info_budget < 0) mark_budget_spent();
  slot.log.infos.push_back(info);
  const auto index = static_cast<uint32_t>(slot.log.infos.size() - 1);
  slot.infos[slot.key] = index;
  return index;
}

uint32_t intern_info(Slot& slot, Kind kind, std::string_view name, int device = 0) {
  const auto key = [&](std::string& bytes) {
    bytes += static_cast<char>(kind);
    bytes += static_cast<char>(device);
    bytes += name;
  };
  return intern_info(slot, {key, [&] { return EventInfo{{kind, std::string(name)}, {}, {}, device}; }});
}

template <class Index>
Mark begin_with(Kind kind, int64_t tag, Index index) noexcept {
  Mark mark;
  add_record(kind, [&](Slot& slot) {
    const uint32_t info = index(slot);
    slot.log.records.push_back({slot.tick(), Record::kOpen, tag, info});
    mark = {&slot, slot.recording, static_cast<uint32_t>(slot.log.records.size() - 1)};
  });
  return mark;
}

}  // namespace

int64_t now() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

uint32_t open_recording(const RecordingBudget& budget, ProfilerHooks& profiler_hooks,
                        FunctionRef<void()> prepare) {
  SlotPool& pool = *slot_pool();
  const std::lock_guard lock(pool.mutex);
  check(open_recording_id == 0,
        "another profile is recording, and it sees every thread. Stop that one first");
  prepare();
  pool.start = now();
  const bool is_full = budget.events <= 0 || budget.info_bytes <= 0;
  event_budget = is_full ? 0 : budget.events;
  info_budget = budget.info_bytes;
  full_since = is_full ? pool.start : 0;
  for (auto& count : dropped) count = 0;
  open_recording_id = ++recording_count;
  active_profiler_hooks = &profiler_hooks;
  return recording_count;
}

constinit std::atomic<void (*)()> finish_device_events{nullptr};

Recording close_recording(uint32_t recording, RecordingBudget& budget) {
  if (void (*finish)() = finish_device_events) finish();
  SlotPool& pool = *slot_pool();
  const std::lock_guard lock(pool.mutex);
  Recording result;
  if (open_recording_id != recording) return result;
  active_profiler_hooks = nullptr;
  profiler_reads_arguments = false;
  open_recording_id = 0;
  const size_t used = std::exchange(pool.used, 0);
  for (Slot* slot : std::span(pool.all).first(used)) {
    const std::lock_guard own(slot->mutex);
    slot->recording = 0;
    slot->infos = decltype(slot->infos)();
    result.logs.push_back(std::exchange(slot->log, ThreadLog()));
  }
  const int64_t end = now();
  result.start = pool.start;
  result.end = full_since != 0 ? full_since.load() : end;
  result.dropped_time = end - result.end;
  std::ranges::copy(dropped, result.dropped.begin());
  budget = {event_budget, info_budget};
  return result;
}

Mark begin_event(Kind kind, const EventInfoFactory& info, int64_t tag) noexcept {
  return begin_with(kind, tag, [&](Slot& slot) { return intern_info(slot, info); });
}

Mark begin_event(Kind kind, std::string_view name, int64_t tag) noexcept {
  return begin_with(kind, tag, [&](Slot& slot) { return intern_info(slot, kind, name); });
}

void end_event(const Mark& mark) noexcept {
  with_slot(mark, [&](Slot& slot) { slot.log.records[mark.index].end = slot.tick(); });
}

void set_event_info(const Mark& mark, const EventInfoFactory& info) noexcept {
  with_slot(mark, [&](Slot& slot) { slot.log.records[mark.index].info = intern_info(slot, info); });
}

void add_backward_node(const Mark& creator, int64_t sequence) noexcept {
  with_slot(creator, [&](Slot& slot) {
    // An event seldom creates more than one node, so only the nodes beyond that rate are charged to the
    // budget.
    auto& nodes = slot.log.backward_nodes;
    if (nodes.size() < slot.log.records.size() || take_from_budget())
      nodes.emplace_back(sequence, creator.index);
  });
}

void add_allocation(const void* address, int64_t bytes, bool is_claim) noexcept {
  add_record(Kind::allocation, [&](Slot& slot) {
    slot.log.records.push_back({slot.tick(), bytes, reinterpret_cast<int64_t>(address),
                                is_claim ? Record::kClaim : Record::kAllocation});
  });
}

void add_device_event(const Mark& launcher, std::string_view name, int device, int stream, int64_t start,
                      int64_t end) noexcept {
  if (!launcher.log) {
    // The launch was dropped, or lay outside any event.
    const std::lock_guard lock(slot_pool()->mutex);
    if (open_recording_id != 0) count_dropped(Kind::device);
    return;
  }
  add_to_slot(launcher, Kind::device, [&](Slot& slot) {
    slot.log.records.push_back(
        {start, std::max(start, end), launcher.index, intern_info(slot, Kind::device, name, device), stream});
  });
}

}  // namespace taper::detail::profiling

namespace taper::profiler {

RecordFunction::RecordFunction(std::string_view name)
    : mark_(detail::profiling::begin_event(Kind::range, name)) {}

void RecordFunction::end() { detail::profiling::end_event(std::exchange(mark_, {})); }

}  // namespace taper::profiler
