// The paired kernel's loop along K, and the balancing of its operands, for float32 and float64.
// inner_loops/paired.h explains the method.
#pragma once

// The tile needs every vector register. Without these, GCC moves some of its sums about, and spills one.
#ifndef __clang__
#pragma GCC optimize("no-tree-coalesce-vars", "ira-region=one")
#endif

#include <bit>

#include "backends/cpu/kernels/inner_loops/paired.h"
#include "backends/cpu/simd/tile.h"

#if TAPER_HAS_PAIRED_KERNEL
HWY_BEFORE_NAMESPACE();
namespace taper::detail::cpu::TAPER_ISA {

// The kernel takes six steps along K at a time: a pair, a single step, a pair with the signs turned, and a
// single step. The second pair computes -(a0 - b1) * (a1 - b0), which has the opposite products a0 * a1 and
// b0 * b1. Otherwise those would pile up in the sums of a row that has no negative values, and cost
// precision.
inline constexpr int kPairedSteps = 6;

// The sign with which the product of the values k and k + 1 enters the sums.
constexpr int sign_of_pair(int64_t k) {
  if (k % kPairedSteps == 0) return 1;
  return k % kPairedSteps == 3 ? -1 : 0;
}

// A balanced panel is always as wide as the tile, so the kernel's addresses need no registers but their
// bases.
template <class T>
inline constexpr int64_t kPairedWidth = kTileVectors * kLanesOf<T>;

// The tile needs every vector register, and GCC spills some unless each instruction stays where it is
// written. NOLINTBEGIN(bugprone-branch-clone): the check does not compare the instructions.
template <class T>
HWY_INLINE Vector<T> load_in_order(const T* from) {
  decltype(Vector<T>::raw) raw;
  asm volatile("vmovups %1, %0" : "=v"(raw) : "m"(*reinterpret_cast<const T(*)[kLanesOf<T>]>(from)));
  return {raw};
}

template <class T>
HWY_INLINE Vector<T> splat_in_order(const T* from) {
  decltype(Vector<T>::raw) raw;
  if constexpr (std::is_same_v<T, float>)
    asm volatile("vbroadcastss %1, %0" : "=v"(raw) : "m"(*from));
  else
    asm volatile("vbroadcastsd %1, %0" : "=v"(raw) : "m"(*from));
  return {raw};
}

// Runs TEXT(add, multiply_add), with the names of those instructions for that sign and that type of vector.
#define TAPER_PAIR_ASSEMBLY(TEXT, ...)                            \
  if constexpr (std::is_same_v<X, V> && kTurned)                  \
    asm volatile(TEXT("vsubps ", "vfnmadd231ps ") : __VA_ARGS__); \
  else if constexpr (std::is_same_v<X, V>)                        \
    asm volatile(TEXT("vaddps ", "vfmadd231ps ") : __VA_ARGS__);  \
  else if constexpr (kTurned)                                     \
    asm volatile(TEXT("vsubpd ", "vfnmadd231pd ") : __VA_ARGS__); \
  else                                                            \
    asm volatile(TEXT("vaddpd ", "vfmadd231pd ") : __VA_ARGS__)
#define TAPER_PAIR(add, multiply_add) add "%6, %3, %1\n" add "%5, %4, %2\n" multiply_add "%2, %1, %0"
#define TAPER_PAIR_IN_PLACE(add, multiply_add) add "%4, %1, %1\n" add "%3, %2, %2\n" multiply_add "%2, %1, %0"

// sum += (a0 + b1) * (a1 + b0), or with the signs turned. With kInPlace, a0 and a1 become the two factors.
template <bool kTurned, bool kInPlace, class X>
HWY_INLINE void accumulate_pair(X& sum, X& a0, X& a1, X b0, X b1) {
  auto total = sum.raw;
  auto left = a0.raw;
  auto right = a1.raw;
  if constexpr (kInPlace) {
    TAPER_PAIR_ASSEMBLY(TAPER_PAIR_IN_PLACE, "+v"(total), "+v"(left), "+v"(right) : "v"(b0.raw), "v"(b1.raw));
    a0.raw = left;
    a1.raw = right;
  } else {
    TAPER_PAIR_ASSEMBLY(TAPER_PAIR, "+v"(total), "=&v"(left), "=&v"(right) : "v"(a0.raw), "v"(a1.raw),
                        "v"(b0.raw), "v"(b1.raw));
  }
  sum.raw = total;
}
#undef TAPER_PAIR_IN_PLACE
#undef TAPER_PAIR
#undef TAPER_PAIR_ASSEMBLY
// NOLINTEND(bugprone-branch-clone)

// Adds two steps along K to the sums. The rows of `a` are kPairedChunk apart.
template <bool kTurned, int kRows, int kVectors, class T>
HWY_INLINE void add_pair(Vector<T> (&sums)[kRows][kVectors], const T* a, const T* b) {
  // With 16 registers, none is left for the two factors. So they take the places of the values of A, and go
  // from one vector of columns to the next by the difference between the two.
  constexpr bool kInPlace = kRegisters == 16 && kVectors == 2;
  Vector<T> b0[kVectors];
  Vector<T> b1[kVectors];
  TAPER_UNROLLED_FOR (v, kVectors) {
    b0[v] = load_in_order(b + v * kLanesOf<T>);
    b1[v] = load_in_order(b + kPairedWidth<T> + v * kLanesOf<T>);
  }
  if constexpr (kInPlace) {
    b0[1] -= b0[0];
    b1[1] -= b1[0];
  }
  TAPER_UNROLLED_FOR (r, kRows) {
    Vector<T> a0 = splat_in_order(a + r * kPairedChunk);
    Vector<T> a1 = splat_in_order(a + r * kPairedChunk + 1);
    TAPER_UNROLLED_FOR (v, kVectors) {
      accumulate_pair<kTurned, kInPlace>(sums[r][v], a0, a1, b0[v], b1[v]);
    }
  }
}

template <int kRows, int kVectors, class T>
HWY_INLINE void add_single(Vector<T> (&sums)[kRows][kVectors], const T* a, const T* b) {
  Vector<T> weights[kVectors];
  TAPER_UNROLLED_FOR (v, kVectors) {
    weights[v] = load_in_order(b + v * kLanesOf<T>);
  }
  TAPER_UNROLLED_FOR (r, kRows) {
    const Vector<T> value = splat_in_order(a + r * kPairedChunk);
    TAPER_UNROLLED_FOR (v, kVectors) {
      accumulate(sums[r][v], value, weights[v]);
    }
  }
}

// One block of K for one tile. The block starts at a whole chunk of the packed A.
template <class T>
struct PairedBlock {
  const T* a;
  int64_t chunk_stride;
  const T* b;
  int64_t depth;
};

// Sets the sums to those of the block, which still hold the rows' and the columns' own products. It calls
// `on_step` before every six steps.
template <int kRows, int kVectors, class T, class OnStep>
HWY_INLINE void sum_pairs(Vector<T> (&sums)[kRows][kVectors], const PairedBlock<T>& block, OnStep on_step) {
  constexpr int kLinesInChunk = kRows * kPairedChunk * sizeof(T) / kCacheLine;
  constexpr int kStepsInChunk = kPairedChunk / kPairedSteps;
  constexpr int kPrefetches = (kLinesInChunk + kStepsInChunk - 1) / kStepsInChunk;
  constexpr int64_t kWidth = kPairedWidth<T>;
  clear_tile(sums);
  const T* a = block.a;
  const T* b = block.b;
  // The steps that are left over at the end are all single. Taking them first keeps the main loop simple.
  const int64_t paired_depth = block.depth / kPairedSteps * kPairedSteps;
  const T* const end = b + paired_depth * kWidth;
  const T* const rest = a + paired_depth / kPairedChunk * block.chunk_stride + paired_depth % kPairedChunk;
#pragma GCC unroll 1
  for (int64_t k = 0; k < block.depth - paired_depth; ++k) add_single(sums, rest + k, end + k * kWidth);
  const int64_t to_next_chunk = block.chunk_stride - kPairedChunk;
  // The chunks are too far apart for the hardware to prefetch.
  auto ahead = reinterpret_cast<uintptr_t>(a + block.chunk_stride);
  int steps_left = kStepsInChunk;
  for (; b != end; b += kPairedSteps * kWidth) {
    on_step();
    for (int i = 0; i < kPrefetches; ++i, ahead += kCacheLine)
      __builtin_prefetch(reinterpret_cast<void*>(ahead));
    add_pair<false>(sums, a, b);
    add_single(sums, a + 2, b + 2 * kWidth);
    add_pair<true>(sums, a + 3, b + 3 * kWidth);
    add_single(sums, a + 5, b + 5 * kWidth);
    a += kPairedSteps;
    if (--steps_left > 0) continue;
    steps_left = kStepsInChunk;
    a += to_next_chunk;
    // After the last chunk comes the next tile's first.
    const bool is_last = end - b <= (kPairedSteps + kPairedChunk) * kWidth;
    ahead = reinterpret_cast<uintptr_t>(is_last ? block.a + kRows * kPairedChunk : a + block.chunk_stride);
  }
}

// Takes the rows' and the columns' own products out of complete sums, and undoes the balancing.
template <int kRows, int kVectors, class T>
HWY_INLINE void finish_pairs(Vector<T> (&sums)[kRows][kVectors], const BalancedRow<T>* rows,
                             const T* header) {
  constexpr int64_t kWidth = kPairedWidth<T>;
  TAPER_UNROLLED_FOR (r, kRows) {
    const Vector<T> scale = splat<T>(rows[r].scale);
    const Vector<T> term = splat<T>(rows[r].term);
    TAPER_UNROLLED_FOR (v, kVectors) {
      const T* column = header + v * kLanesOf<T>;
      const Vector<T> sum = (sums[r][v] - (term + load(column + kColumnTerms * kWidth))) * scale;
      // Adding 0 keeps a scale of 0 from making a negative zero.
      sums[r][v] = hn::MulAdd(sum, load(column + kColumnScales * kWidth), splat<T>(0));
    }
  }
}

// The balanced values have about this root mean square. It is above that of any row or column that can be
// balanced, so the scaling is always upwards, and is exact even for subnormal values.
inline constexpr int kBalancedExponent = 32;
inline constexpr float kBalancedSize = 0x1p32F;

// The powers of two that balance a row or a column, and that undo it.
template <class T>
struct Balance {
  // Outside these limits of the mean square, squares could overflow or vanish.
  static bool is_possible(T mean_square) { return mean_square >= T{0x1p-100} && mean_square < T{0x1p60}; }

