// Recognizes attention that a model spells out: softmax(q @ k.T * scale + biases) @ v, where a tanh may cap
// the scores, and a mask may replace some scores with a constant. Between the steps, models often regroup the
// batch, as from [batch, heads, ...] to [batch * heads, ...], and the pattern looks through that.
//
// It also recognizes grouped-query attention, in which each head of the keys and values is repeated. The
// kernel then reads those heads where they lie.
#include <taper/ops.h>

#include <cmath>
#include <limits>

#include "compiler/patterns/patterns.h"
#include "core/size.h"

namespace taper::detail {
namespace {

// How many nodes may lie between the matmul that makes the scores and the softmax.
constexpr int kMaxScoreNodes = 10;

Shape batch_of(const Tensor& t) { return t.shape().slice(0, t.dim() - 2); }
Shape matrix_of(const Tensor& t) { return t.shape().slice(t.dim() - 2, t.dim()); }

// Given that `source` has as many elements as `t`: whether their last two sizes are equal too.
bool has_same_matrices(const Matcher& m, const Tensor& source, const Tensor& t) {
  if (source.dim() < 2) return false;
  const Sizes& sizes = m.sizes();
  return (sizes.are_equal(source, -2, t, -2) && sizes.are_equal(source, -1, t, -1)) ||
         sizes.is_noop_reshape(source, t);
}

// Looks back through reshapes for the nearest tensor that differs from `t` at most in how its batch is
// grouped.
Tensor regrouped_from(const Matcher& m, const Tensor& t) {
  Tensor source = t.dim() >= 2 ? m.reshaped_from(t) : Tensor();
  while (source.defined() && !has_same_matrices(m, source, t)) source = m.reshaped_from(source);
  return source;
}

// If `t` is x[:, :, None].expand(batch, heads, repeats, rows, features).flatten(1, 2), returns x.
Tensor unrepeated_heads(const Matcher& m, const Tensor& t) {
  const Tensor expanded = t.dim() == 4 ? regrouped_from(m, t) : Tensor();
  const auto expand = m.made_by<nodes::expand>(expanded);
  if (!expand || expanded.dim() != 5 || expanded.size(0) != t.size(0)) return {};
  const Sizes& sizes = m.sizes();
  if (!sizes.is_fixed(t, 1) || !sizes.is_fixed(expanded, 1) || !sizes.is_fixed(expanded, 2)) return {};

  // The expand must repeat only dimension 2, in every run.
  const Tensor& single = expand->self;
  Shape single_shape = expanded.shape();
  single_shape[2] = 1;
  if (single.shape() != single_shape) return {};
  for (const int64_t d : {0, 1, 3, 4}) {
    if (single_shape[d] == 1 && !sizes.are_equal(single, d, expanded, d)) return {};
  }

  const auto unsqueeze = m.made_by<nodes::unsqueeze>(single);
  return unsqueeze && wrap_dim(unsqueeze->dim.value(), 5) == 2 ? unsqueeze->self : Tensor();
}

// If both the keys and the values have their heads repeated alike, replaces them with what was repeated.
bool unrepeat_heads(const Matcher& m, Tensor& key, Tensor& value) {
  const Tensor key_heads = unrepeated_heads(m, key);
  const Tensor value_heads = unrepeated_heads(m, value);
  if (!key_heads.defined() || !value_heads.defined() || key_heads.size(1) != value_heads.size(1))
    return false;
  key = key_heads;
  value = value_heads;
  return true;
}

// A tensor that is added to the scores.
struct ScoreBias {
  Tensor bias;
  Tensor scores;  // The sum, whose shape says how the batch was grouped at that point.
  double factor;  // The product of the scales that come after the sum.
};

// A `where` that replaces some scores with a constant.
struct ScoreMask {
  Tensor condition;
  Tensor scores;  // The result of the `where`.
  double fill;    // The constant, times the scales that come after it.
  bool keeps_where_true;
};

// Everything from the matmul of the queries and the keys to the softmax.
struct Scores {
  Tensor query = {};
  Tensor transposed_key = {};
  Tensor matmul_result = {};
  double scale = 1;
  std::vector<double> factors = {};  // Those other than 1 whose product is `scale`.
  std::vector<ScoreBias> biases = {};
  std::optional<ScoreMask> mask = {};
  double cap = 0;             // The scale after a tanh of the scores, or 0 if there is no tanh.
  bool is_regrouped = false;  // Whether the batch is regrouped anywhere in the pattern.
};

// Whether multiplying by the factor can neither overflow nor lose much to underflow.
bool is_safe_factor(double factor) { return std::abs(factor) <= 1 && std::abs(factor) >= 0x1p-16; }

// Searches back from `t` for the matmul. `found` holds what lies between `t` and the softmax.
std::optional<Scores> find_scores(const Matcher& m, const Tensor& t, Scores found, int nodes_left) {
  if (nodes_left == 0) return std::nullopt;
  if (const auto matmul = m.made_by<nodes::batched_matmul>(t)) {
    found.query = matmul->self;
    found.transposed_key = matmul->other;
    found.matmul_result = t;
    return found;
  }
  if (const Tensor source = regrouped_from(m, t); source.defined()) {
    found.is_regrouped = true;
    return find_scores(m, source, found, nodes_left - 1);
  }
  if (const std::optional<Scaling> scaling = m.scaling_of(t)) {
    found.scale *= scaling->factor();
    if (scaling->number != 1) found.factors.push_back(scaling->factor());
    return find_scores(m, scaling->source, found, nodes_left - 1);
  }

  // The scores may be either operand of a sum, or either branch of a `where`, so both are tried.
  const std::optional<PointwiseCall> call = m.pointwise_of(t);
  if (!call) return std::nullopt;
  const TensorList& x = call->operands;
  // A cap is a tanh between two scales. The kernel applies it before the bias and the mask.
  if (call->op == PointwiseOp::tanh) {
    if (found.cap != 0 || found.factors.size() > 1 || !is_safe_factor(1 / found.scale) || m.keeps_gradients())
      return std::nullopt;
    found.cap = found.scale;
    found.factors.clear();
    return find_scores(m, x[0], found, nodes_left - 1);
  }
  if (found.cap != 0) return std::nullopt;
  const bool is_sum = call->op == PointwiseOp::add && call->p == 1;
  // The kernel applies its one mask after the bias.
  const bool may_be_mask =
      call->op == PointwiseOp::where && x[0].dtype() == DType::bool_ && found.biases.empty() && !found.mask;
  for (const int side : {0, 1}) {
    Scores next = found;
    Tensor source;
    if (is_sum && x[1 - side].dtype() == DType::float32) {
      source = x[side];
      next.biases.push_back({.bias = x[1 - side], .scores = t, .factor = found.scale});
    } else if (const std::optional<double> fill = may_be_mask ? as_number(x[2 - side]) : std::nullopt) {
      source = x[1 + side];
      next.mask = ScoreMask{
        .condition = x[0], .scores = t, .fill = *fill * found.scale, .keeps_where_true = side == 0};
    }
    if (!source.defined() || !m.sizes().spans(source, t)) continue;
    if (auto scores = find_scores(m, source, next, nodes_left - 1)) return scores;
  }
  return std::nullopt;
}

// Returns the tensor from which `t` takes all its elements, such as the table behind a relative position
// bias.
Tensor gathered_from(const Matcher& m, Tensor t) {
  while (const Node* node = m.producer(t)) {
    const bool only_selects = node->op->rules->view || node->op->has(Tag::identity) ||
                              calls<nodes::reshape, nodes::index_select, nodes::gather>(node);
    if (!only_selects || node->op->has(Tag::reads_strides)) break;
    t = self_tensor(*node);
  }
  return t;
}

// The kernel scales the scores once and adds one bias. Several scales and biases may be merged into those
// only if that neither overflows nor skips a rounding that matters.
bool can_merge_scales_and_biases(const Matcher& m, const Scores& scores) {
  constexpr double kMaxMergedBias = 128;
  const auto has_power_of_two_factor = [](const ScoreBias& term) {
    int exponent = 0;
    return is_safe_factor(term.factor) && std::frexp(term.factor, &exponent) == 0.5;
  };
  const auto may_be_large = [&](const ScoreBias& term) {
    return !is_within(gathered_from(m, term.bias), kMaxMergedBias);
  };
  return (scores.factors.size() <= 1 || std::ranges::all_of(scores.factors, is_safe_factor)) &&
         std::ranges::all_of(scores.biases, has_power_of_two_factor) &&
         (scores.biases.size() <= 1 || std::ranges::count_if(scores.biases, may_be_large) <= 1);
}

// `operand == number`, or `operand != number`.
struct NumberComparison {
  Tensor operand;
  double number;
  bool is_equal;
};

template <class Call>
std::optional<NumberComparison> match_comparison(const Node* node, bool is_equal) {
  const std::optional<Call> call = match<Call>(node);
  const std::optional<double> number = call ? as_number(call->other) : std::nullopt;
  if (!call || !number) return std::nullopt;
  return NumberComparison{call->self, *number, is_equal};
}

// Returns the comparison that makes `t`. It looks through logical_not, which by now is a bool compared with
// 0.
std::optional<NumberComparison> comparison_of(const Matcher& m, const Tensor& t) {
  const Node* node = m.producer(t);
  std::optional<NumberComparison> outer = match_comparison<nodes::eq_Tensor>(node, true);
  if (!outer) outer = match_comparison<nodes::ne_Tensor>(node, false);
  if (!outer || outer->operand.dim() != t.dim()) return std::nullopt;
  if (outer->operand.dtype() != DType::bool_ || outer->number != 0) return outer;
  std::optional<NumberComparison> inner = comparison_of(m, outer->operand);
  if (inner && outer->is_equal) inner->is_equal = !inner->is_equal;
  return inner;
}

// Whether `t` is (scores != -inf).sum(-1, keepdim=True) == 0, which marks the rows that are masked entirely.
bool marks_masked_rows(const Matcher& m, const Tensor& t, const Tensor& scores) {
  const std::optional<NumberComparison> rows = comparison_of(m, t);
  if (!rows || !rows->is_equal || rows->number != 0 || rows->operand.dtype() != DType::int64) return false;
  const auto count = m.made_by<nodes::sum_dim_IntList>(rows->operand);
  if (!count || !count->dim || !count->keepdim.value()) return false;
  const Shape dims = values(*count->dim);
  const std::optional<NumberComparison> entries = comparison_of(m, count->self);
  return dims.size() == 1 && wrap_dim(dims[0], scores.dim()) == scores.dim() - 1 && entries &&
         !entries->is_equal && entries->number == -std::numeric_limits<double>::infinity() &&
         is_same_value(entries->operand, scores);
}

// PyTorch's _safe_softmax gives zeros instead of NaN for a row that is masked entirely. If `t` is its
// decomposition, this returns the result of the plain softmax inside it.
Tensor softmax_inside_safe_softmax(const Matcher& m, const Tensor& t) {
  const std::optional<PointwiseCall> where = m.pointwise_of(t, PointwiseOp::where);
  if (!where) return {};
  const Tensor& condition = where->operands[0];
  const Tensor& fill = where->operands[1];
  const Tensor& probabilities = where->operands[2];
  const auto softmax = m.made_by<nodes::_softmax>(probabilities);
  if (!softmax || !m.sizes().spans(probabilities, t)) return {};
  const auto full = m.made_by<nodes::full_like>(fill);
  const bool fills_zeros = full ? full->fill_value.to<double>() == 0 : as_number(fill) == 0;
  return fills_zeros && marks_masked_rows(m, condition, softmax->self) ? probabilities : Tensor();
}

// The queries, keys or values as they were before they were regrouped and scaled.
struct AttentionOperand {
  // Applies the scalings again. They stay in front of the matmul, which could overflow without them.
  Tensor scaled(Tensor t) const {
    for (auto scaling = scalings.rbegin(); scaling != scalings.rend(); ++scaling)
      t = scaling->divides ? t / scaling->number : t * scaling->number;
    return t;
  }

