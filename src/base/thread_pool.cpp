// The process's worker threads, and parallel_for() on top of them.
//
// There is no queue. A caller borrows the workers that are idle, gives each one part of its job, and runs a
// part itself. It never waits for a busy worker, so nested and concurrent callers cannot deadlock. After a
// job, a worker spins for a short time in case another job follows, and then sleeps.
#include <algorithm>
#include <array>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <cstdlib>
#include <exception>
#include <memory>
#include <thread>
#include <utility>

#include "base/cancel.h"
#include "base/check.h"
#include "base/context.h"
#include "base/machine.h"
#include "base/memory.h"
#include "base/platform/host.h"
#include "base/platform/process.h"
#include "base/platform/threads.h"
#include "base/text.h"

namespace taper::detail {
namespace {

using Clock = std::chrono::steady_clock;
// Runs part number `part` of a job that has been divided among `parts` threads. It must not throw.
using JobPart = FunctionRef<void(int part, int parts)>;

// A long part is cut into chunks, which other threads may steal. A chunk is at least about 20 microseconds of
// work, so that stealing it is worth the cost.
constexpr int64_t kMinGrainsPerChunk = 8;
constexpr int64_t kChunksPerPart = 12;
// Work that can be cancelled checks for that after about 20 milliseconds.
constexpr int64_t kMaxCostBetweenCancelChecks = Context::kGrain << 13;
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

// Tells the CPU that this thread is in a spin loop.
void cpu_relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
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

// One thread of the pool. A caller calls try_borrow(), offer(), run_if_not_started(), wait_until_done() and
// give_back(), in that order.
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
  // that need its core.
  void offer(const JobPart& body, int part, int parts, int max_callers) {
    body_ = &body;
    part_ = part;
    parts_ = parts;
    max_callers_ = max_callers;
    if (state_.exchange(offered, std::memory_order_acq_rel) == asleep) platform::futex_wake(state_);
  }

  // Takes the offer back and runs the part on the calling thread, unless the worker has begun it.
  void run_if_not_started() {
    uint32_t expected = offered;
    if (state_.load(std::memory_order_relaxed) == offered && state_.compare_exchange_strong(expected, idle))
      run_part();
  }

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
  enum State : uint8_t { idle, asleep, offered, running };

  bool start() {
    const auto main = [](void* self) -> void* { static_cast<Worker*>(self)->serve(); };
    return platform::start_background_thread("taper", main, this);
  }

  void run_part() { (*body_)(part_, parts_); }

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
        run_part();
        state_.store(idle, std::memory_order_release);
      } else if (state == asleep || (!may_spin() && state_.compare_exchange_strong(state, asleep))) {
        platform::futex_wait(state_, asleep);
      }
    }
  }

  // The worker spins on this cache line, which also holds the offer.
  alignas(64) std::atomic<uint32_t> state_{idle};
  int part_ = 0;
  int parts_ = 0;
  int max_callers_ = 0;
  const JobPart* body_ = nullptr;
  // Only callers touch this cache line.
  alignas(64) std::atomic<bool> is_borrowed_{false};
  bool is_started_ = false;
};

// A Worker has no destructor, because its thread outlives main().
constinit std::array<Worker, kMaxThreads - 1> workers;

// The child of a fork has none of the workers' threads, and may have another affinity mask.
void reset_pool_in_child() {
  std::construct_at(&workers);
  callers = is_caller ? 1 : 0;
  recent_callers = 0;
  cached_default_threads = 0;
}

[[gnu::constructor]] void reset_pool_after_forks() {
  platform::add_fork_handlers({.in_child = reset_pool_in_child});
}

