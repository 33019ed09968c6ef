#include "backends/gpu/allocator.h"

#include <bit>

#include "base/numbers.h"

namespace taper::detail::gpu {
namespace {

// Sizes that keep changing would fill the device with kept blocks. So when those pass what was ever in use by
// this much, they are given back.
constexpr int64_t kSlack = int64_t{256} << 20;

// Eight sizes for each power of two, so at most a ninth is wasted.
int64_t size_class(int64_t bytes) {
  return round_up(std::max<int64_t>(bytes, 1), std::max<int64_t>(std::bit_floor<uint64_t>(bytes) / 8, 512));
}

}  // namespace

Bytes Allocator::allocate(int64_t bytes, Handle stream) {
  const int64_t total = driver_.properties().total_memory;
  const int64_t size = size_class(std::min(bytes, total));
  std::byte* block = nullptr;
  {
    const std::lock_guard lock(mutex_);
    std::set<std::byte*>& kept = kept_[{stream, size}];
    if (!kept.empty() && bytes <= size) {
      block = kept.extract(kept.begin()).value();
    } else if (bytes <= total - usage_.allocated) {
      if (usage_.reserved + size > std::min(total, 2 * highest_ + kSlack)) release_kept();
      block = driver_.allocate(size);
      if (!block) {
        release_kept();
        block = driver_.allocate(size);
      }
      usage_.reserved += block ? size : 0;
    }
    if (!block) {
      raise(Error::Kind::memory,
            "{} is out of memory: {} bytes were asked for, and tensors hold {} of its {}",
            {device_, bytes, usage_.allocated, total});
    }
    usage_.peak = std::max(usage_.peak, usage_.allocated += size);
    highest_ = std::max(highest_, usage_.peak);
  }
  const auto give_back = [this, size, stream](std::byte* freed) { keep(freed, size, stream); };
  return {block, bytes, std::shared_ptr<std::byte>(block, give_back)};
}

void Allocator::keep(std::byte* block, int64_t size, Handle stream) noexcept {
  quietly([&] {  // After a failure the block may be in use, and is never reused.
    const std::lock_guard lock(mutex_);
    usage_.allocated -= size;
    if (const auto others = shared_.extract(block)) {
      for (Handle other : others.mapped()) {
        Handle event = driver_.record_event(other);
        driver_.wait_in_stream(stream, event);
        driver_.destroy_event(event);
      }
    }
    kept_[{stream, size}].insert(block);
  });
}

void Allocator::share(std::byte* block, Handle stream) {
  const std::lock_guard lock(mutex_);
  shared_[block].insert(stream);
}

void Allocator::release_kept() {
  for (auto& [key, blocks] : kept_) {
    for (; !blocks.empty(); usage_.reserved -= key.second)
      driver_.release(blocks.extract(blocks.begin()).value());
  }
}

void Allocator::empty_cache() {
  const std::lock_guard lock(mutex_);
  release_kept();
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
