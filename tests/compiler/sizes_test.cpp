// Symbolic sizes: two sizes count as equal only if they are equal in every run.
#include "compiler/sizes.h"

#include "support/pass_testing.h"

namespace taper::detail {
namespace {

// The outputs of a graph, and what is known of their sizes.
struct KnownSizes {
  explicit KnownSizes(std::string_view text) {
    const Graph graph = parse_graph(text).graph;
    for (const Node& node : graph.nodes) sizes.learn(node);
    outputs = as_tensors(graph.outputs);
  }

  Sizes sizes;
  TensorList outputs;
};

TEST(Sizes, ThatAgreeOnlyInTheExampleAreNotEqual) {
  const auto [sizes, t] = KnownSizes(R"(
    graph(%x: float32[4?, 4?, 4]):
      %y = aten.transpose.int(%x, 0, 1)
      return %x, %y
  )");
  EXPECT_FALSE(sizes.are_equal(t[0], 0, t[0], 1));
  EXPECT_FALSE(sizes.are_equal(t[0], 0, t[0], 2));
  EXPECT_FALSE(sizes.are_equal(t[0], 0, t[1], 0));
  EXPECT_TRUE(sizes.are_equal(t[0], 0, t[1], 1));
  EXPECT_TRUE(sizes.is_fixed(t[1], 2));
  EXPECT_FALSE(sizes.is_fixed(t[1], 1));
}

TEST(Sizes, AreFollowedThroughAReshapeAndBack) {
  const auto [sizes, t] = KnownSizes(R"(
    graph(%x: float32[2?, 3?, 8]):
      %batch = aten.sym_size.int(%x, 0)
      %rows = aten.reshape(%x, [-1, 8])
      %back = aten.reshape(%rows, [%batch, -1, 8])
      return %x, %rows, %back
  )");
  EXPECT_TRUE(sizes.is_fixed(t[1], 1));
  EXPECT_TRUE(sizes.are_equal(t[0], 0, t[2], 0));
  EXPECT_TRUE(sizes.are_equal(t[0], 1, t[2], 1));
}

TEST(Sizes, OfOneThatMayVaryMayBeBroadcast) {
  const auto [sizes, t] = KnownSizes(R"(
    graph(%a: float32[1?, 3], %b: float32[1?, 3], %row: float32[1, 3]):
      %both = aten.add.Tensor(%a, %b)
      %one = aten.add.Tensor(%a, %row)
      return %a, %row, %both, %one
  )");
  EXPECT_FALSE(sizes.spans(t[0], t[2]));
  EXPECT_TRUE(sizes.spans(t[0], t[3]));
  EXPECT_FALSE(sizes.spans(t[1], t[3]));
}

}  // namespace
}  // namespace taper::detail
