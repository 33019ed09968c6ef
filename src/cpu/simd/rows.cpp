// Kernels over one contiguous row: reductions, softmax and norms.
#include "cpu/simd/math.h"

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

HWY_FLATTEN float reduce(Step step, const float* in, int64_t count) {
  const auto value = [&](int64_t i, int64_t n) { return load(in + i, n); };
  if (step == Step::add) return sum(count, value);
  const V v = step == Step::maximum
                  ? fold(0, count, -kInfinity, value, [](auto a, auto b) { return maximum(a, b); })
                  : fold(0, count, kInfinity, value, [](auto a, auto b) { return minimum(a, b); });
  if (!hn::AllFalse(kF, hn::IsNaN(v))) return std::numeric_limits<float>::quiet_NaN();
  return hn::GetLane(step == Step::maximum ? hn::MaxOfLanes(kF, v) : hn::MinOfLanes(kF, v));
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

HWY_FLATTEN float softmax_block(float* scores, int64_t count, float scale, const float* bias,
                                RunningSoftmax& state) {
  const V factor = splat(scale);
  const float block_max = loose_max(count, [&](int64_t i, int64_t n) {
    const V score =
        bias ? hn::MulAdd(load(scores + i, n), factor, load(bias + i, n)) : load(scores + i, n) * factor;
    store(score, scores + i, n);
    return score;
  });
  const float max = std::max(block_max, state.max);
  // While every key so far is masked, subtracting -inf would give NaN where 0 is meant.
  const float shift = max == -kInfinity ? 0 : max;
  const float rescale = state.max == max ? 1 : hn::GetLane(exp_nonpositive(splat(state.max - shift)));
  state = {max, state.sum * rescale + store_exponentials(scores, scores, count, splat(shift))};
  return rescale;
}

HWY_FLATTEN Moments normalize(const NormRow& row) {
  const auto [out, in, count, weight, bias, eps, center] = row;
  const float* x = in;
  const auto length = static_cast<float>(count);
  const float mean = center ? sum(count, [&](int64_t i, int64_t n) { return load(x + i, n); }) / length : 0;
  const V offset = splat(mean);
  const float squares = sum(count, [&](int64_t i, int64_t n) {
    const V centered = load(x + i, n) - offset;
    return centered * centered;
  });
  const float rstd = 1 / std::sqrt(squares / length + eps);
  for (int64_t i = 0; i < count; i += kLanes) {
    V y = (load(x + i, count - i) - offset) * splat(rstd);
    if (weight) y = y * load(weight + i, count - i);
    if (bias) y = y + load(bias + i, count - i);
    store(y, out + i, count - i);
  }
  return {mean, rstd};
}

void flush_subnormals(float* out, const float* in, int64_t count) {
  for_vectors(count, [&](int64_t i, int64_t n) {
    const V x = load(in + i, n);
    store(hn::IfThenZeroElse(hn::Abs(x) < splat(std::numeric_limits<float>::min()), x), out + i, n);
  });
}

}  // namespace

void add_rows(Kernels& table) {
  table.reduce = reduce;
  table.softmax = softmax;
  table.softmax_block = softmax_block;
  table.normalize = normalize;
  table.flush_subnormals = flush_subnormals;
}

}  // namespace taper::detail::cpu::TAPER_ISA
HWY_AFTER_NAMESPACE();
