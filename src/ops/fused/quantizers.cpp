// Taper's own ways between floats and integers. Saved programs hold dequantize_int4 and the two fake ones.
#include "backends/cpu/kernels/kernels.h"
#include "backends/cpu/kernels/pointwise/fused_program.h"
#include "ops/support/define.h"
#include "ops/support/tuned_matmul.h"

namespace taper::detail {
namespace {

// To even, and with no undefined cast for a NaN.
int32_t nearest(float x, float low, float high) {
  return std::bit_cast<int32_t>(std::min(std::max(low, x), high) + 0x1.8p23F) -
         std::bit_cast<int32_t>(0x1.8p23F);
}

// Below this, a scale's reciprocal would overflow.
constexpr float kLeastScale = std::numeric_limits<float>::min();

// The value of the greatest magnitude, which is not finite if any is not.
float extreme_of(const float* x, int64_t count) {
  const auto [low, high] = cpu::kernels().range(x, count);
  return -low > high ? low : high;
}

// Tries the extreme value at several levels around -8, fits a scale to the levels that each gives, and keeps
// the best. That has about a tenth less squared error than the first guess.
BFloat16 quantize_group(uint8_t* out, const float* x) {
  const float extreme = extreme_of(x, cpu::kInt4Group);
  const bool is_usable = std::abs(extreme) >= 16 * kLeastScale && std::isfinite(extreme);
  std::array<float, cpu::kInt4Group> unit{};  // So that no square overflows.
  for (int64_t i = 0; is_usable && i < cpu::kInt4Group; ++i) unit[i] = x[i] / extreme;
  float best = 0;
  float scale = is_usable || std::isfinite(extreme) ? 0 : extreme;
  for (int step = 0; is_usable && step < 9; ++step) {
    const float level = -7 - static_cast<float>(step) / 4;
    float cross = 0;
    int32_t square = 0;
    for (const float value : unit) {
      const int32_t q = nearest(value * level, -8, 7);
      cross += value * static_cast<float>(q);
      square += q * q;
    }
    const float fitted = cross / static_cast<float>(square);
    if (fitted * cross > best) {
      best = fitted * cross;
      scale = fitted * extreme;
    }
  }
  const BFloat16 stored = BFloat16::from(scale);
  const auto nibble = [&](int64_t i) {
    return is_usable ? nearest(x[i] / static_cast<float>(stored), -8, 7) & 15 : 0;
  };
  for (int64_t i = 0; i < cpu::kInt4Group / 2; ++i)
    out[i] = static_cast<uint8_t>(nibble(2 * i) | nibble(2 * i + 1) << 4);
  return stored;
}

// Rounds the other way the few values that lie nearest to halfway, until the errors sum to less than half a
// step. Inputs mostly share a mean, as after a ReLU, and that sum times the mean would shift every result.
void cancel_errors(int8_t* levels, const float* x, int64_t count, float inverse) {
  constexpr float kNearHalfway = 0.4F;
  const auto error = [&](int64_t i) { return static_cast<float>(levels[i]) - x[i] * inverse; };
  float total = 0;
  for (int64_t i = 0; i < count; ++i) total += error(i);
  const int sign = total > 0 ? 1 : -1;
  std::vector<std::pair<float, int64_t>> candidates;
  for (int64_t i = 0; i < count; ++i) {
    if (const float off = error(i) * static_cast<float>(sign); off > kNearHalfway)
      candidates.emplace_back(-off, i);
  }
  const int64_t wanted = std::min<int64_t>(nearest(std::abs(total), 0, 1e6F), std::ssize(candidates));
  std::ranges::nth_element(candidates, candidates.begin() + wanted);
  for (const auto& [off, i] : std::span(candidates).first(wanted))
    levels[i] = static_cast<int8_t>(levels[i] - sign);
}

Shape with_last(Shape shape, int64_t size) {
  shape.back() = size;
  return shape;
}

}  // namespace

// (self - zero) * scale in float32. It stays whole in a graph, where it marks what a product may take as
// bytes.

TAPER_OP(dequantize_bytes,
         "taper::dequantize_bytes(Tensor self, Tensor scale, Tensor? zero, ScalarType dtype) -> Tensor"){
  .tags = Tag::no_gradient,
  .meta =
      [](const Args& a) {
        check(is_byte(a.self.dtype()) && fits_float32(a.dtype), "cannot dequantize {} to {}", a.self.dtype(),
              a.dtype);
        for (const Tensor* t : {&a.scale, &a.zero}) {
          if (t->defined()) {
            check_real(*t);
            broadcast_strides(*t, a.self.shape());
          }
        }
        return like_spec(a.self, a.dtype);
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        const Tensor zero = a.zero.defined() ? a.zero : wrap(0);
        if (a.self.dtype() == DType::uint8 && a.dtype == DType::float32 && a.scale.numel() == 1 &&
            zero.numel() == 1 && zero.dtype() == DType::int32) {
          const Tensor q = dense(a.self, DType::uint8, order_of(out));
          const float scale = *pointer<float>(dense(a.scale, DType::float32));
          return c.parallel_for(ceil_div(q.numel(), 64), 16, [&](int64_t begin, int64_t end) {
            cpu::kernels().dequantize(pointer<float>(out) + begin * 64, pointer<uint8_t>(q) + begin * 64,
                                      std::min(end * 64, q.numel()) - begin * 64, scale,
                                      *pointer<int32_t>(zero));
          });
        }
        cpu::Code code;
        cpu::append(code, {PointwiseOp::add, {0, 1, -1}, {{-1}}});
        cpu::append(code, {PointwiseOp::mul, {3, 2, -1}, {}});
        const std::array operands{operand(out), operand(a.self), operand(zero, out.shape()),
                                  operand(a.scale, out.shape())};
        cpu::evaluate(c, cpu::FusedProgram(code, 3), out.shape(), operands);
      },
};

// Gives each row the scale and zero point that take its range, with 0 in it, to unsigned bytes. A row that is
// not finite gets a scale that is not, and so stays so.

TAPER_OP(quantize_rows, "taper::quantize_rows(Tensor self) -> (Tensor, Tensor, Tensor)"){
  .tags = Tag::no_gradient,
  .meta =
      [](const Args& a) {
        check(fits_float32(a.self.dtype()) && a.self.dim() > 0 && a.self.size(-1) > 0,
              "expected rows of floats, not {} of shape {}", a.self.dtype(), a.self.shape());
        const Shape each = with_last(a.self.shape(), 1);
        return std::array{Spec{a.self.shape(), DType::uint8}, Spec{each, DType::float32},
                          Spec{each, DType::int32}};
      },
  .cpu =
      [](const Context& c, const Args& a, const std::array<Tensor, 3>& out) {
        const Tensor x = dense(a.self, DType::float32);
        const int64_t n = x.shape().back();
        const cpu::Kernels& simd = cpu::kernels();
        c.parallel_for(out[1].numel(), n / 2 + 16, [&](int64_t begin, int64_t end) {
          for (int64_t i = begin; i < end; ++i) {
            const float* row = pointer<float>(x) + i * n;
            const auto [low, high] = simd.range(row, n);
            const float scale = pointer<float>(out[1])[i] = std::max(high / 255 - low / 255, kLeastScale);
            const int32_t zero = pointer<int32_t>(out[2])[i] = nearest(-low / scale, 0, 255);
            simd.quantize(pointer<uint8_t>(out[0]) + i * n, 0, row, 0, 1, n, {1 / scale, zero, 0, 255});
          }
        });
      },
};

// With 8 bits: int8 up to 127 in magnitude, and a float32 scale for each index of the first dimension.
// With 4: what dequantize_int4 takes.

TAPER_OP(quantize_weight, "taper::quantize_weight(Tensor self, int bits) -> (Tensor, Tensor)"){
  .tags = Tag::no_gradient,
  .meta =
      [](const Args& a) {
        const Shape& shape = a.self.shape();
        check(fits_float32(a.self.dtype()) && shape.size() >= 2 && a.self.numel() > 0 &&
                  (a.bits == 8 || (a.bits == 4 && shape.size() == 2 && shape[1] % cpu::kInt4Group == 0)),
              "cannot quantize {} of shape {} to {} bits", a.self.dtype(), shape, a.bits);
        if (a.bits == 8) return std::array{Spec{shape, DType::int8}, Spec{{shape[0]}, DType::float32}};
        return std::array{Spec{with_last(shape, shape[1] / 2), DType::uint8},
                          Spec{with_last(shape, shape[1] / cpu::kInt4Group), DType::bfloat16}};
      },
  .cpu =
      [](const Context& c, const Args& a, const std::array<Tensor, 2>& out) {
        const Tensor x = dense(a.self, DType::float32);
        const int64_t n = x.numel() / out[1].numel();
        c.parallel_for(out[1].numel(), a.bits == 4 ? n * 16 : n, [&](int64_t begin, int64_t end) {
          for (int64_t i = begin; i < end; ++i) {
            const float* row = pointer<float>(x) + i * n;
            if (a.bits == 4) {
              pointer<BFloat16>(out[1])[i] = quantize_group(pointer<uint8_t>(out[0]) + i * n / 2, row);
              continue;
            }
            const float scale = pointer<float>(out[1])[i] =
                std::max(std::abs(extreme_of(row, n)) / 127, kLeastScale);
            cpu::kernels().quantize(pointer<uint8_t>(out[0]) + i * n, 0, row, 0, 1, n,
                                    {1 / scale, 0, -127, 127});
            cancel_errors(pointer<int8_t>(out[0]) + i * n, row, n, 1 / scale);
          }
        });
      },
};

// Each byte of a row holds two signed values, the first in its low half. Each 32 values have a bfloat16
// scale.

TAPER_OP(dequantize_int4, "taper::dequantize_int4(Tensor self, Tensor scales, ScalarType dtype) -> Tensor"){
  .tags = Tag::no_gradient,
  .meta =
      [](const Args& a) {
        check(a.self.dtype() == DType::uint8 && a.scales.dtype() == DType::bfloat16 &&
                  fits_float32(a.dtype) && a.scales.dim() == 2 &&
                  a.self.shape() ==
                      with_last(a.scales.shape(), checked_mul(a.scales.size(1), cpu::kInt4Group / 2)),
              "{} of shape {} and {} of shape {} are not 4-bit values and their scales", a.self.dtype(),
              a.self.shape(), a.scales.dtype(), a.scales.shape());
        return Spec{with_last(a.self.shape(), checked_mul(a.self.size(1), 2)), a.dtype};
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        const Tensor bytes = dense(a.self, DType::uint8);
        const Tensor scales = dense(a.scales, DType::float32);
        write_as(c, out, DType::float32, row_major_order(2), [&](const Tensor& result) {
          c.parallel_for(scales.numel(), cpu::kInt4Group, [&](int64_t begin, int64_t end) {
            const auto* in = pointer<int8_t>(bytes);
            const auto* scale = pointer<float>(scales);
            auto* to = pointer<float>(result);
            for (int64_t i = begin * cpu::kInt4Group / 2; i < end * cpu::kInt4Group / 2; ++i) {
              to[2 * i] =
                  static_cast<float>(static_cast<int8_t>(in[i] << 4) >> 4) * scale[2 * i / cpu::kInt4Group];
              to[2 * i + 1] = static_cast<float>(in[i] >> 4) * scale[2 * i / cpu::kInt4Group];
            }
          });
        });
      },
};

// These two take their ranges from the values, so nothing is clamped, and the gradient passes straight
// through.

TAPER_OP(fake_quantize_rows, "taper::fake_quantize_rows(Tensor self) -> Tensor"){
  .ref =
      [](const Args& a) {
        const auto [bytes, scales, zeros] = quantize_rows(a.self);
        return dequantize_bytes(bytes, scales, zeros, a.self.dtype());
      },
  .vjp = {Arg::self, kNothing, [](const Args&, const Back& b) { return b.grad; }},
};

TAPER_OP(fake_quantize_weight, "taper::fake_quantize_weight(Tensor self, int bits) -> Tensor"){
  .ref =
      [](const Args& a) {
        const auto [values, scales] = quantize_weight(a.self, a.bits);
        return a.bits == 4
                   ? dequantize_int4(values, scales, a.self.dtype())
                   : dequantize_bytes(values, along(scales, 0, values.dim()), Tensor(), a.self.dtype());
      },
  .vjp = {Arg::self, kNothing, [](const Args&, const Back& b) { return b.grad; }},
};

}  // namespace taper::detail
