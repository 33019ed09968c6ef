// Compiled gradients: the joint graph, its two halves, and the minimum cut between them.
#include <random>

#include "compiler/autodiff/differentiate.h"
#include "compiler/autodiff/min_cut.h"
#include "support/pass_testing.h"

namespace taper::detail {
namespace {

// Every input requires grad.
std::optional<Joint> joint_of(std::string_view text) {
  const Graph graph = parse_graph(text).graph;
  return differentiate(graph, std::vector(graph.inputs.size(), true));
}

TEST(Differentiate, AddsATangentForEachOutputAndAGradientForEachInput) {
  const std::optional<Joint> joint = joint_of(R"(
    graph(%a: float32[4], %b: float32[4], %unused: float32[4]):
      %y = aten.mul.Tensor(%a, %b)
      return %y
  )");
  if (!joint) FAIL();
  EXPECT_TRUE(is_same_text(print_graph(joint->graph, {.input_names = {"a", "b", "unused", "tangent"}}), R"(
    graph(%a: float32[4], %b: float32[4], %unused: float32[4], %tangent: float32[4]):
      %0: float32[4] = aten.mul.Tensor(%a, %b)
      %1: float32[4] = aten.mul.Tensor(%tangent, %b)
      %2: float32[4] = aten.mul.Tensor(%tangent, %a)
      return %0, %1, %2, None
  )"));
}

TEST(Differentiate, LeavesControlFlowAndOverwrittenArgumentsToTheTape) {
  EXPECT_FALSE(joint_of(R"(
    graph(%x: float32[4]):
      %y: float32[4] = cond(True, %x)
        then(%t: float32[4]):
          return %t
        else(%e: float32[4]):
          return %e
      return %y
  )"));
  const ParsedGraph overwrites = parse_graph(R"(
    graph(%x: float32[4], %state: float32[4]):
      %y = aten.mul.Tensor(%x, %state)
      %written = aten.neg_(%state)
      return %y
  )");
  EXPECT_FALSE(differentiate(overwrites.graph, {true, false}));
}

TEST(Partition, RecomputesAMatmulOnlyToMeetABudget) {
  const std::optional<Joint> joint = joint_of(R"(
    graph(%x: float32[16, 64]):
      %hidden = aten.linear(%x, const float32[64, 64])
      %y = aten.sin(%hidden)
      return %y
  )");
  if (!joint) FAIL();
  const Halves fastest = partition(*joint, 1);
  EXPECT_EQ(fastest.saved_bytes, 16 * 64 * 4);
  EXPECT_TRUE(is_same_text(print_graph(fastest.forward, {.input_names = {"x"}}), R"(
    graph(%x: float32[16, 64]):
      %0: float32[16, 64] = aten.linear(%x, const float32[64, 64])
      %1: float32[16, 64] = aten.sin(%0)
      %2: float32[16, 64] = aten.cos(%0)
      return %1, %2
  )"));
  EXPECT_TRUE(is_same_text(print_graph(fastest.backward, {.input_names = {"saved", "tangent"}}), R"(
    graph(%saved: float32[16, 64], %tangent: float32[16, 64]):
      %0: float32[16, 64] = aten.mul.Tensor(%tangent, %saved)
      %1: float32[16, 64] = aten.linear(%0, const float32[64, 64])
      return %1
  )"));

  const Halves smallest = partition(*joint, 0);
  EXPECT_EQ(smallest.saved_bytes, 0);
  EXPECT_TRUE(is_same_text(print_graph(smallest.backward, {.input_names = {"x", "tangent"}}), R"(
    graph(%x: float32[16, 64], %tangent: float32[16, 64]):
      %0: float32[16, 64] = aten.linear(%x, const float32[64, 64])
      %1: float32[16, 64] = aten.cos(%0)
      %2: float32[16, 64] = aten.mul.Tensor(%tangent, %1)
      %3: float32[16, 64] = aten.linear(%2, const float32[64, 64])
      return %3
  )"));
}

TEST(PruneGradients, DropsMissingTangentsAndUnwantedGradients) {
  ParsedGraph parsed = parse_graph(R"(
    graph(%saved: float32[4], %given: float32[4], %missing: float32[4]):
      %real = aten.mul.Tensor(%given, %saved)
      %zero = aten.neg(%missing)
      %sum = aten.add.Tensor(%zero, %real)
      %unwanted = aten.neg(%given)
      return %sum, %zero, %unwanted
  )");
  prune_gradients(parsed.graph, {true, false}, {true, true, false});
  EXPECT_TRUE(is_same_text(print_graph(parsed.graph, parsed.names), R"(
    graph(%saved: float32[4], %given: float32[4], %missing: float32[4]):
      %0: float32[4] = aten.mul.Tensor(%given, %saved)
      return %0, None, None
  )"));
}

struct TestArc {
  size_t from;
  size_t to;
  double capacity;
};

double capacity_of_cut(const std::vector<TestArc>& arcs, const std::vector<bool>& is_on_sink_side) {
  double total = 0;
  for (const auto& [from, to, capacity] : arcs) {
    if (!is_on_sink_side[from] && is_on_sink_side[to]) total += capacity;
  }
  return total;
}

TEST(MinCut, IsTheCheapestOfAllCutsAndHasTheSmallestSinkSide) {
  constexpr size_t kVertices = 8;
  std::mt19937 engine(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp): the test must be repeatable.
  for (int trial = 0; trial < 50; ++trial) {
    FlowNetwork network(kVertices);
    std::vector<TestArc> arcs(24);
    for (TestArc& arc : arcs) {
      arc = {engine() % kVertices, engine() % kVertices, static_cast<double>(engine() % 5)};
      network.connect(arc.from, arc.to, arc.capacity);
    }
    const std::vector<bool> found = network.min_cut();
    ASSERT_TRUE(found[FlowNetwork::kSink] && !found[FlowNetwork::kSource]);
    for (size_t choice = 0; choice < size_t{1} << (kVertices - 2); ++choice) {
      std::vector<bool> other{false, true};
      for (size_t v = 2; v < kVertices; ++v) other.push_back((choice >> (v - 2) & 1) != 0);
      ASSERT_LE(capacity_of_cut(arcs, found), capacity_of_cut(arcs, other)) << "in trial " << trial;
      if (capacity_of_cut(arcs, found) < capacity_of_cut(arcs, other)) continue;
      for (size_t v = 0; v < kVertices; ++v) ASSERT_TRUE(other[v] || !found[v]) << "in trial " << trial;
    }
  }
}

}  // namespace
}  // namespace taper::detail
