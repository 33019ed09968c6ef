// The process's workers. A caller borrows idle ones for one job, after which they spin briefly and then
// sleep.
#include <pthread.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cfenv>
#include <charconv>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <exception>
#include <memory>
#include <thread>
#include <utility>

#include "base/cancel.h"
#include "base/check.h"
#include "base/context.h"
#include "base/machine.h"
#include "base/memory.h"
#include "base/mutex.h"

namespace taper::detail {
namespace {

using Clock = std::chrono::steady_clock;
using Part = FunctionRef<void(int part, int parts)>;

// A piece that may change threads is some 20 microseconds of work at least.
constexpr int64_t kGrainsInPiece = 8;
constexpr int64_t kPiecesInPart = 12;
// Some 20 milliseconds, after which work that can be cancelled asks.
constexpr int64_t kLongestPiece = Context::kGrain << 13;
// Long enough to bridge the serial steps between two kernels of a model.
constexpr auto kSpinTime = std::chrono::microseconds(400);
// A caller that has just finished is likely to be back, so its core stays its own for this long.
constexpr auto kCallerPause = std::chrono::milliseconds(5);

constinit std::atomic<int> chosen_threads{0}, found_threads{0};  // 0 until set, and until first needed.
constinit std::atomic<int> sharers{1};
constinit std::atomic<int> callers{0};              // Threads that are in a ThreadScope.
constinit std::atomic<int> recent_callers{0};       // Their number before the last one left,
constinit std::atomic<Clock::rep> recent_until{0};  // for as long as that counts.
constinit thread_local int own_threads = 0;
constinit thread_local bool is_caller = false, is_in_job = false;

void relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// The callers that share the cores.
int crowd() {
  const int now = std::max(callers.load(std::memory_order_relaxed), 1);
  const int recent = recent_callers.load(std::memory_order_relaxed);
  if (recent <= now) return now;
  if (Clock::now().time_since_epoch().count() < recent_until.load(std::memory_order_relaxed)) return recent;
  recent_callers.store(0, std::memory_order_relaxed);
  return now;
}

class Worker {
 public:
  // A worker that cannot start only makes jobs slower.
  bool borrow() {
    if (is_borrowed_.load(std::memory_order_relaxed) ||
        is_borrowed_.exchange(true, std::memory_order_acquire))
      return false;
    if (!is_started_) is_started_ = start();
    return is_started_ || (give_back(), false);
  }
  void give_back() { is_borrowed_.store(false, std::memory_order_release); }

  // It stops spinning once there are more than `room` callers, who need its core.
  void offer(const Part& body, int part, int parts, int room) {
    body_ = &body;
    part_ = part;
    parts_ = parts;
    room_ = room;
    if (state_.exchange(offered, std::memory_order_acq_rel) == asleep) futex_wake(state_);
  }

  // Runs the part here if the worker has not yet begun it.
  void help() {
    uint32_t expected = offered;
    if (state_.load(std::memory_order_relaxed) == offered && state_.compare_exchange_strong(expected, idle))
      run();
  }

  void finish() {
    for (int spins = 0; state_.load(std::memory_order_acquire) == running; spins = std::min(spins + 1, 4096))
      spins < 4096 ? relax() : std::this_thread::yield();
  }

 private:
  enum State : uint8_t { idle, asleep, offered, running };

  bool start() {
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &before);  // Signals are for the host's own threads.
    pthread_t thread{};
    const auto main = [](void* self) -> void* { static_cast<Worker*>(self)->work(); };
    const bool started = pthread_create(&thread, nullptr, main, this) == 0;
    if (started) {
      pthread_setname_np(thread, "taper");
      pthread_detach(thread);
    }
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    return started;
  }

  void run() { (*body_)(part_, parts_); }

  [[noreturn]] void work() {
    std::fesetenv(FE_DFL_ENV);
    is_in_job = true;
    for (int room = kMaxThreads;;) {
      const auto deadline = Clock::now() + kSpinTime;
      const auto is_wanted = [&] {
        return callers.load(std::memory_order_relaxed) <= room && Clock::now() < deadline;
      };
      for (int spins = 1; state_.load(std::memory_order_relaxed) == idle && (spins % 64 != 0 || is_wanted());
           ++spins)
        relax();
      if (uint32_t state = offered; state_.compare_exchange_strong(state, running)) {
        room = room_;
        run();
        state_.store(idle, std::memory_order_release);
      } else if (state == asleep || (!is_wanted() && state_.compare_exchange_strong(state, asleep))) {
        futex_wait(state_, asleep);
      }
    }
  }

