// The process's worker threads.
//
// There is no queue. A caller borrows the workers that are idle as its team, gives each one part of its job,
// and runs a part itself. It never waits for a busy worker, so nested and concurrent callers cannot deadlock.
// After a job, a worker spins for a short time in case another job follows, and then sleeps.
#include "base/thread_pool.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <cstdlib>
#include <memory>
#include <span>
#include <thread>
#include <utility>

#include "base/check.h"
#include "base/context.h"
#include "base/machine.h"
#include "base/platform/host.h"
#include "base/platform/process.h"
#include "base/platform/threads.h"
#include "base/scaling_model.h"
#include "base/text.h"

namespace taper::detail {
namespace {

using Clock = std::chrono::steady_clock;

// A worker spins for long enough to bridge the serial steps between two kernels of a model.
constexpr auto kSpinTime = std::chrono::microseconds(400);
// A caller that has just finished is likely to come back, so its share of the cores is kept for this long.
constexpr auto kCallerGracePeriod = std::chrono::milliseconds(5);

constinit std::atomic<int> chosen_threads{0};  // From set_num_threads(). It is 0 until that is called.
constinit std::atomic<int> cached_default_threads{0};  // It is 0 until first needed.
constinit std::atomic<int> processes_sharing_cpus{1};

constinit std::atomic<int> callers{0};  // The threads that are inside a ThreadScope.
// The number of callers before the last one left, and the time until which that number still counts.
constinit std::atomic<int> recent_callers{0};
constinit std::atomic<Clock::rep> recent_until{0};

constinit thread_local int scope_threads = 0;  // What this thread's ThreadScopes have asked for, or 0.
constinit thread_local bool is_caller = false;
constinit thread_local bool is_in_job = false;
constinit thread_local Team* current_team = nullptr;

// Tells the CPU that this thread is in a spin loop.
void cpu_relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Prefetches the start of one part of a weight, for as long as the thread has nothing else to do.
template <class IsIdle>
void prefetch_part(AddressRange weight, int part, int parts, IsIdle is_idle) {
  constexpr int64_t kBytesBetweenChecks = 8 * kCacheLine;
  if (weight.bytes == 0) return;
  const int64_t part_bytes = weight.bytes / parts;
  const uintptr_t begin = weight.begin + part_bytes * part;
  const int64_t bytes = std::min(part_bytes, l2_cache_bytes() / 4);
  for (int64_t offset = 0; offset < bytes; offset += kCacheLine) {
    if (offset % kBytesBetweenChecks == 0 && !is_idle()) return;
    prefetch_to_l2(begin + offset);
  }
}

// The number of callers among which the cores are divided. It is at least 1.
int competing_callers() {
  const int present = std::max(callers.load(std::memory_order_relaxed), 1);
  const int recent = recent_callers.load(std::memory_order_relaxed);
  if (recent <= present) return present;
  if (Clock::now().time_since_epoch().count() < recent_until.load(std::memory_order_relaxed)) return recent;
  recent_callers.store(0, std::memory_order_relaxed);
  return present;
}

// One thread of the pool. A caller calls try_borrow() first and give_back() last. For each job in between it
// calls offer(), wake() if the worker is asleep, run_if_not_started() and wait_until_done().
class Worker {
 public:
  // Starts the thread on first use. If the thread cannot be started, jobs simply run on fewer threads.
  bool try_borrow() {
    if (is_borrowed_.load(std::memory_order_relaxed)) return false;
    if (is_borrowed_.exchange(true, std::memory_order_acquire)) return false;
    if (!is_started_) is_started_ = start();
    if (is_started_) return true;
    give_back();
    return false;
  }
  void give_back() { is_borrowed_.store(false, std::memory_order_release); }

  // After this part, the worker spins only while there are at most `max_callers` callers. More callers than
  // that need its core. There is no locked instruction here, so the offers to a whole team overlap in time.
  void offer(const JobPart& body, int part, int parts, int max_callers, AddressRange expected) {
    body_ = &body;
    part_ = part;
    parts_ = parts;
    max_callers_ = max_callers;
    expected_ = expected;
    state_.store(offered, std::memory_order_release);
  }

  // A fence must stand between offer() and this.
  bool is_asleep() const { return is_asleep_.load(std::memory_order_relaxed); }
  void wake() { platform::futex_wake(state_); }
  // Has this worker wake another one as soon as it wakes itself. It can take two such requests.
  void pass_wake_on(Worker& other, size_t request) { to_wake_[request].store(&other); }

