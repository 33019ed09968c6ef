#include "compiler/autodiff/frozen_weights.h"

#include <taper/ops.h>

#include "compiler/passes/fused_matmuls.h"
#include "compiler/passes/quantized_weights.h"

namespace taper::detail {
namespace {

// A second copy of a smaller float weight costs little memory, and unpacking it in each call would cost a
// small model much time.
constexpr int64_t kMinSharedBytes = int64_t{32} << 10;

bool has_matmul_kernel(DType dtype) { return dtype == DType::float32 || is_half(dtype); }

// Returns, by symbol, whether a value is computed from the graph's last `count` inputs.
std::vector<bool> find_dependents(const Graph& graph, size_t count) {
  std::vector<bool> depends(graph.symbol_count());
  for (const Value& tangent : std::span(graph.inputs).last(count)) depends[symbol_of(tangent)] = true;
  for (const Node& node : graph.nodes) {
    bool reads_one = false;
    for_symbols(node.inputs, [&](Symbol symbol) { reads_one = reads_one || depends[symbol]; });
    for_symbols(node.outputs, [&](Symbol symbol) { depends[symbol] = reads_one; });
  }
  return depends;
}

// Returns how to assemble `matrix` from the frozen weight that it is the transpose of.
std::optional<nodes::assemble_weight> transposed_assembly(const Tensor& matrix,
                                                          const QuantizedWeights& quantized) {
  nodes::assemble_weight assembly{
    .weights = {}, .scale = Tensor(), .dtype = matrix.dtype(), .transposed = true};
  if (is_constant(matrix)) {
    if (is_meta(matrix) || nbytes(matrix) < kMinSharedBytes) return std::nullopt;
    assembly.weights = {matrix.t()};
    return assembly;
  }
  const std::optional<QuantizedWeight> found = quantized.find_transpose(matrix);
  if (!found) return std::nullopt;
  assembly.weights = {found->values};
  assembly.scale = found->is_int4() ? found->scales : found->row_scales();
  assembly.uneven = found->is_uneven;
  return assembly.scale.defined() ? std::optional(assembly) : std::nullopt;
}

}  // namespace

void split_trained_biases(Graph& graph) {
  Rewriter rewriter(graph);
  QuantizedWeights quantized;
  rewriter.run([&](Node& node) {
    if (!node.outputs.empty()) quantized.learn(node);
    const auto layer = match<nodes::linear>(node);
    if (!layer || is_constant(layer->bias) || layer->bias.dtype() != node.result().dtype() ||
        !has_matmul_kernel(layer->bias.dtype()) || layer->weight.dim() != 2 ||
        layer->bias.shape() != Shape{layer->weight.size(0)})
      return false;
    const bool is_frozen = is_constant(layer->weight) ? nbytes(layer->weight) >= kMinSharedBytes
                                                      : quantized.find(layer->weight).has_value();
    return is_frozen &&
           rewriter.rewrite(node, [&] { return linear(layer->input, layer->weight) + layer->bias; });
  });
}

void name_frozen_weights(Graph& backward, size_t tangents) {
  const DispatchGuard guard(dispatch_state().for_internal_work());
  const std::vector<bool> depends_on_tangent = find_dependents(backward, tangents);
  Rewriter rewriter(backward);
  QuantizedWeights quantized;
  rewriter.run([&](Node& node) {
    if (!node.outputs.empty()) quantized.learn(node);
    const auto layer = match<nodes::linear>(node);
    if (!layer || is_constant(layer->input) || !depends_on_tangent[symbol_of(layer->input)]) return false;
    const DType dtype = layer->input.dtype();
    const Tensor& matrix = layer->weight;
    if (layer->bias.defined() || matrix.dim() != 2 || matrix.numel() == 0 || matrix.dtype() != dtype ||
        !has_matmul_kernel(dtype))
      return false;
    const std::optional<nodes::assemble_weight> assembly = transposed_assembly(matrix, quantized);
    if (!assembly) return false;
    remember_origin(node);
    set_fused_matmul(node,
                     {.input = layer->input, .weight = add_weight_node(rewriter, make_node(*assembly))});
    return false;
  });
}

}  // namespace taper::detail
