// The choices of the matmul driver: the micro-kernel, the strategy, the loop order and the sizes of the
// blocks.
#include <algorithm>
#include <limits>

#include "backends/cpu/kernels/matmul/gemm.h"
#include "base/check.h"
#include "base/machine.h"

namespace taper::detail::cpu {
namespace {

// The rows of A that share one pass over B, at most. A block of B is read from L2 once for each tile of rows,
// and from main memory once for each block of rows.
constexpr int64_t kMaxBlockRows = 264;
// Up to this many rows of A, packing B costs more than it saves.
constexpr int64_t kMaxRowsWithoutPacking = 3;
// Up to this many rows of A, widening B into a buffer costs more than it saves.
constexpr int64_t kMaxRowsWithoutWidening = 6;

NumberFormat format_of(const RightMatrix& b) {
  const auto* packed = std::get_if<PackedWeight>(&b);
  return packed ? packed->layout.format : std::get<StridedMatrix>(b).format;
}

bool can_read(const MicroKernel& kernel, const GemmShape& shape, const RightMatrix& b) {
  const auto* packed = std::get_if<PackedWeight>(&b);
  if (!packed) return format_of(b) == kernel.right;
  PanelLayout layout = panel_layout(kernel, shape.n);
  // Widening turns a plain panel of any format into a plain float32 panel.
  if (layout.format == NumberFormat::float32 && layout.is_plain()) layout.format = packed->layout.format;
  return layout == packed->layout;
}

GemmStrategy choose_strategy(const GemmShape& shape, const MicroKernel& kernel, const RightMatrix& b) {
  // The strategies for few rows bypass the packers and the segments.
  const bool is_simple = kernel.is_default() && shape.segments.empty();
  if (format_of(b) != kernel.right) {
    const bool has_few_rows = is_simple && shape.m <= kMaxRowsWithoutWidening;
    return has_few_rows ? GemmStrategy::widen_in_registers : GemmStrategy::widen_each_block;
  }
  const auto* strided = std::get_if<StridedMatrix>(&b);
  if (!strided) return GemmStrategy::prepacked;
  if (is_simple && strided->format == NumberFormat::float32 && shape.m <= kMaxRowsWithoutPacking) {
    if (strided->row_stride == 1) return GemmStrategy::dot_products;
    if (strided->column_stride == 1) return GemmStrategy::read_in_place;
  }
  if (shape.batch == 1 && shape.m > kMaxBlockRows && shape.k > 0) return GemmStrategy::pack_once;
  return GemmStrategy::pack_each_block;
}

int64_t choose_block_depth(const MicroKernel& kernel, int64_t width) {
  const bool has_headers = kernel.left_packer.header_words > 0 || kernel.right_packer.header_words > 0;
  if (has_headers) return std::numeric_limits<int32_t>::max();
  // A block of B and the one being prefetched take a quarter of L2, which a sibling thread may share.
  const int64_t fitting = l2_cache_bytes() / 8 / (width * int64_t{sizeof(Word)});
  return std::clamp<int64_t>(fitting, 256, 1024);
}

}  // namespace

const MicroKernel& choose_micro_kernel(const GemmShape& shape, NumberFormat a, const RightMatrix& b) {
  const Kernels& simd = kernels();
  for (const MicroKernel& kernel : simd.micro_kernels) {
    if (kernel.left != a || !kernel.runs_on(simd.cpu_features)) continue;
    if ((kernel.is_default() || kernel.suits(shape)) && can_read(kernel, shape, b)) return kernel;
  }
  fail("no micro-kernel reads this weight on this CPU. It was probably packed for another instruction set");
}

GemmPlan plan_gemm(const GemmShape& shape, const MicroKernel& kernel, const RightMatrix& b) {
  const PanelLayout layout = panel_layout(kernel, shape.n);
  const int64_t row_blocks = ceil_div(shape.m, kMaxBlockRows);
  const bool is_grouped_convolution = shape.batch > 1 && !shape.segments.empty();
  const bool may_join_panels =
      kernel.panels_at_once && format_of(b) == kernel.right && layout.width == kernel.tile.columns;
  return {.shape = shape,
          .kernel = &kernel,
          .strategy = choose_strategy(shape, kernel, b),
          .order = is_grouped_convolution ? LoopOrder::rows_then_items : LoopOrder::items_then_rows,
          .layout = layout,
          .block_rows = round_up(ceil_div(shape.m, row_blocks), kernel.tile.rows),
          .max_block_depth = choose_block_depth(kernel, layout.width),
          .panels_at_once = may_join_panels ? kernel.panels_at_once(shape.m) : 1};
}

}  // namespace taper::detail::cpu
