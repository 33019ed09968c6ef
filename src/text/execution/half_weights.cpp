#include "text/execution/half_weights.h"

#include <taper/ops.h>

#include "graph/node_builder.h"

namespace taper::text {

using namespace detail;

namespace {

// Returns the weight of a packed_linear in that dtype, or an undefined tensor if any value would change. It
// goes a few panels at a time, so that the values stay in the cache and most weights are refused at once.
Tensor exactly_as(const nodes::packed_linear& linear, DType dtype) {
  constexpr int64_t kPanelsAtOnce = 4;
  const int64_t width = linear.packed.size(3);
  const int64_t outputs = linear.weight_shape[0].value();
  Tensor halves = empty(linear.weight_shape, dtype);
  for (int64_t panel = 0; panel * width < outputs; panel += kPanelsAtOnce) {
    const Tensor rows = halves.slice(0, panel * width, (panel + kPanelsAtOnce) * width);
    const Tensor floats =
        unpack_words(linear.packed.slice(1, panel, panel + kPanelsAtOnce), rows.shape(), DType::float32);
    if (!equal(rows.copy_(floats).to(DType::float32), floats)) return {};
  }
  return halves;
}

// The copies are beside the float32 weights, so a large model gets only some.
constexpr int64_t kMaxCopyBytes = int64_t{1} << 30;

void use_half_weight(Node& node, int64_t& copied_bytes) {
  const std::optional<nodes::packed_linear> linear = match<nodes::packed_linear>(node);
  // Two values fill a word.
  if (!linear || !are_constant(linear->packed, linear->bias) || linear->input.dtype() != DType::float32 ||
      linear->packed.numel() == 0 || linear->weight_shape[1].value() % 2 != 0 ||
      copied_bytes + nbytes(linear->packed) / 2 > kMaxCopyBytes)
    return;
  for (const DType dtype : {DType::bfloat16, DType::float16}) {
    const Tensor halves = exactly_as(*linear, dtype);
    if (!halves.defined()) continue;
    set_call(node, nodes::low_precision_matmul{.input = linear->input,
                                               .packed = pack_words({halves}, dtype, 1),
                                               .weight_shape = linear->weight_shape,
                                               .bias = linear->bias,
                                               .operands = linear->operands,
                                               .epilogue = linear->epilogue,
                                               .weight_dtype = dtype});
    copied_bytes += nbytes(halves);
    return;
  }
}

}  // namespace

std::optional<Graph> with_half_weights(Graph graph) {
  int64_t copied_bytes = 0;
  for (Node& node : graph.nodes) use_half_weight(node, copied_bytes);
  return copied_bytes > 0 ? std::optional(std::move(graph)) : std::nullopt;
}

}  // namespace taper::text
