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

}  // namespace
}  // namespace taper::detail
