// Low-precision tensors as the CPU's matmuls read them: in 32-bit words, each of which holds several
// channels.
#pragma once

#include "backends/cpu/kernels/inner_loops/micro_kernel.h"
#include "ops/support/support.h"

namespace taper::detail {

int64_t values_per_word(DType dtype);
// Returns the weight's shape with its input channels counted in words.
Shape shape_in_words(Shape weight, DType dtype);
// Returns the shape that pack_words gives a weight.
Shape packed_words_shape(const Shape& weight, DType dtype, int64_t groups);

// Returns the format of a weight's words. A uint8 weight holds two int4 values in each byte.
cpu::NumberFormat weight_format(DType dtype);
// Returns the shape of the tensor that was packed, for a weight of that shape and dtype.
Shape stored_shape(const Shape& weight, DType dtype);
// Returns the shape of a 4-bit weight's scales.
Shape group_scales_shape(const Shape& weight);
// Returns a packed weight as float32, by ordinary operators. The last two arguments are for 4-bit weights.
Tensor unpack_weight(const Tensor& packed, const Shape& weight, DType dtype, const Tensor& group_scales,
                     bool uneven);

void check_packed_words(const Tensor& packed, const Shape& weight, DType dtype, int64_t groups);
// Checks an optional tensor that has one value for each output channel.
void check_per_channel(const Tensor& t, DType dtype, int64_t count);

// Whether `t` is dense with `dim` innermost, and starts where a word may.
bool is_word_aligned_matrix(const Tensor& t, int64_t dim);
// Returns `t` as a dense tensor of `dtype` with `dim` innermost, and with each group of channels padded to
// whole words. An int8 input is always copied, so that the caller may make it unsigned in place.
Tensor pad_to_words(const Context& c, const Tensor& t, int64_t dim, int64_t groups, DType dtype,
                    bool is_input = true);
// Views an image from pad_to_words() as [batch, spatial..., words], with float32 standing for a word.
cpu::Operand image_of_words(const Tensor& padded);

}  // namespace taper::detail
