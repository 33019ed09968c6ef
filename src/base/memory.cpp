#include "base/memory.h"

#include <pthread.h>
#include <sys/mman.h>

#include <array>
#include <bit>
#include <cstdlib>
#include <mutex>
#include <vector>

namespace taper::detail {
namespace {

constexpr size_t kLine = 64;
constexpr size_t kMapFrom = size_t{128} << 10;
constexpr size_t kHugePage = size_t{2} << 20;
constexpr size_t kMaxCachedBytes = size_t{256} << 20;
constexpr size_t kMaxCachedBlocks = 128;

struct Block {
  std::byte* data;
  size_t capacity;
};

// Four classes to a doubling, so that inputs of ever new lengths reuse few blocks. Very large
// blocks, such as a model's packed weights, are only rounded to a page.
size_t size_class(size_t bytes) {
  const size_t step = std::clamp(std::bit_floor(bytes) / 4, kLine, kHugePage);
  return (bytes + step - 1) / step * step;
}

std::byte* allocate(size_t capacity) {
  if (capacity < kMapFrom) return static_cast<std::byte*>(std::aligned_alloc(kLine, capacity));
  const size_t slack = capacity >= kHugePage ? kHugePage : 0;
  void* mapped = mmap(nullptr, capacity + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  auto* start = static_cast<std::byte*>(mapped);
  if (slack == 0) return start;
  const size_t lead = -reinterpret_cast<uintptr_t>(start) % kHugePage;
  if (lead != 0) munmap(start, lead);
  munmap(start + lead + capacity, slack - lead);
  madvise(start + lead, capacity, MADV_HUGEPAGE);
  return start + lead;
}

void deallocate(Block block) {
  if (block.capacity < kMapFrom) {
    std::free(block.data);
  } else {
    munmap(block.data, block.capacity);
  }
}

class Cache {
 public:
  // Never destroyed: tensors in static storage may outlive any other object.
  static Cache& get() {
    static auto* const cache = new Cache;
    return *cache;
  }

  // The smallest block that suits, and of those the latest.
  Block take(size_t capacity) {
    const std::lock_guard lock(mutex_);
    auto best = blocks_.end();
    auto outgrown = blocks_.end();
    for (auto block = blocks_.end(); block != blocks_.begin();) {
      const size_t held = (--block)->capacity;
      if (held == capacity) return remove(block);
      if (held > capacity && held <= capacity + capacity / 2 &&
          (best == blocks_.end() || held < best->capacity))
        best = block;
      if (held < capacity && capacity <= held + held / 2) outgrown = block;
    }
    if (best != blocks_.end()) return remove(best);
    // The new block can serve in this one's place, so sizes that creep up leave nothing behind.
    if (outgrown != blocks_.end()) deallocate(remove(outgrown));
    return {nullptr, capacity};
  }

  void put(Block block) {
    std::unique_lock lock(mutex_);
    if (block.capacity > most_bytes_ / 2) return lock.unlock(), deallocate(block);
    while (blocks_.size() >= most_blocks_ || bytes_ + block.capacity > most_bytes_) drop_oldest();
    blocks_.push_back(block);
    bytes_ += block.capacity;
  }

  void allow(int64_t bytes, int64_t blocks) {
    const std::lock_guard lock(mutex_);
    blocks_.reserve(most_blocks_ + blocks);
    most_bytes_ += bytes, most_blocks_ += blocks;
    while (blocks_.size() > most_blocks_ || bytes_ > most_bytes_) drop_oldest();
  }

  void clear() {
    const std::lock_guard lock(mutex_);
    while (!blocks_.empty()) drop_oldest();
  }

 private:
  Cache() {
    blocks_.reserve(kMaxCachedBlocks);
    const auto unlock = [] { get().mutex_.unlock(); };
    pthread_atfork([] { get().mutex_.lock(); }, unlock, unlock);
  }

  Block remove(std::vector<Block>::iterator place) {
    const Block block = *place;
    blocks_.erase(place);
    bytes_ -= block.capacity;
    return block;
  }

  void drop_oldest() { deallocate(remove(blocks_.begin())); }

  std::mutex mutex_;
  std::vector<Block> blocks_;
  size_t bytes_ = 0, most_bytes_ = kMaxCachedBytes, most_blocks_ = kMaxCachedBlocks;
};

constexpr int64_t kMaxKeptScratch = int64_t{4} << 20;
thread_local std::array<Buffer, 8> kept_scratch;

}  // namespace

Buffer take_scratch(int64_t bytes) {
  Buffer* best = nullptr;
  for (Buffer& buffer : kept_scratch) {
    if (buffer.capacity() >= bytes && bytes > 0 && (!best || buffer.capacity() < best->capacity()))
      best = &buffer;
  }
  return best ? std::move(*best) : Buffer(bytes);
}

void keep_scratch(Buffer& buffer) noexcept {
  Buffer& smallest = *std::ranges::min_element(kept_scratch, {}, &Buffer::capacity);
  if (buffer.capacity() > smallest.capacity() && buffer.capacity() <= kMaxKeptScratch)
    std::swap(smallest, buffer);
}

Buffer::Buffer(int64_t bytes) {
  if (bytes == 0) return;
  check(bytes > 0 && bytes < int64_t{1} << 47, "out of memory: cannot allocate {} bytes", bytes);
  Block block = Cache::get().take(size_class(static_cast<size_t>(bytes)));
  if (!block.data) block.data = allocate(block.capacity);
  if (!block.data) {
    release_cached_memory();
    block.data = allocate(block.capacity);
  }
  check(block.data != nullptr, "out of memory: cannot allocate {} bytes", bytes);
  data_ = block.data;
  capacity_ = block.capacity;
}

void Buffer::release() noexcept { Cache::get().put({data_, capacity_}); }

CacheAllowance::CacheAllowance(int64_t bytes, int64_t blocks) : bytes_(bytes), blocks_(blocks) {
  Cache::get().allow(bytes, blocks);
}

CacheAllowance::~CacheAllowance() { Cache::get().allow(-bytes_, -blocks_); }

void release_cached_memory() { Cache::get().clear(); }

}  // namespace taper::detail
