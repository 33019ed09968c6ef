// Kernels over one contiguous row: reductions, softmax and norms.
#include "backends/cpu/simd/math.h"

HWY_BEFORE_NAMESPACE();
namespace taper::detail::cpu::TAPER_ISA {
namespace {

// Folds term(index, lanes) with `combine`, on four chains to hide its latency.
template <class Term, class Combine>
HWY_INLINE V fold(int64_t begin, int64_t end, float neutral, Term term, Combine combine) {
  V a = splat(neutral);
  V b = a;
  V c = a;
  V d = a;
  int64_t i = begin;
  for (; i + 4 * kLanes <= end; i += 4 * kLanes) {
    a = combine(a, term(i, kLanes));
    b = combine(b, term(i + kLanes, kLanes));
    c = combine(c, term(i + 2 * kLanes, kLanes));
    d = combine(d, term(i + 3 * kLanes, kLanes));
  }
  for_vectors(end - i, [&](int64_t j, int64_t n) { a = combine(a, first(term(i + j, n), n, neutral)); });
  return combine(combine(a, b), combine(c, d));
}

// Blocks are totalled in double, so that the error does not grow with the length.
template <class Term>
HWY_INLINE float sum(int64_t count, Term term) {
  constexpr int64_t kBlock = 128 * kLanes;
  double total = 0;
  for (int64_t i = 0; i < count; i += kBlock) {
    total += sum_of(fold(i, std::min(count, i + kBlock), 0, term, [](auto a, auto b) { return a + b; }));
  }
  return static_cast<float>(total);
}

// May drop a NaN. In a softmax the exponential brings it back.
template <class Term>
HWY_INLINE float loose_max(int64_t count, Term term) {
  return hn::GetLane(
      hn::MaxOfLanes(kF, fold(0, count, -kInfinity, term, [](auto a, auto b) { return hn::Max(a, b); })));
}

HWY_FLATTEN float reduce(PointwiseOp step, const float* in, int64_t count) {
  const auto value = [&](int64_t i, int64_t n) { return load(in + i, n); };
  if (step == PointwiseOp::add) return sum(count, value);
  const V v = step == PointwiseOp::maximum
                  ? fold(0, count, -kInfinity, value, [](auto a, auto b) { return maximum(a, b); })
                  : fold(0, count, kInfinity, value, [](auto a, auto b) { return minimum(a, b); });
  if (!hn::AllFalse(kF, hn::IsNaN(v))) return std::numeric_limits<float>::quiet_NaN();
  return hn::GetLane(step == PointwiseOp::maximum ? hn::MaxOfLanes(kF, v) : hn::MinOfLanes(kF, v));
}

HWY_INLINE float store_exponentials(float* out, const float* in, int64_t count, V max) {
  return sum(count, [&](int64_t i, int64_t n) {
    const V e = exp_nonpositive(load(in + i, n) - max);
    store(e, out + i, n);
    return e;
  });
}

HWY_FLATTEN void softmax(float* out, const float* in, int64_t count, bool log) {
  const V max = splat(loose_max(count, [&](int64_t i, int64_t n) { return load(in + i, n); }));
  const float total = store_exponentials(out, in, count, max);
  const V k = splat(log ? std::log(total) : 1 / total);
  for_vectors(count, [&](int64_t i, int64_t n) {
    store(log ? load(in + i, n) - max - k : load(out + i, n) * k, out + i, n);
  });
}

// All the maxima come first, so that no row's exponentials wait for a chain of shuffles.
HWY_FLATTEN void softmax_block(float* scores, int64_t stride, int64_t count, float scale,
                               std::span<RunningSoftmax> rows) {
  const V to_binary = splat(scale * std::numbers::log2e_v<float>);
  const float* in = scores;
  for (RunningSoftmax& row : rows) {
    const float max =
        std::max(loose_max(count, [&](int64_t i, int64_t n) { return load(in + i, n); }), row.max);
    const bool is_same = row.max == max || row.max == -kInfinity;
    row.rescale = is_same ? 1 : hn::GetLane(exp2_nonpositive(splat(row.max - max) * to_binary));
    row.max = max;
    in += stride;
  }
  for (RunningSoftmax& row : rows) {
    // While every key so far is masked, subtracting -inf would give NaN where 0 is meant.
    const V shift = splat(row.max == -kInfinity ? 0 : row.max);
    V total = splat(0);
    store_all(scores, count, [&](int64_t i, int64_t n) {
      const V e = exp2_nonpositive((load(scores + i, n) - shift) * to_binary);
      total += first(e, n, 0);
      return e;
    });
    row.sum = row.sum * row.rescale + sum_of(total);
    scores += stride;
  }
}

HWY_FLATTEN Moments normalize(const NormRow& row) {
  const auto [out, in, count, weight, bias, eps, center] = row;
  const float* x = in;
  const auto length = static_cast<float>(count);
  float mean = center ? sum(count, [&](int64_t i, int64_t n) { return load(x + i, n); }) / length : 0;
  const auto sum_squares = [&] {
    return sum(count, [&](int64_t i, int64_t n) {
      const V centered = load(x + i, n) - splat(mean);
      return centered * centered;
    });
  };
  float squares = sum_squares();
  // In a row that is nearly constant, the mean's rounding error would pass for its spread.
  if (squares / length < 1e-6F * mean * mean) {
    mean += sum(count, [&](int64_t i, int64_t n) { return load(x + i, n) - splat(mean); }) / length;
    squares = sum_squares();
  }
  const V offset = splat(mean);
  const float rstd = 1 / std::sqrt(squares / length + eps);
  float* const to = out;
  const float* const scale = weight;
  const float* const shift = bias;
  for_vectors(count, [&](int64_t i, int64_t n) {
    const V y = (load(x + i, n) - offset) * splat(rstd);
    const V scaled = scale ? y * load(scale + i, n) : y;
    store(shift ? scaled + load(shift + i, n) : scaled, to + i, n);
  });
  return {mean, rstd};
}

HWY_FLATTEN void copy_rows(float* out, int64_t width, const float* in, int64_t ldi, int64_t rows,
                           int64_t columns) {
  for (; rows > 0; --rows, out += width, in += ldi) {
    for_vectors(columns, [&](int64_t i, int64_t n) { store(load(in + i, n), out + i); });
    for (int64_t i = (columns + kLanes - 1) / kLanes * kLanes; i < width; i += kLanes)
      store(splat(0), out + i);
  }
}

HWY_FLATTEN bool copy_finding_subnormals(float* out, const float* in, int64_t count) {
  V found = splat(0);
  for_vectors(count, [&](int64_t i, int64_t n) {
    const V x = load(in + i, n);
    const V size = hn::Abs(x);
    found = hn::Or(found, hn::IfThenElseZero(size < splat(std::numeric_limits<float>::min()), size));
    store(x, out + i, n);
  });
  return !hn::AllTrue(kI, hn::BitCast(kI, found) == hn::Zero(kI));
}

// Halves the lanes of two vectors of partial sums, and joins them in order.
HWY_INLINE V add_pairs(V low, V high) { return hn::ConcatEven(kF, high, low) + hn::ConcatOdd(kF, high, low); }

struct RowMeasures {
  V squares, magnitudes;
};

// The sums of kRows rows from `first` on, each over an equal share of the lanes. Rows past `last` repeat it,
// or are 0.
template <int kRows>
HWY_INLINE RowMeasures measure(const float* in, int64_t ldi, int64_t first, int64_t last, int64_t columns) {
  if constexpr (kRows > 4) {
    const RowMeasures low = measure<kRows / 2>(in, ldi, first, last, columns);
    const RowMeasures high = measure<kRows / 2>(in, ldi, first + kRows / 2, last, columns);
    return {add_pairs(low.squares, high.squares), add_pairs(low.magnitudes, high.magnitudes)};
  } else {
    if (first > last) return {splat(0), splat(0)};
    const float* rows[4];
    V squares[4];
    V magnitudes[4];
    unrolled<4>([&](auto r) {
      rows[r] = in + std::min<int64_t>(first + r, last) * ldi;
      squares[r] = magnitudes[r] = splat(0);
    });
    for_vectors(columns, [&](int64_t i, int64_t n) {
      unrolled<4>([&](auto r) {
        const V size = hn::Abs(load(rows[r] + i, n));
        squares[r] = hn::MulAdd(size, size, squares[r]);
        magnitudes[r] += size;
      });
    });
    const auto join = [](const V(&v)[4]) { return add_pairs(add_pairs(v[0], v[1]), add_pairs(v[2], v[3])); };
    return {join(squares), join(magnitudes)};
  }
}

HWY_FLATTEN void measure_rows(float* squares, float* magnitudes, const float* in, int64_t ldi, int64_t rows,
                              int64_t columns) {
  for (int64_t row = 0; row < rows; row += kLanes) {
    const RowMeasures sums = measure<kLanes>(in, ldi, row, rows - 1, columns);
    store(sums.squares, squares + row, rows - row);
    store(sums.magnitudes, magnitudes + row, rows - row);
  }
}

int64_t to_bfloat16(uint16_t* out, const float* in, int64_t count) {
  const hn::RebindToUnsigned<Floats> words;
  const hn::Rebind<uint16_t, Floats> halves;
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    const V x = load(in + i);
    const auto bits =
        hn::BitCast(words, hn::IfThenElse(hn::IsNaN(x), splat(std::numeric_limits<float>::quiet_NaN()), x));
    const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(words, 1));
    const auto rounded = hn::ShiftRight<16>(bits + odd + hn::Set(words, 0x7FFF));
    hn::StoreU(hn::DemoteTo(halves, hn::BitCast(kI, rounded)), halves, out + i);
  }
  return i;
}

