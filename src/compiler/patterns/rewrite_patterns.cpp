#include <cmath>

#include "compiler/passes/passes.h"
#include "compiler/patterns/patterns.h"
#include "op_args.h"

namespace taper::detail {
namespace {

// Whether a permutation moves only dimensions whose size is always 1.
bool keeps_order(const Tensor& t, const Shape& dims) {
  Shape moved;
  for (const int64_t d : dims) {
    if (t.size(d) != 1 || !is_static(t, d)) moved.push_back(wrap_dim(d, t.dim()));
  }
  return std::ranges::is_sorted(moved);
}

void apply_patterns(Graph& graph, bool keeps_gradients) {
  Rewriter rewriter(graph);
  const Matcher matcher(rewriter, keeps_gradients);
  rewriter.run([&](Node& node) {
    if (node.outputs.size() != 1 || !node.outputs[0].is<Tensor>() || writes(node)) return false;
    for (const auto match : {match_attention, match_norm, match_activation, match_rotation, match_simpler}) {
      Replacement replacement;
      try {
        replacement = match(matcher, node);
      } catch (const Error& error) {  // The graph is wrong, and a run reports it.
        rethrow_if_interrupted(error);
      } catch (const Undecided&) {  // NOLINT(bugprone-empty-catch)
      }
      if (replacement && rewriter.rewrite(node, replacement)) return true;
    }
    return false;
  });
}

}  // namespace

std::optional<Pointwise> Matcher::step_of(const Tensor& t) const {
  const Node* node = t.defined() && t.dtype() == DType::float32 ? producer(t) : nullptr;
  return node ? as_pointwise(*node) : std::nullopt;
}

std::optional<Pointwise> Matcher::step_of(const Tensor& t, PointwiseOp step) const {
  std::optional<Pointwise> found = step_of(t);
  return found && found->step == step ? found : std::nullopt;
}

Tensor Matcher::reshaped_from(const Tensor& t) const {
  const Node* node = producer(t);
  if (!node || node->inputs.empty() || !node->inputs[0].is<Tensor>()) return {};
  const auto& source = node->inputs[0].get<Tensor>();
  if (node->op == &op_expand::op) return sizes().spans(source, t) ? source : Tensor();
  if (node->op == &op_permute::op)
    return keeps_order(source, node->inputs[1].as<Shape>()) ? source : Tensor();
  const bool reshapes =
      node->op == &op_view::op || node->op == &op_reshape::op || node->op == &op_unsqueeze::op;
  return reshapes && source.numel() == t.numel() ? source : Tensor();
}

Tensor Matcher::idly_reshaped_from(const Tensor& t) const {
  Tensor source = reshaped_from(t);
  return source.defined() && sizes().is_idle_reshape(source, t) ? source : Tensor();
}

std::optional<Scaling> Matcher::scaling_of(const Tensor& t) const {
  const std::optional<Pointwise> step = step_of(t);
  if (!step || (step->step != PointwiseOp::mul && step->step != PointwiseOp::div)) return std::nullopt;
  const bool divides = step->step == PointwiseOp::div;
  for (int i = divides ? 1 : 0; i < 2; ++i) {
    const std::optional<double> number = as_number(step->operands[i]);
    const Tensor& other = step->operands[1 - i];
    // Both the number and its reciprocal are normal in float32.
    const bool is_normal = number && std::abs(*number) >= 0x1p-126 && std::abs(*number) <= 0x1p126;
    if (is_normal && other.dim() == t.dim() && other.dtype() == t.dtype())
      return Scaling{other, *number, divides};
  }
  return std::nullopt;
}

void rewrite_patterns(Graph& graph) { apply_patterns(graph, false); }

void rewrite_patterns_keeping_gradients(Graph& graph) { apply_patterns(graph, true); }

}  // namespace taper::detail
