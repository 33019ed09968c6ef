// What distributed training needs from a back end whose devices have streams and direct links to one another.
// The distributed library and the GPU library are both optional, so they meet only through these interfaces.
#pragma once

#include <memory>
#include <optional>
#include <span>

#include "base/file.h"
#include "base/function_ref.h"
#include "core/tensor.h"

namespace taper::detail {

// A communicator, such as NCCL's or RCCL's, among ranks that have one device each. A call only queues work on
// the thread's current stream.
class DeviceRing {
 public:
  enum class Op : uint8_t { sum, product, min, max };

  virtual ~DeviceRing() = default;

  // Reduces in place. With a root, only that rank gets the result.
  virtual void reduce(const Bytes& bytes, DType dtype, Op op, std::optional<int> root) = 0;
  virtual void broadcast(const Bytes& bytes, int root) = 0;
  // `parts` holds one part of the size of `result` for each rank.
  virtual void reduce_scatter(const Bytes& result, const Bytes& parts, DType dtype, Op op) = 0;
  // Both lists are indexed by rank. Empty entries are skipped.
  virtual void exchange(std::span<const Bytes> sends, std::span<const Bytes> receives) = 0;
  // Raises an Error if a transfer has failed since the last check.
  virtual void check_health() = 0;
  // Aborts the kernels that are waiting for other ranks. The ring cannot be used afterwards.
  virtual void break_off() noexcept = 0;
};

class DeviceLinks {
 public:
  using Event = std::shared_ptr<void>;

  // Records an event at the end of the thread's current stream.
  virtual Event record(Device device) = 0;
  virtual bool is_reached(const Event& event) = 0;
  // Gives this thread a stream of its own, which waits for the event.
  virtual void follow(const Event& event) = 0;

  // Raises an Error that says what is missing, unless the host has a device and a library for rings.
  virtual void require_rings() = 0;
  // Whether devices of this one's type can form a ring.
  virtual bool has_rings(Device device) const = 0;
  virtual bool ring_reduces(DType dtype, DeviceRing::Op op) const = 0;
  // All ranks must call this together. `share` overwrites every rank's bytes with those of rank 0.
  virtual std::unique_ptr<DeviceRing> connect(Device device, int rank, int size,
                                              FunctionRef<void(const Bytes&)> share) = 0;

 protected:
  ~DeviceLinks() = default;
};

}  // namespace taper::detail
