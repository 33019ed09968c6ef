// Pooling, resizing, sampling at a grid, and adding windows back into an image.
#include "backends/cpu/kernels/axis.h"
#include "backends/gpu/codegen/kernels/table.h"

namespace taper::detail::gpu {
namespace {

// One table: where each output's taps start, and then their pixels and their weights.
Tensor table_of(Gpu& gpu, const cpu::Taps& taps, DType compute) {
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

// Each pixel gathers from the windows that cover it, so no two threads write one place.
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
    space.with(name("pixel"), coordinate(out.dim(), 2 + d));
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

// Padding 0 is zeros, 1 the border and 2 reflection. Mode 0 is linear, 1 nearest and 2 cubic.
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

// The block's own kernel finds the taps, and hands them to filter_image().
template <class Block>
void add_filter(KernelTable& table) {
  table.add<Block>([](const auto& a, const Tensor& out) { Block::rules.cpu(Context(), a, out); },
                   [](const auto& a) {
                     const bool blends =
                         !std::is_same_v<Block, op_resize> || is_floating_point(a.self.dtype());
                     return blends && (a.self.numel() > 0 || a.self.size(0) == 0);
                   });
}

}  // namespace

void filter_image(Filter filter, const Tensor& in, const std::vector<cpu::Taps>& taps, const Tensor& out) {
  const auto dims = std::ssize(taps);
  const int64_t lead = in.dim() - dims;
  const bool is_sum = filter == Filter::weighted_sum;
  const bool finds_place = filter == Filter::index_of_maximum;
  Kernel kernel(is_sum        ? "filter"
                : finds_place ? "max_pool_places"
                              : "max_pool",
                out.device(), compute_type(in.dtype()), out.numel());
  kernel.reads("in", in).writes("out", out, finds_place ? DType::int64 : kernel.compute());
  kernel.define("WEIGHT(bits)",
                kernel.compute() == DType::float64 ? "as_double(bits)" : "as_float((u32)bits)");
  Space space =
      Space{out.shape()}.with("out", out).with("in", in.strides().slice(0, lead) + Shape::filled(dims, 0));
  std::string body =
      text("  T total = ", is_sum || is_integral(in.dtype()) ? "0" : "-INF",
           ";\n  I best = -1;\n  const I from0 = in_at, place0 = 0;\n  const T weight0 = 1;\n");
  for (int64_t d = 0; d < dims; ++d) {
    const std::string table = text("taps", d);
    kernel.reads(table, table_of(kernel.gpu(), taps[d], kernel.compute()), DType::int64);
    kernel.size(text("size", d), in.size(lead + d)).size(text("by", d), in.stride(lead + d));
    space.with(table, coordinate(out.dim(), lead + d));
    body += text(
        "  for (I tap = ", table, "(", table, "_at), end = ", table, "(", table,
        "_at + 1); tap < end; tap += 2) {\n", "  const I pixel = ", table, "(tap), from", d + 1, " = from", d,
        " + pixel * by", d, ", place", d + 1, " = place", d, " * size", d, " + pixel;\n",
        is_sum ? text("  const T weight", d + 1, " = weight", d, " * WEIGHT(", table, "(tap + 1));\n") : "");
  }
  // The first of equal values wins, and the last NaN.
  body += text("  const T x = in(from", dims, ");\n",
               is_sum ? text("  total += x * weight", dims)
                      : text("  if (best < 0 || x > total || x != x) total = x, best = place", dims),
               ";\n  ", std::string(dims, '}'), "\n  set_out(out_at, ",
               finds_place ? "best < 0 ? 0 : best" : "total", ");");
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
