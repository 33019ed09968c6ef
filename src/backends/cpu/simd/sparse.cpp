// Inner loops of the products with a sparse matrix.
#include "backends/cpu/kernels/sparse.h"

#include "backends/cpu/simd/vector.h"

HWY_BEFORE_NAMESPACE();
namespace taper::detail::cpu::TAPER_ISA {
namespace {

// The dense rows that a graph's edges name lie anywhere in memory, so each is requested this many entries
// before it is read.
constexpr int64_t kEntriesAhead = 8;

// Requests `count` values of the dense row that a later entry reads. Entries from `stop` on are unchecked.
template <class T>
HWY_INLINE void prefetch_dense_row(const SparseProduct<T>& p, int64_t entry, int64_t stop, int64_t column,
                                   int64_t count) {
  const T* row = p.right + p.pattern.columns[std::min(entry + kEntriesAhead, stop - 1)] * p.width + column;
  for (int64_t i = 0; i < count; i += 64 / sizeof(T)) __builtin_prefetch(row + i);
}

// Computes kVectors vectors of each row of the result, from `column` on. The last has `last_lanes` lanes.
template <int kVectors, class T>
HWY_INLINE void multiply_sparse_columns(const SparseProduct<T>& p, int64_t begin, int64_t end, int64_t column,
                                        int64_t last_lanes) {
  constexpr int64_t kEach = kLanesOf<T>;
  const SparseRows pattern = p.pattern;
  const int64_t stop = pattern.offsets[end];
  const auto lanes = [&](auto v) { return v == kVectors - 1 ? last_lanes : kEach; };
  for (int64_t row = begin; row < end; ++row) {
    Vector<T> sums[kVectors];
    unrolled<kVectors>([&](auto v) { sums[v] = splat<T>(0); });
    for (int64_t entry = pattern.offsets[row]; entry < pattern.offsets[row + 1]; ++entry) {
      prefetch_dense_row(p, entry, stop, column, kVectors * kEach);
      const Vector<T> value = splat<T>(p.left[pattern.order ? pattern.order[entry] : entry]);
      const T* in = p.right + pattern.columns[entry] * p.width + column;
      unrolled<kVectors>(
          [&](auto v) { sums[v] = hn::MulAdd(value, load(in + v * kEach, lanes(v)), sums[v]); });
    }
    unrolled<kVectors>([&](auto v) { store(sums[v], p.out + row * p.width + column + v * kEach, lanes(v)); });
  }
}

template <class T>
void multiply_sparse_rows(const SparseProduct<T>& p, int64_t begin, int64_t end) {
  constexpr int64_t kEach = kLanesOf<T>;
  constexpr int kMaxVectors = 8;
  for (int64_t column = 0; column < p.width; column += kMaxVectors * kEach) {
    const int64_t count = std::min(p.width - column, kMaxVectors * kEach);
    const int64_t full_vectors = (count - 1) / kEach;
    unrolled<kMaxVectors>([&](auto v) {
      if (v == full_vectors) multiply_sparse_columns<v + 1>(p, begin, end, column, count - v * kEach);
    });
  }
}

template <class T>
void multiply_sampled_rows(const SparseProduct<T>& p, int64_t begin, int64_t end) {
  constexpr int64_t kMaxPrefetched = 512 / sizeof(T);
  const SparseRows pattern = p.pattern;
  const int64_t stop = pattern.offsets[end];
  for (int64_t row = begin; row < end; ++row) {
    const T* left = p.left + row * p.width;
    for (int64_t entry = pattern.offsets[row]; entry < pattern.offsets[row + 1]; ++entry) {
      prefetch_dense_row(p, entry, stop, 0, std::min(p.width, kMaxPrefetched));
      const T* right = p.right + pattern.columns[entry] * p.width;
      Vector<T> sum = splat<T>(0);
      for_vectors<T>(p.width, [&](int64_t i, int64_t n) {
        sum = hn::MulAdd(load(left + i, n), load(right + i, n), sum);
      });
      p.out[pattern.order ? pattern.order[entry] : entry] =
          hn::GetLane(hn::SumOfLanes(hn::ScalableTag<T>(), sum));
    }
  }
}

}  // namespace

template <class T>
SparseLoops<T> sparse_loops() {
  return {multiply_sparse_rows<T>, multiply_sampled_rows<T>};
}
template SparseLoops<float> sparse_loops();
template SparseLoops<double> sparse_loops();

}  // namespace taper::detail::cpu::TAPER_ISA
HWY_AFTER_NAMESPACE();
