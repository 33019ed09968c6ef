// Chooses a linear layer's 4-bit values so that its results change least, given what its inputs are like.
//
// This is GPTQ: the columns are rounded in turn, and each column's error is fed to the later ones, which make
// up for it as far as their inputs are correlated with its input.
#pragma once

#include "quantization/layers.h"

namespace taper::detail {

// Sums over the rows that enter a layer. They are float32.
struct InputMoments {
  Tensor products;  // [inputs, inputs]: the sum of each row's outer product with itself.
  int64_t rows = 0;
};

struct RoundedWeight {
  IntegerWeight integers;  // They stand for the weight over `column_scales`.
  Tensor column_scales;
};

// Rounds a float32 weight of [outputs, inputs]. `drift` has that shape too. It is the sum of the outer
// products of what each result lacks, because of the earlier layers' errors, with the input. The column
// scales get the dtype `dtype`. It returns nothing if the moments are zeros or not finite.
std::optional<RoundedWeight> round_with_feedback(const Tensor& weight, const InputMoments& moments,
                                                 const Tensor& drift, bool uneven, DType dtype);

}  // namespace taper::detail
