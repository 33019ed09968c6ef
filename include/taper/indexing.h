// The parts of a key for Tensor::at() and put_at(), which index as Python does.
#pragma once

#include <taper/tensor.h>

#include <variant>

namespace taper {

// A new dimension of size 1, or a missing end of a slice.
inline constexpr std::nullopt_t None = std::nullopt;

inline constexpr struct EllipsisType {
} Ellipsis;

struct Slice {
  std::optional<int64_t> start = {}, stop = {};
  int64_t step = 1;
};

struct Index {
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
  // Indices or a mask.
  Index(Tensor tensor) : value(std::move(tensor)) {}

  std::variant<std::monostate, bool, int64_t, EllipsisType, Slice, Tensor> value;
};

}  // namespace taper
