// The merged product stands where the first did, and each of the others becomes a slice of it.
#include <taper/ops.h>

#include <map>

#include "compiler/passes/packed_matmuls.h"
#include "compiler/passes/passes.h"

namespace taper::detail {

void merge_matmuls(Graph& graph) {
  const std::vector<Values> packings = find_packings(graph);
  Rewriter r(graph);
  const Aliases& aliases = r.aliases();
  const auto packing_of = [&](const Node& node) -> const Values& {
    return packings[symbol_of(node.input("packed"))];
  };
  const auto can_merge = [&](const Node& node) {
    return node.op == &op_packed_linear::op && !has_epilogue(node) &&
           symbol_of(node.inputs[0]) != kNoSymbol && !aliases.may_change(node.inputs[0]) &&
           !aliases.has_visible_layout(node.outputs[0]) && !aliases.reaches_output(node.outputs[0]);
  };
  struct Group {
    TensorList weights, scales, biases;
    SourceInfos places = {};
    Tensor result = {};
    int64_t used = 0;
  };
  std::map<std::tuple<Symbol, DType, bool, bool>, Group> groups;
  const auto group_of = [&](const Node& node) -> Group& {
    const Values& packing = packing_of(node);
    return groups[{symbol_of(node.inputs[0]), packing[0].get<TensorList>()[0].dtype(), packing[1].is_none(),
                   node.is_exact}];
  };
  for (const Node& node : graph.nodes) {
    if (!can_merge(node)) continue;
    Group& group = group_of(node);
    group.places = joined(group.places, node.places);
    group.weights.push_back(packing_of(node)[0].get<TensorList>()[0]);
    if (!packing_of(node)[1].is_none()) group.scales.push_back(packing_of(node)[1].get<Tensor>());
    const Value& bias = node.input("bias");
    group.biases.push_back(bias.is_none() ? zeros({node.result().size(-1)}) : bias.get<Tensor>());
  }

  r.run([&](Node& node) {
    if (!can_merge(node)) return false;
    Group& group = group_of(node);
    if (group.weights.size() < 2) return false;
    const Tensor result = node.result();
    if (!group.result.defined()) {
      Node merged = node;
      merged.places = group.places;
      const Tensor bias = cat(group.biases);
      Shape shape = result.shape();
      shape.back() = bias.numel();
      merged.input("packed") =
          add_packing(r, {group.weights, group.scales.empty() ? Tensor() : cat(group.scales), 1, 0});
      merged.input("weight_shape") = Shape{bias.numel(), node.input("weight_shape").as<Shape>()[1]};
      merged.input("bias") = bias;
      merged.outputs = {group.result = graph.add_tensor(allocate({shape, result.dtype()}, true),
                                                        result.impl_().dynamic_dims)};
      r.add(std::move(merged));
    }
    node.op = &op_slice_Tensor::op;
    node.inputs = {group.result, -1, group.used, group.used + result.size(-1), 1};
    group.used += result.size(-1);
    return false;
  });
}

}  // namespace taper::detail