HWY_FLATTEN void combine_flags(uint8_t* out, const uint8_t* a, const uint8_t* b, int64_t count,
                               std::array<bool, 4> c) {
  const auto combine = [&](auto bytes, int64_t i) {
    const auto term = [&](int k) { return hn::Set(bytes, c[k] ? 1 : 0); };
    const auto x = hn::Min(hn::LoadU(bytes, a + i), hn::Set(bytes, 1));
    const auto y = hn::Min(hn::LoadU(bytes, b + i), hn::Set(bytes, 1));
    hn::StoreU(term(0) ^ (term(1) & x) ^ (y & (term(2) ^ (term(3) & x))), bytes, out + i);
  };
  int64_t i = 0;
  for (; i + kLanesOf<uint8_t> <= count; i += kLanesOf<uint8_t>) combine(hn::ScalableTag<uint8_t>(), i);
  for (; i < count; ++i) combine(hn::CappedTag<uint8_t, 1>(), i);
}

}  // namespace

void add_rows(Kernels& table) {
  table.to_bfloat16 = to_bfloat16;
  table.combine_flags = combine_flags;
  table.reduce = reduce;
  table.softmax = softmax;
  table.softmax_block = softmax_block;
  table.normalize = normalize;
  table.copy_rows = copy_rows;
  table.copy_finding_subnormals = copy_finding_subnormals;
  table.measure_rows = measure_rows;
}

}  // namespace taper::detail::cpu::TAPER_ISA
HWY_AFTER_NAMESPACE();
