// Moves a collective's data between ranks, wherever the tensors are. A GPU's tensors are staged through host
// memory, unless the job's back end is NCCL or RCCL and that library supports the call. In both cases the
// handshake runs over the group's Communicator, so mismatches and timeouts are detected as on the CPU.
#pragma once

#include "core/device_links.h"
#include "distributed/job/job.h"

namespace taper::detail::cluster {

// Whether NCCL or RCCL will move this group's tensors on `device`, and apply `reduction` if one is given. The
// first GPU for which this is true becomes the group's GPU, and any other GPU then raises an Error.
bool uses_device_ring(Group& group, Device device, const std::optional<Reduction>& reduction);

// Orders a task's work on a device after the caller's work on it. It does nothing for the CPU.
class StreamHandoff {
 public:
  // Call this on the caller's thread, after queueing all the work that the task must wait for.
  explicit StreamHandoff(Device device);
  // Call this on the task's thread. `work` runs on a stream of its own, which has finished on return.
  void run(FunctionRef<void()> work) const;

 private:
  Device device_;
  DeviceLinks* links_;  // Null if the device has no streams.
  DeviceLinks::Event ready_;
};

// The data path from a task to the other members of its group, for bytes on `device`. Its calls block and
// work in place, as those of Communicator do.
class CollectiveChannel {
 public:
  CollectiveChannel(const Task& task, Device device) : task(task), device(device) {}

  // Without a root, this is an all-reduce.
  void reduce(const Bytes& bytes, const Reduction& reduction, std::optional<int> root) const;
  void broadcast(const Bytes& bytes, int root) const;
  // Sends to and receives from each member. Both lists are indexed by group rank, and this rank's entries are
  // ignored.
  void exchange(std::vector<Bytes> sends, std::vector<Bytes> receives) const;
  // Only for a GPU. `parts` holds one part of the size of `result` for each member.
  void reduce_scatter(const Bytes& result, const Bytes& parts, const Reduction& reduction) const;

  const Task& task;
  const Device device;

 private:
  // Calls `start` to queue work on the group's ring, which is connected on first use, and waits for that
  // work.
  void run_on_ring(FunctionRef<void(DeviceRing&)> start) const;
};

}  // namespace taper::detail::cluster
