#include "base/memory.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <mutex>
#include <new>
#include <vector>

#include "base/limits.h"
#include "base/machine.h"
#include "base/platform/pages.h"
#include "base/platform/threads.h"

#ifdef TAPER_EXACT_BLOCKS
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(data, size)
#define ASAN_UNPOISON_MEMORY_REGION(data, size)
#endif

namespace taper::detail {
namespace {

// A block of at least this size gets pages of its own. A smaller block comes from the heap.
constexpr size_t kMinPagedBytes = kExactBlocks ? SIZE_MAX : size_t{128} << 10;
// A block of at least this size, such as a model's weights, comes from main memory on every call, and all
// threads read it. On one NUMA node it would have only that node's bandwidth.
constexpr size_t kMinSpreadBytes = size_t{32} << 20;
constexpr size_t kMaxCachedBytes = size_t{256} << 20;
constexpr size_t kMaxCachedBlocks = 128;
constexpr int64_t kAddressSpaceBytes = int64_t{1} << 47;

struct Block {
  std::byte* data;
  size_t capacity;
};

// Rounds a size up to one of four classes between each two powers of two, so that inputs of ever new lengths
// reuse a few blocks. A very large block, such as a model's packed weights, is only rounded to a huge page.
size_t size_class(size_t bytes) {
  if (kExactBlocks) return bytes;
  const size_t step = std::clamp<size_t>(std::bit_floor(bytes) / 4, kCacheLine, platform::kHugePageBytes);
  return (bytes + step - 1) / step * step;
}

constinit std::atomic<int64_t> held_bytes{0};  // This includes the blocks in the cache.
constinit std::mutex cache_mutex;
constinit thread_local bool is_thread_frugal = false;  // See FrugalScope.

bool is_within_limit(size_t capacity) {
  const int64_t room = get_limit(Limit::memory_bytes) - held_bytes.load(std::memory_order_relaxed);
  return static_cast<int64_t>(capacity) <= room;
}

// Returns null if the limit or the system refuses.
std::byte* allocate_block(size_t capacity) {
  if (!is_within_limit(capacity)) return nullptr;
  std::byte* data = capacity < kMinPagedBytes ? platform::allocate_aligned(capacity, kCacheLine)
                                              : platform::allocate_pages(capacity);
  if (data && !kExactBlocks && capacity >= kMinSpreadBytes)
    platform::spread_over_memory_nodes(data, capacity);
  if (data) held_bytes += static_cast<int64_t>(capacity);
  return data;
}

void free_block(Block block) {
  held_bytes -= static_cast<int64_t>(block.capacity);
  if (block.capacity < kMinPagedBytes) {
    platform::free_aligned(block.data);
  } else {
    platform::free_pages(block.data, block.capacity);
  }
}

// Whether a block of `capacity` bytes may serve a request for `wanted` bytes. It may be larger by half.
bool can_serve(size_t capacity, size_t wanted) {
  return capacity >= wanted && capacity <= wanted + wanted / 2;
}

// The freed blocks, oldest first.
class BlockCache {
 public:
  // The cache is never destroyed, because tensors in static storage may outlive any other object.
  static BlockCache& get() {
    static auto* const cache = new BlockCache;
    return *cache;
  }

  // Takes the smallest block that can serve, and the newest of equal ones. If there is none, the result's
  // data is null.
  Block take(size_t capacity) {
    const std::lock_guard lock(cache_mutex);
    auto best = blocks_.end();
    auto outgrown = blocks_.end();
    for (auto block = blocks_.end(); block != blocks_.begin();) {
      --block;
      if (block->capacity == capacity) return remove(block);
      const bool is_smallest = best == blocks_.end() || block->capacity < best->capacity;
      if (!kExactBlocks && can_serve(block->capacity, capacity) && is_smallest) best = block;
      if (can_serve(capacity, block->capacity)) outgrown = block;
    }
    if (best != blocks_.end()) return remove(best);
    // The block that the caller will allocate can serve in place of this slightly smaller one. Freeing the
    // smaller one means that sizes which creep upwards leave no trail of useless blocks.
    if (outgrown != blocks_.end()) free_block(remove(outgrown));
    if (is_thread_frugal && capacity >= kMinPagedBytes) {
      for (const size_t before = bytes_; !blocks_.empty() && before - bytes_ < capacity;) free_oldest();
    }
    return {nullptr, capacity};
  }

