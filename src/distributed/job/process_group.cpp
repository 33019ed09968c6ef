// Joins a job, makes its process groups, and leaves the job.

#include <numeric>

#include "base/cancel.h"
#include "base/machine.h"
#include "base/platform/host.h"
#include "base/platform/process.h"
#include "distributed/collectives/handshake.h"
#include "distributed/flight/common.h"
#include "distributed/job/signals.h"
#include "distributed/plugins.h"
#include "distributed/rendezvous/stores.h"
#include "distributed/threads.h"

namespace taper::detail::cluster {
namespace {

// A process is one rank of one job at a time. This state is never destroyed, because a job's threads may
// outlive main().
struct ProcessState {
  std::mutex lifecycle_mutex;  // Held while a job is joined or left.
  std::mutex mutex;            // Guards `job`.
  std::shared_ptr<Job> job;
  int64_t id = 0;           // The id of the process that joined a job, which a forked child does not share.
  bool has_failed = false;  // A job of this process has failed.
};
ProcessState& process = *new ProcessState;

std::shared_ptr<Job> job_if_any() {
  const Lock lock(process.mutex);
  return process.job;
}

void leave_at_exit() {
  if (process.id != platform::process_id()) return;
  distributed::destroy_process_group();
  if (!process.has_failed) finish_transports();
}

std::shared_ptr<Communicator> connect(const Launch& launch, const std::string& name, const Group& group) {
  try {
    const platform::SignalsBlocked blocked;  // The transport's threads inherit the mask.
    return launch.transport->connect(
        {launch.job + "/" + name, group.ranks, group.rank, group.timeout, launch.store, launch.address});
  } catch (const std::logic_error& error) {
    fail("cannot connect the ranks with {}: {}", launch.backend_name, error.what());
  } catch (const std::runtime_error& error) {
    fail("cannot connect the ranks with {}: {}", launch.backend_name, error.what());
  }
}

// Adopts rank 0's name for the job. Ranks with the same host and CPU affinity then divide those CPUs among
// themselves.
void agree_on_name_and_cpus(Launch& launch, Communicator& world) {
  const SharedArray<FixedText<32>> name;
  name[0].set(launch.job.empty() ? new_job_name() : launch.job);
  world.broadcast(name.bytes(), 0);
  launch.job = name[0].get();

  // Each rank fills only its own element, so a bitwise or gathers them all.
  std::vector<uint64_t> cpu_sets(launch.size);
  cpu_sets[launch.rank] = std::hash<std::string>()(host_name() + platform::cpu_affinity_mask());
  world.all_reduce(
      {reinterpret_cast<std::byte*>(cpu_sets.data()), launch.size * int64_t{sizeof(uint64_t)}, nullptr},
      reduction_for(DType::uint64, ReduceOp::bor));
  share_cpus(static_cast<int>(std::ranges::count(cpu_sets, cpu_sets[launch.rank])));
}

// Finishes this rank's tasks, waits for the job's threads, and closes the connections.
void leave_job(Job& job) {
  Lock lock(job.mutex);
  for (const std::shared_ptr<Task>& task : job.unfinished) {
    if (task->is_abandoned && task->entry->op != "recv")
      job.report_failure(lock, format("it gave up waiting for {}", task->name()));
  }
  job.is_leaving = true;
  for (const auto& group : job.groups) group->has_work.notify_all();
  SignalWatch::wake();
  job.changed.wait(lock, [&] { return job.threads == 0 || !job.error_message.empty(); });
  process.has_failed = process.has_failed || !job.error_message.empty();
  // If a thread is stuck in the transport, everything that it may touch must stay alive.
  if (!job.changed.wait_for(lock, 10 * kPollInterval, [&] { return job.threads == 0; })) return;
  const std::vector<std::shared_ptr<Group>> groups = std::exchange(job.groups, {});
  const std::set<std::shared_ptr<Task>> unfinished = std::exchange(job.unfinished, {});
  lock.unlock();
  for (const std::shared_ptr<Task>& task : unfinished) task->body = nullptr;
  for (const auto& group : groups) {
    const Lock post_lock(group->post_mutex);
    group->queue.clear();
    group->communicator = nullptr;
  }
  // All ranks must close their rings in the same order, because closing waits for the other ranks. After a
  // failure the rings have been aborted already.
  for (const auto& group : groups) group->ring = nullptr;
  job.control = nullptr;
  job.launch.store = nullptr;
}

}  // namespace

std::shared_ptr<Job> current_job() {
  std::shared_ptr<Job> job = job_if_any();
  check(job != nullptr, "this process is not in a job. Call init_process_group() first");
  return job;
}

void register_leave_at_exit() { check(std::atexit(leave_at_exit) == 0, "out of memory"); }

void abandon_job(const std::string& why) {
  if (const std::shared_ptr<Job> job = job_if_any(); job && job->process == platform::process_id())
    job->report_failure(job->lock(), why);
}

}  // namespace taper::detail::cluster

