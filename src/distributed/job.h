// A running job, as one rank has it. Each group has a worker thread, which runs its collectives in order, and
// each send or receive has a thread of its own. Callers only wait for those, so they can always give up.
//
// Any failure is that of the whole job. Whoever meets it raises the alarm. The sentinel thread then tells all
// other ranks, dumps the flight recorder, hears who answers, and only then gives the verdict that callers
// throw.
#pragma once

#include <condition_variable>
#include <mutex>
#include <set>

#include "base/function_ref.h"
#include "core/device_links.h"
#include "distributed/launch.h"
#include "distributed/recorder.h"

namespace taper::detail::cluster {

using Lock = std::unique_lock<std::mutex>;

// How often whatever waits looks around.
inline constexpr Milliseconds kGlance{50};
// What a rank sent before it left may still be on its way for this long.
inline constexpr auto kLastWords = std::chrono::seconds(1);

// The tags of a group's communicator. A user's tag is added to the last.
inline constexpr int kCollectiveTag = 0, kFirstPayloadTag = 1, kFirstHeaderTag = 16384;

struct Job;

struct Group {
  int size() const { return static_cast<int>(ranks.size()); }
  // From a rank of the job. It refuses one that is no member.
  int place_of(int job_rank) const;
  // What to say of an engine's error in a transfer with the member at that place.
  std::string lost_connection(int peer, const std::exception& error) const;

  std::shared_ptr<Job> job;
  int number = 0;
  std::vector<int> ranks;
  int rank = -1;  // This process's place among them.
  Milliseconds timeout{};
  std::shared_ptr<Communicator> communicator = {};
  std::unique_ptr<DeviceRing> ring = {};  // The worker's, which makes it on first use.

  // Under the job's mutex.
  std::optional<Device> ring_device = {};
  std::deque<std::shared_ptr<Task>> queue = {};
  std::condition_variable has_work = {};
  // Of each model whose calls begin by taking the first member's.
  std::vector<std::weak_ptr<const TensorList>> broadcast_buffers = {};

  std::atomic<int> replicas = 0;  // Models that have been wrapped for it.
  std::mutex posting = {};        // Holds the numbers of messages to the order in which they are sent.
  std::map<int, int64_t> messages_sent = {};
};

struct Task {
  // Such as "all_reduce #12 in group 1 (ranks 0 and 2)".
  std::string name() const;

  // A transfer of the body.
  struct Awaited {
    int peer;  // A place in the group, or kAnyRank.
    std::unique_ptr<Transfer> transfer;
  };
  // It throws if the job fails or the time is up. `lack` is what a peer has then not done, such as "called
  // it".
  void await(std::vector<Awaited> transfers, const char* lack) const;

  std::shared_ptr<Group> group;
  std::shared_ptr<Entry> entry;
  std::function<void(Task&)> body;  // It holds the tensors, and is dropped once it has run.
  Milliseconds timeout;

  // Under the job's mutex.
  Clock::time_point deadline = Clock::time_point::max();
  bool is_done = false, is_forsaken = false;  // The second, after a wait for it has given up.
};

struct Job {
  explicit Job(Launch launched);

  // In a process that was forked from the rank, it is an Error.
  Lock lock();
  // An Error with the verdict, once there is one, and for a job that has been left.
  void check_health(Lock& lock);
  // Waits for a change, for a glance at most. It can be cancelled.
  void glance(Lock& lock);
  // Only the first cause counts.
  void raise_alarm(const Lock& lock, const std::string& why);
  // A detached thread that `threads` counts.
  void spawn(const Lock& lock, const char* name, std::function<void()> body);
  // It returns the file's path.
  std::string dump(const std::string& reason);

  Launch launch;
  const int64_t process;
  std::shared_ptr<Communicator> control;  // The sentinels', on which each sends each other one note.

  std::mutex mutex;
  std::condition_variable changed;
  Recorder recorder;
  std::vector<std::shared_ptr<Group>> groups;  // By number.
  std::set<std::shared_ptr<Task>> unfinished;
  int threads = 0;
  bool is_leaving = false;
  std::string cause, verdict;
  int reporter = -1;  // The rank that met the cause.
  struct Departure {
    Clock::time_point time;
    bool is_orderly;
  };
  std::map<int, Departure> gone;
  std::vector<int> silent;

 private:
  std::mutex dumping_;
};

// An Error if there is none.
std::shared_ptr<Job> current_job();

// Records the entry, and runs the body after the group's earlier ones, or for a message beside them.
distributed::Work submit(const std::shared_ptr<Group>& group, Entry entry,
                         const distributed::Options& options, std::function<void(Task&)> body,
                         std::optional<Milliseconds> timeout = {});
// Starts the worker of a group that has been connected.
void open_group(const std::shared_ptr<Group>& group);
// Until the job is left, or has its verdict. It returns once signals are watched.
void start_sentinel(const std::shared_ptr<Job>& job);

// For a front end whose program is ending by an exception: fails the job, if there is one.
void abandon_job(const std::string& why);

// Call after opening one that the job uses, so that the process leaves the job before that is taken down.
void leave_before_later_libraries();

Milliseconds checked_timeout(Milliseconds timeout);

// Zeroed, and shared with the transfers that use it.
template <class T>
struct Shared {
  explicit Shared(size_t count = 1) : items(std::make_shared<std::vector<T>>(count)) {}
  T& operator[](size_t i) const { return (*items)[i]; }
  Bytes bytes(size_t i = 0) const { return {reinterpret_cast<std::byte*>(&(*this)[i]), sizeof(T), items}; }

  std::shared_ptr<std::vector<T>> items;
};

// Text that crosses the network in a fixed size. What does not fit is cut off.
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
