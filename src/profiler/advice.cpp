// Each rule finds the time that one change could touch, and how much of that it could save at best.
#include "base/platform/host.h"
#include "profiler/summary.h"
#include "profiler/text.h"

namespace taper::detail::profiling {
namespace {

constexpr size_t kMostAdvice = 4;
constexpr double kLeastSaving = 0.03;  // Of a run.

// Self times for one run.
struct Budget {
  double compiling = 0, outside = 0, doubles = 0;
  double eager = 0, interpreted = 0;    // Of all but products, which gain little from a plan.
  double linear = 0, convolutions = 0;  // Of packed float32 products that their arithmetic limits.
  double streaming = 0;                 // Of packed products that their weights limit, and
  double streaming_saved = 0;           // what of that 4-bit weights would save.
  double parallel = 0;
};

Budget budget_of(const Timeline& timeline, double per_run) {
  Budget budget;
  for (const profiler::Event& event : timeline.events) {
    const Site& site = site_of(event);
    const Work& work = site.work;
    const double time = event.self_cpu_time_total * per_run;
    if (site.kind == Kind::compilation) budget.compiling += time;
    if (site.kind == Kind::range || site.kind == Kind::python) budget.outside += time;
    if ((site.kind == Kind::op || site.kind == Kind::backward) && work.flops == 0)
      (site.origins.empty() ? budget.eager : budget.interpreted) += time;
    if (event.counted_time > 100) budget.parallel += time;
    if (work.arithmetic == Arithmetic::float64) budget.doubles += time;
    if (work.weight_bits == 0 || !timeline.ceilings) continue;
    if (timeline.ceilings->memory_time(work) > timeline.ceilings->compute_time(work)) {
      if (work.weight_bits <= 4) continue;
      const double in_weights = static_cast<double>(work.cold_bytes) / static_cast<double>(work.bytes);
      budget.streaming += time;
      budget.streaming_saved += time * in_weights * (1 - 4.5 / static_cast<double>(work.weight_bits));
    } else if (work.arithmetic == Arithmetic::float32) {
      const bool is_linear = site.name.ends_with("linear") || site.name.ends_with("matmul");
      (is_linear ? budget.linear : budget.convolutions) += time;
    }
  }
  return budget;
}

// The kind of kernel that is furthest above its least time, and its slowest instance.
std::optional<Advice> furthest_from_limit(const Summary& summary) {
  const auto gap = [](const Row& row) {
    return row.least_time < row.counted_time / 3 ? row.counted_time - row.least_time : 0;
  };
  const auto worst = std::ranges::max_element(summary.operators, {}, gap);
  if (worst == summary.operators.end() || gap(*worst) == 0) return std::nullopt;
  std::string text =
      format("{} runs at {} of the machine's limit, for {} a run.", worst->label(),
             show_percent(worst->least_time / worst->counted_time, 0), show_time(worst->counted_time));
  const Row& slowest = *std::ranges::find(summary.kernels, worst->label(), &Row::label);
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
  const Budget budget = budget_of(timeline, 1 / static_cast<double>(summary.runs));
  const double whole = std::max(summary.wall_time, summary.self_time);
  std::vector<Advice> all;
  const auto add = [&](double time, double saving, const char* pattern, const auto&... values) {
    all.push_back({format(pattern, show_percent(time / whole, 0), values...), saving});
  };
  add(budget.compiling, budget.compiling,
      "{} of the time is loading, optimizing and planning. Warm up first, keep to a few input shapes, and "
      "`taper convert` the model to .taper for a fast start.");
  add(budget.eager, budget.eager / 2,
      "{} of the time is eager operators other than products. `taper.compile` fuses and plans them.");
  add(budget.interpreted, budget.interpreted / 2,
      "{} of the time is a program's operators that are interpreted one by one. Load it with optimize on, "
      "and "
      "keep control flow and sizes that depend on data out of its hot path.");
  const double outside = budget.outside + whole - summary.self_time;
  add(outside, outside,
      "{} of the time is outside Taper. Do more in each call, or find the code with `with_stack=True` or "
      "`record_function`.");
  add(budget.doubles, budget.doubles / 2,
      "{} of the time is float64 products. float32 ones take half as long.");
  add(budget.streaming, budget.streaming_saved,
      "{} of the time is products that wait for their weights to be read. Run a larger batch, or shrink them "
      "with "
      "`taper quantize --scheme int8-weight` or `int4-weight`.");
  if (const auto& limits = timeline.ceilings) {
    const double products = budget.linear + budget.convolutions;
    const auto gain = [&](Arithmetic a) { return limits->peak(a) / limits->peak(Arithmetic::float32); };
    const double bytes = gain(Arithmetic::int8), pairs = gain(Arithmetic::bfloat16);
    add(products, bytes < 1.25 ? 0 : products * (1 - 1 / bytes),
        "{} of the time is float32 products, and this CPU multiplies int8 {} times as fast. Try `taper "
        "quantize "
        "--scheme {}`, which reports the error.",
        show_fixed(bytes, 1), budget.linear >= budget.convolutions ? "int8-dynamic" : "int8-static");
    add(products, pairs < 1.25 ? 0 : products * (1 - 1 / pairs),
        "{} of the time is float32 products, and this CPU multiplies bfloat16 {} times as fast. Try "
        "`--precision "
        "bfloat16`.",
        show_fixed(pairs, 1));
    const int cpus = platform::usable_cpus();
    add(budget.parallel, budget.parallel * (1 - static_cast<double>(limits->threads) / cpus),
        "{} of the time is kernels that are long enough to share, but they use {} of the {} CPUs. Raise "
        "`--threads`.",
        limits->threads, cpus);
    if (std::optional<Advice> slow = furthest_from_limit(summary)) all.push_back(std::move(*slow));
  }
  std::erase_if(all, [&](const Advice& advice) { return advice.saving <= kLeastSaving * whole; });
  std::ranges::stable_sort(all, std::greater(), &Advice::saving);
  all.resize(std::min(all.size(), kMostAdvice));
  return all;
}

}  // namespace taper::detail::profiling
