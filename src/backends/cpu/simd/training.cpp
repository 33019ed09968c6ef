// Inner loops of the backward pass, of dropout and of the optimizers.
#include "backends/cpu/simd/vector.h"

HWY_BEFORE_NAMESPACE();
namespace taper::detail::cpu::TAPER_ISA {
namespace {

HWY_INLINE V narrowed(double x) { return splat(static_cast<float>(x)); }

HWY_FLATTEN void gather_rows(float* out, int64_t ldo, const float* in, int64_t ldi, const int64_t* offsets,
                             int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; ++row, out += ldo) {
    const float* from = in + (offsets ? offsets[row] : row * ldi);
    for_vectors(columns, [&](int64_t i, int64_t n) { store(load(from + i, n), out + i, n); });
  }
}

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

// A few rows at a time, so that memory is read in order.
HWY_FLATTEN void sum_columns(const ColumnSums& all) {
  constexpr int kVectors = kRegisters / 8;
  const int64_t at_once = all.columns <= kVectors * kLanes ? all.rows : 8;
  ColumnSums s = all;
  for (int64_t row = 0; row < all.rows; row += at_once, s.a += at_once * s.lda, s.b += at_once * s.ldb) {
    s.rows = std::min(at_once, all.rows - row);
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
    const V x = first(load(a + i, n) - splat(center_a), n, 0);
    total += x;
    product += x * first(load(b + i, n) - splat(center_b), n, 0);
  });
  return {sum_of(total), sum_of(product)};
}

HWY_FLATTEN void normalize_backward(const NormGradient& given) {
  const NormGradient g = given;
  const float share = 1 / static_cast<float>(g.count);
  for (int64_t row = 0, at = 0; row < g.rows; ++row, at += g.count) {
    const V mean = splat(g.mean ? g.mean[row] : 0);
    const V rstd = splat(g.rstd[row]);
    const auto normalized = [&](int64_t i, int64_t n) {
      return first((load(g.in + at + i, n) - mean) * rstd, n, 0);
    };
    const auto weighted = [&](V grad, int64_t i, int64_t n) {
      return g.weight ? grad * load(g.weight + i, n) : grad;
    };
    V total = splat(0);
    V product = splat(0);
    for_vectors(g.count, [&](int64_t i, int64_t n) {
      const V grad = load(g.grad + at + i, n);
      const V y = normalized(i, n);
      total += weighted(grad, i, n);
      product = hn::MulAdd(weighted(grad, i, n), y, product);
      store(hn::MulAdd(grad, y, load(g.weight_sums + i, n)), g.weight_sums + i, n);
      store(grad + load(g.bias_sums + i, n), g.bias_sums + i, n);
    });
    const V offset = splat(g.mean ? sum_of(total) * share : 0);
    const V slope = splat(sum_of(product) * share);
    for_vectors(g.count, [&](int64_t i, int64_t n) {
      const V centered = weighted(load(g.grad + at + i, n), i, n) - offset;
      store(hn::NegMulAdd(normalized(i, n), slope, centered) * rstd, g.out + at + i, n);
    });
  }
}

HWY_FLATTEN void softmax_backward(float* weights, float* changes, int64_t count, float normalizer,
                                  float scale) {
  V total = splat(0);
  for_vectors(count, [&](int64_t i, int64_t n) {
    total = hn::MulAdd(load(weights + i, n), load(changes + i, n), total);
  });
  const V mean = splat(sum_of(total) * normalizer);
  for_vectors(count, [&](int64_t i, int64_t n) {
    const V weight = load(weights + i, n) * splat(normalizer);
    store(weight, weights + i, n);
    store(weight * (load(changes + i, n) - mean) * splat(scale), changes + i, n);
  });
}

