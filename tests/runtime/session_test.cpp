// What a session owns, and what it shares with its clones.
#include "runtime/session.h"

#include <gtest/gtest.h>
#include <taper/taper.h>

namespace taper::detail {
namespace {

TEST(ProgramSession, AClonesStateIsItsOwnAndItsWeightsAreShared) {
  const Program program = load(TEST_DATA "torch-2.9.pt2");
  const auto calls = [](const Program& p) { return p.named_buffers().at("calls").item<int>(); };
  program({ones({2, 3}), ones({3})});
  const Program clone = program.clone();
  clone({ones({2, 3}), ones({3})});
  EXPECT_EQ(calls(program), 1);
  EXPECT_EQ(calls(clone), 2);
  clone.reset();
  EXPECT_EQ(calls(program), 1);
  EXPECT_EQ(calls(clone), 0);
  EXPECT_EQ(storage_of(clone.state_dict().at("first.bias")),
            storage_of(program.state_dict().at("first.bias")));
}

TEST(ProgramSession, ExtraStateIsCopiedByCloneAndDroppedByReset) {
  const Program program = load(DIGITS_MODEL);
  program.session_().set_extra_state({{"cache", ones({2})}});
  const Program clone = program.clone();
  clone.session_().extra_state().at("cache").mul_(3);
  EXPECT_EQ(program.session_().extra_state().at("cache").sum().item<int>(), 2);
  EXPECT_FALSE(program.state_dict().contains("cache"));
  program.reset();
  EXPECT_TRUE(program.session_().extra_state().empty());
  EXPECT_EQ(clone.session_().extra_state().at("cache").sum().item<int>(), 6);
}

TEST(ProgramSession, AWarmCallTakesNoSharedLock) {
  const Program program = load(DIGITS_MODEL);
  const Tensor images = ones({1, 1, 16, 16});
  const float expected = program({images})[0].sum().item<float>();
  program({images});
  const int64_t before = mutexes_locked();
  // A call that needed the cache of blocks would wait for ever. Only the sanitizer's exact blocks do.
  if (!kExactBlocks) lock_memory_cache();
  const float again = program({images})[0].sum().item<float>();
  if (!kExactBlocks) unlock_memory_cache();
  EXPECT_EQ(mutexes_locked(), before);
  EXPECT_EQ(again, expected);
}

}  // namespace
}  // namespace taper::detail
