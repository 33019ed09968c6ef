// Merges the linear layers that read the same input, such as query, key and value, into one wider layer. The
// merged layer stands where the first one did, and each of the old layers becomes a slice of its result.
#include <taper/ops.h>

#include <map>
#include <tuple>

#include "compiler/passes/fused_matmuls.h"
#include "compiler/passes/passes.h"

namespace taper::detail {
namespace {

// The layers that become one.
struct MergeGroup {
  TensorList weights;
  TensorList scales;  // Empty, or one for each weight.
  TensorList biases;
  bool is_uneven = false;
  SourceInfos sources;
  Tensor merged_result;        // Undefined until the merged layer has been added.
  int64_t sliced_columns = 0;  // How many of its columns the layers so far have taken.
};

// Layers merge if they agree in their input, their weight's dtype, having scales, being exact, and their
// levels.
using MergeKey = std::tuple<Symbol, DType, bool, bool, bool>;

// Concatenates the scales. If they already follow each other in one storage, the result is a view.
Tensor joined_scales(const TensorList& parts) {
  const Tensor& first = parts[0];
  Shape shape = first.shape();
  shape[0] = 0;
  for (const Tensor& part : parts) {
    const bool follows = storage_of(part) == storage_of(first) && part.dtype() == first.dtype() &&
                         part.is_contiguous() &&
                         part.storage_offset() == first.storage_offset() + product(shape);
    if (!follows) return cat(parts);
    shape[0] += part.size(0);
  }
  return first.as_strided(shape, dense_strides(shape));
}

class MatmulMerger {
 public:
  explicit MatmulMerger(Graph& graph) : assemblies_(graph), rewriter_(graph) {
    for (const Node& node : graph.nodes) add_to_group(node);
  }

  void run() {
    rewriter_.run([&](Node& node) {
      const auto found = calls<nodes::fused_linear>(node) ? group_by_result_.find(symbol_of(node.result()))
                                                          : group_by_result_.end();
      if (found != group_by_result_.end() && found->second->weights.size() > 1)
        slice_from(*found->second, node);
      return false;
    });
  }

 private:
  void add_to_group(const Node& node) {
    const auto linear = match<nodes::fused_linear>(node);
    if (!linear || !linear->epilogue.empty()) return;
    const nodes::assemble_weight* assembly = assemblies_.find(linear->weight);
    const Aliases& aliases = rewriter_.aliases();
    if (!assembly || is_constant(linear->input) || aliases.may_change(linear->input)) return;
    // A slice is strided and shares its memory, which nobody must be able to notice.
    if (aliases.has_visible_layout(node.result()) || aliases.reaches_output(node.result())) return;

    const Tensor& weight = assembly->weights[0];
    const bool has_scale = assembly->scale.defined();
    MergeGroup& group = groups_[{symbol_of(linear->input), weight.dtype(), has_scale, node.is_exact,
                                 assembly->uneven.value()}];
    group.is_uneven = assembly->uneven.value();
    group.sources = merge_sources(group.sources, node.sources);
    group.weights.push_back(weight);
    if (has_scale) group.scales.push_back(assembly->scale);
    group.biases.push_back(linear->bias.defined() ? linear->bias : zeros({node.result().size(-1)}));
    group_by_result_[symbol_of(node.result())] = &group;
  }

  // `first` is the group's first layer.
  Tensor add_merged_layer(const MergeGroup& group, const Node& first) {
    auto linear = arguments_of<nodes::fused_linear>(first);
    linear.bias = cat(group.biases);
    const int64_t columns = linear.bias.numel();
    const Tensor scale = group.scales.empty() ? Tensor() : joined_scales(group.scales);
    const nodes::assemble_weight joined_weights{
      .weights = group.weights, .scale = scale, .dtype = linear.weight.dtype(), .uneven = group.is_uneven};
    linear.weight = add_weight_node(rewriter_, make_node(joined_weights));

    Shape shape = first.result().shape();
    shape.back() = columns;
    Tensor result = add_tensor_like(rewriter_.graph(), first.result(), shape, first.result().dtype());
    Node merged = first;
    set_call(merged, linear);
    merged.outputs = {result};
    merged.sources = group.sources;
    rewriter_.add(std::move(merged));
    return result;
  }

  void slice_from(MergeGroup& group, Node& node) {
    if (!group.merged_result.defined()) group.merged_result = add_merged_layer(group, node);
    const int64_t start = group.sliced_columns;
    group.sliced_columns += node.result().size(-1);
    set_call(node, nodes::slice_Tensor{
                     .self = group.merged_result, .dim = -1, .start = start, .end = group.sliced_columns});
  }

  WeightAssemblies assemblies_;
  Rewriter rewriter_;
  std::map<MergeKey, MergeGroup> groups_;
  std::map<Symbol, MergeGroup*> group_by_result_;
};

}  // namespace

void merge_matmuls(Graph& graph) {
  // The halves of a training step would merge other layers than inference does, and so need packed weights of
  // their own. A single layer can read its part of any merged weight.
  const bool is_for_training = graph.visible_outputs != Graph().visible_outputs;
  if (!is_for_training) MatmulMerger(graph).run();
}

}  // namespace taper::detail
