// Tensors on a GPU. They travel through the CPU's memory, unless the job's back end is NCCL or RCCL and that
// can do the work. Either way the group's engine carries the greetings, so disagreements and time-outs are
// found as they are for the CPU.
#pragma once

#include "core/device_links.h"
#include "distributed/job.h"

namespace taper::detail::cluster {

// Whether NCCL or RCCL carries this group's tensors on that device, for that reduction if there is one. The
// first GPU that it says yes to is the group's, and another is an Error.
bool goes_by_ring(Group& group, Device device, const std::optional<Reduction>& reduction);

// Passes a device's tensors from the caller to a task. For the CPU it does nothing.
class Handover {
 public:
  // On the caller's thread, after all that the task is to wait for.
  explicit Handover(Device device);
  // On the task's. `work` gets a stream of its own, and that has finished when this returns.
  void run(FunctionRef<void()> work) const;

 private:
  Device device_;
  DeviceLinks* links_;  // Null if the device has no streams.
  DeviceLinks::Event ready_;
};

// A task's way to the other members, for bytes on `device`. Its calls block, and work as Communicator's.
class Carrier {
 public:
  Carrier(const Task& task, Device device) : task(task), device(device) {}

  void reduce(const Bytes& bytes, const Reduction& reduction, std::optional<int> root) const;
  void broadcast(const Bytes& bytes, int root) const;
  // By member, but for this rank's own.
  void exchange(std::vector<Bytes> sends, std::vector<Bytes> receives) const;
  // Only on a GPU.
  void reduce_scatter(const Bytes& result, const Bytes& parts, const Reduction& reduction) const;

  const Task& task;
  const Device device;

 private:
  void on_ring(FunctionRef<void(DeviceRing&)> start) const;
};

}  // namespace taper::detail::cluster