namespace taper::distributed {

using namespace detail;
using namespace detail::cluster;

void init_process_group(const InitOptions& options) {
  const Lock lifecycle_lock(process.lifecycle_mutex);
  check(!is_initialized(), "this process is in a job already. Call destroy_process_group() first");
  InitOptions checked = options;
  checked.timeout = checked_timeout(options.timeout);
  process.id = platform::process_id();
  Launch launched = launch(checked, leave_at_exit);
  check(!process.has_failed || !launched.transport->launcher_rank(),
        "after a failed job, MPI needs new processes");

  const auto world = std::make_shared<Group>();
  world->ranks.resize(launched.size);
  std::iota(world->ranks.begin(), world->ranks.end(), 0);
  world->rank = launched.rank;
  world->timeout = checked.timeout;
  world->communicator = connect(launched, "0", *world);
  const std::shared_ptr<Communicator> control = connect(launched, "control", *world);
  try {
    agree_on_name_and_cpus(launched, *world->communicator);
  } catch (const std::exception& error) {
    fail("a rank was lost while the job started: {}", error.what());
  }
  const auto job = std::make_shared<Job>(std::move(launched));
  world->job = job;
  job->groups = {world};
  job->control = control;
  start_watchdog(job);
  start_group_worker(world);
  const Lock lock(process.mutex);
  process.job = job;
}

bool is_initialized() { return job_if_any() != nullptr; }

void destroy_process_group() {
  const Lock lifecycle_lock(process.lifecycle_mutex);
  Lock lock(process.mutex);
  const std::shared_ptr<Job> job = std::exchange(process.job, nullptr);
  lock.unlock();
  if (!job) return;
  // A forked process has none of the job's threads, and must not close the sockets that it shares.
  if (job->process != platform::process_id()) return;
  leave_job(*job);
  job->launch.server = nullptr;
}

std::shared_ptr<Group> ProcessGroup::group_() const {
  if (shared_) return shared_;
  const std::shared_ptr<Job> job = current_job();
  const Lock lock(job->mutex);
  check(!job->groups.empty(), "the process group has been destroyed");
  return job->groups[0];
}

int ProcessGroup::rank() const { return group_()->rank; }
int ProcessGroup::size() const { return group_()->size(); }
std::vector<int> ProcessGroup::ranks() const { return group_()->ranks; }
std::string ProcessGroup::name() const { return std::to_string(group_()->number); }
std::string ProcessGroup::backend() const { return group_()->job->launch.backend_name; }

ProcessGroup new_group(std::vector<int> ranks, std::optional<Milliseconds> timeout, Site site) {
  const std::shared_ptr<Group> world = ProcessGroup().group_();
  std::ranges::sort(ranks);
  check(!ranks.empty() && std::ranges::adjacent_find(ranks) == ranks.end(),
        "a group needs one rank or more, each of them once, not [{}]", join(ranks));
  for (const int rank : ranks) world->group_rank_of(rank);  // Refuses a rank that the job lacks.
  const auto group = std::make_shared<Group>();
  group->job = world->job;
  group->ranks = ranks;
  group->timeout = checked_timeout(timeout.value_or(world->timeout));
  if (std::ranges::binary_search(ranks, world->rank)) group->rank = group->group_rank_of(world->rank);

  FlightEntry entry("new_group", std::move(site));
  entry.detail = "of " + flight::format_ranks(ranks);
  // The handshake's text has a fixed size, so a long list is replaced by its hash.
  if (entry.detail.size() > 40)
    entry.detail =
        format("of {} ranks, with the hash {}", ranks.size(), std::hash<std::string>()(join(ranks)));
  submit(world, std::move(entry), {}, [group](Task& task) {
    Job& job = *group->job;
    handshake(task);
    Lock lock(job.mutex);
    group->number = static_cast<int>(job.groups.size());
    job.groups.push_back(group);
    lock.unlock();
    if (group->rank >= 0) {
      std::shared_ptr<Communicator> communicator = connect(job.launch, std::to_string(group->number), *group);
      lock.lock();
      group->communicator = std::move(communicator);
      lock.unlock();
      start_group_worker(group);
    }
    // Rank 0 may be serving the store, so it must not leave before the members have connected.
    handshake(task);
  });
  return ProcessGroup(group);
}

std::string dump_flight_recorder() {
  const std::shared_ptr<Job> job = current_job();
  job->lock();  // Refuses a forked process.
  return job->dump("a request");
}

}  // namespace taper::distributed
