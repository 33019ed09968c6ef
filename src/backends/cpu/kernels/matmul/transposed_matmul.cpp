#include "backends/cpu/kernels/matmul/transposed_matmul.h"

#include <algorithm>

#include "backends/cpu/kernels/matmul/gemm_worker.h"
#include "base/prefetch.h"

namespace taper::detail::cpu {
namespace {

// The sum over the layer's outputs is cut into slabs of at most this many, so that a panel stays in L2.
constexpr int64_t kMaxSlabOutputs = 2048;

// Returns one of the weight's own panels.
LowPrecisionPanel panel_of(const TransposedMatmul& matmul, int64_t index) {
  const PackedWeight& weight = matmul.weight;
  const int64_t width = weight.layout.width;
  const Word* const start = weight.panel(index);
  const float* scales = weight.column_scales ? weight.column_scales + index * width : nullptr;
  if (!weight.layout.is_plain()) scales = reinterpret_cast<const float*>(start) + kColumnScales * width;
  // A word holds the scales of two groups.
  const int64_t scale_words = ceil_div(matmul.inputs, 2 * kInt4Group) * width;
  return {.format = weight.layout.format,
          .data = start + weight.layout.header_words * width,
          .width = width,
          .columns = std::min(width, matmul.outputs - index * width),
          .column_scales = scales,
          .group_scales = weight.group_scales ? weight.group_scales + index * scale_words : nullptr};
}

// Writes the task's panel of the transpose, for the outputs in a range of the weight's own panels.
void unpack_panel(Word* out, const GemmPlan& plan, const GemmTask& task, const TransposedMatmul& matmul,
                  ItemRange panels) {
  const int64_t width = plan.layout.width;
  const int64_t first = task.panel * width;
  const int64_t per_word = values_per_word(matmul.weight.layout.format);
  const bool pairs_rows = plan.layout.format == NumberFormat::bfloat16;
  const Scratch<float> widened(pairs_rows ? matmul.weight.layout.width * width : 0);
  Word* values = out + plan.layout.header_words * width;
  for (int64_t index = panels.begin; index < panels.end; ++index) {
    const LowPrecisionPanel panel = panel_of(matmul, index);
    // The blocks lie too far apart for the hardware to prefetch.
    const Word* const next = panel.data + matmul.weight.panel_words() + first / per_word * panel.width;
    const int64_t bytes = index + 1 < panels.end ? task.columns / per_word * panel.width * 4 : 0;
    for (int64_t i = 0; i < bytes; i += kCacheLine) prefetch_to_l2(reinterpret_cast<uintptr_t>(next) + i);
    float* const floats = pairs_rows ? widened.data() : reinterpret_cast<float*>(values);
    kernels().widen_transposed(floats, width, panel, matmul.levels, first, task.columns);
    if (!pairs_rows) values += panel.columns * width;
    for (int64_t row = 0; pairs_rows && row < panel.columns; row += 2, values += width)
      kernels().interleave_as_bfloat16(values, floats + row * width, floats + (row + 1) * width, width);
  }
  if (plan.kernel->is_paired) kernels().balance_panel(out, plan.shape.k);
}

void multiply_slab(const Context& context, const TransposedMatmul& matmul, ItemRange panels,
                   const ResultMatrix& result) {
  // These two count words of A.
  const NumberFormat format = matmul.a.format;
  const int64_t first = panels.begin * matmul.weight.layout.width / values_per_word(format);
  const int64_t depth =
      std::min(panels.end * matmul.weight.layout.width, matmul.outputs) / values_per_word(format) - first;
  const GemmShape shape{matmul.rows, matmul.inputs, depth};
  const MicroKernel& kernel = choose_micro_kernel(shape, format, StridedMatrix{nullptr, 0, 0, format});
  const PackedWeight unpacked{nullptr, panel_layout(kernel, shape.n), depth};
  GemmPlan plan = plan_gemm(shape, kernel, unpacked);
  plan.panels_at_once = 1;
  // The threads divide the work as they would if the driver itself packed each panel.
  GemmPlan division = plan;
  division.strategy = GemmStrategy::pack_each_panel;
  const WorkUnits units(context, division);
  context.share(units.count(), units.cost(), [&](NextRange next_range) {
    GemmWorker worker(plan, units.max_block_rows());
    const Scratch<Word> panel(unpacked.panel_words());
    while (std::optional<ItemRange> range = next_range()) {
      while (range->size() > 0) {
        GemmTask task = units.take_task(*range);
        unpack_panel(panel.data(), plan, task, matmul, panels);
        // To the worker, the panel is a whole weight, whose results start at that column.
        const int64_t column = task.panel * plan.layout.width;
        task.panel = 0;
        task.next_panel = -1;
        worker.run({.a = {matmul.a.data + first, matmul.a.stride, format},
                    .b = PackedWeight{panel.data(), plan.layout, depth},
                    .c = result.data + column,
                    .ldc = result.stride,
                    .epilogue = &result.epilogue,
                    .first_column = column},
                   task);
      }
    }
  });
}

}  // namespace

void multiply_transposed(const Context& context, const TransposedMatmul& matmul, const ResultMatrix& result) {
  const int64_t panels = ceil_div(matmul.outputs, matmul.weight.layout.width);
  const int64_t slabs = ceil_div(matmul.outputs, kMaxSlabOutputs);
  // The first slab adds the epilogue's residual, each later one adds the sums so far, and the last does the
  // rest of the epilogue.
  for (int64_t slab = 0; slab < slabs; ++slab) {
    Epilogue epilogue = slab + 1 == slabs ? result.epilogue : Epilogue();
    epilogue.tile.residual = slab == 0 ? result.epilogue.tile.residual : result.data;
    epilogue.tile.residual_stride = slab == 0 ? result.epilogue.tile.residual_stride : result.stride;
    multiply_slab(context, matmul, {panels * slab / slabs, panels * (slab + 1) / slabs},
                  {result.data, result.stride, epilogue});
  }
}

}  // namespace taper::detail::cpu
