#include "formats/pt2/amendments.h"

#include <set>

#include "graph/aliases.h"
#include "op_args.h"

namespace taper::detail {
namespace {

bool makes_empty_tensor(const Node& node) {
  return node.op &&
         (node.op->name.starts_with("aten::empty") || node.op->name.starts_with("aten::new_empty"));
}

bool makes_conjugate(const Node& node) {
  const std::array<const Op*, 5> views{&op_conj::op, &op__conj::op, &op_mH::op, &op_matrix_H::op,
                                       &op_adjoint::op};
  return std::ranges::count(views, node.op) > 0 && is_complex(node.result().dtype());
}

}  // namespace

void check_conjugates(const Graph& graph) {
  if (std::ranges::none_of(graph.nodes, makes_conjugate)) return;
  const Aliases aliases(graph);
  std::set<Symbol> conjugates;  // The conjugates, and the views of them.
  std::set<Symbol> stale;       // The conjugates whose source has been written since.
  const auto check_not_in = [](const std::set<Symbol>& symbols, const Value& value) {
    for_symbols(value, [&](Symbol symbol) {
      check(!symbols.contains(symbol),
            "the model writes to a complex tensor while it uses that tensor's conj(), mH or adjoint(), which "
            "Taper copies. Use conj_physical(), or write before taking the conjugate");
    });
  };
  for (const Node& node : graph.nodes) {
    for (const Value& input : node.inputs) check_not_in(stale, input);
    if (!node.op) continue;
    for_written(node, [&](const Value& target) {
      check_not_in(conjugates, target);
      for_symbols(target, [&](Symbol written) {
        for (const Symbol symbol : conjugates) {
          if (aliases.group(symbol) == aliases.group(written)) stale.insert(symbol);
        }
      });
    });
    const bool shows_conjugate = may_alias(*node.op) && node.op != &op_resolve_conj::op &&
                                 conjugates.contains(symbol_of(node.inputs[0]));
    if (makes_conjugate(node) || shows_conjugate)
      for_symbols(node.outputs, [&](Symbol symbol) { conjugates.insert(symbol); });
  }
  for (const Value& output : graph.outputs) check_not_in(stale, output);
}

bool clear_empty_tensors(Graph& graph) {
  bool has_any = false;
  for (Node& node : graph.nodes) {
    for (Graph& block : node.blocks) has_any = clear_empty_tensors(block) || has_any;
  }
  if (std::ranges::none_of(graph.nodes, makes_empty_tensor)) return has_any;
  std::vector<Node> old = std::exchange(graph.nodes, {});
  for (size_t i = 0; i < old.size(); ++i) {
    graph.nodes.push_back(old[i]);
    if (!makes_empty_tensor(old[i])) continue;
    const Tensor& made = old[i].result();
    const bool is_cleared = i + 1 < old.size() && old[i + 1].op == &op_zero_::op &&
                            symbol_of(old[i + 1].inputs[0]) == symbol_of(made);
    if (is_cleared) continue;
    Node clearing = old[i];
    clearing.op = &op_zero_::op;
    clearing.inputs = {made};
    clearing.outputs = {graph.add_tensor(made, made.impl_().dynamic_dims)};
    graph.nodes.push_back(std::move(clearing));
  }
  return true;
}

// It turns each `count >= 2` on the result of `nms` into `count >= 0`. A test of that count in the model's
// own code was decided at export, so every comparison that is left belongs to an assertion.
void allow_few_boxes(Graph& graph) {
  std::vector<bool> is_from_nms(graph.symbol_count());
  for (Node& node : graph.nodes) {
    const auto reads_nms = [&](int i) {
      return symbol_of(node.inputs[i]) != kNoSymbol && is_from_nms[symbol_of(node.inputs[i])];
    };
    if (node.op == &op_nms::op || (node.op == &op_sym_size_int::op && reads_nms(0)))
      for_symbols(node.outputs, [&](Symbol symbol) { is_from_nms[symbol] = true; });
    if (node.op == &op_arithmetic::op &&
        node.inputs[0].as<int64_t>() == static_cast<int64_t>(Arithmetic::ge) && reads_nms(1) &&
        is_constant(node.inputs[2]) && node.inputs[2].as<double>() == 2)
      node.inputs[2] = Scalar(0);
  }
}

}  // namespace taper::detail
