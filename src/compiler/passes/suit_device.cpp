// A graph for a GPU is optimized on the CPU, with its constants there. These two passes are what differs.
#include <taper/ops.h>

#include <map>

#include "compiler/passes/packed_matmuls.h"
#include "compiler/passes/passes.h"

namespace taper::detail {
namespace {

// What pack_weight would have packed.
Tensor plain_weight(Rewriter& r, const nodes::pack_weight& packing, DType dtype) {
  const TensorList& parts = packing.weights;
  Tensor weight = parts.size() == 1 ? parts[0] : cat(parts);
  const bool has_nibbles = weight.dtype() == DType::uint8;
  Tensor scale = packing.scale;
  while (scale.defined() && !has_nibbles && scale.dim() < weight.dim()) scale = scale.unsqueeze(-1);
  if (symbol_of(weight) != kNoSymbol)
    return scale.defined() ? add_packing(r, make_node(nodes::mul_Tensor{.self = weight, .other = scale}))
                           : weight;
  if (scale.defined()) weight = has_nibbles ? dequantize_int4(weight, scale, DType::float32) : weight * scale;
  weight = weight.to(dtype);
  return weight.dim() == 2 ? weight : weight.movedim(1, -1).contiguous().movedim(-1, 1);
}

void place(Graph& graph, Device device, Mover& move) {
  const auto place_all = [&](Values& values) {
    for (Value& value : values) {
      if (value.is<Device>() && !value.get<Device>().is_meta()) value = device;
      for_tensors(value, [&](Tensor& t) { t = move(t); });
    }
  };
  for (Node& node : graph.nodes) {
    place_all(node.inputs);
    for (Graph& block : node.blocks) place(block, device, move);
  }
  place_all(graph.outputs);
}

}  // namespace

void unpack_products(Graph& graph) {
  const Packings packings(graph);
  std::map<std::string, Tensor> shared;  // Layers that share their weights go on doing so.
  Rewriter r(graph);
  r.run([&](Node& node) {
    const std::optional<PackedMatmul> matmul = match_packed_matmul(&node);
    const nodes::pack_weight* packing = matmul ? packings.find(matmul->packed) : nullptr;
    if (!matmul || !packing) return false;
    const DType dtype = node.result().dtype();
    std::string key = to_string(dtype);
    for (const Value& input : Values{packing->weights, packing->scale}) {
      for_tensors(input, [&](const Tensor& t) {
        key += is_meta(t) ? format(" {}", symbol_of(matmul->packed)) : " " + view_key(t);
      });
    }
    Tensor& weight = shared[key];
    if (!weight.defined()) weight = plain_weight(r, *packing, dtype);
    if (matmul->conv) {
      set_call(node, nodes::fused_convolution{.input = matmul->input,
                                              .weight = weight,
                                              .bias = matmul->bias,
                                              .operands = matmul->operands,
                                              .epilogue = matmul->epilogue,
                                              .conv = *matmul->conv});
    } else {
      set_call(node, nodes::fused_linear{.input = matmul->input,
                                         .weight = weight,
                                         .bias = matmul->bias,
                                         .operands = matmul->operands,
                                         .epilogue = matmul->epilogue});
    }
    return false;
  });
}

void place_on_device(Graph& graph, Device device) {
  Mover move(device);
  place(graph, device, move);
  backend_of(device).synchronize(device);  // Any stream may read them.
}

}  // namespace taper::detail
