// Loops over one contiguous row: reductions, softmax, norms and logic on bools.
#include "backends/cpu/simd/math.h"

HWY_BEFORE_NAMESPACE();
namespace taper::detail::cpu::TAPER_ISA {
namespace {

// Combines term(index, lanes) over [begin, end), lane by lane. Four independent chains hide the latency of
// `combine`.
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
  for_vectors(end - i, [&](int64_t j, int64_t n) { a = combine(a, keep_first(term(i + j, n), n, neutral)); });
  return combine(combine(a, b), combine(c, d));
}

// Sums term(index, lanes). The sums of the blocks are added in double, so the error does not grow with the
// length.
template <class Term>
HWY_INLINE float sum(int64_t count, Term term) {
  constexpr int64_t kBlock = 128 * kLanes;
  double total = 0;
  for (int64_t i = 0; i < count; i += kBlock) {
    total += sum_of(fold(i, std::min(count, i + kBlock), 0, term, [](auto a, auto b) { return a + b; }));
  }
  return static_cast<float>(total);
}

// The result may or may not be NaN if a term is. That suits a softmax, whose exponentials bring the NaN back.
template <class Term>
HWY_INLINE float max_ignoring_nan(int64_t count, Term term) {
  return hn::GetLane(
      hn::MaxOfLanes(kF, fold(0, count, -kInfinity, term, [](auto a, auto b) { return hn::Max(a, b); })));
}

HWY_FLATTEN float reduce(PointwiseOp op, const float* in, int64_t count) {
  const auto value = [&](int64_t i, int64_t n) { return load(in + i, n); };
  if (op == PointwiseOp::add) return sum(count, value);
  const V v = op == PointwiseOp::maximum
                  ? fold(0, count, -kInfinity, value, [](auto a, auto b) { return maximum(a, b); })
                  : fold(0, count, kInfinity, value, [](auto a, auto b) { return minimum(a, b); });
  if (!hn::AllFalse(kF, hn::IsNaN(v))) return std::numeric_limits<float>::quiet_NaN();
  return hn::GetLane(op == PointwiseOp::maximum ? hn::MaxOfLanes(kF, v) : hn::MinOfLanes(kF, v));
}

// Stores exp(in - max), and returns the sum of those values.
HWY_INLINE float store_exponentials(float* out, const float* in, int64_t count, V max) {
  return sum(count, [&](int64_t i, int64_t n) {
    const V e = exp_nonpositive(load(in + i, n) - max);
    store(e, out + i, n);
    return e;
  });
}

HWY_FLATTEN void softmax(float* out, const float* in, int64_t count, bool log) {
  const V max = splat(max_ignoring_nan(count, [&](int64_t i, int64_t n) { return load(in + i, n); }));
  const float total = store_exponentials(out, in, count, max);
  const V normalizer = splat(log ? std::log(total) : 1 / total);
  for_vectors(count, [&](int64_t i, int64_t n) {
    store(log ? load(in + i, n) - max - normalizer : load(out + i, n) * normalizer, out + i, n);
  });
}

// The maxima of all rows are found first, so that no row's exponentials wait for the shuffles that end its
// maximum.
HWY_FLATTEN void softmax_block(float* scores, int64_t stride, int64_t count, float scale,
                               std::span<RunningSoftmax> rows) {
  // exp(scale * x) is exp2(to_binary * x).
  const V to_binary = splat(scale * std::numbers::log2e_v<float>);
  const float* in = scores;
  for (RunningSoftmax& row : rows) {
    const float max =
        std::max(max_ignoring_nan(count, [&](int64_t i, int64_t n) { return load(in + i, n); }), row.max);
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
      total += keep_first(e, n, 0);
      return e;
    });
    row.sum = row.sum * row.rescale + sum_of(total);
    scores += stride;
  }
}

HWY_FLATTEN Moments normalize(const NormRow& row) {
  // No store can alias these local copies.
  const float* const x = row.in;
  const float* const weight = row.weight;
  const float* const bias = row.bias;
  float* const out = row.out;
  const int64_t count = row.count;
  const auto length = static_cast<float>(count);
  float mean = row.center ? sum(count, [&](int64_t i, int64_t n) { return load(x + i, n); }) / length : 0;
  const auto sum_squares = [&] {
    return sum(count, [&](int64_t i, int64_t n) {
      const V centered = load(x + i, n) - splat(mean);
      return centered * centered;
    });
  };
  float squares = sum_squares();
  // In a row that is nearly constant, the rounding error of the mean would pass for variance. So it is
  // corrected.
  if (squares / length < 1e-6F * mean * mean) {
    mean += sum(count, [&](int64_t i, int64_t n) { return load(x + i, n) - splat(mean); }) / length;
    squares = sum_squares();
  }
  const V offset = splat(mean);
  const float rstd = 1 / std::sqrt(squares / length + row.eps);
  for_vectors(count, [&](int64_t i, int64_t n) {
    const V y = (load(x + i, n) - offset) * splat(rstd);
    const V scaled = weight ? y * load(weight + i, n) : y;
    store(bias ? scaled + load(bias + i, n) : scaled, out + i, n);
  });
  return {mean, rstd};
}

HWY_FLATTEN void combine_flags(uint8_t* out, const uint8_t* a, const uint8_t* b, int64_t count,
                               std::array<bool, 4> c) {
  const auto combine = [&](auto bytes, int64_t i) {
    const auto term = [&](int k) { return hn::Set(bytes, c[k] ? 1 : 0); };
    // Any byte but 0 counts as true.
    const auto x = hn::Min(hn::LoadU(bytes, a + i), hn::Set(bytes, 1));
    const auto y = hn::Min(hn::LoadU(bytes, b + i), hn::Set(bytes, 1));
    hn::StoreU(term(0) ^ (term(1) & x) ^ (y & (term(2) ^ (term(3) & x))), bytes, out + i);
  };
  int64_t i = 0;
  for (; i + kLanesOf<uint8_t> <= count; i += kLanesOf<uint8_t>) combine(hn::ScalableTag<uint8_t>(), i);
  for (; i < count; ++i) combine(hn::CappedTag<uint8_t, 1>(), i);
}

}  // namespace

void add_row_loops(Kernels& table) {
  table.combine_flags = combine_flags;
  table.reduce = reduce;
  table.softmax = softmax;
  table.softmax_block = softmax_block;
  table.normalize = normalize;
}

}  // namespace taper::detail::cpu::TAPER_ISA
HWY_AFTER_NAMESPACE();
