#include "profiler/summary.h"

#include <set>

#include "profiler/text.h"

namespace taper::detail::profiling {
namespace {

using profiler::Event;
using profiler::Origin;

class Rows {
 public:
  Row& operator[](const Row& like) {
    const auto [entry, is_new] =
        indices_.try_emplace({like.name, like.fuses, like.source, like.shapes, like.modules}, rows_.size());
    if (is_new) rows_.push_back(like);
    return rows_[entry->second];
  }
  std::vector<Row> in_order() && { return std::move(rows_); }
  std::vector<Row> sorted(double Row::* time) && {
    std::ranges::stable_sort(rows_, std::greater(), time);
    return std::move(rows_);
  }

 private:
  std::vector<Row> rows_;
  std::map<std::tuple<std::string, std::string, std::string, std::string, std::vector<std::string>>, size_t>
      indices_;
};

void add_share(Row& row, const Event& sum, double share) {
  row.flops += sum.flops * share;
  row.bytes += sum.bytes * share;
  row.least_time += sum.least_time * share;
  row.counted_time += sum.counted_time * share;
}

void add_whole(Row& row, const Event& sum, double per_run) {
  row.calls += static_cast<double>(sum.count) * per_run;
  row.self_time += sum.self_cpu_time_total * per_run;
  row.total_time += sum.cpu_time_total * per_run;
  add_share(row, sum, per_run);
}

// A module's totals include those inside it.
void charge_origins(const Event& sum, double per_run, Rows& modules, Rows& sources) {
  constexpr size_t kDeepest = 64;
  std::map<std::string, double> lines;
  std::set<std::string> called;
  for (const Origin& origin : sum.description->origins) {
    const double share = origin.share * per_run;
    if (!origin.source.empty()) lines[origin.source] += share;
    for (size_t end = 0, depth = 0; end != std::string::npos; ++depth) {
      end = depth < kDeepest ? origin.module.find('.', end + 1) : std::string::npos;
      Row& row = modules[{origin.module.empty() ? "(the model itself)" : origin.module.substr(0, end)}];
      row.total_time += sum.self_cpu_time_total * share;
      if (end == std::string::npos) row.self_time += sum.self_cpu_time_total * share;
      if (called.insert(row.name).second) row.calls += static_cast<double>(sum.count) * per_run;
      add_share(row, sum, share);
    }
  }
  for (const auto& [line, share] : lines) {
    Row& row = sources[{line}];
    row.calls += static_cast<double>(sum.count) * per_run;
    row.total_time = row.self_time += sum.self_cpu_time_total * share;
    add_share(row, sum, share);
  }
}

void find_peak(const Timeline& timeline, Summary& summary) {
  const auto& all = timeline.allocations;
  const auto peak = std::ranges::max_element(all, {}, &profiler::Allocation::total);
  if (peak == all.end()) return;
  summary.peak_bytes = peak->total;
  summary.peak_time = peak->time;
  // Back from the peak, until that much is accounted for. Each cycle counts from 0.
  std::set<int64_t> released;
  std::map<std::tuple<std::string, std::string, std::string>, Holding> groups;
  int64_t found = 0;
  for (auto at = peak + 1; at != all.begin() && found < peak->total;) {
    if ((--at)->bytes < 0) released.insert(at->address);
    if (at->bytes < 0 || released.erase(at->address) > 0) continue;
    const Event* owner = &timeline.events[at->event];
    while (is_inner(timeline.events, *owner)) owner = &timeline.events[owner->parent];
    const Site& site = site_of(*owner);
    const Origin* origin = costliest_origin(site);
    const Holding like{Row{key_of(site), fused_operators(site)}.label(), origin ? origin->module : "",
                       join(site.output_shapes, " ")};
    Holding& group = groups.try_emplace({like.name, like.module, like.shapes}, like).first->second;
    ++group.count;
    group.bytes += at->bytes;
    found += at->bytes;
  }
  for (auto& [key, group] : groups) summary.alive_at_peak.push_back(std::move(group));
  std::ranges::stable_sort(summary.alive_at_peak, std::greater(), &Holding::bytes);
}

std::vector<Comparison::Change> changes_of(const std::vector<Row>& before, const std::vector<Row>& after) {
  std::map<std::string, Comparison::Change> by_name;
  for (const Row& row : before) by_name[row.label()].before += row.self_time;
  for (const Row& row : after) by_name[row.label()].after += row.self_time;
  std::vector<Comparison::Change> changes;
  for (const auto& [name, change] : by_name) {
    if (change.before > 0 || change.after > 0) changes.push_back({name, change.before, change.after});
  }
  std::ranges::stable_sort(changes, std::greater(),
                           [](const auto& c) { return std::abs(c.after - c.before); });
  return changes;
}

}  // namespace

Summary summarize(const Timeline& timeline, const std::string& title) {
  // By site, and by whether the work is backward.
  std::vector<Event> sums;
  std::map<std::pair<const void*, bool>, size_t> indices;
  int64_t steps = 0;
  std::vector<size_t> sum_of;  // By event.
  const bool on_gpu =
      std::ranges::any_of(timeline.events, [](const Event& e) { return e.device_time_total > 0; });
  for (Event event : timeline.events) {
    steps += is_step(*event.description) ? 1 : 0;
    if (on_gpu) {
      event.self_cpu_time_total = event.self_device_time_total;
      event.cpu_time_total = event.device_time_total;
    }
    if (is_inner(timeline.events, event) || (event.description->kind == Kind::device && event.parent >= 0)) {
      sums[sum_of.emplace_back(size_t{sum_of[event.parent]})].self_cpu_time_total +=
          event.self_cpu_time_total;
      continue;
    }
    const auto [entry, is_new] =
        indices.try_emplace({event.description.get(), event.forward >= 0}, sums.size());
    is_new ? sums.push_back(event) : accumulate(sums[entry->second], event);
    sum_of.push_back(entry->second);
  }
  Summary summary;
  summary.title = title;
  summary.runs = std::max<int64_t>(steps, 1);
  const double per_run = 1 / static_cast<double>(summary.runs);
  summary.wall_time = timeline.wall_time * per_run;
  summary.on_gpu = on_gpu;
  summary.dropped = timeline.events.dropped;
  if (!on_gpu) summary.ceilings = timeline.ceilings;
  Rows operators, modules, sources, kernels;
  for (const Event& sum : sums) {
    const Site& site = site_of(sum);
    if (site.kind == Kind::allocation || site.kind == Kind::device) continue;
    summary.self_time += sum.self_cpu_time_total * per_run;
    Row like{key_of(site), fused_operators(site)};
    if (sum.forward >= 0 && site.kind != Kind::backward)
      like.fuses += like.fuses.empty() ? "backward" : ", backward";
    add_whole(operators[like], sum, per_run);
    charge_origins(sum, per_run, modules, sources);
    if (site.kind != Kind::kernel && sum.counted_time == 0) continue;
    if (const Origin* costliest = costliest_origin(site)) {
      like.source = costliest->source;
      like.modules = {costliest->module};
    }
    for (const Origin& origin : site.origins) {
      if (std::ranges::count(like.modules, origin.module) == 0) like.modules.push_back(origin.module);
    }
    std::erase(like.modules, "");
    like.shapes = shapes_of(site);
    add_whole(kernels[like], sum, per_run);
  }
  summary.operators = std::move(operators).sorted(&Row::self_time);
  summary.modules = std::move(modules).in_order();
  summary.sources = std::move(sources).sorted(&Row::self_time);
  summary.kernels = std::move(kernels).sorted(&Row::total_time);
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
