// Matrix products and convolutions: the vendor's where it takes them, and otherwise a contraction.
#include "backends/gpu/codegen/kernels/contraction.h"
#include "backends/gpu/codegen/kernels/pointwise_ops.h"
#include "backends/gpu/codegen/kernels/table.h"
#include "backends/gpu/vendor.h"

namespace taper::detail::gpu {
namespace {

Shape from(const Shape& list, int64_t first) { return list.slice(first, list.size()); }

Shape times(Shape list, const Shape& factors) {
  for (int64_t d = 0; d < list.size(); ++d) list[d] *= factors[d];
  return list;
}

// `t` as one matrix, if it lies as one.
Tensor as_matrix(const Tensor& t) {
  Geometry matrix(t);
  matrix.shape = {1, t.size(-1)};
  matrix.strides = {t.size(-1) * t.stride(-1), t.stride(-1)};
  for (int64_t d = t.dim() - 2; d >= 0; matrix.shape[0] *= t.size(d--)) {
    if (t.size(d) == 1) continue;
    if (matrix.shape[0] == 1) matrix.strides[0] = t.stride(d);
    if (t.stride(d) != matrix.strides[0] * matrix.shape[0]) return {};
  }
  return make_view(matrix);
}

void linear_into(const Tensor& out, const Tensor& x, const Tensor& weight, const Epilogue& epilogue) {
  const Tensor rows = as_matrix(x);
  const Tensor result = as_matrix(out);
  const Tensor columns = weight.t();
  if (by_vendor("gemm", {&result, &rows, &columns},
                [&](Vendor& vendor) { return vendor.multiply(result, rows, columns); }))
    return apply_epilogue(epilogue, out);
  const int64_t last = x.dim() - 1;
  const auto split = [last](const Shape& s) {
    return Contraction::Parts{Shape(), s.slice(0, last), from(s, last)};
  };
  contract({.name = "linear",
            .batch = {},
            .m = x.shape().slice(0, last),
            .n = {weight.size(0)},
            .k = {x.size(last)},
            .a = x,
            .b = weight,
            .a_batch = {},
            .a_m = x.strides().slice(0, last),
            .a_k = {x.stride(last)},
            .b_batch = {},
            .b_n = {weight.stride(0)},
            .b_k = {weight.stride(1)},
            .split = split},
           epilogue, out);
}

void multiply_batches(const Tensor& out, const Tensor& left, const Tensor& right) {
  const int64_t lead = out.dim() - 2;
  const Shape batch = out.shape().slice(0, lead);
  const Tensor a = left.expand(batch + from(left.shape(), left.dim() - 2));
  const Tensor b = right.expand(batch + from(right.shape(), right.dim() - 2));
  if (by_vendor("gemm", {&out, &a, &b}, [&](Vendor& vendor) { return vendor.multiply(out, a, b); })) return;
  const auto split = [lead](const Shape& s) {
    return Contraction::Parts{s.slice(0, lead), Shape{s[lead]}, Shape{s[lead + 1]}};
  };
  contract({.name = "matmul",
            .batch = batch,
            .m = {a.size(-2)},
            .n = {b.size(-1)},
            .k = {a.size(-1)},
            .a = a,
            .b = b,
            .a_batch = a.strides().slice(0, lead),
            .a_m = {a.stride(-2)},
            .a_k = {a.stride(-1)},
            .b_batch = b.strides().slice(0, lead),
            .b_n = {b.stride(-1)},
            .b_k = {b.stride(-2)},
            .split = split},
           {}, out);
}

// A list of one stands for every dimension.
Window window_of(int64_t dims, const Shape& stride, const Shape& padding, const Shape& dilation,
                 int64_t groups) {
  const auto whole = [dims](const Shape& list) {
    return list.size() == dims ? list : Shape::filled(dims, list[0]);
  };
  return {whole(stride), whole(padding), whole(dilation), groups};
}

// Makes `a` the image's windows, with their positions along m and their channels and taps along k.
void read_windows(Contraction& c, const Tensor& image, const Shape& positions, const Shape& taps,
                  const Window& w) {
  const int64_t channels = image.size(1) / w.groups;
  const Shape strides = from(image.strides(), 2);
  c.a = image;
  c.batch = {w.groups};
  c.a_batch = {channels * image.stride(1)};
  c.m = Shape{image.size(0)} + positions;
  c.a_m = Shape{image.stride(0)} + times(strides, w.stride);
  c.k = Shape{channels} + taps;
  c.a_k = Shape{image.stride(1)} + times(strides, w.dilation);
  for (int64_t d = 0; d < taps.size(); ++d) {
    if (w.padding[d] == 0) continue;
    c.a_start -= w.padding[d] * strides[d];
    c.edges.push_back({coordinate(c.m.size(), 1 + d, w.stride[d]),
                       coordinate(c.k.size(), 1 + d, w.dilation[d]), -w.padding[d], image.size(2 + d)});
  }
}

void convolve_into(const Tensor& out, const Tensor& x, const Tensor& weight, const Window& window,
                   Epilogue epilogue) {
  while (epilogue.bias.defined() && epilogue.bias.dim() < out.dim() - 1)
    epilogue.bias = epilogue.bias.unsqueeze(-1);
  if (by_vendor("convolution", {&out, &x, &weight},
                [&](Vendor& vendor) { return vendor.convolve(out, x, weight, window); }))
    return apply_epilogue(epilogue, out);
  const int64_t outputs = weight.size(0) / window.groups;
  Contraction c{};
  read_windows(c, x, from(out.shape(), 2), from(weight.shape(), 2), window);
  c.name = "convolution";
  c.n = {outputs};
  c.b = weight;
  c.b_batch = {outputs * weight.stride(0)};
  c.b_n = {weight.stride(0)};
  c.b_k = from(weight.strides(), 1);
  c.split = [outputs](const Shape& s) {
    return Contraction::Parts{Shape{outputs * s[1]}, without(s, 1), Shape{s[1]}};
  };
  contract(c, epilogue, out);
}

// The same windows, summed over their positions.
void correlate_into(const Tensor& out, const Tensor& small, const Tensor& large, const Window& window) {
  if (by_vendor("convolution_weight_gradient", {&out, &small, &large},
                [&](Vendor& vendor) { return vendor.correlate(out, small, large, window); }))
    return;
  const int64_t outputs = small.size(1) / window.groups;
  Contraction c{};
  read_windows(c, large, from(small.shape(), 2), from(out.shape(), 2), window);
  std::swap(c.m, c.k);
  std::swap(c.a_m, c.a_k);
  for (Contraction::Edge& edge : c.edges) std::swap(edge.m, edge.k);
  c.name = "correlation";
  c.n = {outputs};
  c.b = small;
  c.b_batch = {outputs * small.stride(1)};
  c.b_n = {small.stride(1)};
  c.b_k = without(small.strides(), 1);
  c.split = [outputs](const Shape& s) {
    return Contraction::Parts{Shape{outputs * s[0]}, from(s, 1), Shape{s[0]}};
  };
  contract(c, {}, out);
}

}  // namespace

void add_products(KernelTable& table) {
  const auto has_epilogue = [](const auto& a) { return has_steps(a.epilogue, DType::float32); };
  table.add<op_linear>(
      [](const auto& a, const Tensor& out) { linear_into(out, a.input, a.weight, {a.bias}); });
  table.add<op_fused_linear>(
      [](const auto& a, const Tensor& out) {
        linear_into(out, a.input, a.weight, {a.bias, a.operands, a.epilogue});
      },
      has_epilogue);
  table.add<op_pack_weight>(  // As a recurrent layer does, whose ref takes the panels apart again.
      [](const auto& a, const Tensor& out) {
        const Tensor panels = out[0].mT();
        const int64_t missing = panels.size(0) * panels.size(1) - a.weights[0].size(0);
        copy_elements(panels, constant_pad_nd(a.weights[0], {0, 0, 0, missing}).reshape(panels.shape()));
      },
      [](const auto& a) {
        return a.weights.size() == 1 && a.weights[0].dim() == 2 && !a.scale.defined() && a.groups == 1;
      });
  table.add<op_batched_matmul>(
      [](const auto& a, const Tensor& out) { multiply_batches(out, a.self, a.other); });
  table.add<op_convolution>([](const auto& a, const Tensor& out) {
    const Window window =
        window_of(out.dim() - 2, values(a.stride), values(a.padding), values(a.dilation), a.groups.value());
    convolve_into(out, a.input, a.weight, window, {a.bias});
  });
  table.add<op_fused_convolution>(
      [](const auto& a, const Tensor& out) {
        convolve_into(out, a.input, a.weight,
                      window_of(out.dim() - 2, a.conv.stride, a.conv.padding, a.conv.dilation, a.conv.groups),
                      {a.bias, a.operands, a.epilogue});
      },
      has_epilogue);
  table.add<op_correlate>([](const auto& a, const Tensor& out) {
    correlate_into(out, a.small, a.large,
                   window_of(out.dim() - 2, a.stride, a.padding, a.dilation, a.groups));
  });
}

}  // namespace taper::detail::gpu