  void put(Block block) {
    std::unique_lock lock(cache_mutex);
    if (block.capacity > max_bytes_ / 2) {
      lock.unlock();
      free_block(block);
      return;
    }
    while (blocks_.size() >= max_blocks_ || bytes_ + block.capacity > max_bytes_) free_oldest();
    blocks_.push_back(block);  // This never allocates, as the vector has room for `max_blocks_`.
    ASAN_POISON_MEMORY_REGION(block.data, block.capacity);
    bytes_ += block.capacity;
  }

  // Negative amounts lower the limits.
  void raise_limits(int64_t bytes, int64_t blocks) {
    const std::lock_guard lock(cache_mutex);
    blocks_.reserve(max_blocks_ + blocks);
    max_bytes_ += bytes;
    max_blocks_ += blocks;
    while (blocks_.size() > max_blocks_ || bytes_ > max_bytes_) free_oldest();
  }

  void clear() {
    const std::lock_guard lock(cache_mutex);
    while (!blocks_.empty()) free_oldest();
  }

 private:
  BlockCache() { blocks_.reserve(kMaxCachedBlocks); }

  Block remove(std::vector<Block>::iterator position) {
    const Block block = *position;
    ASAN_UNPOISON_MEMORY_REGION(block.data, block.capacity);
    blocks_.erase(position);
    bytes_ -= block.capacity;
    return block;
  }

  void free_oldest() { free_block(remove(blocks_.begin())); }

  std::vector<Block> blocks_;
  size_t bytes_ = 0;
  size_t max_bytes_ = kMaxCachedBytes;
  size_t max_blocks_ = kMaxCachedBlocks;
};

constexpr int64_t kMaxKeptScratchBytes = kExactBlocks ? 0 : int64_t{4} << 20;

// A block of up to this size goes to its thread's own cache first. Beside the work on a larger one, the
// shared cache's lock costs nothing.
constexpr size_t kMaxRecentBytes = kExactBlocks ? 0 : size_t{1} << 20;

// What one thread keeps, so that it can allocate without a lock. A ThreadExitHook frees it.
class ThreadCache {
 public:
  // Returns the calling thread's cache, or null if it has none yet.
  static ThreadCache* current() { return current_; }

  // Returns null if memory runs out.
  static ThreadCache* current_or_new() noexcept {
    if (current_) return current_;
    static const platform::ThreadExitHook exit_hook([](void*) {
      if (!current_) return;  // Memory ran out before the cache was made.
      current_->scratch = {};
      current_->release_recent();
      delete std::exchange(current_, nullptr);
    });
    if (exit_hook.enable_for_this_thread(static_cast<void*>(&current_)))
      current_ = new (std::nothrow) ThreadCache;
    return current_;
  }

  // Takes the newest block that can serve. If there is none, the result's data is null.
  Block take_recent(size_t capacity) {
    for (size_t i = recent_count_; i-- > 0;) {
      if (can_serve(recent_[i].capacity, capacity)) return remove_recent(i);
    }
    return {nullptr, capacity};
  }

  void put_recent(Block block) {
    if (recent_count_ == recent_.size()) BlockCache::get().put(remove_recent(0));
    recent_[recent_count_++] = block;
  }

  void release_recent() {
    while (recent_count_ > 0) BlockCache::get().put(remove_recent(0));
  }

  std::array<Buffer, 12> scratch;