  Tensor tensor;
  std::vector<Scaling> scalings = {};  // Latest first.
};

// Sets `is_regrouped` if it looks through a regrouping.
AttentionOperand trace_operand(const Matcher& m, const Tensor& t, bool& is_regrouped) {
  AttentionOperand operand{t};
  for (;;) {
    Tensor source = regrouped_from(m, operand.tensor);
    while (source.defined() && source.dim() > 4 && !calls<nodes::expand>(m.producer(source)))
      source = regrouped_from(m, source);
    // An expand to five dimensions repeats heads, which is left for unrepeat_heads() to find.
    if (source.defined() && source.dim() > 4) return operand;
    if (source.defined()) {
      is_regrouped = true;
      operand.tensor = source;
      continue;
    }
    const std::optional<Scaling> scaling = m.scaling_of(operand.tensor);
    if (!scaling) return operand;
    if (scaling->number != 1) operand.scalings.push_back(*scaling);
    operand.tensor = scaling->source;
  }
}

// Moves the keys' scalings to the queries, as one factor, so that a long cache of keys is not copied. The
// matmul's terms stay as large as they were, and what a query loses to underflow is too small to change the
// softmax.
void move_scalings_to_queries(AttentionOperand& queries, AttentionOperand& keys, double later_scale) {
  double factor = 1;
  for (const AttentionOperand* operand : {&queries, &keys}) {
    for (const Scaling& scaling : operand->scalings) {
      if (!is_safe_factor(scaling.factor())) return;
      factor *= scaling.factor();
    }
  }
  if (keys.scalings.empty() || !is_safe_factor(factor) || std::abs(later_scale) > 1) return;
  queries.scalings = {Scaling{queries.tensor, factor, false}};
  keys.scalings.clear();
}

// Whether the example shows which operand of a matmul is broadcast along each dimension of the batch. It does
// not where a dynamic size is 1 in the example.
bool has_definite_batch(const Matcher& m, const Tensor& matmul_result) {
  for (int64_t d = 0; d < matmul_result.dim() - 2; ++d) {
    if (matmul_result.size(d) == 1 && !m.sizes().is_fixed(matmul_result, d)) return false;
  }
  return true;
}

// If `t` is x.mT, however that is spelled, returns x.
Tensor transposed_from(const Matcher& m, const Tensor& t) {
  const Node* node = m.producer(t);
  if (!calls<nodes::transpose_int, nodes::permute>(node)) return {};
  // The view is applied to a meta tensor whose strides are 0, 1, 2..., so its result's strides are the
  // permutation.
  Shape order = row_major_order(t.dim());
  Node probe{.op = node->op, .inputs = node->inputs};
  self_of(probe) = allocate({Shape::filled(t.dim(), 2), DType::float32, order}, true);
  call_meta(*probe.op, probe.inputs, probe.outputs);
  std::swap(order[t.dim() - 2], order.back());
  return probe.result().strides() == order ? self_tensor(*node) : Tensor();
}

// A whole match, which can call the fused operator in its place.
class AttentionMatch {
 public:
  // `result` is that of the matmul of the probabilities and `value`.
  AttentionMatch(const Matcher& m, Scores scores, const Tensor& value, Tensor result, bool is_safe_softmax)
      : sizes_(&m.sizes()),
        scores_(std::move(scores)),
        result_(std::move(result)),
        is_safe_softmax_(is_safe_softmax) {
    queries_ = trace_operand(m, scores_.query, scores_.is_regrouped);
    keys_ = trace_operand(m, scores_.transposed_key, scores_.is_regrouped);
    values_ = trace_operand(m, value, scores_.is_regrouped);
    move_scalings_to_queries(queries_, keys_, scores_.scale);
    batch_ = batch_of(queries_.tensor);
    key_rows_ = transposed_from(m, keys_.tensor);
    has_grouped_heads_ = key_rows_.defined() && has_query_batch(key_rows_) &&
                         has_query_batch(values_.tensor) && unrepeat_heads(m, key_rows_, values_.tensor);
  }

