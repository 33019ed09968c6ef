#include <cmath>

#include "compiler/passes.h"
#include "compiler/patterns.h"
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

}  // namespace

std::optional<Pointwise> Matcher::step_of(const Tensor& t) const {
  const Node* node = t.defined() && t.dtype() == DType::float32 ? producer(t) : nullptr;
  return node ? as_pointwise(*node) : std::nullopt;
}

std::optional<Pointwise> Matcher::step_of(const Tensor& t, Step step) const {
  std::optional<Pointwise> found = step_of(t);
  return found && found->step == step ? found : std::nullopt;
}

Tensor Matcher::reshaped_from(const Tensor& t) const {
  const Node* node = producer(t);
  if (!node || node->inputs.empty() || !node->inputs[0].is<Tensor>()) return {};
  const auto& source = node->inputs[0].get<Tensor>();
  if (node->op == &op_expand::op) return source.shape() == t.shape() ? source : Tensor();
  if (node->op == &op_permute::op)
    return keeps_order(source, node->inputs[1].as<Shape>()) ? source : Tensor();
  const bool reshapes =
      node->op == &op_view::op || node->op == &op_reshape::op || node->op == &op_unsqueeze::op;
  return reshapes && source.numel() == t.numel() ? source : Tensor();
}

Tensor Matcher::scaled_from(const Tensor& t, double& factor) const {
  const std::optional<Pointwise> step = step_of(t);
  if (!step || (step->step != Step::mul && step->step != Step::div)) return {};
  for (int i = step->step == Step::div ? 1 : 0; i < 2; ++i) {
    const std::optional<double> number = as_number(step->operands[i]);
    const Tensor& other = step->operands[1 - i];
    if (!number || !std::isnormal(*number) || other.shape() != t.shape() || other.dtype() != t.dtype())
      continue;
    factor *= step->step == Step::div ? 1 / *number : *number;
    return other;
  }
  return {};
}

Tensor Matcher::probe(const Tensor& t, const Tensor& leaf, const Tensor& values) const {
  int budget = 32;
  const std::function<Tensor(const Tensor&)> evaluate = [&](const Tensor& wanted) -> Tensor {
    if (is_same_value(wanted, leaf)) return values;
    if (as_number(wanted)) return wanted;
    const Node* node = producer(wanted);
    if (!node || --budget < 0 ||
        (!node->op->rules->map && node->op != &op__to_copy::op && node->op != &op_sum_dim_IntList::op))
      return {};
    Values arguments = node->inputs;
    for (Value& argument : arguments) {
      const bool is_tensor = argument.is<Tensor>();
      if (is_tensor) argument = evaluate(argument.get<Tensor>());
      if (is_tensor ? argument.is_none() : !is_constant(argument)) return {};
    }
    Values results;
    call(*node->op, arguments, results);
    return results[0].get<Tensor>();
  };
  return evaluate(t);
}

void rewrite_patterns(Graph& graph) {
  Rewriter rewriter(graph);
  const Matcher matcher(rewriter);
  rewriter.run([&](Node& node) {
    if (node.outputs.size() != 1 || !node.outputs[0].is<Tensor>() || writes(node) ||
        (may_alias(*node.op) && rewriter.aliases().has_visible_layout(node.outputs[0])))
      return false;
    for (const auto match : {match_attention, match_norm, match_activation, match_rotation, match_simpler}) {
      Replacement replacement;
      try {
        replacement = match(matcher, node);
      } catch (const Error& error) {  // The graph is wrong, and a run reports it.
        rethrow_if_interrupted(error);
      } catch (const Undecided&) {  // NOLINT(bugprone-empty-catch)
      }
      const auto body = [&] {
        const Tensor result = replacement();
        check(result.shape() == node.result().shape() && result.dtype() == node.result().dtype(),
              "not the same");
        return Values{result};
      };
      if (replacement && rewriter.replace(node, body)) return true;
    }
    return false;
  });
}

}  // namespace taper::detail
