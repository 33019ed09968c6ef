#include "ops/aten/image/separable.h"

namespace taper::detail {
namespace {

// Filters a float32 image in one pass, and returns true, if it is channels-last and its windows are small.
bool filter_in_one_pass(const Context& context, PointwiseOp step, const Tensor& in,
                        const std::vector<cpu::Taps>& taps, const Tensor& out) {
  if (in.dim() != 4 || taps.size() != 2 || in.dtype() != DType::float32 || out.dtype() != DType::float32 ||
      !is_dense(in, channels_last_order(4)) || out.stride(1) != 1 ||
      !cpu::repays_filtering_pixels(taps[0], taps[1], in.size(1)))
    return false;
  const std::optional<int64_t> out_stride = cpu::even_stride({out.size(0), out.size(2), out.size(3)},
                                                             {out.stride(0), out.stride(2), out.stride(3)});
  if (!out_stride) return false;
  cpu::filter_pixels(
      context, step,
      {in.size(0), in.size(2), in.size(3), in.size(1), pointer<float>(in), pointer<float>(out), *out_stride},
      taps[0], taps[1]);
  return true;
}

}  // namespace

Spec filtered_spec(const Tensor& t, const Shape& size) {
  check_rank(t, size.size() + 1, size.size() + 2);
  const int64_t lead = t.dim() - size.size();
  check(product(t.shape().slice(lead, t.dim())) > 0, "the spatial sizes of shape {} must not be 0",
        t.shape());
  return lead == 2 ? image_spec(t.shape().slice(0, lead) + size, t)
                   : Spec{t.shape().slice(0, lead) + size, t.dtype()};
}

void filter_image(const Context& context, PointwiseOp step, const Tensor& in,
                  const std::vector<cpu::Taps>& taps, const Tensor& out) {
  const Filter filter = step == PointwiseOp::add ? Filter::weighted_sum : Filter::maximum;
  if (backend_of(out.device()).run_filter(filter, in, taps, out)) return;
  if (filter_in_one_pass(context, step, in, taps, out)) return;
  // A weighted sum of integers needs fractions. A maximum of bytes needs no conversion.
  DType compute = compute_type(in.dtype());
  if (in.dtype() == DType::uint8) compute = DType::uint8;
  if (is_integral(in.dtype()) && step == PointwiseOp::add) compute = DType::float64;
  const Shape order = is_channels_last(in) ? channels_last_order(in.dim()) : row_major_order(in.dim());
  const int64_t lead = in.dim() - std::ssize(taps);
  // Dimensions that shrink go first, outermost first; those that grow go last, outermost last. So the
  // innermost one, whose loop is the slowest, is filtered while the image is smallest.
  Shape dims;
  for (int64_t d = in.dim() - 1; d >= lead; --d) dims.insert(out.size(d) <= in.size(d) ? 0 : dims.size(), d);
  Tensor x = as_dense(in, compute, order);
  for (const int64_t dim : dims) {
    const auto run = [&](const Tensor& result) {
      const int64_t inner = dense_strides(x.shape(), order)[dim];
      const cpu::Axis axis{x.numel() / (inner * x.size(dim)), x.size(dim), inner};
      cpu::filter(context, step, compute, axis, taps[dim - lead], pointer(result), pointer(x));
    };
    if (dim == dims.back()) return fill_as_dense(context, out, compute, order, run);
    Shape shape = x.shape();
    shape[dim] = out.size(dim);
    const Tensor next = allocate({shape, compute, dense_strides(shape, order)});
    run(next);
    x = next;
  }
}

void filter_backward(const Context& c, const Tensor& grad, std::vector<cpu::Taps> taps, const Tensor& out) {
  // Transpose the taps: list, for each input pixel, the outputs that read it.
  for (int64_t d = 0, dims = std::ssize(taps); d < dims; ++d) {
    std::vector<std::vector<std::pair<int64_t, double>>> readers(out.size(d - dims));
    for (int64_t i = 0; i < taps[d].outputs(); ++i) {
      for (int64_t t = taps[d].first[i]; t < taps[d].first[i + 1]; ++t)
        readers[taps[d].index[t]].emplace_back(i, taps[d].weight[t]);
    }
    taps[d] = {};
    for (const auto& list : readers) {
      for (const auto& [i, weight] : list) taps[d].add(i, weight);
      taps[d].end_output();
    }
  }
  if (grad.numel() == 0) return copy_into(c, out, wrap(0));
  filter_image(c, PointwiseOp::add, grad, taps, out);
}

}  // namespace taper::detail