  // Takes the offer back and runs the part on the calling thread, unless the worker has begun it.
  void run_if_not_started() {
    uint32_t expected = offered;
    if (state_.load(std::memory_order_relaxed) == offered && state_.compare_exchange_strong(expected, idle))
      run_part();
  }

  bool is_running() const { return state_.load(std::memory_order_relaxed) == running; }

  void wait_until_done() {
    constexpr int kSpinsBeforeYield = 4096;
    int spins = 0;
    while (state_.load(std::memory_order_acquire) == running) {
      if (spins < kSpinsBeforeYield) {
        cpu_relax();
        ++spins;
      } else {
        std::this_thread::yield();
      }
    }
  }

 private:
  enum State : uint8_t { idle, offered, running };

  bool start() {
    const auto main = [](void* self) -> void* { static_cast<Worker*>(self)->serve(); };
    return platform::start_background_thread("taper", main, this);
  }

  void run_part() { (*body_)(part_, parts_); }

  void run_part_and_prefetch() {
    // Once the worker is idle, the next offer may overwrite these.
    const AddressRange expected = expected_;
    const int part = part_;
    const int parts = parts_;
    run_part();
    state_.store(idle, std::memory_order_release);
    prefetch_part(expected, part, parts, [&] { return state_.load(std::memory_order_relaxed) == idle; });
  }

  [[noreturn]] void serve() {
    constexpr int kSpinsBetweenClockReads = 64;
    std::fesetenv(FE_DFL_ENV);
    is_in_job = true;
    int max_callers = kMaxThreads;
    while (true) {
      const auto deadline = Clock::now() + kSpinTime;
      const auto may_spin = [&] {
        return callers.load(std::memory_order_relaxed) <= max_callers && Clock::now() < deadline;
      };
      for (int spins = 1; state_.load(std::memory_order_relaxed) == idle; ++spins) {
        if (spins % kSpinsBetweenClockReads == 0 && !may_spin()) break;
        cpu_relax();
      }
      uint32_t state = offered;
      if (state_.compare_exchange_strong(state, running)) {
        max_callers = max_callers_;
        run_part_and_prefetch();
      } else if (!may_spin()) {
        sleep();
      }
    }
  }

  void sleep() {
    is_asleep_ = true;
    if (state_ == idle) platform::futex_wait(state_, idle);
    is_asleep_ = false;
    for (std::atomic<Worker*>& request : to_wake_) {
      if (Worker* other = request.exchange(nullptr)) other->wake();
    }
  }

