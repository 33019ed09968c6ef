#include "distributed/collectives/channel.h"

#include <thread>

#include "core/device.h"
#include "distributed/collectives/handshake.h"
#include "distributed/flight/common.h"
#include "distributed/plugins.h"

namespace taper::detail::cluster {
namespace {

std::optional<DeviceRing::Op> ring_op(ReduceOp op) {
  switch (op) {
    case ReduceOp::sum:
      return DeviceRing::Op::sum;
    case ReduceOp::product:
      return DeviceRing::Op::product;
    case ReduceOp::min:
      return DeviceRing::Op::min;
    case ReduceOp::max:
      return DeviceRing::Op::max;
    default:
      return std::nullopt;
  }
}

// Throws if the job has failed or a member has died, since NCCL's kernels would wait for that member for
// ever. The watchdog enforces the timeout.
void check_members_alive(const Group& group) {
  Job& job = *group.job;
  const Lock lock(job.mutex);
  check(job.cause.empty(), "the job has failed");
  std::vector<int> dead;
  std::ranges::copy_if(group.ranks, std::back_inserter(dead), [&](int rank) {
    return job.departed.contains(rank) && !job.departed[rank].is_orderly &&
           Clock::now() > job.departed[rank].time + kInFlightGracePeriod;
  });
  const char* has = flight::verb(dead, "has", "have");
  check(dead.empty(), "{} {} left or died, and {} not finished it", flight::format_ranks(dead), has, has);
}

}  // namespace

bool uses_device_ring(Group& group, Device device, const std::optional<Reduction>& reduction) {
  DeviceLinks* links = backend_of(device).links();
  if (!is_ring_backend(group.job->launch.backend_name) || !links || !links->has_rings(device)) return false;
  if (reduction) {
    const std::optional<DeviceRing::Op> op = ring_op(reduction->op);
    if (!op || !links->ring_reduces(reduction->dtype, *op)) return false;
  }
  const Lock lock = group.job->lock();
  if (!group.ring_device) group.ring_device = device;
  check(group.ring_device == device,
        "this rank's GPU in the group is {}, but the tensor is on {}. Make a group for each GPU",
        *group.ring_device, device);
  return true;
}

StreamHandoff::StreamHandoff(Device device)
    : device_(device),
      links_(backend_of(device).links()),
      ready_(links_ ? links_->record(device) : nullptr) {}

void StreamHandoff::run(FunctionRef<void()> work) const {
  if (links_) links_->follow(ready_);
  work();
  backend_of(device_).synchronize(device_);
}

void CollectiveChannel::run_on_ring(FunctionRef<void(DeviceRing&)> start) const {
  Group& group = *task.group;
  DeviceLinks& links = *backend_of(device).links();
  if (!group.ring) {
    group.ring = links.connect(device, group.rank, group.size(),
                               [&](const Bytes& id) { group.communicator->broadcast(id, 0); });
    register_leave_at_exit();
  }
  try {
    start(*group.ring);
    const DeviceLinks::Event end = links.record(device);
    for (const auto began = Clock::now(); !links.is_reached(end);) {
      group.ring->check_health();
      check_members_alive(group);
      // Back off in proportion to the time waited, so that polling adds little to a short collective.
      std::this_thread::sleep_for(std::min<Clock::duration>((Clock::now() - began) / 16, kPollInterval));
    }
    group.ring->check_health();
  } catch (const std::exception&) {
    group.ring->break_off();
    throw;
  }
}

void CollectiveChannel::reduce(const Bytes& bytes, const Reduction& reduction,
                               std::optional<int> root) const {
  Communicator& communicator = *task.group->communicator;
  if (bytes.size == 0) return;
  if (has_host_memory(device))
    return root ? communicator.reduce(bytes, reduction, *root) : communicator.all_reduce(bytes, reduction);
  run_on_ring([&](DeviceRing& ring) { ring.reduce(bytes, reduction.dtype, *ring_op(reduction.op), root); });
}

void CollectiveChannel::broadcast(const Bytes& bytes, int root) const {
  if (bytes.size == 0) return;
  if (has_host_memory(device)) return task.group->communicator->broadcast(bytes, root);
  run_on_ring([&](DeviceRing& ring) { ring.broadcast(bytes, root); });
}

void CollectiveChannel::exchange(std::vector<Bytes> sends, std::vector<Bytes> receives) const {
  if (has_host_memory(device)) return cluster::exchange(task, sends, receives, "finished it");
  sends[task.group->rank] = {};
  receives[task.group->rank] = {};
  run_on_ring([&](DeviceRing& ring) { ring.exchange(sends, receives); });
}

void CollectiveChannel::reduce_scatter(const Bytes& result, const Bytes& parts,
                                       const Reduction& reduction) const {
  if (result.size == 0) return;
  run_on_ring(
      [&](DeviceRing& ring) { ring.reduce_scatter(result, parts, reduction.dtype, *ring_op(reduction.op)); });
}

}  // namespace taper::detail::cluster
