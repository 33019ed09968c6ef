// The micro-kernels in which each lane takes the dot product of four bytes of A and four of B, and the loop
// that turns low-precision sums into results.
#include "backends/cpu/simd/bytes.h"
#include "backends/cpu/simd/dot_products.h"

HWY_BEFORE_NAMESPACE();
namespace taper::detail::cpu::TAPER_ISA {
namespace {

// The kernels differ only in a `Dot` type, which has these members:
//   kRows          the height of the tile;
//   kLeftOffset    what left() subtracts from each unsigned byte of A;
//   right(b)       prepares a vector of B;
//   left(a)        prepares a broadcast word of A;
//   add(sum, a, b) adds the dot product in each lane to the sum.

#if TAPER_IS_NEON
// NEON multiplies signed bytes by signed bytes, so A is moved into their range.
struct SignedBytes {
  static constexpr int kRows = kTileRows;
  static constexpr int kLeftOffset = 128;
  static HWY_INLINE IntVector right(IntVector b) { return b; }
  static HWY_INLINE IntVector left(IntVector a) { return hn::Xor(a, splat<int32_t>(~0x7F7F7F7F)); }
};

struct PlainBytes : SignedBytes {
  static HWY_INLINE void add(IntVector& sum, IntVector left, IntVector right) {
    const int8x16_t a = vreinterpretq_s8_s32(left.raw);
    const int8x16_t b = vreinterpretq_s8_s32(right.raw);
    sum += IntVector(
        vpaddq_s32(vpaddlq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b))), vpaddlq_s16(vmull_high_s8(a, b))));
  }
};

struct DotBytes : SignedBytes {
  static HWY_INLINE void add(IntVector& sum, IntVector a, IntVector b) {
    accumulate_words<NumberFormat::int8>(sum, a, b);
  }
};
#else
// Multiplies the even and the odd bytes apart, as 16-bit numbers. The one x86 instruction that multiplies
// bytes would saturate on two products of 255 and 127.
struct PlainBytes {
  static constexpr int kRows = kPlainByteTileRows;
  static constexpr int kLeftOffset = 0;
  using Shorts = Vector<int16_t>;
  struct Halves {
    Shorts even;
    Shorts odd;
  };
  static HWY_INLINE Halves right(IntVector b) {
    const Shorts both = hn::BitCast(hn::ScalableTag<int16_t>(), b);
    return {hn::ShiftRight<8>(hn::ShiftLeft<8>(both)), hn::ShiftRight<8>(both)};
  }
  static HWY_INLINE Halves left(IntVector a) {
    const hn::ScalableTag<int16_t> shorts;
    const auto both = hn::BitCast(hn::ScalableTag<uint16_t>(), a);
    return {hn::BitCast(shorts, both & splat<uint16_t>(0xFF)), hn::BitCast(shorts, hn::ShiftRight<8>(both))};
  }
  static HWY_INLINE IntVector dot_of_pairs(Shorts a, Shorts b) {
    IntVector other = hn::Zero(kI);
    const IntVector sum = hn::ReorderWidenMulAccumulate(kI, a, b, hn::Zero(kI), other);
    return hn::RearrangeToOddPlusEven(sum, other);
  }
  static HWY_INLINE void add(IntVector& sum, const Halves& a, const Halves& b) {
    sum += dot_of_pairs(a.even, b.even) + dot_of_pairs(a.odd, b.odd);
  }
};
#endif

#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
struct DotBytes {
  static constexpr int kRows = kTileRows;
  static constexpr int kLeftOffset = 0;
  static HWY_INLINE IntVector right(IntVector b) { return b; }
  static HWY_INLINE IntVector left(IntVector a) { return a; }
  static HWY_INLINE void add(IntVector& sum, IntVector a, IntVector b) {
    accumulate_words<NumberFormat::int8>(sum, a, b);
  }
};
#endif

