#include "text/generation/scheduler.h"

#include <algorithm>

#include "base/cancel.h"
#include "base/context.h"
#include "base/platform/process.h"
#include "base/platform/threads.h"
#include "core/dispatch/dispatch_state.h"

namespace taper::text {

// A request as the threads share it. The scheduler's lock guards it.
class Job {
 public:
  bool is_ready(bool for_the_end) const { return has_ended || (!for_the_end && read < result.text.size()); }

  std::unique_ptr<Conversation> conversation;  // It is dropped soon after the end.
  Completion result;                           // As far as it is settled.
  std::exception_ptr error;
  bool has_ended = false;

  size_t read = 0;            // The bytes of text that next() has given.
  int64_t last_interest = 0;  // The step at which the job was last submitted or read.
  bool is_awaited = false;  // Whether a thread is to wait for its end, though maybe for another job's first.
  bool wants_pieces = false;  // Whether a sleeper is to be woken before the end.
  int64_t sleepers = 0;
  std::atomic<uint32_t> signal = 0;  // The sleepers sleep on it.
};

namespace {

// A sleeping thread asks its CancelGuard this often.
constexpr int kSleepMilliseconds = 20;
// A stream that has not been read for this many steps gets only a place that nobody else wants.
constexpr int64_t kStepsOfInterest = 16;

void wake(std::atomic<uint32_t>& signal) {
  ++signal;
  platform::futex_wake(signal);
}

// Calls a function at the end of a scope.
template <class Function>
class AtScopeEnd {
 public:
  explicit AtScopeEnd(Function function) : function_(std::move(function)) {}
  AtScopeEnd(const AtScopeEnd&) = delete;
  AtScopeEnd& operator=(const AtScopeEnd&) = delete;
  ~AtScopeEnd() { function_(); }

 private:
  Function function_;
};

// The thread that calls the decoder may work for others, so its autocast and its modes must not apply.
struct DecoderScope {
  explicit DecoderScope(int count) : threads(count) {}

  ThreadScope threads;
  DispatchGuard state{dispatch_state().for_kernel()};
};

}  // namespace

// Waiting for it cannot be cancelled, so that cleaning up can take it too.
class Scheduler::Lock {
 public:
  explicit Lock(const Scheduler& scheduler) : lock_(scheduler.mutex_) {}

  // Gives up the lock until the signal is woken, or a short time has passed.
  void sleep_on(std::atomic<uint32_t>& signal, int64_t& sleepers) {
    const uint32_t value = signal;
    ++sleepers;
    lock_.unlock();
    platform::futex_wait(signal, value, kSleepMilliseconds);
    lock_.lock();
    --sleepers;
  }

