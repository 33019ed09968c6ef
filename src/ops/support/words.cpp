#include "ops/support/words.h"

#include <algorithm>
#include <cstring>

#include "backends/cpu/kernels/matmul/packed_weight.h"

namespace taper::detail {

int64_t values_per_word(DType dtype) {
  check(itemsize(dtype) <= 4, "a word cannot hold {}", dtype);
  return 4 / itemsize(dtype);
}

Shape shape_in_words(Shape weight, DType dtype) {
  check(weight.size() >= 2 && std::ranges::min(weight) > 0, "a weight of shape {} cannot be packed", weight);
  weight[1] = ceil_div(weight[1], values_per_word(dtype));
  return weight;
}

Shape packed_words_shape(const Shape& weight, DType dtype, int64_t groups) {
  const Shape words = shape_in_words(weight, dtype);
  check(groups > 0 && weight[0] % groups == 0, "a weight of shape {} cannot be packed in {} groups", weight,
        groups);
  const int64_t width = cpu::panel_width(weight[0] / groups);
  return {groups, ceil_div(weight[0] / groups, width), product(words.slice(1, words.size())), width};
}

cpu::NumberFormat weight_format(DType dtype) {
  if (dtype == DType::float32) return cpu::NumberFormat::float32;
  if (dtype == DType::bfloat16) return cpu::NumberFormat::bfloat16;
  if (dtype == DType::float16) return cpu::NumberFormat::float16;
  return dtype == DType::uint8 ? cpu::NumberFormat::int4 : cpu::NumberFormat::int8;
}

Shape stored_shape(const Shape& weight, DType dtype) {
  return dtype == DType::uint8 ? Shape{weight[0], weight[1] / 2} : weight;
}

Shape group_scales_shape(const Shape& weight) { return {weight[0], weight[1] / kInt4Group}; }

Tensor unpack_weight(const Tensor& packed, const Shape& weight, DType dtype, const Tensor& group_scales,
                     bool uneven) {
  const Tensor values = unpack_words(packed, stored_shape(weight, dtype), dtype);
  if (dtype != DType::uint8) return values.to(DType::float32);
  return dequantize_int4(values, unpack_words(group_scales, group_scales_shape(weight), DType::bfloat16),
                         DType::float32, uneven);
}

void check_packed_words(const Tensor& packed, const Shape& weight, DType dtype, int64_t groups) {
  check(packed.defined() && packed.dtype() == DType::float32 && packed.is_contiguous() &&
            packed.shape() == packed_words_shape(weight, dtype, groups),
        "the packed weight is not what pack_words gives for {} of shape {}", dtype, weight);
}

void check_per_channel(const Tensor& t, DType dtype, int64_t count) {
  check(!t.defined() || (t.dtype() == dtype && t.shape() == Shape{count} && t.is_contiguous()),
        "expected {} contiguous values of {}, one for each output", count, dtype);
}

bool is_word_aligned_matrix(const Tensor& t, int64_t dim) {
  return is_dense(t, order_with_last(t.dim(), dim)) && reinterpret_cast<uintptr_t>(pointer(t)) % 4 == 0;
}

Tensor pad_to_words(const Context& c, const Tensor& t, int64_t dim, int64_t groups, DType dtype,
                    bool is_input) {
  const int64_t channels = t.size(dim) / groups;
  const int64_t padded = round_up(channels, values_per_word(dtype));
  const Shape order = order_with_last(t.dim(), dim);
  if (!(is_input && dtype == DType::int8) && padded == channels && t.dtype() == dtype &&
      is_word_aligned_matrix(t, dim))
    return t;
  Shape shape = t.shape();
  shape[dim] = groups * padded;
  Tensor words = allocate({shape, dtype, dense_strides(shape, order)});
  if (padded == channels && dtype == DType::bfloat16 && t.dtype() == DType::float32 && is_input &&
      is_dense(t, order)) {
    c.parallel_for(ceil_div(t.numel(), 64), 16, [&](int64_t begin, int64_t end) {
      cpu::kernels().round_to_bfloat16(cpu::as_words(pointer(words)) + begin * 32, 0,
                                       pointer<float>(t) + begin * 64, 0, 1,
                                       std::min(end * 64, t.numel()) - begin * 64);
    });
    return words;
  }
  if (padded == channels) {
    copy_into(c, words, t);
    return words;
  }
  std::memset(pointer(words), 0, nbytes(words));
  const Tensor to = words.unflatten(dim, {groups, padded});
  const Tensor from = t.unflatten(dim, {groups, channels});
  // If there are few channels, as in an image, they are copied one at a time, which makes the inner loops
  // long.
  const int64_t step = channels < 8 ? 1 : channels;
  for (int64_t i = 0; i < channels; i += step)
    copy_into(c, to.narrow(dim + 1, i, step), from.narrow(dim + 1, i, step));
  return words;
}

cpu::Operand image_of_words(const Tensor& padded) {
  Shape shape = padded.shape();
  shape.erase(1);
  shape.push_back(padded.size(1) / values_per_word(padded.dtype()));
  return {pointer(padded), DType::float32, dense_strides(shape)};
}

}  // namespace taper::detail