// Stores the tile's raw sums in `out`, in whole vectors.
template <class Dot, int kRows, int kVectors>
HWY_FLATTEN HWY_NOINLINE void dot_tile(const Strip& strip, int64_t first_row, Prefetcher& prefetcher,
                                       float* out, int64_t ldo) {
  IntVector sums[kRows][kVectors];
  for_tile_vectors<kRows, kVectors>([&](auto r, auto v) { sums[r][v] = hn::Zero(kI); });
  if (strip.partial) {
    for_tile_vectors<kRows, kVectors>([&](auto r, auto v) {
      sums[r][v] = hn::BitCast(kI, load(strip.partial + (first_row + r) * strip.ldp + v * kLanes));
    });
  }
  const Word* a[kRows];
  unrolled<kRows>([&](auto r) { a[r] = strip.row_of_a(first_row + r); });
  const Word* b = strip.b;
  const int64_t ldb = strip.ldb;
  for_depth<kVectors>(strip, prefetcher, [&](int64_t k) {
    decltype(Dot::right(IntVector())) weights[kVectors];
    unrolled<kVectors>(
        [&](auto v) { weights[v] = Dot::right(hn::BitCast(kI, load(as_floats(b) + v * kLanes))); });
    b += ldb;
    unrolled<kRows>([&](auto r) {
      int32_t word = 0;
      std::memcpy(&word, a[r] + k, sizeof word);
      const auto value = Dot::left(splat<int32_t>(word));
      unrolled<kVectors>([&](auto v) { Dot::add(sums[r][v], value, weights[v]); });
    });
  });
  for_tile_vectors<kRows, kVectors>(
      [&](auto r, auto v) { store(hn::BitCast(kF, sums[r][v]), out + r * ldo + v * kLanes); });
}

// Stores one row of a full panel as bytes. The floats must lie between 0 and 255.
HWY_INLINE void store_row_of_bytes(const V (&x)[kTileVectors], uint8_t* to) {
#if HWY_TARGET == HWY_AVX3
  const auto shorts = [&](int v) {
    return _mm512_packs_epi32(_mm512_cvtps_epi32(x[v].raw), _mm512_cvtps_epi32(x[v + 1].raw));
  };
  // Packing works within 128-bit blocks, so the columns must be put back in order.
  const __m512i order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
  _mm512_storeu_si512(to, _mm512_permutexvar_epi32(order, _mm512_packus_epi16(shorts(0), shorts(2))));
#else
  unrolled<kTileVectors>([&](auto v) { store_bytes(round_to_low_byte(x[v]), to + v * kLanes, kLanes); });
#endif
}

// Applies the strip's TileEpilogue and QuantizedEpilogue to the raw sums of a tile, which wait in L1.
// Applying them in registers would repeat this code in the tile of every size.
//
// Where the results are bytes, their scale and zero point are folded into the scales, biases and limits.
class EpilogueLoop {
 public:
  HWY_FLATTEN EpilogueLoop(const Strip& strip, int32_t left_offset)
      : strip_(strip), left_offset_(left_offset) {
    const QuantizedEpilogue& quantized = strip.quantized;
    const Quantizer output = quantized.out ? quantized.quantizer : Quantizer();
    const auto output_zero = static_cast<float>(output.zero);
    inverse_scale_ = output.inverse_scale;
    residual_scale_ = quantized.residual_scale * inverse_scale_;
    low_ = strip.epilogue.clamp ? strip.epilogue.low : -kInfinity;
    high_ = strip.epilogue.clamp ? strip.epilogue.high : kInfinity;
    if (quantized.out) {
      for (float* limit : {&low_, &high_}) {
        *limit = std::clamp(*limit * inverse_scale_ + output_zero, static_cast<float>(output.low),
                            static_cast<float>(output.high));
      }
    }

    unrolled<kTileVectors>([&](auto v) {
      scales_[v] = splat(0);
      biases_[v] = splat(0);
      offsets_[v] = hn::Zero(kI);
    });
    const bool has_one_input_scale = quantized.column_sums && !quantized.per_row;
    const float common_scale =
        has_one_input_scale ? *quantized.input_scales * inverse_scale_ : inverse_scale_;
    for_vectors(strip.columns, [&](int64_t j, int64_t lanes) {
      const int64_t v = j / kLanes;
      const V column_scale = strip.column_scales ? load(strip.column_scales + j, lanes) : splat(1);
      const V bias = strip.epilogue.bias ? load(strip.epilogue.bias + j, lanes) : splat(0);
      scales_[v] = column_scale * splat(common_scale);
      biases_[v] = hn::MulAdd(bias, splat(inverse_scale_), splat(output_zero));
      if (quantized.column_sums)
        offsets_[v] = hn::BitCast(kI, load(reinterpret_cast<const float*>(quantized.column_sums) + j, lanes));
      if (has_one_input_scale)
        offsets_[v] = offsets_[v] * splat<int32_t>(*quantized.input_zeros - left_offset);
    });
  }

