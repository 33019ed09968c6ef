#include "text/server/batcher.h"

#include <algorithm>
#include <future>

#include "base/cancel.h"
#include "base/platform/threads.h"

namespace taper::text::server {

struct Batcher::Job {
  Request request;
  Result result;  // It has a `usage` for each text that is done.
  std::promise<void> finished;
  bool has_failed = false;
  std::atomic<bool> is_abandoned = false;
};

Batcher::Batcher(Model model) : model_(std::move(model)), worker_([this] { work(); }) {}

Batcher::~Batcher() {
  {
    const std::lock_guard lock(mutex_);
    is_stopping_ = true;
  }
  has_work_.notify_one();
  worker_.join();
}

Batcher::Result Batcher::run(Request request) {
  const auto job = std::make_shared<Job>();
  job->request = std::move(request);
  std::future<void> finished = job->finished.get_future();
  {
    const std::lock_guard lock(mutex_);
    queue_.push_back(job);
  }
  has_work_.notify_one();
  try {
    while (finished.wait_for(std::chrono::milliseconds(20)) != std::future_status::ready)
      detail::stop_if_cancelled();
  } catch (...) {
    job->is_abandoned = true;
    const std::lock_guard lock(mutex_);
    std::erase(queue_, job);
    throw;
  }
  finished.get();
  return std::move(job->result);
}

void Batcher::work() {
  detail::platform::set_thread_name("taper-batcher");
  for (std::vector<Slice> batch = take_batch(); !batch.empty(); batch = take_batch()) {
    call_or_split(batch);
    const std::lock_guard lock(mutex_);
    for (const auto& [job, count] : batch) {
      if (job->has_failed || job->is_abandoned) continue;
      if (job->result.usage.size() == job->request.texts.size()) {
        job->finished.set_value();
      } else {
        queue_.push_back(job);
      }
    }
    batch.clear();  // The texts must not be held while the worker is idle.
  }
}

// Returns an empty batch only when the batcher stops.
std::vector<Batcher::Slice> Batcher::take_batch() {
  // A call of this size runs at full speed, and the requests behind it do not wait long.
  constexpr size_t kBatchBytes = 64 << 10;
  constexpr size_t kBytesOfSpecialTokens = 16;
  std::unique_lock lock(mutex_);
  has_work_.wait(lock, [&] { return is_stopping_ || !queue_.empty(); });
  std::vector<Slice> batch;
  size_t bytes = 0;
  for (auto next = queue_.begin(); next != queue_.end() && bytes < kBatchBytes;) {
    const Request& request = (*next)->request;
    if (!batch.empty() && request.prompt_name != batch[0].job->request.prompt_name) {
      ++next;
      continue;
    }
    const size_t first = (*next)->result.usage.size();
    size_t end = first;
    for (; end < request.texts.size() && bytes < kBatchBytes; ++end)
      bytes += request.query.size() + request.texts[end].size() + kBytesOfSpecialTokens;
    batch.push_back({*next, end - first});
    next = queue_.erase(next);
  }
  return batch;
}

// After a failure, each slice gets a call of its own, so that a bad input fails only its own request.
void Batcher::call_or_split(std::span<const Slice> batch) {
  try {
    call(batch);
  } catch (const std::exception&) {
    if (batch.size() == 1) {
      batch[0].job->has_failed = true;
      batch[0].job->finished.set_exception(std::current_exception());
      return;
    }
    for (const Slice& slice : batch) call_or_split({&slice, 1});
  }
}

void Batcher::call(std::span<const Slice> batch) {
  const CancelGuard guard([&] {
    return std::ranges::all_of(batch, [](const Slice& slice) { return slice.job->is_abandoned.load(); });
  });
  detail::stop_if_cancelled();
  const bool is_reranker = model_.task() == Task::reranking;
  std::vector<std::string> queries;
  std::vector<std::string> texts;
  for (const auto& [job, count] : batch) {
    const auto first = job->request.texts.begin() + std::ssize(job->result.usage);
    texts.insert(texts.end(), first, first + static_cast<int64_t>(count));
    if (is_reranker) queries.insert(queries.end(), count, job->request.query);
    job->result.usage.reserve(job->request.texts.size());
  }
  std::vector<Usage> usage;
  const Tensor result = is_reranker ? model_.rerank_pairs(queries, texts, &usage)
                                    : model_.embed(texts, {batch[0].job->request.prompt_name}, &usage);
  const Tensor rows = result.cpu().to(DType::float32).contiguous();
  const size_t width = static_cast<size_t>(rows.numel()) / texts.size();
  // Nothing may throw once the first job has its rows, or a second call would give it the wrong ones.
  for (const Slice& slice : batch) slice.job->result.values.reserve(slice.job->request.texts.size() * width);
  const float* row = rows.data<const float>();
  const Usage* used = usage.data();
  for (const auto& [job, count] : batch) {
    job->result.values.insert(job->result.values.end(), row, row + count * width);
    job->result.usage.insert(job->result.usage.end(), used, used + count);
    row += count * width;
    used += count;
  }
  ++calls_;
  texts_ += std::ssize(texts);
  for (const Usage& one : usage) tokens_ += one.tokens;
}

}  // namespace taper::text::server
