#include "backends/gpu/allocator.h"

#include <bit>

#include "base/numbers.h"

#include "core/dispatch/placement.h"

namespace taper::detail::gpu {
namespace {

// Sizes that keep changing would fill the device with cached blocks. So the cache is emptied when the
// reserved memory would exceed twice the peak by this much.
constexpr int64_t kSlack = int64_t{256} << 20;

}  // namespace

std::byte* Allocator::allocate_from_driver(int64_t size) {
  const int64_t limit = std::min(driver_.properties().total_memory, 2 * all_time_peak_ + kSlack);
  if (usage_.reserved + size > limit) release_cached();
  std::byte* block = driver_.allocate(size);
  if (!block) {
    release_cached();
    block = driver_.allocate(size);
  }
  if (block) usage_.reserved += size;
  return block;
}

Bytes Allocator::allocate(int64_t bytes, Handle stream) {
  const int64_t total = driver_.properties().total_memory;
  const int64_t size = gpu_block_size(std::min(bytes, total));
  std::byte* block = nullptr;
  {
    const std::lock_guard lock(mutex_);
    std::set<std::byte*>& cached = cached_[{stream, size}];
    if (!cached.empty() && bytes <= size)
      block = cached.extract(cached.begin()).value();
    else if (bytes <= total - usage_.allocated)
      block = allocate_from_driver(size);
    if (!block) {
      raise(Error::Kind::memory,
            "{} is out of memory: {} bytes were asked for, and tensors hold {} of its {}",
            {device_, bytes, usage_.allocated, total});
    }
    usage_.allocated += size;
    usage_.peak = std::max(usage_.peak, usage_.allocated);
    all_time_peak_ = std::max(all_time_peak_, usage_.peak);
  }
  const auto give_back = [this, size, stream](std::byte* freed) { cache(freed, size, stream); };
  return {block, bytes, std::shared_ptr<std::byte>(block, give_back)};
}

void Allocator::cache(std::byte* block, int64_t size, Handle stream) noexcept {
  quietly([&] {  // If the driver fails here, the block may still be in use, so it is not cached.
    const std::lock_guard lock(mutex_);
    usage_.allocated -= size;
    if (const auto others = other_streams_.extract(block)) {
      for (Handle other : others.mapped()) {
        Handle event = driver_.record_event(other);
        driver_.wait_in_stream(stream, event);
        driver_.destroy_event(event);
      }
    }
    cached_[{stream, size}].insert(block);
  });
}

void Allocator::share(std::byte* block, Handle stream) {
  const std::lock_guard lock(mutex_);
  other_streams_[block].insert(stream);
}

void Allocator::release_cached() {
  for (auto& [key, blocks] : cached_) {
    while (!blocks.empty()) {
      driver_.release(blocks.extract(blocks.begin()).value());
      usage_.reserved -= key.second;
    }
  }
}

void Allocator::empty_cache() {
  const std::lock_guard lock(mutex_);
  release_cached();
}

Allocator::Usage Allocator::usage() {
  const std::lock_guard lock(mutex_);
  return usage_;
}

void Allocator::reset_peak() {
  const std::lock_guard lock(mutex_);
  usage_.peak = usage_.allocated;
}

}  // namespace taper::detail::gpu
