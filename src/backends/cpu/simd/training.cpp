// Inner loops of the backward pass, of dropout and of the optimizers.
#include "backends/cpu/simd/vector.h"

HWY_BEFORE_NAMESPACE();
namespace taper::detail::cpu::TAPER_ISA {
namespace {

HWY_INLINE V splat_float(double x) { return splat(static_cast<float>(x)); }

// Sums kVectors vectors of columns, from `column` on. Each vector has `n` lanes.
template <int kVectors>
HWY_INLINE void sum_column_tile(const ColumnSums& s, int64_t column, int64_t n) {
  V center_a[kVectors];
  V center_b[kVectors];
  V total[kVectors];
  V product[kVectors];
  const auto from = [&](const float* row, auto v) {
    return row ? load(row + column + v * kLanes, n) : splat(0);
  };
  unrolled<kVectors>([&](auto v) {
    center_a[v] = from(s.center_a, v);
    center_b[v] = from(s.center_b, v);
    total[v] = from(s.total, v);
    product[v] = from(s.product, v);
  });
  for (int64_t row = 0; row < s.rows; ++row) {
    unrolled<kVectors>([&](auto v) {
      const V a = load(s.a + row * s.lda + column + v * kLanes, n) - center_a[v];
      total[v] += a;
      product[v] = hn::MulAdd(a, load(s.b + row * s.ldb + column + v * kLanes, n) - center_b[v], product[v]);
    });
  }
  unrolled<kVectors>([&](auto v) {
    if (s.total) store(total[v], s.total + column + v * kLanes, n);
    store(product[v], s.product + column + v * kLanes, n);
  });
}

// Wide rows are taken a few at a time, so that memory is read nearly in order.
HWY_FLATTEN void sum_columns(const ColumnSums& all) {
  constexpr int kVectors = kRegisters / 8;
  const int64_t rows_at_once = all.columns <= kVectors * kLanes ? all.rows : 8;
  ColumnSums s = all;
  for (int64_t row = 0; row < all.rows;
       row += rows_at_once, s.a += rows_at_once * s.lda, s.b += rows_at_once * s.ldb) {
    s.rows = std::min(rows_at_once, all.rows - row);
    int64_t column = 0;
    for (; column + kVectors * kLanes <= s.columns; column += kVectors * kLanes)
      sum_column_tile<kVectors>(s, column, kLanes);
    for_vectors(s.columns - column, [&](int64_t i, int64_t n) { sum_column_tile<1>(s, column + i, n); });
  }
}

HWY_FLATTEN std::array<float, 2> sum_products(const float* a, float center_a, const float* b, float center_b,
                                              int64_t count) {
  V total = splat(0);
  V product = splat(0);
  for_vectors(count, [&](int64_t i, int64_t n) {
    const V x = keep_first(load(a + i, n) - splat(center_a), n, 0);
    total += x;
    product += x * keep_first(load(b + i, n) - splat(center_b), n, 0);
  });
  return {sum_of(total), sum_of(product)};
}

// With y the normalized input and g the gradient times the weight, the input's gradient is
// (g - mean(g) - y * mean(g * y)) * rstd. RMS norm has no term mean(g).
HWY_FLATTEN void normalize_backward(const NormGradient& given) {
  const NormGradient g = given;  // No store can alias a local copy.
  const float inverse_count = 1 / static_cast<float>(g.count);
  for (int64_t row = 0, start = 0; row < g.rows; ++row, start += g.count) {
    const V mean = splat(g.mean ? g.mean[row] : 0);
    const V rstd = splat(g.rstd[row]);
    const auto normalized = [&](int64_t i, int64_t n) {
      return keep_first((load(g.in + start + i, n) - mean) * rstd, n, 0);
    };
    const auto weighted = [&](V grad, int64_t i, int64_t n) {
      return g.weight ? grad * load(g.weight + i, n) : grad;
    };
    V total = splat(0);
    V product = splat(0);
    for_vectors(g.count, [&](int64_t i, int64_t n) {
      const V grad = load(g.grad + start + i, n);
      const V y = normalized(i, n);
      total += weighted(grad, i, n);
      product = hn::MulAdd(weighted(grad, i, n), y, product);
      store(hn::MulAdd(grad, y, load(g.weight_sums + i, n)), g.weight_sums + i, n);
      store(grad + load(g.bias_sums + i, n), g.bias_sums + i, n);
    });
    const V offset = splat(g.mean ? sum_of(total) * inverse_count : 0);
    const V slope = splat(sum_of(product) * inverse_count);
    for_vectors(g.count, [&](int64_t i, int64_t n) {
      const V centered = weighted(load(g.grad + start + i, n), i, n) - offset;
      store(hn::NegMulAdd(normalized(i, n), slope, centered) * rstd, g.out + start + i, n);
    });
  }
}

// With w the normalized weights, the scores' gradient is w * (grad - sum(w * grad)) * scale.
HWY_FLATTEN void softmax_backward(float* weights, float* grad, int64_t count, float normalizer, float scale) {
  V total = splat(0);
  for_vectors(count, [&](int64_t i, int64_t n) {
    total = hn::MulAdd(load(weights + i, n), load(grad + i, n), total);
  });
  const V mean = splat(sum_of(total) * normalizer);
  for_vectors(count, [&](int64_t i, int64_t n) {
    const V weight = load(weights + i, n) * splat(normalizer);
    store(weight, weights + i, n);
    store(weight * (load(grad + i, n) - mean) * splat(scale), grad + i, n);
  });
}

HWY_FLATTEN void add_at_maximum(float* out, const float* in, std::span<const int64_t> offsets,
                                const float* grad, int64_t count) {
  for_vectors(count, [&](int64_t i, int64_t n) {
    V best = load(in + offsets[0] + i, n);
    V best_tap = splat(0);
    for (size_t tap = 1; tap < offsets.size(); ++tap) {
      const V x = load(in + offsets[tap] + i, n);
      const auto is_larger = hn::Or(x > best, hn::IsNaN(x));
      best = hn::IfThenElse(is_larger, x, best);
      best_tap = hn::IfThenElse(is_larger, splat(static_cast<float>(tap)), best_tap);
    }
    for (size_t tap = 0; tap < offsets.size(); ++tap) {
      float* to = out + offsets[tap] + i;
      const V routed = hn::IfThenElseZero(best_tap == splat(static_cast<float>(tap)), load(grad + i, n));
      store(load(to, n) + routed, to, n);
    }
  });
}

// Hashes each index with two rounds of MurmurHash3's finalizer. One half of the key is added before each
// round.
HWY_FLATTEN void draw_mask(uint8_t* out, int64_t begin, int64_t end, uint64_t key, double probability) {
  const hn::RebindToUnsigned<Floats> words;
  const hn::Rebind<uint8_t, Floats> bytes;
  const auto mix = [&](auto x) {
    x = hn::Xor(x, hn::ShiftRight<16>(x)) * hn::Set(words, 0x85EBCA6B);
    x = hn::Xor(x, hn::ShiftRight<13>(x)) * hn::Set(words, 0xC2B2AE35);
    return hn::Xor(x, hn::ShiftRight<16>(x));
  };
  const auto limit = hn::Set(kI, static_cast<int32_t>(std::lround(probability * 0x1p30)));
  for (int64_t i = begin / kLanes * kLanes; i < end; i += kLanes) {
    const auto index = hn::Iota(words, 0) + hn::Set(words, static_cast<uint32_t>(i + key));
    const auto hash = mix(mix(index) + hn::Set(words, static_cast<uint32_t>((key >> 32) + (i >> 32))));
    const auto flags = hn::DemoteTo(
        bytes, hn::IfThenElseZero(hn::BitCast(kI, hn::ShiftRight<2>(hash)) < limit, hn::Set(kI, 1)));
    if (i >= begin && i + kLanes <= end) {
      hn::StoreU(flags, bytes, out + i);
      continue;
    }
    uint8_t lanes[kLanes];
    hn::StoreU(flags, bytes, lanes);
    for (int64_t j = std::max(i, begin); j < std::min(i + kLanes, end); ++j) out[j] = lanes[j - i];
  }
}

// param = param * kept - rate * change(grad, index, lanes), where `grad` has had its sign and its weight
// decay.
template <class Change>
HWY_INLINE void update(const Update u, V kept, Change change) {
  const V sign = splat(u.maximize ? -1 : 1);
  const V decay = splat_float(u.weight_decay);
  const V rate = splat_float(u.rate);
  for_vectors(u.count, [&](int64_t i, int64_t n) {
    const V param = load(u.param + i, n);
    const V grad = load(u.grad + i, n) * sign;
    const V decayed_grad = u.weight_decay == 0 ? grad : hn::MulAdd(decay, param, grad);
    store(hn::NegMulAdd(rate, change(decayed_grad, i, n), param * kept), u.param + i, n);
  });
}

HWY_FLATTEN void adam(const AdamUpdate& given) {
  const AdamUpdate u = given;
  // The averages of a weight that gets no more gradient decay until they are subnormal, and rounding then
  // keeps them there. That slows every later step, so they are made zero, unless `eps` is too small to hide
  // it.
  const V smallest = splat(u.eps >= 1e-12 ? std::numeric_limits<float>::min() : 0);
  const auto flushed = [&](V v) { return hn::IfThenZeroElse(hn::Abs(v) < smallest, v); };
  update(u.common, splat_float(u.kept), [&](V grad, int64_t i, int64_t n) {
    const V before = load(u.exp_avg + i, n);
    const V average = flushed(hn::MulAdd(grad - before, splat_float(1 - u.beta1), before));
    V square = flushed(
        hn::MulAdd(grad * splat_float(1 - u.beta2), grad, load(u.exp_avg_sq + i, n) * splat_float(u.beta2)));
    store(average, u.exp_avg + i, n);
    store(square, u.exp_avg_sq + i, n);
    if (u.max_exp_avg_sq) {
      square = maximum(square, load(u.max_exp_avg_sq + i, n));
      store(square, u.max_exp_avg_sq + i, n);
    }
    return average / hn::MulAdd(hn::Sqrt(square), splat_float(u.root_scale), splat_float(u.eps));
  });
}

HWY_FLATTEN void sgd(const SgdUpdate& given) {
  const SgdUpdate u = given;
  update(u.common, splat(1), [&](V grad, int64_t i, int64_t n) {
    if (!u.momentum_buffer) return grad;
    const V velocity = hn::MulAdd(grad, splat_float(1 - u.dampening),
                                  load(u.momentum_buffer + i, n) * splat_float(u.momentum));
    store(velocity, u.momentum_buffer + i, n);
    return u.nesterov ? hn::MulAdd(velocity, splat_float(u.momentum), grad) : velocity;
  });
}

}  // namespace

void add_training_loops(Kernels& table) {
  table.sum_columns = sum_columns;
  table.sum_products = sum_products;
  table.normalize_backward = normalize_backward;
  table.softmax_backward = softmax_backward;
  table.add_at_maximum = add_at_maximum;
  table.draw_mask = draw_mask;
  table.adam = adam;
  table.sgd = sgd;
}

}  // namespace taper::detail::cpu::TAPER_ISA
HWY_AFTER_NAMESPACE();
