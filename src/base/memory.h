// The allocator for tensors and for kernels' scratch memory. Freed blocks go to a cache and are handed out
// again, newest first. So a model's next value lands in memory that is already mapped and still in the CPU's
// cache.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "base/numbers.h"

namespace taper::detail {

// Set in a build with the address sanitizer, which must see where each block ends. No block is then rounded
// up, and Scratch holds nothing inline.
#ifdef TAPER_EXACT_BLOCKS
inline constexpr bool kExactBlocks = true;
#else
inline constexpr bool kExactBlocks = false;
#endif

// Owns uninitialized memory, aligned to a cache line.
class Buffer {
 public:
  Buffer() = default;
  // Throws an Error of the kind `memory` if the system has no memory, or if a limit would be passed.
  explicit Buffer(int64_t bytes);
  Buffer(Buffer&& other) noexcept { *this = std::move(other); }
  Buffer& operator=(Buffer&& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(capacity_, other.capacity_);
    return *this;
  }
  ~Buffer() {
    if (data_) release();
  }

  std::byte* data() const { return data_; }
  // The usable size, which may be more than was asked for.
  int64_t capacity() const { return static_cast<int64_t>(capacity_); }

 private:
  void release() noexcept;

  std::byte* data_ = nullptr;
  size_t capacity_ = 0;
};

// Each thread keeps its last few scratch buffers, so that taking one needs no lock. Use these through
// Scratch.
Buffer take_scratch(int64_t bytes);
void keep_scratch(Buffer& buffer) noexcept;

// A kernel's working memory: `count` elements that are not initialized. A small array lives inside the
// object.
template <class T>
class Scratch {
 public:
  explicit Scratch(int64_t count) {
    constexpr int64_t kInlineCount = kExactBlocks ? 0 : kInlineBytes / int64_t{sizeof(T)};
    // take_scratch() refuses a negative count.
    if (count < 0 || count > kInlineCount) buffer_ = take_scratch(checked_mul(count, sizeof(T)));
    data_ = reinterpret_cast<T*>(buffer_.data() ? buffer_.data() : inline_);
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() {
    if (buffer_.data()) keep_scratch(buffer_);
  }
  T* data() const { return data_; }
  T& operator[](int64_t i) const { return data_[i]; }

 private:
  static constexpr int64_t kInlineBytes = 1024;

  alignas(64) std::byte inline_[kInlineBytes];
  Buffer buffer_;
  T* data_;
};

// While this object lives, the cache of freed blocks may keep that many more bytes and blocks.
class CacheAllowance {
 public:
  CacheAllowance(int64_t bytes, int64_t blocks);
  CacheAllowance(const CacheAllowance&) = delete;
  CacheAllowance& operator=(const CacheAllowance&) = delete;
  ~CacheAllowance();

 private:
  int64_t bytes_;
  int64_t blocks_;
};

// While this object lives, a request of this thread that no cached block can serve first returns as many
// cached bytes to the system. The process then grows only as the memory in use does, at the price of page
// faults.
class FrugalScope {
 public:
  explicit FrugalScope(bool is_frugal);
  FrugalScope(const FrugalScope&) = delete;
  FrugalScope& operator=(const FrugalScope&) = delete;
  ~FrugalScope();

 private:
  bool was_frugal_;
};

// The bytes in all buffers, including the freed ones in the cache.
int64_t held_memory();
// Returns the cached blocks to the system.
void release_cached_memory();
// The fork handlers hold this lock across fork(), so that the child finds the cache in a consistent state.
void lock_memory_cache();
void unlock_memory_cache();

}  // namespace taper::detail
