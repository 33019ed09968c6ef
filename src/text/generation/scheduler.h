// The running batch, which conversations join and leave. Any number of threads may call it at once.
//
// It has no thread of its own, which would not survive a fork and could not be cancelled. A thread that waits
// for a result takes the turn if it is free, and runs one step for everybody. The others sleep meanwhile.
#pragma once

#include <atomic>
#include <memory>
#include <span>
#include <thread>
#include <vector>

#include "base/mutex.h"
#include "text/generation/batch.h"

namespace taper::text {

class Scheduler : public std::enable_shared_from_this<Scheduler> {
 public:
  // `threads` gives the most threads for a step, or 0 for the process's number.
  Scheduler(
      std::shared_ptr<Decoder> decoder, ModelTraits model, const ModelOptions& options,
      std::function<int()> threads = [] { return 0; });
  ~Scheduler();

  // Adds a request to the batch, and returns at once. It throws a RequestError for a bad request.
  Stream submit(Request request);
  // Runs the requests as one batch, and waits for all. If one is bad, none is run.
  std::vector<Completion> run(std::vector<Request> requests);

  // These are the decoder's, and are safe beside the running batch.
  std::vector<std::shared_ptr<const Source>> encode(const TensorList& inputs);
  Tensor step(std::span<const Feed> feeds);

  const ModelTraits& model() const { return model_; }
  int threads() const { return threads_(); }
  GenerationStatistics statistics() const;
  // Whether new requests may come here. They may not if the program has changed, or in a process that was
  // forked in the middle of a step.
  bool is_current() const;

  // What the methods of a Stream do.
  std::optional<std::string> next(Job& job);
  Completion result(Job& job);
  void cancel(Job& job) noexcept;

 private:
  class Lock;

  std::shared_ptr<Job> make_job(Request request) const;
  void enqueue(std::span<const std::shared_ptr<Job>> jobs);
  void wait(Job& job, bool for_the_end);
  void step_batch(std::span<Conversation* const> queue);

  // These need the lock.
  bool is_turn_free() const;
  bool claims_turn(bool is_for_other_side, bool& has_yielded) const;
  void take_turn(bool is_for_batch);
  void pass_turn();
  bool has_sleepers() const;
  void wake_one();
  std::vector<Conversation*> queue() const;
  void publish(Job& job);
  void remove_ended();

  std::shared_ptr<Decoder> decoder_;
  ModelTraits model_;
  std::function<int()> threads_;

  // The batch and the jobs' conversations belong to the thread that has the turn. If none has, the lock
  // guards them.
  Batch batch_;

  mutable Mutex mutex_;                     // It guards the rest, and is never held for long.
  std::vector<std::shared_ptr<Job>> jobs_;  // In the order in which they came.
  GenerationStatistics statistics_;
  std::atomic<int64_t> turn_process_ = 0;  // The process whose thread has the turn, or 0 if it is free.
  std::thread::id turn_thread_;
  // The batch and the callers of step() take turns, so that neither starves the other.
  bool was_last_turn_for_batch_ = false;
  int64_t waiting_to_step_ = 0;
  std::atomic<uint32_t> turn_signal_ = 0;  // The callers of step() sleep on it.
};

// Returns the scheduler for the model's present weights. A Source or a Sequence belongs to one scheduler, so
// keep the result for as long as those.
std::shared_ptr<Scheduler> scheduler_of(ModelParts& parts);

}  // namespace taper::text
