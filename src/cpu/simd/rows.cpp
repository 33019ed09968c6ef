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
  const float mean = center ? sum(count, [&](int64_t i, int64_t n) { return load(x + i, n); }) / length : 0;
  const V offset = splat(mean);
  const float squares = sum(count, [&](int64_t i, int64_t n) {
    const V centered = load(x + i, n) - offset;
    return centered * centered;
  });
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

void flush_subnormals(float* out, const float* in, int64_t count) {
  for_vectors(count, [&](int64_t i, int64_t n) {
    const V x = load(in + i, n);
    store(hn::IfThenZeroElse(hn::Abs(x) < splat(std::numeric_limits<float>::min()), x), out + i, n);
  });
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
  table.flush_subnormals = flush_subnormals;
}

}  // namespace taper::detail::cpu::TAPER_ISA
HWY_AFTER_NAMESPACE();
