#include "profiler/report/summary.h"

#include <set>

#include "profiler/report/text.h"

namespace taper::detail::profiling {
namespace {

using profiler::Event;
using profiler::Origin;

// A table under construction, whose rows are found by their text fields.
class RowTable {
 public:
  // Returns the row with the same text fields as `row_key`, which is added if there is none.
  SummaryRow& operator[](const SummaryRow& row_key) {
    const auto [entry, is_new] = indices_.try_emplace(
        {row_key.name, row_key.fused_ops, row_key.source, row_key.shapes, row_key.modules}, rows_.size());
    if (is_new) rows_.push_back(row_key);
    return rows_[entry->second];
  }
  std::vector<SummaryRow> in_order() && { return std::move(rows_); }
  std::vector<SummaryRow> sorted(double SummaryRow::* time) && {
    std::ranges::stable_sort(rows_, std::greater(), time);
    return std::move(rows_);
  }

 private:
  std::vector<SummaryRow> rows_;
  std::map<std::tuple<std::string, std::string, std::string, std::string, std::vector<std::string>>, size_t>
      indices_;
};

void add_cost(SummaryRow& row, const Event& sum, double share) {
  row.flops += sum.flops * share;
  row.bytes += sum.bytes * share;
  row.least_time += sum.least_time * share;
  row.counted_time += sum.counted_time * share;
}

void add_events(SummaryRow& row, const Event& sum, double per_run) {
  row.calls += static_cast<double>(sum.count) * per_run;
  row.self_time += sum.self_cpu_time_total * per_run;
  row.total_time += sum.cpu_time_total * per_run;
  add_cost(row, sum, per_run);
}

// Divides the time of some events among their modules and source lines. A module's total includes its
// submodules.
void charge_origins(const Event& sum, double per_run, RowTable& modules, RowTable& sources) {
  constexpr size_t kMaxModuleDepth = 64;
  std::map<std::string, double> lines;
  std::set<std::string> called;
  for (const Origin& origin : sum.description->origins) {
    const double share = origin.share * per_run;
    if (!origin.source.empty()) lines[origin.source] += share;
    // Visit each prefix of the module's path, such as "a", "a.b" and "a.b.c".
    for (size_t end = 0, depth = 0; end != std::string::npos; ++depth) {
      end = depth < kMaxModuleDepth ? origin.module.find('.', end + 1) : std::string::npos;
      SummaryRow& row =
          modules[{origin.module.empty() ? "(the model itself)" : origin.module.substr(0, end)}];
      row.total_time += sum.self_cpu_time_total * share;
      if (end == std::string::npos) row.self_time += sum.self_cpu_time_total * share;
      if (called.insert(row.name).second) row.calls += static_cast<double>(sum.count) * per_run;
      add_cost(row, sum, share);
    }
  }
  for (const auto& [line, share] : lines) {
    SummaryRow& row = sources[{line}];
    row.calls += static_cast<double>(sum.count) * per_run;
    row.self_time += sum.self_cpu_time_total * share;
    row.total_time = row.self_time;
    add_cost(row, sum, share);
  }
}

// Finds the peak of memory use, and the allocations that were alive then.
void find_peak(const Timeline& timeline, Summary& summary) {
  const auto& all = timeline.allocations;
  const auto peak = std::ranges::max_element(all, {}, &profiler::Allocation::total);
  if (peak == all.end()) return;
  summary.peak_bytes = peak->total;
  summary.peak_time = peak->time;
  // Walk back from the peak until its bytes are accounted for. Earlier cycles are not reached, because each
  // cycle's total starts at 0.
  std::set<int64_t> released;
  std::map<std::tuple<std::string, std::string, std::string>, LiveAllocations> groups;
  int64_t found = 0;
  for (auto at = peak + 1; at != all.begin() && found < peak->total;) {
    --at;
    if (at->bytes < 0) released.insert(at->address);
    if (at->bytes < 0 || released.erase(at->address) > 0) continue;
    const Event* owner = &timeline.events[at->event];
    while (is_nested_op(timeline.events, *owner)) owner = &timeline.events[owner->parent];
    const EventInfo& info = info_of(*owner);
    const Origin* origin = costliest_origin(info);
    const LiveAllocations row_key{SummaryRow{grouping_name(info), fused_operators(info)}.label(),
                                  origin ? origin->module : "", join(info.output_shapes, " ")};
    LiveAllocations& group =
        groups.try_emplace({row_key.name, row_key.module, row_key.shapes}, row_key).first->second;
    ++group.count;
    group.bytes += at->bytes;
    found += at->bytes;
  }
  for (auto& [key, group] : groups) summary.alive_at_peak.push_back(std::move(group));
  std::ranges::stable_sort(summary.alive_at_peak, std::greater(), &LiveAllocations::bytes);
}

std::vector<Comparison::Change> changes_of(const std::vector<SummaryRow>& before,
                                           const std::vector<SummaryRow>& after) {
  std::map<std::string, Comparison::Change> by_name;
  for (const SummaryRow& row : before) by_name[row.label()].before += row.self_time;
  for (const SummaryRow& row : after) by_name[row.label()].after += row.self_time;
  std::vector<Comparison::Change> changes;
  for (const auto& [name, change] : by_name) {
    if (change.before > 0 || change.after > 0) changes.push_back({name, change.before, change.after});
  }
  std::ranges::stable_sort(changes, std::greater(),
                           [](const auto& c) { return std::abs(c.after - c.before); });
  return changes;
}

// Sums the events that have the same description, keeping forward and backward work apart. The self time of a
// nested operator or of a device's event goes to its caller. With `on_gpu`, device times replace CPU times.
std::vector<Event> sum_events(const Timeline& timeline, bool on_gpu) {
  std::vector<Event> sums;
  std::map<std::pair<const void*, bool>, size_t> indices;
  std::vector<size_t> sum_of;  // For each event, the index of its sum.
  for (Event event : timeline.events) {
    if (on_gpu) {
      event.self_cpu_time_total = event.self_device_time_total;
      event.cpu_time_total = event.device_time_total;
    }
    if (is_nested_op(timeline.events, event) ||
        (event.description->kind == Kind::device && event.parent >= 0)) {
      const size_t parent_sum = sum_of[event.parent];
      sums[parent_sum].self_cpu_time_total += event.self_cpu_time_total;
      sum_of.push_back(parent_sum);
      continue;
    }
    const auto [entry, is_new] =
        indices.try_emplace({event.description.get(), event.forward >= 0}, sums.size());
    if (is_new) {
      sums.push_back(event);
    } else {
      accumulate(sums[entry->second], event);
    }
    sum_of.push_back(entry->second);
  }
  return sums;
}

}  // namespace

Summary summarize(const Timeline& timeline, const std::string& title) {
  const bool on_gpu =
      std::ranges::any_of(timeline.events, [](const Event& e) { return e.device_time_total > 0; });
  const int64_t steps =
      std::ranges::count_if(timeline.events, [](const Event& e) { return is_step(*e.description); });
  Summary summary;
  summary.title = title;
  summary.runs = std::max<int64_t>(steps, 1);
  const double per_run = 1 / static_cast<double>(summary.runs);
  summary.wall_time = timeline.wall_time * per_run;
  summary.on_gpu = on_gpu;
  summary.dropped = timeline.events.dropped;
  if (!on_gpu) summary.roofline = timeline.roofline;
  RowTable operators;
  RowTable modules;
  RowTable sources;
  RowTable kernels;
  for (const Event& sum : sum_events(timeline, on_gpu)) {
    const EventInfo& info = info_of(sum);
    if (info.kind == Kind::allocation || info.kind == Kind::device) continue;
    summary.self_time += sum.self_cpu_time_total * per_run;
    SummaryRow row_key{grouping_name(info), fused_operators(info)};
    if (sum.forward >= 0 && info.kind != Kind::backward)
      row_key.fused_ops += row_key.fused_ops.empty() ? "backward" : ", backward";
    add_events(operators[row_key], sum, per_run);
    charge_origins(sum, per_run, modules, sources);
    if (info.kind != Kind::kernel && sum.counted_time == 0) continue;
    if (const Origin* costliest = costliest_origin(info)) {
      row_key.source = costliest->source;
      row_key.modules = {costliest->module};
    }
    for (const Origin& origin : info.origins) {
      if (std::ranges::count(row_key.modules, origin.module) == 0) row_key.modules.push_back(origin.module);
    }
    std::erase(row_key.modules, "");
    row_key.shapes = shapes_of(info);
    add_events(kernels[row_key], sum, per_run);
  }
  summary.operators = std::move(operators).sorted(&SummaryRow::self_time);
  summary.modules = std::move(modules).in_order();
  summary.sources = std::move(sources).sorted(&SummaryRow::self_time);
  summary.kernels = std::move(kernels).sorted(&SummaryRow::total_time);
  find_peak(timeline, summary);
  if (!on_gpu) summary.advice = advise(timeline, summary);
  return summary;
}

Comparison compare(const Summary& before, const Summary& after) {
  return {before.title,
          after.title,
          {"a run", before.wall_time, after.wall_time},
          changes_of(before.operators, after.operators),
          changes_of(before.modules, after.modules)};
}

}  // namespace taper::detail::profiling
