// The pass that tries each pattern on each node, and the questions that patterns ask.
#include <cmath>

#include "compiler/passes/passes.h"
#include "compiler/patterns/patterns.h"

namespace taper::detail {
namespace {

// They are tried in this order, and the first that applies wins.
constexpr std::array kPatterns{match_attention, match_norm, match_activation, match_rotary_embedding,
                               match_simplification};

// Whether a permutation moves only dimensions whose size is always 1.
bool keeps_element_order(const nodes::permute& permute) {
  const Tensor& input = permute.self;
  Shape other_dims;
  for (const int64_t dim : values(permute.dims)) {
    if (input.size(dim) != 1 || !is_static(input, dim)) other_dims.push_back(wrap_dim(dim, input.dim()));
  }
  return std::ranges::is_sorted(other_dims);
}

void apply_patterns(Graph& graph, bool keeps_gradients) {
  Rewriter rewriter(graph);
  const Matcher matcher(rewriter, keeps_gradients);
  rewriter.run([&](Node& node) {
    if (!has_one_tensor_result(node) || writes(node)) return false;
    for (const auto pattern : kPatterns) {
      Replacement replacement;
      try {
        replacement = pattern(matcher, node);
      } catch (const Error& error) {  // The graph is malformed, which a run will report.
        rethrow_if_interrupted(error);
      } catch (const Undecided&) {  // NOLINT(bugprone-empty-catch): the pattern needed a number that varies.
      }
      if (replacement && rewriter.rewrite(node, replacement)) return true;
    }
    return false;
  });
}

}  // namespace

std::optional<PointwiseCall> match_float32_pointwise(const Node& node) {
  return node.result().dtype() == DType::float32 ? match_pointwise(node) : std::nullopt;
}

std::optional<PointwiseCall> Matcher::pointwise_of(const Tensor& t) const {
  const Node* node = t.defined() && t.dtype() == DType::float32 ? producer(t) : nullptr;
  return node ? match_pointwise(*node) : std::nullopt;
}

std::optional<PointwiseCall> Matcher::pointwise_of(const Tensor& t, PointwiseOp op) const {
  std::optional<PointwiseCall> found = pointwise_of(t);
  return found && found->op == op ? found : std::nullopt;
}

Tensor Matcher::reshaped_from(const Tensor& t) const {
  const Node* node = producer(t);
  if (const auto expand = match<nodes::expand>(node))
    return sizes().spans(expand->self, t) ? expand->self : Tensor();
  if (const auto permute = match<nodes::permute>(node))
    return keeps_element_order(*permute) ? permute->self : Tensor();
  if (!calls<nodes::view, nodes::reshape, nodes::unsqueeze>(node)) return {};
  const Tensor& input = self_tensor(*node);
  return input.numel() == t.numel() ? input : Tensor();
}

Tensor Matcher::noop_reshaped_from(const Tensor& t) const {
  Tensor source = reshaped_from(t);
  return source.defined() && sizes().is_noop_reshape(source, t) ? source : Tensor();
}

std::optional<Scaling> Matcher::scaling_of(const Tensor& t) const {
  const std::optional<PointwiseCall> call = pointwise_of(t);
  if (!call || (call->op != PointwiseOp::mul && call->op != PointwiseOp::div)) return std::nullopt;
  const bool divides = call->op == PointwiseOp::div;
  // The constant may be either operand of a product, but only the second of a quotient.
  for (int i = divides ? 1 : 0; i < 2; ++i) {
    const std::optional<double> number = as_number(call->operands[i]);
    const Tensor& other = call->operands[1 - i];
    // Both the number and its reciprocal must be normal in float32.
    const bool is_normal = number && std::abs(*number) >= 0x1p-126 && std::abs(*number) <= 0x1p126;
    if (is_normal && other.dim() == t.dim() && other.dtype() == t.dtype())
      return Scaling{other, *number, divides};
  }
  return std::nullopt;
}

void rewrite_patterns(Graph& graph) { apply_patterns(graph, false); }

void rewrite_patterns_keeping_gradients(Graph& graph) { apply_patterns(graph, true); }

}  // namespace taper::detail
