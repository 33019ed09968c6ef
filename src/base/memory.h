// Memory for tensors and scratch. Freed blocks are kept and handed out again, newest first, so that a
// model's next value lands in a buffer that is already mapped and still in cache.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "base/numbers.h"

namespace taper::detail {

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

 private:
  void release() noexcept;

  std::byte* data_ = nullptr;
  size_t capacity_ = 0;
};

template <class T>
class Scratch {
 public:
  explicit Scratch(int64_t count) : buffer_(checked_mul(count, sizeof(T))) {}
  T* data() const { return reinterpret_cast<T*>(buffer_.data()); }
  T& operator[](int64_t i) const { return data()[i]; }

 private:
  Buffer buffer_;
};

// Returns the kept blocks to the system.
void release_cached_memory();

}  // namespace taper::detail