// Divides `body` among at most `wanted` threads, the calling one included, and returns when all parts are
// done. `pool_size` is the number of threads that all callers may use together.
void run_job(int wanted, int pool_size, const JobPart& body) {
  wanted = is_in_job ? 1 : std::min(wanted, pool_size / competing_callers());
  const Scoped nested(is_in_job, true);
  std::array<int16_t, kMaxThreads> borrowed;  // Indices into `workers`.
  int helpers = 0;
  for (int i = 0; i < pool_size - 1 && helpers < wanted - 1; ++i) {
    if (workers[i].try_borrow()) borrowed[helpers++] = static_cast<int16_t>(i);
  }
  const int parts = helpers + 1;
  for (int i = 0; i < helpers; ++i) {
    // As callers arrive, the workers with the highest indices are the first to give up their cores.
    const int max_callers = pool_size - 1 - borrowed[i];
    workers[borrowed[i]].offer(body, i + 1, parts, max_callers);
  }
  body(0, parts);
  for (int i = helpers - 1; i >= 0; --i) workers[borrowed[i]].run_if_not_started();
  for (int i = 0; i < helpers; ++i) {
    workers[borrowed[i]].wait_until_done();
    workers[borrowed[i]].give_back();
  }
}

int default_threads() {
  const char* text = std::getenv("TAPER_NUM_THREADS");
  if (!text || *text == '\0')
    return std::clamp(platform::usable_cpus() / processes_sharing_cpus, 1, kMaxThreads);
  const int count = parse_decimal<int>(text).value_or(0);
  check(count >= 1 && count <= kMaxThreads,
        "TAPER_NUM_THREADS is '{}', but must be a whole number from 1 to {}", text, kMaxThreads);
  return count;
}

}  // namespace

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

void Context::parallel_for(int64_t count, int64_t cost, FunctionRef<void(int64_t, int64_t)> body,
                           int64_t granule) const {
  if (count <= 0) return;
  cost = std::max<int64_t>(cost, 1);
  const int64_t items_per_grain = std::max<int64_t>(1, kGrain / cost);
  if (count < 2 * items_per_grain) return body(0, count);
  const auto wanted = static_cast<int>(std::min<int64_t>(threads_, count / items_per_grain));
  // The most items that may run without a check for cancelling.
  const int64_t max_chunk =
      cancel_guard() ? round_up(std::max<int64_t>(1, kMaxCostBetweenCancelChecks / cost), granule) : count;
  const bool checks_cancel = count > max_chunk;
  if (wanted == 1 && !checks_cancel) return body(0, count);

  // Cores differ in speed, and have other work to do. So a long part is cut into chunks, and a thread that
  // has finished its own part steals the chunks that are left in the others. Each part counts its taken
  // chunks.
  struct alignas(64) ChunkCounter {
    int64_t taken;
  };
  const int64_t even_chunk = std::max(items_per_grain * kMinGrainsPerChunk, count / wanted / kChunksPerPart);
  const int64_t chunk = std::min(max_chunk, round_up(even_chunk, granule));
  const bool is_chunked = count / wanted >= 2 * chunk || checks_cancel;
  const int counter_count = is_chunked ? wanted : 0;
  const Scratch<ChunkCounter> counters(counter_count);
  std::fill_n(counters.data(), counter_count, ChunkCounter{});

  std::atomic<bool> has_failed = false;
  const auto run_part = [&](int own_part, int parts) {
    const auto part_begin = [&](int64_t part) {
      return count / parts * part + std::min(part, count % parts);
    };
    if (!is_chunked || (parts == 1 && !checks_cancel))
      return body(part_begin(own_part), part_begin(own_part + 1));
    // A chunk starts at a multiple of `step`, and belongs to the part in which it starts.
    const int64_t step = parts == 1 ? max_chunk : chunk;
    for (int i = 0; i < parts; ++i) {
      const int part = (own_part + i) % parts;
      const int64_t first_chunk = ceil_div(part_begin(part), step);
      const int64_t part_end = part_begin(part + 1);
      while (!has_failed) {
        const int64_t begin = (first_chunk + std::atomic_ref(counters[part].taken).fetch_add(1)) * step;
        if (begin >= part_end) break;
        if (checks_cancel) stop_if_cancelled();
        body(begin, std::min(begin + step, count));
      }
    }
  };

  std::exception_ptr first_error;
  run_job(wanted, std::max(threads_, get_num_threads()), [&](int part, int parts) {
    try {
      run_part(part, parts);
    } catch (...) {
      if (!has_failed.exchange(true)) first_error = std::current_exception();
    }
  });
  if (first_error) std::rethrow_exception(first_error);
}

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
