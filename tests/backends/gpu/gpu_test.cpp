// GPUs from C++, on OpenCL unless TAPER_TEST_DEVICE names another kind.
#include <gtest/gtest.h>
#include <taper/gpu.h>
#include <taper/taper.h>

#include "backends/gpu/codegen/kernel_files.h"
#include "core/dispatch/op.h"

namespace taper {
namespace {

Device test_device() {
  const char* named = std::getenv("TAPER_TEST_DEVICE");
  return named ? named : "opencl";
}

// Counts operator calls by the path that they take. The profiler's hooks have one overload for each.
class PathCounter final : public detail::ProfilerHooks {
 public:
  PathCounter() { detail::active_profiler_hooks = this; }
  PathCounter(const PathCounter&) = delete;
  PathCounter& operator=(const PathCounter&) = delete;
  ~PathCounter() { detail::active_profiler_hooks = nullptr; }

  int typed = 0;
  int boxed = 0;

 private:
  void call(const detail::Op& /*op*/, detail::FunctionRef<void()> run) override {
    ++typed;
    run();
  }
  void call(const detail::Op& /*op*/, std::span<const detail::Value> /*arguments*/,
            const detail::Values& /*results*/, detail::FunctionRef<void()> run) override {
    ++boxed;
    run();
  }
  void plan(std::span<const detail::Call> /*calls*/,
            detail::FunctionRef<void(const detail::Call&)> /*run*/) override {
    ADD_FAILURE() << "no plan should run";
  }
  Nest enter(profiler::Kind /*kind*/, std::string_view /*name*/, int64_t /*step*/) noexcept override {
    return {};
  }
  void leave(const Nest& /*outer*/) noexcept override {}
  void created_backward_node(int64_t /*sequence*/) noexcept override {}
  void allocated(const void* /*data*/, int64_t /*bytes*/) noexcept override {}
};

TEST(Gpu, LeavesCpuCallsOnTheTypedPath) {
  const Tensor on_cpu = ones({4});
  const Tensor on_gpu = on_cpu.to(test_device());
  PathCounter counter;
  const Tensor sum = on_cpu + on_cpu;
  const Tensor joined = cat({on_cpu, zeros({2})});
  EXPECT_GE(counter.typed, 3);
  EXPECT_EQ(counter.boxed, 0);
  EXPECT_EQ((on_gpu + on_gpu).device(), on_gpu.device());
  EXPECT_GT(counter.boxed, 0);
}

TEST(Gpu, RunsAKernelOnAStream) {
  const Device device = test_device();
  gpu::set_settings({.allow_fallback = false});
  const gpu::Stream side(device);
  const gpu::StreamGuard guard(side);
  const gpu::Jiterator scaled("template <typename T> T scaled(T x, T by) { return x * by; }");
  const Tensor result = scaled({arange(3).to(device)}, {4})[0];
  gpu::Event done;
  done.record(side);
  done.synchronize();
  EXPECT_TRUE(done.query());
  EXPECT_EQ(result.device(), device);
  EXPECT_EQ(result.to_vector<int>(), (std::vector{0, 4, 8}));
  EXPECT_THROW(result.data<const int64_t>(), Error);
}

TEST(Gpu, ReadsKernelFilesOfFormat1) {
  using namespace detail::gpu;
  Source source{"taper_nothing", "extern \"C\" __global__ void taper_nothing() {}\n", ""};
  EXPECT_TRUE(
      read_kernel(TEST_DATA "kernels-1", Device::Type::cuda, source).value_or("").starts_with("\177ELF"));
  source.text += "\n";
  EXPECT_FALSE(read_kernel(TEST_DATA "kernels-1", Device::Type::cuda, source));
}

}  // namespace
}  // namespace taper