  // The rows of `sums` are kTileColumns apart. kIsFull says that the strip has that many columns.
  // kBytesToBytes says that one scale takes bytes to bytes with no float32 residual, as in most of a
  // convolutional network.
  template <bool kIsFull, bool kBytesToBytes>
  HWY_FLATTEN HWY_NOINLINE void run(int64_t first_row, int64_t rows, const float* sums) const {
    // A store of bytes may alias anything, so the loop reads only local copies.
    const QuantizedEpilogue quantized = strip_.quantized;
    const TileEpilogue epilogue = strip_.epilogue;
    const int64_t columns = kIsFull ? kTileColumns : strip_.columns;
    const V low = splat(low_);
    const V high = splat(high_);
    const V residual_scale = splat(residual_scale_);
    V scales[kTileVectors];
    V biases[kTileVectors];
    IntVector offsets[kTileVectors];
    unrolled<kTileVectors>([&](auto v) {
      scales[v] = scales_[v];
      biases[v] = biases_[v];
      offsets[v] = offsets_[v];
    });
    // Calls body(v, lanes) for each vector that holds a column.
    const auto for_columns = [&](auto body) {
      unrolled<kTileVectors>([&](auto v) {
        if (v * kLanes < columns) body(v, columns - v * kLanes);
      });
    };

    for (int64_t row = first_row; row < first_row + rows; ++row, sums += kTileColumns) {
      V x[kTileVectors];
      unrolled<kTileVectors>(
          [&](auto v) { x[v] = v * kLanes < columns ? load(sums + v * kLanes) : splat(0); });
      // Integer sums lose the input's zero point, and become floats.
      if (!kBytesToBytes && quantized.per_row) {
        const IntVector zero = splat<int32_t>(quantized.input_zeros[row] - left_offset_);
        for_columns([&](auto v, int64_t) {
          const IntVector sum = hn::BitCast(kI, x[v]) - offsets[v] * zero;
          x[v] = hn::ConvertTo(kF, sum) * splat(quantized.input_scales[row]);
        });
      } else if (kBytesToBytes || quantized.column_sums) {
        for_columns([&](auto v, int64_t) { x[v] = hn::ConvertTo(kF, hn::BitCast(kI, x[v]) - offsets[v]); });
      }
      for_columns([&](auto v, int64_t) { x[v] = hn::MulAdd(x[v], scales[v], biases[v]); });
      if (quantized.residual) {
        const uint8_t* residual = quantized.residual + row * quantized.residual_stride;
        for_columns([&](auto v, int64_t lanes) {
          const IntVector level =
              load_bytes(residual + v * kLanes, lanes) - splat<int32_t>(quantized.residual_zero);
          x[v] = hn::MulAdd(hn::ConvertTo(kF, level), residual_scale, x[v]);
        });
      }
      if (!kBytesToBytes && epilogue.residual) {
        const float* residual = epilogue.residual + row * epilogue.residual_stride;
        for_columns([&](auto v, int64_t lanes) {
          x[v] = hn::MulAdd(load(residual + v * kLanes, lanes), splat(inverse_scale_), x[v]);
        });
      }
      if (!kBytesToBytes && !quantized.out) {
        for_columns([&](auto v, int64_t lanes) {
          store(clamp(x[v], low, high), strip_.c + row * strip_.ldc + v * kLanes, lanes);
        });
        continue;
      }
      uint8_t* const out = quantized.out + row * quantized.out_stride;
      for_columns([&](auto v, int64_t) { x[v] = clamp_nan_to_low(x[v], low, high); });
      if constexpr (kIsFull)
        store_row_of_bytes(x, out);
      else
        for_columns(
            [&](auto v, int64_t lanes) { store_bytes(round_to_low_byte(x[v]), out + v * kLanes, lanes); });
    }
  }

