#include "backends/fake/memory.h"

#include <atomic>

#include "base/numbers.h"
#include "core/dispatch/placement.h"

namespace taper::detail {
namespace {

// Far more than any device has, and little enough that sums of blocks do not overflow.
constexpr int64_t kMaxFakeBlock = int64_t{1} << 48;

// Counts a block for as long as it lives.
class CountedBlock {
 public:
  CountedBlock(std::shared_ptr<FakeMemory> memory, Device device, int64_t bytes)
      : memory_(std::move(memory)), device_(to_string(device)), bytes_(bytes) {
    memory_->add(device_, bytes_);
  }
  CountedBlock(const CountedBlock&) = delete;
  CountedBlock& operator=(const CountedBlock&) = delete;
  ~CountedBlock() { memory_->add(device_, -bytes_); }

 private:
  std::shared_ptr<FakeMemory> memory_;
  std::string device_;
  int64_t bytes_;
};

// Tensors are told apart, and tested for overlap, by their addresses. These lie above all real ones, and
// repeat only after an exabyte.
std::byte* unused_address(int64_t bytes) {
  constexpr uint64_t kFirst = uint64_t{1} << 60;
  static constinit std::atomic<uint64_t> used{0};
  const uint64_t offset = used.fetch_add(round_up(bytes + 1, 512), std::memory_order_relaxed);
  return reinterpret_cast<std::byte*>(kFirst + offset % kFirst);
}

}  // namespace

void FakeMemory::add(const std::string& device, int64_t bytes) {
  const std::lock_guard lock(mutex_);
  MemoryUsage& usage = usage_[device];
  usage.allocated += bytes;
  usage.peak = std::max(usage.peak, usage.allocated);
}

std::map<std::string, MemoryUsage> FakeMemory::usage() {
  const std::lock_guard lock(mutex_);
  return usage_;
}

void FakeMemory::reset_peak(const std::string& device) {
  const std::lock_guard lock(mutex_);
  if (const auto found = usage_.find(device); found != usage_.end())
    found->second.peak = found->second.allocated;
}

std::shared_ptr<FakeMemory>& current_fake_memory() {
  thread_local std::shared_ptr<FakeMemory> memory;
  return memory;
}

Allocation allocate_fake(Device device, int64_t bytes) {
  check(bytes <= kMaxFakeBlock, "a fake tensor may take at most {} bytes, not {}", kMaxFakeBlock, bytes);
  Allocation block{.data = unused_address(bytes)};
  if (const std::shared_ptr<FakeMemory>& memory = current_fake_memory())
    block.owner =
        std::make_shared<CountedBlock>(memory, device, device.is_gpu() ? gpu_block_size(bytes) : bytes);
  return block;
}

}  // namespace taper::detail
