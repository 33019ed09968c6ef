// The watchdog thread, which checks the deadlines of tasks, listens to the other ranks' watchdogs and handles
// signals.
#include "distributed/flight/common.h"
#include "distributed/job/job.h"
#include "distributed/job/signals.h"

namespace taper::detail::cluster {
namespace {

using namespace flight;

// How long to wait for the other ranks' final messages.
constexpr auto kReplyTimeout = std::chrono::seconds(1);
// A task that is waiting for transfers reports its own timeout, and can name the late ranks. The watchdog
// allows it this long to do so.
constexpr auto kDeadlineGrace = 6 * kPollInterval;

// Each rank sends this once to each other rank, when it leaves or when the job fails.
struct FinalMessage {
  int32_t reporter;  // The rank that detected the failure, or -1 if the sender is leaving normally.
  FixedText<1020> cause;
};

using Transfers = std::map<int, std::unique_ptr<Transfer>>;  // By rank.

class Watchdog {
 public:
  explicit Watchdog(Job& job) : job_(job), messages_(job.launch.size) {
    for (int rank = 0; rank < job.launch.size; ++rank) {
      if (rank != job.launch.rank)
        pending_receives_[rank] = job.control->receive(messages_.bytes(rank), rank, 0);
    }
  }

  void run() {
    while (check_job()) handle_signals(kPollInterval, false);
    Lock lock(job_.mutex);
    const SharedArray<FinalMessage> message;
    const std::string cause = job_.cause;
    message[0].reporter = job_.reporter;
    message[0].cause.set(cause);
    lock.unlock();
    // Notify the other ranks before dumping, or a slow disk would make this rank look unresponsive.
    Transfers sends = send_to_all(message);
    if (!cause.empty()) dump(cause);
    await_replies(std::move(sends), !cause.empty());
    if (!cause.empty()) publish_error(cause);
  }

 private:
  // Sleeps for at most `limit`, and dumps the flight recorder if a signal came. A signal's dump never
  // replaces a failure's.
  void handle_signals(Milliseconds limit, bool has_failed) {
    signals_.handle_signals(static_cast<int>(limit.count()), [&](const char* signal) {
      if (!has_failed) dump(signal);
    });
  }

  // Dumps the flight recorder, and notes how the error message should end.
  void dump(const std::string& reason) {
    try {
      job_.dump(reason);
      dump_hint_ = format("To see where each rank stood, run: taper flight {}", job_.recorder.all_paths());
    } catch (const std::exception& error) {
      dump_hint_ = format("The flight recorder could not be dumped: {}", error.what());
    }
  }

  // Takes in the final messages that have arrived. A broken connection means that its rank has died.
  void receive_messages() {
    std::erase_if(pending_receives_, [&](const auto& each) {
      const auto& [rank, transfer] = each;
      bool is_alive = true;
      try {
        if (!transfer->wait({})) return false;
      } catch (const std::exception&) {
        is_alive = false;
      }
      const Lock lock(job_.mutex);
      if (!is_alive || messages_[rank].reporter < 0) {
        job_.departed[rank] = {Clock::now(), is_alive};
      } else if (job_.cause.empty()) {
        job_.report_failure(lock, messages_[rank].cause.get());
        job_.reporter = messages_[rank].reporter;
      }
      return true;
    });
  }

  // Checks the other ranks and the deadlines once. Returns whether the job is still running.
  bool check_job() {
    receive_messages();
    const Lock lock(job_.mutex);
    for (const std::shared_ptr<Task>& task : job_.unfinished) {
      if (Clock::now() - kDeadlineGrace > task->deadline)
        job_.report_failure(
            lock, format("{} failed: it timed out after {} s", task->name(), in_seconds(task->timeout)));
    }
    return job_.cause.empty() && !(job_.is_leaving && job_.unfinished.empty());
  }

  Transfers send_to_all(const SharedArray<FinalMessage>& message) const {
    Transfers sends;
    for (int rank = 0; rank < job_.launch.size; ++rank) {
      try {
        // Only this thread changes `departed`, so it can be read without the lock.
        if (rank != job_.launch.rank && !job_.departed.contains(rank))
          sends[rank] = job_.control->send(message.bytes(), rank, 0);
      } catch (const std::exception&) {
        continue;  // receive_messages() will find that the rank has died.
      }
    }
    return sends;
  }

  // Waits until this rank's messages are delivered and, after a failure, until every other rank has answered.
  void await_replies(Transfers sends, bool has_failed) {
    const auto is_finished = [&](const auto& send) {
      try {
        return job_.departed.contains(send.first) || send.second->wait({});
      } catch (const std::exception&) {
        return true;
      }
    };
    const auto deadline = Clock::now() + kReplyTimeout;
    while (Clock::now() < deadline) {
      receive_messages();
      std::erase_if(sends, is_finished);
      if (sends.empty() && (pending_receives_.empty() || !has_failed)) break;
      handle_signals(Milliseconds(2), has_failed);
    }
  }

  // Aborts the communicators, and sets the error message that callers throw.
  void publish_error(const std::string& cause) {
    Lock lock(job_.mutex);
    std::vector<int> dead;
    std::vector<int> left;
    for (const auto& [rank, transfer] : pending_receives_) job_.unresponsive.push_back(rank);
    for (const auto& [rank, departure] : job_.departed) (departure.is_orderly ? left : dead).push_back(rank);
    std::string peer_status;
    const auto add = [&](const std::vector<int>& ranks, const char* one, const char* several) {
      if (!ranks.empty())
        peer_status += format("{} {}. ", capitalized(format_ranks(ranks)), verb(ranks, one, several));
    };
    add(dead, "has died", "have died");
    add(left, "has left the job", "have left the job");
    add(job_.unresponsive, "does not answer: it is stopped, dead or cut off",
        "do not answer: they are stopped, dead or cut off");
    const std::string reporter =
        job_.reporter == job_.launch.rank ? "" : format("on rank {}, ", job_.reporter);
    std::vector<std::shared_ptr<Communicator>> communicators;
    for (const auto& group : job_.groups) communicators.push_back(group->communicator);
    lock.unlock();
    if (!peer_status.empty()) dump(cause);
    for (const auto& communicator : communicators) {
      if (communicator) communicator->abort_calls();
    }
    lock.lock();
    job_.error_message = format("{}{}. {}{}", reporter, cause, peer_status, dump_hint_);
    job_.changed.notify_all();
  }

  Job& job_;
  SharedArray<FinalMessage> messages_;  // By sender.
  Transfers pending_receives_;          // The receives of the messages that have not arrived.
  SignalWatch signals_;
  std::string dump_hint_;  // Where the dumps are, or why there is no dump.
};

}  // namespace

void start_watchdog(const std::shared_ptr<Job>& job) {
  auto watchdog = std::make_shared<Watchdog>(*job);
  job->spawn(Lock(job->mutex), "taper-watchdog", [own = std::move(watchdog)] { own->run(); });
}

}  // namespace taper::detail::cluster
