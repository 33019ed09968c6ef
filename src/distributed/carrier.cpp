#include "distributed/carrier.h"

#include <thread>

#include "core/device.h"
#include "distributed/flight/words.h"
#include "distributed/greeting.h"
#include "distributed/plugins.h"

namespace taper::detail::cluster {
namespace {

std::optional<GpuRing::Op> ring_op(ReduceOp op) {
  return op == ReduceOp::sum       ? std::optional(GpuRing::Op::sum)
         : op == ReduceOp::product ? std::optional(GpuRing::Op::product)
         : op == ReduceOp::min     ? std::optional(GpuRing::Op::min)
         : op == ReduceOp::max     ? std::optional(GpuRing::Op::max)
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
  if (!uses_rings(group.job->launch.backend_name) ||
      (device.type() != Device::Type::cuda && device.type() != Device::Type::hip))
    return false;
  if (reduction &&
      !(ring_op(reduction->op) && gpu_links().ring_reduces(reduction->dtype, *ring_op(reduction->op))))
    return false;
  const Lock lock = group.job->lock();
  if (!group.gpu.is_gpu()) group.gpu = device;
  check(group.gpu == device,
        "this rank's GPU in the group is {}, but the tensor is on {}. Make a group for each", group.gpu,
        device);
  return true;
}

Handover::Handover(Device device)
    : device_(device), ready_(device.is_gpu() ? gpu_links().record(device) : nullptr) {}

void Handover::run(FunctionRef<void()> work) const {
  if (ready_) gpu_links().follow(ready_);
  work();
  if (ready_) accelerator()->synchronize(device_);
}

void Carrier::on_ring(FunctionRef<void(GpuRing&)> start) const {
  Group& group = *task.group;
  if (!group.ring) {
    group.ring = gpu_links().connect(device, group.rank, group.size(),
                                     [&](const Bytes& id) { group.communicator->broadcast(id, 0); });
    leave_before_later_libraries();
  }
  try {
    start(*group.ring);
    const GpuLinks::Event end = gpu_links().record(device);
    for (const auto began = Clock::now(); !gpu_links().is_reached(end);) {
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
  if (!device.is_gpu())
    return root ? engine.reduce(bytes, reduction, *root) : engine.all_reduce(bytes, reduction);
  on_ring([&](GpuRing& ring) { ring.reduce(bytes, reduction.dtype, *ring_op(reduction.op), root); });
}

void Carrier::broadcast(const Bytes& bytes, int root) const {
  if (bytes.size == 0) return;
  if (!device.is_gpu()) return task.group->communicator->broadcast(bytes, root);
  on_ring([&](GpuRing& ring) { ring.broadcast(bytes, root); });
}

void Carrier::exchange(std::vector<Bytes> sends, std::vector<Bytes> receives) const {
  if (!device.is_gpu()) return cluster::exchange(task, sends, receives, "finished it");
  sends[task.group->rank] = receives[task.group->rank] = {};
  on_ring([&](GpuRing& ring) { ring.exchange(sends, receives); });
}

void Carrier::reduce_scatter(const Bytes& result, const Bytes& parts, const Reduction& reduction) const {
  if (result.size == 0) return;
  on_ring(
      [&](GpuRing& ring) { ring.reduce_scatter(result, parts, reduction.dtype, *ring_op(reduction.op)); });
}

}  // namespace taper::detail::cluster
