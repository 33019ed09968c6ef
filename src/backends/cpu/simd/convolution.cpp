// Loops over small windows of an image, with the channels in the lanes: depthwise convolution, and the
// transforms and error measures of Winograd's method.
#include "backends/cpu/simd/tile.h"

HWY_BEFORE_NAMESPACE();
namespace taper::detail::cpu::TAPER_ISA {
namespace {

// Applies the rest of the epilogue to one vector of sums that already have their bias.
HWY_INLINE V add_residual_and_clamp(V sum, const TileEpilogue& epilogue, int64_t pixel, int64_t channel,
                                    int64_t lanes) {
  if (epilogue.residual) sum += load(epilogue.residual + pixel * epilogue.residual_stride + channel, lanes);
  return epilogue.clamp ? clamp(sum, splat(epilogue.low), splat(epilogue.high)) : sum;
}

// What a pixel of the padding reads.
alignas(kCacheLine) constexpr float kZeros[kLanes] = {};

// Adds one row of the kernel to the sums of kPixels neighbouring outputs, for one vector of channels. The
// first tap reads pixel `left`, which would lie at `offset` in the input's `row`. read(address) loads a
// pixel.
//
// If kTaps and kStride are not 0, they are the kernel's width and stride, and each input is loaded once for
// all the outputs that read it. The padding must then be at most half of the kernel.
template <int kTaps, int kStride, int kPixels, class Read>
HWY_INLINE void add_kernel_row(V (&sum)[kPixels][1], const DepthwiseRows& d, const float* row, int64_t offset,
                               int64_t left, const float* weight, int64_t tap_stride, Read read) {
  const int64_t pixel_stride = d.pixel_stride;
  const auto is_inside = [&](int64_t i) {
    return static_cast<uint64_t>(left + i) < static_cast<uint64_t>(d.input_width);
  };
  if constexpr (kTaps == 0) {
    for (int64_t t = 0; t < d.taps; ++t, offset += d.dilation * pixel_stride) {
      const V w = load(weight + t * tap_stride);
      TAPER_UNROLLED_FOR (p, kPixels) {
        const bool reads = is_inside(p * d.stride + t * d.dilation);
        sum[p][0] =
            hn::MulAdd(read(reads ? row + offset + p * d.stride * pixel_stride : kZeros), w, sum[p][0]);
      }
    }
  } else {
    constexpr int kInputs = (kPixels - 1) * kStride + kTaps;
    V w[kTaps];
    TAPER_UNROLLED_FOR (t, kTaps) w[t] = load(weight + t * tap_stride);
    TAPER_UNROLLED_FOR (i, kInputs) {
      const bool may_be_padding = i < kTaps / 2 || i >= kInputs - kTaps / 2;
      const V value = read(!may_be_padding || is_inside(i) ? row + offset : kZeros);
      offset += pixel_stride;
      TAPER_UNROLLED_FOR (p, kPixels) {
        const int tap = i - p * kStride;
        if (tap >= 0 && tap < kTaps) accumulate(sum[p][0], value, w[tap]);
      }
    }
  }
}

// Computes kPixels neighbouring outputs, for one vector of channels. With kHasGroups, it goes through each
// row of the kernel once for each channel of a group, which it copies to all the lanes of that group.
template <int kPixels, int kTaps, int kStride, bool kHasGroups>
HWY_INLINE void depthwise_tile(const DepthwiseRows& d, int64_t y, int64_t x, int64_t channel, int64_t lanes) {
  const int64_t pixel = y * d.width + x;
  const int64_t left = x * d.stride - d.padding;
  const int64_t offset = left * d.pixel_stride + channel;
  const int64_t tap_stride = kHasGroups ? d.group_size * d.weight_stride : d.weight_stride;
  const V bias = d.epilogue.bias ? load(d.epilogue.bias + channel, lanes) : splat(0);
  V sum[kPixels][1];
  TAPER_UNROLLED_FOR (p, kPixels) sum[p][0] = bias;
  prefetch_tile<kPixels, 1>(d.final_out.data + pixel * d.final_out.stride + channel, d.final_out.stride);
  for (int64_t row = 0; row < d.kernel_rows; ++row) {
    const float* const in = d.tap_rows[y * d.kernel_rows + row];
    if (!in) continue;
    const float* weight = d.weight + row * d.taps * tap_stride + channel;
    if constexpr (kHasGroups) {
      auto sources = hn::And(hn::Iota(kI, 0), splat<int32_t>(static_cast<int32_t>(-d.group_size)));
      for (int64_t i = 0; i < d.group_size; ++i, weight += d.weight_stride, sources += splat<int32_t>(1)) {
        const auto indices = hn::IndicesFromVec(kF, sources);
        add_kernel_row<kTaps, kStride>(sum, d, in, offset, left, weight, tap_stride, [&](const auto* from) {
          return hn::TableLookupLanes(load(from), indices);
        });
      }
    } else {
      add_kernel_row<kTaps, kStride>(sum, d, in, offset, left, weight, tap_stride,
                                     [](const auto* from) { return load(from); });
    }
  }
  const TileEpilogue& epilogue = d.epilogue;
  if (epilogue.residual)
    add_to_tile(sum, epilogue.residual + pixel * epilogue.residual_stride + channel, epilogue.residual_stride,
                lanes);
  clamp_tile(sum, epilogue);
  store_rows(sum, d.out + pixel * d.ldo + channel, d.ldo, lanes);
}

// A column of tiles is finished before the next, so the input rows that two tiles share are still in L1.
template <int kPixels, int kTaps, int kStride, bool kHasGroups = false>
HWY_FLATTEN HWY_NOINLINE void depthwise_rows(const DepthwiseRows& rows) {
  const DepthwiseRows d = rows;  // No store can alias a local copy.
  for (int64_t x = 0; x < d.width; x += kPixels) {
    for (int64_t y = 0; y < d.rows; ++y) {
      for (int64_t channel = 0; channel < d.channels; channel += kLanes)
        depthwise_tile<kPixels, kTaps, kStride, kHasGroups>(d, y, std::min(x, d.width - kPixels), channel,
                                                            d.channels - channel);
    }
  }
}

// Tiles are 7 or 8 pixels wide, as one of the two divides each of the usual image sizes. The last tile of a
// row may overlap the one before it.
template <int kTaps, int kStride, bool kHasGroups = false>
void depthwise_by_width(const DepthwiseRows& d) {
  const bool prefers_seven = d.width == 7 || (d.width + 6) / 7 == (d.width + 7) / 8;
  if (prefers_seven)
    depthwise_rows<7, kTaps, kStride, kHasGroups>(d);
  else
    depthwise_rows<8, kTaps, kStride, kHasGroups>(d);
}

void depthwise(const DepthwiseRows& d) {
  const auto has_kernel = [&](int taps, int stride) {
    return d.taps == taps && d.stride == stride && d.dilation == 1 && d.padding <= taps / 2;
  };
  if (d.group_size > 1) {
    if (has_kernel(3, 1)) return depthwise_by_width<3, 1, true>(d);
    if (has_kernel(3, 2)) return depthwise_by_width<3, 2, true>(d);
    return depthwise_rows<7, 0, 0, true>(d);
  }
  if (d.width < 4) return depthwise_rows<1, 0, 0>(d);
  if (d.width < 7) return depthwise_rows<4, 0, 0>(d);
  if (has_kernel(3, 1)) return depthwise_by_width<3, 1>(d);
  if (has_kernel(3, 2)) return depthwise_by_width<3, 2>(d);
  if (has_kernel(5, 1)) return depthwise_by_width<5, 1>(d);
  if (has_kernel(5, 2)) return depthwise_by_width<5, 2>(d);
  if (has_kernel(7, 1)) return depthwise_by_width<7, 1>(d);
  depthwise_by_width<0, 0>(d);
}

constexpr float kNear = kWinogradNear;
constexpr float kFar = kWinogradFar;

// Transforms one row or column of an input tile, and gives each result to put(index, value). Points that
// differ only in sign share their even and odd terms.
template <int kSide, class Put>
HWY_INLINE void transform_input(const V (&d)[kSide + 2], Put put) {
  if constexpr (kSide == 2) {
    put(0, d[2] - d[0]);
    put(1, d[2] + d[1]);
    put(2, d[2] - d[1]);
    put(3, d[3] - d[1]);
  } else {
    const auto ends = [&](int i) {
      return hn::MulAdd(d[i], splat(kNear * kNear * kFar * kFar),
                        hn::NegMulAdd(d[i + 2], splat(kNear * kNear + kFar * kFar), d[i + 4]));
    };
    const auto pair = [&](int i, float point, float other) {
      const V even = hn::NegMulAdd(d[2], splat(other * other), d[4]);
      const V odd = hn::NegMulAdd(d[1], splat(other * other), d[3]);
      put(i, hn::MulAdd(odd, splat(point), even));
      put(i + 1, hn::NegMulAdd(odd, splat(point), even));
    };
    put(0, ends(0));
    pair(1, kNear, kFar);
    pair(3, kFar, kNear);
    put(5, ends(1));
  }
}

// Transforms one row or column of products back, and gives each result to put(index, value).
template <int kSide, class Put>
HWY_INLINE void transform_output(const V (&m)[kSide + 2], Put put) {
  const V near_sum = m[1] + m[2];
  const V near_gap = m[1] - m[2];
  if constexpr (kSide == 2) {
    put(0, m[0] + near_sum);
    put(1, m[3] + near_gap);
  } else {
    const V far_sum = m[3] + m[4];
    const V far_gap = m[3] - m[4];
    put(0, m[0] + near_sum + far_sum);
    put(1, hn::MulAdd(near_gap, splat(kNear), far_gap * splat(kFar)));
    put(2, hn::MulAdd(near_sum, splat(kNear * kNear), far_sum * splat(kFar * kFar)));
    put(3, hn::MulAdd(near_gap, splat(kNear * kNear * kNear),
                      hn::MulAdd(far_gap, splat(kFar * kFar * kFar), m[5])));
  }
}

// A tile is transformed along its columns into `partial`, and then along its rows.
template <int kSide>
HWY_FLATTEN void transform_input_tile(const WinogradInput& w) {
  constexpr int kPoints = kSide + 2;
  const float* const* pixels = w.pixels;
  float* const out = w.out;
  const int64_t stride = w.stride;
  for_vectors(w.channels, [&](int64_t channel, int64_t lanes) {
    V partial[kPoints][kPoints];
    for (int x = 0; x < kPoints; ++x) {
      V column[kPoints];
      unrolled<kPoints>([&](auto y) { column[y] = load(pixels[y * kPoints + x] + channel, lanes); });
      transform_input<kSide>(column, [&](int y, V v) { partial[y][x] = v; });
    }
    for (int y = 0; y < kPoints; ++y)
      transform_input<kSide>(partial[y],
                             [&](int x, V v) { store(v, out + (y * kPoints + x) * stride + channel); });
  });
}

template <int kSide>
HWY_FLATTEN bool transform_output_tile(const WinogradOutput& tile) {
  constexpr int kPoints = kSide + 2;
  const WinogradOutput w = tile;  // No store can alias a local copy.
  V total = splat(0);             // It is finite only if every result is.
  for_vectors(w.channels, [&](int64_t channel, int64_t lanes) {
    const V bias = w.epilogue.bias ? load(w.epilogue.bias + channel, lanes) : splat(0);
    V partial[kSide][kPoints];
    for (int x = 0; x < kPoints; ++x) {
      V column[kPoints];
      unrolled<kPoints>(
          [&](auto y) { column[y] = load(w.in + (y * kPoints + x) * w.stride + channel, lanes); });
      transform_output<kSide>(column, [&](int y, V v) { partial[y][x] = v; });
    }
    for (int y = 0; y < w.rows; ++y) {
      V row_total = splat(0);
      transform_output<kSide>(partial[y], [&](int x, V v) {
        if (x >= w.columns) return;
        const int64_t pixel = y * w.image_width + x;
        row_total += v;
        store(add_residual_and_clamp(v + bias, w.epilogue, pixel, channel, lanes),
              w.out + pixel * w.ldo + channel, lanes);
      });
      total += row_total;
    }
  });
  return hn::AllTrue(kF, hn::Abs(total) < splat(kInfinity));
}

void winograd_input(const WinogradInput& w) {
  if (w.side == 4)
    transform_input_tile<4>(w);
  else
    transform_input_tile<2>(w);
}

bool winograd_output(const WinogradOutput& w) {
  return w.side == 4 ? transform_output_tile<4>(w) : transform_output_tile<2>(w);
}

// Adds each pair of neighbouring lanes. The sums of `low` fill the lower half, and those of `high` the upper
// half.
HWY_INLINE V add_pairs(V low, V high) { return hn::ConcatEven(kF, high, low) + hn::ConcatOdd(kF, high, low); }

struct RowMeasures {
  V squares;
  V magnitudes;
};

// Measures kRows rows from `first` on. Each row's sums are spread over kLanes / kRows neighbouring lanes, so
// with kLanes rows each lane holds one row's total. The lanes of rows past `last` mean nothing.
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
      squares[r] = splat(0);
      magnitudes[r] = splat(0);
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

}  // namespace

void add_convolution_loops(Kernels& table) {
  table.depthwise = depthwise;
  table.winograd_input = winograd_input;
  table.winograd_output = winograd_output;
  table.measure_rows = measure_rows;
}

}  // namespace taper::detail::cpu::TAPER_ISA
HWY_AFTER_NAMESPACE();