 private:
  Block remove_recent(size_t index) {
    const Block block = recent_[index];
    std::shift_left(recent_.begin() + index, recent_.begin() + recent_count_, 1);
    --recent_count_;
    return block;
  }

  static constinit inline thread_local ThreadCache* current_ = nullptr;
  std::array<Block, 8> recent_{};  // Freed blocks, oldest first.
  size_t recent_count_ = 0;
};

[[noreturn]] void fail_allocation(int64_t bytes) {
  raise(Error::Kind::memory, "out of memory: cannot allocate {} bytes", {bytes});
}

// `scope` says what the limit applies to.
[[noreturn]] void fail_allocation_past(Limit limit, int64_t bytes, const char* scope) {
  const std::string pattern =
      format("out of memory: cannot allocate {} bytes, as the limit is {{}} {}", bytes, scope);
  fail_limit(limit, pattern.c_str());
}

}  // namespace

Buffer take_scratch(int64_t bytes) {
  ThreadCache* const cache = ThreadCache::current();
  if (!cache || bytes <= 0) return Buffer(bytes);
  Buffer* best = nullptr;
  for (Buffer& buffer : cache->scratch) {
    if (buffer.capacity() >= bytes && (!best || buffer.capacity() < best->capacity())) best = &buffer;
  }
  return best ? std::move(*best) : Buffer(bytes);
}

void keep_scratch(Buffer& buffer) noexcept {
  if (buffer.capacity() > kMaxKeptScratchBytes) return;
  ThreadCache* const cache = ThreadCache::current_or_new();
  if (!cache) return;
  Buffer& smallest = *std::ranges::min_element(cache->scratch, {}, &Buffer::capacity);
  if (buffer.capacity() > smallest.capacity()) std::swap(smallest, buffer);
}

Buffer::Buffer(int64_t bytes) {
  if (bytes == 0) return;
  if (bytes < 0 || bytes >= kAddressSpaceBytes) fail_allocation(bytes);
  if (bytes > get_limit(Limit::allocation_bytes))
    fail_allocation_past(Limit::allocation_bytes, bytes, "at a time");
  Block block{nullptr, size_class(static_cast<size_t>(bytes))};
  if (ThreadCache* cache = ThreadCache::current()) block = cache->take_recent(block.capacity);
  if (!block.data) block = BlockCache::get().take(block.capacity);
  if (!block.data) block.data = allocate_block(block.capacity);
  if (!block.data) {
    release_cached_memory();
    block.data = allocate_block(block.capacity);
  }
  if (!block.data) {
    if (!is_within_limit(block.capacity)) fail_allocation_past(Limit::memory_bytes, bytes, "in all");
    fail_allocation(bytes);
  }
  data_ = block.data;
  capacity_ = block.capacity;
}

void Buffer::release() noexcept {
  if (ThreadCache* cache = capacity_ <= kMaxRecentBytes ? ThreadCache::current_or_new() : nullptr)
    cache->put_recent({data_, capacity_});
  else
    BlockCache::get().put({data_, capacity_});
}

CacheAllowance::CacheAllowance(int64_t bytes, int64_t blocks) : bytes_(bytes), blocks_(blocks) {
  BlockCache::get().raise_limits(bytes, blocks);
}

CacheAllowance::~CacheAllowance() { BlockCache::get().raise_limits(-bytes_, -blocks_); }

FrugalScope::FrugalScope(bool is_frugal) : was_frugal_(std::exchange(is_thread_frugal, is_frugal)) {}

FrugalScope::~FrugalScope() { is_thread_frugal = was_frugal_; }

int64_t held_memory() { return held_bytes; }

void release_cached_memory() {
  if (ThreadCache* cache = ThreadCache::current()) cache->release_recent();
  BlockCache::get().clear();
}

void lock_memory_cache() { cache_mutex.lock(); }
void unlock_memory_cache() { cache_mutex.unlock(); }

}  // namespace taper::detail
