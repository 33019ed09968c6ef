#include "profiler/timeline.h"

#include "profiler/text.h"

namespace taper::detail::profiling {
namespace {

using profiler::Allocation;
using profiler::Event;

constexpr size_t kDeepestStack = 64;

class TimelineBuilder {
 public:
  explicit TimelineBuilder(Timeline& out) : out_(out), events_(out.events) {}

  void add(const Recording& recording) {
    std::vector<Change> changes;
    for (const Log& log : recording.logs) add(log, recording.end, changes);
    std::ranges::stable_sort(changes, {}, [](const Change& change) { return change.allocation.time; });
    add_allocations(changes);
  }

  void finish() {
    link_backward_work();
    if (out_.detail.stacks) add_python_stacks();
    add_up();
  }

 private:
  struct Change {
    Allocation allocation;
    bool is_claim;
  };
  struct Open {
    int64_t event, start, end;
  };

  double time_of(int64_t clock) const { return static_cast<double>(clock - out_.origin) / 1e3; }
  static double length_of(int64_t start, int64_t end) { return static_cast<double>(end - start) / 1e3; }
  Kind kind_of(int64_t event) const { return events_[event].description->kind; }

  void add(const Log& log, int64_t limit, std::vector<Change>& changes) {
    out_.thread_names[log.thread] = log.thread_name;
    std::vector<int64_t> made(log.records.size(), -1);
    std::vector<Open> open;
    for (size_t i = 0; i < log.records.size(); ++i) {
      const Record& record = log.records[i];
      const bool is_memory = record.site >= Record::kClaim;
      const Kind kind = is_memory ? Kind::allocation : log.sites[record.site]->kind;
      while (kind != Kind::device && !open.empty() && open.back().end < record.start) open.pop_back();
      if (is_memory) {
        changes.push_back({{time_of(record.start), record.end, 0, open.empty() ? -1 : open.back().event,
                            log.thread, record.tag},
                           record.site == Record::kClaim});
        continue;
      }
      made[i] = std::ssize(events_);
      Event event{
        .description = log.sites[record.site], .start = time_of(record.start), .thread = log.thread};
      if (kind == Kind::device) {
        event.thread = record.stream;
        event.parent = made[record.tag];
        event.self_device_time_total = length_of(record.start, record.end);
      } else {
        Open own{made[i], record.start, std::max(record.start, std::min(record.end, limit))};
        event.is_async = !fit(own, kind, open);
        event.cpu_time_total = length_of(own.start, own.end);
        if (!event.is_async && !open.empty()) event.parent = open.back().event;
        if (!event.is_async) open.push_back(own);
      }
      if (kind == Kind::backward && record.tag >= 0) backward_steps_.emplace_back(made[i], record.tag);
      events_.push_back(std::move(event));
    }
    for (const auto& [sequence, record] : log.steps) makers_[sequence] = made[record];
  }

  // Ranges need not nest with each other, nor with the Python calls that open and close them. A call gives
  // way to a range. It returns false for a range that must stand apart.
  bool fit(Open& own, Kind kind, std::vector<Open>& open) {
    size_t kept = open.size();
    while (kind != Kind::python && kept > 0 && open[kept - 1].end < own.end &&
           kind_of(open[kept - 1].event) == Kind::python)
      --kept;
    if (kept > 0 && open[kept - 1].end < own.end) {
      if (kind == Kind::range) return false;
      own.end = open[kept - 1].end;
    }
    for (; open.size() > kept; open.pop_back())
      events_[open.back().event].cpu_time_total = length_of(open.back().start, own.start - 1);
    return true;
  }

  // What was allocated before the recording is not known, so its release is left out.
  void add_allocations(std::vector<Change>& changes) {
    std::unordered_map<int64_t, Allocation*> alive;
    for (auto& [allocation, is_claim] : changes) {
      const auto found = alive.find(allocation.address);
      if (allocation.bytes < 0) {
        found == alive.end() ? void(allocation.bytes = 0) : void(alive.erase(found));
        continue;
      }
      if (is_claim && found != alive.end()) found->second->bytes = 0;
      alive[allocation.address] = &allocation;
    }
    int64_t total = 0;
    for (auto& [allocation, is_claim] : changes) {
      if (allocation.bytes == 0) continue;
      allocation.total = total += allocation.bytes;
      if (allocation.event < 0) {
        allocation.event = std::ssize(events_);
        events_.push_back({.description = unowned_, .start = allocation.time, .thread = allocation.thread});
      }
      events_[allocation.event].self_cpu_memory_usage += allocation.bytes;
      out_.allocations.push_back(allocation);
    }
  }

  // A backward step belongs to the event that made it. Where that is a whole program, each kernel inside
  // belongs to the forward kernel that has its place in the model.
  void link_backward_work() {
    if (backward_steps_.empty()) return;
    for (const auto& [event, sequence] : backward_steps_) {
      const auto maker = makers_.find(sequence);
      if (maker == makers_.end()) continue;
      int64_t& forward = events_[event].forward = maker->second;
      while (is_inner(events_, events_[forward])) forward = events_[forward].parent;
    }
    std::map<std::pair<int64_t, const SourceInfo*>, int64_t> kernels;  // By parent and place, the first.
    for (int64_t i = 0; i < std::ssize(events_); ++i) {
      const Site& site = site_of(events_[i]);
      if (site.kind != Kind::kernel || !site.places) continue;
      for (const auto& place : *site.places) kernels.try_emplace({events_[i].parent, place.get()}, i);
    }
    for (Event& event : events_) {
      const Site& site = site_of(event);
      if (event.parent < 0 || site.kind == Kind::backward) continue;
      event.forward = events_[event.parent].forward;
      if (site.kind != Kind::kernel || !site.places) continue;
      const auto found =
          kernels.find({event.forward, (*site.places)[costliest_origin(site) - site.origins.data()].get()});
      if (found != kernels.end()) event.forward = found->second;
    }
  }

