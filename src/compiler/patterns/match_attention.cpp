// softmax(q k' * scale + biases, or a constant where masked) v, with any regrouping of the batch between
// the steps. Keys and values whose heads were repeated are read where they lie.
#include <taper/ops.h>

#include <cmath>
#include <limits>

#include "compiler/patterns/patterns.h"
#include "core/size.h"
#include "op_args.h"

namespace taper::detail {
namespace {

Shape batch_of(const Tensor& t) { return t.shape().slice(0, t.dim() - 2); }
Shape matrix_of(const Tensor& t) { return t.shape().slice(t.dim() - 2, t.dim()); }

// `source` has as many elements as `t`.
bool has_same_matrices(const Matcher& m, const Tensor& source, const Tensor& t) {
  if (source.dim() < 2) return false;
  const Sizes& sizes = m.sizes();
  return (sizes.are_equal(source, -2, t, -2) && sizes.are_equal(source, -1, t, -1)) ||
         sizes.is_idle_reshape(source, t);
}

// Undoes reshapes as far as the first that had the same matrices.
Tensor regrouped_from(const Matcher& m, const Tensor& t) {
  Tensor source = t.dim() >= 2 ? m.reshaped_from(t) : Tensor();
  while (source.defined() && !has_same_matrices(m, source, t)) source = m.reshaped_from(source);
  return source;
}

// [batch, heads, rows, features], if `t` is that with each head repeated.
Tensor shared_heads(const Matcher& m, const Tensor& t) {
  const Tensor spread = t.dim() == 4 ? regrouped_from(m, t) : Tensor();
  const Node* expand = m.producer(spread, op_expand::op);
  if (!expand || spread.dim() != 5 || spread.size(0) != t.size(0)) return {};
  const Sizes& sizes = m.sizes();
  if (!sizes.is_fixed(t, 1) || !sizes.is_fixed(spread, 1) || !sizes.is_fixed(spread, 2)) return {};
  const auto& column = expand->inputs[0].get<Tensor>();
  Shape once = spread.shape();
  once[2] = 1;
  if (column.shape() != once) return {};
  for (const int64_t d : {0, 1, 3, 4}) {
    if (once[d] == 1 && !sizes.are_equal(column, d, spread, d)) return {};
  }
  // Slices of everything, which older releases record for each `:`, change nothing.
  const Node* source = m.producer(column);
  while (source && source->op == &op_slice_Tensor::op && source->inputs[0].get<Tensor>().shape() == once &&
         has_static_shape(source->result()) && has_static_shape(source->inputs[0].get<Tensor>()))
    source = m.producer(source->inputs[0].get<Tensor>());
  if (!source || source->op != &op_unsqueeze::op || wrap_dim(source->input("dim").as<int64_t>(), 5) != 2)
    return {};
  return source->inputs[0].get<Tensor>();
}

// Reads shared heads in place, if keys and values have them alike.
bool share_heads(const Matcher& m, Tensor& key, Tensor& value) {
  const Tensor keys = shared_heads(m, key);
  const Tensor values = shared_heads(m, value);
  if (!keys.defined() || !values.defined() || keys.size(1) != values.size(1)) return false;
  key = keys;
  value = values;
  return true;
}

// A bias, or a mask, and the scores that it met.
struct Term {
  Tensor tensor, scores;
  double factor = 1;
};

struct Scores {
  Tensor query = {}, key = {};  // The second is transposed.
  Tensor product = {};
  double scale = 1;
  std::vector<double> factors = {};  // Of the scale, other than 1.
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
    found.product = t;
    return found;
  }
  if (const Tensor source = regrouped_from(m, t); source.defined()) {
    found.regrouped = true;
    return find_scores(m, source, found, budget - 1);
  }
  if (const std::optional<Scaling> scaling = m.scaling_of(t)) {
    found.scale *= scaling->factor();
    if (scaling->number != 1) found.factors.push_back(scaling->factor());
    return find_scores(m, scaling->source, found, budget - 1);
  }
  const std::optional<Pointwise> step = m.step_of(t);
  for (int side = 0; step && side < 2; ++side) {
    const TensorList& x = step->operands;
    Scores next = found;
    const Tensor* source = nullptr;
    if (step->step == PointwiseOp::add && step->p == 1 && x[1 - side].dtype() == DType::float32) {
      source = &x[side];
      next.biases.push_back({x[1 - side], t, found.scale});
    } else if (step->step == PointwiseOp::where && x[0].dtype() == DType::bool_ && found.biases.empty() &&
               !found.mask.tensor.defined() && as_number(x[2 - side])) {
      source = &x[1 + side];
      next.mask = {x[0], t, *as_number(x[2 - side]) * found.scale};
      next.mask_keeps = side == 0;
    }
    if (!source || !m.sizes().spans(*source, t)) continue;
    if (auto scores = find_scores(m, *source, next, budget - 1)) return scores;
  }
  return std::nullopt;
}

bool shrinks(double factor) { return std::abs(factor) <= 1 && std::abs(factor) >= 0x1p-16; }

// What `t` takes all its elements from, such as the table behind a relative position bias.
Tensor picked_from(const Matcher& m, Tensor t) {
  while (const Node* node = m.producer(t)) {
    const Op& op = *node->op;
    const bool picks = op.rules->view || op.has(Tag::identity) || &op == &op_reshape::op ||
                       &op == &op_index_select::op || &op == &op_gather::op;
    if (!picks || op.has(Tag::reads_strides)) break;
    t = node->inputs[0].get<Tensor>();
  }
  return t;
}

// The kernel multiplies the scores once and adds one bias. Several steps may become those two only where
// that neither overflows nor skips a rounding that counts.
bool can_merge_steps(const Matcher& m, const Scores& scores) {
  constexpr double kLargestMergedBias = 128;
  const auto is_scaled_exactly = [](const Term& bias) {
    int exponent = 0;
    return shrinks(bias.factor) && std::frexp(bias.factor, &exponent) == 0.5;
  };
  const auto may_be_large = [&](const Term& bias) {
    return !is_within(picked_from(m, bias.tensor), kLargestMergedBias);
  };
  return (scores.factors.size() <= 1 || std::ranges::all_of(scores.factors, shrinks)) &&
         std::ranges::all_of(scores.biases, is_scaled_exactly) &&
         (scores.biases.size() <= 1 || std::ranges::count_if(scores.biases, may_be_large) <= 1);
}

// An operand compared with a number, and whether the result is true where they are equal.
struct Comparison {
  Tensor operand;
  double number;
  bool is_equal;
};

// Looks through negations, which by now compare a truth value with 0.
std::optional<Comparison> comparison_of(const Matcher& m, const Tensor& t) {
  const Node* node = m.producer(t);
  if (!node || (node->op != &op_eq_Tensor::op && node->op != &op_ne_Tensor::op)) return std::nullopt;
  const auto& operand = node->inputs[0].get<Tensor>();
  const std::optional<double> number = as_number(node->inputs[1].get<Tensor>());
  if (!number || operand.dim() != t.dim()) return std::nullopt;
  const bool is_equal = node->op == &op_eq_Tensor::op;
  if (operand.dtype() != DType::bool_ || *number != 0) return Comparison{operand, *number, is_equal};
  std::optional<Comparison> inner = comparison_of(m, operand);
  if (inner && is_equal) inner->is_equal = !inner->is_equal;
  return inner;
}

// Whether `t` says, of each row of `scores`, that the count of its entries other than -inf is 0.
bool marks_hidden_rows(const Matcher& m, const Tensor& t, const Tensor& scores) {
  const std::optional<Comparison> rows = comparison_of(m, t);
  const Node* node = rows && rows->is_equal && rows->number == 0 ? m.producer(rows->operand) : nullptr;
  if (!node || node->op != &op_sum_dim_IntList::op || node->result().dtype() != DType::int64 ||
      node->input("dim").is_none() || !node->input("keepdim").as<bool>())
    return false;
  const Shape dims = node->input("dim").as<Shape>();
  const std::optional<Comparison> entries = comparison_of(m, node->inputs[0].get<Tensor>());
  return dims.size() == 1 && wrap_dim(dims[0], scores.dim()) == scores.dim() - 1 && entries &&
         !entries->is_equal && entries->number == -std::numeric_limits<double>::infinity() &&
         is_same_value(entries->operand, scores);
}

// The softmax's result, if `t` is that with zeros for the rows whose scores are all -inf.
Tensor guarded_softmax(const Matcher& m, const Tensor& t) {
  const std::optional<Pointwise> step = m.step_of(t, PointwiseOp::where);
  const Node* softmax = step ? m.producer(step->operands[2], op__softmax::op) : nullptr;
  if (!softmax || !m.sizes().spans(softmax->result(), t)) return {};
  const Node* zeros = m.producer(step->operands[1], op_full_like::op);
  if (zeros ? zeros->input("fill_value").as<double>() != 0 : as_number(step->operands[1]) != 0) return {};
  return marks_hidden_rows(m, step->operands[0], softmax->inputs[0].get<Tensor>()) ? step->operands[2]
                                                                                   : Tensor();
}

// What an operand of a product was before its batch was regrouped.
struct Origin {
  // The scalings stay in front of the product, which could overflow without them.
  Tensor scaled(Tensor t) const {
    for (auto scaling = scalings.rbegin(); scaling != scalings.rend(); ++scaling)
      t = scaling->divides ? t / scaling->number : t * scaling->number;
    return t;
  }