  explicit Balance(T mean_square) {
    constexpr int kBias = 127;
    const auto biased = static_cast<int>(std::bit_cast<uint32_t>(static_cast<float>(mean_square)) >> 23);
    const int exponent = (biased - kBias + 1) >> 1;  // That of the root, rounded to the nearest.
    up = std::bit_cast<float>((kBias + kBalancedExponent - exponent) << 23);
    down = std::bit_cast<float>((kBias - kBalancedExponent + exponent) << 23);
  }

  T up;
  T down;
};

// Balances rows of one length, and writes them in chunks.
template <class T>
class RowBalancer {
 public:
  explicit RowBalancer(int64_t depth)
      : depth_(depth),
        paired_depth_(depth / kPairedSteps * kPairedSteps),
        inverse_depth_(T{1} / static_cast<T>(depth)),
        // The second bound keeps the values that a few others dwarf a thousandfold from counting as large.
        large_(kBalancedSize * std::max(T{1} / 8, std::sqrt(static_cast<T>(depth)) / 512)) {}

  // It prefetches the row at `next`.
  HWY_INLINE BalancedRow<T> balance(T* out, int64_t chunk_stride, const T* in, const T* next) const {
    Vector<T> squares[kPhases];
    unrolled<kPhases>([&](auto p) { squares[p] = splat<T>(0); });
    Vector<T> bits = splat<T>(0);
    for_phases([&](auto p, int64_t k, auto load_at) {
      const Vector<T> x = load_at(in, k, depth_);
      squares[p] = hn::MulAdd(x, x, squares[p]);
      bits = hn::Or(bits, x);
    });
    const T mean_square = total(squares[0] + squares[1] + squares[2]) * inverse_depth_;
    // Values with few digits, such as whole numbers, often give exact sums in the plain kernel.
    const bool has_few_digits = !has_any(bits, (Bits{1} << std::numeric_limits<T>::digits / 3) - 1);
    if (has_few_digits || !Balance<T>::is_possible(mean_square)) {
      for (int64_t k = 0; k < depth_; k += kPairedChunk, out += chunk_stride)
        std::fill_n(out, kPairedChunk, T{0});
      const bool is_zero = !has_any(bits, ~Bits{0} >> 1);
      return {0, 0, is_zero ? std::numeric_limits<T>::max() : -1};
    }

    const Balance<T> factors(mean_square);
    const Vector<T> up = splat<T>(factors.up);
    const Vector<T> large = splat<T>(large_);
    Vector<T> products[kPhases];
    unrolled<kPhases>([&](auto p) { products[p] = splat<T>(0); });
    int64_t large_values = 0;
    int64_t in_chunk = 0;
    for_phases([&](auto p, int64_t k, auto load_at) {
      __builtin_prefetch(next + k);
      const Vector<T> x = load_at(in, k, depth_) * up;
      products[p] = hn::MulAdd(x, load_at(in, k + 1, paired_depth_), products[p]);
      large_values += static_cast<int64_t>(hn::CountTrue(kTag, hn::Abs(x) >= large));
      store(x, out + in_chunk + p * kEach);
      if (p + 1 < kPhases) return;
      in_chunk += kPhases * kEach;
      if (in_chunk < kPairedChunk) return;
      in_chunk = 0;
      out += chunk_stride;
    });
    Vector<T> term = splat<T>(0);
    unrolled<kPhases>([&](auto p) { term = hn::MulAdd(products[p], load(kSigns.data() + p * kEach), term); });
    return {factors.down, total(term) * factors.up, static_cast<T>(large_values)};
  }

