#include "base/memory.h"

#include <pthread.h>
#include <sys/mman.h>

#include <array>
#include <atomic>
#include <bit>
#include <cstdlib>
#include <mutex>
#include <vector>

#include "base/limits.h"

#ifdef TAPER_EXACT_BLOCKS
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(data, size)
#define ASAN_UNPOISON_MEMORY_REGION(data, size)
#endif

namespace taper::detail {
namespace {

constexpr size_t kLine = 64;
constexpr size_t kMapFrom = kExactBlocks ? SIZE_MAX : size_t{128} << 10;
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
  return kExactBlocks ? bytes : (bytes + step - 1) / step * step;
}

constinit std::atomic<int64_t> held_bytes{0};  // Kept blocks included.
constinit std::mutex cache_mutex;

std::byte* from_system(size_t capacity) {
  if (void* data = nullptr; capacity < kMapFrom)
    return static_cast<std::byte*>(posix_memalign(&data, kLine, capacity) == 0 ? data : nullptr);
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

bool is_within_limit(size_t capacity) {
  return static_cast<int64_t>(capacity) <=
         get_limit(Limit::memory_bytes) - held_bytes.load(std::memory_order_relaxed);
}

std::byte* allocate(size_t capacity) {
  std::byte* data = is_within_limit(capacity) ? from_system(capacity) : nullptr;
  if (data) held_bytes += static_cast<int64_t>(capacity);
  return data;
}

void deallocate(Block block) {
  held_bytes -= static_cast<int64_t>(block.capacity);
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
    const std::lock_guard lock(cache_mutex);
    auto best = blocks_.end();
    auto outgrown = blocks_.end();
    for (auto block = blocks_.end(); block != blocks_.begin();) {
      const size_t held = (--block)->capacity;
      if (held == capacity) return remove(block);
      if (!kExactBlocks && held > capacity && held <= capacity + capacity / 2 &&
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
    std::unique_lock lock(cache_mutex);
    if (block.capacity > most_bytes_ / 2) {
      lock.unlock();
      return deallocate(block);
    }
    while (blocks_.size() >= most_blocks_ || bytes_ + block.capacity > most_bytes_) drop_oldest();
    blocks_.push_back(block);
    ASAN_POISON_MEMORY_REGION(block.data, block.capacity);
    bytes_ += block.capacity;
  }

  void allow(int64_t bytes, int64_t blocks) {
    const std::lock_guard lock(cache_mutex);
    blocks_.reserve(most_blocks_ + blocks);
    most_bytes_ += bytes;
    most_blocks_ += blocks;
    while (blocks_.size() > most_blocks_ || bytes_ > most_bytes_) drop_oldest();
  }

  void clear() {
    const std::lock_guard lock(cache_mutex);
    while (!blocks_.empty()) drop_oldest();
  }

 private:
  Cache() { blocks_.reserve(kMaxCachedBlocks); }

  Block remove(std::vector<Block>::iterator place) {
    const Block block = *place;
    ASAN_UNPOISON_MEMORY_REGION(block.data, block.capacity);
    blocks_.erase(place);
    bytes_ -= block.capacity;
    return block;
  }

  void drop_oldest() { deallocate(remove(blocks_.begin())); }

  std::vector<Block> blocks_;
  size_t bytes_ = 0, most_bytes_ = kMaxCachedBytes, most_blocks_ = kMaxCachedBlocks;
};

constexpr int64_t kMaxKeptScratch = kExactBlocks ? 0 : int64_t{4} << 20;

// A key frees them when the thread ends. A thread_local with a destructor would abort the process if memory
// ran out at its first use.
using KeptScratch = std::array<Buffer, 8>;
constinit thread_local KeptScratch* kept_scratch = nullptr;

bool start_keeping_scratch() noexcept {
  static pthread_key_t key;
  static const bool has_key =
      pthread_key_create(&key, [](void*) { delete std::exchange(kept_scratch, nullptr); }) == 0;
  return has_key && pthread_setspecific(key, &key) == 0 &&
         (kept_scratch = new (std::nothrow) KeptScratch) != nullptr;
}

}  // namespace

Buffer take_scratch(int64_t bytes) {
  if (!kept_scratch || bytes <= 0) return Buffer(bytes);
  Buffer* best = nullptr;
  for (Buffer& buffer : *kept_scratch) {
    if (buffer.capacity() >= bytes && (!best || buffer.capacity() < best->capacity())) best = &buffer;
  }
  return best ? std::move(*best) : Buffer(bytes);
}

void keep_scratch(Buffer& buffer) noexcept {
  if (buffer.capacity() > kMaxKeptScratch || (!kept_scratch && !start_keeping_scratch())) return;
  Buffer& smallest = *std::ranges::min_element(*kept_scratch, {}, &Buffer::capacity);
  if (buffer.capacity() > smallest.capacity()) std::swap(smallest, buffer);
}

Buffer::Buffer(int64_t bytes) {
  if (bytes == 0) return;
  const auto refuse = [&] { raise(Error::Kind::memory, "out of memory: cannot allocate {} bytes", {bytes}); };
  const auto refuse_past = [&](Limit limit, const char* where) {
    fail_limit(
        limit,
        format("out of memory: cannot allocate {} bytes, as the limit is {{}} {}", bytes, where).c_str());
  };
  if (bytes < 0 || bytes >= int64_t{1} << 47) refuse();
  if (bytes > get_limit(Limit::allocation_bytes)) refuse_past(Limit::allocation_bytes, "at a time");
  Block block = Cache::get().take(size_class(static_cast<size_t>(bytes)));
  if (!block.data) block.data = allocate(block.capacity);
  if (!block.data) {
    release_cached_memory();
    block.data = allocate(block.capacity);
  }
  if (!block.data) is_within_limit(block.capacity) ? refuse() : refuse_past(Limit::memory_bytes, "in all");
  data_ = block.data;
  capacity_ = block.capacity;
}

void Buffer::release() noexcept { Cache::get().put({data_, capacity_}); }

CacheAllowance::CacheAllowance(int64_t bytes, int64_t blocks) : bytes_(bytes), blocks_(blocks) {
  Cache::get().allow(bytes, blocks);
}

CacheAllowance::~CacheAllowance() { Cache::get().allow(-bytes_, -blocks_); }

int64_t held_memory() { return held_bytes; }

void release_cached_memory() { Cache::get().clear(); }

void lock_memory_cache() { cache_mutex.lock(); }
void unlock_memory_cache() { cache_mutex.unlock(); }

}  // namespace taper::detail
