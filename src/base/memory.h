// Memory for tensors and scratch. Freed blocks are kept and handed out again, newest first, so that a
// model's next value lands in a buffer that is already mapped and still in cache.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "base/numbers.h"

namespace taper::detail {

// The address sanitizer must see where each block ends, so under it none is rounded up or held inline.
#ifdef TAPER_EXACT_BLOCKS
inline constexpr bool kExactBlocks = true;
#else
inline constexpr bool kExactBlocks = false;
#endif

// Owns uninitialized memory, aligned to a cache line.
class Buffer {
 public:
  Buffer() = default;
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
  int64_t capacity() const { return static_cast<int64_t>(capacity_); }

 private:
  void release() noexcept;

  std::byte* data_ = nullptr;
  size_t capacity_ = 0;
};

// Each thread keeps its last few scratch buffers, so that taking one needs no lock.
Buffer take_scratch(int64_t bytes);
void keep_scratch(Buffer& buffer) noexcept;

// A kernel's working memory.
template <class T>
class Scratch {
 public:
  explicit Scratch(int64_t count) {
    if (count < 0 || count > (kExactBlocks ? 0 : kSmall) / int64_t{sizeof(T)})
      buffer_ = take_scratch(checked_mul(count, sizeof(T)));
    data_ = reinterpret_cast<T*>(buffer_.data() ? buffer_.data() : small_);
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() {
    if (buffer_.data()) keep_scratch(buffer_);
  }
  T* data() const { return data_; }
  T& operator[](int64_t i) const { return data_[i]; }

 private:
  static constexpr int64_t kSmall = 1024;

  alignas(64) std::byte small_[kSmall];
  Buffer buffer_;
  T* data_;
};

// While it lives, that many more freed bytes and blocks are kept.
class CacheAllowance {
 public:
  CacheAllowance(int64_t bytes, int64_t blocks);
  CacheAllowance(const CacheAllowance&) = delete;
  CacheAllowance& operator=(const CacheAllowance&) = delete;
  ~CacheAllowance();

 private:
  int64_t bytes_, blocks_;
};

// In all buffers, the kept ones included.
int64_t held_memory();
// Returns the kept blocks to the system.
void release_cached_memory();
// Held across fork().
void lock_memory_cache();
void unlock_memory_cache();

}  // namespace taper::detail
