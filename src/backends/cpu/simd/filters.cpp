// Kernels over small windows of an image, with channels in the lanes: depthwise taps, and the transforms
// of Winograd's convolution.
#include "backends/cpu/simd/vector.h"

HWY_BEFORE_NAMESPACE();
namespace taper::detail::cpu::TAPER_ISA {
namespace {

// The residual and the clamp of one vector of results.
HWY_INLINE V finished(V sum, const Tail& tail, int64_t pixel, int64_t channel, int64_t lanes) {
  if (tail.residual) sum += load(tail.residual + pixel * tail.ldr + channel, lanes);
  return tail.clamp ? clamp(sum, splat(tail.low), splat(tail.high)) : sum;
}

// With kTaps and kStride known, each input is loaded once for all the results that it reaches.
template <int kPixels, int kTaps, int kStride>
HWY_INLINE void depthwise_tile(const DepthwiseRows& d, int64_t y, int64_t x, int64_t channel, int64_t lanes) {
  const int64_t depth = d.depth;
  const V bias = d.tail.bias ? load(d.tail.bias + channel, lanes) : splat(0);
  V sum[kPixels];
  unrolled<kPixels>([&](auto p) { sum[p] = bias; });
  const float* corner = d.in + y * d.row_step + x * d.stride * depth + channel;
  const float* weight = d.weight + channel;
  for (const int64_t tap_row : d.tap_rows) {
    const float* in = corner + tap_row;
    if constexpr (kTaps == 0) {
      for (int64_t t = 0; t < d.taps; ++t, weight += depth, in += d.dilation * depth) {
        const V w = load(weight);
        unrolled<kPixels>([&](auto p) { sum[p] = hn::MulAdd(load(in + p * d.stride * depth), w, sum[p]); });
      }
    } else {
      V w[kTaps];
      unrolled<kTaps>([&](auto t) { w[t] = load(std::exchange(weight, weight + depth)); });
      unrolled<(kPixels - 1) * kStride + kTaps>([&](auto i) {
        const V value = load(std::exchange(in, in + depth));
        unrolled<kPixels>([&](auto p) {
          constexpr int kTap = decltype(i)::value - decltype(p)::value * kStride;
          if constexpr (kTap >= 0 && kTap < kTaps) accumulate(sum[p], value, w[kTap]);
        });
      });
    }
  }
  const int64_t pixel = y * d.width + x;
  unrolled<kPixels>([&](auto p) {
    store(finished(sum[p], d.tail, pixel + p, channel, lanes), d.out + (pixel + p) * d.ldo + channel, lanes);
  });
}

template <int kPixels, int kTaps, int kStride>
HWY_FLATTEN HWY_NOINLINE void depthwise_rows(const DepthwiseRows& rows) {
  const DepthwiseRows d = rows;  // A copy, which no store can change.
  for (int64_t y = 0; y < d.rows; ++y) {
    for (int64_t x = 0; x < d.width; x += kPixels) {
      for_vectors(d.channels, [&](int64_t channel, int64_t lanes) {
        depthwise_tile<kPixels, kTaps, kStride>(d, y, std::min(x, d.width - kPixels), channel, lanes);
      });
    }
  }
}

// Tiles are 7 or 8 pixels wide, which between them divide the usual image sizes. The last of a row may
// overlap the one before.
template <int kTaps, int kStride>
void depthwise_by_width(const DepthwiseRows& d) {
  const bool sevens = d.width == 7 || (d.width + 6) / 7 == (d.width + 7) / 8;
  sevens ? depthwise_rows<7, kTaps, kStride>(d) : depthwise_rows<8, kTaps, kStride>(d);
}

void depthwise(const DepthwiseRows& d) {
  if (d.width < 7) return depthwise_rows<1, 0, 0>(d);
  const auto is = [&](int taps, int stride) {
    return d.taps == taps && d.stride == stride && d.dilation == 1;
  };
  if (is(3, 1)) return depthwise_by_width<3, 1>(d);
  if (is(3, 2)) return depthwise_by_width<3, 2>(d);
  if (is(5, 1)) return depthwise_by_width<5, 1>(d);
  if (is(5, 2)) return depthwise_by_width<5, 2>(d);
  if (is(7, 1)) return depthwise_by_width<7, 1>(d);
  depthwise_by_width<0, 0>(d);
}

constexpr float kA = kWinogradNear;
constexpr float kB = kWinogradFar;

// One dimension of each transform: put(i, value) takes the results.
template <int kM, class Put>
HWY_INLINE void transform_input(const V (&d)[kM + 2], Put put) {
  if constexpr (kM == 2) {
    put(0, d[2] - d[0]);
    put(1, d[2] + d[1]);
    put(2, d[2] - d[1]);
    put(3, d[3] - d[1]);
  } else {
    const auto ends = [&](int i) {
      return hn::MulAdd(d[i], splat(kA * kA * kB * kB),
                        hn::NegMulAdd(d[i + 2], splat(kA * kA + kB * kB), d[i + 4]));
    };
    const auto pair = [&](int i, float point, float other) {
      const V even = hn::NegMulAdd(d[2], splat(other * other), d[4]);
      const V odd = hn::NegMulAdd(d[1], splat(other * other), d[3]);
      put(i, hn::MulAdd(odd, splat(point), even));
      put(i + 1, hn::NegMulAdd(odd, splat(point), even));
    };
    put(0, ends(0));
    pair(1, kA, kB);
    pair(3, kB, kA);
    put(5, ends(1));
  }
}

template <int kM, class Put>
HWY_INLINE void transform_output(const V (&m)[kM + 2], Put put) {
  const V near_sum = m[1] + m[2];
  const V near_gap = m[1] - m[2];
  if constexpr (kM == 2) {
    put(0, m[0] + near_sum);
    put(1, m[3] + near_gap);
  } else {
    const V far_sum = m[3] + m[4];
    const V far_gap = m[3] - m[4];
    put(0, m[0] + near_sum + far_sum);
    put(1, hn::MulAdd(near_gap, splat(kA), far_gap * splat(kB)));
    put(2, hn::MulAdd(near_sum, splat(kA * kA), far_sum * splat(kB * kB)));
    put(3, hn::MulAdd(near_gap, splat(kA * kA * kA), hn::MulAdd(far_gap, splat(kB * kB * kB), m[5])));
  }
}

// Writes whole vectors.
template <int kM>
HWY_FLATTEN void winograd_tile_in(const WinogradInput& w) {
  constexpr int kN = kM + 2;
  const float* const* pixels = w.pixels;
  float* const out = w.out;
  const int64_t stride = w.stride;
  for_vectors(w.channels, [&](int64_t channel, int64_t lanes) {
    V half[kN][kN];
    for (int x = 0; x < kN; ++x) {
      V column[kN];
      unrolled<kN>([&](auto y) { column[y] = load(pixels[y * kN + x] + channel, lanes); });
      transform_input<kM>(column, [&](int y, V v) { half[y][x] = v; });
    }
    for (int y = 0; y < kN; ++y)
      transform_input<kM>(half[y], [&](int x, V v) { store(v, out + (y * kN + x) * stride + channel); });
  });
}

template <int kM>
HWY_FLATTEN bool winograd_tile_out(const WinogradOutput& tile) {
  constexpr int kN = kM + 2;
  const WinogradOutput w = tile;
  V total = splat(0);
  for_vectors(w.channels, [&](int64_t channel, int64_t lanes) {
    const V bias = w.tail.bias ? load(w.tail.bias + channel, lanes) : splat(0);
    V half[kM][kN];
    for (int x = 0; x < kN; ++x) {
      V column[kN];
      unrolled<kN>([&](auto y) { column[y] = load(w.in + (y * kN + x) * w.stride + channel, lanes); });
      transform_output<kM>(column, [&](int y, V v) { half[y][x] = v; });
    }
    for (int y = 0; y < w.rows; ++y) {
      V row_total = splat(0);
      transform_output<kM>(half[y], [&](int x, V v) {
        if (x >= w.columns) return;
        const int64_t pixel = y * w.width + x;
        row_total += v;
        store(finished(v + bias, w.tail, pixel, channel, lanes), w.out + pixel * w.ldo + channel, lanes);
      });
      total += row_total;
    }
  });
  return hn::AllTrue(kF, hn::Abs(total) < splat(kInfinity));
}

void winograd_input(const WinogradInput& w) { w.m == 4 ? winograd_tile_in<4>(w) : winograd_tile_in<2>(w); }
bool winograd_output(const WinogradOutput& w) {
  return w.m == 4 ? winograd_tile_out<4>(w) : winograd_tile_out<2>(w);
}

}  // namespace

void add_filters(Kernels& table) {
  table.depthwise = depthwise;
  table.winograd_input = winograd_input;
  table.winograd_output = winograd_output;
}

}  // namespace taper::detail::cpu::TAPER_ISA
HWY_AFTER_NAMESPACE();