 private:
  Uninterrupted uninterrupted_;
  std::unique_lock<Mutex> lock_;
};

Scheduler::Scheduler(std::shared_ptr<Decoder> decoder, ModelTraits model, const ModelOptions& options,
                     std::function<int()> threads)
    : decoder_(std::move(decoder)),
      model_(std::move(model)),
      threads_(std::move(threads)),
      batch_(*decoder_, options) {}

Scheduler::~Scheduler() = default;

bool Scheduler::is_current() const {
  const int64_t process = turn_process_;
  return (process == 0 || process == platform::process_id()) && decoder_->is_current();
}

GenerationStatistics Scheduler::statistics() const {
  const Lock lock(*this);
  GenerationStatistics statistics = statistics_;
  const int64_t open = std::ranges::count(jobs_, false, &Job::has_ended);
  statistics.running = std::min(statistics.running, open);
  statistics.waiting = open - statistics.running;
  return statistics;
}

std::shared_ptr<Job> Scheduler::make_job(Request request) const {
  auto job = std::make_shared<Job>();
  job->conversation = std::make_unique<Conversation>(std::move(request), *decoder_, model_);
  const Settings& settings = job->conversation->settings();
  job->result.prompt_tokens =
      std::ssize(settings.source_tokens.empty() ? settings.prompt : settings.source_tokens);
  return job;
}

void Scheduler::enqueue(std::span<const std::shared_ptr<Job>> jobs) {
  const Lock lock(*this);
  for (const std::shared_ptr<Job>& job : jobs) job->last_interest = statistics_.steps;
  jobs_.insert(jobs_.end(), jobs.begin(), jobs.end());
}

Stream Scheduler::submit(Request request) {
  const std::shared_ptr<Job> job = make_job(std::move(request));
  enqueue({&job, 1});
  return {shared_from_this(), job};
}

std::vector<Completion> Scheduler::run(std::vector<Request> requests) {
  std::vector<std::shared_ptr<Job>> jobs;
  for (Request& request : requests) {
    stop_if_cancelled();
    jobs.push_back(make_job(std::move(request)));
    jobs.back()->is_awaited = true;
  }
  enqueue(jobs);
  const AtScopeEnd cancel_the_rest([&] {
    const Lock lock(*this);
    for (const std::shared_ptr<Job>& job : jobs) job->has_ended = true;
    if (turn_process_ == 0) remove_ended();
  });
  std::vector<Completion> results;
  for (const std::shared_ptr<Job>& job : jobs) results.push_back(result(*job));
  return results;
}

std::optional<std::string> Scheduler::next(Job& job) {
  while (true) {
    wait(job, false);
    const Lock lock(*this);
    const std::string& text = job.result.text;
    if (job.read < text.size()) return text.substr(std::exchange(job.read, text.size()));
    if (job.error) std::rethrow_exception(job.error);
    if (job.has_ended) return std::nullopt;
  }
}

Completion Scheduler::result(Job& job) {
  wait(job, true);
  if (job.error) std::rethrow_exception(job.error);
  return job.result;
}

void Scheduler::cancel(Job& job) noexcept {
  const Lock lock(*this);
  job.read = job.result.text.size();
  if (job.has_ended) return;
  job.has_ended = true;
  job.result.finish_reason = FinishReason::cancelled;
  if (job.sleepers > 0) wake(job.signal);
  if (turn_process_ == 0) remove_ended();
}

void Scheduler::wait(Job& job, bool for_the_end) {
  // This thread may be the one that was to run the next step.
  const AtScopeEnd hand_over([&] {
    const Lock lock(*this);
    if (turn_process_ == 0) wake_one();
  });
  bool has_yielded = false;
  while (true) {
    std::vector<Conversation*> conversations;
    {
      Lock lock(*this);
      job.last_interest = statistics_.steps;
      if (job.is_ready(for_the_end)) return;
      job.wants_pieces = !for_the_end;
      if (claims_turn(waiting_to_step_ > 0 && was_last_turn_for_batch_, has_yielded)) {
        conversations = queue();
        take_turn(true);
      } else {
        lock.sleep_on(job.signal, job.sleepers);
      }
    }
    if (!conversations.empty()) step_batch(conversations);
    stop_if_cancelled();
  }
}

void Scheduler::step_batch(std::span<Conversation* const> queue) {
  const AtScopeEnd end_turn([&] {
    const Lock lock(*this);
    for (const std::shared_ptr<Job>& job : jobs_) publish(*job);
    pass_turn();
  });
  const DecoderScope scope(threads());
  batch_.step(queue);
}

std::vector<std::shared_ptr<const Source>> Scheduler::encode(const TensorList& inputs) {
  const DecoderScope scope(threads());
  return decoder_->encode(inputs);
}

Tensor Scheduler::step(std::span<const Feed> feeds) {
  bool has_yielded = false;
  while (true) {
    stop_if_cancelled();
    Lock lock(*this);
    if (claims_turn(!was_last_turn_for_batch_ && has_sleepers(), has_yielded)) {
      take_turn(false);
      break;
    }
    lock.sleep_on(turn_signal_, waiting_to_step_);
  }
  const AtScopeEnd end_turn([&] {
    const Lock lock(*this);
    pass_turn();
    wake_one();
  });
  const DecoderScope scope(threads());
  return decoder_->step(feeds);
}

bool Scheduler::is_turn_free() const {
  if (turn_process_ == 0) return true;
  check(turn_process_ == platform::process_id(),
        "the process was forked while another thread was generating. Submit the prompt again");
  check(turn_thread_ != std::this_thread::get_id(), "a model cannot generate from inside its own step");
  return false;
}

// A thread leaves a free turn to the other side only once. That side's threads may be gone after a fork.
bool Scheduler::claims_turn(bool is_for_other_side, bool& has_yielded) const {
  const bool is_free = is_turn_free();
  has_yielded = is_free && is_for_other_side && !has_yielded;
  return is_free && !has_yielded;
}

void Scheduler::take_turn(bool is_for_batch) {
  turn_process_ = platform::process_id();
  turn_thread_ = std::this_thread::get_id();
  was_last_turn_for_batch_ = is_for_batch;
}

void Scheduler::pass_turn() {
  turn_process_ = 0;
  remove_ended();
  if (waiting_to_step_ > 0) wake(turn_signal_);
}

bool Scheduler::has_sleepers() const {
  return std::ranges::any_of(jobs_, [](const std::shared_ptr<Job>& job) { return job->sleepers > 0; });
}

void Scheduler::wake_one() {
  const auto sleeper = std::ranges::find_if(jobs_, [](const auto& job) { return job->sleepers > 0; });
  if (sleeper != jobs_.end()) {
    wake((*sleeper)->signal);
  } else if (waiting_to_step_ > 0) {
    wake(turn_signal_);
  }
}

std::vector<Conversation*> Scheduler::queue() const {
  std::vector<Conversation*> conversations;
  conversations.reserve(jobs_.size());
  for (const bool takes_wanted : {true, false}) {
    for (const std::shared_ptr<Job>& job : jobs_) {
      const bool is_wanted =
          job->is_awaited || job->sleepers > 0 || statistics_.steps - job->last_interest < kStepsOfInterest;
      if (is_wanted == takes_wanted && !job->has_ended) conversations.push_back(job->conversation.get());
    }
  }
  return conversations;
}

void Scheduler::publish(Job& job) {
  if (job.has_ended) return;
  const Conversation& conversation = *job.conversation;
  const Search& search = conversation.search();
  Completion& result = job.result;
  job.error = conversation.error;
  if (!job.error && !conversation.is_reading_prompt() && (search.is_committed() || search.finish_reason)) {
    const Beam& beam = search.beams[0];
    const auto fresh =
        std::span(beam.tokens).subspan(conversation.settings().prompt.size() + result.tokens.size());
    job.error = failure_of([&] {
      result.tokens.insert(result.tokens.end(), fresh.begin(), fresh.end());
      result.text += beam.text.settled().substr(result.text.size());
    });
    result.log_probability = beam.log_probability;
    result.cached_tokens = std::min(conversation.cached_tokens, result.prompt_tokens);
    result.finish_reason = search.finish_reason.value_or(FinishReason::stop);
    statistics_.generated_tokens += std::ssize(fresh);
  }
  job.has_ended = job.error || search.finish_reason;
  if (job.sleepers > 0 && job.is_ready(!job.wants_pieces)) wake(job.signal);
}

void Scheduler::remove_ended() {
  int64_t bytes = 0;
  for (const std::shared_ptr<Job>& job : jobs_) {
    if (job->has_ended) {
      batch_.retire(*job->conversation);
      job->conversation.reset();
    } else {
      bytes += job->conversation->bytes();
    }
  }
  std::erase_if(jobs_, [](const std::shared_ptr<Job>& job) { return job->has_ended; });
  const GenerationStatistics& work = batch_.work();
  statistics_.running = std::ssize(batch_.members());
  statistics_.steps = work.steps;
  statistics_.prompt_tokens = work.prompt_tokens;
  statistics_.cached_tokens = work.cached_tokens;
  statistics_.cache_bytes = bytes + batch_.cached_bytes();
}

Stream::Stream(std::shared_ptr<Scheduler> scheduler, std::shared_ptr<Job> job)
    : scheduler_(std::move(scheduler)), job_(std::move(job)) {}

Stream& Stream::operator=(Stream&& other) noexcept {
  Stream taken(std::move(other));
  scheduler_.swap(taken.scheduler_);
  job_.swap(taken.job_);
  return *this;
}

Stream::~Stream() { cancel(); }

std::optional<std::string> Stream::next() {
  check(job_ != nullptr, "the stream was moved from");
  return scheduler_->next(*job_);
}

Completion Stream::result() {
  check(job_ != nullptr, "the stream was moved from");
  return scheduler_->result(*job_);
}

void Stream::cancel() noexcept {
  if (job_) scheduler_->cancel(*job_);
}

std::string to_string(FinishReason reason) {
  constexpr const char* kNames[] = {"stop", "length", "cancelled"};
  return kNames[static_cast<size_t>(reason)];
}

}  // namespace taper::text
