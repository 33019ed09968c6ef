// Each kind of broken graph that the verifier must catch, and the runner that calls the verifier.
#include "graph/verifier.h"

#include <taper/ops.h>

#include "graph/pass.h"
#include "support/pass_testing.h"

namespace taper::detail {
namespace {

constexpr std::string_view kValidGraph = R"(
  graph(%x: float32[2, 3], %flag: bool[]):
    %a = aten.relu(%x)
    %b = aten.transpose.int(%a, 0, 1)  # head
    %c: float32[3, 2] = cond(%flag, %b)
      then(%t: float32[3, 2]):
        %u = aten.neg(%t)
        return %u
      else(%e: float32[3, 2]):
        return %e
    return %c
)";

Tensor retyped(const Value& value, const Shape& shape, DType dtype) {
  const Tensor copy = allocate({shape, dtype}, true);
  copy.impl_().symbol = symbol_of(value);
  return copy;
}

struct Breakage {
  std::string_view fault;  // How the verifier's message starts.
  void (*apply)(Graph&);
};

const Breakage kBreakages[] = {
  {"argument 0 of the node is used before it is defined",
   [](Graph& g) { std::swap(g.nodes[0], g.nodes[1]); }},
  {"output 0 of the graph is used before it is defined", [](Graph& g) { g.nodes.pop_back(); }},
  {"result 0 of the node is defined a second time",
   [](Graph& g) { g.nodes.insert(g.nodes.begin(), Node(g.nodes[0])); }},
  {"input 1 of the graph is defined a second time", [](Graph& g) { g.inputs[1] = g.inputs[0]; }},
  {"input 0 of the graph is a constant", [](Graph& g) { g.inputs[0] = zeros({2, 3}); }},
  {"result 0 of the node has symbol 4, but its graph has only 4 symbols",
   [](Graph& g) { g.pinned.pop_back(); }},
  {"result 0 of the node is a tensor with no symbol",
   [](Graph& g) { g.nodes[0].outputs[0] = zeros({2, 3}); }},
  {"argument 0 of the node is used as float64[2, 3], but defined as float32[2, 3]",
   [](Graph& g) { g.nodes[0].inputs[0] = retyped(g.inputs[0], {2, 3}, DType::float64); }},
  {"argument 1 of the node is used as int(0?), but defined as bool[]",
   [](Graph& g) { g.nodes[1].input("dim0") = Scalar(0).with_id_(symbol_of(g.inputs[1])); }},
  {"the node has 2 arguments, but the schema has 3", [](Graph& g) { g.nodes[1].inputs.pop_back(); }},
  {"argument 'dim0' cannot be a float", [](Graph& g) { g.nodes[1].input("dim0") = 0.5; }},
  {"argument 'self' cannot be an int", [](Graph& g) { g.nodes[0].input("self") = 1; }},
  {"the results are not those of the schema", [](Graph& g) { g.nodes[0].outputs.emplace_back(); }},
  {"result 0 is declared as float32[3, 2], but the operator gives float32[2, 3]",
   [](Graph& g) { g.nodes[1].input("dim1") = 0; }},
  {"result 0 is declared as int64[2, 3], but the operator gives float32[2, 3]",
   [](Graph& g) { g.nodes[0].outputs[0] = retyped(g.nodes[0].result(), {2, 3}, DType::int64); }},
  {"the operator refuses its arguments", [](Graph& g) { g.nodes[1].input("dim1") = 5; }},
  {"the node is marked with autocast both on and off",
   [](Graph& g) {
     g.nodes[0].autocast = DType::bfloat16;
     g.nodes[0].is_exact = true;
   }},
  {"an operator's node has control flow", [](Graph& g) { g.nodes[0].blocks = g.nodes[2].blocks; }},
  {"the node has neither an operator nor control flow", [](Graph& g) { g.nodes[0].op = nullptr; }},
  {"the blocks do not match", [](Graph& g) { g.nodes[2].blocks.pop_back(); }},
  {"block 0 takes 1 inputs, but the node passes it 0", [](Graph& g) { g.nodes[2].inputs.pop_back(); }},
  {"block 1 returns 0 values, but the node has 1 results",
   [](Graph& g) { g.nodes[2].blocks[1].outputs.clear(); }},
  {"output 0 of the block is used before it is defined",
   [](Graph& g) { g.nodes[2].blocks[0].nodes.clear(); }},
  // A block may not read a value of the graph around it.
  {"argument 0 of the node has symbol 3, but its graph has only 2 symbols",
   [](Graph& g) { g.nodes[2].blocks[0].nodes[0].inputs[0] = g.nodes[1].result(); }},
};

TEST(Verifier, FindsEachKindOfFault) {
  EXPECT_EQ(find_fault(parse_graph(kValidGraph).graph), std::nullopt);
  for (const auto& [fault, apply] : kBreakages) {
    Graph graph = parse_graph(kValidGraph).graph;
    apply(graph);
    EXPECT_EQ(find_fault(graph).value_or("").substr(0, fault.size()), fault) << print_graph(graph);
  }
}

TEST(Verifier, ChecksListsAndResultsUnderAutocast) {
  const auto first_line_of_fault = [](std::string_view text) {
    const std::string fault = find_fault(parse_graph(text).graph).value_or("");
    return fault.substr(0, fault.find('\n'));
  };
  EXPECT_EQ(first_line_of_fault(R"(
    graph(%x: float32[6]):
      [%a: float32[2], %b: float32[2]] = aten.split.Tensor(%x, 2)
      return %a
  )"),
            "result 0 lists 2 tensors, but the operator gives 3");
  EXPECT_EQ(first_line_of_fault(R"(
    graph(%x: float32[2, 2]):
      %y: float32[2, 2] = aten.mm(%x, %x) [autocast=bfloat16]
      return %y
  )"),
            "result 0 is declared as float32[2, 2], but the operator gives bfloat16[2, 2]");
}

TEST(Verifier, AcceptsSizesThatOnlyDataDecides) {
  const ParsedGraph parsed = parse_graph(R"(
    graph(%x: float32[4], %mask: bool[4]):
      %found: int64[2?, 1] = aten.nonzero(%mask)
      %picked: float32[2?] = aten.index.Tensor(%x, [%mask])
      %count = aten.sym_size.int(%found, 0)
      %scaled = aten.mul.Tensor(%picked, %count)
      return %scaled
  )");
  EXPECT_EQ(find_fault(parsed.graph), std::nullopt);
}

void transpose_nothing(Graph& graph) { graph.nodes[1].input("dim1") = 0; }

// This also shows that verification is on in the tests.
TEST(PassRunner, NamesThePassAndTheNodeThatItBroke) {
  Graph graph = parse_graph(kValidGraph).graph;
  try {
    run_passes(graph, {{"do_nothing", [](Graph&) {}}, {"transpose_nothing", transpose_nothing}});
    FAIL() << "the graph was not verified";
  } catch (const InvalidGraph& error) {
    EXPECT_STREQ(error.what(),
                 "the pass 'transpose_nothing' left an invalid graph: result 0 is declared as float32[3, 2], "
                 "but the operator gives float32[2, 3]\n"
                 "  at %3: float32[3, 2] = aten.transpose.int(%2, dim0=0, dim1=0)  # head");
  }
}

TEST(PassRunner, BlamesNoPassForAGraphThatWasInvalidAlready) {
  const Graph valid = parse_graph(kValidGraph).graph;
  Graph invalid = valid;
  transpose_nothing(invalid);
  EXPECT_NO_THROW(run_pass(invalid, "do_nothing", [](Graph&) {}));
  EXPECT_THROW(report_built_graph("build", valid, invalid), InvalidGraph);
}

TEST(PassRunner, TellsAnObserverOfEachPassWhileItLives) {
  struct Log : PassObserver {
    void before_pass(std::string_view name, const Graph& graph) override {
      text += format("{}: {} -> ", name, graph.outputs.size());
    }
    void after_pass(std::string_view /*name*/, const Graph& graph) override {
      text += format("{}; ", graph.outputs.size());
    }
    std::string text;
  };
  const auto add_output = [](Graph& g) { g.outputs.push_back(g.inputs[0]); };
  Graph graph = parse_graph(kValidGraph).graph;
  Log outer;  // NOLINT(misc-const-correctness): the passes change it.
  run_passes(graph, {{"first", add_output}, {"second", add_output}});
  {
    Log inner;  // NOLINT(misc-const-correctness)
    run_pass(graph, "third", add_output);
    EXPECT_EQ(inner.text, "third: 3 -> 4; ");
  }
  run_pass(graph, "fourth", add_output);
  EXPECT_EQ(outer.text, "first: 1 -> 2; second: 2 -> 3; fourth: 4 -> 5; ");
}

}  // namespace
}  // namespace taper::detail