HWY_FLATTEN void add_at_maximum(float* out, const float* in, std::span<const int64_t> offsets,
                                const float* grad, int64_t count) {
  for_vectors(count, [&](int64_t i, int64_t n) {
    V best = load(in + offsets[0] + i, n);
    V place = splat(0);
    for (size_t tap = 1; tap < offsets.size(); ++tap) {
      const V x = load(in + offsets[tap] + i, n);
      const auto wins = hn::Or(x > best, hn::IsNaN(x));
      best = hn::IfThenElse(wins, x, best);
      place = hn::IfThenElse(wins, splat(static_cast<float>(tap)), place);
    }
    for (size_t tap = 0; tap < offsets.size(); ++tap) {
      float* to = out + offsets[tap] + i;
      store(load(to, n) + hn::IfThenElseZero(place == splat(static_cast<float>(tap)), load(grad + i, n)), to,
            n);
    }
  });
}

// Two rounds of MurmurHash3's finalizer, each after half of the key.
HWY_FLATTEN void draw_mask(uint8_t* out, int64_t begin, int64_t end, uint64_t key, double chance) {
  const hn::RebindToUnsigned<Floats> words;
  const hn::Rebind<uint8_t, Floats> bytes;
  const auto mix = [&](auto x) {
    x = hn::Xor(x, hn::ShiftRight<16>(x)) * hn::Set(words, 0x85EBCA6B);
    x = hn::Xor(x, hn::ShiftRight<13>(x)) * hn::Set(words, 0xC2B2AE35);
    return hn::Xor(x, hn::ShiftRight<16>(x));
  };
  const auto limit = hn::Set(kI, static_cast<int32_t>(std::lround(chance * 0x1p30)));
  for (int64_t i = begin / kLanes * kLanes; i < end; i += kLanes) {
    const auto place = hn::Iota(words, 0) + hn::Set(words, static_cast<uint32_t>(i + key));
    const auto hash = mix(mix(place) + hn::Set(words, static_cast<uint32_t>((key >> 32) + (i >> 32))));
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

// Has change(gradient, index, lanes) give what the rate scales, and subtracts that.
template <class Change>
HWY_INLINE void update(const Update u, V kept, Change change) {
  const V sign = splat(u.maximize ? -1 : 1);
  const V decay = narrowed(u.weight_decay);
  const V rate = narrowed(u.rate);
  for_vectors(u.count, [&](int64_t i, int64_t n) {
    const V param = load(u.param + i, n);
    const V grad = load(u.grad + i, n) * sign;
    store(hn::NegMulAdd(rate, change(u.weight_decay == 0 ? grad : hn::MulAdd(decay, param, grad), i, n),
                        param * kept),
          u.param + i, n);
  });
}

HWY_FLATTEN void adam(const AdamUpdate& given) {
  const AdamUpdate u = given;
  update(u.common, narrowed(u.kept), [&](V grad, int64_t i, int64_t n) {
    const V before = load(u.average + i, n);
    const V average = hn::MulAdd(grad - before, narrowed(1 - u.beta1), before);
    V square = hn::MulAdd(grad * narrowed(1 - u.beta2), grad, load(u.square + i, n) * narrowed(u.beta2));
    store(average, u.average + i, n);
    store(square, u.square + i, n);
    if (u.maximum) store(square = maximum(square, load(u.maximum + i, n)), u.maximum + i, n);
    return average / hn::MulAdd(hn::Sqrt(square), narrowed(u.root_scale), narrowed(u.eps));
  });
}

HWY_FLATTEN void sgd(const SgdUpdate& given) {
  const SgdUpdate u = given;
  update(u.common, splat(1), [&](V grad, int64_t i, int64_t n) {
    if (!u.velocity) return grad;
    const V velocity =
        hn::MulAdd(grad, narrowed(1 - u.dampening), load(u.velocity + i, n) * narrowed(u.momentum));
    store(velocity, u.velocity + i, n);
    return u.nesterov ? hn::MulAdd(velocity, narrowed(u.momentum), grad) : velocity;
  });
}

}  // namespace

void add_training(Kernels& table) {
  table.gather_rows = gather_rows;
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