 private:
  using Bits = hwy::MakeUnsigned<T>;
  static constexpr hn::ScalableTag<T> kTag{};
  static constexpr int64_t kEach = kLanesOf<T>;
  // Three vectors hold a whole number of the kernel's six steps.
  static constexpr int kPhases = 3;
  static constexpr auto kSigns = [] {
    std::array<T, kPhases * kEach> signs{};
    for (int64_t k = 0; k < kPhases * kEach; ++k) signs[k] = static_cast<T>(sign_of_pair(k));
    return signs;
  }();

  static HWY_INLINE T total(Vector<T> v) { return hn::GetLane(hn::SumOfLanes(kTag, v)); }

  static HWY_INLINE bool has_any(Vector<T> v, Bits wanted) {
    const hn::RebindToUnsigned<hn::ScalableTag<T>> tag;
    return !hn::AllTrue(tag, (hn::BitCast(tag, v) & hn::Set(tag, wanted)) == hn::Zero(tag));
  }

  // Calls body(phase, k, load_at) for each vector of the row, rounded up to whole groups of three.
  // load_at(row, k, end) gives zeros from `end` on.
  template <class Body>
  HWY_INLINE void for_phases(Body body) const {
    const auto whole = [](const T* row, int64_t k, int64_t /*end*/) { return load(row + k); };
    const auto partial = [](const T* row, int64_t k, int64_t end) {
      return load(row + k, std::max<int64_t>(end - k, 0));
    };
    int64_t k = 0;
    for (; k + kPhases * kEach < paired_depth_; k += kPhases * kEach)
      unrolled<kPhases>([&](auto p) { body(p, k + p * kEach, whole); });
    for (; k < depth_; k += kPhases * kEach)
      unrolled<kPhases>([&](auto p) { body(p, k + p * kEach, partial); });
  }

