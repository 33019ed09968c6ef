#include "profiler/ceilings.h"

#include <map>

#include "backends/cpu/kernels/kernels.h"
#include "base/mutex.h"
#include "profiler/log.h"

namespace taper::detail::profiling {
namespace {

constexpr int64_t kMainMemory = int64_t{256} << 20;

// The best of some rounds, in which each thread calls work(thread). That returns how much it did.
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

// Narrow products have instructions only inside their tile, so that runs on operands in the first cache.
double tile_rate(cpu::NumberFormat format) {
  constexpr int64_t kRows = 24, kWords = 96, kTurns = 100;
  const cpu::MicroKernel* kernel = cpu::kernels().default_micro_kernel(format);
  if (!kernel) return 0;
  const int64_t width = kernel->tile.columns;
  return best_rate(20, [&](int64_t) {
    const int64_t count = kRows * kWords + (kWords + kRows) * width;
    const Scratch<float> memory(count);
    std::fill_n(memory.data(), count, 0.0F);
    const cpu::Segment all{0, kWords};
    float* const sums = memory.data() + kWords * width;
    const cpu::Strip strip{.rows = kRows,
                           .columns = width,
                           .a = cpu::as_words(sums + kRows * width),
                           .lda = kWords,
                           .segments = {&all, 1},
                           .b = cpu::as_words(memory.data()),
                           .ldb = width,
                           .c = sums,
                           .ldc = width,
                           .raw_sums = true};
    for (int64_t turn = 0; turn < kTurns; ++turn) kernel->multiply(strip);
    return static_cast<double>(2 * kTurns * kRows * width * kWords * cpu::values_per_word(format));
  });
}

std::vector<Ceilings::Level> measure_levels(int threads) {
  const int64_t largest = std::min({kMainMemory, get_limit(Limit::allocation_bytes),
                                    (get_limit(Limit::memory_bytes) - held_memory()) / 2});
  const int64_t smallest = int64_t{16384} * threads;
  const Buffer memory(std::max(largest, smallest));
  const auto share_of = [&](int64_t bytes) { return bytes / threads / 256 * 64; };  // In floats.
  auto* const data = reinterpret_cast<float*>(memory.data());
  const int64_t apart = share_of(std::max(largest, smallest));
  best_rate(1, [&](int64_t thread) {
    std::fill_n(data + thread * apart, apart, 1.0F);
    return 0.0;
  });
  std::vector<Ceilings::Level> levels;
  for (int64_t bytes = std::max(largest, smallest); bytes >= smallest; bytes /= 4) {
    // An odd number of lines in each stream, or they would share cache sets.
    const int64_t count = ((share_of(bytes) / 64 - 1) | 1) * 64;
    const int64_t turns = std::max<int64_t>((int64_t{2} << 20) / count, 1);
    const double rate = best_rate(bytes == largest ? 4 : 8, [&](int64_t thread) {
      for (int64_t turn = 0; turn < turns; ++turn) cpu::kernels().read_through(data + thread * apart, count);
      return static_cast<double>(turns * count * 4);
    });
    levels.insert(levels.begin(), {bytes, std::max(rate, levels.empty() ? 0 : levels[0].bandwidth)});
  }
  return levels;
}

Ceilings measure(int threads) {
  const ThreadScope turn(threads);
  const cpu::Kernels& kernels = cpu::kernels();
  double floats = 0, pairs = 0, quads = 0;
  const auto multiply = [&] {
    floats = std::max(floats, best_rate(30, [&](int64_t) { return kernels.multiply_in_registers(100'000); }));
    pairs = std::max(pairs, tile_rate(cpu::NumberFormat::bfloat16));
    quads = std::max(quads, tile_rate(cpu::NumberFormat::uint8));
  };
  // Twice, some time apart, as a shared machine has slow spells.
  multiply();
  std::vector<Ceilings::Level> levels = measure_levels(threads);
  multiply();
  return {threads, {floats, floats / 2, std::max(floats, pairs), quads}, std::move(levels)};
}

}  // namespace

// That of the largest level that is no larger, so that it errs on the fast side.
double Ceilings::bandwidth(int64_t working_set) const {
  const auto above = std::ranges::upper_bound(levels, working_set, {}, &Level::bytes);
  return (above == levels.begin() ? above : above - 1)->bandwidth;
}

double Ceilings::compute_time(const Work& work) const {
  return 1e6 * static_cast<double>(work.flops) / peak(work.arithmetic);
}

double Ceilings::memory_time(const Work& work) const {
  return 1e6 * (static_cast<double>(work.bytes - work.cold_bytes) / bandwidth(work.bytes) +
                static_cast<double>(work.cold_bytes) / bandwidth(std::max(work.cold_in_all, work.bytes)));
}

Ceilings machine_ceilings(int threads) {
  static constinit Mutex mutex;
  static auto& measured = *new std::map<int, Ceilings>;
  const std::lock_guard lock(mutex);
  if (!measured.contains(threads)) measured.emplace(threads, measure(threads));
  return measured[threads];
}

}  // namespace taper::detail::profiling
