// One rank's state in a running job. Each group has a worker thread, which runs the collectives in its work
// queue in order. Each send or receive has a thread of its own. A caller only waits for those threads and
// never blocks in the transport, so its wait can always time out or be cancelled.
//
// Any failure fails the whole job. The thread that detects it calls report_failure(). The watchdog thread
// then notifies all other ranks, dumps the flight recorder and waits to see which ranks answer. Only then
// does it set the error message that callers throw.
#pragma once

#include <condition_variable>
#include <mutex>
#include <set>

#include "base/function_ref.h"
#include "core/device_links.h"
#include "distributed/job/flight_recorder.h"
#include "distributed/rendezvous/launch.h"

namespace taper::detail::cluster {

using Lock = std::unique_lock<std::mutex>;

// How often a waiting thread checks for failure, cancellation and timeouts.
inline constexpr Milliseconds kPollInterval{50};
// Data that a rank sent before it exited may still be in flight for this long.
inline constexpr auto kInFlightGracePeriod = std::chrono::seconds(1);

// How the tags of a group's communicator are divided. Collectives share one tag. The payloads of
// point-to-point messages cycle through the next range, and a message's header has kFirstHeaderTag plus the
// user's tag.
inline constexpr int kCollectiveTag = 0;
inline constexpr int kFirstPayloadTag = 1;
inline constexpr int kFirstHeaderTag = 16384;

struct Job;

// The state behind a ProcessGroup. A "group rank" is an index into `ranks`.
struct Group {
  int size() const { return static_cast<int>(ranks.size()); }
  // Converts a rank of the job to a group rank. Raises an Error if that rank is not a member.
  int group_rank_of(int job_rank) const;
  // Describes the transport's error in a transfer with the member whose group rank is `peer`.
  std::string lost_connection_message(int peer, const std::exception& error) const;

  std::shared_ptr<Job> job;
  int number = 0;          // The index in Job::groups. The default group is 0.
  std::vector<int> ranks;  // The members' ranks in the job, in ascending order.
  int rank = -1;           // This process's group rank, or -1 if it is not a member.
  Milliseconds timeout{};
  std::shared_ptr<Communicator> communicator = {};
  std::unique_ptr<DeviceRing> ring = {};  // The worker thread connects it on first use.

  // The job's mutex guards the next four members.
  std::optional<Device> ring_device = {};
  std::deque<std::shared_ptr<Task>> queue = {};
  std::condition_variable has_work = {};
  // The buffers of each DistributedDataParallel model that broadcasts them from the first member.
  std::vector<std::weak_ptr<const TensorList>> broadcast_buffers = {};

  std::atomic<int> replicas = 0;  // How many models have been wrapped for this group.
  // Held while a message is numbered and posted, so that the numbers follow the order of sending.
  std::mutex post_mutex = {};
  std::map<int, int64_t> messages_sent = {};  // Counts by the receiver's group rank.
};

// One collective, send or receive. It is the state behind a Work.
struct Task {
  // Such as "all_reduce #12 in group 1 (ranks 0 and 2)".
  std::string name() const;

  // A transfer that the body has started.
  struct PendingTransfer {
    int peer;  // A group rank, or kAnyRank.
    std::unique_ptr<Transfer> transfer;
  };
  // Waits for all the transfers. Throws if the job fails, a peer exits or the deadline passes.
  // `pending_action` completes the error's sentence "rank 2 has not ...", as "called it" does.
  void await(std::vector<PendingTransfer> transfers, const char* pending_action) const;

  std::shared_ptr<Group> group;
  std::shared_ptr<FlightEntry> entry;
  std::function<void(Task&)> body;  // Holds the tensors, and is released once it has run.
  Milliseconds timeout;

  // The job's mutex guards the remaining members.
  Clock::time_point deadline = Clock::time_point::max();
  bool is_done = false;
  bool is_abandoned = false;  // A wait for this task has timed out or been cancelled.
};

struct Job {
  explicit Job(Launch launched);