  int64_t depth_;
  int64_t paired_depth_;  // The last few steps are all single.
  T inverse_depth_;
  T large_;  // A balanced value of at least this size counts as large.
};

// Balances the columns of a panel in place, and writes its header. The values follow the header.
template <class T>
HWY_FLATTEN void balance_panel(T* header, int64_t depth) {
  constexpr int64_t kWidth = kPairedWidth<T>;
  constexpr int64_t kEach = kLanesOf<T>;
  constexpr T kNever = std::numeric_limits<T>::infinity();
  T* const values = header + kBalancedPanelRows * kWidth;
  // Calls body(v, column) for each vector of a row. The panel's rows are then read in order.
  const auto for_columns = [&](auto body) { unrolled<kTileVectors>([&](auto v) { body(v, v * kEach); }); };
  Vector<T> squares[kTileVectors];
  Vector<T> magnitudes[kTileVectors];
  Vector<T> terms[kTileVectors];
  Vector<T> small_values[kTileVectors];
  Vector<T> up[kTileVectors];
  unrolled<kTileVectors>(
      [&](auto v) { squares[v] = magnitudes[v] = terms[v] = small_values[v] = up[v] = splat<T>(0); });
  for (const T* row = values; row < values + depth * kWidth; row += kWidth) {
    for_columns([&](auto v, int64_t j) {
      const Vector<T> x = load(row + j);
      squares[v] = hn::MulAdd(x, x, squares[v]);
      magnitudes[v] = hn::Or(magnitudes[v], hn::Abs(x));
    });
  }

  T* const scales = header + kColumnScales * kWidth;
  T first[kWidth];
  T second[kWidth];
  for_columns([&](auto v, int64_t j) {
    store(squares[v], first + j);
    store(magnitudes[v], second + j);
  });
  T needed = 0;
  for (int64_t j = 0; j < kWidth; ++j) {
    const T mean_square = first[j] / static_cast<T>(depth);
    const bool is_zero = second[j] == 0;
    first[j] = 1;
    scales[j] = is_zero ? 0 : 1;
    if (Balance<T>::is_possible(mean_square)) {
      const Balance<T> factors(mean_square);
      first[j] = factors.up;
      scales[j] = factors.down;
    } else if (!is_zero) {
      needed = kNever;
    }
  }

  for_columns([&](auto v, int64_t j) { up[v] = load(first + j); });
  const Vector<T> small = splat<T>(kBalancedSize / 128);
  const auto scale = [&](auto v, T* at) {
    const Vector<T> x = load(at) * up[v];
    small_values[v] += hn::IfThenElseZero(hn::Abs(x) < small, splat<T>(1));
    store(x, at);
    return x;
  };
  T* row = values;
  for (int64_t k = 0; k + kPairedSteps <= depth; k += kPairedSteps, row += kPairedSteps * kWidth) {
    for_columns([&](auto v, int64_t j) {
      Vector<T> x[kPairedSteps];
      unrolled<kPairedSteps>([&](auto i) { x[i] = scale(v, row + i * kWidth + j); });
      terms[v] += hn::NegMulAdd(x[3], x[4], x[0] * x[1]);
    });
  }
  for (; row < values + depth * kWidth; row += kWidth)
    for_columns([&](auto v, int64_t j) { scale(v, row + j); });

  for_columns([&](auto v, int64_t j) {
    store(terms[v], header + kColumnTerms * kWidth + j);
    store(small_values[v], first + j);
  });
  const auto margin = static_cast<T>(8 + (depth >> 7));
  for (int64_t j = 0; j < kWidth; ++j) needed = std::max(needed, scales[j] == 0 ? 0 : first[j] + margin);
  std::fill_n(header + kLargeValuesNeeded * kWidth, kWidth, needed);
}

}  // namespace taper::detail::cpu::TAPER_ISA
HWY_AFTER_NAMESPACE();
#endif
