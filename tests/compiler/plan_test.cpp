// Plans: which kernel calls a graph becomes, and how much memory they need.
#include <taper/ops.h>

#include "compiler/plan/executor.h"
#include "support/pass_testing.h"

namespace taper::detail {
namespace {

// The operators that a run calls, and the size of its arena. It also checks a planned run against the
// interpreter.
std::string plan_of(std::string_view text) {
  const Interpreter interpreter(parse_graph(text).graph);
  const Values interpreted_inputs = arbitrary_inputs(interpreter.graph());
  const Values planned_inputs = arbitrary_inputs(interpreter.graph());
  Executor executor(interpreter);
  for (int run = 0; run < 2; ++run) {  // The second run reuses the plan.
    const TensorList expected = as_tensors(interpreter.run(interpreted_inputs));
    const TensorList actual = as_tensors(executor.run(planned_inputs));
    EXPECT_TRUE(
        std::ranges::equal(actual, expected, [](const auto& a, const auto& b) { return equal(a, b); }));
  }

  const PlanSummary summary = summarize_plans(interpreter);
  std::string calls;
  for (const PlanSummary::Entry& entry : summary.entries)
    calls += entry.op.substr(entry.op.find("::") + 2) + (entry.planned ? ", " : " (interpreted), ");
  return format("{}{} bytes", calls, summary.arena_bytes);
}

TEST(Plan, HasNoCallsForViewsAndSizes) {
  EXPECT_EQ(plan_of(R"(
    graph(%x: float32[8?, 4]):
      %rows = aten.sym_size.int(%x, 0)
      %split = aten.view(%x, [%rows, 2, 2])
      %turned = aten.transpose.int(%split, 0, 1)
      %y = aten.neg(%turned)
      return %y
  )"),
            "neg, 0 bytes");
}

TEST(Plan, ReusesTheMemoryOfValuesThatAreDead) {
  // Each of the four intermediate values takes 256 bytes.
  EXPECT_EQ(plan_of(R"(
    graph(%x: float32[64]):
      %a = aten.neg(%x)
      %b = aten.tanh(%a)
      %c = aten.neg(%b)
      %d = aten.tanh(%c)
      %y = aten.neg(%d)
      return %y
  )"),
            "neg, tanh, neg, tanh, neg, 512 bytes");
}

TEST(Plan, ComputesOnceWhatDependsOnlyOnShapes) {
  EXPECT_EQ(plan_of(R"(
    graph(%x: float32[16?]):
      %length = aten.sym_size.int(%x, 0)
      %positions = aten.arange(%length, dtype=float32)
      %table = aten.sin(%positions)
      %y = aten.add.Tensor(%x, %table)
      return %y
  )"),
            "add.Tensor, 0 bytes");
}

TEST(Plan, UpdatesStateInPlaceWhereTheGraphCopiesItAndWritesItBack) {
  EXPECT_EQ(plan_of(R"(
    graph(%cache: float32[4, 16], %row: float32[16]):
      %updated = aten.select_scatter(%cache, %row, 0, 2)
      %written = aten.copy_(%cache, %updated)
      %y = aten.neg(%cache)
      return %y
  )"),
            "copy_, neg, 0 bytes");
}

TEST(Plan, HasThePiecesOfAConcatenationWrittenWhereTheyBelong) {
  EXPECT_EQ(plan_of(R"(
    graph(%x: float32[4, 16]):
      %a = aten.neg(%x)
      %b = aten.tanh(%x)
      %y = aten.cat([%a, %b])
      return %y
  )"),
            "neg, tanh, cat, 0 bytes");
}

TEST(Plan, WritesAPieceWithGapsOnlyIfItsKernelCan) {
  // `cat` can write a strided result and `neg` cannot, so only %b needs memory of its own.
  EXPECT_EQ(plan_of(R"(
    graph(%x: float32[4, 16]):
      %a = aten.cat([%x, %x], 1)
      %b = aten.neg(%x)
      %y = aten.cat([%a, %b], 1)
      return %y
  )"),
            "cat, neg, cat, 256 bytes");
}

TEST(Plan, EndsBeforeANodeWhoseSizeDependsOnData) {
  EXPECT_EQ(plan_of(R"(
    graph(%x: float32[16]):
      %mask = aten.gt.Tensor(%x, 0)
      %found: int64[2?, 1] = aten.nonzero(%mask)
      %y = aten.neg(%found)
      return %y
  )"),
            "gt.Tensor, nonzero (interpreted), neg, 0 bytes");
}

TEST(Plan, IsMadeAgainForOtherSizesAndStrides) {
  const Interpreter interpreter(parse_graph(R"(
    graph(%x: float32[2?, 2?]):
      %a = aten.neg(%x)
      %y = aten.add.Tensor(%a, 1)
      return %y
  )")
                                    .graph);
  Executor executor(interpreter);
  const Tensor square = arange(4, DType::float32).view({2, 2});
  for (const Tensor& x : {square, square.t(), ones({3, 5}), square})
    EXPECT_TRUE(equal(executor.run(Values{x})[0].get<Tensor>(), 1 - x));
}

}  // namespace
}  // namespace taper::detail
