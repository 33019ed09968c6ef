// The passes that simplify a graph, by its text before and after each.
#include "compiler/passes/passes.h"

#include "support/pass_testing.h"

namespace taper::detail {
namespace {

TEST(RemoveDeadCode, KeepsOutputsWritesChecksAndRandomDraws) {
  EXPECT_TRUE(rewrites({remove_dead_code}, R"(
    graph(%x: float32[2], %state: float32[2]):
      %dead = aten.relu(%x)
      %also_dead = aten.neg(%dead)
      %written = aten.add_.Tensor(%state, %x)
      %drawn = aten.rand_like(%x)
      aten._assert_tensor_metadata(%x, dtype=float32)
      %y = aten.tanh(%x)
      return %y
  )",
                       R"(
    graph(%x: float32[2], %state: float32[2]):
      %0: float32[2] = aten.add_.Tensor(%state, %x)
      %1: float32[2] = aten.rand_like(%x)
      aten._assert_tensor_metadata(%x, dtype=float32)
      %2: float32[2] = aten.tanh(%x)
      return %2
  )"));
}

TEST(Decompose, ReplacesAnOperatorWithItsRefAndKeepsItsMarks) {
  EXPECT_TRUE(rewrites({decompose}, R"(
    graph(%x: float32[2, 3]):
      %y = aten.mean.dim(%x, [1]) [autocast=off]  # pool
      %z = aten.dropout(%y, 0.5, False)
      return %z
  )",
                       R"(
    graph(%x: float32[2, 3]):
      %0: float32[2] = aten.sum.dim_IntList(%x, dim=[1], dtype=float32) [autocast=off]  # pool
      %1: float32[2] = aten.div.Tensor(%0, 3) [autocast=off]  # pool
      return %1
  )"));
}

TEST(Decompose, LeavesAutocastAndControlFlowAlone) {
  EXPECT_TRUE(leaves_unchanged({decompose}, R"(
    graph(%x: float32[2, 2]):
      %y = aten.matmul(%x, %x) [autocast=bfloat16]
      %z: float32[2] = cond(True, %x)
        then(%t: float32[2, 2]):
          %mean = aten.mean.dim(%t, [1])
          return %mean
        else(%e: float32[2, 2]):
          %sum = aten.sum.dim_IntList(%e, [1])
          return %sum
      return %y, %z
  )"));
}

TEST(Functionalize, TurnsAWriteThroughAViewIntoANewBase) {
  EXPECT_TRUE(rewrites({functionalize}, R"(
    graph(%x: float32[2, 3]):
      %base = aten.relu(%x)
      %row = aten.select.int(%base, 0, 1)
      %column = aten.select.int(%base, 1, 0)
      %written = aten.add_.Tensor(%row, 1)
      %read = aten.neg(%column)
      return %read
  )",
                       R"(
    graph(%x: float32[2, 3]):
      %0: float32[2, 3] = aten.relu(%x)
      %1: float32[3] = aten.select.int(%0, dim=0, index=1)
      %2: float32[3] = aten.add.Tensor(%1, 1)
      %3: float32[2, 3] = aten.select_scatter(%0, %2, dim=0, index=1)
      %4: float32[2] = aten.select.int(%3, dim=1, index=0)
      %5: float32[2] = aten.neg(%4)
      return %5
  )"));
}

TEST(Functionalize, KeepsAWriteToAnInput) {
  EXPECT_TRUE(leaves_unchanged({functionalize}, R"(
    graph(%state: float32[2, 3]):
      %row = aten.select.int(%state, 0, 1)
      %written = aten.add_.Tensor(%row, 1)
      return
  )"));
}

TEST(FoldConstants, ComputesWhatNoInputAffects) {
  EXPECT_TRUE(rewrites({fold_constants}, R"(
    graph(%x: float32[3]):
      %steps = aten.arange(3, dtype=float32)
      %scale = aten.mul.Tensor(%steps, 0.5)
      %y = aten.mul.Tensor(%x, %scale)
      return %y
  )",
                       R"(
    graph(%x: float32[3]):
      %0: float32[3] = aten.mul.Tensor(%x, const float32[3] {0, 0.5, 1})
      return %0
  )"));
}

TEST(FoldConstants, KeepsRandomDrawsAndTensorsThatAreWritten) {
  EXPECT_TRUE(leaves_unchanged({fold_constants}, R"(
    graph(%x: float32[3]):
      %noise = aten.rand([3])
      %total = aten.zeros([3])
      %written = aten.add_.Tensor(%total, %x)
      return %total
  )"));
}

TEST(MergeCommonSubexpressions, MergesOnlyEqualCallsWithEqualMarks) {
  EXPECT_TRUE(rewrites({merge_common_subexpressions}, R"(
    graph(%x: float32[2]):
      %a = aten.add.Tensor(%x, 1)
      %same = aten.add.Tensor(%x, 1)
      %other_number = aten.add.Tensor(%x, 2)
      %other_mark = aten.add.Tensor(%x, 1) [autocast=off]
      %y = aten.cat([%a, %same, %other_number, %other_mark])
      return %y
  )",
                       R"(
    graph(%x: float32[2]):
      %0: float32[2] = aten.add.Tensor(%x, 1)
      %1: float32[2] = aten.add.Tensor(%x, 2)
      %2: float32[2] = aten.add.Tensor(%x, 1) [autocast=off]
      %3: float32[8] = aten.cat([%0, %0, %1, %2])
      return %3
  )"));
}

TEST(MergeCommonSubexpressions, KeepsTwoOutputsApartAndRespectsWrites) {
  EXPECT_TRUE(leaves_unchanged({merge_common_subexpressions}, R"(
    graph(%x: float32[2]):
      %a = aten.neg(%x)
      %b = aten.neg(%x)
      return %a, %b
  )"));
  EXPECT_TRUE(leaves_unchanged({merge_common_subexpressions}, R"(
    graph(%x: float32[2]):
      %before = aten.neg(%x)
      %written = aten.add_.Tensor(%x, 1)
      %after = aten.neg(%x)
      %y = aten.sub.Tensor(%before, %after)
      return %y
  )"));
}

TEST(ChooseLayouts, UnpinsWhatNoOneCanSeeAndDropsCopiesThatOnlySetALayout) {
  EXPECT_TRUE(rewrites({choose_layouts}, R"(
    graph(%x: float32[2, 3] pinned):
      %free: float32[2, 3] pinned = aten.relu(%x)
      %turned = aten.t(%free)
      %copy: float32[3, 2] pinned = aten.clone(%turned, memory_format=contiguous_format)
      %strided: float32[3, 2] pinned = aten.tanh(%copy)
      %corner = aten.as_strided(%strided, [2], [3])
      %returned: float32[2] pinned = aten.neg(%corner)
      return %returned
  )",
                       R"(
    graph(%x: float32[2, 3]):
      %0: float32[2, 3] = aten.relu(%x)
      %1: float32[3, 2] = aten.t(%0)
      %2: float32[3, 2] pinned = aten.tanh(%1)
      %3: float32[2] = aten.as_strided(%2, size=[2], stride=[3])
      %4: float32[2] pinned = aten.neg(%3)
      return %4
  )"));
}

TEST(TraceSizes, TakesASizeFromTheEarliestValueThatHasIt) {
  EXPECT_TRUE(rewrites({trace_sizes}, R"(
    graph(%x: float32[8?, 3]):
      %a: float32[8?, 4] = aten.linear(%x, const float32[4, 3])
      %b = aten.tanh(%a)
      %rows = aten.sym_size.int(%b, 0)
      return %b, %rows
  )",
                       R"(
    graph(%x: float32[8?, 3]):
      %0: float32[8?, 4] = aten.linear(%x, const float32[4, 3])
      %1: float32[8?, 4] = aten.tanh(%0)
      %2: int(8?) = aten.sym_size.int(%x, dim=0)
      return %1, %2
  )"));
}

TEST(TraceSizes, GivesAConvolutionNoNewReader) {
  EXPECT_TRUE(rewrites({trace_sizes}, R"(
    graph(%x: float32[2?, 3, 8?]):
      %a: float32[2?, 4, 6?] = aten.convolution(%x, const float32[4, 3, 3], None, [1], [0], [1], False, [0], 1)
      %b = aten.tanh(%a)
      %batch = aten.sym_size.int(%b, 0)
      %length = aten.sym_size.int(%b, 2)
      return %b, %batch, %length
  )",
                       R"(
    graph(%x: float32[2?, 3, 8?]):
      %0: float32[2?, 4, 6?] = aten.convolution(%x, const float32[4, 3, 3], stride=[1], padding=[0], dilation=[1], transposed=False, output_padding=[0], groups=1)
      %1: float32[2?, 4, 6?] = aten.tanh(%0)
      %2: int(2?) = aten.sym_size.int(%x, dim=0)
      %3: int(6?) = aten.sym_size.int(%1, dim=2)
      return %1, %2, %3
  )"));
}

TEST(ApplyAutocast, MarksAndRetypesAllButTheNodesThatTurnItOff) {
  const auto to_bfloat16 = [](Graph& graph) { apply_autocast(graph, DType::bfloat16); };
  EXPECT_TRUE(rewrites({to_bfloat16}, R"(
    graph(%x: float32[2, 4]):
      %a = aten.linear(%x, const float32[4, 4])
      %b = aten.relu(%a)
      %c = aten.linear(%b, const float32[3, 4]) [autocast=off]
      return %c
  )",
                       R"(
    graph(%x: float32[2, 4]):
      %0: bfloat16[2, 4] = aten.linear(%x, const float32[4, 4]) [autocast=bfloat16]
      %1: bfloat16[2, 4] = aten.relu(%0)
      %2: float32[2, 4] = aten._to_copy(%1, dtype=float32)
      %3: float32[2, 3] = aten.linear(%2, const float32[3, 4]) [autocast=off]
      return %3
  )",
                       /*tolerance=*/0.02));
}

TEST(CastOutputs, ConvertsOnlyTheOutputsWhoseDtypeHasChanged) {
  const auto autocast_inside = [](Graph& graph) {
    const Values original_outputs = graph.outputs;
    apply_autocast(graph, DType::bfloat16);
    cast_outputs(graph, original_outputs);
  };
  EXPECT_TRUE(rewrites({autocast_inside}, R"(
    graph(%x: float32[2, 4]):
      %a = aten.linear(%x, const float32[4, 4])
      %b = aten.relu(%x)
      return %a, %b
  )",
                       R"(
    graph(%x: float32[2, 4]):
      %0: bfloat16[2, 4] = aten.linear(%x, const float32[4, 4]) [autocast=bfloat16]
      %1: float32[2, 4] = aten.relu(%x)
      %2: float32[2, 4] = aten._to_copy(%0, dtype=float32)
      return %2, %1
  )",
                       /*tolerance=*/0.02));
}

}  // namespace
}  // namespace taper::detail
