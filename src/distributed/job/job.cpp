// Runs a job's tasks, and waits for them.
#include "distributed/job/job.h"

#include "base/cancel.h"
#include "base/platform/process.h"
#include "core/dispatch/tracking.h"
#include "distributed/flight/common.h"
#include "distributed/job/signals.h"
#include "distributed/threads.h"

namespace taper::detail::cluster {
namespace {

using namespace flight;

// Each unfinished send or receive has a thread, so their number is limited.
constexpr size_t kMaxUnfinishedMessages = 10'000;

// Thrown to end a task without failing the job.
struct TaskDropped {};

// Runs the task's body on this thread, and records the outcome.
void run_task(const std::shared_ptr<Task>& task) {
  Job& job = *task->group->job;
  Lock lock(job.mutex);
  task->entry->set_state(FlightEntry::State::started);
  task->deadline = Clock::now() + task->timeout;
  lock.unlock();
  std::string cause;
  bool is_done = false;
  try {
    const NoGrad no_grad;
    task->body(*task);
    is_done = true;
  } catch (const TaskDropped&) {
    cause.clear();
  } catch (const Error& error) {
    cause = format("{} failed: {}", task->name(), error.what());
  } catch (const std::exception& error) {
    cause = format("{} failed in {}: {}", task->name(), job.launch.backend_name, error.what());
  }
  task->body = nullptr;  // Outside the lock, because freeing a tensor may wait for Python's GIL.
  lock.lock();
  task->entry->set_state(is_done ? FlightEntry::State::completed : FlightEntry::State::failed);
  task->is_done = is_done;
  if (!cause.empty()) job.report_failure(lock, cause);
  job.unfinished.erase(task);
  job.changed.notify_all();
}

// The loop of a group's worker thread. It ends when the job fails, or when the rank is leaving and the queue
// is empty.
void serve_work_queue(Group& group) {
  Job& job = *group.job;
  for (;;) {
    Lock lock(job.mutex);
    group.has_work.wait(lock, [&] { return !group.queue.empty() || job.is_leaving || !job.cause.empty(); });
    if (group.queue.empty() || !job.cause.empty()) return;
    const std::shared_ptr<Task> task = std::move(group.queue.front());
    group.queue.pop_front();
    lock.unlock();
    run_task(task);
  }
}

}  // namespace

int Group::group_rank_of(int job_rank) const {
  const auto found = std::ranges::lower_bound(ranks, job_rank);
  check(found != ranks.end() && *found == job_rank, "there is no rank {} in the group of {}", job_rank,
        format_ranks(ranks));
  return static_cast<int>(found - ranks.begin());
}

std::string Group::lost_connection_message(int peer, const std::exception& error) const {
  return format("the connection to rank {} is lost ({})", ranks[peer], error.what());
}

std::string Task::name() const {
  const std::string where = group_suffix(std::to_string(group->number), group->ranks);
  return entry->is_p2p ? format("{} with tag {}{}", entry->op, entry->tag, where)
                       : format("{} #{}{}", entry->op, entry->sequence, where);
}

void Task::await(std::vector<PendingTransfer> transfers, const char* pending_action) const {
  Job& job = *group->job;
  const auto is_finished = [&](const PendingTransfer& awaited, Milliseconds limit) {
    try {
      return awaited.transfer->wait(limit);
    } catch (const std::exception& error) {
      if (awaited.peer == Communicator::kAnyRank) throw;
      if (const Lock lock(job.mutex); job.is_leaving && entry->op == "recv") throw TaskDropped();
      fail("{}", group->lost_connection_message(awaited.peer, error));
    }
  };
  while (!transfers.empty()) {
    if (is_finished(transfers.back(), kPollInterval)) {
      transfers.pop_back();
      continue;
    }
    std::erase_if(transfers, [&](const PendingTransfer& awaited) { return is_finished(awaited, {}); });
    if (transfers.empty()) return;
    // Some transfers are slow, so check whether their peers can still finish them in time.
    const bool from_any_rank = transfers[0].peer == Communicator::kAnyRank;
    std::set<int> awaited;
    for (const PendingTransfer& each : transfers) {
      if (from_any_rank) {
        awaited.insert(group->ranks.begin(), group->ranks.end());
      } else {
        awaited.insert(group->ranks[each.peer]);
      }
    }
    awaited.erase(job.launch.rank);

    const Lock lock(job.mutex);
    const bool is_unmatched_receive = entry->op == "recv" && entry->message < 0;
    if (!job.cause.empty() || (job.is_leaving && is_unmatched_receive)) throw TaskDropped();
    const auto now = Clock::now();
    std::vector<int> exited;
    std::ranges::copy_if(awaited, std::back_inserter(exited), [&](int rank) {
      return job.departed.contains(rank) && now > job.departed[rank].time + kInFlightGracePeriod;
    });
    const bool can_finish = from_any_rank ? exited.size() < awaited.size() : exited.empty();
    const char* has = verb(exited, "has", "have");
    check(can_finish, "{} {} left or died, and {} not {}", format_ranks(exited), has, has, pending_action);
    const std::vector<int> late(awaited.begin(), awaited.end());
    check(now < deadline, "it timed out after {} s, as {} {} not {}", in_seconds(timeout), format_ranks(late),
          verb(late, "has", "have"), pending_action);
  }
}

Job::Job(Launch launched)
    : launch(std::move(launched)),
      process(platform::process_id()),
      recorder(launch.job, launch.backend_name, launch.rank, launch.size) {}

Lock Job::lock() {
  check(process == platform::process_id(),
        "this process was forked from a rank, and cannot take part in its job");
  return Lock(mutex);
}

void Job::check_health(Lock& lock) {
  while (!cause.empty() && error_message.empty() && threads > 0) wait_for_change(lock);
  check(error_message.empty(), "{}", error_message);
  check(!is_leaving, "the process group has been destroyed");
}

void Job::wait_for_change(Lock& lock) {
  changed.wait_for(lock, kPollInterval);
  lock.unlock();
  stop_if_cancelled();
  lock.lock();
}

void Job::report_failure(const Lock& /*lock*/, const std::string& why) {
  if (!cause.empty()) return;
  cause = why;
  reporter = launch.rank;
  for (const auto& group : groups) group->has_work.notify_all();
  SignalWatch::wake();
}

void Job::spawn(const Lock& /*lock*/, const char* name, std::function<void()> body) {
  start_thread(name, [job = groups[0]->job, body = std::move(body)]() mutable {
    // This thread-local is constructed first, and so destroyed last. The thread therefore stays counted until
    // its other thread-locals, which may wait for a GPU, are gone.
    thread_local const std::shared_ptr<void> kExitGuard(nullptr, [job](void* /*unused*/) {
      const Lock lock(job->mutex);
      --job->threads;
      job->changed.notify_all();
    });
    std::exchange(body, nullptr)();
  }).detach();
  ++threads;
}

std::string Job::dump(const std::string& reason) {
  const Lock one_at_a_time(dump_mutex_);
  Lock lock(mutex);
  std::vector<int> dead;
  std::vector<int> left;
  for (const auto& [rank, departure] : departed) (departure.is_orderly ? left : dead).push_back(rank);
  JsonObject header;
  header.add("reason", reason);
  if (reporter >= 0) header.add("reporter", reporter);
  header.encoded("dead", json_integers(dead));
  header.encoded("left", json_integers(left));
  header.encoded("silent", json_integers(unresponsive));
  const std::string text = recorder.dump(std::move(header));
  lock.unlock();
  recorder.write(text);
  return recorder.path();
}

distributed::Work submit(const std::shared_ptr<Group>& group, FlightEntry entry,
                         const distributed::Options& options, std::function<void(Task&)> body,
                         std::optional<Milliseconds> timeout) {
  Job& job = *group->job;
  const auto task = std::make_shared<Task>(Task{group, std::make_shared<FlightEntry>(std::move(entry)),
                                                std::move(body), timeout.value_or(group->timeout)});
  Lock lock = job.lock();
  // The job has failed, but its error message is not ready. An asynchronous call throws from wait() instead.
  if (!job.cause.empty() && job.error_message.empty() && options.async_op) return distributed::Work(task);
  job.check_health(lock);
  if (task->entry->is_p2p) {
    try {
      check(job.unfinished.size() < kMaxUnfinishedMessages, "more than {} sends and receives are unfinished",
            kMaxUnfinishedMessages);
      job.spawn(lock, "taper-message", [task] { run_task(task); });
    } catch (const Error& error) {
      // The peer may have seen the message already, so this fails the whole job.
      job.report_failure(lock, format("{} failed: {}", task->name(), error.what()));
    }
  } else {
    group->queue.push_back(task);
  }
  job.unfinished.insert(task);
  job.recorder.add(group->number, task->entry);
  lock.unlock();
  group->has_work.notify_one();
  const distributed::Work result(task);
  if (!options.async_op) result.wait();
  return result;
}

void start_group_worker(const std::shared_ptr<Group>& group) {
  Job& job = *group->job;
  const Lock lock(job.mutex);
  job.recorder.add_group(group->number, {group->ranks, group->rank, group->timeout});
  job.spawn(lock, "taper-group", [group] {
    serve_work_queue(*group);
    if (!group->ring) return;
    Lock job_lock(group->job->mutex);
    const bool has_failed = !group->job->cause.empty();
    job_lock.unlock();
    // Closing a ring in the normal way waits for the other ranks, which may have died.
    if (has_failed) group->ring->break_off();
  });
}

Milliseconds checked_timeout(Milliseconds timeout) {
  check(timeout > Milliseconds(0), "a time-out must be a millisecond or more, not {} s", in_seconds(timeout));
  return std::min<Milliseconds>(timeout, std::chrono::days(3650));
}

}  // namespace taper::detail::cluster

