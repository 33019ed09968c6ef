// softmax(q k' * scale + biases, or a constant where masked) v, with any regrouping of the batch between
// the steps. Keys and values whose heads were repeated are read where they lie.
#include <taper/ops.h>

#include <limits>

#include "compiler/patterns.h"
#include "op_args.h"

namespace taper::detail {
namespace {

Shape batch_of(const Tensor& t) { return t.shape().slice(0, t.dim() - 2); }
Shape matrix_of(const Tensor& t) { return t.shape().slice(t.dim() - 2, t.dim()); }

// Undoes reshapes as far as the first that had the same matrices.
Tensor regrouped_from(const Matcher& m, const Tensor& t) {
  Tensor source = t.dim() >= 2 ? m.reshaped_from(t) : Tensor();
  while (source.defined() && (source.dim() < 2 || matrix_of(source) != matrix_of(t)))
    source = m.reshaped_from(source);
  return source;
}

// [batch, heads, rows, features], if `t` is that with each head repeated.
Tensor shared_heads(const Matcher& m, const Tensor& t) {
  const Tensor spread = t.dim() == 4 ? regrouped_from(m, t) : Tensor();
  const Node* expand = m.producer(spread, op_expand::op);
  if (!expand || spread.dim() != 5 || spread.size(0) != t.size(0) || !is_static(t, 1)) return {};
  const auto& column = expand->inputs[0].get<Tensor>();
  Shape once = spread.shape();
  once[2] = 1;
  // Slices of everything, which older releases record for each `:`, change nothing.
  const Node* source = m.producer(column);
  while (source && source->op == &op_slice_Tensor::op && source->inputs[0].get<Tensor>().shape() == once &&
         has_static_shape(source->result()) && has_static_shape(source->inputs[0].get<Tensor>()))
    source = m.producer(source->inputs[0].get<Tensor>());
  if (!source || source->op != &op_unsqueeze::op || column.shape() != once) return {};
  once.erase(2);
  const auto& heads = source->inputs[0].get<Tensor>();
  return heads.shape() == once ? heads : Tensor();
}

// Reads shared heads in place, if keys and values have them alike.
bool share_heads(const Matcher& m, Tensor& key, Tensor& value) {
  const Tensor keys = shared_heads(m, key);
  const Tensor values = shared_heads(m, value);
  if (!keys.defined() || !values.defined() || keys.size(1) != values.size(1)) return false;
  key = keys, value = values;
  return true;
}

// A bias, or a mask, and the scores that it met.
struct Term {
  Tensor tensor, scores;
  double factor = 1;
};

struct Scores {
  Tensor query = {}, key = {};  // The second is transposed.
  double scale = 1;
  std::vector<Term> biases = {};
  Term mask = {};  // Its factor is the constant.
  bool mask_keeps = false, regrouped = false;
};

// `found` holds what lies between `t` and the softmax.
std::optional<Scores> find_scores(const Matcher& m, const Tensor& t, Scores found, int budget) {
  if (budget == 0) return std::nullopt;
  if (const Node* product = m.producer(t, op_batched_matmul::op)) {
    found.query = product->inputs[0].get<Tensor>();
    found.key = product->inputs[1].get<Tensor>();
    return found;
  }
  if (const Tensor source = regrouped_from(m, t); source.defined()) {
    found.regrouped = true;
    return find_scores(m, source, found, budget - 1);
  }
  if (const Tensor source = m.scaled_from(t, found.scale); source.defined())
    return find_scores(m, source, found, budget - 1);
  const std::optional<Pointwise> step = m.step_of(t);
  for (int side = 0; step && side < 2; ++side) {
    const TensorList& x = step->operands;
    Scores next = found;
    const Tensor* source = nullptr;
    if (step->step == Step::add && step->p == 1 && x[1 - side].dtype() == DType::float32) {
      source = &x[side];
      next.biases.push_back({x[1 - side], t, found.scale});
    } else if (step->step == Step::where && x[0].dtype() == DType::bool_ && found.biases.empty() &&
               !found.mask.tensor.defined() && as_number(x[2 - side])) {
      source = &x[1 + side];
      next.mask = {x[0], t, *as_number(x[2 - side]) * found.scale};
      next.mask_keeps = side == 0;
    }
    if (!source || source->shape() != t.shape()) continue;
    if (auto scores = find_scores(m, *source, next, budget - 1)) return scores;
  }
  return std::nullopt;
}

// The softmax's result, if `t` is that with zeros for the rows whose scores are all -inf.
Tensor guarded_softmax(const Matcher& m, const Tensor& t) {
  const std::optional<Pointwise> step = m.step_of(t, Step::where);
  const Node* softmax = step ? m.producer(step->operands[2], op__softmax::op) : nullptr;
  if (!softmax) return {};
  const Node* zeros = m.producer(step->operands[1], op_full_like::op);
  if (zeros ? zeros->input("fill_value").as<double>() != 0 : as_number(step->operands[1]) != 0) return {};
  constexpr float kLow = -std::numeric_limits<float>::infinity();
  constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();
  const Shape lead = Shape::filled(t.dim() - 2, 1);
  const Tensor rows =
      tensor({kLow, kLow, kLow, 1.F, 1.F, kLow, 0.F, 0.F, -3e38F, -3e38F, -kLow, -kLow, kNaN, kLow});
  const Tensor hidden =
      m.probe(step->operands[0], softmax->inputs[0].get<Tensor>(), rows.view(lead + Shape{7, 2}));
  const bool matches = hidden.defined() && hidden.shape() == lead + Shape{7, 1} &&
                       hidden.to_vector<int64_t>() == std::vector<int64_t>{1, 0, 0, 0, 0, 0, 0};
  return matches ? step->operands[2] : Tensor();
}

// Looks through regroupings, and through constant factors if there is a `scale` to take them.
Tensor origin_of(const Matcher& m, Tensor t, bool& regrouped, double* scale) {
  for (;;) {
    Tensor source = regrouped_from(m, t);
    while (source.defined() && source.dim() > 4 && !m.producer(source, op_expand::op))
      source = regrouped_from(m, source);
    if (source.defined() && source.dim() > 4) return t;
    regrouped = regrouped || source.defined();
    if (!source.defined() && scale) source = m.scaled_from(t, *scale);
    if (!source.defined()) return t;
    t = source;
  }
}

// The matrices that `t` is the transpose of, if the graph has them.
Tensor transposed_from(const Matcher& m, const Tensor& t) {
  const Node* node = m.producer(t);
  if (!node || (node->op != &op_transpose_int::op && node->op != &op_permute::op)) return {};
  Shape order = row_major_order(t.dim());
  Values arguments = node->inputs;
  Values results;
  arguments[0] =
      allocate({Shape::filled(t.dim(), 2), DType::float32, order}, true);  // Each stride names a dimension.
  call_meta(*node->op, arguments, results);
  std::swap(order[t.dim() - 2], order.back());
  return results[0].get<Tensor>().strides() == order ? node->inputs[0].get<Tensor>() : Tensor();
}

Replacement match_products(const Matcher& m, const Node& node) {
  Scores start;
  Tensor weights = node.inputs[0].get<Tensor>();
  while (m.has_one_reader(weights) && regrouped_from(m, weights).defined())
    weights = regrouped_from(m, weights), start.regrouped = true;
  const Tensor guarded = guarded_softmax(m, weights);
  const Node* softmax = m.producer(guarded.defined() ? guarded : weights, op__softmax::op);
  if (!softmax || !m.has_one_reader(weights) || weights.dtype() != DType::float32 ||
      wrap_dim(softmax->input("dim").as<int64_t>(), weights.dim()) != weights.dim() - 1)
    return {};
  std::optional<Scores> found = find_scores(m, softmax->inputs[0].get<Tensor>(), start, 10);
  if (!found) return {};
  Scores& s = *found;
  const Tensor query = origin_of(m, s.query, s.regrouped, &s.scale);
  const Tensor transposed = origin_of(m, s.key, s.regrouped, &s.scale);
  Tensor key = transposed_from(m, transposed);
  Tensor value = origin_of(m, node.inputs[1].get<Tensor>(), s.regrouped, nullptr);
  const Shape batch = batch_of(query);
  const bool grouped =
      key.defined() && batch_of(key) == batch && batch_of(value) == batch && share_heads(m, key, value);
  if (product(batch) != product(batch_of(node.result()))) return {};

  return [=, result = node.result(), safe = guarded.defined()] {
    // The kernel has two dimensions for the batch. Regrouping to them needs sizes that never vary.
    const Shape target = batch.size() > 2 ? Shape{product(batch) / batch.back(), batch.back()} : batch;
    const auto regroup = [&](const Tensor& t, const Tensor& like) {
      if (batch_of(like) == target || (!s.regrouped && batch == target)) return t;
      if (!has_static_shape(like)) throw_undecided();
      return t.expand(like.shape()).reshape(target + matrix_of(like));
    };
    Tensor bias;
    for (const auto& [tensor, scores, factor] : s.biases) {
      const Tensor term = regroup(factor == 1 ? tensor : tensor * factor, scores);
      bias = bias.defined() ? bias + term : term;
    }
    const Tensor& mask = s.mask.tensor;
    const Tensor keep =
        mask.defined() ? regroup(s.mask_keeps ? mask : bitwise_not(mask), s.mask.scores) : mask;
    const Tensor keys = grouped         ? key
                        : key.defined() ? regroup(key, key)
                                        : regroup(transposed, transposed).transpose(-2, -1);
    Tensor out = attention(regroup(query, query), keys, grouped ? value : regroup(value, value), bias, false,
                           s.scale, grouped, keep, s.mask.factor, safe);
    if (out.shape() == result.shape()) return out;
    return has_static_shape(result) ? out.reshape(result.shape()) : out.flatten(0, -3);
  };
}

}  // namespace

Replacement match_attention(const Matcher& m, const Node& node) {
  if (node.op == &op_batched_matmul::op) return match_products(m, node);
  if (node.op != &op_attention::op) return {};
  Tensor key = node.input("key").get<Tensor>();
  Tensor value = node.input("value").get<Tensor>();
  if (batch_of(key) != batch_of(node.inputs[0].get<Tensor>()) || !share_heads(m, key, value)) return {};
  Node shared = node;
  shared.input("key") = key;
  shared.input("value") = value;
  shared.input("enable_gqa") = true;
  return [shared] {
    Values results;
    call(*shared.op, shared.inputs, results);
    return results[0].get<Tensor>();
  };
}

}  // namespace taper::detail
