// Tests a pass by the text of a graph before and after it. See docs/adding-a-pass.md.
//
//   EXPECT_TRUE(rewrites({remove_dead_code}, R"(
//     graph(%x: float32[2]):
//       %unused = aten.relu(%x)
//       return %x
//   )", R"(
//     graph(%x: float32[2]):
//       return %x
//   )"));
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "support/graph_text.h"

namespace taper::detail {

using PassFunctions = std::vector<std::function<void(Graph&)>>;

// Parses `before` and runs the passes on it. It succeeds if all of these hold:
//
// - The graph is valid at the start and after each pass.
// - The result prints as `after`. Pinned layouts are printed only if one of the two texts mentions any.
// - On arbitrary inputs, the graphs before and after return the same values and write the same to their
// inputs.
//   Floats may differ by `tolerance`, relative or absolute.
//
// A failure shows the text that the passes really gave.
testing::AssertionResult rewrites(const PassFunctions& passes, std::string_view before,
                                  std::string_view after, double tolerance = 1e-5);

// Succeeds if the passes leave the graph as it is.
testing::AssertionResult leaves_unchanged(const PassFunctions& passes, std::string_view text);

// Succeeds if `actual` is the text of `expected`, which may be indented and start and end with an empty line.
testing::AssertionResult is_same_text(std::string_view actual, std::string_view expected);

// A value for each input of the graph, with the example's sizes.
Values arbitrary_inputs(const Graph& graph);

}  // namespace taper::detail
