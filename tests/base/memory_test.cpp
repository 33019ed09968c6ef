// The allocator.
#include "base/memory.h"

#include <gtest/gtest.h>

namespace taper::detail {
namespace {

TEST(Memory, AFreedBufferIsReused) {
  const std::byte* first = Buffer(300'000).data();
  // Under the address sanitizer it is not, because reuse would hide a stale pointer.
  EXPECT_EQ(Buffer(290'000).data() == first, !kExactBlocks);
  EXPECT_THROW(Buffer(int64_t{1} << 60), Error);
}

}  // namespace
}  // namespace taper::detail
