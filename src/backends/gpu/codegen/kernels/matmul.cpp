// Matmuls and convolutions. Each is offered to the vendor's library first, and otherwise runs as a
// Contraction.
#include "backends/gpu/codegen/kernels/contraction.h"
#include "backends/gpu/codegen/kernels/pointwise_ops.h"
#include "backends/gpu/codegen/kernels/table.h"
#include "backends/gpu/vendor.h"

namespace taper::detail::gpu {
namespace {

Shape drop_first(const Shape& list, int64_t first) { return list.slice(first, list.size()); }

Shape multiply_entries(Shape list, const Shape& factors) {
  for (int64_t d = 0; d < list.size(); ++d) list[d] *= factors[d];
  return list;
}

// Views `t` as a matrix by merging all dimensions but the last. Returns an undefined tensor if the strides
// forbid that.
Tensor as_matrix(const Tensor& t) {
  Geometry matrix(t);
  matrix.shape = {1, t.size(-1)};
  matrix.strides = {t.size(-1) * t.stride(-1), t.stride(-1)};
  for (int64_t d = t.dim() - 2; d >= 0; --d) {
    if (t.size(d) == 1) continue;
    if (matrix.shape[0] == 1) matrix.strides[0] = t.stride(d);
    if (t.stride(d) != matrix.strides[0] * matrix.shape[0]) return {};
    matrix.shape[0] *= t.size(d);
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
  const auto split = [last](const Shape& strides) {
    return Contraction::OutputStrides{Shape(), strides.slice(0, last), drop_first(strides, last)};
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
  const int64_t batch_dims = out.dim() - 2;
  const Shape batch = out.shape().slice(0, batch_dims);
  const Tensor a = left.expand(batch + drop_first(left.shape(), left.dim() - 2));
  const Tensor b = right.expand(batch + drop_first(right.shape(), right.dim() - 2));
  if (by_vendor("gemm", {&out, &a, &b}, [&](Vendor& vendor) { return vendor.multiply(out, a, b); })) return;
  const auto split = [batch_dims](const Shape& strides) {
    return Contraction::OutputStrides{strides.slice(0, batch_dims), Shape{strides[batch_dims]},
                                      Shape{strides[batch_dims + 1]}};
  };
  contract({.name = "matmul",
            .batch = batch,
            .m = {a.size(-2)},
            .n = {b.size(-1)},
            .k = {a.size(-1)},
            .a = a,
            .b = b,
            .a_batch = a.strides().slice(0, batch_dims),
            .a_m = {a.stride(-2)},
            .a_k = {a.stride(-1)},
            .b_batch = b.strides().slice(0, batch_dims),
            .b_n = {b.stride(-1)},
            .b_k = {b.stride(-2)},
            .split = split},
           {}, out);
}

// A list with one entry applies to all `dims` spatial dimensions.
Window window_of(int64_t dims, const Shape& stride, const Shape& padding, const Shape& dilation,
                 int64_t groups) {
  const auto expanded = [dims](const Shape& list) {
    return list.size() == dims ? list : Shape::filled(dims, list[0]);
  };
  return {expanded(stride), expanded(padding), expanded(dilation), groups};
}

// Makes operand `a` the sliding windows of an image, as im2col would but with no copy. The contraction's
// batch is the groups, m is the images and the window's positions, and k is a group's channels and the taps
// within a window.
void read_windows(Contraction& c, const Tensor& image, const Shape& positions, const Shape& taps,
                  const Window& w) {
  const int64_t channels = image.size(1) / w.groups;
  const Shape strides = drop_first(image.strides(), 2);
  c.a = image;
  c.batch = {w.groups};
  c.a_batch = {channels * image.stride(1)};
  c.m = Shape{image.size(0)} + positions;
  c.a_m = Shape{image.stride(0)} + multiply_entries(strides, w.stride);
  c.k = Shape{channels} + taps;
  c.a_k = Shape{image.stride(1)} + multiply_entries(strides, w.dilation);
  for (int64_t d = 0; d < taps.size(); ++d) {
    if (w.padding[d] == 0) continue;
    c.a_start -= w.padding[d] * strides[d];
    c.edges.push_back({coordinate_strides(c.m.size(), 1 + d, w.stride[d]),
                       coordinate_strides(c.k.size(), 1 + d, w.dilation[d]), -w.padding[d],
                       image.size(2 + d)});
  }
}

void convolve_into(const Tensor& out, const Tensor& x, const Tensor& weight, const Window& window,
                   Epilogue epilogue) {
  // Reshape the bias to [channels, 1, ...], so that it broadcasts to the result.
  while (epilogue.bias.defined() && epilogue.bias.dim() < out.dim() - 1)
    epilogue.bias = epilogue.bias.unsqueeze(-1);
  if (by_vendor("convolution", {&out, &x, &weight},
                [&](Vendor& vendor) { return vendor.convolve(out, x, weight, window); }))
    return apply_epilogue(epilogue, out);
  const int64_t outputs = weight.size(0) / window.groups;
  Contraction c{};
  read_windows(c, x, drop_first(out.shape(), 2), drop_first(weight.shape(), 2), window);
  c.name = "convolution";
  c.n = {outputs};
  c.b = weight;
  c.b_batch = {outputs * weight.stride(0)};
  c.b_n = {weight.stride(0)};
  c.b_k = drop_first(weight.strides(), 1);
  c.split = [outputs](const Shape& strides) {
    return Contraction::OutputStrides{Shape{outputs * strides[1]}, without_dim(strides, 1),
                                      Shape{strides[1]}};
  };
  contract(c, epilogue, out);
}

// The gradient of a convolution's weight. It reads the same windows as the convolution, but sums over their
// positions, so m and k change places.
void weight_gradient_into(const Tensor& out, const Tensor& grad_output, const Tensor& input,
                          const Window& window) {
  if (by_vendor("convolution_weight_gradient", {&out, &grad_output, &input},
                [&](Vendor& vendor) { return vendor.correlate(out, grad_output, input, window); }))
    return;
  const int64_t outputs = grad_output.size(1) / window.groups;
  Contraction c{};
  read_windows(c, input, drop_first(grad_output.shape(), 2), drop_first(out.shape(), 2), window);
  std::swap(c.m, c.k);
  std::swap(c.a_m, c.a_k);
  for (Contraction::Edge& edge : c.edges) std::swap(edge.m, edge.k);
  c.name = "correlation";
  c.n = {outputs};
  c.b = grad_output;
  c.b_batch = {outputs * grad_output.stride(1)};
  c.b_n = {grad_output.stride(1)};
  c.b_k = without_dim(grad_output.strides(), 1);
  c.split = [outputs](const Shape& strides) {
    return Contraction::OutputStrides{Shape{outputs * strides[0]}, drop_first(strides, 1), Shape{strides[0]}};
  };
  contract(c, {}, out);
}

}  // namespace

void add_matmuls(KernelTable& table) {
  const auto supports_epilogue = [](const auto& a) { return supports_program(a.epilogue, DType::float32); };
  table.add<op_linear>(
      [](const auto& a, const Tensor& out) { linear_into(out, a.input, a.weight, {a.bias}); });
  table.add<op_fused_linear>(
      [](const auto& a, const Tensor& out) {
        linear_into(out, a.input, a.weight, {a.bias, a.operands, a.epilogue});
      },
      supports_epilogue);
  // A recurrent layer packs its weights in the CPU's panel layout, and its ref unpacks them again.
  table.add<op_pack_weight>(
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
      supports_epilogue);
  table.add<op_correlate>([](const auto& a, const Tensor& out) {
    weight_gradient_into(out, a.small, a.large,
                         window_of(out.dim() - 2, a.stride, a.padding, a.dilation, a.groups));
  });
}

}  // namespace taper::detail::gpu
