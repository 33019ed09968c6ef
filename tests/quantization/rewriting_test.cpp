// Quantization's two rewrites, by the text of the graph after each.
#include "quantization/rewriting.h"

#include "support/pass_testing.h"

namespace taper::detail {
namespace {

// A model of one linear layer, whose input was observed to span 255 steps of 1/16.
Exported fake_quantized_linear(Scheme scheme) {
  Exported model;
  model.graph = parse_graph(R"(
    graph(%weight: float32[4, 32], %x: float32[2, 32]):
      %y = aten.linear(%x, %weight)
      return %y
  )")
                    .graph;
  const Tensor weight = arbitrary_tensor(model.graph.inputs[0].get<Tensor>(), /*seed=*/0);
  model.weights.push_back({"weight", Weight::Kind::parameter, weight});
  std::vector<Layer> layers = find_layers(model);
  layers.at(0).uses.at(0).input_range = {.low = -64.0F / 16, .high = 191.0F / 16};
  return with_fake_quantization(std::move(model), layers, scheme, {});
}

TEST(FakeQuantization, RoundsTheInputAndTheWeightInFloats) {
  EXPECT_TRUE(is_same_text(print_graph(fake_quantized_linear(Scheme::int8_static).graph), R"(
    graph(%0: float32[4, 32], %1: float32[2, 32]):
      %2: float32[4, 32] = taper.fake_quantize_weight(%0, bits=8)
      %3: float32[] = aten.sum(%1, dtype=float32)
      %4: bool[] = aten.isfinite(%3)
      aten._assert_async.msg(%4, assert_msg='the input of a layer holds a NaN or an infinity, which int8-static cannot represent. Give finite inputs, or quantize with another scheme')
      %5: float32[2, 32] = aten.fake_quantize_per_tensor_affine(%1, scale=0.0625, zero_point=64, quant_min=0, quant_max=255)
      %6: float32[2, 4] = aten.linear(%5, %2)
      return %6
  )"));
}

TEST(QuantizedWeights, ReplaceTheFloatWeightWithIntegersAndScales) {
  const Exported model = with_quantized_weights(fake_quantized_linear(Scheme::int8_weight));
  EXPECT_TRUE(is_same_text(print_graph(model.graph), R"(
    graph(%0: int8[4, 32], %1: float32[4], %2: float32[2, 32]):
      %3: float32[4, 32] = quantized_decomposed.dequantize_per_channel(%0, %1, axis=0, quant_min=-127, quant_max=127, dtype=int8, out_dtype=float32)
      %4: float32[2, 4] = aten.linear(%2, %3)
      return %4
  )"));
  ASSERT_EQ(model.weights.size(), 2);
  EXPECT_EQ(model.weights[0].tensor.dtype(), DType::int8);
}

}  // namespace
}  // namespace taper::detail