  // After any frames that the model records come those of the Python calls around the event.
  void add_python_stacks() {
    struct Frame {
      const Site* call;
      int64_t caller;
    };
    std::vector<Frame> frames;
    std::map<std::pair<const Site*, int64_t>, int64_t> frame_indices;
    std::map<std::pair<const Site*, int64_t>, std::shared_ptr<const Site>> sites;
    std::vector<int64_t> frame_in(events_.size(), -1);
    for (size_t i = 0; i < events_.size(); ++i) {
      const Site& site = site_of(events_[i]);
      const int64_t around = frame_in[i] = events_[i].parent < 0 ? -1 : frame_in[events_[i].parent];
      if (site.kind == Kind::python) {
        const auto [entry, is_new] = frame_indices.try_emplace({&site, around}, std::ssize(frames));
        if (is_new) frames.push_back({&site, around});
        frame_in[i] = entry->second;
      } else if (around >= 0) {
        std::shared_ptr<const Site>& known = sites[{&site, around}];
        if (!known) {
          Site made = site;
          for (int64_t at = around; at >= 0 && made.stack.size() < kDeepestStack; at = frames[at].caller)
            made.stack.push_back(frames[at].call->name);
          known = std::make_shared<const Site>(std::move(made));
        }
        events_[i].description = known;
      }
    }
  }

  void add_up() {
    for (size_t i = events_.size(); i-- > 0;) {
      Event& event = events_[i];
      event.self_cpu_time_total =
          event.is_async ? 0 : std::max(event.self_cpu_time_total + event.cpu_time_total, 0.0);
      event.device_time_total += event.self_device_time_total;
      event.cpu_memory_usage += event.self_cpu_memory_usage;
      if (const Work& work = site_of(event).work; out_.ceilings && (work.flops > 0 || work.bytes > 0)) {
        event.flops += static_cast<double>(work.flops);
        event.bytes += static_cast<double>(work.bytes);
        event.least_time += out_.ceilings->least_time(work);
      }
      for (const auto field : {&Event::flops, &Event::bytes, &Event::least_time}) {
        if (is_inner(events_, event)) events_[event.parent].*field += std::exchange(event.*field, 0);
      }
      if (event.least_time > 0) event.counted_time = event.cpu_time_total;
      if (event.least_time > 0 && event.device_time_total > 0)  // A GPU's limits are not known.
      {
        event.least_time = 0;
        event.counted_time = event.device_time_total;
      }
      if (event.parent < 0) continue;
      Event& parent = events_[event.parent];
      parent.self_cpu_time_total -= event.cpu_time_total;
      parent.device_time_total += event.device_time_total;
      parent.cpu_memory_usage += event.cpu_memory_usage;
    }
  }

  Timeline& out_;
  profiler::EventList& events_;
  std::vector<std::pair<int64_t, int64_t>> backward_steps_;  // An event, and its sequence number.
  std::unordered_map<int64_t, int64_t> makers_;              // Events by sequence number.
  std::shared_ptr<const Site> unowned_ = std::make_shared<const Site>(Site{{Kind::allocation, "[memory]"}});
};

}  // namespace

void accumulate(Event& total, const Event& event) {
  total.count += event.count;
  if (event.parent < 0) total.parent = -1;
  for (const auto field : {&Event::cpu_time_total, &Event::self_cpu_time_total, &Event::device_time_total,
                           &Event::self_device_time_total, &Event::flops, &Event::bytes, &Event::least_time,
                           &Event::counted_time})
    total.*field += event.*field;
  total.cpu_memory_usage += event.cpu_memory_usage;
  total.self_cpu_memory_usage += event.self_cpu_memory_usage;
}

std::string_view name_of(Kind kind) {
  constexpr std::array<std::string_view, kKinds> kNames{
    "operator", "kernel", "program", "compilation", "backward", "range", "python", "allocation", "device"};
  return kNames[static_cast<size_t>(kind)];
}

Timeline build_timeline(std::span<const Recording> recordings, const Detail& detail, int threads) {
  Timeline timeline;
  timeline.detail = detail;
  if (detail.work) timeline.ceilings = machine_ceilings(threads);
  if (!recordings.empty()) timeline.origin = recordings[0].start;
  TimelineBuilder builder(timeline);
  double dropped_time = 0;
  for (const Recording& recording : recordings) {
    builder.add(recording);
    timeline.wall_time += static_cast<double>(recording.end - recording.start + recording.idle_time) / 1e3;
    dropped_time += static_cast<double>(recording.dropped_time) / 1e3;
    for (size_t kind = 0; kind < kKinds; ++kind) timeline.dropped[kind] += recording.dropped[kind];
  }
  builder.finish();
  std::vector<std::string> counts;
  for (size_t kind = 0; kind < kKinds; ++kind) {
    if (timeline.dropped[kind] > 0)
      counts.push_back(format("{} {}", timeline.dropped[kind], name_of(static_cast<Kind>(kind))));
  }
  if (!counts.empty()) {
    timeline.events.dropped = format(
        "The profile was full after {}, and dropped the events of the next {}: {}. Raise max_events, or "
        "record "
        "fewer steps.",
        show_time(timeline.wall_time), show_time(dropped_time), join(counts));
  }
  return timeline;
}

}  // namespace taper::detail::profiling
