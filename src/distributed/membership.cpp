// Joining a job, making its groups, and leaving it.

#include <numeric>

#include "base/cancel.h"
#include "base/machine.h"
#include "base/platform/host.h"
#include "base/platform/process.h"
#include "distributed/flight/words.h"
#include "distributed/greeting.h"
#include "distributed/plugins.h"
#include "distributed/signals.h"
#include "distributed/stores.h"
#include "distributed/threads.h"

namespace taper::detail::cluster {
namespace {

// A process is one rank of one job at a time. These are never destroyed, as a job's threads may outlive
// main().
struct Process {
  std::mutex changing;  // Held while a job is joined or left.
  std::mutex mutex;
  std::shared_ptr<Job> job;
  int64_t id = 0;  // Of the process that has joined one.
  bool has_failed = false;
};
Process& process = *new Process;

std::shared_ptr<Job> job_if_any() {
  const Lock lock(process.mutex);
  return process.job;
}

void leave_at_exit() {
  if (process.id != platform::process_id()) return;
  distributed::destroy_process_group();
  if (!process.has_failed) finish_backends();
}

std::shared_ptr<Communicator> connect(const Launch& launch, const std::string& name, const Group& group) {
  try {
    const platform::SignalsBlocked for_its_threads;
    return launch.backend->connect(
        {launch.job + "/" + name, group.ranks, group.rank, group.timeout, launch.store, launch.address});
  } catch (const std::logic_error& error) {
    fail("cannot connect the ranks with {}: {}", launch.backend_name, error.what());
  } catch (const std::runtime_error& error) {
    fail("cannot connect the ranks with {}: {}", launch.backend_name, error.what());
  }
}

// Takes rank 0's name for the job, and shares the cores with the ranks that have the same ones.
void introduce(Launch& launch, Communicator& world) {
  const Shared<FixedText<32>> name;
  name[0].set(launch.job.empty() ? new_job_name() : launch.job);
  world.broadcast(name.bytes(), 0);
  launch.job = name[0].get();

  std::vector<uint64_t> seats(launch.size);
  seats[launch.rank] = std::hash<std::string>()(host_name() + platform::cpu_affinity_mask());
  world.all_reduce(
      {reinterpret_cast<std::byte*>(seats.data()), launch.size * int64_t{sizeof(uint64_t)}, nullptr},
      reduction_for(DType::uint64, ReduceOp::bor));
  share_cpus(static_cast<int>(std::ranges::count(seats, seats[launch.rank])));
}

void leave(Job& job) {
  Lock lock(job.mutex);
  for (const std::shared_ptr<Task>& task : job.unfinished) {
    if (task->is_forsaken && task->entry->op != "recv")
      job.raise_alarm(lock, format("it gave up waiting for {}", task->name()));
  }
  job.is_leaving = true;
  for (const auto& group : job.groups) group->has_work.notify_all();
  SignalWatch::wake();
  job.changed.wait(lock, [&] { return job.threads == 0 || !job.verdict.empty(); });
  process.has_failed = process.has_failed || !job.verdict.empty();
  // A thread that is stuck in the engine keeps all that it may touch.
  if (!job.changed.wait_for(lock, 10 * kGlance, [&] { return job.threads == 0; })) return;
  const std::vector<std::shared_ptr<Group>> groups = std::exchange(job.groups, {});
  const std::set<std::shared_ptr<Task>> unfinished = std::exchange(job.unfinished, {});
  lock.unlock();
  for (const std::shared_ptr<Task>& task : unfinished) task->body = nullptr;
  for (const auto& group : groups) {
    const Lock posting(group->posting);
    group->queue.clear();
    group->communicator = nullptr;
  }
  // One rank's order must be every rank's, as each waits for the others. After a failure they are closed
  // already.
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

void leave_before_later_libraries() { check(std::atexit(leave_at_exit) == 0, "out of memory"); }

void abandon_job(const std::string& why) {
  if (const std::shared_ptr<Job> job = job_if_any(); job && job->process == platform::process_id())
    job->raise_alarm(job->lock(), why);
}

}  // namespace taper::detail::cluster

namespace taper::distributed {

using namespace detail;
using namespace detail::cluster;

void init_process_group(const InitOptions& options) {
  const Lock changing(process.changing);
  check(!is_initialized(), "this process is in a job already. Call destroy_process_group() first");
  InitOptions checked = options;
  checked.timeout = checked_timeout(options.timeout);
  process.id = platform::process_id();
  Launch launched = launch(checked, leave_at_exit);
  check(!process.has_failed || !launched.backend->place(), "after a failed job, MPI needs new processes");

  const auto world = std::make_shared<Group>();
  world->ranks.resize(launched.size);
  std::iota(world->ranks.begin(), world->ranks.end(), 0);
  world->rank = launched.rank;
  world->timeout = checked.timeout;
  world->communicator = connect(launched, "0", *world);
  const std::shared_ptr<Communicator> control = connect(launched, "control", *world);
  try {
    introduce(launched, *world->communicator);
  } catch (const std::exception& error) {
    fail("a rank was lost while the job started: {}", error.what());
  }
  const auto job = std::make_shared<Job>(std::move(launched));
  world->job = job;
  job->groups = {world};
  job->control = control;
  start_sentinel(job);
  open_group(world);
  const Lock lock(process.mutex);
  process.job = job;
}

bool is_initialized() { return job_if_any() != nullptr; }

void destroy_process_group() {
  const Lock changing(process.changing);
  Lock lock(process.mutex);
  const std::shared_ptr<Job> job = std::exchange(process.job, nullptr);
  lock.unlock();
  if (!job) return;
  // A forked process has none of the threads, and shares the sockets.
  if (job->process != platform::process_id()) return;
  leave(*job);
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
        "a group needs ranks, each of them once, not [{}]", join(ranks));
  for (const int rank : ranks) world->place_of(rank);
  const auto group = std::make_shared<Group>();
  group->job = world->job;
  group->ranks = ranks;
  group->timeout = checked_timeout(timeout.value_or(world->timeout));
  if (std::ranges::binary_search(ranks, world->rank)) group->rank = group->place_of(world->rank);

  Entry entry("new_group", std::move(site));
  entry.detail = "of " + flight::name_ranks(ranks);
  if (entry.detail.size() > 40)
    entry.detail =
        format("of {} ranks, with the hash {}", ranks.size(), std::hash<std::string>()(join(ranks)));
  submit(world, std::move(entry), {}, [group](Task& task) {
    Job& job = *group->job;
    greet(task);
    Lock lock(job.mutex);
    group->number = static_cast<int>(job.groups.size());
    job.groups.push_back(group);
    lock.unlock();
    if (group->rank >= 0) {
      std::shared_ptr<Communicator> communicator = connect(job.launch, std::to_string(group->number), *group);
      lock.lock();
      group->communicator = std::move(communicator);
      lock.unlock();
      open_group(group);
    }
    greet(task);  // Rank 0 may have the store, so it must stay until the members have connected.
  });
  return ProcessGroup(group);
}

std::string dump_flight_recorder() {
  const std::shared_ptr<Job> job = current_job();
  job->lock();
  return job->dump("a request");
}

}  // namespace taper::distributed
