// The parts of a key for Tensor::at() and Tensor::put_at(), which index as Python does.
#pragma once

#include <taper/tensor.h>

#include <variant>

namespace taper {

// Python's None: a new dimension of size 1, or an omitted end of a slice.
inline constexpr std::nullopt_t None = std::nullopt;

// Python's `...`, which stands for all the dimensions that the key does not name.
inline constexpr struct EllipsisType {
} Ellipsis;

// Python's `start:stop:step`.
struct Slice {
  // The first index, and the index after the last. Either may be None.
  std::optional<int64_t> start = {}, stop = {};
  // The distance between the indices.
  int64_t step = 1;
};

// One part of a key.
struct Index {
  // An integer, a bool, None, Ellipsis and a Slice each convert to an Index.
  template <std::integral I>
  Index(I number) {
    if constexpr (std::is_same_v<I, bool>)
      value = number;
    else
      value = static_cast<int64_t>(number);
  }
  Index(std::nullopt_t /*none*/) {}
  Index(EllipsisType ellipsis) : value(ellipsis) {}
  Index(Slice slice) : value(slice) {}
  // So does a tensor of indices, or a mask.
  Index(Tensor tensor) : value(std::move(tensor)) {}

  std::variant<std::monostate, bool, int64_t, EllipsisType, Slice, Tensor> value;
};

}  // namespace taper
