// The driver of matrix multiplication. It chooses a micro-kernel, cuts the work into blocks that suit the
// caches, and shares the blocks among threads. The result does not depend on the number of threads.
#pragma once

#include <cstdint>
#include <variant>

#include "backends/cpu/kernels/matmul/epilogue.h"
#include "backends/cpu/kernels/matmul/packed_weight.h"
#include "base/context.h"

namespace taper::detail::cpu {

// A, whose rows are contiguous and lie `stride` words apart.
struct LeftMatrix {
  const Word* data;
  int64_t stride;
  NumberFormat format = NumberFormat::float32;
};

// B. A strided matrix must have the format that a micro-kernel reads with that A. A packed weight may also
// have a low-precision format where A is float32, and is then widened.
using RightMatrix = std::variant<StridedMatrix, PackedWeight>;

// The operands of one item of the batch. The items differ only in their pointers and in `first_column`.
struct GemmOperands {
  LeftMatrix a;
  RightMatrix b;
  float* c;  // Its rows are contiguous.
  int64_t ldc;
  const Epilogue* epilogue = nullptr;
  int64_t first_column = 0;  // The index of C's first column among the epilogue's columns.
};

// Returns the operands of an item of the batch.
using GemmBatch = FunctionRef<GemmOperands(int64_t item)>;

// Up to this many rows of A, packing B costs more than it saves.
inline constexpr int64_t kMaxRowsWithoutPacking = 3;

// How the values of B reach the registers.
enum class GemmStrategy : uint8_t {
  // B is a packed weight. Each block is prefetched during the work on the one before it, so a weight streams
  // from main memory at no extra cost.
  prepacked,
  // B is strided. Each block is packed into a buffer just before it is used.
  pack_each_block,
  // The same for a kernel whose right packer writes a header, and so takes a whole panel at a time.
  pack_each_panel,
  // B is strided, and A has several blocks of rows, each of which would pack B again. So B is packed first.
  pack_once,
  // B is a balanced weight, and A has too few rows for the paired kernel. The default kernel reads the
  // balanced values, and its sums are scaled back.
  rescale_sums,
  // A has too few rows to repay packing, and the rows of B are contiguous. The kernel reads B where it lies.
  read_in_place,
  // A has too few rows to repay packing, and the columns of B are contiguous. Each result is one dot product.
  dot_products,
  // B is a low-precision weight and A is float32. Each block is widened into a buffer just before it is used.
  widen_each_block,
  // The same operands, where A has too few rows to repay the buffer. B is widened in registers.
  widen_in_registers,
};

// The order of the two outermost loops. Inside them come the panels of B, the blocks of K and the tiles of
// rows.
enum class LoopOrder : uint8_t {
  // Each item of the batch is finished before the next one starts. This suits items that have their own
  // memory.
  items_then_rows,
  // Each block of rows is finished for all items before the next one starts. This suits the groups of a
  // convolution, which lie side by side in each pixel: the block's pixels stay in cache while all the groups
  // read them.
  rows_then_items,
};

// A caller that multiplies by one weight again and again, as a recurrent layer does, goes through its panels
// forwards and backwards in turn. Each call then starts with the panels that are still in the cache.
enum class WeightReuse : uint8_t { none, forwards, backwards };

// The choices for one shape. A plan can be run many times, on any operands of the same formats and strides.
struct GemmPlan {
  GemmShape shape;
  const MicroKernel* kernel;
  GemmStrategy strategy;
  LoopOrder order;
  PanelLayout layout;  // The layout of the panels that the kernel reads.
  // The most rows of A that share one pass over B.
  int64_t max_block_rows;
  // K is cut into even blocks of about this many words at most.
  int64_t max_block_depth;
  // The full panels that one call to the kernel may take.
  int64_t panels_at_once;
  WeightReuse reuse = WeightReuse::none;
};

// Returns the first row of the table that this CPU can run, that reads these formats and, if B is packed, its
// layout, and that suits the sizes. It throws an Error if there is none.
const MicroKernel& choose_micro_kernel(const GemmShape& shape, NumberFormat a, const RightMatrix& b);

// Chooses the strategy, the loop order and the blocks with which `kernel` should multiply by `b`. No size but
// K may be 0.
GemmPlan plan_gemm(const GemmShape& shape, const MicroKernel& kernel, const RightMatrix& b);

// C = epilogue(A * B) for each item of the batch.
void run_gemm(const Context& context, const GemmPlan& plan, GemmBatch operands);

// Chooses a kernel for the sizes, plans and runs.
void gemm(const Context& context, const GemmShape& shape, GemmBatch operands);

// The same, for a batch of one.
inline void gemm(const Context& context, const GemmShape& shape, const GemmOperands& operands) {
  gemm(context, shape, [&](int64_t /*item*/) { return operands; });
}

}  // namespace taper::detail::cpu
