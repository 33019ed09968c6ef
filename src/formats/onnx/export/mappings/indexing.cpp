// The mappings of operators that gather, scatter, order or reduce.
#include "core/fused/pointwise_op.h"
#include "formats/onnx/export/mapping.h"

namespace taper::detail::onnx {
namespace {

OnnxValue as_indices(const OnnxValue& value) { return cast(value, DType::int64); }
// Returns the sizes of the dimensions from `start` up to `end`.
OnnxValue shape_slice(const OnnxValue& value, int64_t start, int64_t end) {
  return emit("Shape", {value}, {{"start", start}, {"end", end}}, DType::int64);
}

// Advanced indexing in the form that GatherND and ScatterND take, with the indexed dimensions first.
struct AdvancedIndex {
  AdvancedIndex(const Tensor& base, const TensorList& indices) {
    OnnxValues columns;
    for (int64_t dim = 0; const Tensor& index : indices) {
      const bool is_mask =
          index.defined() && (index.dtype() == DType::bool_ || index.dtype() == DType::uint8);
      require(!is_mask || index.dim() > 0);
      const int64_t count = is_mask ? index.dim() : 1;
      for (int64_t i = 0; index.defined() && i < count; ++i) {
        order.push_back(dim + i);
        columns.push_back(is_mask ? emit("Gather", {emit("NonZero", {index}, {}, DType::int64), Scalar(i)})
                                  : as_indices(index));
        rank = std::max(rank, is_mask ? 1 : index.dim());
      }
      dim += count;
    }
    indexed = order.size();
    // As in NumPy, the indices' dimensions replace the indexed ones if those are adjacent, and otherwise come
    // first.
    position = order.back() - order[0] + 1 == indexed ? order[0] : 0;
    for (int64_t d = 0; d < base.dim(); ++d) {
      if (std::ranges::count(order, d) == 0) order.push_back(d);
    }
    first = columns[0];
    // The sum is computed only for its shape, to which all the indices broadcast.
    OnnxValue sum = first;
    for (const OnnxValue& column : std::span(columns).subspan(1)) sum = emit("Add", {sum, column});
    shape = emit("Shape", {sum});
    for (OnnxValue& column : columns)
      column = emit("Unsqueeze", {indexed == 1 ? column : emit("Expand", {column, shape}), Shape{-1}});
    coordinates = emit("Concat", columns, {{"axis", -1}});
  }

  // Returns PyTorch's position for each dimension that the selected values have in ONNX.
  Shape positions() const {
    const Shape all = row_major_order(rank + order.size() - indexed);
    return all.slice(position, position + rank) + all.slice(0, position) +
           all.slice(position + rank, all.size());
  }

