// Has the other readers of a linear layer's weight read the layer's own packed form: the gradient of the
// layer's input, and an embedding that is tied to the layer. Each gets the packing node that the layer itself
// gets from the other passes, and equal packings share one result.
#include "backends/cpu/lowering/cpu_passes.h"
#include "backends/cpu/lowering/pack_weights.h"
#include "backends/cpu/lowering/packed_forms.h"
#include "backends/cpu/lowering/packed_matmuls.h"

namespace taper::detail {
namespace {

// A smaller table is not worth the slower look-up.
constexpr int64_t kMinSharedTableBytes = int64_t{128} << 10;

bool fills_words(const Tensor& matrix) {
  return itemsize(matrix.dtype()) <= 2 && matrix.size(1) * itemsize(matrix.dtype()) % 4 == 0;
}

// `scale` is for a matrix that is packed as floats.
Tensor add_linear_packing(Rewriter& rewriter, const Tensor& matrix, const Tensor& scale = {}) {
  if (fills_words(matrix)) return add_word_packing(rewriter, {matrix}, matrix.dtype(), 1);
  const bool balanced =
      cpu::kernels().paired_micro_kernel() && cpu::repays_balancing_rows(matrix.size(1), matrix.size(0));
  return add_weight_node(
      rewriter, make_node(nodes::pack_weight{.weights = {matrix}, .scale = scale, .balanced = balanced}));
}

}  // namespace

void lower_transposed_matmuls(Graph& graph) {
  const WeightAssemblies assemblies(graph);
  Rewriter rewriter(graph);
  rewriter.run([&](Node& node) {
    const auto linear = match<nodes::fused_linear>(node);
    const nodes::assemble_weight* assembly = linear ? assemblies.find(linear->weight) : nullptr;
    if (!linear || !assembly || !assembly->transposed.value()) return false;
    const Tensor& matrix = assembly->weights[0];
    nodes::transposed_packed_linear lowered{
      .input = linear->input,
      .packed = add_linear_packing(rewriter, matrix, assembly->scale),
      .weight_shape = Shape{linear->weight.size(1), linear->weight.size(0)},
      .bias = linear->bias,
      .operands = linear->operands,
      .epilogue = linear->epilogue,
      .weight_dtype = fills_words(matrix) ? matrix.dtype() : DType::float32,
      .uneven = assembly->uneven};
    if (matrix.dtype() == DType::uint8)
      lowered.group_scales = add_word_packing(rewriter, {assembly->scale}, DType::bfloat16, 1);
    else if (fills_words(matrix) && assembly->scale.defined())
      lowered.scales = assembly->scale.contiguous();
    set_call(node, lowered);
    return false;
  });
}

void read_tied_embeddings(Graph& graph) {
  std::set<std::string> packed;
  for (const Node& node : graph.nodes) {
    const TensorList weights = is_packing(node) ? weights_of_packing(node) : TensorList();
    if (weights.size() == 1 && is_constant(weights) && plain_dtype_of_packing(node) == weights[0].dtype())
      packed.insert(view_key(weights[0]));
  }
  Rewriter rewriter(graph);
  rewriter.run([&](Node& node) {
    const auto lookup = match<nodes::index_select>(node);
    if (!lookup || !are_constant(lookup->self, lookup->dim) || lookup->dim.value() != 0) return false;
    const Tensor& table = lookup->self;
    if (table.dim() != 2 || is_meta(table) || nbytes(table) < kMinSharedTableBytes ||
        !(table.dtype() == DType::float32 || fills_words(table)))
      return false;
    // The layer may be in another graph, as when a model's head is run apart.
    if (!packed.contains(view_key(table)) && !is_left_packed(table)) return false;
    remember_origin(node);
    set_call(node, nodes::select_packed_rows{.packed = add_linear_packing(rewriter, table),
                                             .shape = table.shape(),
                                             .dtype = table.dtype(),
                                             .index = lookup->index});
    return false;
  });
}

}  // namespace taper::detail
