#include "profiler/timeline.h"

#include "profiler/report/text.h"

namespace taper::detail::profiling {
namespace {

using profiler::Allocation;
using profiler::Event;

constexpr size_t kMaxStackDepth = 64;

class TimelineBuilder {
 public:
  explicit TimelineBuilder(Timeline& out) : out_(out), events_(out.events) {}

  void add(const Recording& recording) {
    std::vector<MemoryChange> changes;
    for (const ThreadLog& log : recording.logs) add(log, recording.end, changes);
    std::ranges::stable_sort(changes, {}, [](const MemoryChange& change) { return change.allocation.time; });
    add_allocations(changes);
  }

  void finish() {
    link_backward_work();
    if (out_.options.stacks) add_python_stacks();
    compute_totals();
  }

 private:
  struct MemoryChange {
    Allocation allocation;
    bool is_claim;
  };
  // An event that encloses the current record.
  struct OpenSpan {
    int64_t event, start, end;
  };

  double time_of(int64_t clock) const { return static_cast<double>(clock - out_.origin) / 1e3; }
  static double length_of(int64_t start, int64_t end) { return static_cast<double>(end - start) / 1e3; }
  Kind kind_of(int64_t event) const { return events_[event].description->kind; }

  // Turns one thread's records into events, and collects its memory records in `changes`. An event that is
  // still open ends at `limit`.
  void add(const ThreadLog& log, int64_t limit, std::vector<MemoryChange>& changes) {
    out_.thread_names[log.thread] = log.thread_name;
    std::vector<int64_t> event_of_record(log.records.size(), -1);  // The index of each record's event.
    std::vector<OpenSpan> open;
    for (size_t i = 0; i < log.records.size(); ++i) {
      const Record& record = log.records[i];
      const bool is_memory = record.info >= Record::kClaim;
      const Kind kind = is_memory ? Kind::allocation : log.infos[record.info]->kind;
      while (kind != Kind::device && !open.empty() && open.back().end < record.start) open.pop_back();
      if (is_memory) {
        changes.push_back({{time_of(record.start), record.end, 0, open.empty() ? -1 : open.back().event,
                            log.thread, record.tag},
                           record.info == Record::kClaim});
        continue;
      }
      event_of_record[i] = std::ssize(events_);
      Event event{
        .description = log.infos[record.info], .start = time_of(record.start), .thread = log.thread};
      if (kind == Kind::device) {
        event.thread = record.stream;
        event.parent = event_of_record[record.tag];
        event.self_device_time_total = length_of(record.start, record.end);
      } else {
        OpenSpan own{event_of_record[i], record.start, std::max(record.start, std::min(record.end, limit))};
        event.is_async = !nest_inside(own, kind, open);
        event.cpu_time_total = length_of(own.start, own.end);
        if (!event.is_async && !open.empty()) event.parent = open.back().event;
        if (!event.is_async) open.push_back(own);
      }
      if (kind == Kind::backward && record.tag >= 0)
        backward_nodes_.emplace_back(event_of_record[i], record.tag);
      events_.push_back(std::move(event));
    }
    for (const auto& [sequence, record] : log.backward_nodes) creators_[sequence] = event_of_record[record];
  }