  // Locks the mutex. Raises an Error in a process that was forked from the rank.
  Lock lock();
  // Raises an Error if the job has failed or this rank has left it. After a failure, it first waits for the
  // watchdog's error message.
  void check_health(Lock& lock);
  // Waits until `changed` is notified, for at most kPollInterval. The wait can be cancelled.
  void wait_for_change(Lock& lock);
  // Fails the job, and wakes the watchdog and the workers. Only the first cause is kept.
  void report_failure(const Lock& lock, const std::string& why);
  // Starts a detached thread, which is counted in `threads` until it ends.
  void spawn(const Lock& lock, const char* name, std::function<void()> body);
  // Writes the flight recorder to a file, and returns the file's path.
  std::string dump(const std::string& reason);

  Launch launch;
  const int64_t process;  // The id of the process that joined the job.
  // Connects the ranks' watchdogs. Each watchdog sends one final message to each other watchdog.
  std::shared_ptr<Communicator> control;

  std::mutex mutex;  // Guards the public members below.
  std::condition_variable changed;
  FlightRecorder recorder;
  std::vector<std::shared_ptr<Group>> groups;  // Indexed by Group::number.
  std::set<std::shared_ptr<Task>> unfinished;
  int threads = 0;
  bool is_leaving = false;
  std::string cause;  // The first failure. It is empty while the job is healthy.
  // What callers throw: the cause, and what the watchdog learned of the other ranks.
  std::string error_message;
  int reporter = -1;  // The rank that detected the cause.
  struct Departure {
    Clock::time_point time;
    bool is_orderly;  // The rank said that it was leaving. Otherwise it died.
  };
  std::map<int, Departure> departed;  // By rank.
  std::vector<int> unresponsive;      // The ranks that did not answer after the failure.

 private:
  std::mutex dump_mutex_;
};

// Raises an Error if this process is not in a job.
std::shared_ptr<Job> current_job();

// Adds the entry to the flight recorder, and schedules `body`. A collective runs after the group's earlier
// collectives, and a send or a receive starts at once. Waits for the result unless `options.async_op` is set.
distributed::Work submit(const std::shared_ptr<Group>& group, FlightEntry entry,
                         const distributed::Options& options, std::function<void(Task&)> body,
                         std::optional<Milliseconds> timeout = {});
// Starts the worker thread of a group that has been connected.
void start_group_worker(const std::shared_ptr<Group>& group);
// Starts the watchdog thread, which runs until this rank leaves the job or the job fails. Signals are being
// watched by the time this returns.
void start_watchdog(const std::shared_ptr<Job>& job);

// Fails the current job, if there is one. A front end calls this when its program ends by an exception.
void abandon_job(const std::string& why);

// Makes the process leave its job at exit. Exit handlers run in reverse order, so call this again after
// loading a library that the job uses, and the job will be left before that library shuts down.
void register_leave_at_exit();

// Raises an Error unless the timeout is positive, and caps it so that deadlines cannot overflow.
Milliseconds checked_timeout(Milliseconds timeout);

// A zeroed array whose ownership is shared with the transfers that use it, as they may outlive their caller.
template <class T>
struct SharedArray {
  explicit SharedArray(size_t count = 1) : items(std::make_shared<std::vector<T>>(count)) {}
  T& operator[](size_t i) const { return (*items)[i]; }
  Bytes bytes(size_t i = 0) const { return {reinterpret_cast<std::byte*>(&(*this)[i]), sizeof(T), items}; }

  std::shared_ptr<std::vector<T>> items;
};

// Text of a fixed size, which can be sent as raw bytes. Longer text is truncated.
template <size_t kSize>
struct FixedText {
  void set(std::string_view text) {
    characters = {};
    text.copy(characters.data(), kSize);
  }
  std::string get() const { return {characters.data(), strnlen(characters.data(), kSize)}; }

  std::array<char, kSize> characters;
};

}  // namespace taper::detail::cluster