  // If this is false, neither matmul repeats the queries, and each operand that is not broadcast has as many
  // matrices as they have.
  bool broadcasts_queries() const { return product(batch_) != product(batch_of(result_)); }

  Tensor operator()() const {
    const Tensor bias = merged_bias();
    const Tensor keep = keep_mask();
    const Tensor key = key_operand();
    const Tensor query = queries_.scaled(regroup(queries_.tensor));
    const Tensor value = values_.scaled(has_grouped_heads_ ? values_.tensor : regroup(values_.tensor));
    const double fill = scores_.mask ? scores_.mask->fill : 1;
    return with_result_shape(attention(query, keys_.scaled(key), value, bias, false, scores_.scale,
                                       has_grouped_heads_, keep, fill, is_safe_softmax_, false, scores_.cap));
  }

 private:
  // The kernel has at most two dimensions for the batch.
  Shape kernel_batch() const {
    return batch_.size() > 2 ? Shape{product(batch_) / batch_.back(), batch_.back()} : batch_;
  }

  // Whether the batch of `t` is grouped as the queries' is, in every run.
  bool has_query_batch(const Tensor& t) const {
    if (batch_of(t) != batch_) return false;
    return !scores_.is_regrouped || sizes_->have_equal_leading_sizes(t, queries_.tensor, t.dim() - 2);
  }

