// Walks several strided arrays of one shape together, as ATen's TensorIterator does: in memory order, and in
// the longest runs that their strides allow.
#pragma once

#include <taper/shape.h>

#include <array>
#include <optional>
#include <span>

#include "backends/cpu/kernels/pointwise/convert.h"
#include "base/numbers.h"

namespace taper::detail::cpu {

// A strided array, whose shape is given elsewhere. Strides count elements, and a broadcast dimension has a
// stride of 0.
struct Operand {
  std::byte* data;
  DType dtype;
  Shape strides;

  std::byte* at(int64_t offset) const { return data + offset * itemsize(dtype); }
};

// Returns the distance between neighbouring elements in row-major order, if that is always the same.
inline std::optional<int64_t> even_stride(const Shape& shape, const Shape& strides) {
  int64_t stride = 0;
  for (int64_t d = shape.size() - 1, count = 1; d >= 0; count *= shape[d--]) {
    if (shape[d] == 1) continue;
    if (count == 1) stride = strides[d];
    if (strides[d] != stride * count) return std::nullopt;
  }
  return stride;
}

template <int kMaxOperands>
struct BasicLoop {
  // An offset or a stride for each operand, in elements.
  using Offsets = std::array<int64_t, kMaxOperands>;

  // The first operand's strides set the order of the dimensions. With `by_rows`, the last dimension is
  // innermost whatever its stride, and is not merged with another.
  BasicLoop(const Shape& shape, std::span<const Operand> operands, bool by_rows = false) {
    Shape order;
    if (by_rows) order.push_back(shape.size() - 1);
    const int64_t fixed = order.size();
    // An insertion sort by stride, which leaves out dimensions of size 1.
    for (int64_t d = shape.size() - 1 - fixed; d >= 0; --d) {
      if (shape[d] == 1) continue;
      int64_t place = order.size();
      while (place > fixed && operands[0].strides[order[place - 1]] > operands[0].strides[d]) --place;
      order.insert(place, d);
    }
    for (const int64_t d : order) {
      Offsets step{};
      bool continues = sizes.size() > fixed;
      for (size_t i = 0; i < operands.size(); ++i) {
        step[i] = operands[i].strides[d];
        continues = continues && step[i] == strides.back()[i] * sizes.back();
      }
      count *= shape[d];
      if (continues) {
        sizes.back() *= shape[d];
      } else {
        sizes.push_back(shape[d]);
        strides.push_back(step);
      }
    }
    if (!sizes.empty()) return;
    // A single element is a contiguous run of one.
    sizes.push_back(1);
    strides.push_back({});
    strides[0].fill(1);
  }

  // Calls body(offsets, length) for each innermost run of elements [begin, end).
  template <class Body>
  void for_runs(int64_t begin, int64_t end, Body body) const {
    Shape position = sizes;
    Offsets offsets{};
    const auto move = [&](int64_t d, int64_t steps) {
      for (int i = 0; i < kMaxOperands; ++i) offsets[i] += steps * strides[d][i];
    };
    for (int64_t d = 0, rest = begin; d < sizes.size(); rest /= sizes[d++])
      move(d, position[d] = rest % sizes[d]);
    while (begin < end) {
      const int64_t length = std::min(sizes[0] - position[0], end - begin);
      body(offsets, length);
      begin += length;
      // Go to the start of the next run, carrying into the outer dimensions as an odometer does.
      move(0, -std::exchange(position[0], 0));
      for (int64_t d = 1; d < sizes.size(); ++d) {
        move(d, 1);
        if (++position[d] < sizes[d]) break;
        move(d, -std::exchange(position[d], 0));
      }
    }
  }

  int64_t count = 1;  // The number of elements.
  // The dimensions, innermost first, merged where every operand allows. There is always at least one.
  Shape sizes;
  SmallVector<Offsets> strides;
};
using Loop = BasicLoop<4>;

}  // namespace taper::detail::cpu
