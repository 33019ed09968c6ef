// Running a job's tasks, and waiting for them.
#include "distributed/job.h"

#include "base/cancel.h"
#include "base/platform/process.h"
#include "core/dispatch/tracking.h"
#include "distributed/flight/words.h"
#include "distributed/signals.h"
#include "distributed/threads.h"

namespace taper::detail::cluster {
namespace {

using namespace flight;

constexpr size_t kMostMessages = 10'000;

// Ends a task without an alarm.
struct Dropped {};

void run(const std::shared_ptr<Task>& task) {
  Job& job = *task->group->job;
  Lock lock(job.mutex);
  task->entry->move_to(Entry::State::started);
  task->deadline = Clock::now() + task->timeout;
  lock.unlock();
  std::string cause;
  bool is_done = false;
  try {
    const NoGrad no_grad;
    task->body(*task);
    is_done = true;
  } catch (const Dropped&) {
    cause.clear();
  } catch (const Error& error) {
    cause = format("{} failed: {}", task->name(), error.what());
  } catch (const std::exception& error) {
    cause = format("{} failed in {}: {}", task->name(), job.launch.backend_name, error.what());
  }
  task->body = nullptr;  // Without the lock, as freeing a tensor may wait for an interpreter.
  lock.lock();
  task->entry->move_to(is_done ? Entry::State::completed : Entry::State::failed);
  task->is_done = is_done;
  if (!cause.empty()) job.raise_alarm(lock, cause);
  job.unfinished.erase(task);
  job.changed.notify_all();
}

void work(Group& group) {
  Job& job = *group.job;
  for (;;) {
    Lock lock(job.mutex);
    group.has_work.wait(lock, [&] { return !group.queue.empty() || job.is_leaving || !job.cause.empty(); });
    if (group.queue.empty() || !job.cause.empty()) return;
    const std::shared_ptr<Task> task = std::move(group.queue.front());
    group.queue.pop_front();
    lock.unlock();
    run(task);
  }
}

}  // namespace

int Group::place_of(int job_rank) const {
  const auto found = std::ranges::lower_bound(ranks, job_rank);
  check(found != ranks.end() && *found == job_rank, "there is no rank {} in the group of {}", job_rank,
        name_ranks(ranks));
  return static_cast<int>(found - ranks.begin());
}

std::string Group::lost_connection(int peer, const std::exception& error) const {
  return format("the connection to rank {} is lost ({})", ranks[peer], error.what());
}

std::string Task::name() const {
  const std::string where = in_group(std::to_string(group->number), group->ranks);
  return entry->is_p2p ? format("{} with tag {}{}", entry->op, entry->tag, where)
                       : format("{} #{}{}", entry->op, entry->sequence, where);
}

void Task::await(std::vector<Awaited> transfers, const char* lack) const {
  Job& job = *group->job;
  const auto is_finished = [&](const Awaited& awaited, Milliseconds limit) {
    try {
      return awaited.transfer->wait(limit);
    } catch (const std::exception& error) {
      if (awaited.peer == Communicator::kAnyRank) throw;
      if (const Lock lock(job.mutex); job.is_leaving && entry->op == "recv") throw Dropped();
      fail("{}", group->lost_connection(awaited.peer, error));
    }
  };
  while (!transfers.empty()) {
    if (is_finished(transfers.back(), kGlance)) {
      transfers.pop_back();
      continue;
    }
    std::erase_if(transfers, [&](const Awaited& awaited) { return is_finished(awaited, {}); });
    if (transfers.empty()) return;
    const bool takes_any = transfers[0].peer == Communicator::kAnyRank;
    std::set<int> awaited;
    for (const Awaited& each : transfers)
      takes_any ? awaited.insert(group->ranks.begin(), group->ranks.end())
                : void(awaited.insert(group->ranks[each.peer]));
    awaited.erase(job.launch.rank);

    const Lock lock(job.mutex);
    if (!job.cause.empty() || (job.is_leaving && entry->op == "recv" && entry->message < 0)) throw Dropped();
    const auto now = Clock::now();
    std::vector<int> late;
    std::ranges::copy_if(awaited, std::back_inserter(late), [&](int rank) {
      return job.gone.contains(rank) && now > job.gone[rank].time + kLastWords;
    });
    check(takes_any ? late.size() < awaited.size() : late.empty(), "{} {} gone, and {} not {}",
          name_ranks(late), verb(late, "has", "have"), verb(late, "has", "have"), lack);
    late.assign(awaited.begin(), awaited.end());
    check(now < deadline, "it timed out after {} s, as {} {} not {}", in_seconds(timeout), name_ranks(late),
          verb(late, "has", "have"), lack);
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
  while (!cause.empty() && verdict.empty() && threads > 0) glance(lock);
  check(verdict.empty(), "{}", verdict);
  check(!is_leaving, "the process group has been destroyed");
}

void Job::glance(Lock& lock) {
  changed.wait_for(lock, kGlance);
  lock.unlock();
  stop_if_cancelled();
  lock.lock();
}

void Job::raise_alarm(const Lock& /*lock*/, const std::string& why) {
  if (!cause.empty()) return;
  cause = why;
  reporter = launch.rank;
  for (const auto& group : groups) group->has_work.notify_all();
  SignalWatch::wake();
}

void Job::spawn(const Lock& /*lock*/, const char* name, std::function<void()> body) {
  start_thread(name, [job = groups[0]->job, body = std::move(body)]() mutable {
    // The first of the thread's own objects is the last to go, after those that may still wait for a GPU.
    thread_local const std::shared_ptr<void> kFarewell(nullptr, [job](void* /*unused*/) {
      const Lock lock(job->mutex);
      --job->threads;
      job->changed.notify_all();
    });
    std::exchange(body, nullptr)();
  }).detach();
  ++threads;
}

std::string Job::dump(const std::string& reason) {
  const Lock one_at_a_time(dumping_);
  Lock lock(mutex);
  std::array<std::vector<int>, 2> departed;
  for (const auto& [rank, departure] : gone) departed[departure.is_orderly ? 1 : 0].push_back(rank);
  JsonObject facts;
  facts.add("reason", reason);
  if (reporter >= 0) facts.add("reporter", reporter);
  for (const auto& [name, ranks] :
       {std::pair("dead", &departed[0]), {"left", &departed[1]}, {"silent", &silent}})
    facts.encoded(name, json_integers(*ranks));
  const std::string text = recorder.dump(std::move(facts));
  lock.unlock();
  recorder.write(text);
  return recorder.path();
}

distributed::Work submit(const std::shared_ptr<Group>& group, Entry entry,
                         const distributed::Options& options, std::function<void(Task&)> body,
                         std::optional<Milliseconds> timeout) {
  Job& job = *group->job;
  const auto task = std::make_shared<Task>(Task{group, std::make_shared<Entry>(std::move(entry)),
                                                std::move(body), timeout.value_or(group->timeout)});
  Lock lock = job.lock();
  if (!job.cause.empty() && job.verdict.empty() && options.async_op) return distributed::Work(task);
  job.check_health(lock);
  if (task->entry->is_p2p) {
    try {
      check(job.unfinished.size() < kMostMessages, "more than {} are unfinished", kMostMessages);
      job.spawn(lock, "taper-message", [task] { run(task); });
    } catch (const Error& error) {  // Its peer may have seen it already.
      job.raise_alarm(lock, format("{} failed: {}", task->name(), error.what()));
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

void open_group(const std::shared_ptr<Group>& group) {
  Job& job = *group->job;
  const Lock lock(job.mutex);
  job.recorder.add_group(group->number, {group->ranks, group->rank, group->timeout});
  job.spawn(lock, "taper-group", [group] {
    work(*group);
    if (!group->ring) return;
    Lock job_lock(group->job->mutex);
    const bool has_failed = !group->job->cause.empty();
    job_lock.unlock();
    // An orderly close of a ring would wait for the other ranks, which may be gone.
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
    for (; !task_->is_done; job.glance(lock)) {
      if (!job.cause.empty() || !job.unfinished.contains(task_)) job.check_health(lock);
      if (Clock::now() >= deadline)
        fail("{} has not completed after a wait of {} s", task_->name(), in_seconds(*timeout));
    }
  } catch (...) {
    if (!lock) lock.lock();
    task_->is_forsaken = true;
    throw;
  }
}

bool Work::is_completed() const {
  if (!task_) return true;
  Job& job = *task_->group->job;
  const Lock lock = job.lock();
  return task_->is_done || !job.verdict.empty() || (job.cause.empty() && !job.unfinished.contains(task_));
}

int Work::source_rank() const {
  if (!task_) return -1;
  check(task_->entry->op == "recv", "only a receive has a source rank, and this is a {}", task_->entry->op);
  wait();
  return task_->group->ranks[task_->entry->peer];
}

}  // namespace taper::distributed