  // Gives `t`, which broadcasts to `like`, the kernel's batch. Regrouping needs sizes that never vary.
  Tensor regroup(const Tensor& t, const Tensor& like) const {
    const Shape batch = kernel_batch();
    if (batch_ == batch && (!scores_.is_regrouped || has_query_batch(like))) return t;
    if (!has_static_shape(like) || !has_static_shape(queries_.tensor)) throw_undecided();
    return batch_of(like) == batch ? t : t.expand(like.shape()).reshape(batch + matrix_of(like));
  }
  Tensor regroup(const Tensor& t) const { return regroup(t, t); }

  Tensor merged_bias() const {
    Tensor sum;
    for (const auto& [bias, scores, factor] : scores_.biases) {
      const Tensor term = regroup(factor == 1 ? bias : bias * factor, scores);
      sum = sum.defined() ? sum + term : term;
    }
    return sum;
  }

  Tensor keep_mask() const {
    if (!scores_.mask) return {};
    const ScoreMask& mask = *scores_.mask;
    return regroup(mask.keeps_where_true ? mask.condition : bitwise_not(mask.condition), mask.scores);
  }

  Tensor key_operand() const {
    if (has_grouped_heads_) return key_rows_;
    return key_rows_.defined() ? regroup(key_rows_) : regroup(keys_.tensor).transpose(-2, -1);
  }

