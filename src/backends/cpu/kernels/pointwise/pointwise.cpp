#include "backends/cpu/kernels/pointwise/pointwise.h"

#include "backends/cpu/kernels/kernels.h"
#include "backends/cpu/kernels/pointwise/evaluator.h"

namespace taper::detail::cpu {
namespace {

constexpr int64_t kShortRun = 48;

// Copies 4-byte elements by tiles, where `to` is contiguous along dimension 0 and `from` along `across`.
void copy_transposed(const Context& context, const Loop& loop, int64_t across, const Operand& to,
                     const Operand& from) {
  constexpr int64_t kTile = 64;
  const int64_t rows = loop.sizes[0];
  const int64_t columns = loop.sizes[across];
  const int64_t from_stride = loop.strides[0][1];
  const int64_t to_stride = loop.strides[across][0];
  const int64_t tile_columns = kTile * std::max<int64_t>(1, kTile / rows);
  const int64_t tile_rows = kTile * std::max<int64_t>(1, kTile / columns);
  // This loop runs over tiles. Its third and fourth offsets are the index of a tile's first row and column.
  Loop tiles = loop;
  tiles.sizes[0] = ceil_div(rows, tile_rows);
  tiles.sizes[across] = ceil_div(columns, tile_columns);
  tiles.strides[0] = {tile_rows, tile_rows * from_stride, tile_rows, 0};
  tiles.strides[across] = {tile_columns * to_stride, tile_columns, 0, tile_columns};
  const int64_t count = product(tiles.sizes);
  context.parallel_for(count, loop.count / count, [&](int64_t begin, int64_t end) {
    tiles.for_runs(begin, end, [&](const Loop::Offsets& at, int64_t length) {
      const int64_t height = std::min(length * tile_rows, rows - at[2]);
      kernels().transpose(reinterpret_cast<float*>(to.at(at[0])), to_stride,
                          reinterpret_cast<const float*>(from.at(at[1])), from_stride, height,
                          std::min(tile_columns, columns - at[3]));
    });
  });
}

// Copies 4-byte elements whose innermost runs are contiguous, but too short to repay a call for each.
void copy_short_runs(const Context& context, const Loop& loop, const Operand& to, const Operand& from) {
  const int64_t columns = loop.sizes[0];
  Loop rows = loop;
  rows.sizes.erase(0);
  rows.strides.erase(0);
  // One call takes the rows of a dimension, so that should not be a short one too.
  const int64_t longest = std::ranges::max_element(rows.sizes) - rows.sizes.begin();
  if (rows.sizes[0] * columns < kShortRun) {
    std::swap(rows.sizes[0], rows.sizes[longest]);
    std::swap(rows.strides[0], rows.strides[longest]);
  }
  context.parallel_for(loop.count / columns, columns, [&](int64_t begin, int64_t end) {
    rows.for_runs(begin, end, [&](const Loop::Offsets& at, int64_t count) {
      kernels().gather_rows(reinterpret_cast<float*>(to.at(at[0])), rows.strides[0][0],
                            reinterpret_cast<const float*>(from.at(at[1])), rows.strides[0][1], nullptr,
                            count, columns);
    });
  });
}

// An operation that gives a bool from two bools, or from a bool and a constant, has a truth table of four
// entries. This computes the table with the int64 loop, and then has one SIMD loop over bytes apply it. It
// returns false if the operands are not contiguous bools or constants.
bool map_by_truth_table(const Context& context, PointwiseOp op, const PointwiseConstants& constants,
                        const Shape& shape, std::span<const Operand> operands) {
  const Loop loop(shape, operands);
  const Loop::Offsets stride = loop.strides[0];
  // The result's column, and then each operand's.
  std::array<std::array<int64_t, 4>, 3> table{{{}, {0, 1, 0, 1}, {0, 0, 1, 1}}};
  // Which operand's bytes the loop reads for each. A constant is built into the table, so any bytes do for
  // it.
  std::array<int, 3> source{0, 1, 2};
  for (const int i : {1, 2}) {
    if (operands[i].dtype == DType::bool_ && stride[i] == 1) continue;
    if (std::ranges::any_of(loop.strides, [&](const Loop::Offsets& strides) { return strides[i] != 0; }))
      return false;
    convert({reinterpret_cast<std::byte*>(table[i].data()), DType::int64},
            {operands[i].data, operands[i].dtype, 0}, 4);
    source[i] = 3 - i;
  }
  const bool are_both_constant = source[1] > source[2];
  if (stride[0] != 1 || are_both_constant) return false;
  pointwise_function(op, DType::int64)({table[0].data(), {table[1].data(), table[2].data()}, 4, constants});

  // Any such table is terms[0] ^ (terms[1] & a) ^ (terms[2] & b) ^ (terms[3] & a & b).
  const auto differ = [&](int i, int j) { return (table[0][i] != 0) != (table[0][j] != 0); };
  const std::array<bool, 4> terms{table[0][0] != 0, differ(0, 1), differ(0, 2), differ(0, 1) != differ(2, 3)};
  context.parallel_for(ceil_div(loop.count, 8), 1, [&](int64_t begin, int64_t end) {
    loop.for_runs(begin * 8, std::min(end * 8, loop.count), [&](const Loop::Offsets& at, int64_t length) {
      const auto bytes = [&](int i) {
        return reinterpret_cast<uint8_t*>(operands[source[i]].at(at[source[i]]));
      };
      kernels().combine_flags(bytes(0), bytes(1), bytes(2), length, terms);
    });
  });
  return true;
}

}  // namespace

void map(const Context& context, PointwiseOp op, const PointwiseConstants& constants, DType compute,
         const Shape& shape, std::span<const Operand> operands) {
  const bool is_logic = compute == DType::int64 && operands[0].dtype == DType::bool_ &&
                        op >= PointwiseOp::maximum && op <= PointwiseOp::bitwise_xor;
  if (is_logic && product(shape) > 0 && map_by_truth_table(context, op, constants, shape, operands)) return;
  evaluate(context, Evaluator(op, constants, compute), shape, operands);
}

void copy(const Context& context, const Shape& shape, const Operand& to, const Operand& from) {
  const Operand operands[] = {to, from};
  const Loop loop(shape, operands);
  if (loop.count == 0) return;
  const Loop::Offsets stride = loop.strides[0];
  // convert() needs one of the two dtypes to be a compute type. Other pairs go through a buffer of one.
  const bool is_direct =
      stride[1] == 1 && (to.dtype == compute_type(to.dtype) || from.dtype == compute_type(from.dtype));
  if (to.dtype != from.dtype && !is_direct) {
    return map(context, PointwiseOp::identity, kUnit,
               compute_type(to.dtype == DType::bool_ ? from.dtype : to.dtype), shape, operands);
  }
  if (itemsize(to.dtype) == sizeof(float) && stride[0] == 1 && stride[1] > 1) {
    for (int64_t d = 1; d < loop.sizes.size(); ++d) {
      if (loop.strides[d][1] == 1) return copy_transposed(context, loop, d, to, from);
    }
  }
  if (to.dtype == from.dtype && itemsize(to.dtype) == sizeof(float) && stride[0] == 1 && stride[1] == 1 &&
      loop.sizes.size() > 1 && loop.sizes[0] <= 4 * kShortRun)
    return copy_short_runs(context, loop, to, from);
  context.parallel_for(loop.count, 1, [&](int64_t begin, int64_t end) {
    loop.for_runs(begin, end, [&](const Loop::Offsets& at, int64_t length) {
      convert({to.at(at[0]), to.dtype, stride[0]}, {from.at(at[1]), from.dtype, stride[1]}, length);
    });
  });
}

}  // namespace taper::detail::cpu
