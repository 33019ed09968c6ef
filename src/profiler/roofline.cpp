#include "profiler/roofline.h"

#include <map>

#include "backends/cpu/kernels/matmul/matrix_units.h"
#include "base/mutex.h"
#include "profiler/log.h"

namespace taper::detail::profiling {
namespace {

// A working set of this size is taken to exceed every cache.
constexpr int64_t kMainMemoryBytes = int64_t{256} << 20;

// Returns the best rate per second over some rounds. In each round every thread calls work(thread), which
// returns the amount that it did.
double best_rate(int rounds, FunctionRef<double(int64_t)> work) {
  const Context context;
  std::vector<double> done(context.threads());
  double best = 0;
  for (int round = 0; round < rounds; ++round) {
    const int64_t start = now();
    context.parallel_for(context.threads(), Context::kGrain, [&](int64_t begin, int64_t end) {
      for (int64_t thread = begin; thread < end; ++thread) done[thread] = work(thread);
    });
    const auto time = static_cast<double>(now() - start);
    best = std::max(best, done[0] * context.threads() / time * 1e9);
  }
  return best;
}

// Returns the peak FLOP rate of a low-precision format, or 0 if this CPU has no micro-kernel for it. Only the
// micro-kernel uses those instructions, so it is timed on operands that fit in the L1 cache.
double tile_rate(cpu::NumberFormat format) {
  constexpr int64_t kWords = 96;
  constexpr int64_t kRepeats = 100;
  const cpu::MicroKernel* kernel = cpu::fastest_micro_kernel(format);
  if (!kernel) return 0;
  const int64_t rows = round_up(24, kernel->tile.rows);
  const int64_t width = kernel->tile.columns;
  return best_rate(20, [&](int64_t) {
    const int64_t count = rows * kWords + (kWords + rows) * width;
    const Scratch<float> memory(count);
    std::fill_n(memory.data(), count, 0.0F);
    const cpu::Segment all{0, kWords};
    float* const sums = memory.data() + kWords * width;
    const cpu::Strip strip{.rows = rows,
                           .columns = width,
                           .a = cpu::as_words(sums + rows * width),
                           .lda = kWords,
                           .segments = {&all, 1},
                           .chunk_stride = rows * kernel->tile.depth,
                           .b = cpu::as_words(memory.data()),
                           .ldb = width,
                           .c = sums,
                           .ldc = width,
                           .raw_sums = true};
    for (int64_t i = 0; i < kRepeats; ++i) kernel->multiply(strip);
    return static_cast<double>(2 * kRepeats * rows * width * kWords * cpu::values_per_word(format));
  });
}

// Measures the read bandwidth for a series of working sets, each a quarter of the previous one. No level is
// given a lower bandwidth than a larger level has.
std::vector<Roofline::Level> measure_levels(int threads) {
  const int64_t largest = std::min({kMainMemoryBytes, get_limit(Limit::allocation_bytes),
                                    (get_limit(Limit::memory_bytes) - held_memory()) / 2});
  const int64_t smallest = int64_t{16384} * threads;
  const Buffer memory(std::max(largest, smallest));
  // Each thread's part of a working set, in floats, rounded down to a multiple of 64.
  const auto share_of = [&](int64_t bytes) { return bytes / threads / 256 * 64; };
  auto* const data = reinterpret_cast<float*>(memory.data());
  const int64_t thread_stride = share_of(std::max(largest, smallest));
  // Touch every page first, on the thread that will read it.
  best_rate(1, [&](int64_t thread) {
    std::fill_n(data + thread * thread_stride, thread_stride, 1.0F);
    return 0.0;
  });
  std::vector<Roofline::Level> levels;
  for (int64_t bytes = std::max(largest, smallest); bytes >= smallest; bytes /= 4) {
    // Each stream of reads gets an odd number of cache lines, or the streams would compete for the same sets.
    const int64_t count = ((share_of(bytes) / 64 - 1) | 1) * 64;
    const int64_t repeats = std::max<int64_t>((int64_t{2} << 20) / count, 1);
    const double rate = best_rate(bytes == largest ? 4 : 8, [&](int64_t thread) {
      for (int64_t i = 0; i < repeats; ++i) cpu::kernels().read_through(data + thread * thread_stride, count);
      return static_cast<double>(repeats * count * 4);
    });
    levels.insert(levels.begin(), {bytes, std::max(rate, levels.empty() ? 0 : levels[0].bandwidth)});
  }
  return levels;
}

Roofline measure(int threads) {
  const ThreadScope scope(threads);
  const cpu::Kernels& kernels = cpu::kernels();
  double float32_rate = 0;
  double bfloat16_rate = 0;
  double int8_rate = 0;
  const auto multiply = [&] {
    float32_rate = std::max(float32_rate,
                            best_rate(30, [&](int64_t) { return kernels.multiply_in_registers(100'000); }));
    bfloat16_rate = std::max(bfloat16_rate, tile_rate(cpu::NumberFormat::bfloat16));
    int8_rate = std::max(int8_rate, tile_rate(cpu::NumberFormat::uint8));
  };
  // The FLOP rates are measured twice, some time apart, because a shared machine has slow spells.
  multiply();
  std::vector<Roofline::Level> levels = measure_levels(threads);
  multiply();
  return {threads,
          {float32_rate, float32_rate / 2, std::max(float32_rate, bfloat16_rate), int8_rate},
          std::move(levels)};
}

}  // namespace

double Roofline::bandwidth(int64_t working_set) const {
  const auto above = std::ranges::upper_bound(levels, working_set, {}, &Level::bytes);
  return (above == levels.begin() ? above : above - 1)->bandwidth;
}

double Roofline::compute_time(const OpCost& cost) const {
  return 1e6 * static_cast<double>(cost.flops) / peak(cost.compute_type);
}

double Roofline::memory_time(const OpCost& cost) const {
  return 1e6 * (static_cast<double>(cost.bytes - cost.cold_bytes) / bandwidth(cost.bytes) +
                static_cast<double>(cost.cold_bytes) / bandwidth(std::max(cost.plan_cold_bytes, cost.bytes)));
}

Roofline machine_roofline(int threads) {
  static constinit Mutex mutex;
  static auto& measured = *new std::map<int, Roofline>;
  const std::lock_guard lock(mutex);
  if (!measured.contains(threads)) measured.emplace(threads, measure(threads));
  return measured[threads];
}

}  // namespace taper::detail::profiling
