// The interface that a plug-in implements: groups of connected ranks, on a library such as Gloo or MPI. A
// plug-in may report a failure as any std::exception. Before each call, the caller has checked that the ranks
// agree on it.
#pragma once

#include <taper/distributed.h>

#include "base/file.h"

namespace taper::detail::cluster {

using Clock = std::chrono::steady_clock;
using Milliseconds = std::chrono::milliseconds;
using distributed::ReduceOp;

// A key-value store, through which the ranks exchange their network addresses.
class Store {
 public:
  virtual ~Store() = default;
  virtual void set(const std::string& key, const std::string& value) = 0;
  // Returns nothing if the key has not been set yet.
  virtual std::optional<std::string> find(const std::string& key) = 0;
  // Waits until the key is set, and throws if the timeout passes first.
  virtual std::string get(const std::string& key, Milliseconds timeout) = 0;
};

// How a reduction combines the elements of two ranks.
struct Reduction {
  // Combines `count` elements of `a` and `b`. `result` may alias either operand.
  using Combine = void (*)(void* result, const void* a, const void* b, size_t count);

  DType dtype;
  ReduceOp op;  // Never avg, which is a sum that the caller divides.
  Combine combine;
};

// A send or a receive that has started. If it is destroyed before it finishes, it keeps the owner of its
// bytes alive for as long as the library may touch them.
class Transfer {
 public:
  virtual ~Transfer() = default;
  // Waits for at most `limit`, and returns whether the transfer has finished. Throws if the peer is lost.
  virtual bool wait(Milliseconds limit) = 0;
};

// The connections within one group. Ranks count from 0 within the group. Any thread may send and receive, but
// only one thread at a time may run collectives.
class Communicator {
 public:
  static constexpr int kAnyRank = -1;

  virtual ~Communicator() = default;

  virtual std::unique_ptr<Transfer> send(const Bytes& bytes, int peer, int tag) = 0;
  virtual std::unique_ptr<Transfer> receive(const Bytes& bytes, int peer, int tag) = 0;
  // Runs `post`, which starts transfers that depend on each other. A library that must be told of such a
  // batch overrides this.
  virtual void batch(const std::function<void()>& post) { post(); }

  // The collectives block, and work in place. reduce() may change the bytes on every rank, not only the
  // root's.
  virtual void all_reduce(const Bytes& bytes, const Reduction& reduction) = 0;
  virtual void reduce(const Bytes& bytes, const Reduction& reduction, int root) = 0;
  virtual void broadcast(const Bytes& bytes, int root) = 0;
  // Ends the calls that are blocked, if the library can. Any thread may call this.
  virtual void abort_calls() = 0;
};

// What a transport needs to know to connect a group.
struct GroupSpec {
  std::string name;        // Unique among the communicators of all jobs.
  std::vector<int> ranks;  // The members' ranks in the job.
  int rank;                // This process's index in `ranks`.
  Milliseconds timeout;
  // The last two members are only for a transport that has no launcher of its own.
  std::shared_ptr<Store> store;
  std::string address;  // This host's address, as the other hosts reach it.
};

// A communication library, which the public API calls a back end. A process has one object for each library.
class Transport {
 public:
  struct RankInfo {
    int rank;
    int size;
  };

  virtual ~Transport() = default;

  // The rank that the library's own launcher, such as mpirun, gave this process. Nothing if the library has
  // no launcher.
  virtual std::optional<RankInfo> launcher_rank() const = 0;
  virtual int max_tag() const = 0;
  // Connects a group. All of its members must call this.
  virtual std::unique_ptr<Communicator> connect(const GroupSpec& spec) = 0;
  // Shuts the library down at the end of a process whose jobs all succeeded. This may wait for the other
  // ranks.
  virtual void finish() = 0;
};

}  // namespace taper::detail::cluster

// A plug-in's entry point. Raise the number when this interface's binary layout changes, so that a plug-in of
// another release is refused.
extern "C" [[gnu::visibility("default")]] taper::detail::cluster::Transport* taper_new_backend_1();
