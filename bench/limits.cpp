// Measures the machine's two ceilings, and prints them as JSON: float32 multiply-adds from registers, and
// reads from memory. run.py compiles it for the machine at hand, and gives the number of threads.
#include <sched.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <string>
#include <thread>
#include <utility>
#include <vector>

namespace {

#if defined(__AVX512F__)
constexpr size_t kVectorBytes = 64;
#elif defined(__AVX__)
constexpr size_t kVectorBytes = 32;
#else
constexpr size_t kVectorBytes = 16;
#endif
using Vector = float __attribute__((vector_size(kVectorBytes)));

volatile float opaque = 0.25F;  // So that no work can be done by the compiler, or dropped.

// Independent chains, enough of them to fill every multiplier's pipeline.
template <size_t... kChain>
double multiply_add(std::index_sequence<kChain...> /*unused*/) {
  constexpr int kTurns = 20'000'000;
  const Vector factor = Vector{} + opaque;
  std::array sums{(factor + static_cast<float>(kChain))...};
  for (int turn = 0; turn < kTurns; ++turn) ((sums[kChain] = sums[kChain] * factor + factor), ...);
  opaque = (sums[kChain] + ...)[0] * 0 + factor[0];
  return 2.0 * kTurns * sizeof sums / sizeof(float);
}

// Several streams keep more misses in flight than one.
template <size_t... kStream>
double read(const Vector* data, size_t count, std::index_sequence<kStream...> /*unused*/) {
  const size_t length =
      count / sizeof...(kStream) - 4160 / sizeof(Vector);  // Or the streams would share cache sets.
  std::array<Vector, sizeof...(kStream)> sums{};
  for (size_t i = 0; i < length; ++i) ((sums[kStream] += data[kStream * length + i]), ...);
  opaque = (sums[kStream] + ...)[0] * 0 + 0.25F;
  return static_cast<double>(length * sizeof sums);
}

// The rates of several rounds in rising order, in units of `work` for each second. Each thread has a CPU of
// its own.
template <class Work>
std::vector<double> rates_of(int threads, Work work) {
  cpu_set_t allowed;
  sched_getaffinity(0, sizeof allowed, &allowed);
  std::vector<double> rates;
  for (int round = 0; round < 9; ++round) {
    std::vector<std::thread> pool;
    std::vector<double> done(threads);
    const auto start = std::chrono::steady_clock::now();
    for (int thread = 0, cpu = -1; thread < threads; ++thread) {
      do cpu = (cpu + 1) % CPU_SETSIZE;
      while (!CPU_ISSET(cpu, &allowed));
      pool.emplace_back([&, thread, cpu] {
        cpu_set_t one{};
        CPU_SET(cpu, &one);
        sched_setaffinity(0, sizeof one, &one);
        done[thread] = work(thread);
      });
    }
    for (std::thread& thread : pool) thread.join();
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    rates.push_back(done[0] * threads / seconds.count());
  }
  std::ranges::sort(rates);
  return rates;
}

}  // namespace

int main(int argc, char** argv) {
  constexpr size_t kBytes = size_t{1} << 30;
  const int threads = argc > 1 ? std::stoi(argv[1]) : 1;
  void* memory = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) {
    std::perror("cannot allocate a gigabyte");
    return 1;
  }
  madvise(memory, kBytes, MADV_HUGEPAGE);  // As Taper's weights are.
  std::memset(memory, 0x3F, kBytes);
  const size_t share = kBytes / sizeof(Vector) / threads;
  const double flops =
      rates_of(threads, [](int) { return multiply_add(std::make_index_sequence<12>()); }).back();
  double best = 0;
  double typical = 0;
  const auto read_with = [&](auto streams) {
    const std::vector<double> rates = rates_of(threads, [&](int thread) {
      return read(static_cast<const Vector*>(memory) + thread * share, share, streams);
    });
    best = std::max(best, rates.back());
    typical = std::max(typical, rates[rates.size() / 2]);
  };
  read_with(std::make_index_sequence<2>());
  read_with(std::make_index_sequence<4>());
  read_with(std::make_index_sequence<8>());
  std::printf("{\"flops\": %.0f, \"bandwidth\": %.0f, \"median_bandwidth\": %.0f}\n", flops, best, typical);
}