  // Makes a new event nest inside the open ones. User ranges need not nest with each other, nor with the
  // Python calls that open and close them. So an open Python call that the event would outlast is cut short.
  // If the event would outlast another kind of parent, it is cut short itself, unless it is a range: then
  // this returns false, and the range becomes asynchronous.
  bool nest_inside(OpenSpan& own, Kind kind, std::vector<OpenSpan>& open) {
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

  // Adds the allocations and releases, in order of time, with their running total. A release of memory from
  // before the recording is left out. A claim replaces the earlier allocation at its address.
  void add_allocations(std::vector<MemoryChange>& changes) {
    std::unordered_map<int64_t, Allocation*> alive;
    for (auto& [allocation, is_claim] : changes) {
      const auto found = alive.find(allocation.address);
      if (allocation.bytes < 0) {
        if (found == alive.end()) {
          allocation.bytes = 0;
        } else {
          alive.erase(found);
        }
        continue;
      }
      if (is_claim && found != alive.end()) found->second->bytes = 0;
      alive[allocation.address] = &allocation;
    }
    int64_t total = 0;
    for (auto& [allocation, is_claim] : changes) {
      if (allocation.bytes == 0) continue;
      total += allocation.bytes;
      allocation.total = total;
      if (allocation.event < 0) {
        allocation.event = std::ssize(events_);
        events_.push_back({.description = unowned_, .start = allocation.time, .thread = allocation.thread});
      }
      events_[allocation.event].self_cpu_memory_usage += allocation.bytes;
      out_.allocations.push_back(allocation);
    }
  }

  // Links each backward node, and the events inside it, to the forward event that created the node. If that
  // event is a whole program, each backward kernel is linked to the forward kernel with the same source info.
  void link_backward_work() {
    if (backward_nodes_.empty()) return;
    for (const auto& [event, sequence] : backward_nodes_) {
      const auto creator = creators_.find(sequence);
      if (creator == creators_.end()) continue;
      int64_t& forward = events_[event].forward;
      forward = creator->second;
      while (is_nested_op(events_, events_[forward])) forward = events_[forward].parent;
    }
    // The first kernel for each parent event and source info.
    std::map<std::pair<int64_t, const SourceInfo*>, int64_t> kernels;
    for (int64_t i = 0; i < std::ssize(events_); ++i) {
      const EventInfo& info = info_of(events_[i]);
      if (info.kind != Kind::kernel || !info.sources) continue;
      for (const auto& source : *info.sources) kernels.try_emplace({events_[i].parent, source.get()}, i);
    }
    for (Event& event : events_) {
      const EventInfo& info = info_of(event);
      if (event.parent < 0 || info.kind == Kind::backward) continue;
      event.forward = events_[event.parent].forward;
      if (info.kind != Kind::kernel || !info.sources) continue;
      const auto found =
          kernels.find({event.forward, (*info.sources)[costliest_origin(info) - info.origins.data()].get()});
      if (found != kernels.end()) event.forward = found->second;
    }
  }

  // Appends the Python calls around each event to its stack, after any frames that the model recorded. Events
  // with the same description and the same callers share the new description.
  void add_python_stacks() {
    struct Frame {
      const EventInfo* call;
      int64_t caller;
    };
    std::vector<Frame> frames;
    std::map<std::pair<const EventInfo*, int64_t>, int64_t> frame_indices;
    std::map<std::pair<const EventInfo*, int64_t>, std::shared_ptr<const EventInfo>> infos;
    std::vector<int64_t> frame_in(events_.size(), -1);
    for (size_t i = 0; i < events_.size(); ++i) {
      const EventInfo& info = info_of(events_[i]);
      const int64_t caller_frame = events_[i].parent < 0 ? -1 : frame_in[events_[i].parent];
      frame_in[i] = caller_frame;
      if (info.kind == Kind::python) {
        const auto [entry, is_new] = frame_indices.try_emplace({&info, caller_frame}, std::ssize(frames));
        if (is_new) frames.push_back({&info, caller_frame});
        frame_in[i] = entry->second;
      } else if (caller_frame >= 0) {
        std::shared_ptr<const EventInfo>& known = infos[{&info, caller_frame}];
        if (!known) {
          EventInfo extended = info;
          for (int64_t at = caller_frame; at >= 0 && extended.stack.size() < kMaxStackDepth;
               at = frames[at].caller)
            extended.stack.push_back(frames[at].call->name);
          known = std::make_shared<const EventInfo>(std::move(extended));
        }
        events_[i].description = known;
      }
    }
  }

  // Computes self times and totals. Children come after their parents, so one pass from the end suffices.
  void compute_totals() {
    for (size_t i = events_.size(); i-- > 0;) {
      Event& event = events_[i];
      event.self_cpu_time_total =
          event.is_async ? 0 : std::max(event.self_cpu_time_total + event.cpu_time_total, 0.0);
      event.device_time_total += event.self_device_time_total;
      event.cpu_memory_usage += event.self_cpu_memory_usage;
      if (const OpCost& cost = info_of(event).cost; out_.roofline && (cost.flops > 0 || cost.bytes > 0)) {
        event.flops += static_cast<double>(cost.flops);
        event.bytes += static_cast<double>(cost.bytes);
        event.least_time += out_.roofline->least_time(cost);
      }
      if (is_nested_op(events_, event)) {
        for (const auto field : {&Event::flops, &Event::bytes, &Event::least_time})
          events_[event.parent].*field += std::exchange(event.*field, 0);
      }
      if (event.least_time > 0) event.counted_time = event.cpu_time_total;
      // The roofline is the CPU's, so it says nothing of work on a GPU.
      if (event.least_time > 0 && event.device_time_total > 0) {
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
  // The event of each backward node, with the node's sequence number.
  std::vector<std::pair<int64_t, int64_t>> backward_nodes_;
  // The forward event that created each node, by sequence number.
  std::unordered_map<int64_t, int64_t> creators_;
  // Describes an allocation that happened outside any event.
  std::shared_ptr<const EventInfo> unowned_ =
      std::make_shared<const EventInfo>(EventInfo{{Kind::allocation, "[memory]"}});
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

Timeline build_timeline(std::span<const Recording> recordings, const RecordingOptions& options, int threads) {
  Timeline timeline;
  timeline.options = options;
  if (options.cost) timeline.roofline = machine_roofline(threads);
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
        "record fewer steps.",
        show_time(timeline.wall_time), show_time(dropped_time), join(counts));
  }
  return timeline;
}

}  // namespace taper::detail::profiling
