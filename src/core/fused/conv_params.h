// The settings of a convolution, as one argument of Taper's fused operators.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace taper::detail {

// Each list has one entry for each spatial dimension, or one entry for them all. Whether the settings suit
// the input and the weight is for the operator to check. A linear layer has the default, with empty lists.
//
// The text form leaves out empty lists:
//   stride=[2, 2], padding=[1], dilation=[1], groups=1
struct ConvParams {
  // Reads the text form, and throws an Error if it cannot.
  static ConvParams parse(std::string_view text);

  // These are not Shapes, as three of those would make every Value larger.
  std::vector<int64_t> stride = {};
  std::vector<int64_t> padding = {};
  std::vector<int64_t> dilation = {};
  int64_t groups = 1;
};

std::string to_string(const ConvParams& params);

}  // namespace taper::detail
