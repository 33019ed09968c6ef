// Kernels for pooling, resizing, grid_sample and fold. Each has a thread for each output element, and a
// generated nest of loops with one loop for each spatial dimension. A "tap" is an input element that
// contributes to an output.
#include "backends/cpu/kernels/axis.h"
#include "backends/gpu/codegen/kernels/table.h"

namespace taper::detail::gpu {
namespace {

// Uploads one dimension's taps as a table of words. Word i is the position in the table of output i's first
// tap, and one more word ends the last output. Then each tap has two words: its input index and the bits of
// its weight.
Tensor upload_taps(Gpu& gpu, const cpu::Taps& taps, DType compute) {
  std::vector<int64_t> words;
  words.reserve(taps.first.size() + 2 * taps.index.size());
  for (const int64_t first : taps.first) words.push_back(std::ssize(taps.first) + 2 * first);
  for (size_t i = 0; i < taps.index.size(); ++i) {
    words.push_back(taps.index[i]);
    words.push_back(compute == DType::float64 ? std::bit_cast<int64_t>(taps.weight[i])
                                              : std::bit_cast<uint32_t>(static_cast<float>(taps.weight[i])));
  }
  return gpu.table(words);
}

// fold, or col2im. Each output pixel sums the windows that cover it, so no atomics are needed. The input is
// [batch, channels, taps..., windows...].
void fold_windows(const op_fold::Args& a, const Tensor& out) {
  const int64_t dims = a.size.size();
  const auto entry = [](const Shape& list, int64_t d) { return list[list.size() == 1 ? 0 : d]; };
  Kernel kernel("fold", out.device(), compute_type(out.dtype()), out.numel());
  kernel.reads("in", a.self).writes("out", out);
  Space space =
      Space{out.shape()}.with("out", out).with("in", a.self.strides().slice(0, 2) + Shape::filled(dims, 0));
  std::string body = "  T total = 0;\n  const I from = in_at;\n";
  for (int64_t d = 0; d < dims; ++d) {
    const auto name = [d](const char* what) { return text(what, d); };
    space.with(name("pixel"), coordinate_strides(out.dim(), 2 + d));
    kernel.size(name("taps"), a.self.size(2 + d)).size(name("tap_by"), a.self.stride(2 + d));
    kernel.size(name("windows"), a.self.size(2 + dims + d))
        .size(name("window_by"), a.self.stride(2 + dims + d));
    kernel.size(name("stride"), entry(a.stride, d))
        .size(name("padding"), entry(a.padding, d))
        .size(name("dilation"), entry(a.dilation, d));
    body +=
        text("  for (I tap = 0; tap < taps", d, "; ++tap) {\n  const I start = pixel", d, "_at + padding", d,
             " - tap * dilation", d, ", window = start / stride", d, ";\n  if (start < 0 || window * stride",
             d, " != start || window >= windows", d, ") continue;\n  const I from", d, " = from",
             d == 0 ? "" : text(d - 1), " + tap * tap_by", d, " + window * window_by", d, ";\n");
  }
  kernel.for_each(space.sorted_by(), text(body, "  total += in(from", dims - 1, ");\n  ",
                                          std::string(dims, '}'), "\n  set_out(out_at, total);"));
}

// Device functions for grid_sample. As in ATen, `padding` is 0 for zeros, 1 for border and 2 for reflection,
// and `mode` is 0 for bilinear, 1 for nearest and 2 for bicubic. Those modes have 2, 1 and 4 taps in each
// dimension.
constexpr std::string_view kGridTaps = R"(FUNCTION T padded(T x, I size, I padding, bool aligns) {
  const T last = size - 1, low = aligns ? 0 : (T)-0.5, span = last - 2 * low;
  if (padding == 2) {
    const T folded = span == 0 ? 0 : fmod(fabs(x - low), 2 * span);
    x = (folded > span ? 2 * span - folded : folded) + low;
  }
  return padding == 0 ? x : x > 0 ? fmin(x, last) : 0;
}
// Tap i's pixel, or -1 if it lies outside, and its weight.
FUNCTION I tap_of(T coordinate, int i, I size, I mode, I padding, bool aligns, T* weight) {
  const T x = (coordinate + 1) * ((T)(size - aligns) / 2) - (aligns ? 0 : (T)0.5);
  const T place = mode == 2 ? x : padded(x, size, padding, aligns);
  T pixel = mode == 1 ? rint(place) : floor(place) + (i - (mode == 2));
  const T d = fabs(place - pixel), k = (T)-0.75;
  *weight = mode == 1 ? 1 : mode == 0 ? 1 - d : d < 1 ? ((k + 2) * d - (k + 3)) * d * d + 1 : ((k * d - 5 * k) * d + 8 * k) * d - 4 * k;
  if (mode == 2) pixel = padded(pixel, size, padding, aligns);
  return pixel >= 0 && pixel < size ? (I)pixel : *weight != *weight ? 0 : -1;
}
)";

