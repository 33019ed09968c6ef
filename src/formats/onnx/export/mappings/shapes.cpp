// The mappings of views, copies and factories.
#include "formats/onnx/export/mapping.h"

namespace taper::detail::onnx {
namespace {

constexpr int64_t kToTheEnd = std::numeric_limits<int64_t>::max();

// Returns a tensor of that shape, with the dtype of `out`, in which every element is `value`.
OnnxValue emit_full(const OnnxValue& shape, const Scalar& value, const Tensor& out) {
  return emit("Expand", {cast(cast(value, out.dtype()), held_type(out.dtype())), shape});
}

// As in an exported graph, a size that varies is taken not to be 1.
OnnxValue lower_squeeze(const Tensor& t, const Shape& dims) {
  Shape axes;
  for (const int64_t dim : dims) {
    if (t.dim() > 0 && t.size(dim) == 1) axes.push_back(dim);
  }
  return axes.empty() ? OnnxValue(t) : emit("Squeeze", {t, axes});
}

// In a flattened matrix, a diagonal is a slice whose step is one more than the row's length.
Tensor lower_diagonal(const op_diagonal::Args& a) {
  const Size columns = size_of(a.self, a.dim2);
  const int64_t down = std::max<int64_t>(-a.offset, 0);
  const int64_t right = std::max<int64_t>(a.offset, 0);
  const Size length = max_size(min_size(size_of(a.self, a.dim1) - down, columns - right), 0);
  const Size start = columns * down + right;
  return a.self.movedim({a.dim1, a.dim2}, {-2, -1})
      .flatten(-2)
      .slice(-1, start, start + length * (columns + 1), columns + 1);
}

// Gathers each window's elements, and then moves the dimension within a window to the end.
OnnxValue lower_unfold(const op_unfold::Args& a) {
  require(a.self.dim() > 0);
  const int64_t dim = wrap_dim(a.dimension, a.self.dim());
  const Tensor starts = arange(0, size_of(a.self, dim) - a.size + 1, a.step);
  Shape order = row_major_order(a.self.dim() + 1);
  order.erase(dim + 1);
  order.push_back(dim + 1);
  return permuted(emit("Gather", {a.self, starts.unsqueeze(1) + arange(a.size)}, {{"axis", dim}}), order);
}

// Gathers the elements from the flattened storage, by their offsets.
OnnxValue lower_as_strided(const op_as_strided::Args& a) {
  require(is_base(a.self));
  Tensor positions = scalar_tensor(a.storage_offset.value_or(0), DType::int64);
  for (int64_t d = 0; d < a.size.size(); ++d)
    positions = positions.unsqueeze(-1) + arange(a.size[d]) * a.stride[d];
  return emit("Gather", {reshaped(permuted(a.self, order_of(a.self)), Shape{-1}), positions});
}

// PyTorch lists the padding in pairs from the last dimension. ONNX lists all the starts, and then all the
// ends.
OnnxValue lower_pad(const op_constant_pad_nd::Args& a) {
  SizeList before;
  SizeList after;
  for (int64_t d = a.self.dim() - 1; d >= 0; --d) {
    before.push_back(2 * d < a.pad.size() ? a.pad[2 * d] : 0);
    after.push_back(2 * d < a.pad.size() ? a.pad[2 * d + 1] : 0);
  }
  const OnnxValue x = to_working_type(a.self);
  return a.pad.empty() ? x : emit("Pad", {x, before + after, cast(cast(a.value, a.self.dtype()), x.dtype)});
}

constexpr Mapping kShapes[] = {
  rule<op_alias>([](const auto& a) { return a.self; }),
  rule<op_clone>([](const auto& a) { return a.self; }),
  rule<op__to_copy>([](const auto& a, const Tensor& out) { return cast(a.self, out.dtype()); }),
  rule<op_copy_>([](const auto& a) { return emit("Expand", {a.src, shape_of(a.self)}); }),
  rule<op_view>([](const auto& a) { return reshaped(a.self, a.size); }),
  rule<op_reshape>([](const auto& a) { return reshaped(a.self, a.shape); }),
  rule<op_expand>([](const auto& a) {
    SizeList sizes = a.size;
    // A size of -1 keeps the dimension, as a 1 does in ONNX.
    for (Size& size : sizes) size = size.id_() == kNoSymbol && size.value() < 0 ? 1 : size;
    return emit("Expand", {a.self, sizes});
  }),
  rule<op_permute>([](const auto& a) {
    Shape order = a.dims;
    for (int64_t& dim : order) dim = wrap_dim(dim, a.self.dim());
    return permuted(a.self, order);
  }),
  rule<op_transpose_int>([](const auto& a) {
    Shape order = row_major_order(a.self.dim());
    if (!order.empty())
      std::swap(order[wrap_dim(a.dim0, order.size())], order[wrap_dim(a.dim1, order.size())]);
    return permuted(a.self, order);
  }),
  rule<op_select_int>(
      [](const auto& a) { return emit("Gather", {a.self, Scalar(a.index)}, {{"axis", a.dim}}); }),
  rule<op_slice_Tensor>([](const auto& a) {
    return emit("Slice", {a.self, SizeList{a.start.value_or(0)}, SizeList{a.end.value_or(kToTheEnd)},
                          Shape{a.dim}, SizeList{a.step}});
  }),
  rule<op_squeeze>([](const auto& a) { return lower_squeeze(a.self, row_major_order(a.self.dim())); }),
  rule<op_squeeze_dim>([](const auto& a) { return lower_squeeze(a.self, {a.dim}); }),
  rule<op_squeeze_dims>([](const auto& a) { return lower_squeeze(a.self, a.dim); }),
  rule<op_unsqueeze>([](const auto& a) { return emit("Unsqueeze", {a.self, Shape{a.dim}}); }),
  rule<op_diagonal>([](const auto& a) { return lower_diagonal(a); }),
  rule<op_unfold>([](const auto& a) { return lower_unfold(a); }),
  rule<op_as_strided>([](const auto& a) { return lower_as_strided(a); }),
  rule<op_constant_pad_nd>([](const auto& a) { return lower_pad(a); }),
  rule<op_flip>([](const auto& a) {
    const auto repeated = [&](int64_t value) { return Shape::filled(a.dims.size(), value); };
    return a.self.dim() == 0 || a.dims.empty()
               ? OnnxValue(a.self)
               : emit("Slice", {a.self, repeated(-1), repeated(-kToTheEnd), a.dims, repeated(-1)});
  }),
  rule<op_cat>([](const auto& a, const Tensor& out) {
    OnnxValues parts;
    for (const Tensor& t : a.tensors) {
      // PyTorch skips an empty tensor of shape [0], whatever the rank of the others.
      if (t.dim() == out.dim()) parts.push_back(cast(t, held_type(out.dtype())));
    }
    return emit("Concat", parts, {{"axis", out.dim() == 1 ? 0 : a.dim}});
  }),

  rule<op_empty_memory_format>([](const auto& a, const Tensor& out) { return emit_full(a.size, 0, out); }),
  rule<op_empty_strided>([](const auto& a, const Tensor& out) { return emit_full(a.size, 0, out); }),
  rule<op_new_empty>([](const auto& a, const Tensor& out) { return emit_full(a.size, 0, out); }),
  rule<op_empty_like>([](const auto& a, const Tensor& out) { return emit_full(shape_of(a.self), 0, out); }),
  rule<op_full>([](const auto& a, const Tensor& out) { return emit_full(a.size, a.fill_value, out); }),
  rule<op_new_full>([](const auto& a, const Tensor& out) { return emit_full(a.size, a.fill_value, out); }),
  rule<op_full_like>(
      [](const auto& a, const Tensor& out) { return emit_full(shape_of(a.self), a.fill_value, out); }),
  rule<op_arange_start_step>([](const auto& a) {
    const bool is_float =
        a.start.is_floating_point() || a.end.is_floating_point() || a.step.is_floating_point();
    const DType dtype = is_float ? DType::float64 : DType::int64;
    return emit("Range", {cast(a.start, dtype), cast(a.end, dtype), cast(a.step, dtype)});
  }),

  // The runtime draws these numbers with its own generator.
  rule<op_uniform_>(
      [](const auto& a) { return emit("RandomUniformLike", {a.self}, {{"low", a.from}, {"high", a.to}}); }),
  rule<op_normal_>(
      [](const auto& a) { return emit("RandomNormalLike", {a.self}, {{"mean", a.mean}, {"scale", a.std}}); }),
  rule<op_exponential_>([](const auto& a) { return -log1p(-rand_like(a.self)) / a.lambd; }),
  rule<op_bernoulli__float>([](const auto& a) { return rand_like(a.self, DType::float32) < a.p; }),
  rule<op_random__from>([](const auto& a) {
    require(a.to.has_value());
    const double count = static_cast<double>(*a.to) - static_cast<double>(a.from);
    return floor(rand_like(a.self, DType::float64) * count).to(DType::int64) + a.from;
  }),
  rule<op_mask_from_key>([](const auto& a) { return rand(a.size) < a.p; }),
};

}  // namespace

std::span<const Mapping> shape_mappings() { return kShapes; }

}  // namespace taper::detail::onnx
