// The thread pool, the allocator, files and the 16-bit floats.
#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <thread>

#include "base/context.h"
#include "base/file.h"
#include "base/memory.h"
#include "base/platform/cgroups_linux.h"

namespace taper::detail {
namespace {

namespace fs = std::filesystem;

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

class Folder : public testing::Test {
 protected:
  void SetUp() override { fs::create_directories(root_ / "outer/inner"); }
  void TearDown() override { fs::remove_all(root_); }
  std::string path(const std::string& name) const { return root_.string() + name; }

 private:
  fs::path root_ = fs::temp_directory_path() / format("taper-test-{}", getpid());
};

TEST_F(Folder, TheTightestCgroupQuotaCounts) {
  EXPECT_EQ(platform::cgroup_cpu_limit(path(""), "/outer/inner"), INT64_MAX);
  std::ofstream(path("/outer/inner/cpu.max")) << "max 100000\n";
  std::ofstream(path("/outer/cpu.max")) << "150000 100000\n";
  std::ofstream(path("/cpu.cfs_quota_us")) << "800000\n";
  std::ofstream(path("/cpu.cfs_period_us")) << "100000\n";
  EXPECT_EQ(platform::cgroup_cpu_limit(path(""), "/outer/inner"), 2);
  std::ofstream(path("/outer/inner/memory.max")) << "max\n";
  std::ofstream(path("/outer/memory.max")) << "3000\n";
  std::ofstream(path("/memory.limit_in_bytes")) << "5000\n";
  EXPECT_EQ(platform::cgroup_memory_limit(path(""), "/outer/inner"), 3000);
  EXPECT_EQ(platform::cgroup_memory_limit(path(""), "/other"), 5000);
  EXPECT_EQ(platform::cgroup_cpu_limit(path(""), "/"), 8);
}

TEST_F(Folder, AnUnfinishedWriteLeavesTheOldFile) {
  std::ofstream(path("/outer/inner/file")) << "old";
  AtomicFile(path("/outer/inner/file")).write("abandoned");
  EXPECT_EQ(read_file(path("/outer/inner/file")).text(), "old");
  AtomicFile file(path("/outer/inner/file"));
  file.write("new");
  file.commit();
  EXPECT_EQ(read_file(path("/outer/inner/file"), false).text(), "new");
  EXPECT_EQ(std::distance(fs::directory_iterator(path("/outer/inner")), {}), 1);
}

TEST(Memory, AFreedBufferIsReused) {
  const std::byte* first = Buffer(300'000).data();
  EXPECT_EQ(Buffer(290'000).data() == first, !kExactBlocks);  // Reuse would hide a stale pointer.
  EXPECT_THROW(Buffer(int64_t{1} << 60), Error);
}

// Each value converts back to itself, and the midpoint to its successor goes to the even one.
template <class Half>
void check_every_value() {
  for (uint32_t bits = 0; bits <= 0xFFFF; ++bits) {
    const auto value = static_cast<float>(Half{static_cast<uint16_t>(bits)});
    if (std::isnan(value)) {
      EXPECT_TRUE(std::isnan(static_cast<float>(Half::from(value))));
      continue;
    }
    ASSERT_EQ(Half::from(value).bits, bits);
    const auto next = static_cast<float>(Half{static_cast<uint16_t>(bits + 1)});
    if (!std::isfinite(value) || !std::isfinite(next)) continue;
    const float middle = value + (next - value) / 2;
    ASSERT_EQ(Half::from(middle).bits, bits + bits % 2);
    ASSERT_EQ(Half::from(std::nextafter(middle, next)).bits, bits + 1);
  }
}

TEST(Halves, RoundToNearestEven) {
  check_every_value<Float16>();
  check_every_value<BFloat16>();
  EXPECT_EQ(static_cast<float>(Float16::from(65519)), 65504);
  EXPECT_TRUE(std::isinf(static_cast<float>(Float16::from(65520))));
}

}  // namespace
}  // namespace taper::detail