void sample_grid(const op_grid_sampler::Args& a, const Tensor& out) {
  const int64_t dims = out.dim() - 2;
  Kernel kernel("grid_sample", out.device(), compute_type(out.dtype()), out.numel());
  kernel.reads("in", a.input).reads("grid", a.grid).writes("out", out).helper(kGridTaps);
  kernel.size("mode", a.interpolation_mode)
      .size("padding", a.padding_mode)
      .size("aligns", a.align_corners ? 1 : 0);
  kernel.size("taps", a.interpolation_mode == 1 ? 1 : a.interpolation_mode + 2)
      .size("grid_by", a.grid.stride(-1));
  std::string body = "  T total = 0;\n  const I from0 = in_at;\n  const T weight0 = 1;\n";
  for (int64_t d = 0; d < dims; ++d) {  // The grid lists the last dimension first.
    kernel.size(text("size", d), a.input.size(-1 - d)).size(text("by", d), a.input.stride(-1 - d));
    body +=
        text("  for (int i = 0; i < taps; ++i) {\n  T weight;\n  const I pixel = tap_of(grid(grid_at + ", d,
             " * grid_by), i, size", d,
             ", mode, padding, aligns, &weight);\n  if (pixel < 0) continue;\n  const I from", d + 1,
             " = from", d, " + pixel * by", d, ";\n  const T weight", d + 1, " = weight", d, " * weight;\n");
  }
  kernel.for_each(Space{out.shape()}
                      .with("out", out)
                      .with("in", a.input.strides().slice(0, 2) + Shape::filled(dims, 0))
                      .with("grid", Shape{a.grid.stride(0), 0} + a.grid.strides().slice(1, dims + 1)),
                  text(body, "  total += in(from", dims, ") * weight", dims, ";\n  ", std::string(dims, '}'),
                       "\n  set_out(out_at, total);"));
}

// Registers a pooling or resizing operator. Its CPU kernel only computes the taps, and then passes them to
// the back end's filter_image(), so that kernel serves the GPU too.
template <class Block>
void add_filter(KernelTable& table) {
  table.add<Block>([](const auto& a, const Tensor& out) { Block::rules.cpu(Context(), a, out); },
                   [](const auto& a) {
                     const bool has_supported_dtype =
                         !std::is_same_v<Block, op_resize> || is_floating_point(a.self.dtype());
                     return has_supported_dtype && (a.self.numel() > 0 || a.self.size(0) == 0);
                   });
}

}  // namespace

void filter_image(Filter filter, const Tensor& in, const std::vector<cpu::Taps>& taps, const Tensor& out) {
  const auto dims = std::ssize(taps);
  const int64_t batch_dims = in.dim() - dims;
  const bool is_sum = filter == Filter::weighted_sum;
  const bool returns_indices = filter == Filter::index_of_maximum;
  const char* max_pool_name = returns_indices ? "max_pool_places" : "max_pool";
  Kernel kernel(is_sum ? "filter" : max_pool_name, out.device(), compute_type(in.dtype()), out.numel());
  kernel.reads("in", in).writes("out", out, returns_indices ? DType::int64 : kernel.compute());
  kernel.define("WEIGHT(bits)",
                kernel.compute() == DType::float64 ? "as_double(bits)" : "as_float((u32)bits)");
  Space space = Space{out.shape()}
                    .with("out", out)
                    .with("in", in.strides().slice(0, batch_dims) + Shape::filled(dims, 0));
  std::string body =
      text("  T total = ", is_sum || is_integral(in.dtype()) ? "0" : "-INF",
           ";\n  I best = -1;\n  const I from0 = in_at, place0 = 0;\n  const T weight0 = 1;\n");
  for (int64_t d = 0; d < dims; ++d) {
    const std::string table = text("taps", d);
    kernel.reads(table, upload_taps(kernel.gpu(), taps[d], kernel.compute()), DType::int64);
    kernel.size(text("size", d), in.size(batch_dims + d)).size(text("by", d), in.stride(batch_dims + d));
    space.with(table, coordinate_strides(out.dim(), batch_dims + d));
    body += text(
        "  for (I tap = ", table, "(", table, "_at), end = ", table, "(", table,
        "_at + 1); tap < end; tap += 2) {\n", "  const I pixel = ", table, "(tap), from", d + 1, " = from", d,
        " + pixel * by", d, ", place", d + 1, " = place", d, " * size", d, " + pixel;\n",
        is_sum ? text("  const T weight", d + 1, " = weight", d, " * WEIGHT(", table, "(tap + 1));\n") : "");
  }
  // For a maximum, the first of equal values wins, and the last NaN wins over everything.
  body += text("  const T x = in(from", dims, ");\n",
               is_sum ? text("  total += x * weight", dims)
                      : text("  if (best < 0 || x > total || x != x) total = x, best = place", dims),
               ";\n  ", std::string(dims, '}'), "\n  set_out(out_at, ",
               returns_indices ? "best < 0 ? 0 : best" : "total", ");");
  kernel.for_each(space.sorted_by(), body);
}

void add_filters(KernelTable& table) {
  add_filter<op_max_pool>(table);
  add_filter<op_max_pool_places>(table);
  add_filter<op_adaptive_max_pool_places>(table);
  add_filter<op_avg_pool>(table);
  add_filter<op_avg_pool_backward>(table);
  add_filter<op_adaptive_avg_pool>(table);
  add_filter<op_adaptive_avg_pool_backward>(table);
  add_filter<op_resize>(table);
  add_filter<op_resize_backward>(table);
  table.add<op_fold>([](const auto& a, const Tensor& out) { fold_windows(a, out); });
  table.add<op_grid_sampler>([](const auto& a, const Tensor& out) { sample_grid(a, out); });
}

}  // namespace taper::detail::gpu
