// GPUs from C++, on OpenCL unless TAPER_TEST_DEVICE names another kind.
#include <gtest/gtest.h>
#include <taper/gpu.h>
#include <taper/taper.h>

#include "backends/gpu/codegen/kernel_files.h"

namespace taper {
namespace {

TEST(Gpu, RunsAKernelOnAStream) {
  const char* named = std::getenv("TAPER_TEST_DEVICE");
  const Device device(named ? named : "opencl");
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
