// What a plug-in gives: groups of connected ranks, on an engine such as Gloo or MPI. A plug-in links nothing
// of Taper's, and reports a failure as any std::exception. The caller has checked that the ranks agree on
// each call.
#pragma once

#include <taper/distributed.h>

#include "base/file.h"

namespace taper::detail::cluster {

using Clock = std::chrono::steady_clock;
using Milliseconds = std::chrono::milliseconds;
using distributed::ReduceOp;

// Where ranks leave their addresses for each other.
class Store {
 public:
  virtual ~Store() = default;
  virtual void set(const std::string& key, const std::string& value) = 0;
  virtual std::optional<std::string> find(const std::string& key) = 0;
  // It waits for the key.
  virtual std::string get(const std::string& key, Milliseconds timeout) = 0;
};

struct Reduction {
  // The result may be either operand.
  using Combine = void (*)(void* result, const void* a, const void* b, size_t count);

  DType dtype;
  ReduceOp op;  // Never avg.
  Combine combine;
};

// A send or a receive that has begun. One that is destroyed unfinished keeps its bytes' owner for as long as
// the engine may touch them.
class Transfer {
 public:
  virtual ~Transfer() = default;
  // Whether it has finished by then. It throws if the peer is lost.
  virtual bool wait(Milliseconds limit) = 0;
};

// Its ranks count from 0. Any thread may send and receive, and one at a time calls the rest.
class Communicator {
 public:
  static constexpr int kAnyRank = -1;

  virtual ~Communicator() = default;

  virtual std::unique_ptr<Transfer> send(const Bytes& bytes, int peer, int tag) = 0;
  virtual std::unique_ptr<Transfer> receive(const Bytes& bytes, int peer, int tag) = 0;
  // Runs `post`, whose transfers wait for each other, for an engine that must be told so.
  virtual void together(const std::function<void()>& post) { post(); }

  // These block, and work in place. reduce() may change the bytes of every rank.
  virtual void all_reduce(const Bytes& bytes, const Reduction& reduction) = 0;
  virtual void reduce(const Bytes& bytes, const Reduction& reduction, int root) = 0;
  virtual void broadcast(const Bytes& bytes, int root) = 0;
  // From any thread: ends the calls that block, if the engine can.
  virtual void break_off() = 0;
};

struct Membership {
  std::string name;        // No other communicator of any job has it.
  std::vector<int> ranks;  // Of the job.
  int rank;                // This process's place among them.
  Milliseconds timeout;
  // For a back end with no place of its own.
  std::shared_ptr<Store> store;
  std::string address;  // Of this host, as the others reach it.
};

// One for the process.
class Backend {
 public:
  struct RankInfo {
    int rank, size;
  };

  virtual ~Backend() = default;

  // Where the engine's own launcher has put this process, if it has one.
  virtual std::optional<RankInfo> place() const = 0;
  virtual int highest_tag() const = 0;
  // All members call it.
  virtual std::unique_ptr<Communicator> connect(const Membership& membership) = 0;
  // At the end of a process whose jobs all ended well. It may wait for the other ranks.
  virtual void finish() = 0;
};

}  // namespace taper::detail::cluster

// The number changes with this file, so that a plug-in of another release is refused.
extern "C" [[gnu::visibility("default")]] taper::detail::cluster::Backend* taper_new_backend_1();
