// Printing a tensor with other settings than those of to_string().
#pragma once

#include <taper/tensor.h>

namespace taper::detail {

struct PrintOptions {
  // The digits after the decimal point. Without a value, a number has up to six significant digits.
  std::optional<int> precision;
  // A tensor with more elements than `threshold` shows only `edge_items` entries at each end of a dimension.
  int64_t threshold = 200;
  int64_t edge_items = 3;
  // A row that would be longer continues on the next line.
  std::optional<int64_t> line_width;
  // Whether numbers have exponents. Without a value, only very large and very small ones do.
  std::optional<bool> scientific;
};

std::string print_tensor(const Tensor& tensor, const PrintOptions& options);

}  // namespace taper::detail
