// Has each `sym_size` node ask the earliest value that has that size. Otherwise it would count as a reader of
// an intermediate value, which could then not be fused away.
#include "compiler/passes/passes.h"
#include "compiler/rewriter.h"
#include "graph/node_builder.h"

namespace taper::detail {
namespace {

// The limit keeps the pass linear in the length of the graph.
constexpr int kMaxTracedNodes = 256;

struct TensorDim {
  Tensor tensor;
  int64_t dim;
};

// Returns a dimension of an argument that is always as large as dimension `dim` of the node's result.
std::optional<TensorDim> source_of_size(const Node& node, int64_t dim) {
  const Tensor& result = node.result();
  if (node.op->has(Tag::identity) ||
      calls<nodes::_to_copy, nodes::fake_quantize_groups, nodes::dequantize_bytes>(node))
    return TensorDim{self_tensor(node), dim};
  if (const auto linear = match<nodes::linear>(node)) {
    if (dim + 1 < result.dim() && result.dim() == linear->input.dim()) return TensorDim{linear->input, dim};
  }
  if (const auto convolution = match<nodes::convolution>(node); convolution && dim == 0)
    return TensorDim{convolution->input, 0};
  // If a pointwise operand's size is not 1 in the example, the export's guards keep it equal to the result's.
  if (!node.op->rules->map || result.size(dim) == 1) return std::nullopt;
  for (const Value& input : node.inputs) {
    if (!input.is<Tensor>()) continue;
    const auto& operand = input.get<Tensor>();
    const int64_t operand_dim = dim - result.dim() + operand.dim();
    if (operand_dim >= 0 && operand.size(operand_dim) == result.size(dim))
      return TensorDim{operand, operand_dim};
  }
  return std::nullopt;
}

}  // namespace

void trace_sizes(Graph& graph) {
  Rewriter rewriter(graph);
  rewriter.run([&](Node& node) {
    const auto size = match<nodes::sym_size_int>(node);
    if (!size || !is_constant(size->dim)) return false;
    TensorDim earliest{size->self, size->dim.value()};
    if (earliest.dim < 0 || earliest.dim >= earliest.tensor.dim()) return false;
    for (int count = 0; count < kMaxTracedNodes; ++count) {
      const Node* producer = rewriter.producer(earliest.tensor);
      const std::optional<TensorDim> source =
          producer ? source_of_size(*producer, earliest.dim) : std::nullopt;
      if (!source) break;
      earliest = *source;
    }
    // Only the convolution has the size of its image, and another reader would cost it its epilogue.
    if (calls<nodes::convolution>(rewriter.producer(earliest.tensor))) return false;
    set_call(node, nodes::sym_size_int{.self = earliest.tensor, .dim = earliest.dim});
    return false;
  });
}

}  // namespace taper::detail
