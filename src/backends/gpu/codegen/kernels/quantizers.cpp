// Kernels that quantize and dequantize, for quantized programs.
#include <bit>

#include "backends/gpu/codegen/kernels/rows.h"
#include "backends/gpu/codegen/kernels/table.h"

namespace taper::detail::gpu {
namespace {

void launch_dequantize_bytes(const op_dequantize_bytes::Args& a, const Tensor& out) {
  const Tensor zero = a.zero.defined() ? a.zero : wrap(0);
  Kernel("dequantize", out.device(), DType::float32, out.numel())
      .reads("in", a.self)
      .reads("scale", a.scale)
      .reads("zero", zero)
      .writes("out", out)
      .for_each(Space{out.shape()}
                    .with("out", out)
                    .with("in", a.self)
                    .with("scale", a.scale)
                    .with("zero", zero)
                    .sorted_by(),
                "  set_out(out_at, (in(in_at) - zero(zero_at)) * scale(scale_at));");
}

// Each byte holds two signed 4-bit values, the low one first, and each group of values has a scale. The
// iteration space is [rows, groups, bytes in a group, 2]. x ^ 8 is the index of a value's level, and each
// level is a byte of one of two 64-bit numbers.
void launch_dequantize_int4(const op_dequantize_int4::Args& a, const Tensor& out) {
  constexpr int64_t kGroupBytes = kInt4Group / 2;
  const int64_t byte_stride = a.self.stride(1);
  const auto halves = std::bit_cast<std::array<uint64_t, 2>>(int4_levels(a.uneven));
  Kernel("dequantize_int4", out.device(), DType::float32, out.numel())
      .define("LEVEL(i)", format("((int)((((i) < 8 ? {}UL : {}UL) >> ((i) & 7) * 8 & 255) ^ 128) - 128)",
                                 halves[0], halves[1]))
      .reads("in", a.self, DType::int64)
      .reads("scale", a.scales)
      .writes("out", out)
      .for_each(Space{a.scales.shape() + Shape{kGroupBytes, 2}}
                    .with("in", Shape{a.self.stride(0), kGroupBytes * byte_stride, byte_stride, 0})
                    .with("scale", a.scales.strides() + Shape{0, 0})
                    .with("shift", coordinate_strides(4, 3, 4)),
                "  set_out(index, LEVEL((in(in_at) >> shift_at & 15) ^ 8) * scale(scale_at));");
}

// Dynamic quantization to uint8, with a scale and a zero point for each row. A row's range always includes 0,
// and a row that holds an infinity or a NaN gets a scale of NaN.
void launch_quantize_rows(const Tensor& in, const TensorList& out) {
  Kernel kernel("quantize_rows", out[0].device(), DType::float32, in.numel());
  kernel.reads("in", in).writes("out", out[0]).writes("scales", out[1]).writes("zeros", out[2]);
  kernel.number("least", std::numeric_limits<float>::min()).define("LEVEL(x)", "fmin(fmax(x, 0.f), 255.f)");
  rows_along({{"in", in}, {"out", out[0]}, {"scales", out[1]}}, -1).launch(kernel, R"(
  T low = 0, high = 0;
  FOR_COLUMNS {
    COLUMN(column)
    const T x = in(in_row + in_column);
    low = fmin(low, x), high = fmax(high, fabs(x) < INF ? x : INF);
  }
  FOLD(low, fmin)
  FOLD(high, fmax)
  const T scale = high == INF ? NOT_A_NUMBER : fmax(high / 255 - low / 255, least), zero = LEVEL(rint(-low / scale));
  FOR_COLUMNS { COLUMN(column) set_out(out_row + out_column, LEVEL(rint(in(in_row + in_column) * (1 / scale)) + zero)); }
  if (is_active && lane == 0) set_scales(scales_row, scale), set_zeros(scales_row, zero);)");
}

}  // namespace

void add_quantizers(KernelTable& table) {
  table.add<op_dequantize_bytes>([](const auto& a, const Tensor& out) { launch_dequantize_bytes(a, out); });
  table.add<op_dequantize_int4>([](const auto& a, const Tensor& out) { launch_dequantize_int4(a, out); });
  table.add<op_quantize_rows>(
      [](const auto& a, const TensorList& out) { launch_quantize_rows(a.self, out); });
}

}  // namespace taper::detail::gpu
