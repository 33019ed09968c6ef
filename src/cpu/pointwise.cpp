#include "cpu/pointwise.h"

#include <cstring>

#include "cpu/formula.h"
#include "cpu/kernels.h"

namespace taper::detail::cpu {
namespace {

// Copies 4-byte elements by tiles, where `to` is contiguous along dimension 0 and `from` along `across`.
void copy_transposed(const Context& context, const Loop& loop, int64_t across, const Operand& to,
                     const Operand& from) {
  constexpr int64_t kTile = 64;
  const int64_t rows = loop.sizes[0];
  const int64_t columns = loop.sizes[across];
  const int64_t ldi = loop.strides[0][1];
  const int64_t ldo = loop.strides[across][0];
  const int64_t tile_columns = kTile * std::max<int64_t>(1, kTile / rows);
  const int64_t tile_rows = kTile * std::max<int64_t>(1, kTile / columns);
  Loop tiles = loop;  // The third and fourth offsets count the tile's first row and column.
  tiles.sizes[0] = ceil_div(rows, tile_rows);
  tiles.sizes[across] = ceil_div(columns, tile_columns);
  tiles.strides[0] = {tile_rows, tile_rows * ldi, tile_rows, 0};
  tiles.strides[across] = {tile_columns * ldo, tile_columns, 0, tile_columns};
  const int64_t count = product(tiles.sizes);
  context.parallel_for(count, loop.count / count, [&](int64_t begin, int64_t end) {
    tiles.for_runs(begin, end, [&](const Loop::Offsets& at, int64_t length) {
      const int64_t height = std::min(length * tile_rows, rows - at[2]);
      kernels().transpose(reinterpret_cast<float*>(to.at(at[0])), ldo,
                          reinterpret_cast<const float*>(from.at(at[1])), ldi, height,
                          std::min(tile_columns, columns - at[3]));
    });
  });
}

void copy_element(std::byte* to, const std::byte* from, int64_t size) {
  switch (size) {  // A constant size compiles to one move.
    case 1:
      *to = *from;
      break;
    case 4:
      std::memcpy(to, from, 4);
      break;
    case 8:
      std::memcpy(to, from, 8);
      break;
    default:
      std::memcpy(to, from, size);
  }
}

// Calls move(dense run, base run, length) over elements [begin, end) of dense, base and offsets.
template <class Move>
void for_indexed(const Loop& loop, std::span<const Operand> operands, int64_t begin, int64_t end, Move move) {
  const Loop::Offsets stride = loop.strides[0];
  const DType dtype = operands[0].dtype;
  loop.for_runs(begin, end, [&](const Loop::Offsets& at, int64_t length) {
    const auto* offsets = reinterpret_cast<const int64_t*>(operands[2].at(at[2]));
    const int64_t together = stride[2] == 0 ? length : 1;
    for (int64_t i = 0; i < length; i += together) {
      move(Run{operands[0].at(at[0] + i * stride[0]), dtype, stride[0]},
           Run{operands[1].at(at[1] + i * stride[1] + offsets[i * stride[2]]), dtype, stride[1]}, together);
    }
  });
}

void move_run(Run to, Run from, int64_t length) {
  length == 1 ? copy_element(to.data, from.data, itemsize(to.dtype)) : convert(to, from, length);
}

}  // namespace

void map(const Context& context, Step step, const Constants& constants, DType compute, const Shape& shape,
         std::span<const Operand> operands) {
  evaluate(context, Formula(step, constants, compute), shape, operands);
}

void copy(const Context& context, const Shape& shape, const Operand& to, const Operand& from) {
  const Operand operands[] = {to, from};
  if (to.dtype != from.dtype) {
    return map(context, Step::identity, kUnit, compute_type(to.dtype == DType::bool_ ? from.dtype : to.dtype),
               shape, operands);
  }
  const Loop loop(shape, operands);
  if (loop.count == 0) return;
  const Loop::Offsets stride = loop.strides[0];
  if (itemsize(to.dtype) == sizeof(float) && stride[0] == 1 && stride[1] > 1) {
    for (int64_t d = 1; d < loop.sizes.size(); ++d) {
      if (loop.strides[d][1] == 1) return copy_transposed(context, loop, d, to, from);
    }
  }
  context.parallel_for(loop.count, 1, [&](int64_t begin, int64_t end) {
    loop.for_runs(begin, end, [&](const Loop::Offsets& at, int64_t length) {
      convert({to.at(at[0]), to.dtype, stride[0]}, {from.at(at[1]), to.dtype, stride[1]}, length);
    });
  });
}

void gather(const Context& context, const Shape& shape, const Operand& dense, const Operand& base,
            const Operand& offsets) {
  const Operand operands[] = {dense, base, offsets};
  const Loop loop(shape, operands);
  context.parallel_for(
      loop.count, 1, [&](int64_t begin, int64_t end) { for_indexed(loop, operands, begin, end, move_run); });
}

void scatter(const Shape& shape, const Operand& dense, const Operand& base, const Operand& offsets,
             Step combine) {
  // Row-major order, whatever the strides: the fourth operand is only there to keep it.
  Shape order = shape;
  for (int64_t d = shape.size() - 1, stride = 1; d >= 0; stride *= shape[d--]) order[d] = stride;
  const Operand ordered[] = {{nullptr, dense.dtype, order}, base, offsets, dense};
  Loop loop(shape, ordered);
  if (loop.count == 0) return;
  for (Loop::Offsets& stride : loop.strides) stride[0] = stride[3];
  const Operand operands[] = {dense, base, offsets};
  const StepFunction function = step_function(combine, compute_type(dense.dtype));
  for_indexed(loop, operands, 0, loop.count, [&](Run from, Run to, int64_t length) {
    if (combine == Step::identity) return move_run(to, from, length);
    const int64_t together = from.stride == 1 && to.stride == 1 ? length : 1;
    for (int64_t i = 0, size = itemsize(to.dtype); i < length; i += together) {
      std::byte* target = to.data + i * to.stride * size;
      function({target, {target, from.data + i * from.stride * size}, together});
    }
  });
}

}  // namespace taper::detail::cpu