namespace taper::distributed {

using namespace detail;
using namespace detail::cluster;

void Work::wait(std::optional<Milliseconds> timeout) const {
  if (!task_) return;
  Job& job = *task_->group->job;
  const auto deadline = timeout ? Clock::now() + checked_timeout(*timeout) : Clock::time_point::max();
  Lock lock = job.lock();
  try {
    for (; !task_->is_done; job.wait_for_change(lock)) {
      if (!job.cause.empty() || !job.unfinished.contains(task_)) job.check_health(lock);
      if (Clock::now() >= deadline)
        fail("{} has not completed after a wait of {} s", task_->name(), in_seconds(*timeout));
    }
  } catch (...) {
    if (!lock) lock.lock();
    task_->is_abandoned = true;
    throw;
  }
}

bool Work::is_completed() const {
  if (!task_) return true;
  Job& job = *task_->group->job;
  const Lock lock = job.lock();
  return task_->is_done || !job.error_message.empty() ||
         (job.cause.empty() && !job.unfinished.contains(task_));
}

int Work::source_rank() const {
  if (!task_) return -1;
  check(task_->entry->op == "recv", "only a receive has a source rank, and this is a {}", task_->entry->op);
  wait();
  return task_->group->ranks[task_->entry->peer];
}

}  // namespace taper::distributed
