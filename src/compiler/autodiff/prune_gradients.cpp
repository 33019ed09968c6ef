// A backward pass often gets gradients for only some of the outputs, and wants them for only some of the
// inputs. This pass specializes a graph that computes all gradients to such a case.
#include <algorithm>
#include <vector>

#include "compiler/autodiff/differentiate.h"
#include "compiler/passes/passes.h"
#include "compiler/sizes.h"
#include "op_args.h"

namespace taper::detail {
namespace {

// What a value depends on. Gradients are linear in the tangents, so a value that depends on missing tangents
// and on no given one is zero. A node's results get the maximum of its arguments' kinds.
enum class Dependence : uint8_t { no_tangent, only_missing_tangents, given_tangent };

class TangentAnalysis {
 public:
  TangentAnalysis(const Graph& graph, const std::vector<bool>& given) : by_symbol_(graph.symbol_count()) {
    const size_t first_tangent = graph.inputs.size() - given.size();
    for (size_t i = 0; i < given.size(); ++i) {
      by_symbol_[symbol_of(graph.inputs[first_tangent + i])] =
          given[i] ? Dependence::given_tangent : Dependence::only_missing_tangents;
    }
  }

  // Takes the nodes in their order.
  void add(const Node& node) {
    Dependence dependence = Dependence::no_tangent;
    for (const Value& input : node.inputs) dependence = std::max(dependence, of(input));
    for (const Value& output : node.outputs)
      for_tensors(output, [&](const Tensor& t) { by_symbol_[symbol_of(t)] = dependence; });
  }

  Dependence of(const Value& value) const {
    Dependence dependence = Dependence::no_tangent;
    for_symbols(value, [&](Symbol symbol) { dependence = std::max(dependence, by_symbol_[symbol]); });
    return dependence;
  }

  bool is_zero(const Value& value) const { return of(value) == Dependence::only_missing_tangents; }

 private:
  std::vector<Dependence> by_symbol_;
};

// If the node adds a zero gradient to a real one, returns the real one. Otherwise the result is undefined.
Tensor operand_beside_zero(const Node& node, const TangentAnalysis& tangents, const Sizes& sizes) {
  if (node.op != &op_add_Tensor::op || tangents.of(node.result()) != Dependence::given_tangent) return {};
  const Value& alpha = node.input("alpha");
  if (!is_constant(alpha) || alpha.as<double>() != 1) return {};
  const bool keeps_self = tangents.is_zero(node.input("other"));
  if (!keeps_self && !tangents.is_zero(node.input("self"))) return {};
  const auto& kept = node.input(keeps_self ? "self" : "other").get<Tensor>();
  const bool has_result_type = sizes.spans(kept, node.result()) && kept.dtype() == node.result().dtype();
  return has_result_type ? kept : Tensor();
}

}  // namespace

void prune_gradients(Graph& graph, const std::vector<bool>& given, const std::vector<bool>& wanted) {
  TangentAnalysis tangents(graph, given);
  Sizes sizes;
  Values replacements(graph.symbol_count());
  for (Node& node : graph.nodes) {
    substitute_all(node.inputs, replacements);
    sizes.learn(node);
    tangents.add(node);
    const Tensor kept = operand_beside_zero(node, tangents, sizes);
    if (kept.defined()) replacements[symbol_of(node.result())] = kept;
  }
  // A joint graph also returns the forward outputs, which come before the gradients.
  graph.outputs.erase(graph.outputs.begin(), graph.outputs.end() - std::ssize(wanted));
  graph.visible_outputs = 0;
  substitute_all(graph.outputs, replacements);
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (!wanted[i] || tangents.is_zero(graph.outputs[i])) graph.outputs[i] = Value();
  }
  remove_dead_code(graph);
}

}  // namespace taper::detail
