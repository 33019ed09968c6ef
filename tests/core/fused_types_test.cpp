// The types that only Taper's fused operators take: their text forms, their checks, and their use as Values.
#include <gtest/gtest.h>
#include <taper/ops.h>

#include <bit>
#include <cmath>
#include <limits>

#include "core/dispatch/bind.h"
#include "graph/key.h"
#include "graph/node_builder.h"

namespace taper::detail {
namespace {

std::string key_bytes(const Value& value) {
  Key key;
  key.add(Values{value});
  EXPECT_TRUE(key.complete);
  return key.bytes;
}

TEST(FusedProgram, PrintsWhatItHolds) {
  FusedProgram program(2);
  const FusedProgram::ValueId difference = program.append(PointwiseOp::add, {0, 1}, -1);
  const FusedProgram::ValueId one = program.append(PointwiseOp::constant, {}, 1);
  const FusedProgram::ValueId product = program.append(PointwiseOp::mul, {difference, one});
  program.append(PointwiseOp::clamp, {product}, 0, 6);
  EXPECT_EQ(to_string(program),
            "(x0, x1) {x2 = add(x0, x1, p=-1.0); x3 = constant(p=1.0); x4 = mul(x2, x3); "
            "x5 = clamp(x4, p=0.0, q=6.0)}");
  EXPECT_EQ(to_string(FusedProgram()), "(x0) {}");
}

TEST(FusedProgram, KeepsEveryBitOfAConstantInItsText) {
  using Limits = std::numeric_limits<double>;
  for (const double number :
       {0.1, -0.0, 1.0 / 3, 1e300, Limits::denorm_min(), -Limits::infinity(), Limits::quiet_NaN()}) {
    FusedProgram program;
    program.append(PointwiseOp::clamp, {0}, number, number);
    const FusedProgram::Instruction read = FusedProgram::parse(to_string(program)).instructions()[0];
    EXPECT_EQ(std::bit_cast<uint64_t>(read.p), std::bit_cast<uint64_t>(number)) << number;
    EXPECT_EQ(std::bit_cast<uint64_t>(read.q), std::bit_cast<uint64_t>(number)) << number;
  }
}

TEST(FusedProgram, RefusesWhatIsMalformed) {
  for (const char* text : {"", "() {}", "(x1) {}", "(x0) {", "(x0) {} x", "(x0) {x1 = frobnicate(x0)}",
                           "(x0) {x1 = neg(x1)}", "(x0) {x1 = neg(x-1)}", "(x0) {x1 = neg(x65536)}",
                           "(x0) {x2 = neg(x0)}", "(x0) {x1 = add(x0)}", "(x0) {x1 = where(x0, x0, x0, x0)}",
                           "(x0) {x1 = neg(x0, p=one)}", "(x0, x1, x2, x3, x4, x5, x6, x7, x8) {}"})
    EXPECT_THROW(FusedProgram::parse(text), Error) << text;

  FusedProgram full;
  for (int i = 0; i < FusedProgram::kMaxInstructions; ++i) full.append(PointwiseOp::neg, {0});
  EXPECT_THROW(full.append(PointwiseOp::neg, {0}), Error);
}

TEST(FusedProgram, MustSuitTheCall) {
  const Tensor x = ones({3});
  const auto run = [&](const char* text) { return fused({x}, FusedProgram::parse(text), DType::float32); };
  EXPECT_EQ(run("(x0) {x1 = neg(x0); x2 = row_sum(x1)}").item<double>(), -3);
  EXPECT_THROW(run("(x0, x1) {x2 = add(x0, x1)}"), Error);
  EXPECT_THROW(run("(x0) {x1 = bitwise_not(x0)}"), Error);
}

TEST(FusedParams, ReadBackTheirText) {
  for (const char* text : {"groups=1", "stride=[2, 1], padding=[0], dilation=[1], groups=8"})
    EXPECT_EQ(to_string(ConvParams::parse(text)), text);
  const char* const text = "scale=0.1, zero_point=3, quant_min=1, quant_max=254";
  EXPECT_EQ(to_string(QuantParams::parse(text)), text);

  EXPECT_THROW(ConvParams::parse("stride=[1.5], groups=1"), Error);
  EXPECT_THROW(QuantParams::parse("scale=1, zero_point=256, quant_min=0, quant_max=255"), Error);
  EXPECT_THROW(QuantParams::parse("scale=1, zero_point=-1, quant_min=0, quant_max=255"), Error);
}

TEST(FusedParams, HaveKeysThatDifferWhereTheyDo) {
  const auto scaled_sum = [](double p) {
    FusedProgram program(2);
    program.append(PointwiseOp::add, {0, 1}, p);
    return program;
  };
  EXPECT_EQ(key_bytes(scaled_sum(2)), key_bytes(scaled_sum(2)));
  EXPECT_NE(key_bytes(scaled_sum(2)), key_bytes(scaled_sum(std::nextafter(2.0, 3.0))));
  EXPECT_NE(key_bytes(ConvParams{.stride = {2}}), key_bytes(ConvParams{.padding = {2}}));
  EXPECT_NE(key_bytes(QuantParams{.zero_point = 1}), key_bytes(QuantParams{.quant_min = 1}));
}

TEST(NodeBuilder, GivesTheSchemasDefaults) {
  const Tensor x = ones({2, 3});
  const Node node = make_node(nodes::slice_Tensor{.self = x, .end = 1});
  const std::array<Argument, 2> given{{{"", x}, {"end", 1}}};
  const Values bound = bind_arguments(nodes::slice_Tensor::kOp, given);
  Key built;
  built.add(node.inputs);
  Key expected;
  expected.add(bound);
  EXPECT_EQ(built.bytes, expected.bytes);
  EXPECT_FALSE(match<nodes::select_int>(node));
}

TEST(NodeBuilder, KeepsSymbolsWhenAnArgumentChanges) {
  Graph graph;
  const Tensor x = graph.add_tensor(ones({4}), 0);
  const Size end = as_size(graph.add_number(3));
  Node node = make_node(nodes::slice_Tensor{.self = x, .end = end});
  node.is_exact = true;

  auto slice = arguments_of<nodes::slice_Tensor>(node);
  slice.step = 2;
  set_call(node, slice);
  EXPECT_EQ(symbol_of(node.input("self")), symbol_of(x));
  EXPECT_EQ(symbol_of(node.input("end")), end.id_());
  EXPECT_EQ(node.input("step").as<int64_t>(), 2);
  EXPECT_TRUE(node.is_exact);
}

}  // namespace
}  // namespace taper::detail
