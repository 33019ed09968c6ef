// What the distributed library needs of the GPU library. Both are optional, so it finds the entry at run
// time.
#pragma once

#include <span>

#include "base/file.h"
#include "base/function_ref.h"
#include "core/tensor.h"

namespace taper::detail {

// Ranks with one GPU each, joined by NCCL or RCCL. Each call only puts work on the thread's current stream.
class GpuRing {
 public:
  enum class Op : uint8_t { sum, product, min, max };

  virtual ~GpuRing() = default;

  // In place. With a root, only that gets the result.
  virtual void reduce(const Bytes& bytes, DType dtype, Op op, std::optional<int> root) = 0;
  virtual void broadcast(const Bytes& bytes, int root) = 0;
  // `parts` has one like `result` for each rank.
  virtual void reduce_scatter(const Bytes& result, const Bytes& parts, DType dtype, Op op) = 0;
  // By rank. Those that are empty do not travel.
  virtual void exchange(std::span<const Bytes> sends, std::span<const Bytes> receives) = 0;
  // An Error if the network has failed meanwhile.
  virtual void check_health() = 0;
  // Ends the kernels that wait for other ranks. Nothing more may be called.
  virtual void break_off() noexcept = 0;
};

class GpuLinks {
 public:
  using Event = std::shared_ptr<void>;

  // At the end of the thread's current stream.
  virtual Event record(Device device) = 0;
  virtual bool is_reached(const Event& event) = 0;
  // From now on this thread has a stream of its own, which waits for that.
  virtual void follow(const Event& event) = 0;

  // An Error that says what is missing, unless there is a GPU with NCCL or RCCL.
  virtual void require_rings() = 0;
  virtual bool ring_reduces(DType dtype, GpuRing::Op op) const = 0;
  // All ranks call it. `share` gives all of them the bytes that rank 0 has.
  virtual std::unique_ptr<GpuRing> connect(Device device, int rank, int size,
                                           FunctionRef<void(const Bytes&)> share) = 0;

 protected:
  ~GpuLinks() = default;
};

}  // namespace taper::detail

extern "C" [[gnu::visibility("default")]] taper::detail::GpuLinks* taper_gpu_links();
