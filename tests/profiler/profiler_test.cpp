// The profiler from C++, and the events that a device's back end adds.
#include <gtest/gtest.h>
#include <taper/taper.h>

#include <thread>

#include "base/file.h"
#include "formats/containers/json.h"
#include "profiler/hooks.h"

namespace taper {
namespace {

const profiler::Event& row_named(const profiler::EventList& rows, const std::string& name) {
  const auto found = std::ranges::find(rows, name, &profiler::Event::name);
  detail::check(found != rows.end(), "there is no event '{}'", name);
  return *found;
}

TEST(Profiler, SeesAProgramsKernelsOnASchedule) {
  const Program program = load(DIGITS_MODEL);
  const Tensor x = zeros({2, 1, 16, 16});
  std::vector<int64_t> ready;
  profiler::Profile profile = profiler::profile({
    .schedule = profiler::schedule({.wait = 1, .warmup = 1, .active = 3, .repeat = 1}),
    .on_trace_ready = [&](profiler::Profile& p) { ready.push_back(p.step_num()); },
    .with_flops = true,
  });
  for (int step = 0; step < 7; ++step, profile.step()) {
    const auto range = profiler::record_function("predict");
    program({x});
  }
  profile.stop();
  EXPECT_EQ(ready, std::vector<int64_t>{5});
  const profiler::EventList rows = profile.key_averages();
  EXPECT_EQ(row_named(rows, "predict").count, 3);
  EXPECT_EQ(rows.total_average().flops, 3 * count_flops([&] { program({x}); }));
  EXPECT_NE(rows.table({.sort_by = "flops", .row_limit = 1}).find("convolution"), std::string::npos);
  for (const profiler::Event& row : rows) EXPECT_EQ(row.least_time > 0, row.bytes > 0) << row.name();
}

TEST(Profiler, ADevicesTimeIsCountedOnce) {
  using namespace detail::profiling;
  profiler::Profile profile = profiler::profile();
  {
    const profiler::RecordFunction range("outer");
    const detail::Span launch(Kind::op, "launch");
    const detail::Mark launcher = innermost_event();
    const int64_t start = now();
    // They overlap each other and their launcher, end long after it, and are reported by another thread.
    std::thread([&] {
      for (const int stream : {7, 8})
        add_device_event(launcher, "gemm", 1, stream, start, start + 5'000'000'000);
    }).join();
  }
  profile.stop();
  const profiler::EventList rows = profile.key_averages();
  const profiler::Event total = rows.total_average();
  EXPECT_EQ(total.self_device_time_total, 10e6);
  EXPECT_EQ(row_named(rows, "gemm").self_device_time_total, 10e6);
  EXPECT_EQ(row_named(rows, "gemm").cpu_time_total, 0);
  for (const char* name : {"outer", "launch"}) EXPECT_EQ(row_named(rows, name).device_time_total, 10e6);
  EXPECT_NEAR(total.self_cpu_time_total, row_named(rows, "outer").cpu_time_total, 1e-3);
  EXPECT_NE(rows.table().find("Self device time total: 10.000s"), std::string::npos);

  const std::string path = testing::TempDir() + "device_trace.json";
  profile.export_chrome_trace(path);
  const detail::JsonDocument trace(detail::read_file(path).text());
  std::remove(path.c_str());
  std::vector<int64_t> streams;
  for (const detail::Json& event : trace.root()["traceEvents"].items()) {
    if (event["name"].string() == "gemm" && event["pid"].integer() == 1)
      streams.push_back(event["tid"].integer());
  }
  EXPECT_EQ(streams, (std::vector<int64_t>{7, 8}));
}

TEST(Profiler, ProfilesStartAndStopUnderRunningThreads) {
  const Program program = load(DIGITS_MODEL);
  std::atomic<int64_t> calls = 0;
  std::vector<std::jthread> threads;
  for (int i = 0; i < 4; ++i) {
    threads.emplace_back([&](const std::stop_token& token) {
      for (; !token.stop_requested(); ++calls) {
        const auto range = profiler::record_function("call");
        program({zeros({2, 1, 16, 16})});
      }
    });
  }
  for (int round = 0; round < 40; ++round) {
    const int64_t most = round % 2 == 0 ? 50 : 100'000'000;
    profiler::Profile profile =
        profiler::profile({.record_shapes = true, .profile_memory = true, .max_events = most});
    for (const int64_t until = calls + 16; calls < until;) std::this_thread::yield();
    if (round % 5 == 4) continue;  // Destroying it stops it.
    profile.stop();
    EXPECT_LE(std::ssize(profile.events()), most);
    EXPECT_EQ(profile.events().dropped.empty(), most > 50);
    for (const profiler::Event& event : profile.events())
      ASSERT_TRUE(event.parent < 0 || profile.events()[event.parent].thread == event.thread);
  }
}

}  // namespace
}  // namespace taper