  // The worker spins on this cache line, which also holds the offer.
  alignas(64) std::atomic<uint32_t> state_{idle};
  int part_ = 0;
  int parts_ = 0;
  int max_callers_ = 0;
  const JobPart* body_ = nullptr;
  AddressRange expected_;
  // A worker that stays awake does not touch this cache line.
  alignas(64) std::atomic<bool> is_borrowed_{false};
  std::atomic<bool> is_asleep_{false};
  std::array<std::atomic<Worker*>, 2> to_wake_{};
  bool is_started_ = false;
};

// A Worker has no destructor, because its thread outlives main().
constinit std::array<Worker, kMaxThreads - 1> workers;

// The child of a fork has none of the workers' threads, and may have another affinity mask.
void reset_pool_in_child() {
  std::construct_at(&workers);
  if (current_team) current_team->forget_workers();
  callers = is_caller ? 1 : 0;
  recent_callers = 0;
  cached_default_threads = 0;
}

[[gnu::constructor]] void reset_pool_after_forks() {
  platform::add_fork_handlers({.in_child = reset_pool_in_child});
}

// Wakes those of the workers that sleep. Waking one takes microseconds, so the caller wakes two, and each of
// those wakes two more.
void wake_sleepers(std::span<const int16_t> team) {
  std::array<int16_t, kMaxThreads> sleepers;
  size_t count = 0;
  for (const int16_t index : team) {
    if (!workers[index].is_asleep()) continue;
    if (count >= 2) workers[sleepers[count / 2 - 1]].pass_wake_on(workers[index], count % 2);
    sleepers[count++] = index;
  }
  for (size_t i = 0; i < std::min<size_t>(count, 2); ++i) workers[sleepers[i]].wake();
}

int default_threads() {
  const char* text = std::getenv("TAPER_NUM_THREADS");
  if (!text || *text == '\0')
    return std::clamp(platform::usable_cores() / processes_sharing_cpus, 1, kMaxThreads);
  const int count = parse_decimal<int>(text).value_or(0);
  check(count >= 1 && count <= kMaxThreads,
        "TAPER_NUM_THREADS is '{}', but must be a whole number from 1 to {}", text, kMaxThreads);
  return count;
}

}  // namespace

Team::Team() : is_outermost_(!current_team) {
  if (is_outermost_) current_team = this;
}

Team::~Team() {
  if (!is_outermost_) return;
  shrink_to(0);
  current_team = nullptr;
}

void Team::expect(AddressRange weight) {
  if (current_team) current_team->expected_ = weight;
}

void Team::shrink_to(int size) {
  for (; size_ > size; --size_) workers[members_[size_ - 1]].give_back();
}

void Team::grow_to(int size, int pool_size) {
  for (int i = 0; i < pool_size - 1 && size_ < size; ++i) {
    if (workers[i].try_borrow()) members_[size_++] = static_cast<int16_t>(i);
  }
}

void Team::run(int wanted, int pool_size, const JobPart& body) {
  const int allowed = std::max(pool_size / competing_callers() - 1, 0);
  shrink_to(allowed);
  grow_to(std::min(wanted - 1, allowed), pool_size);
  const std::span helpers(members_.data(), std::min(wanted - 1, size_));
  const auto parts = static_cast<int>(helpers.size()) + 1;
  for (int part = 1; part < parts; ++part) {
    // As callers arrive, the workers with the highest indices are the first to give up their cores.
    const int index = helpers[part - 1];
    workers[index].offer(body, part, parts, pool_size - 1 - index, expected_);
  }
  std::atomic_thread_fence(std::memory_order_seq_cst);
  wake_sleepers(helpers);
  body(0, parts);
  for (int part = parts - 1; part > 0; --part) workers[helpers[part - 1]].run_if_not_started();
  prefetch_part(expected_, 0, parts, [&] { return parts > 1 && workers[helpers.back()].is_running(); });
  for (const int16_t index : helpers) workers[index].wait_until_done();
}

void run_job(int wanted, int pool_size, const JobPart& body) {
  if (is_in_job) return body(0, 1);
  const Scoped nested(is_in_job, true);
  if (ScalingModel* model = ScalingModel::current()) return model->run_job(wanted, body);
  Team for_this_job;
  current_team->run(wanted, pool_size, body);
}

void share_cpus(int processes) {
  processes_sharing_cpus = processes;
  cached_default_threads = 0;
}

int checked_threads(int count, int min) {
  check(count >= min && count <= kMaxThreads, "the number of threads must be from {} to {}, not {}", min,
        kMaxThreads, count);
  return count;
}

ThreadScope::ThreadScope(int threads)
    : threads_(scope_threads, threads > 0 ? threads : scope_threads), is_outermost_(!is_caller) {
  is_caller = true;
  if (is_outermost_) callers.fetch_add(1, std::memory_order_relaxed);
}

ThreadScope::~ThreadScope() {
  if (!is_outermost_) return;
  is_caller = false;
  const int callers_before = callers.fetch_sub(1, std::memory_order_relaxed);
  if (callers_before == 1 || callers_before < competing_callers()) return;
  const Clock::time_point until = Clock::now() + kCallerGracePeriod;
  recent_until.store(until.time_since_epoch().count(), std::memory_order_relaxed);
  recent_callers.store(callers_before, std::memory_order_relaxed);
}

int ThreadScope::threads() { return scope_threads; }

Context::Context() : threads_(scope_threads > 0 ? scope_threads : get_num_threads()) {}

}  // namespace taper::detail

namespace taper {

int get_num_threads() {
  const int chosen = detail::chosen_threads.load(std::memory_order_relaxed);
  if (chosen > 0) return chosen;
  int count = detail::cached_default_threads.load(std::memory_order_relaxed);
  if (count == 0) {
    count = detail::default_threads();
    detail::cached_default_threads = count;
  }
  return count;
}

void set_num_threads(int count) { detail::chosen_threads = detail::checked_threads(count, 1); }

}  // namespace taper
