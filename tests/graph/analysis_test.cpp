// What can be asked about a graph: its aliases, its cost, and the expressions in its guards.
#include <taper/ops.h>

#include "graph/aliases.h"
#include "graph/cost.h"
#include "graph/expression.h"
#include "support/pass_testing.h"

namespace taper::detail {
namespace {

TEST(Aliases, FollowViewsToWritesInputsAndOutputs) {
  const Graph graph = parse_graph(R"(
    graph(%x: float32[2, 3]):
      %base = aten.relu(%x)
      %row = aten.select.int(%base, 0, 1)
      %written = aten.neg_(%row)
      %copy = aten.clone(%base)
      %of_input = aten.t(%x)
      return %copy, %of_input
  )")
                          .graph;
  const Aliases aliases(graph);
  const Tensor& base = graph.nodes[0].result();
  const Tensor& copy = graph.nodes[3].result();
  const Tensor& of_input = graph.nodes[4].result();
  EXPECT_EQ(aliases.group(symbol_of(graph.nodes[2].result())), symbol_of(base));
  EXPECT_TRUE(aliases.is_written(base));
  EXPECT_FALSE(aliases.reaches_output(base));
  EXPECT_FALSE(aliases.may_change(copy));
  EXPECT_FALSE(aliases.has_visible_sharing(copy));
  EXPECT_TRUE(aliases.reaches_input(of_input));
  EXPECT_TRUE(aliases.reaches_output(graph.inputs[0]));
  EXPECT_TRUE(aliases.has_visible_sharing(of_input));
}

TEST(Aliases, AnyInputMayChangeOnceOneIsWritten) {
  const Graph graph = parse_graph(R"(
    graph(%a: float32[2], %b: float32[2]):
      %written = aten.neg_(%a)
      return
  )")
                          .graph;
  const Aliases aliases(graph);
  EXPECT_FALSE(aliases.is_written(graph.inputs[1]));
  EXPECT_TRUE(aliases.may_change(graph.inputs[1]));
}

TEST(Aliases, ALayoutShowsThroughStridesAndThroughTwoResultsThatShareMemory) {
  const Graph graph = parse_graph(R"(
    graph(%x: float32[2, 3]):
      %strided = aten.relu(%x)
      %shared = aten.tanh(%x)
      %plain = aten.neg(%x)
      %corner = aten.as_strided(%strided, [2], [4])
      %flat = aten.reshape(%shared, [6])
      return %shared, %flat, %plain, %plain
  )")
                          .graph;
  const Aliases aliases(graph);
  EXPECT_TRUE(aliases.has_visible_layout(graph.nodes[0].result()));
  EXPECT_TRUE(aliases.has_visible_layout(graph.nodes[1].result()));
  EXPECT_FALSE(aliases.has_visible_layout(graph.nodes[2].result()));
}

TEST(Aliases, SeeWritesInBlocksAndToRunningStatistics) {
  const Graph graph = parse_graph(R"(
    graph(%x: float32[4, 2], %trained: float32[2], %frozen: float32[2], %state: float32[2]):
      %a = aten.batch_norm(%x, None, None, %trained, %trained, True, 0.1, 1e-05, False)
      %b = aten.batch_norm(%x, None, None, %frozen, %frozen, False, 0.1, 1e-05, False)
      cond(True, %state)
        then(%t: float32[2]):
          %written = aten.neg_(%t)
          return
        else(%e: float32[2]):
          return
      return
  )")
                          .graph;
  const Aliases aliases(graph);
  EXPECT_TRUE(aliases.is_written(graph.inputs[1]));
  EXPECT_FALSE(aliases.is_written(graph.inputs[2]));
  EXPECT_TRUE(aliases.is_written(graph.inputs[3]));
}

TEST(Cost, CountsMatmulsAndTheValuesThatAreAliveTogether) {
  const Cost cost = estimate_cost(parse_graph(R"(
    graph(%x: float32[4, 8]):
      %a = aten.linear(%x, const float32[16, 8])
      %view = aten.t(%a)
      %b = aten.relu(%view)
      %c = aten.sum(%b)
      return %c
  )")
                                      .graph);
  EXPECT_EQ(cost.flops, 2 * 4 * 8 * 16);
  EXPECT_EQ(cost.peak_bytes, 2 * 4 * 16 * 4);
}

TEST(Expression, ReadsPythonAndSymPy) {
  const std::pair<std::string_view, std::string_view> cases[] = {
    {"2*s0 + 1", "15"},
    {"-s0 // 2", "-4"},
    {"2 ** 3 ** 2", "512"},
    {"1 < s0 <= 6", "False"},
    {"s0 == 7 or 1 // 0", "True"},
    {"1 if not s0 % 2 else math.floor(2.5)", "2"},
    {"Max(Integer(3), Symbol('s0', integer=True), Integer(5))", "7"},
    {"IsNonOverlappingAndDenseIndicator(2, s0, 1, 2)", "1"},
  };
  const std::vector<Scalar> variables{7};
  const auto index_of = [](const VariableName&) { return 0; };
  for (const auto& [text, value] : cases)
    EXPECT_EQ(to_string(Expression(text, index_of).evaluate(variables)), value) << text;
  for (const std::string& text : std::vector<std::string>{"s0 +", "open(s0)", "s0 s0", std::string(500, '(')})
    EXPECT_THROW(Expression(text, index_of), Error) << text;
}

}  // namespace
}  // namespace taper::detail
