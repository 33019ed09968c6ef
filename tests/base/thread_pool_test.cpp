// The thread pool.
#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <latch>
#include <thread>

#include "base/context.h"
#include "base/memory.h"
#include "base/scaling_model.h"

namespace taper::detail {
namespace {

// Adds up the numbers below `count`, with so high a cost that each may run on another thread.
int64_t parallel_sum(int64_t count) {
  std::atomic<int64_t> total = 0;
  Context().parallel_for(count, Context::kGrain, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) total += i;
  });
  return total;
}

class Pool : public testing::Test {
 protected:
  void SetUp() override { set_num_threads(4); }
  void TearDown() override { set_num_threads(before_); }

 private:
  int before_ = get_num_threads();
};

TEST_F(Pool, CoversEachItemOnce) {
  for (int64_t count = 0; count < 600; ++count) EXPECT_EQ(parallel_sum(count), count * (count - 1) / 2);
}

TEST_F(Pool, AThreadKeepsItsStateOverAllItsRanges) {
  constexpr int64_t kCount = 5000;
  std::vector<std::atomic<int>> visits(kCount);
  std::atomic<int> states = 0;
  Team team;
  for (int job = 0; job < 20; ++job) {
    Context().share(kCount, Context::kGrain, [&](NextRange next) {
      ++states;
      while (const std::optional<ItemRange> range = next()) {
        for (int64_t i = range->begin; i < range->end; ++i) ++visits[i];
      }
    });
  }
  EXPECT_LE(states, 20 * 4);
  EXPECT_TRUE(std::ranges::all_of(visits, [](const std::atomic<int>& count) { return count == 20; }));
}

// Each part waits for all the others, so the job ends only if every sleeping worker is woken.
TEST_F(Pool, WakesAWholeTeam) {
  constexpr int kThreads = 11;
  for (int round = 0; round < 3; ++round) {
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    std::latch all_running(kThreads);
    run_job(kThreads, kThreads, [&](int /*part*/, int parts) {
      EXPECT_EQ(parts, kThreads);
      if (parts == kThreads) all_running.arrive_and_wait();
    });
  }
}

TEST_F(Pool, TheScalingModelRunsEachShareOnTheCaller) {
  const auto model = std::make_unique<ScalingModel>();
  std::vector<int64_t> begins;
  Context().share(400, Context::kGrain, [&](NextRange next) {
    begins.push_back(next().value_or(ItemRange{-1, -1}).begin);
    while (next()) {
    }
  });
  EXPECT_EQ(begins, (std::vector<int64_t>{0, 100, 200, 300}));
  ASSERT_EQ(model->jobs().size(), 1U);
  EXPECT_EQ(model->jobs()[0].part_times.size(), 4U);
}

TEST_F(Pool, NestedAndConcurrentCallersFinish) {
  std::atomic<int64_t> total = 0;
  const auto work = [&] {
    for (int i = 0; i < 200; ++i) {
      Context().parallel_for(4, Context::kGrain,
                             [&](int64_t begin, int64_t end) { total += (end - begin) * parallel_sum(5); });
    }
  };
  {
    const std::jthread first(work);
    const std::jthread second(work);
  }
  EXPECT_EQ(total, 2 * 200 * 4 * 10);
}

TEST_F(Pool, AnErrorInAnyPartReachesTheCaller) {
  EXPECT_THROW(
      Context().parallel_for(4, Context::kGrain, [](int64_t, int64_t end) { check(end < 4, "last part"); }),
      Error);
  EXPECT_EQ(parallel_sum(100), 4950);
}

TEST_F(Pool, SurvivesFork) {
  ASSERT_EQ(parallel_sum(100), 4950);
  const pid_t child = fork();
  if (child == 0) _exit(parallel_sum(100) == 4950 && Buffer(1 << 20).data() ? 0 : 1);
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

}  // namespace
}  // namespace taper::detail
