// The profiler's advice. Each rule finds the time that one change could affect, and how much of that time it
// could save at best.
#include "base/platform/host.h"
#include "profiler/report/summary.h"
#include "profiler/report/text.h"

namespace taper::detail::profiling {
namespace {

constexpr size_t kMaxAdvice = 4;
constexpr double kMinSaving = 0.03;  // As a fraction of a run.

// The self time of one run, by the change that could reduce it. The categories may overlap.
struct TimeBreakdown {
  double compiling = 0;
  double outside = 0;  // In user ranges and Python calls.
  double float64 = 0;  // In float64 matmuls.
  // In operators that run outside a plan. Matmuls are left out, because they gain little from a plan.
  double eager = 0;
  double interpreted = 0;
  // In compute-bound float32 kernels with packed weights.
  double linear = 0;
  double convolutions = 0;
  // In memory-bound matmuls with packed weights, and the part of that time which 4-bit weights would save.
  double memory_bound = 0;
  double memory_bound_saving = 0;
  double parallel = 0;  // In kernels that are long enough to gain from more threads.
};

TimeBreakdown break_down_time(const Timeline& timeline, double per_run) {
  TimeBreakdown times;
  for (const profiler::Event& event : timeline.events) {
    const EventInfo& info = info_of(event);
    const OpCost& cost = info.cost;
    const double time = event.self_cpu_time_total * per_run;
    if (info.kind == Kind::compilation) times.compiling += time;
    if (info.kind == Kind::range || info.kind == Kind::python) times.outside += time;
    if ((info.kind == Kind::op || info.kind == Kind::backward) && cost.flops == 0)
      (info.origins.empty() ? times.eager : times.interpreted) += time;
    if (event.counted_time > 100) times.parallel += time;
    if (cost.compute_type == ComputeType::float64) times.float64 += time;
    if (cost.weight_bits == 0 || !timeline.roofline) continue;
    if (timeline.roofline->memory_time(cost) > timeline.roofline->compute_time(cost)) {
      if (cost.weight_bits <= 4) continue;
      const double in_weights = static_cast<double>(cost.cold_bytes) / static_cast<double>(cost.bytes);
      times.memory_bound += time;
      // A 4-bit weight takes about 4.5 bits with its share of the scales.
      times.memory_bound_saving += time * in_weights * (1 - 4.5 / static_cast<double>(cost.weight_bits));
    } else if (cost.compute_type == ComputeType::float32) {
      const bool is_linear = info.name.ends_with("linear") || info.name.ends_with("matmul");
      (is_linear ? times.linear : times.convolutions) += time;
    }
  }
  return times;
}

// Advises on the operator that loses the most time against the roofline, among those below a third of it, and
// names its slowest call.
std::optional<Advice> furthest_from_limit(const Summary& summary) {
  const auto gap = [](const SummaryRow& row) {
    return row.least_time < row.counted_time / 3 ? row.counted_time - row.least_time : 0;
  };
  const auto worst = std::ranges::max_element(summary.operators, {}, gap);
  if (worst == summary.operators.end() || gap(*worst) == 0) return std::nullopt;
  std::string text =
      format("{} runs at {} of the machine's limit, for {} a run.", worst->label(),
             show_percent(worst->least_time / worst->counted_time, 0), show_time(worst->counted_time));
  const SummaryRow& slowest = *std::ranges::find(summary.kernels, worst->label(), &SummaryRow::label);
  std::vector<std::string> where;
  if (!slowest.modules.empty()) where.push_back(slowest.modules[0]);
  if (!slowest.source.empty()) where.push_back(show_source(slowest.source));
  if (!where.empty()) text += format(" Its slowest call is in {}.", join(where, ", at "));
  text += worst->counted_time / worst->calls < 20
              ? " Its calls are too small to reach it: run a larger batch."
              : " See whether the model can do less of it, or give it longer contiguous rows.";
  return Advice{text, gap(*worst)};
}

}  // namespace

std::vector<Advice> advise(const Timeline& timeline, const Summary& summary) {
  const TimeBreakdown times = break_down_time(timeline, 1 / static_cast<double>(summary.runs));
  const double run_time = std::max(summary.wall_time, summary.self_time);
  std::vector<Advice> all;
  // The pattern's first placeholder is the share of a run that `time` takes.
  const auto add = [&](double time, double saving, const char* pattern, const auto&... values) {
    all.push_back({format(pattern, show_percent(time / run_time, 0), values...), saving});
  };
  add(times.compiling, times.compiling,
      "{} of the time is loading, optimizing and planning. Warm up first, keep to a few input shapes, and "
      "`taper convert` the model to .taper for a fast start.");
  add(times.eager, times.eager / 2,
      "{} of the time is eager operators other than matmuls. `taper.compile` fuses and plans them.");
  add(times.interpreted, times.interpreted / 2,
      "{} of the time is a program's operators that are interpreted one by one. Load it with optimize on, "
      "and keep control flow and sizes that depend on data out of its hot path.");
  const double outside = times.outside + run_time - summary.self_time;
  add(outside, outside,
      "{} of the time is outside Taper. Do more in each call, or find the code with `with_stack=True` or "
      "`record_function`.");
  add(times.float64, times.float64 / 2,
      "{} of the time is float64 matmuls. They take half as long in float32.");
  add(times.memory_bound, times.memory_bound_saving,
      "{} of the time is matmuls that wait for their weights to be read from memory. Run a larger batch, or "
      "shrink the weights with `taper quantize --scheme int8-weight` or `int4-weight`.");
  if (const auto& machine = timeline.roofline) {
    const double matmuls = times.linear + times.convolutions;
    const auto gain = [&](ComputeType a) { return machine->peak(a) / machine->peak(ComputeType::float32); };
    const double int8_speedup = gain(ComputeType::int8);
    const double bfloat16_speedup = gain(ComputeType::bfloat16);
    add(matmuls, int8_speedup < 1.25 ? 0 : matmuls * (1 - 1 / int8_speedup),
        "{} of the time is float32 matmuls, and this CPU multiplies int8 {} times as fast. Try "
        "`taper quantize --scheme {}`, which reports the error.",
        show_fixed(int8_speedup, 1), times.linear >= times.convolutions ? "int8-dynamic" : "int8-static");
    add(matmuls, bfloat16_speedup < 1.25 ? 0 : matmuls * (1 - 1 / bfloat16_speedup),
        "{} of the time is float32 matmuls, and this CPU multiplies bfloat16 {} times as fast. Try "
        "`--precision bfloat16`.",
        show_fixed(bfloat16_speedup, 1));
    const int cpus = platform::usable_cores();
    add(times.parallel, times.parallel * (1 - static_cast<double>(machine->threads) / cpus),
        "{} of the time is kernels that could run on more threads, but they use {} of the {} CPUs. Raise "
        "`--threads`.",
        machine->threads, cpus);
    if (std::optional<Advice> slow = furthest_from_limit(summary)) all.push_back(std::move(*slow));
  }
  std::erase_if(all, [&](const Advice& advice) { return advice.saving <= kMinSaving * run_time; });
  std::ranges::stable_sort(all, std::greater(), &Advice::saving);
  all.resize(std::min(all.size(), kMaxAdvice));
  return all;
}

}  // namespace taper::detail::profiling