  alignas(64) std::atomic<uint32_t> state_{idle};
  int part_ = 0, parts_ = 0, room_ = 0;
  const Part* body_ = nullptr;
  // Only callers touch this line.
  alignas(64) std::atomic<bool> is_borrowed_{false};
  bool is_started_ = false;
};

// They have no destructor, as they outlive main().
constinit std::array<Worker, kMaxThreads - 1> workers;

// A child has none of the threads, and may have another affinity mask.
[[gnu::constructor]] void start_afresh_after_forks() {
  pthread_atfork(nullptr, nullptr, [] {
    std::construct_at(&workers);
    callers = is_caller ? 1 : 0;
    recent_callers = 0;
    found_threads = 0;
  });
}

// Runs the parts of `body`, which must not throw, side by side: as many as `wanted` and this caller's share
// of `capacity` allow.
void run_parts(int wanted, int capacity, const Part& body) {
  wanted = is_in_job ? 1 : std::min(wanted, capacity / crowd());
  const Scoped nested(is_in_job, true);
  std::array<int16_t, kMaxThreads> team;
  int helpers = 0;
  for (int i = 0; i < capacity - 1 && helpers < wanted - 1; ++i) {
    if (workers[i].borrow()) team[helpers++] = static_cast<int16_t>(i);
  }
  for (int i = 0; i < helpers; ++i) workers[team[i]].offer(body, i + 1, helpers + 1, capacity - 1 - team[i]);
  body(0, helpers + 1);
  for (int i = helpers - 1; i >= 0; --i) workers[team[i]].help();
  for (int i = 0; i < helpers; ++i) {
    workers[team[i]].finish();
    workers[team[i]].give_back();
  }
}

int default_threads() {
  const char* text = std::getenv("TAPER_NUM_THREADS");
  if (!text || *text == '\0') return std::clamp(usable_cpus() / sharers, 1, kMaxThreads);
  int count = 0;
  const char* end = text + std::strlen(text);
  check(std::from_chars(text, end, count).ptr == end && count >= 1 && count <= kMaxThreads,
        "TAPER_NUM_THREADS is '{}', but must be a whole number from 1 to {}", text, kMaxThreads);
  return count;
}

}  // namespace

void share_cpus(int processes) {
  sharers = processes;
  found_threads = 0;
}

int checked_threads(int count, int least) {
  check(count >= least && count <= kMaxThreads, "the number of threads must be from {} to {}, not {}", least,
        kMaxThreads, count);
  return count;
}

ThreadScope::ThreadScope(int threads)
    : threads_(own_threads, threads > 0 ? threads : own_threads),
      is_outermost_(!std::exchange(is_caller, true)) {
  if (is_outermost_) callers.fetch_add(1, std::memory_order_relaxed);
}

ThreadScope::~ThreadScope() {
  if (!is_outermost_) return;
  is_caller = false;
  const int before = callers.fetch_sub(1, std::memory_order_relaxed);
  if (before == 1 || before < crowd()) return;
  recent_until.store((Clock::now() + kCallerPause).time_since_epoch().count(), std::memory_order_relaxed);
  recent_callers.store(before, std::memory_order_relaxed);
}

int ThreadScope::threads() { return own_threads; }

Context::Context() : threads_(own_threads > 0 ? own_threads : get_num_threads()) {}

void Context::parallel_for(int64_t count, int64_t cost, FunctionRef<void(int64_t, int64_t)> body,
                           int64_t granule) const {
  if (count <= 0) return;
  cost = std::max<int64_t>(cost, 1);
  const int64_t per_part = std::max<int64_t>(1, kGrain / cost);
  if (count < 2 * per_part) return body(0, count);
  const auto wanted = static_cast<int>(std::min<int64_t>(threads_, count / per_part));
  const int64_t longest =
      cancel_guard ? round_up(std::max<int64_t>(1, kLongestPiece / cost), granule) : count;
  if (wanted == 1 && count <= longest) return body(0, count);

  // Cores differ in speed, and share themselves with other work. So a long part is cut into pieces,
  // and a thread that has finished its own takes what is left of the others'.
  struct alignas(64) Cursor {
    int64_t taken;
  };
  const int64_t piece = std::min(
      longest, round_up(std::max(per_part * kGrainsInPiece, count / wanted / kPiecesInPart), granule));
  const bool is_cut = count / wanted >= 2 * piece || count > longest;
  const Scratch<Cursor> cursors(is_cut ? wanted : 0);
  std::fill_n(cursors.data(), is_cut ? wanted : 0, Cursor{});
  std::atomic<bool> has_failed = false;
  std::exception_ptr error;
  run_parts(wanted, std::max(threads_, get_num_threads()), [&](int own, int parts) {
    const auto start = [&](int64_t part) { return count / parts * part + std::min(part, count % parts); };
    const int64_t step = parts == 1 ? longest : piece;
    try {
      if (!is_cut || (parts == 1 && count <= longest)) return body(start(own), start(own + 1));
      for (int i = 0; i < parts; ++i) {
        const int part = (own + i) % parts;
        const int64_t first = ceil_div(start(part), step);
        for (int64_t begin = 0;
             (begin = (first + std::atomic_ref(cursors[part].taken)++) * step) < start(part + 1) &&
             !has_failed;) {
          if (count > longest) stop_if_cancelled();
          body(begin, std::min(begin + step, count));
        }
      }
    } catch (...) {
      if (!has_failed.exchange(true)) error = std::current_exception();
    }
  });
  if (error) std::rethrow_exception(error);
}

}  // namespace taper::detail

namespace taper {

int get_num_threads() {
  using namespace detail;
  if (const int chosen = chosen_threads.load(std::memory_order_relaxed); chosen > 0) return chosen;
  if (found_threads.load(std::memory_order_relaxed) == 0) found_threads = default_threads();
  return found_threads.load(std::memory_order_relaxed);
}

void set_num_threads(int count) { detail::chosen_threads = detail::checked_threads(count, 1); }

}  // namespace taper
