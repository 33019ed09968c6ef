#include "backends/cpu/kernels/sparse.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "base/machine.h"
#include "base/optional_parts.h"

namespace taper::detail::cpu {

// simd/sparse.cpp defines one of these each time that it is compiled.
namespace baseline {
template <class T>
SparseLoops<T> sparse_loops();
}
namespace avx2 {
template <class T>
SparseLoops<T> sparse_loops();
}
namespace avx512 {
template <class T>
SparseLoops<T> sparse_loops();
}
namespace neon {
template <class T>
SparseLoops<T> sparse_loops();
}

namespace {

template <class T>
SparseLoops<T> active_sparse_loops() {
  const Isa isa = active_isa();
  if constexpr (kHasAvx512) {
    if (isa == Isa::avx512) return avx512::sparse_loops<T>();
  }
  if constexpr (kHasAvx2) {
    if (isa == Isa::avx2) return avx2::sparse_loops<T>();
  }
  if constexpr (kHasNeon) {
    if (isa == Isa::neon) return neon::sparse_loops<T>();
  }
  if constexpr (kHasBaseline) return baseline::sparse_loops<T>();
  fail_not_built(to_string(isa));
}

void check_all_below(std::span<const int64_t> indices, int64_t limit, const char* name) {
  // The sign bit of one of the two terms is set for an index outside [0, limit). This form vectorizes.
  uint64_t outside = 0;
  for (const int64_t index : indices)
    outside |=
        static_cast<uint64_t>(index) | (static_cast<uint64_t>(limit - 1) - static_cast<uint64_t>(index));
  if (outside >> 63 == 0) return;
  const int64_t wrong = *std::ranges::find_if(indices, [&](int64_t i) { return i < 0 || i >= limit; });
  fail("the {} {} is out of range for a size of {}", name, wrong, limit);
}

// Checks the rows in pieces, and runs `loop` on each piece while its indices are in cache.
template <class T>
void run_on_rows(const Context& context, const SparseProduct<T>& product,
                 void (*loop)(const SparseProduct<T>&, int64_t, int64_t)) {
  constexpr int64_t kRowsAtOnce = 256;
  const SparseRows& pattern = product.pattern;
  const std::span offsets(pattern.offsets, pattern.rows + 1);
  check(offsets.front() == 0 && offsets.back() == pattern.entries && std::ranges::is_sorted(offsets),
        "the offsets of the rows must rise from 0 to the number of entries, {}", pattern.entries);
  const int64_t entries_per_row = pattern.entries / std::max<int64_t>(pattern.rows, 1) + 1;
  context.parallel_for(pattern.rows, entries_per_row * (product.width / 4 + 4),
                       [&](int64_t begin, int64_t end) {
                         for (int64_t row = begin; row < end; row += kRowsAtOnce) {
                           const int64_t stop = std::min(row + kRowsAtOnce, end);
                           const auto piece = [&](const int64_t* list) {
                             return std::span(list + offsets[row], list + offsets[stop]);
                           };
                           check_all_below(piece(pattern.columns), product.right_rows, "index");
                           if (pattern.order)
                             check_all_below(piece(pattern.order), pattern.entries, "position");
                           loop(product, row, stop);
                         }
                       });
}

}  // namespace

template <class T>
void multiply_sparse(const Context& context, const SparseProduct<T>& product) {
  run_on_rows(context, product, active_sparse_loops<T>().multiply);
}

template <class T>
void multiply_sampled(const Context& context, const SparseProduct<T>& product) {
  // An order that repeats a position leaves another one unwritten.
  if (product.pattern.order) std::fill_n(product.out, product.pattern.entries, T{});
  run_on_rows(context, product, active_sparse_loops<T>().multiply_sampled);
}

template void multiply_sparse(const Context&, const SparseProduct<float>&);
template void multiply_sparse(const Context&, const SparseProduct<double>&);
template void multiply_sampled(const Context&, const SparseProduct<float>&);
template void multiply_sampled(const Context&, const SparseProduct<double>&);

// Each thread counts and places the keys of one stretch of the list.
void group_by_key(const Context& context, std::span<const int64_t> keys, std::span<int64_t> offsets,
                  int64_t* order) {
  const int64_t count = std::ssize(keys);
  const int64_t groups = std::ssize(offsets) - 1;
  // The counters of all stretches together are no more than the keys, unless there is only one stretch.
  const int64_t stretches = std::clamp<int64_t>(count / (groups + 1), 1, context.threads_for(count, 4));
  std::vector<int64_t> counters(stretches * groups);
  const auto for_stretches = [&](auto body) {
    context.parallel_for(stretches, 4 * count / stretches + 1, [&](int64_t begin, int64_t end) {
      for (int64_t s = begin; s < end; ++s)
        body(count * s / stretches, count * (s + 1) / stretches, counters.data() + s * groups);
    });
  };
  for_stretches([&](int64_t begin, int64_t end, int64_t* sizes) {
    check_all_below(keys.subspan(begin, end - begin), groups, "index");
    for (int64_t i = begin; i < end; ++i) ++sizes[keys[i]];
  });
  int64_t placed = 0;
  for (int64_t group = 0; group < groups; ++group) {
    offsets[group] = placed;
    for (int64_t s = 0; s < stretches; ++s) placed += std::exchange(counters[s * groups + group], placed);
  }
  offsets[groups] = placed;
  for_stretches([&](int64_t begin, int64_t end, int64_t* next) {
    for (int64_t i = begin; i < end; ++i) order[next[keys[i]]++] = i;
  });
}

}  // namespace taper::detail::cpu
