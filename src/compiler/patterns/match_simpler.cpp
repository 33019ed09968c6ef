// Small rewrites that spare a copy or open the way to fusion.
#include <taper/ops.h>

#include "compiler/patterns/patterns.h"
#include "op_args.h"

namespace taper::detail {
namespace {

// Two reshapes are one, which may be a view where the first alone was a copy.
Replacement match_reshapes(const Matcher& m, const Node& node) {
  const auto& input = node.inputs[0].get<Tensor>();
  const Tensor source = m.reshaped_from(input);
  if (!source.defined() || !m.has_one_reader(input) || m.producer(input, op_expand::op)) return {};
  return [source, sizes = node.inputs[1].get<SizeList>()] { return source.reshape(sizes); };
}

// A join that begins as an earlier one did, as in a dense block, extends that one. A plan then keeps both
// in one buffer.
Replacement match_longer_join(const Matcher& m, const Node& node) {
  const auto& pieces = node.inputs[0].get<TensorList>();
  const int64_t dim = node.input("dim").as<int64_t>();
  const Node* earlier = pieces.size() > 2 ? m.last_join() : nullptr;
  // The earlier join may itself have been shortened in this way.
  auto count = std::ssize(pieces) - 1;
  for (const Node* join = earlier; join;
       join = m.producer(join->inputs[0].get<TensorList>()[0], op_cat::op)) {
    const auto& joined = join->inputs[0].get<TensorList>();
    if (join->result().dtype() != node.result().dtype() || join->input("dim").as<int64_t>() != dim) break;
    if (std::ssize(joined) == count &&
        std::ranges::equal(joined, std::span(pieces).first(count), is_same_value))
      return [whole = earlier->result(), last = pieces.back(), dim] { return cat({whole, last}, dim); };
    --count;
    if (joined.size() != 2 || count < 1 || !is_same_value(joined[1], pieces[count])) break;
  }
  return {};
}

// PyTorch decomposes a linear layer on a strided input into a batched product with the weight repeated.
Replacement match_repeated_matrix(const Matcher& m, const Node& node) {
  const auto& input = node.inputs[0].get<Tensor>();
  Tensor weight = node.inputs[1].get<Tensor>();
  const Sizes& sizes = m.sizes();
  if (!sizes.spans(input, node.result(), 2) || !sizes.is_fixed(weight, -2) || !sizes.is_fixed(weight, -1))
    return {};
  if (const Tensor source = m.idly_reshaped_from(weight); source.defined()) weight = source;
  if (const Node* expand = m.producer(weight, op_expand::op)) weight = expand->inputs[0].get<Tensor>();
  if (symbol_of(weight) != kNoSymbol) return {};
  while (weight.dim() > 2 && (weight.size(0) == 1 || weight.stride(0) == 0)) weight = weight[0];
  if (weight.dim() != 2) return {};
  return [input, weight] { return linear(input, weight.t()); };
}

// A formula keeps the dimension that it reduces.
Replacement match_dropped_row(const Matcher& m, const Node& node) {
  const std::optional<Reduction> r = as_reduction(node);
  if (!r || r->keepdim || r->dim != r->input.dim() - 1 || !m.step_of(r->input)) return {};
  return [x = r->input, step = r->step] {
    return (step == PointwiseOp::row_sum   ? sum(x, {-1}, true)
            : step == PointwiseOp::row_max ? amax(x, {-1}, true)
                                           : amin(x, {-1}, true))
        .squeeze(-1);
  };
}

// Signed bytes between a quantization and its inverse become unsigned, which the kernels take as they are.
Replacement match_signed_bytes(const Matcher& m, const Node& node) {
  const Node* source = m.producer(node.inputs[0].get<Tensor>(), op_quantize_per_tensor::op);
  const Tensor zero = node.input("zero").as<Tensor>();
  if (!source || source->result().dtype() != DType::int8 || !zero.defined() || zero.dtype() != DType::int32 ||
      !is_constant(zero))
    return {};
  const auto shifted = [&](const char* name) {
    return std::clamp<int64_t>(source->input(name).as<int64_t>(), -4096, 4096) + 128;
  };
  return [x = source->inputs[0].get<Tensor>(), by = source->input("scale").as<double>(),
          level = shifted("zero_point"), low = shifted("quant_min"), high = shifted("quant_max"),
          scale = node.input("scale").get<Tensor>(), zero = zero + 128, dtype = node.result().dtype()] {
    return dequantize_bytes(quantize_per_tensor(x, by, level, low, high, DType::uint8), scale, zero, dtype);
  };
}

// Rounding keeps the order of values, so it may come before a maximum, where a product may take it in.
Replacement match_pooled_bytes(const Matcher& m, const Node& node) {
  const auto& pooled = node.inputs[0].get<Tensor>();
  const Node* pool = m.has_one_reader(pooled) ? m.producer(pooled, op_max_pool::op) : nullptr;
  if (!pool || node.result().dtype() != DType::uint8 || !(node.input("scale").as<double>() > 0)) return {};
  return [first = node, second = *pool]() mutable {
    Values results;
    first.inputs[0] = second.inputs[0];
    call(*first.op, first.inputs, results);
    second.inputs[0] = results[0];
    call(*second.op, second.inputs, results);
    return results[1].get<Tensor>();
  };
}

}  // namespace

Replacement match_simpler(const Matcher& m, const Node& node) {
  if (node.op == &op_view::op || node.op == &op_reshape::op) return match_reshapes(m, node);
  if (node.op == &op_cat::op) return match_longer_join(m, node);
  if (node.op == &op_batched_matmul::op) return match_repeated_matrix(m, node);
  if (node.op == &op_dequantize_bytes::op) return match_signed_bytes(m, node);
  if (node.op == &op_quantize_per_tensor::op) return match_pooled_bytes(m, node);
  return match_dropped_row(m, node);
}

}  // namespace taper::detail
