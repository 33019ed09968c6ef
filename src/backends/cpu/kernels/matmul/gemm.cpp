// Runs the plan of a matmul. From the outside in, the loops are over
//
//   the items of the batch, the blocks of A's rows, the panels of B, the blocks of K, and the tiles of rows.
//
// The plan's LoopOrder may swap the first two. Threads share the first three. A GemmWorker runs the fourth.
// The last is inside the micro-kernel, where a block of B stays in L2 while tiles of A pass over it.
#include "backends/cpu/kernels/matmul/gemm.h"

#include <algorithm>

#include "backends/cpu/kernels/matmul/gemm_worker.h"

namespace taper::detail::cpu {
namespace {

// Each thread keeps its own panels, so that they stay in its cache from one call to the next.
void run_tasks_in_place(const Context& context, const GemmPlan& plan, const WorkUnits& units,
                        GemmBatch operands) {
  const int64_t parts = context.threads_for(units.count(), units.cost());
  context.parallel_for(parts, Context::kGrain, [&](int64_t begin, int64_t end) {
    GemmWorker worker(plan, units.max_block_rows());
    ItemRange range{units.count() * begin / parts, units.count() * end / parts};
    const Scratch<GemmTask> tasks(range.size());
    int64_t count = 0;
    while (range.size() > 0) tasks[count++] = units.take_task(range);
    if (plan.reuse == WeightReuse::backwards) std::reverse(tasks.data(), tasks.data() + count);
    for (int64_t i = 0; i < count; ++i) {
      tasks[i].next_panel = i + 1 < count ? tasks[i + 1].panel : -1;
      worker.run(operands(tasks[i].item), tasks[i]);
    }
  });
}

void run_tasks(const Context& context, const GemmPlan& plan, GemmBatch operands) {
  const WorkUnits units(context, plan);
  if (plan.reuse != WeightReuse::none) return run_tasks_in_place(context, plan, units, operands);
  context.share(units.count(), units.cost(), [&](NextRange next_range) {
    GemmWorker worker(plan, units.max_block_rows());
    while (std::optional<ItemRange> range = next_range()) {
      while (range->size() > 0) {
        const GemmTask task = units.take_task(*range);
        worker.run(operands(task.item), task);
      }
    }
  });
}

}  // namespace

void run_gemm(const Context& context, const GemmPlan& plan, GemmBatch operands) {
  if (plan.strategy != GemmStrategy::pack_once) return run_tasks(context, plan, operands);
  const GemmShape& shape = plan.shape;
  const Scratch<Word> panels(ceil_div(shape.n, plan.layout.width) * plan.layout.panel_words(shape.k));
  GemmOperands only = operands(0);
  only.b = pack_for_kernel(context, panels.data(), *plan.kernel, std::get<StridedMatrix>(only.b), shape.k,
                           shape.n);
  run_tasks(context, plan, [&](int64_t /*item*/) { return only; });
}

void gemm(const Context& context, const GemmShape& shape, GemmBatch operands) {
  if (shape.batch == 0 || shape.m == 0 || shape.n == 0) return;
  const GemmOperands first = operands(0);
  const MicroKernel& kernel = choose_micro_kernel(shape, first.a.format, first.b);
  run_gemm(context, plan_gemm(shape, kernel, first.b), operands);
}

}  // namespace taper::detail::cpu
