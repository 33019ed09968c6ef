// Taper's own operators that convert between floats and quantized integers. Saved programs hold
// dequantize_int4 and the fake quantizers, so those must keep their meaning, and a new argument needs a
// default.
#include <cmath>
#include <functional>

#include "backends/cpu/kernels/kernels.h"
#include "backends/cpu/kernels/pointwise/evaluator.h"
#include "ops/support/define.h"
#include "ops/support/tuned_matmul.h"

namespace taper::detail {
namespace {

// Clamps and then rounds half to even. Adding 1.5 * 2^23 leaves the integer in the low bits of the float,
// which needs no cast, as that would be undefined for a NaN. A NaN gives `low`.
int32_t round_clamped(float x, float low, float high) {
  constexpr float kRounder = 0x1.8p23F;
  return std::bit_cast<int32_t>(std::min(std::max(low, x), high) + kRounder) -
         std::bit_cast<int32_t>(kRounder);
}

// The reciprocal of a smaller scale would overflow.
constexpr float kMinScale = std::numeric_limits<float>::min();

// Returns the value with the largest magnitude. It is not finite if any value is not.
float extreme_of(const float* x, int64_t count) {
  const auto [low, high] = cpu::kernels().range(x, count);
  return -low > high ? low : high;
}

// Returns the scale for one group of 4-bit values. The obvious choice maps the extreme value to the level -8.
// This tries the levels from -7 to -9 for it, fits a scale by least squares to the integers that each gives,
// and keeps the best. That has about a tenth less squared error.
float best_int4_scale(const float* x, float extreme) {
  std::array<float, kInt4Group> unit{};  // Dividing by the extreme keeps the squares from overflowing.
  for (int64_t i = 0; i < kInt4Group; ++i) unit[i] = x[i] / extreme;
  float best_gain = 0;
  float scale = 0;
  for (int trial = 0; trial < 9; ++trial) {
    const float extreme_level = -7 - static_cast<float>(trial) / 4;
    float cross = 0;
    int32_t squares = 0;
    for (const float value : unit) {
      const int32_t level = round_clamped(value * extreme_level, -8, 7);
      cross += value * static_cast<float>(level);
      squares += level * level;
    }
    const float fitted = cross / static_cast<float>(squares);
    const float gain = fitted * cross;  // How much of the sum of squares the fit explains.
    if (gain > best_gain) {
      best_gain = gain;
      scale = fitted * extreme;
    }
  }
  return scale;
}

// Writes one group of 4-bit values, and returns its scale.
BFloat16 quantize_int4_group(uint8_t* out, const float* x) {
  const float extreme = extreme_of(x, kInt4Group);
  // A group of tiny values becomes zeros. One that is not finite gets a scale that is not, so that this
  // shows.
  if (!std::isfinite(extreme) || std::abs(extreme) < 16 * kMinScale) {
    std::fill_n(out, kInt4Group / 2, 0);
    return BFloat16::from(std::isfinite(extreme) ? 0 : extreme);
  }
  const BFloat16 scale = BFloat16::from(best_int4_scale(x, extreme));
  const auto nibble = [&](int64_t i) { return round_clamped(x[i] / static_cast<float>(scale), -8, 7) & 15; };
  for (int64_t i = 0; i < kInt4Group / 2; ++i)
    out[i] = static_cast<uint8_t>(nibble(2 * i) | nibble(2 * i + 1) << 4);
  return scale;
}

// The same for the uneven levels.
BFloat16 quantize_uneven_group(uint8_t* out, const float* x) {
  const cpu::Int4Choice choice = cpu::kernels().choose_int4_group(x, {&int4_levels(true)});
  for (int64_t i = 0; i < kInt4Group / 2; ++i)
    out[i] = static_cast<uint8_t>(choice.nibbles[2 * i] | choice.nibbles[2 * i + 1] << 4);
  return BFloat16::from(choice.scale);
}

// Rounds one group of an input in place, as fake_quantize_groups does.
void round_input_group(float* x) {
  const float peak = std::abs(extreme_of(x, kInt4Group));
  const int largest = peak > 0 ? std::max(std::ilogb(peak), kMinGroupExponent) : kMinGroupExponent;
  if (!std::isfinite(peak) || largest > kMaxGroupExponent) {
    std::fill_n(x, kInt4Group, std::numeric_limits<float>::quiet_NaN());
    return;
  }
  const float scale = std::ldexp(1.0F, largest - kGroupLevelBits);
  for (int64_t i = 0; i < kInt4Group; ++i)
    x[i] = static_cast<float>(round_clamped(x[i] / scale, -127, 127)) * scale;
}

// Rounds the other way the few values that lie nearest to halfway, until the row's rounding errors sum to
// less than half a level. A layer's inputs mostly share a mean, as after a ReLU, and that sum times the mean
// would shift every result.
void cancel_rounding_errors(int8_t* levels, const float* x, int64_t count, float inverse_scale) {
  constexpr float kNearHalfway = 0.4F;
  const auto error = [&](int64_t i) { return static_cast<float>(levels[i]) - x[i] * inverse_scale; };
  float total = 0;
  for (int64_t i = 0; i < count; ++i) total += error(i);
  const int sign = total > 0 ? 1 : -1;
  // Each has its error negated, so that the largest error sorts first, and its index.
  std::vector<std::pair<float, int64_t>> candidates;
  for (int64_t i = 0; i < count; ++i) {
    const float excess = error(i) * static_cast<float>(sign);
    if (excess > kNearHalfway) candidates.emplace_back(-excess, i);
  }
  const int64_t wanted = std::min<int64_t>(round_clamped(std::abs(total), 0, 1e6F), std::ssize(candidates));
  std::ranges::nth_element(candidates, candidates.begin() + wanted);
  for (const auto& [negated_error, i] : std::span(candidates).first(wanted))
    levels[i] = static_cast<int8_t>(levels[i] - sign);
}

// Writes one row of int8 values, and returns its scale.
float quantize_int8_row(int8_t* out, const float* x, int64_t count) {
  const float scale = std::max(std::abs(extreme_of(x, count)) / 127, kMinScale);
  cpu::kernels().quantize(reinterpret_cast<uint8_t*>(out), 0, x, 0, 1, count, {1 / scale, 0, -127, 127});
  cancel_rounding_errors(out, x, count, 1 / scale);
  return scale;
}

Shape with_last(Shape shape, int64_t size) {
  shape.back() = size;
  return shape;
}

}  // namespace

// Computes (self - zero) * scale in float32. Every dequantization of bytes decomposes into this, and it has
// no ref, so the optimizer can look for this one operator to find what a matmul may read as integers.

TAPER_OP(dequantize_bytes,
         "taper::dequantize_bytes(Tensor self, Tensor scale, Tensor? zero, ScalarType dtype) -> Tensor"){
  .tags = Tag::no_gradient,
  .meta =
      [](const Args& a) {
        check(is_byte(a.self.dtype()) && fits_float32(a.dtype), "cannot dequantize {} to {}", a.self.dtype(),
              a.dtype);
        for (const Tensor* t : {&a.scale, &a.zero}) {
          if (!t->defined()) continue;
          check_real(*t);
          broadcast_strides(*t, a.self.shape());  // This refuses a shape that does not broadcast.
        }
        return like_spec(a.self, a.dtype);
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        const Tensor zero = a.zero.defined() ? a.zero : wrap(0);
        // The case that quantized activations have gets a SIMD loop of its own.
        if (a.self.dtype() == DType::uint8 && a.dtype == DType::float32 && a.scale.numel() == 1 &&
            zero.numel() == 1 && zero.dtype() == DType::int32) {
          const Tensor bytes = as_dense(a.self, DType::uint8, order_of(out));
          const float scale = *pointer<float>(as_dense(a.scale, DType::float32));
          return c.parallel_for(ceil_div(bytes.numel(), 64), 16, [&](int64_t begin, int64_t end) {
            cpu::kernels().dequantize(pointer<float>(out) + begin * 64, pointer<uint8_t>(bytes) + begin * 64,
                                      std::min(end * 64, bytes.numel()) - begin * 64, scale,
                                      *pointer<int32_t>(zero));
          });
        }
        FusedProgram program(3);
        const FusedProgram::ValueId centered = program.append(PointwiseOp::add, {0, 1}, -1);
        program.append(PointwiseOp::mul, {centered, 2});
        const std::array operands{operand(out), operand(a.self), operand(zero, out.shape()),
                                  operand(a.scale, out.shape())};
        cpu::evaluate(c, cpu::Evaluator(program), out.shape(), operands);
      },
};

// Dynamic quantization. It maps the range of each row, widened to include 0, to unsigned bytes, and returns
// the bytes, the scales and the zero points. A row that is not finite gets a scale that is not, so
// dequantizing shows that.

TAPER_OP(quantize_rows, "taper::quantize_rows(Tensor self) -> (Tensor, Tensor, Tensor)"){
  .tags = Tag::no_gradient,
  .meta =
      [](const Args& a) {
        check(fits_float32(a.self.dtype()) && a.self.dim() > 0 && a.self.size(-1) > 0,
              "expected rows of floats, not {} of shape {}", a.self.dtype(), a.self.shape());
        const Shape per_row = with_last(a.self.shape(), 1);
        return std::array{Spec{a.self.shape(), DType::uint8}, Spec{per_row, DType::float32},
                          Spec{per_row, DType::int32}};
      },
  .cpu =
      [](const Context& c, const Args& a, const std::array<Tensor, 3>& out) {
        const Tensor x = as_dense(a.self, DType::float32);
        const int64_t n = x.shape().back();
        const cpu::Kernels& simd = cpu::kernels();
        c.parallel_for(out[1].numel(), n / 2 + 16, [&](int64_t begin, int64_t end) {
          for (int64_t i = begin; i < end; ++i) {
            const float* row = pointer<float>(x) + i * n;
            const auto [low, high] = simd.range(row, n);
            const float scale = std::max(high / 255 - low / 255, kMinScale);
            const int32_t zero = round_clamped(-low / scale, 0, 255);
            pointer<float>(out[1])[i] = scale;
            pointer<int32_t>(out[2])[i] = zero;
            simd.quantize(pointer<uint8_t>(out[0]) + i * n, 0, row, 0, 1, n, {1 / scale, zero, 0, 255});
          }
        });
      },
};

// Returns a weight's integers and scales. With 8 bits, they are int8 of at most 127 in magnitude, and a
// float32 scale for each index of the first dimension. With 4 bits, they are the arguments of
// dequantize_int4.

TAPER_OP(quantize_weight,
         "taper::quantize_weight(Tensor self, int bits, bool uneven=False) -> (Tensor, Tensor)"){
  .tags = Tag::no_gradient,
  .meta =
      [](const Args& a) {
        const Shape& shape = a.self.shape();
        check(fits_float32(a.self.dtype()) && shape.size() >= 2 && a.self.numel() > 0 &&
                  (a.bits == 8 || (a.bits == 4 && shape.size() == 2 && shape[1] % kInt4Group == 0)),
              "cannot quantize {} of shape {} to {} bits", a.self.dtype(), shape, a.bits);
        check(a.bits == 4 || !a.uneven, "only 4 bits have uneven levels");
        if (a.bits == 8) return std::array{Spec{shape, DType::int8}, Spec{{shape[0]}, DType::float32}};
        return std::array{Spec{with_last(shape, shape[1] / 2), DType::uint8},
                          Spec{with_last(shape, shape[1] / kInt4Group), DType::bfloat16}};
      },
  .cpu =
      [](const Context& c, const Args& a, const std::array<Tensor, 2>& out) {
        const Tensor x = as_dense(a.self, DType::float32);
        const int64_t n = x.numel() / out[1].numel();  // How many values share a scale.
        const auto quantize_group = a.uneven ? quantize_uneven_group : quantize_int4_group;
        c.parallel_for(out[1].numel(), a.bits == 4 ? n * 16 : n, [&](int64_t begin, int64_t end) {
          for (int64_t i = begin; i < end; ++i) {
            const float* row = pointer<float>(x) + i * n;
            if (a.bits == 4)
              pointer<BFloat16>(out[1])[i] = quantize_group(pointer<uint8_t>(out[0]) + i * n / 2, row);
            else
              pointer<float>(out[1])[i] = quantize_int8_row(pointer<int8_t>(out[0]) + i * n, row, n);
          }
        });
      },
};

// Each byte of a row holds two signed 4-bit values, the first in its low half. Each group of kInt4Group
// values has one bfloat16 scale. The values stand for int4_levels(uneven).

TAPER_OP(dequantize_int4,
         "taper::dequantize_int4(Tensor self, Tensor scales, ScalarType dtype, bool uneven=False) -> Tensor"){
  .tags = Tag::no_gradient,
  .meta =
      [](const Args& a) {
        check(
            a.self.dtype() == DType::uint8 && a.scales.dtype() == DType::bfloat16 && fits_float32(a.dtype) &&
                a.scales.dim() == 2 &&
                a.self.shape() == with_last(a.scales.shape(), checked_mul(a.scales.size(1), kInt4Group / 2)),
            "{} of shape {} and {} of shape {} are not 4-bit values and their scales", a.self.dtype(),
            a.self.shape(), a.scales.dtype(), a.scales.shape());
        return Spec{with_last(a.self.shape(), checked_mul(a.self.size(1), 2)), a.dtype};
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        const Tensor bytes = as_dense(a.self, DType::uint8);
        const Tensor scales = as_dense(a.scales, DType::float32);
        const Int4Levels& levels = int4_levels(a.uneven);
        fill_as_dense(c, out, DType::float32, row_major_order(2), [&](const Tensor& result) {
          c.parallel_for(scales.numel(), kInt4Group, [&](int64_t begin, int64_t end) {
            const auto* in = pointer<uint8_t>(bytes);
            const auto* scale = pointer<float>(scales);
            auto* to = pointer<float>(result);
            for (int64_t i = begin * kInt4Group / 2; i < end * kInt4Group / 2; ++i) {
              const int first = int4_level(levels, in[i]);
              const int second = int4_level(levels, in[i] >> 4);
              to[2 * i] = static_cast<float>(first) * scale[2 * i / kInt4Group];
              to[2 * i + 1] = static_cast<float>(second) * scale[2 * i / kInt4Group];
            }
          });
        });
      },
};

// The fake quantizers quantize and dequantize again. They take their ranges from the values, so nothing is
// clamped, and the gradient passes straight through.

TAPER_OP(fake_quantize_rows, "taper::fake_quantize_rows(Tensor self) -> Tensor"){
  .ref =
      [](const Args& a) {
        const auto [bytes, scales, zeros] = quantize_rows(a.self);
        return dequantize_bytes(bytes, scales, zeros, a.self.dtype());
      },
  .vjp = {Arg::self, kNothing, [](const Args&, const Back& b) { return b.grad; }},
};

// Multiplies each column by its factor, and rounds each group of kInt4Group neighbours in a row to signed
// bytes times a power of two. See kGroupLevelBits. A group that is not finite becomes NaN.

TAPER_OP(fake_quantize_groups, "taper::fake_quantize_groups(Tensor self, Tensor? factors=None) -> Tensor"){
  .meta =
      [](const Args& a) {
        check(fits_float32(a.self.dtype()) && a.self.dim() > 0 && a.self.size(-1) % kInt4Group == 0,
              "expected rows of floats in groups of {}, not {} of shape {}", kInt4Group, a.self.dtype(),
              a.self.shape());
        check(!a.factors.defined() ||
                  (fits_float32(a.factors.dtype()) && a.factors.shape() == Shape{a.self.size(-1)}),
              "expected {} floats as factors, one for each column", a.self.size(-1));
        return Spec{a.self.shape(), a.self.dtype()};
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        const Tensor x = as_dense(a.self, DType::float32);
        const Tensor factors = as_dense(a.factors, DType::float32);
        const int64_t n = x.shape().back();
        fill_as_dense(c, out, DType::float32, row_major_order(out.dim()), [&](const Tensor& result) {
          c.parallel_for(x.numel() / kInt4Group, 4 * kInt4Group, [&](int64_t begin, int64_t end) {
            for (int64_t first = begin * kInt4Group; first < end * kInt4Group; first += kInt4Group) {
              float* const group = pointer<float>(result) + first;
              std::copy_n(pointer<float>(x) + first, kInt4Group, group);
              if (factors.defined())
                std::transform(group, group + kInt4Group, pointer<float>(factors) + first % n, group,
                               std::multiplies());
              round_input_group(group);
            }
          });
        });
      },
  .ref =
      [](const Args& a) {
        const Tensor floats = a.self.to(DType::float32);
        const Tensor x = (a.factors.defined() ? floats * a.factors.to(DType::float32) : floats)
                             .unflatten(-1, {a.self.size(-1) / kInt4Group, kInt4Group});
        const Tensor peak = clamp_min(amax(abs(x), {-1}, true), std::ldexp(1.0, kMinGroupExponent));
        // A logarithm may round across a power of two, so the nearest one is compared with the peak.
        const Tensor nearest = exp2(round(log2(peak)));
        const Tensor scale = where(nearest > peak, nearest / 2, nearest) / (1 << kGroupLevelBits);
        const Tensor rounded = clamp(round(x / scale), -127, 127) * scale;
        return masked_fill(rounded, ~(peak < std::ldexp(2.0, kMaxGroupExponent)),
                           std::numeric_limits<double>::quiet_NaN())
            .flatten(-2)
            .to(a.self.dtype());
      },
  .vjp = {Arg::self, Arg::factors,
          [](const Args& a, const Back& b) {
            return a.factors.defined() ? b.grad * a.factors.to(b.grad.dtype()) : b.grad;
          }},
};

TAPER_OP(fake_quantize_weight,
         "taper::fake_quantize_weight(Tensor self, int bits, bool uneven=False) -> Tensor"){
  .ref =
      [](const Args& a) {
        const auto [values, scales] = quantize_weight(a.self, a.bits, a.uneven);
        if (a.bits == 4) return dequantize_int4(values, scales, a.self.dtype(), a.uneven);
        return dequantize_bytes(values, broadcast_along(scales, 0, values.dim()), Tensor(), a.self.dtype());
      },
  .vjp = {Arg::self, kNothing, [](const Args&, const Back& b) { return b.grad; }},
};

}  // namespace taper::detail
