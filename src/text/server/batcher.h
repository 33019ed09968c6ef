// Gathering the texts of concurrent requests into calls of one embedder or reranker.
#pragma once

#include <taper/text.h>

#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

namespace taper::text::server {

// One thread makes all calls, so the model's working memory exists once. It never waits for a batch to fill:
// what arrives during one call forms the next. A large request takes turns with the others.
class Batcher {
 public:
  struct Request {
    std::vector<std::string> texts;
    std::string query = {};                       // For a reranker.
    std::optional<std::string> prompt_name = {};  // For an embedder.
  };
  struct Result {
    std::vector<float> values;  // The rows, one after another. A reranker's row is one logit.
    std::vector<Usage> usage;
  };

  explicit Batcher(Model model);
  ~Batcher();

  // Waits for the result. If a CancelGuard ends the wait, the request's work is dropped.
  Result run(Request request);

  int64_t calls() const { return calls_; }
  int64_t texts() const { return texts_; }
  int64_t tokens() const { return tokens_; }

 private:
  struct Job;
  // The part of a job that goes into one call.
  struct Slice {
    std::shared_ptr<Job> job;
    size_t count;
  };

  void work();
  std::vector<Slice> take_batch();
  void call_or_split(std::span<const Slice> batch);
  void call(std::span<const Slice> batch);

  Model model_;
  std::atomic<int64_t> calls_ = 0;
  std::atomic<int64_t> texts_ = 0;
  std::atomic<int64_t> tokens_ = 0;
  std::mutex mutex_;
  std::condition_variable has_work_;
  std::deque<std::shared_ptr<Job>> queue_;
  bool is_stopping_ = false;
  std::thread worker_;
};

}  // namespace taper::text::server
