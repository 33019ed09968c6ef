// The text of a graph.
#include <taper/ops.h>

#include "graph/capture.h"
#include "support/pass_testing.h"

namespace taper::detail {
namespace {

// Whether the text comes back as it is from the parser and the printer.
testing::AssertionResult round_trips(std::string_view text) {
  const ParsedGraph parsed = parse_graph(text);
  return is_same_text(print_graph(parsed.graph, parsed.names), text);
}

TEST(Printer, NumbersValuesInOrderWhateverTheirSymbols) {
  Graph graph;
  const Tensor example = allocate({{8, 3}, DType::float32}, true);
  graph.add_tensor(example, 0);  // A symbol that nothing uses.
  const Tensor x = graph.add_tensor(example, 0b01);
  graph.inputs = {x};
  {
    const Capture capture(graph, graph.nodes, Capture::Depth::whole);
    const Tensor doubled = x * 2;
    graph.outputs = {doubled, size_of(doubled, 0), Value()};
  }
  EXPECT_TRUE(is_same_text(print_graph(graph), R"(
    graph(%0: float32[8?, 3]):
      %1: float32[8?, 3] = aten.mul.Tensor(%0, 2)
      %2: int(8?) = aten.sym_size.int(%1, dim=0)
      return %1, %2, None
  )"));
  EXPECT_EQ(print_node(graph, graph.nodes[1]), "%2: int(8?) = aten.sym_size.int(%1, dim=0)");
}

TEST(Printer, NamesArgumentsAndLeavesOutDefaults) {
  const ParsedGraph parsed = parse_graph(R"(
    graph(%x: float32[2, 3]):
      %a = aten.add.Tensor(%x, %x, alpha=1)
      %b = aten.add.Tensor(%a, 1, alpha=1.0)
      %c = aten.gelu(%b, approximate='none')
      %d = aten.gelu(%c, approximate='tanh')
      %e = aten.sum.dim_IntList(%d, [1], False, dtype=float64)
      %f = aten.clone(%e, memory_format=contiguous_format)
      return %f
  )");
  EXPECT_TRUE(is_same_text(print_graph(parsed.graph, parsed.names), R"(
    graph(%x: float32[2, 3]):
      %0: float32[2, 3] = aten.add.Tensor(%x, %x)
      %1: float32[2, 3] = aten.add.Tensor(%0, 1, alpha=1.0)
      %2: float32[2, 3] = aten.gelu(%1)
      %3: float32[2, 3] = aten.gelu(%2, approximate='tanh')
      %4: float64[2] = aten.sum.dim_IntList(%3, dim=[1], dtype=float64)
      %5: float64[2] = aten.clone(%4, memory_format=contiguous_format)
      return %5
  )"));
}

TEST(Printer, SummarizesConstants) {
  EXPECT_TRUE(round_trips(R"(
    graph(%x: float32[4, 3]):
      %0: float32[4, 3] = aten.mul.Tensor(%x, const float32[3] {0.1, -2, 1e+10})
      %1: float32[4, 3] = aten.mul.Tensor(%0, const float32[4, 3])
      %2: float32[4, 2] = aten.linear(%1, const float32[2, 3] @fc.weight)
      return %2, const bool[] {True}
  )"));
}

TEST(Printer, ReadsAConstantThroughItsStrides) {
  Graph graph;
  graph.outputs = {arange(7).slice(0, 1).view({2, 3}).t()};
  EXPECT_EQ(print_graph(graph), "graph():\n  return const int64[3, 2] {1, 4, 2, 5, 3, 6}\n");
}

TEST(Printer, ShowsListsOfResultsMarksAndLayouts) {
  EXPECT_TRUE(round_trips(R"(
    graph(%x: float32[2, 4] pinned, %n: int(2?)):
      [%0: float32[2, 2], %1: float32[2, 2]] = aten.split.Tensor(%x, split_size=2, dim=1)
      %2: bfloat16[2, 2] pinned(1, 0) = aten.mm(%0, %1) [autocast=bfloat16]  # head.0
      %3: float32[2], _ = aten.max.dim(%x, dim=1) [autocast=off]
      %4: float32[2?, 4?] = aten.reshape(%x, shape=[%n, -1])
      aten._assert_tensor_metadata(%x, dtype=float32)
      return %2, %3, %4
  )"));
}

TEST(Printer, IndentsTheBlocksOfControlFlow) {
  EXPECT_TRUE(round_trips(R"(
    graph(%flag: bool[], %x: float32[3], %rows: float32[5, 3]):
      %0: float32[3] = cond(%flag, %x)
        then(%1: float32[3]):
          %2: float32[3] = aten.neg(%1)
          return %2
        else(%3: float32[3]):
          %4: float32[3] = scan(%3, const float32[5, 3], carried=1, scanned=1, reversed=True)
            body(%5: float32[3], %6: float32[3]):
              %7: float32[3] = aten.add.Tensor(%5, %6)
              return %7
          return %4
      %8: float32[3] = while_loop(%0, carried=1)
        condition(%9: float32[3]):
          return False
        body(%10: float32[3]):
          return %10
      return %8
  )"));
}

TEST(Printer, EscapesTheUsersText) {
  ParsedGraph parsed = parse_graph(R"(
    graph(%a: bool[], %b: bool[], %c: bool[], %d: bool[]):
      aten._assert_async.msg(%a, 'text')
      return
  )");
  parsed.graph.nodes[0].input("assert_msg") = std::string_view("it's\n\\");
  parsed.graph.nodes[0].module = "\x1b[2J";
  // A name that is a number is quoted, and one that is taken gives way to a number.
  EXPECT_TRUE(is_same_text(print_graph(parsed.graph, {.input_names = {"a b", "0", "c", "c"}}), R"(
    graph(%'a b': bool[], %'0': bool[], %c: bool[], %0: bool[]):
      aten._assert_async.msg(%'a b', assert_msg='it\'s\x0a\\')  # \x1b[2J
      return
  )"));
}

TEST(Printer, GivesEachOfManyInputsALine) {
  EXPECT_TRUE(round_trips(R"(
    graph(
        %encoder.layers.0.attention.weight: float32[768, 768],
        %encoder.layers.0.attention.bias: float32[768],
        %tokens: int64[1, 16?]):
      return %tokens
  )"));
}

}  // namespace
}  // namespace taper::detail