  // Returns the form of run() that suits the strip.
  auto specialization() const {
    if (strip_.columns != kTileColumns) return &EpilogueLoop::run<false, false>;
    if (strip_.quantized.out && !strip_.quantized.per_row && !strip_.epilogue.residual)
      return &EpilogueLoop::run<true, true>;
    return &EpilogueLoop::run<true, false>;
  }

 private:
  V scales_[kTileVectors];
  V biases_[kTileVectors];
  IntVector offsets_[kTileVectors];  // The column sums, times the input's zero point if there is only one.
  const Strip& strip_;
  int32_t left_offset_;
  float inverse_scale_;
  float residual_scale_;
  float low_;
  float high_;
};

using DotTileFunction = void (*)(const Strip&, int64_t, Prefetcher&, float*, int64_t);

// The tile of r rows and v vectors is entry (v - 1) * Dot::kRows + r - 1.
template <class Dot, int... kIndex>
constexpr std::array<DotTileFunction, sizeof...(kIndex)> dot_tiles(
    std::integer_sequence<int, kIndex...> /*unused*/) {
  return {dot_tile<Dot, kIndex % Dot::kRows + 1, kIndex / Dot::kRows + 1>...};
}

// Prefetches a panel's width of some rows of a matrix, which may be null.
template <class T>
HWY_INLINE void prefetch_rows(const T* matrix, int64_t stride, int64_t first_row, int64_t rows) {
  constexpr int kElementsInLine = kCacheLine / sizeof(T);
  constexpr int kLines = (kTileColumns + kElementsInLine - 1) / kElementsInLine;
  for (int64_t row = first_row; matrix && row < first_row + rows; ++row)
    unrolled<kLines>([&](auto i) { __builtin_prefetch(matrix + row * stride + i * kElementsInLine); });
}

template <class Dot>
HWY_FLATTEN void multiply_words(const Strip& strip) {
  static constexpr auto kTiles = dot_tiles<Dot>(std::make_integer_sequence<int, Dot::kRows * kTileVectors>());
  const DotTileFunction* tiles_by_rows = &kTiles[(strip.columns - 1) / kLanes * Dot::kRows];
  if (strip.raw_sums) {
    return for_tiles<Dot::kRows>(strip, [&](int64_t first_row, int64_t rows, Prefetcher& prefetcher) {
      tiles_by_rows[rows - 1](strip, first_row, prefetcher, strip.c + first_row * strip.ldc, strip.ldc);
    });
  }
  const QuantizedEpilogue& quantized = strip.quantized;
  const EpilogueLoop loop(strip, Dot::kLeftOffset);
  const auto run_epilogue = loop.specialization();
  for_tiles<Dot::kRows>(strip, [&](int64_t first_row, int64_t rows, Prefetcher& prefetcher) {
    if (quantized.out)
      prefetch_rows(quantized.out, quantized.out_stride, first_row, rows);
    else
      prefetch_rows(strip.c, strip.ldc, first_row, rows);
    prefetch_rows(quantized.residual, quantized.residual_stride, first_row, rows);
    prefetch_rows(strip.epilogue.residual, strip.epilogue.residual_stride, first_row, rows);
    alignas(kCacheLine) float sums[Dot::kRows * kTileColumns];
    tiles_by_rows[rows - 1](strip, first_row, prefetcher, sums, kTileColumns);
    (loop.*run_epilogue)(first_row, rows, sums);
  });
}

}  // namespace

#if TAPER_HAS_MATRIX_UNITS
void finish_word_sums(const Strip& strip, int64_t first_row, int64_t rows, const float* sums) {
  const EpilogueLoop loop(strip, 0);
  (loop.*loop.specialization())(first_row, rows, sums);
}
#endif

void multiply_bytes(const Strip& strip) { multiply_words<PlainBytes>(strip); }

#if TAPER_HAS_BYTE_DOT_PRODUCTS
void multiply_bytes_by_dot_products(const Strip& strip) { multiply_words<DotBytes>(strip); }
#endif

}  // namespace taper::detail::cpu::TAPER_ISA
HWY_AFTER_NAMESPACE();