  Shape order;            // The base's dimensions, with the indexed ones first.
  int64_t indexed = 0;    // How many dimensions are indexed.
  int64_t rank = 0;       // The rank of the shape that the indices broadcast to.
  int64_t position = 0;   // Where that shape's dimensions stand in PyTorch's result.
  OnnxValue first;        // The first index.
  OnnxValue shape;        // The shape that the indices broadcast to.
  OnnxValue coordinates;  // All indices, stacked along a last dimension.
};

Shape inverse_permutation(const Shape& order) {
  Shape inverse = order;
  for (int64_t d = 0; d < order.size(); ++d) inverse[order[d]] = d;
  return inverse;
}

OnnxValue lower_index(const op_index_Tensor::Args& a) {
  const AdvancedIndex selection(a.self, a.indices);
  if (selection.indexed == 1)
    return emit("Gather", {a.self, selection.first}, {{"axis", selection.position}});
  return permuted(emit("GatherND", {permuted(a.self, selection.order), selection.coordinates}),
                  inverse_permutation(selection.positions()));
}

// The values are broadcast to the selection's shape in PyTorch's order of dimensions, and then permuted to
// ONNX's.
OnnxValue lower_index_put(const op_index_put_::Args& a) {
  const AdvancedIndex selection(a.self, a.indices);
  const OnnxValue base = permuted(a.accumulate ? to_working_type(a.self) : a.self, selection.order);
  Tensor values = a.values;
  while (values.dim() > selection.positions().size()) values = values.squeeze(0);
  const int64_t split = selection.indexed + selection.position;
  const OnnxValue shape = emit(
      "Concat",
      {shape_slice(base, selection.indexed, split), selection.shape, shape_slice(base, split, a.self.dim())},
      {{"axis", 0}});
  const OnnxValue updates =
      permuted(emit("Expand", {cast(cast(values, held_type(a.self.dtype())), base.dtype), shape}),
               selection.positions());
  return permuted(emit("ScatterND", {base, selection.coordinates, updates},
                       {{"reduction", a.accumulate ? "add" : "none"}}),
                  inverse_permutation(selection.order));
}

// Returns ScatterElements' name for the way in which values are combined.
const char* scatter_reduction(PointwiseOp op) {
  if (op == PointwiseOp::add) return "add";
  if (op == PointwiseOp::mul) return "mul";
  if (op == PointwiseOp::maximum) return "max";
  if (op == PointwiseOp::minimum) return "min";
  return "none";
}

OnnxValue lower_combine_at(const op_combine_at_::Args& a) {
  const auto op = static_cast<PointwiseOp>(a.step);
  const Tensor index = atleast_1d(a.index);
  const OnnxValue source = emit("Slice", {atleast_1d(a.src), Shape::filled(index.dim(), 0), shape_of(index)});
  // ONNX Runtime has no reducing scatter for 16-bit floats.
  const DType dtype = op == PointwiseOp::identity ? source.dtype : wide_type(working_type(source.dtype));
  const auto scatter = [&](const OnnxValue& target, const OnnxValue& values, const char* reduction) {
    return emit("ScatterElements", {target, index, values}, {{"axis", a.dim}, {"reduction", reduction}});
  };
  const OnnxValue base = cast(atleast_1d(a.self), dtype);
  OnnxValue result = scatter(base, cast(source, dtype), scatter_reduction(op));
  // A runtime's max and min may drop a NaN, so a second scatter finds the elements that received one.
  if ((op == PointwiseOp::maximum || op == PointwiseOp::minimum) && !is_integral(dtype)) {
    const OnnxValue nans = scatter(cast(is_nan(base), dtype), cast(is_nan(source), dtype), "max");
    result = emit_where(cast(nans, DType::bool_), constant_like(result, NAN), result);
  }
  return a.self.dim() == 0 ? reshaped(result, Shape()) : result;
}

// Adds a reduction of `t` as `dtype`. An empty list of dimensions means all of them, in ONNX as in PyTorch.
OnnxValue emit_reduction(const char* type, const Tensor& t, DType dtype, Shape dims, bool keepdim) {
  OnnxValue x = to_working_type(cast(t, held_type(dtype)));
  if (t.dim() == 0) return x;
  for (int64_t& dim : dims) dim = wrap_dim(dim, t.dim());
  return emit(type, {x, dims.empty() ? OnnxValue() : OnnxValue(dims)}, {{"keepdims", keepdim}});
}

// Returns a mask of the reduction's results whose inputs include a NaN.
OnnxValue reduces_nan(const Tensor& t, const Shape& dims, bool keepdim) {
  const OnnxValue any_nan = emit_reduction("ReduceMax", isnan(t), DType::bool_, dims, keepdim);
  return compare("Greater", any_nan, constant_like(any_nan, 0));
}

// ONNX does not say what the next two functions' operators do with NaN. In PyTorch, NaN is the result.

template <class Args>
OnnxValue lower_max_or_min(const char* type, const Args& a) {
  OnnxValue result = emit_reduction(type, a.self, a.self.dtype(), a.dim, a.keepdim);
  if (is_integral(a.self.dtype())) return result;
  return emit_where(reduces_nan(a.self, a.dim, a.keepdim), constant_like(result, NAN), result);
}

template <class Args>
OnnxValue lower_arg_reduction(const char* type, const Args& a, const Tensor& out) {
  const bool is_flat = !a.dim || a.self.dim() == 0;
  const Tensor x = is_flat ? a.self.flatten() : a.self;
  const int64_t dim = is_flat ? 0 : *a.dim;
  const Attributes attributes{{"axis", dim}, {"keepdims", a.keepdim}};
  OnnxValue result = emit(type, {to_working_type(x)}, attributes, DType::int64);
  if (!is_integral(x.dtype())) {
    const OnnxValue first_nan = emit("ArgMax", {to_working_type(isnan(x))}, attributes, DType::int64);
    result = emit_where(reduces_nan(x, {dim}, a.keepdim), first_nan, result);
  }
  return is_flat ? reshaped(result, out.shape()) : result;
}

// ONNX does not define the mean of no elements. In PyTorch it is NaN.
OnnxValue lower_mean(const op_mean_dim::Args& a, const Tensor& out) {
  const Shape dims = a.dim.value_or(Shape());
  OnnxValue mean = emit_reduction("ReduceMean", a.self, out.dtype(), dims, a.keepdim);
  Size count = 1;
  for (const int64_t dim : dims.empty() || a.self.dim() == 0 ? row_major_order(a.self.dim()) : dims)
    count = count * size_of(a.self, dim);
  if (count.id_() == kNoSymbol && count.value() > 0) return mean;
  return emit_where(compare("Equal", Scalar(count), Scalar(0)), constant_like(mean, NAN), mean);
}

// ONNX has no cumulative product, so this is a Scan of multiplications.
OnnxValue lower_cumprod(const op_cumprod::Args& a, DType dtype) {
  const Tensor x = a.self.to(dtype).to(working_type(dtype));
  if (x.dim() == 0) return x;
  const auto body = builder().nested([&] {
    const OnnxValue running = builder().input(x.dtype());
    const OnnxValue product = emit("Mul", {running, builder().input(x.dtype())});
    builder().output(product);
    builder().output(product);
  });
  const Shape axis{wrap_dim(a.dim, x.dim())};
  SizeList state_shape = sizes_of(x);
  state_shape.erase(axis[0]);
  return builder().add(
      "Scan", {x.new_ones(state_shape), x}, {x.dtype(), x.dtype()},
      {{"body", body}, {"num_scan_inputs", 1}, {"scan_input_axes", axis}, {"scan_output_axes", axis}})[1];
}

constexpr Mapping kIndexing[] = {
  rule<op_index_Tensor>([](const auto& a) { return lower_index(a); }),
  rule<op_index_put_>([](const auto& a) { return lower_index_put(a); }),
  rule<op_combine_at_>([](const auto& a) { return lower_combine_at(a); }),
  rule<op_embedding>([](const auto& a) { return emit("Gather", {a.weight, a.indices}); }),
  rule<op_index_select>([](const auto& a) {
    return a.self.dim() == 0 ? OnnxValue(a.self)
                             : emit("Gather", {a.self, a.index.flatten()}, {{"axis", a.dim}});
  }),
  rule<op_gather>([](const auto& a) {
    const OnnxValue result =
        emit("GatherElements", {atleast_1d(a.self), atleast_1d(a.index)}, {{"axis", a.dim}});
    return a.index.dim() == 0 ? reshaped(result, Shape()) : result;
  }),
  rule<op_nonzero>([](const auto& a) {
    require(a.self.dim() > 0);
    return permuted(emit("NonZero", {a.self != 0}, {}, DType::int64), {1, 0});
  }),

  rule<op_sum_dim_IntList>([](const auto& a, const Tensor& out) {
    return emit_reduction("ReduceSum", a.self, out.dtype(), a.dim.value_or(Shape()), a.keepdim);
  }),
  rule<op_mean_dim>([](const auto& a, const Tensor& out) { return lower_mean(a, out); }),
  rule<op_prod_dim_int>([](const auto& a, const Tensor& out) {
    return emit_reduction("ReduceProd", a.self, out.dtype(), {a.dim}, a.keepdim);
  }),
  rule<op_amax>([](const auto& a) { return lower_max_or_min("ReduceMax", a); }),
  rule<op_amin>([](const auto& a) { return lower_max_or_min("ReduceMin", a); }),
  rule<op_cumsum>([](const auto& a, const Tensor& out) {
    const OnnxValue x = cast(cast(a.self, held_type(out.dtype())), wide_type(working_type(out.dtype())));
    return a.self.dim() == 0 ? x : emit("CumSum", {x, Scalar(a.dim)});
  }),
  rule<op_cumprod>([](const auto& a, const Tensor& out) { return lower_cumprod(a, out.dtype()); }),
  rule<op_argmax>([](const auto& a, const Tensor& out) { return lower_arg_reduction("ArgMax", a, out); }),
  rule<op_argmin>([](const auto& a, const Tensor& out) { return lower_arg_reduction("ArgMin", a, out); }),
  rule<op_rank>([](const auto& a, const Tensor& out) {
    if (a.self.dim() == 0) return OnnxValue(zeros({}, out.dtype()));
    const OnnxValue x = to_working_type(with_nan_largest(a.self));
    return builder().add("TopK", {x, SizeList{a.count}}, {x.dtype, DType::int64},
                         {{"axis", a.dim}, {"largest", a.descending}})[1];
  }),
  // ONNX has no search, so each value is compared with every bound.
  rule<op_searchsorted_Tensor>([](const auto& a) {
    const Tensor bounds = a.sorted_sequence.dim() == 1 ? a.sorted_sequence : a.sorted_sequence.unsqueeze(-2);
    const Tensor x = a.self.unsqueeze(-1);
    return sum(~(a.right || a.side == "right" ? bounds > x : bounds >= x), -1);
  }),
};

}  // namespace

std::span<const Mapping> indexing_mappings() { return kIndexing; }

}  // namespace taper::detail::onnx
