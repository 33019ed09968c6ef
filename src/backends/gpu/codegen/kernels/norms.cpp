// Kernels for softmax, layer norm and RMS norm.
#include "backends/gpu/codegen/kernels/rows.h"
#include "backends/gpu/codegen/kernels/table.h"

namespace taper::detail::gpu {
namespace {

// Three passes over the last dimension: the maximum, the sum of the exponentials, and the results.
void softmax_rows(const Tensor& in, const Tensor& out, bool is_log) {
  Kernel kernel(is_log ? "log_softmax" : "softmax", out.device(), DType::float32, out.numel());
  kernel.reads("in", in)
      .writes("out", out)
      .define("RESULT(x)", is_log ? "(x) - log(total)" : "exp(x) / total");
  rows_along({{"in", in}, {"out", out}}, -1).launch(kernel, R"(
  T highest = -INF, total = 0;
  FOR_COLUMNS { COLUMN(column) highest = fmax(highest, in(in_row + in_column)); }
  FOLD(highest, fmax)
  FOR_COLUMNS { COLUMN(column) total += exp(in(in_row + in_column) - highest); }
  FOLD(total, SUM)
  FOR_COLUMNS { COLUMN(column) set_out(out_row + out_column, RESULT(in(in_row + in_column) - highest)); })");
}

// Normalizes over the last `dims` dimensions. For layer norm, `statistics` holds the outputs for the mean and
// for the reciprocal standard deviation. If it is empty this is RMS norm, which subtracts no mean.
void normalize_rows(const Tensor& in, int64_t dims, const Tensor& weight, const Tensor& bias, double epsilon,
                    const Tensor& out, std::span<const Tensor> statistics) {
  Kernel kernel(statistics.empty() ? "rms_norm" : "layer_norm", out.device(), DType::float32, out.numel());
  const int64_t first = in.dim() - dims;
  Space rows{in.shape().slice(0, first)};
  Space columns{in.shape().slice(first, in.dim())};
  for (const auto& [name, t] : {std::pair("in", &in), {"out", &out}}) {
    rows.with(name, t->strides().slice(0, first));
    columns.with(name, t->strides().slice(first, in.dim()));
  }
  kernel.reads("in", in).writes("out", out).number("epsilon", epsilon);
  for (const auto& [name, t] : {std::pair("weight", &weight), {"bias", &bias}}) {
    if (t->defined()) {
      kernel.reads(name, *t);
      columns.with(name, *t);
    }
  }
  if (!statistics.empty()) kernel.writes("means", statistics[0]).writes("scales", statistics[1]);
  RowSchedule(rows, columns).launch(kernel, R"(
  T mean = 0, squares = 0;
#ifdef means
  FOR_COLUMNS { COLUMN(column) mean += in(in_row + in_column); }
  FOLD(mean, SUM)
  mean = column_count == 0 ? 0 : mean / column_count;
#endif
  FOR_COLUMNS { COLUMN(column) const T x = in(in_row + in_column) - mean; squares += x * x; }
  FOLD(squares, SUM)
  const T scale = 1 / sqrt(squares / column_count + epsilon);
  FOR_COLUMNS {
    COLUMN(column)
    T y = (in(in_row + in_column) - mean) * scale;
#ifdef weight
    y *= weight(weight_column);
#endif
#ifdef bias
    y += bias(bias_column);
#endif
    set_out(out_row + out_column, y);
  }
#ifdef means
  if (is_active && lane == 0) set_means(row, mean), set_scales(row, scale);
#endif)");
}

}  // namespace

void add_norms(KernelTable& table) {
  table.add<op__softmax>([](const auto& a, const Tensor& out) { softmax_rows(a.self, out, false); });
  table.add<op__log_softmax>([](const auto& a, const Tensor& out) { softmax_rows(a.self, out, true); });
  table.add<op_native_layer_norm>([](const auto& a, const TensorList& out) {
    normalize_rows(a.input, a.normalized_shape.size(), a.weight, a.bias, a.eps, out[0],
                   std::span(out).subspan(1));
  });
  table.add<op_rms_norm>([](const auto& a, const Tensor& out) {
    normalize_rows(a.input, a.normalized_shape.size(), a.weight, Tensor(),
                   a.eps.value_or(std::numeric_limits<float>::epsilon()), out, {});
  });
}

}  // namespace taper::detail::gpu
