#include "distributed/carrier.h"

#include <thread>

#include "core/device.h"
#include "distributed/flight/words.h"
#include "distributed/greeting.h"
#include "distributed/plugins.h"

namespace taper::detail::cluster {
namespace {

std::optional<DeviceRing::Op> ring_op(ReduceOp op) {
  return op == ReduceOp::sum       ? std::optional(DeviceRing::Op::sum)
         : op == ReduceOp::product ? std::optional(DeviceRing::Op::product)
         : op == ReduceOp::min     ? std::optional(DeviceRing::Op::min)
         : op == ReduceOp::max     ? std::optional(DeviceRing::Op::max)
                                   : std::nullopt;
}

// NCCL's kernels would wait for ever for a rank that has died. The sentinel minds the deadline.
void check_members(const Group& group) {
  Job& job = *group.job;
  const Lock lock(job.mutex);
  check(job.cause.empty(), "the job has failed");
  std::vector<int> dead;
  std::ranges::copy_if(group.ranks, std::back_inserter(dead), [&](int rank) {
    return job.gone.contains(rank) && !job.gone[rank].is_orderly &&
           Clock::now() > job.gone[rank].time + kLastWords;
  });
  check(dead.empty(), "{} {} gone, and {} not finished it", flight::name_ranks(dead),
        flight::verb(dead, "has", "have"), flight::verb(dead, "has", "have"));
}

}  // namespace

bool goes_by_ring(Group& group, Device device, const std::optional<Reduction>& reduction) {
  DeviceLinks* links = backend_of(device).links();
  if (!uses_rings(group.job->launch.backend_name) || !links || !links->has_rings(device)) return false;
  if (reduction &&
      !(ring_op(reduction->op) && links->ring_reduces(reduction->dtype, *ring_op(reduction->op))))
    return false;
  const Lock lock = group.job->lock();
  if (!group.ring_device) group.ring_device = device;
  check(group.ring_device == device,
        "this rank's GPU in the group is {}, but the tensor is on {}. Make a group for each",
        *group.ring_device, device);
  return true;
}

Handover::Handover(Device device)
    : device_(device),
      links_(backend_of(device).links()),
      ready_(links_ ? links_->record(device) : nullptr) {}

void Handover::run(FunctionRef<void()> work) const {
  if (links_) links_->follow(ready_);
  work();
  backend_of(device_).synchronize(device_);
}

void Carrier::on_ring(FunctionRef<void(DeviceRing&)> start) const {
  Group& group = *task.group;
  DeviceLinks& links = *backend_of(device).links();
  if (!group.ring) {
    group.ring = links.connect(device, group.rank, group.size(),
                               [&](const Bytes& id) { group.communicator->broadcast(id, 0); });
    leave_before_later_libraries();
  }
  try {
    start(*group.ring);
    const DeviceLinks::Event end = links.record(device);
    for (const auto began = Clock::now(); !links.is_reached(end);) {
      group.ring->check_health();
      check_members(group);
      std::this_thread::sleep_for(std::min<Clock::duration>((Clock::now() - began) / 16, kGlance));
    }
    group.ring->check_health();
  } catch (const std::exception&) {
    group.ring->break_off();
    throw;
  }
}

void Carrier::reduce(const Bytes& bytes, const Reduction& reduction, std::optional<int> root) const {
  Communicator& engine = *task.group->communicator;
  if (bytes.size == 0) return;
  if (has_host_memory(device))
    return root ? engine.reduce(bytes, reduction, *root) : engine.all_reduce(bytes, reduction);
  on_ring([&](DeviceRing& ring) { ring.reduce(bytes, reduction.dtype, *ring_op(reduction.op), root); });
}

void Carrier::broadcast(const Bytes& bytes, int root) const {
  if (bytes.size == 0) return;
  if (has_host_memory(device)) return task.group->communicator->broadcast(bytes, root);
  on_ring([&](DeviceRing& ring) { ring.broadcast(bytes, root); });
}

void Carrier::exchange(std::vector<Bytes> sends, std::vector<Bytes> receives) const {
  if (has_host_memory(device)) return cluster::exchange(task, sends, receives, "finished it");
  sends[task.group->rank] = receives[task.group->rank] = {};
  on_ring([&](DeviceRing& ring) { ring.exchange(sends, receives); });
}

void Carrier::reduce_scatter(const Bytes& result, const Bytes& parts, const Reduction& reduction) const {
  if (result.size == 0) return;
  on_ring(
      [&](DeviceRing& ring) { ring.reduce_scatter(result, parts, reduction.dtype, *ring_op(reduction.op)); });
}

}  // namespace taper::detail::cluster