  Tensor tensor;
  std::vector<Scaling> scalings = {};  // Those on the way from it to the operand, latest first.
};

Origin origin_of(const Matcher& m, const Tensor& operand, bool& regrouped) {
  Origin origin{operand};
  for (;;) {
    Tensor source = regrouped_from(m, origin.tensor);
    while (source.defined() && source.dim() > 4 && !m.producer(source, op_expand::op))
      source = regrouped_from(m, source);
    if (source.defined() && source.dim() > 4) return origin;
    if (source.defined()) {
      regrouped = true;
      origin.tensor = source;
      continue;
    }
    const std::optional<Scaling> scaling = m.scaling_of(origin.tensor);
    if (!scaling) return origin;
    if (scaling->number != 1) origin.scalings.push_back(*scaling);
    origin.tensor = scaling->source;
  }
}

// Has the queries take the keys' scalings too, as one factor, so that a long cache of keys is not copied. The
// product's terms stay as large as they were, and what a query loses to underflow is too small for the
// softmax.
void gather_scalings(Origin& queries, Origin& keys, double later_scale) {
  double factor = 1;
  for (const Origin* origin : {&queries, &keys}) {
    for (const Scaling& scaling : origin->scalings) {
      factor *= scaling.factor();
      if (!shrinks(scaling.factor())) return;
    }
  }
  if (keys.scalings.empty() || !shrinks(factor) || std::abs(later_scale) > 1) return;
  queries.scalings = {Scaling{queries.tensor, factor, false}};
  keys.scalings.clear();
}

// Whether the example shows which operand of a product is broadcast along each dimension of its batch.
bool has_definite_batch(const Matcher& m, const Tensor& product) {
  for (int64_t d = 0; d < product.dim() - 2; ++d) {
    if (product.size(d) == 1 && !m.sizes().is_fixed(product, d)) return false;
  }
  return true;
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
  while (m.has_one_reader(weights) && regrouped_from(m, weights).defined()) {
    weights = regrouped_from(m, weights);
    start.regrouped = true;
  }
  const Tensor guarded = guarded_softmax(m, weights);
  const Node* softmax = m.producer(guarded.defined() ? guarded : weights, op__softmax::op);
  if (!softmax || !m.has_one_reader(weights) || weights.dtype() != DType::float32 ||
      wrap_dim(softmax->input("dim").as<int64_t>(), weights.dim()) != weights.dim() - 1)
    return {};
  std::optional<Scores> found = find_scores(m, softmax->inputs[0].get<Tensor>(), start, 10);
  if (!found || !can_merge_steps(m, *found) || !has_definite_batch(m, found->product) ||
      !has_definite_batch(m, node.result()))
    return {};
  Scores& s = *found;
  Origin queries = origin_of(m, s.query, s.regrouped);
  Origin keys = origin_of(m, s.key, s.regrouped);
  const Origin values = origin_of(m, node.inputs[1].get<Tensor>(), s.regrouped);
  gather_scalings(queries, keys, s.scale);
  const Tensor& query = queries.tensor;
  Tensor key = transposed_from(m, keys.tensor);
  Tensor value = values.tensor;
  const Shape batch = batch_of(query);
  // So neither product repeats the queries, and each tensor that is not broadcast has as many matrices.
  if (product(batch) != product(batch_of(node.result()))) return {};
  const auto has_query_batch = [&sizes = m.sizes(), query, regrouped = s.regrouped](const Tensor& t) {
    return batch_of(t) == batch_of(query) && (!regrouped || sizes.are_grouped_alike(t, query, t.dim() - 2));
  };
  const bool grouped =
      key.defined() && has_query_batch(key) && has_query_batch(value) && share_heads(m, key, value);

  return [=, result = node.result(), safe = guarded.defined()] {
    // The kernel has two dimensions for the batch. Regrouping to them needs sizes that never vary.
    const Shape target = batch.size() > 2 ? Shape{product(batch) / batch.back(), batch.back()} : batch;
    const auto regroup = [&](const Tensor& t, const Tensor& like) {
      if (batch == target && (!s.regrouped || has_query_batch(like))) return t;
      if (!has_static_shape(like) || !has_static_shape(query)) throw_undecided();
      return batch_of(like) == target ? t : t.expand(like.shape()).reshape(target + matrix_of(like));
    };
    Tensor bias;
    for (const auto& [tensor, scores, factor] : s.biases) {
      const Tensor term = regroup(factor == 1 ? tensor : tensor * factor, scores);
      bias = bias.defined() ? bias + term : term;
    }
    const Tensor& mask = s.mask.tensor;
    const Tensor keep =
        mask.defined() ? regroup(s.mask_keeps ? mask : bitwise_not(mask), s.mask.scores) : mask;
    const Tensor key_rows = grouped         ? key
                            : key.defined() ? regroup(key, key)
                                            : regroup(keys.tensor, keys.tensor).transpose(-2, -1);
    const Tensor query_rows = queries.scaled(regroup(query, query));
    const Tensor value_rows = values.scaled(grouped ? value : regroup(value, value));
    Tensor out = attention(query_rows, keys.scaled(key_rows), value_rows, bias, false, s.scale, grouped, keep,
                           s.mask.factor, safe);
    if (batch == target && has_query_batch(result)) return out;
    if (has_static_shape(result)) return out.reshape(result.shape());
    if (result.dim() != 3) throw_undecided();
    const SizeList sizes = sizes_of(out);
    return out.reshape({product(sizes.slice(0, out.dim() - 2)), sizes[out.dim() - 2], sizes.back()});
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
