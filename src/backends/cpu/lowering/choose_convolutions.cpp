// The choices go by the example's sizes. They are right at any size, if not always the fastest.
#include <taper/ops.h>

#include "backends/cpu/kernels/convolution/convolution.h"
#include "compiler/passes/packed_matmuls.h"
#include "compiler/passes/passes.h"

namespace taper::detail {
namespace {

// One entry for each spatial dimension.
Shape list_of(const Node& node, const char* name) {
  const Shape list = node.input(name).as<Shape>();
  return list.size() == 1 ? Shape::filled(node.result().dim() - 2, list[0]) : list;
}

cpu::Convolution example_convolution(const Node& node) {
  const auto spatial = [](const Shape& shape) { return shape.slice(2, shape.size()); };
  const Shape& input = node.inputs[0].get<Tensor>().shape();
  const Shape weight = node.input("weight_shape").as<Shape>();
  return {cpu::Window{spatial(input), spatial(weight), list_of(node, "stride"), list_of(node, "padding"),
                      list_of(node, "dilation"), spatial(node.result().shape())},
          input[0], input[1], weight[0], node.input("groups").as<int64_t>()};
}

bool is_expansion(const Node* node) {
  if (!node || node->op != &op_packed_convolution::op || !node->input("operands").get<TensorList>().empty())
    return false;
  const cpu::Convolution c = example_convolution(*node);
  return c.groups == 1 && product(c.window.kernel) == 1 && product(c.window.stride) == 1 &&
         std::ranges::max(c.window.padding) == 0;
}

}  // namespace

void multiply_patches(Graph& graph) {
  constexpr int64_t kMostPixels = 256;  // Beyond which a product packs its whole weight anyway.
  Rewriter r(graph);
  r.run([&](Node& node) {
    if (node.op != &op_convolution::op || node.autocast || is_constant(node.input("weight")) ||
        !std::ranges::all_of(std::span(node.inputs).subspan(3), is_constant) ||
        node.input("transposed").as<bool>() || node.input("groups").as<int64_t>() != 1 ||
        !node.outputs[0].is<Tensor>() || r.aliases().has_visible_layout(node.outputs[0]))
      return false;
    const auto& x = node.inputs[0].get<Tensor>();
    const auto& weight = node.input("weight").get<Tensor>();
    if (x.dtype() != DType::float32 || !has_static_shape(x) || !has_static_shape(weight) || x.numel() == 0 ||
        weight.numel() == 0 || node.result().numel() > weight.size(0) * std::min(weight.size(0), kMostPixels))
      return false;
    return r.replace(node, [&] {
      const Shape kernel = weight.shape().slice(2, weight.dim());
      const Shape stride = list_of(node, "stride");
      const Shape padding = list_of(node, "padding");
      const bool is_plain = product(kernel) == 1 && product(stride) == 1 && std::ranges::max(padding) == 0;
      const Tensor rows =
          is_plain ? x.movedim(1, -1) : patches(x, kernel, stride, padding, list_of(node, "dilation"));
      return Values{linear(rows, weight.flatten(1), node.input("bias").as<Tensor>()).movedim(-1, 1)};
    });
  });
}

void choose_convolutions(Graph& graph) {
  const std::vector<Values> packings = find_packings(graph);
  Rewriter r(graph);
  r.run([&](Node& node) {
    if (node.op != &op_packed_convolution::op) return false;
    const cpu::Convolution c = example_convolution(node);
    const Values& packing = packings[symbol_of(node.input("packed"))];
    const bool may_change = r.aliases().is_written(packing[0]);
    if (const int64_t side = cpu::winograd_side(c, !is_constant(packing[0])); side != 0 && !may_change) {
      node.inputs = {node.inputs[0],
                     add_packing(r, {packing[0], packing[1], 1, side}),
                     packing[0].get<TensorList>()[0],
                     node.input("bias"),
                     node.input("operands"),
                     node.input("code"),
                     packing[1],
                     c.window.padding,
                     side};
      node.op = &op_winograd_convolution::op;
    } else if (const Node* first = r.sole_producer(node.inputs[0].get<Tensor>());
               cpu::is_depthwise(node.input("weight_shape").as<Shape>(), c.groups) && is_expansion(first)) {
      node.inputs[0] = first->inputs[0];
      for (const char* name : {"packed", "bias", "code"}) node.inputs.push_back(first->input(name));
      node.places = joined(first->places, node.places);
      node.op = &op_expanded_depthwise::op;
    }
    return false;
  });
}

}  // namespace taper::detail
