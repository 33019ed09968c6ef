// Small rewrites that save a copy, or that let a later pass fuse more.
#include <taper/ops.h>

#include <limits>

#include "compiler/passes/fused_matmuls.h"
#include "compiler/patterns/patterns.h"

namespace taper::detail {
namespace {

// Two reshapes in a row become one, which may be a view where the first alone was a copy.
Replacement match_double_reshape(const Matcher& m, const Reshape& reshape) {
  const Tensor source = m.reshaped_from(reshape.input);
  if (!source.defined() || !m.has_one_reader(reshape.input) ||
      calls<nodes::expand>(m.producer(reshape.input)))
    return {};
  return [source, sizes = reshape.sizes] { return source.reshape(sizes); };
}

// cat([a, b, c]) becomes cat([ab, c]) if the graph has just made ab = cat([a, b]), as a DenseNet's blocks do.
// A plan then keeps both results in one buffer.
Replacement match_growing_cat(const Matcher& m, const nodes::cat& call, const Tensor& result) {
  const TensorList& pieces = call.tensors;
  const int64_t dim = call.dim.value();
  const Node* const previous = pieces.size() > 2 ? m.last_cat() : nullptr;
  // The previous cat must hold the first `count` pieces. It may itself have been shortened in this way.
  auto count = std::ssize(pieces) - 1;
  const Node* node = previous;
  while (const auto earlier = match<nodes::cat>(node)) {
    if (node->result().dtype() != result.dtype() || earlier->dim.value() != dim) break;
    if (std::ranges::equal(earlier->tensors, std::span(pieces).first(count), is_same_value))
      return [head = previous->result(), last = pieces.back(), dim] { return cat({head, last}, dim); };
    --count;
    if (earlier->tensors.size() != 2 || count < 1 || !is_same_value(earlier->tensors[1], pieces[count]))
      break;
    node = m.producer(earlier->tensors[0]);
  }
  return {};
}

// PyTorch decomposes a linear layer on a strided input into a batched matmul with the weight expanded. This
// makes it a linear layer again, whose weight can be packed.
Replacement match_expanded_weight(const Matcher& m, const nodes::batched_matmul& matmul,
                                  const Tensor& result) {
  const Sizes& sizes = m.sizes();
  Tensor weight = matmul.other;
  if (!sizes.spans(matmul.self, result, 2) || !sizes.is_fixed(weight, -2) || !sizes.is_fixed(weight, -1))
    return {};
  if (const Tensor source = m.noop_reshaped_from(weight); source.defined()) weight = source;
  if (const auto expand = m.made_by<nodes::expand>(weight)) weight = expand->self;
  if (!is_constant(weight)) return {};
  while (weight.dim() > 2 && (weight.size(0) == 1 || weight.stride(0) == 0)) weight = weight[0];
  if (weight.dim() != 2) return {};
  return [input = matmul.self, weight] { return linear(input, weight.t()); };
}

Tensor reduce_last_dim(PointwiseOp op, const Tensor& x) {
  if (op == PointwiseOp::row_sum) return sum(x, {-1}, true);
  return op == PointwiseOp::row_max ? amax(x, {-1}, true) : amin(x, {-1}, true);
}

// A fused program can hold a reduction only with keepdim. So one without becomes that and a squeeze, if there
// is a pointwise node before it to fuse with.
Replacement match_reduction_without_keepdim(const Matcher& m, const Node& node) {
  const std::optional<DimReduction> reduction = match_dim_reduction(node);
  if (!reduction || reduction->keepdim || reduction->dim != reduction->input.dim() - 1 ||
      !m.pointwise_of(reduction->input))
    return {};
  return [op = reduction->op, x = reduction->input] { return reduce_last_dim(op, x).squeeze(-1); };
}

// Models that come from TensorFlow pad with zeros before each convolution. The convolution can do that
// itself, if both ends get the same.
Replacement match_padded_convolution(const Matcher& m, nodes::convolution convolution) {
  const auto pad = m.made_by<nodes::constant_pad_nd>(convolution.input);
  const int64_t dims = convolution.weight.dim() - 2;
  const std::optional<ConvParams> conv = pad ? conv_params_of(convolution) : std::nullopt;
  if (!pad || !conv || !are_constant(pad->pad, pad->value) || pad->value.is_complex() ||
      pad->value.to<double>() != 0)
    return {};
  Shape padding = for_each_spatial_dim(conv->padding, convolution.input);
  const Shape amounts = values(pad->pad);
  if (padding.size() != dims || amounts.size() > 2 * dims) return {};
  for (int64_t i = 0; i < amounts.size(); i += 2) {
    if (amounts[i] != amounts[i + 1] || amounts[i] < 0) return {};
    padding[dims - 1 - i / 2] += amounts[i];
  }
  convolution.input = pad->self;
  convolution.padding = padding;
  return [convolution] { return call_with(convolution); };
}

// Models pad an image to a whole number of windows, which most images already are.
Replacement match_empty_padding(const nodes::constant_pad_nd& pad) {
  if (!is_constant(pad.pad) ||
      std::ranges::any_of(values(pad.pad), [](int64_t amount) { return amount != 0; }))
    return {};
  return [x = pad.self] { return x; };
}

// Where a size varies, PyTorch records a slice for a plain `:`. It would hide the other patterns.
Replacement match_whole_slice(const nodes::slice_Tensor& slice) {
  const auto is = [](const std::optional<Size>& size, int64_t value) {
    return !size || (is_constant(*size) && size->value() == value);
  };
  if (!is(slice.start, 0) || !is(slice.end, std::numeric_limits<int64_t>::max()) || !is(slice.step, 1))
    return {};
  return [x = slice.self] { return x; };
}

// max(dim) gathers its values at the indices that it finds. If only the values are read, amax is much faster.
// Its gradient differs, as it is shared among equal values.
template <class FindIndices>
bool gathers_extremes(const Matcher& m, const nodes::gather& gather) {
  const auto indices = m.has_one_reader(gather.index) ? m.made_by<FindIndices>(gather.index) : std::nullopt;
  const int64_t rank = gather.self.dim();
  return indices && !m.keeps_gradients() && rank > 0 && is_same_value(indices->self, gather.self) &&
         indices->dim && indices->keepdim.value() &&
         wrap_dim(indices->dim->value(), rank) == wrap_dim(gather.dim.value(), rank);
}

Replacement match_gathered_extremes(const Matcher& m, const nodes::gather& gather) {
  const bool is_maximum = gathers_extremes<nodes::argmax>(m, gather);
  if (!is_maximum && !gathers_extremes<nodes::argmin>(m, gather)) return {};
  return [is_maximum, x = gather.self, dim = gather.dim.value()] {
    return is_maximum ? amax(x, {dim}, true) : amin(x, {dim}, true);
  };
}

// A quantization to int8 and its inverse become ones to uint8, which the kernels take without a copy.
Replacement match_signed_quantization(const Matcher& m, nodes::dequantize_bytes dequantize) {
  auto quantize = m.made_by<nodes::quantize_per_tensor>(dequantize.self);
  if (!quantize || dequantize.self.dtype() != DType::int8 || !dequantize.zero.defined() ||
      dequantize.zero.dtype() != DType::int32 || !is_constant(dequantize.zero) ||
      !is_constant(quantize->scale))
    return {};
  for (Size* level : {&quantize->zero_point, &quantize->quant_min, &quantize->quant_max}) {
    // The clamp keeps a malformed level from overflowing, and leaves it out of range.
    *level = std::clamp<int64_t>(level->value(), -4096, 4096) + 128;
  }
  quantize->dtype = DType::uint8;
  dequantize.zero = dequantize.zero + 128;
  return [quantize = *quantize, dequantize]() mutable {
    dequantize.self = call_with(quantize);
    return call_with(dequantize);
  };
}

// Quantizing keeps the order of values, so it may come before a max pool instead of after it. A matmul before
// the pool can then take the quantization in.
Replacement match_quantized_max_pool(const Matcher& m, nodes::quantize_per_tensor quantize,
                                     const Tensor& result) {
  auto pool = m.has_one_reader(quantize.input) ? m.made_by<nodes::max_pool>(quantize.input) : std::nullopt;
  if (!pool || result.dtype() != DType::uint8 || !(quantize.scale.value() > 0)) return {};
  quantize.input = pool->self;
  return [quantize, pool = *pool]() mutable {
    pool.self = call_with(quantize);
    return call_with(pool);
  };
}

}  // namespace

Replacement match_simplification(const Matcher& m, const Node& node) {
  if (const std::optional<Reshape> reshape = match_reshape(&node)) return match_double_reshape(m, *reshape);
  if (const auto call = match<nodes::cat>(node)) return match_growing_cat(m, *call, node.result());
  if (const auto call = match<nodes::batched_matmul>(node))
    return match_expanded_weight(m, *call, node.result());
  if (const auto call = match<nodes::convolution>(node)) return match_padded_convolution(m, *call);
  if (const auto call = match<nodes::constant_pad_nd>(node)) return match_empty_padding(*call);
  if (const auto call = match<nodes::slice_Tensor>(node)) return match_whole_slice(*call);
  if (const auto call = match<nodes::gather>(node)) return match_gathered_extremes(m, *call);
  if (const auto call = match<nodes::dequantize_bytes>(node)) return match_signed_quantization(m, *call);
  if (const auto call = match<nodes::quantize_per_tensor>(node))
    return match_quantized_max_pool(m, *call, node.result());
  return match_reduction_without_keepdim(m, node);
}

}  // namespace taper::detail
