// The thread that watches a job: its deadlines, its other ranks and the process's signals.
#include "distributed/flight/words.h"
#include "distributed/job.h"
#include "distributed/signals.h"

namespace taper::detail::cluster {
namespace {

using namespace flight;

constexpr auto kRollCall = std::chrono::seconds(1);
// A task that waits for transfers reports its own time-out, and with more to say.
constexpr auto kGrace = 6 * kGlance;

// Each rank sends each other one, when it leaves or when the job fails.
struct Note {
  int32_t reporter;  // Of the cause, or -1 from a rank that leaves.
  FixedText<1020> cause;
};

using Transfers = std::map<int, std::unique_ptr<Transfer>>;  // By rank.

class Sentinel {
 public:
  explicit Sentinel(Job& job) : job_(job), notes_(job.launch.size) {
    for (int rank = 0; rank < job.launch.size; ++rank) {
      if (rank != job.launch.rank) unheard_[rank] = job.control->receive(notes_.bytes(rank), rank, 0);
    }
  }

  void run() {
    while (look()) attend(kGlance, false);
    Lock lock(job_.mutex);
    const Shared<Note> note;
    const std::string cause = job_.cause;
    note[0].reporter = job_.reporter;
    note[0].cause.set(cause);
    lock.unlock();
    Transfers sends = send_to_all(note);  // First, so that a slow disk is not taken for silence.
    if (!cause.empty()) dump(cause);
    call_roll(std::move(sends), !cause.empty());
    if (!cause.empty()) give_verdict(cause);
  }

 private:
  // The dump of a failure is not replaced by that of a signal.
  void attend(Milliseconds limit, bool has_failed) {
    signals_.attend(static_cast<int>(limit.count()), [&](const char* signal) {
      if (!has_failed) dump(signal);
    });
  }

  void dump(const std::string& reason) {
    try {
      job_.dump(reason);
      advice_ = format("To see where each rank stood, run: taper flight {}", job_.recorder.all_paths());
    } catch (const std::exception& error) {
      advice_ = format("The flight recorder could not be dumped: {}", error.what());
    }
  }

  void listen() {
    std::erase_if(unheard_, [&](const auto& each) {
      const auto& [rank, transfer] = each;
      bool is_alive = true;
      try {
        if (!transfer->wait({})) return false;
      } catch (const std::exception&) {
        is_alive = false;
      }
      const Lock lock(job_.mutex);
      if (!is_alive || notes_[rank].reporter < 0) {
        job_.gone[rank] = {Clock::now(), is_alive};
      } else if (job_.cause.empty()) {
        job_.raise_alarm(lock, notes_[rank].cause.get());
        job_.reporter = notes_[rank].reporter;
      }
      return true;
    });
  }

  // Whether there is more to watch.
  bool look() {
    listen();
    const Lock lock(job_.mutex);
    for (const std::shared_ptr<Task>& task : job_.unfinished) {
      if (Clock::now() - kGrace > task->deadline)
        job_.raise_alarm(
            lock, format("{} failed: it timed out after {} s", task->name(), in_seconds(task->timeout)));
    }
    return job_.cause.empty() && !(job_.is_leaving && job_.unfinished.empty());
  }

  Transfers send_to_all(const Shared<Note>& note) const {
    Transfers sends;
    for (int rank = 0; rank < job_.launch.size; ++rank) {
      try {
        if (rank != job_.launch.rank && !job_.gone.contains(rank))  // Only this thread changes `gone`.
          sends[rank] = job_.control->send(note.bytes(), rank, 0);
      } catch (const std::exception&) {
        continue;  // listen() finds that it has died.
      }
    }
    return sends;
  }

  void call_roll(Transfers sends, bool has_failed) {
    const auto is_over = [&](const auto& send) {
      try {
        return job_.gone.contains(send.first) || send.second->wait({});
      } catch (const std::exception&) {
        return true;
      }
    };
    for (const auto end = Clock::now() + kRollCall; Clock::now() < end; attend(Milliseconds(2), has_failed)) {
      listen();
      std::erase_if(sends, is_over);
      if (sends.empty() && (unheard_.empty() || !has_failed)) break;
    }
  }

  void give_verdict(const std::string& cause) {
    Lock lock(job_.mutex);
    std::vector<int> dead;
    std::vector<int> left;
    for (const auto& [rank, transfer] : unheard_) job_.silent.push_back(rank);
    for (const auto& [rank, departure] : job_.gone) (departure.is_orderly ? left : dead).push_back(rank);
    std::string facts;
    const auto add = [&](const std::vector<int>& ranks, const char* one, const char* several) {
      if (!ranks.empty())
        facts += format("{} {}. ", capitalized(name_ranks(ranks)), verb(ranks, one, several));
    };
    add(dead, "has died", "have died");
    add(left, "has left the job", "have left the job");
    add(job_.silent, "does not answer: it is stopped, dead or cut off",
        "do not answer: they are stopped, dead or cut off");
    const std::string reporter =
        job_.reporter == job_.launch.rank ? "" : format("on rank {}, ", job_.reporter);
    std::vector<std::shared_ptr<Communicator>> communicators;
    for (const auto& group : job_.groups) communicators.push_back(group->communicator);
    lock.unlock();
    if (!facts.empty()) dump(cause);
    for (const auto& communicator : communicators) {
      if (communicator) communicator->break_off();
    }
    lock.lock();
    job_.verdict = format("{}{}. {}{}", reporter, cause, facts, advice_);
    job_.changed.notify_all();
  }

  Job& job_;
  Shared<Note> notes_;
  Transfers unheard_;
  SignalWatch signals_;
  std::string advice_;
};

}  // namespace

void start_sentinel(const std::shared_ptr<Job>& job) {
  auto sentinel = std::make_shared<Sentinel>(*job);
  job->spawn(Lock(job->mutex), "taper-sentinel", [own = std::move(sentinel)] { own->run(); });
}

}  // namespace taper::detail::cluster