  // Regroups the kernel's result as the replaced node's was.
  Tensor with_result_shape(const Tensor& out) const {
    if (batch_ == kernel_batch() && has_query_batch(result_)) return out;
    if (has_static_shape(result_)) return out.reshape(result_.shape());
    if (result_.dim() != 3) throw_undecided();
    const SizeList sizes = sizes_of(out);
    return out.reshape({product(sizes.slice(0, out.dim() - 2)), sizes[out.dim() - 2], sizes.back()});
  }

  const Sizes* sizes_;
  Scores scores_;
  Tensor result_;
  bool is_safe_softmax_;
  AttentionOperand queries_ = {};
  AttentionOperand keys_ = {};  // They are transposed.
  AttentionOperand values_ = {};
  Shape batch_;      // That of the queries.
  Tensor key_rows_;  // The keys before they were transposed, if the graph has them.
  bool has_grouped_heads_ = false;
};

// `matmul` may be that of the probabilities and the values.
Replacement match_unfused_attention(const Matcher& m, const nodes::batched_matmul& matmul,
                                    const Tensor& result) {
  Scores after_softmax;
  Tensor probabilities = matmul.self;
  while (m.has_one_reader(probabilities)) {
    const Tensor source = regrouped_from(m, probabilities);
    if (!source.defined()) break;
    probabilities = source;
    after_softmax.is_regrouped = true;
  }
  const Tensor inner = softmax_inside_safe_softmax(m, probabilities);
  const auto softmax = m.made_by<nodes::_softmax>(inner.defined() ? inner : probabilities);
  if (!softmax || !m.has_one_reader(probabilities) || probabilities.dtype() != DType::float32 ||
      wrap_dim(softmax->dim.value(), probabilities.dim()) != probabilities.dim() - 1)
    return {};
  const std::optional<Scores> scores = find_scores(m, softmax->self, after_softmax, kMaxScoreNodes);
  if (!scores || !can_merge_scales_and_biases(m, *scores) || !has_definite_batch(m, scores->matmul_result) ||
      !has_definite_batch(m, result))
    return {};
  AttentionMatch found(m, *scores, matmul.other, result, inner.defined());
  if (found.broadcasts_queries()) return {};
  return found;
}

}  // namespace

Replacement match_attention(const Matcher& m, const Node& node) {
  if (const auto matmul = match<nodes::batched_matmul>(node))
    return match_unfused_attention(m, *matmul, node.result());
  // The model may have called scaled_dot_product_attention itself, but on repeated heads.
  auto fused = match<nodes::attention>(node);
  if (!fused || batch_of(fused->key) != batch_of(fused->query) ||
      !unrepeat_heads(m, fused->key, fused->value))
    return {};
  fused->enable_gqa = true;
  return [arguments = *fused] { return call_with(arguments); };
}

}  // namespace taper::detail
