// The layer over the operating system.
#include <gtest/gtest.h>

#include <atomic>
#include <filesystem>
#include <fstream>
#include <thread>

#include "base/file.h"
#include "base/platform/cgroups_linux.h"
#include "base/platform/files.h"
#include "base/platform/pages.h"
#include "base/platform/process.h"
#include "base/platform/shared_library.h"
#include "base/platform/threads.h"
#include "base/platform/topology_linux.h"

namespace taper::detail {
namespace {

// Gives each test a new folder that holds outer/inner.
class Platform : public testing::Test {
 protected:
  void SetUp() override { std::filesystem::create_directories(root_ / "outer/inner"); }
  void TearDown() override { std::filesystem::remove_all(root_); }
  std::string path(const std::string& name) const { return root_.string() + name; }

 private:
  std::filesystem::path root_ =
      std::filesystem::temp_directory_path() / format("taper-test-{}", platform::process_id());
};

TEST_F(Platform, TheTightestCgroupQuotaCounts) {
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

// Two nodes with memory and one without. CPU i and CPU i + 4 are threads of one core.
TEST_F(Platform, CoresAndMemoryNodesAreThoseOfTheAllowedCpus) {
  const auto write = [&](const std::string& name, const std::string& text) {
    std::filesystem::create_directories(std::filesystem::path(path(name)).parent_path());
    std::ofstream(path(name)) << text << "\n";
  };
  EXPECT_EQ(platform::count_cores(path(""), {0, 1}), 0);
  for (int cpu = 0; cpu < 8; ++cpu)
    write(format("/cpu/cpu{}/topology/thread_siblings_list", cpu), format("{},{}", cpu % 4, cpu % 4 + 4));
  EXPECT_EQ(platform::count_cores(path(""), {0, 1, 2, 3, 4, 5, 6, 7}), 4);
  EXPECT_EQ(platform::count_cores(path(""), {1, 5, 6}), 2);
  write("/node/has_memory", "0,2");
  write("/node/node0/cpulist", "0-1,4-5");
  write("/node/node1/cpulist", "2,6");
  write("/node/node2/cpulist", "3,7");
  EXPECT_EQ(platform::memory_nodes_of(path(""), {2, 5, 7}), (std::vector{0, 2}));
  EXPECT_EQ(platform::memory_nodes_of(path(""), {1, 6}), std::vector{0});
}

TEST_F(Platform, AnUnfinishedWriteLeavesTheOldFile) {
  std::ofstream(path("/outer/inner/file")) << "old";
  AtomicFile(path("/outer/inner/file")).write("abandoned");
  EXPECT_EQ(read_file(path("/outer/inner/file")).text(), "old");
  AtomicFile file(path("/outer/inner/file"));
  file.write("new");
  file.commit();
  EXPECT_EQ(read_file(path("/outer/inner/file"), false).text(), "new");
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(path("/outer/inner")), {}), 1);
}

TEST_F(Platform, ALinkLeadsToTheSameFileEvenBeforeThatExists) {
  std::filesystem::create_symlink("inner/file", path("/outer/link"));
  EXPECT_FALSE(platform::file_status(path("/outer/link")));
  EXPECT_TRUE(platform::is_same_file(path("/outer/link"), path("/outer/inner/file")));
  EXPECT_FALSE(platform::is_same_file(path("/outer/link"), path("/outer/file")));
  write_file_atomically(path("/outer/link"), "through the link");
  EXPECT_EQ(read_file(path("/outer/inner/file")).text(), "through the link");
}

TEST_F(Platform, AWriteToAMappingDoesNotReachTheFile) {
  write_file_atomically(path("/file"), "old");
  const Bytes mapped = read_file(path("/file"), /*map=*/true);
  mapped.data[0] = std::byte{'O'};
  EXPECT_EQ(mapped.text(), "Old");
  EXPECT_EQ(read_file(path("/file")).text(), "old");
}

TEST_F(Platform, LargeBlocksAreAlignedAndDiscardedPagesReadAsZero) {
  std::byte* const data = platform::allocate_pages(platform::kHugePageBytes);
  ASSERT_NE(data, nullptr);
  EXPECT_EQ(reinterpret_cast<uintptr_t>(data) % platform::kHugePageBytes, 0U);
  const size_t page = platform::page_bytes();
  std::fill_n(data, 3 * page, std::byte{1});
  drop_pages(data + 1, static_cast<int64_t>(2 * page));  // Only the second page lies wholly in this range.
  EXPECT_EQ(data[page - 1], std::byte{1});
  EXPECT_EQ(data[page], std::byte{0});
  EXPECT_EQ(data[2 * page], std::byte{1});
  platform::free_pages(data, platform::kHugePageBytes);
}

TEST_F(Platform, AnExitHookRunsWhenItsThreadEnds) {
  static const platform::ThreadExitHook hook([](void* count) { ++*static_cast<std::atomic<int>*>(count); });
  std::atomic<int> count = 0;
  std::thread([&] {
    EXPECT_FALSE(platform::is_main_thread());
    EXPECT_TRUE(hook.enable_for_this_thread(&count));
    EXPECT_EQ(count, 0);
  }).join();
  EXPECT_EQ(count, 1);
}

TEST_F(Platform, AMissingLibraryGivesAReasonAndNoSymbols) {
  std::string reason;
  const auto library = platform::SharedLibrary::open(path("/missing.so"), platform::LoadMode::local, &reason);
  EXPECT_FALSE(library.is_open());
  EXPECT_NE(reason.find("missing.so"), std::string::npos);
  EXPECT_EQ(library.find("malloc"), nullptr);
}

}  // namespace
}  // namespace taper::detail
