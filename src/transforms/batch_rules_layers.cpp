// The rules of vmap for the operators of layers: matmuls, convolutions, pooling, norms and attention.
#include "op_args.h"
#include "transforms/batch_rules.h"

namespace taper::detail {
namespace {

// Joins the batch to the examples' own first dimension.
Tensor joined(const BatchCall& b, const Tensor& t) { return b.batch(t).flatten(0, 1); }

// Undoes joined() for a result that has the first dimension of the example `like`.
Tensor parted(const BatchCall& b, const Tensor& result, const Tensor& like) {
  return result.unflatten(0, {b.size(), b.sizes(like)[0]});
}

// For an operator that works on each index of its tensors' first dimension alone.
Batches on_joined_batch(const BatchCall& b) {
  bool fits = true;
  for (const Value& argument : b.arguments) {
    for_tensors(argument,
                [&](const Tensor& t) { fits = fits && t.dim() > 0 && t.size(0) == b.first().size(0); });
  }
  if (!fits) return std::nullopt;
  TensorList results = b.run(b.converted([&](const Tensor& t) { return joined(b, t); }));
  for (Tensor& t : results) t = parted(b, t, b.first());
  return results;
}

// For pooling and resizing, which take the last dimensions as the image and any before them as its channels.
Batches on_images(const BatchCall& b) {
  const auto is_list = [](const Value& argument) { return argument.is<SizeList>(); };
  const int64_t image_rank = std::ranges::find_if(b.arguments, is_list)->get<SizeList>().size();
  return b.first().dim() > image_rank ? on_joined_batch(b) : std::nullopt;
}

// Each example has its own weight.
Tensor linear_with_weights(const BatchCall& b, const Tensor& input, const Tensor& weight) {
  const SizeList sizes = b.sizes(input);
  const SizeList outer = sizes.slice(0, sizes.size() - 1);
  const SizeList shape = SizeList{b.size()} + outer + b.sizes(weight).slice(0, weight.dim() - 1);
  const SizeList matrix{product(outer), sizes.back()};
  const Tensor weights = b.inner(weight);
  if (b.is_batched(input)) {
    const Tensor rows = b.inner(input).reshape(SizeList{b.size()} + matrix);
    return batched_matmul(rows, b.aligned(weight, 2).mT()).view(shape);
  }
  // With one row on either side, the batch adds rows to the other side of a single matmul.
  if (weight.dim() == 1) return linear(weights, input.reshape(matrix)).view(shape);
  if (matrix[0].id_() == kNoSymbol && matrix[0].value() == 1)
    return linear(weights, input.reshape(matrix)).view(shape);
  return batched_matmul(input.reshape(matrix), weights.mT()).view(shape);
}

Tensor linear_batch(const BatchCall& b, const op_linear::Args& a) {
  if (a.input.dim() == 0 || a.weight.dim() == 0 || a.weight.dim() > 2) return {};
  const int64_t rank = a.input.dim() + a.weight.dim() - 2;
  if (a.bias.defined() && (a.bias.dim() > rank || a.bias.dtype() != a.input.dtype())) return {};
  Tensor product;
  if (b.is_batched(a.weight))
    product = linear_with_weights(b, a.input, a.weight);
  else if (!b.is_batched(a.bias))
    return linear(b.inner(a.input), a.weight, a.bias);
  else
    product = linear(b.inner(a.input), a.weight);
  return a.bias.defined() ? product + b.aligned(a.bias, rank) : product;
}

// The examples' dense matrices become further columns of one product.
Tensor sparse_mm_batch(const BatchCall& b, const op_sparse_mm::Args& a) {
  if (a.dense.dim() != 2 || b.is_batched(a.values) || b.vmap.owns_any(b.arguments.subspan(2))) return {};
  return sparse_mm(a.values, b.inner(a.dense).transpose(0, 1).flatten(1), a.by_row, a.by_column)
      .unflatten(1, {b.size(), b.sizes(a.dense)[1]})
      .transpose(0, 1);
}

// Puts the examples side by side as groups of channels: [batch, n, c, ...] becomes [n, batch * c, ...].
Tensor as_groups(const BatchCall& b, const Tensor& t) { return b.batch(t).transpose(0, 1).flatten(1, 2); }

Tensor convolution_batch(const BatchCall& b, const op_convolution::Args& a) {
  const int64_t rank = a.input.dim();
  if (rank < 3 || a.weight.dim() != rank || (a.bias.defined() && a.bias.dim() != 1) ||
      b.size().example_() == 0)
    return {};
  const auto convolve = [&](const Tensor& input, const Tensor& weight, const Tensor& bias, Size groups) {
    return convolution(input, weight, bias, a.stride, a.padding, a.dilation, a.transposed, a.output_padding,
                       groups);
  };
  if (!b.is_batched(a.weight) && !b.is_batched(a.bias))
    return parted(b, convolve(joined(b, a.input), a.weight, a.bias, a.groups), a.input);
  if (!b.is_batched(a.weight)) {
    const Tensor plain = b.is_batched(a.input)
                             ? parted(b, convolve(joined(b, a.input), a.weight, {}, a.groups), a.input)
                             : convolve(a.input, a.weight, {}, a.groups);
    const SizeList along_channels = SizeList{b.size(), 1, b.sizes(a.bias)[0]} + SizeList::filled(rank - 2, 1);
    return plain + b.inner(a.bias).reshape(along_channels);
  }
  // The examples' filters become further output channels, of one shared input or of a group each.
  const bool shares_input = !b.is_batched(a.input) && !a.transposed && a.groups == 1;
  const Tensor bias = a.bias.defined() ? joined(b, a.bias) : a.bias;
  const Tensor result = shares_input
                            ? convolve(a.input, joined(b, a.weight), bias, 1)
                            : convolve(as_groups(b, a.input), joined(b, a.weight), bias, a.groups * b.size());
  return result.unflatten(1, {b.size(), -1}).transpose(0, 1);
}

// The gradient of a convolution's weight, for each example. `small` is the gradient of the result.
Tensor correlate_batch(const BatchCall& b, const op_correlate::Args& a) {
  if (a.small.dim() < 3 || a.large.dim() < 3 || b.size().id_() != kNoSymbol || b.size().value() == 0)
    return {};
  const bool shares_input = !b.is_batched(a.large) && a.groups == 1;
  // For an image's few channels, the ref's matmul over windows is twice as fast as the kernel's narrow
  // groups.
  constexpr int64_t kFewChannels = 4;
  if (!shares_input && a.groups == 1 && a.large.size(1) <= kFewChannels) return {};
  return correlate(as_groups(b, a.small), shares_input ? a.large : as_groups(b, a.large), a.kernel, a.stride,
                   a.padding, a.dilation, shares_input ? 1 : a.groups * b.size().value())
      .unflatten(0, {b.size(), b.sizes(a.small)[1]});
}

// For layer norm and RMS norm. With a weight or a bias for each example, the ref runs.
Batches row_norm(const BatchCall& b) {
  const bool has_rows = b.first().dim() >= b.arguments[1].get<SizeList>().size();
  if (!has_rows || b.vmap.owns_any(b.arguments.subspan(1))) return std::nullopt;
  return b.run(b.converted([&](const Tensor& t) { return b.inner(t); }));
}

// For attention and its backward operator. The kernels have one dimension before the heads.
Batches attention_batch(const BatchCall& b) {
  const int64_t rank = b.first().dim();
  const int first_mask = b.op.find("attn_mask");
  for (const Value& argument : b.arguments.first(first_mask)) {
    const auto& t = argument.get<Tensor>();
    if (t.dim() != rank || rank < 2 || (rank >= 4 && t.size(0) != b.first().size(0))) return std::nullopt;
  }
  Values given(b.arguments.begin(), b.arguments.end());
  for (int i = 0; i < std::ssize(given); ++i) {
    if (!given[i].is<Tensor>()) continue;
    auto& t = given[i].get<Tensor>();
    if (i < first_mask) {
      t = rank < 4 ? b.batch(t) : joined(b, t);
    } else if (t.dim() > rank) {
      return std::nullopt;
    } else if (rank < 4) {
      t = b.aligned(t, rank);
    } else if (b.is_batched(t) || t.dim() == rank) {
      const SizeList leading{b.size(), b.sizes(b.first())[0]};
      t = b.aligned(t, rank).expand(leading + SizeList::filled(rank - 1, -1)).flatten(0, 1);
    }
  }
  TensorList results = b.run(given);
  for (Tensor& t : results) t = rank < 4 ? t : parted(b, t, b.first());
  return results;
}

// For the cross-entropy of rows and its backward operator.
Batches on_rows_of_scores(const BatchCall& b) {
  return b.arguments[b.op.find("self")].get<Tensor>().dim() > 1 ? on_joined_batch(b) : std::nullopt;
}

}  // namespace

void add_layer_rules(BatchRules& rules) {
  rules.add<op_linear>(linear_batch);
  rules.add<op_sparse_mm>(sparse_mm_batch);
  rules.add<op_convolution>(convolution_batch);
  rules.add<op_correlate>(correlate_batch);
  rules.add(
      "taper::max_pool taper::max_pool_places taper::max_pool_backward taper::avg_pool "
      "taper::avg_pool_backward taper::adaptive_avg_pool taper::adaptive_avg_pool_backward "
      "taper::adaptive_max_pool_places taper::resize taper::resize_backward taper::patches",
      on_images);
  rules.add("aten::grid_sampler taper::fold", on_joined_batch);
  rules.add("taper::softmax_loss taper::softmax_loss_backward", on_rows_of_scores);
  rules.add("aten::native_layer_norm aten::rms_norm", row_norm);
  rules.add("taper::attention taper::attention_backward", attention_batch);
}

}  // namespace taper::detail
