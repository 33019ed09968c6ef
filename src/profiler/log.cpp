#include "profiler/log.h"

#include <chrono>
#include <mutex>

#include "base/platform/process.h"
#include "base/platform/threads.h"

namespace taper::detail::profiling {
namespace {

// Only its own thread adds to one, but any may end an event in it, and the one that closes the recording
// takes its log. Slots are never freed, so a mark that outlives its recording is safe to use.
struct Slot {
  std::mutex mutex;
  uint32_t recording = 0;
  int64_t latest = 0;
  Log log;
  std::unordered_map<std::string, uint32_t> sites;
  std::string key;

  // No two times in a log are equal, so events nest without doubt however coarse the clock is.
  int64_t tick() { return latest = std::max(now(), latest + 1); }
};

struct Slots {
  std::mutex mutex;
  std::vector<Slot*> all;
  size_t used = 0;
  int64_t start = 0;
};

// The state of the one recording, which every thread must see.
constinit std::atomic<uint32_t> open_one{0};
constinit uint32_t recordings = 0;
constinit std::atomic<int64_t> event_room{0}, site_room{0}, full_since{0};
constinit std::array<std::atomic<int64_t>, kKinds> dropped{};
constinit thread_local Mark own_slot;

Slots*& slots() {
  // The child of a fork starts afresh, as a thread that it lacks may have held any lock.
  static Slots* current = [] {
    const auto start_afresh = [] {
      active_profiler_hooks = nullptr;
      profiler_reads_arguments = false;
      open_one = 0;
      slots() = new Slots;
    };
    platform::add_fork_handlers({.in_child = start_afresh});
    return new Slots;
  }();
  return current;
}

void run_out() {
  int64_t never = 0;
  full_since.compare_exchange_strong(never, now());
  event_room = 0;
}

bool take_room() {
  if (event_room.load(std::memory_order_relaxed) > 0 &&
      event_room.fetch_sub(1, std::memory_order_relaxed) > 0)
    return true;
  if (full_since.load(std::memory_order_relaxed) == 0) run_out();
  return false;
}

// Calls body(slot) under its lock, if the mark is of the open recording.
template <class Body>
void with_slot(const Mark& mark, Body body) noexcept {
  if (!mark.log || mark.recording != open_one.load(std::memory_order_acquire)) return;
  auto& slot = *static_cast<Slot*>(mark.log);
  const std::lock_guard lock(slot.mutex);
  try {
    if (slot.recording == mark.recording) body(slot);
  } catch (const std::exception&) {
    run_out();
  }
}

void claim_slot(uint32_t recording) noexcept try {
  Slots& pool = *slots();
  const std::lock_guard lock(pool.mutex);
  if (open_one != recording) return;
  pool.all.reserve(pool.used + 1);
  if (pool.used == pool.all.size()) pool.all.push_back(new Slot);
  Slot& slot = *pool.all[pool.used++];
  const std::lock_guard own(slot.mutex);
  slot.recording = recording;
  slot.log.thread = platform::thread_id();
  slot.log.thread_name = platform::thread_name();
  own_slot = {&slot, recording};
  site_room -= 4096;
} catch (const std::exception&) {
  run_out();
}

// Calls body(slot) to add one record to this thread's log.
template <class Body>
void add_record(Kind kind, Body body) noexcept {
  const uint32_t recording = open_one.load(std::memory_order_acquire);
  if (recording == 0) return;
  bool is_added = false;
  if (take_room()) {
    if (own_slot.recording != recording) claim_slot(recording);
    with_slot(own_slot, [&](Slot& slot) {
      body(slot);
      is_added = true;
    });
  }
  // Otherwise the recording has just been closed.
  if (!is_added && full_since != 0)
    dropped[static_cast<size_t>(kind)].fetch_add(1, std::memory_order_relaxed);
}

int64_t size_of(const Site& site) {
  size_t bytes =
      sizeof site + 128 + site.name.size() + site.fused.size() +
      (site.input_shapes.size() + site.output_shapes.size()) * (sizeof(Shape) + sizeof(std::string));
  for (const auto& [op, module, source, share] : site.origins) bytes += 160 + module.size() + source.size();
  for (const std::string& frame : site.stack) bytes += 48 + frame.size();
  return static_cast<int64_t>(bytes);
}

uint32_t index_of(Slot& slot, const SiteName& name) {
  slot.key.clear();
  name.key(slot.key);
  if (const auto found = slot.sites.find(slot.key); found != slot.sites.end()) return found->second;
  const auto site = std::make_shared<const Site>(name.make());
  site_room -= size_of(*site) + std::ssize(slot.key);
  if (site_room < 0) run_out();
  slot.log.sites.push_back(site);
  return slot.sites[slot.key] = static_cast<uint32_t>(slot.log.sites.size() - 1);
}

uint32_t index_of(Slot& slot, Kind kind, std::string_view name, int device = 0) {
  const auto key = [&](std::string& bytes) {
    ((bytes += static_cast<char>(kind)) += static_cast<char>(device)) += name;
  };
  return index_of(slot, {key, [&] { return Site{{kind, std::string(name)}, {}, {}, device}; }});
}

template <class Index>
Mark begin_with(Kind kind, int64_t tag, Index index) noexcept {
  Mark mark;
  add_record(kind, [&](Slot& slot) {
    const uint32_t site = index(slot);
    slot.log.records.push_back({slot.tick(), Record::kOpen, tag, site});
    mark = {&slot, slot.recording, static_cast<uint32_t>(slot.log.records.size() - 1)};
  });
  return mark;
}

}  // namespace

int64_t now() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

uint32_t open_recording(const Room& room, ProfilerHooks& profiler_hooks, FunctionRef<void()> prepare) {
  Slots& pool = *slots();
  const std::lock_guard lock(pool.mutex);
  check(open_one == 0, "another profile is recording, and it sees every thread. Stop that one first");
  prepare();
  pool.start = now();
  const bool is_full = room.events <= 0 || room.site_bytes <= 0;
  event_room = is_full ? 0 : room.events;
  site_room = room.site_bytes;
  full_since = is_full ? pool.start : 0;
  for (auto& count : dropped) count = 0;
  open_one = ++recordings;
  active_profiler_hooks = &profiler_hooks;
  return recordings;
}

constinit std::atomic<void (*)()> finish_device_events{nullptr};

Recording close_recording(uint32_t recording, Room& room) {
  if (void (*finish)() = finish_device_events) finish();
  Slots& pool = *slots();
  const std::lock_guard lock(pool.mutex);
  Recording made;
  if (open_one != recording) return made;
  active_profiler_hooks = nullptr;
  profiler_reads_arguments = false;
  open_one = 0;
  const size_t used = std::exchange(pool.used, 0);
  for (Slot* slot : std::span(pool.all).first(used)) {
    const std::lock_guard own(slot->mutex);
    slot->recording = 0;
    slot->sites = decltype(slot->sites)();
    made.logs.push_back(std::exchange(slot->log, Log()));
  }
  const int64_t end = now();
  made.start = pool.start;
  made.end = full_since != 0 ? full_since.load() : end;
  made.dropped_time = end - made.end;
  std::ranges::copy(dropped, made.dropped.begin());
  room = {event_room, site_room};
  return made;
}

Mark begin_event(Kind kind, const SiteName& site, int64_t tag) noexcept {
  return begin_with(kind, tag, [&](Slot& slot) { return index_of(slot, site); });
}

Mark begin_event(Kind kind, std::string_view name, int64_t tag) noexcept {
  return begin_with(kind, tag, [&](Slot& slot) { return index_of(slot, kind, name); });
}

void end_event(const Mark& mark) noexcept {
  with_slot(mark, [&](Slot& slot) { slot.log.records[mark.index].end = slot.tick(); });
}

void set_site(const Mark& mark, const SiteName& site) noexcept {
  with_slot(mark, [&](Slot& slot) { slot.log.records[mark.index].site = index_of(slot, site); });
}

void add_step(const Mark& maker, int64_t sequence) noexcept {
  with_slot(maker, [&](Slot& slot) {
    // An event seldom makes more than one, so only the others take up room.
    auto& steps = slot.log.steps;
    if (steps.size() < slot.log.records.size() || take_room()) steps.emplace_back(sequence, maker.index);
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
  bool is_added = false;
  with_slot(launcher, [&](Slot& slot) {
    if (!take_room()) return;
    slot.log.records.push_back(
        {start, std::max(start, end), launcher.index, index_of(slot, Kind::device, name, device), stream});
    is_added = true;
  });
  if (!is_added) ++dropped[static_cast<size_t>(Kind::device)];
}

}  // namespace taper::detail::profiling

namespace taper::profiler {

RecordFunction::RecordFunction(std::string_view name)
    : mark_(detail::profiling::begin_event(Kind::range, name)) {}

void RecordFunction::end() { detail::profiling::end_event(std::exchange(mark_, {})); }

}  // namespace taper::profiler
