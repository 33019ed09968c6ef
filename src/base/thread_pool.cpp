// The process's one pool of workers, which spin briefly after a job and then sleep.
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <charconv>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "base/check.h"
#include "base/context.h"
#include "base/machine.h"
#include "base/memory.h"

namespace taper::detail {
namespace {

constexpr int kMaxThreads = 1024;
// A piece that may change threads is some 20 microseconds of work at least.
constexpr int64_t kGrainsInPiece = 8;
constexpr int64_t kPiecesInPart = 12;
// Long enough to bridge the serial steps between two kernels of a model.
constexpr auto kSpinTime = std::chrono::microseconds(400);

void relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

class Pool {
 public:
  // Runs body(0) to body(parts - 1), or nothing if another caller has the pool.
  bool try_run(int threads, int parts, FunctionRef<void(int)> body) {
    if (busy_.exchange(true, std::memory_order_acquire)) return false;
    if (threads != threads_) restart(threads);
    body_ = &body;
    unfinished_.store(parts, std::memory_order_relaxed);
    unclaimed_.store(parts - 1);
    if (sleepers_.load() > 0) wake();
    run_part(0);
    while (claim_and_run()) {
    }
    for (int spins = 0; unfinished_.load(std::memory_order_acquire) != 0; spins = std::min(spins + 1, 4096)) {
      spins < 4096 ? relax() : std::this_thread::yield();
    }
    const std::exception_ptr error = std::exchange(error_, nullptr);
    busy_.store(false, std::memory_order_release);
    if (error) std::rethrow_exception(error);
    return true;
  }

 private:
  void wake() {
    const std::lock_guard lock(mutex_);
    wakeup_.notify_all();
  }

  // The caller takes every part that no worker claims, so a worker that cannot start is only slower.
  void restart(int threads) {
    stop_.store(true);
    wake();
    for (std::thread& worker : workers_) worker.join();
    workers_.clear();
    stop_.store(false);
    threads_ = threads;
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &before);  // Signals are for the host's own threads.
    try {
      for (int i = 1; i < threads; ++i) workers_.emplace_back([this] { work(); });
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch)
    }
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
  }

  void run_part(int part) {
    try {
      (*body_)(part);
    } catch (...) {
      const std::lock_guard lock(mutex_);
      if (!error_) error_ = std::current_exception();
    }
    unfinished_.fetch_sub(1, std::memory_order_release);
  }

  // The job is read only after a claim, and its owner waits for every claim, so it is never stale.
  bool claim_and_run() {
    int part = unclaimed_.load(std::memory_order_relaxed);
    while (part > 0) {
      if (!unclaimed_.compare_exchange_weak(part, part - 1, std::memory_order_acquire)) continue;
      run_part(part);
      return true;
    }
    return false;
  }

  void work() {
    using Clock = std::chrono::steady_clock;
    const auto wanted = [this] { return unclaimed_.load() > 0 || stop_.load(); };
    while (!stop_.load()) {
      if (claim_and_run()) continue;
      const auto deadline = Clock::now() + kSpinTime;
      for (int spins = 1; !wanted() && (spins % 64 != 0 || Clock::now() < deadline); ++spins) relax();
      if (wanted() || Clock::now() < deadline) continue;
      std::unique_lock lock(mutex_);
      ++sleepers_;
      wakeup_.wait(lock, wanted);
      --sleepers_;
    }
  }

  alignas(64) std::atomic<int> unclaimed_{0};
  std::atomic<bool> stop_{false};
  const FunctionRef<void(int)>* body_ = nullptr;
  alignas(64) std::atomic<int> unfinished_{0};
  alignas(64) std::atomic<bool> busy_{false};
  std::atomic<int> sleepers_{0};
  int threads_ = 1;
  std::exception_ptr error_;
  std::mutex mutex_;
  std::condition_variable wakeup_;
  std::vector<std::thread> workers_;
};

// Never destroyed, as workers may outlive main(). A forked child has none of them, and starts afresh.
Pool*& pool() {
  static Pool* instance = [] {
    pthread_atfork(nullptr, nullptr, [] { pool() = new Pool; });
    return new Pool;
  }();
  return instance;
}

int default_threads() {
  const char* text = std::getenv("TAPER_NUM_THREADS");
  if (!text || *text == '\0') return std::min(usable_cpus(), kMaxThreads);
  int count = 0;
  const char* end = text + std::strlen(text);
  check(std::from_chars(text, end, count).ptr == end && count >= 1 && count <= kMaxThreads,
        "TAPER_NUM_THREADS is '{}', but must be a whole number from 1 to {}", text, kMaxThreads);
  return count;
}

std::atomic<int> thread_count{0};  // 0 until first read or set.

}  // namespace

void Context::parallel_for(int64_t count, int64_t cost, FunctionRef<void(int64_t, int64_t)> body,
                           int64_t granule) const {
  if (count <= 0) return;
  const int64_t per_part = std::max<int64_t>(1, kGrain / std::max<int64_t>(cost, 1));
  const auto parts = static_cast<int>(std::min<int64_t>(threads_, count / per_part));
  if (parts <= 1) return body(0, count);
  const auto start = [&](int64_t part) { return count / parts * part + std::min(part, count % parts); };
  const int64_t piece = round_up(std::max(per_part * kGrainsInPiece, count / parts / kPiecesInPart), granule);
  if (count / parts < 2 * piece) {
    if (!pool()->try_run(threads_, parts, [&](int part) { body(start(part), start(part + 1)); }))
      body(0, count);
    return;
  }
  // Cores differ in speed, and share themselves with other work. So a long part is cut into pieces,
  // and a thread that has finished its own takes what is left of the others'.
  struct alignas(64) Cursor {
    int64_t piece;
  };
  const Scratch<Cursor> cursors(parts);
  for (int part = 0; part < parts; ++part) cursors[part].piece = ceil_div(start(part), piece);
  const auto run_part = [&](int own) {
    for (int i = 0; i < parts; ++i) {
      const int part = (own + i) % parts;
      for (int64_t begin = 0; (begin = std::atomic_ref(cursors[part].piece)++ * piece) < start(part + 1);)
        body(begin, std::min(begin + piece, count));
    }
  };
  if (!pool()->try_run(threads_, parts, run_part)) body(0, count);
}

}  // namespace taper::detail

namespace taper {

int get_num_threads() {
  if (detail::thread_count.load(std::memory_order_relaxed) == 0)
    detail::thread_count = detail::default_threads();
  return detail::thread_count.load(std::memory_order_relaxed);
}

void set_num_threads(int count) {
  detail::check(count >= 1 && count <= detail::kMaxThreads,
                "the number of threads must be from 1 to {}, not {}", detail::kMaxThreads, count);
  detail::thread_count = count;
}

}  // namespace taper
