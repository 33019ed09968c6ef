// Walking several strided arrays of one shape together, in memory order and in the longest runs.
#pragma once

#include <taper/shape.h>

#include <array>
#include <span>

#include "base/numbers.h"
#include "cpu/convert.h"

namespace taper::detail::cpu {

// Strides count elements; a broadcast dimension has stride 0.
struct Operand {
  std::byte* data;
  DType dtype;
  Shape strides;

  std::byte* at(int64_t offset) const { return data + offset * itemsize(dtype); }
};

struct Loop {
  static constexpr int kMaxOperands = 4;
  using Offsets = std::array<int64_t, kMaxOperands>;

  // The first operand's strides set the order.
  Loop(const Shape& shape, std::span<const Operand> operands);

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
      move(0, -std::exchange(position[0], 0));
      for (int64_t d = 1; d < sizes.size(); ++d) {
        move(d, 1);
        if (++position[d] < sizes[d]) break;
        move(d, -std::exchange(position[d], 0));
      }
    }
  }

  int64_t count = 1;
  // Innermost first, with dimensions merged where every operand allows. Never empty.
  Shape sizes;
  SmallVector<Offsets> strides;
};

}  // namespace taper::detail::cpu
