// The choices of the matmul driver: the micro-kernel, the strategy, the loop order and the sizes of the
// blocks.
#include <algorithm>

#include "backends/cpu/kernels/matmul/gemm.h"
#include "backends/cpu/kernels/matmul/matrix_units.h"
#include "base/check.h"
#include "base/machine.h"

namespace taper::detail::cpu {
namespace {

// The rows of A that share one pass over B, at most. A block of B is read from L2 once for each tile of rows,
// and from main memory once for each block of rows.
constexpr int64_t kMaxBlockRows = 264;
// Up to this many rows of A, widening B into a buffer costs more than it saves.
constexpr int64_t kMaxRowsWithoutWidening = 6;
// Up to this many rows of A, reading B is all the cost, and the paired kernel would only add rounding error.
constexpr int64_t kMaxRowsWithoutPairing = 2;
// A thread's packed rows take at most this many words, unless K is so long that few rows would be left.
constexpr int64_t kMaxPackedRowWords = int64_t{3} << 18;
constexpr int64_t kMinPackedRows = 40;

bool is_balanced(const RightMatrix& b) {
  const auto* packed = std::get_if<PackedWeight>(&b);
  return packed && packed->layout.header_words == kBalancedPanelRows;
}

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
  if (is_balanced(b) && kernel.is_default()) return GemmStrategy::rescale_sums;
  if (!strided) return GemmStrategy::prepacked;
  if (is_simple && strided->format == NumberFormat::float32 && shape.m <= kMaxRowsWithoutPacking) {
    if (strided->row_stride == 1) return GemmStrategy::dot_products;
    if (strided->column_stride == 1) return GemmStrategy::read_in_place;
  }
  if (shape.batch == 1 && shape.m > kMaxBlockRows && shape.k > 0) return GemmStrategy::pack_once;
  return kernel.right_packer.header_words > 0 ? GemmStrategy::pack_each_panel : GemmStrategy::pack_each_block;
}

int64_t choose_block_rows(const GemmShape& shape, const MicroKernel& kernel) {
  if (!kernel.left_packer.pack) return kMaxBlockRows;
  return std::clamp(kMaxPackedRowWords / std::max<int64_t>(shape.k, 1), kMinPackedRows, kMaxBlockRows);
}

int64_t choose_block_depth(const MicroKernel& kernel, int64_t width) {
  if (kernel.block_bytes > 0) return kernel.block_bytes / (width * int64_t{sizeof(Word)});
  // A block of B and the one being prefetched take a quarter of L2, which a sibling thread may share.
  const int64_t fitting = l2_cache_bytes() / 8 / (width * int64_t{sizeof(Word)});
  return std::clamp<int64_t>(fitting, 256, 1024);
}

}  // namespace

const MicroKernel& choose_micro_kernel(const GemmShape& shape, NumberFormat a, const RightMatrix& b) {
  const Kernels& simd = kernels();
  if (const MicroKernel* paired = is_balanced(b) ? simd.paired_micro_kernel() : nullptr) {
    const bool has_few_rows = shape.m <= kMaxRowsWithoutPairing && shape.segments.size() <= 1;
    if (can_read(*paired, shape, b)) return has_few_rows ? *simd.default_micro_kernel(a) : *paired;
  }
  for (const MicroKernel& kernel : simd.micro_kernels) {
    if (kernel.left != a || !kernel.runs_on(simd.cpu_features)) continue;
    const bool fits = (kernel.is_default() || kernel.suits(shape)) && can_read(kernel, shape, b);
    if (fits && (!kernel.is_matrix_unit || is_verified(kernel))) return kernel;
  }
  fail("no micro-kernel reads this weight on this CPU. It was probably packed for another instruction set");
}

GemmPlan plan_gemm(const GemmShape& shape, const MicroKernel& kernel, const RightMatrix& b) {
  const GemmStrategy strategy = choose_strategy(shape, kernel, b);
  const bool rescales = strategy == GemmStrategy::rescale_sums;
  const PanelLayout layout = rescales ? std::get<PackedWeight>(b).layout : panel_layout(kernel, shape.n);
  const bool is_grouped_convolution = shape.batch > 1 && !shape.segments.empty();
  const bool may_join_panels = kernel.panels_at_once && (strategy == GemmStrategy::prepacked || rescales) &&
                               layout.width == kernel.tile.columns;
  return {.shape = shape,
          .kernel = &kernel,
          .strategy = strategy,
          .order = is_grouped_convolution ? LoopOrder::rows_then_items : LoopOrder::items_then_rows,
          .layout = layout,
          .max_block_rows = choose_block_rows(shape, kernel),
          .max_block_depth = choose_block_depth(kernel, layout.width),
          .panels_at_once = may_join_panels ? kernel.panels_at_once(shape.m) : 1};
}

}  // namespace taper::detail::cpu
