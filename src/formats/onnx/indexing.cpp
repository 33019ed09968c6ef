// The mappings of operators that gather, scatter, order or reduce.
#include "backends/cpu/kernels/pointwise/pointwise_ops.h"
#include "formats/onnx/mapping.h"

namespace taper::detail::onnx {
namespace {

Name as_indices(const Name& value) { return cast(value, DType::int64); }
Name part_of_shape(const Name& value, int64_t start, int64_t end) {
  return node("Shape", {value}, {{"start", start}, {"end", end}}, DType::int64);
}

// Advanced indexing, as GatherND and ScatterND take it: with the indexed dimensions first.
struct Selection {
  Selection(const Tensor& base, const TensorList& indices) {
    Names columns;
    for (int64_t dim = 0; const Tensor& index : indices) {
      const bool is_mask =
          index.defined() && (index.dtype() == DType::bool_ || index.dtype() == DType::uint8);
      require(!is_mask || index.dim() > 0);
      const int64_t count = is_mask ? index.dim() : 1;
      for (int64_t i = 0; index.defined() && i < count; ++i) {
        order.push_back(dim + i);
        columns.push_back(is_mask ? node("Gather", {node("NonZero", {index}, {}, DType::int64), Scalar(i)})
                                  : as_indices(index));
        rank = std::max(rank, is_mask ? 1 : index.dim());
      }
      dim += count;
    }
    indexed = order.size();
    place = order.back() - order[0] + 1 == indexed ? order[0] : 0;
    for (int64_t d = 0; d < base.dim(); ++d) {
      if (std::ranges::count(order, d) == 0) order.push_back(d);
    }
    first = columns[0];
    Name sum = first;
    for (const Name& column : std::span(columns).subspan(1)) sum = node("Add", {sum, column});
    shape = node("Shape", {sum});
    for (Name& column : columns)
      column = node("Unsqueeze", {indexed == 1 ? column : node("Expand", {column, shape}), Shape{-1}});
    coordinates = node("Concat", columns, {{"axis", -1}});
  }

  // For each of ONNX's dimensions of the selected values, PyTorch's.
  Shape places() const {
    const Shape all = row_major_order(rank + order.size() - indexed);
    return all.slice(place, place + rank) + all.slice(0, place) + all.slice(place + rank, all.size());
  }

  Shape order;
  int64_t indexed = 0, rank = 0,
          place = 0;  // The indices' common shape has `rank` dimensions, and goes to `place`.
  Name first, shape, coordinates;
};

Shape inverse_of(const Shape& order) {
  Shape inverse = order;
  for (int64_t d = 0; d < order.size(); ++d) inverse[order[d]] = d;
  return inverse;
}

Name gathered(const op_index_Tensor::Args& a) {
  const Selection s(a.self, a.indices);
  if (s.indexed == 1) return node("Gather", {a.self, s.first}, {{"axis", s.place}});
  return permuted(node("GatherND", {permuted(a.self, s.order), s.coordinates}), inverse_of(s.places()));
}

Name scattered(const op_index_put_::Args& a) {
  const Selection s(a.self, a.indices);
  const Name base = permuted(a.accumulate ? working(a.self) : a.self, s.order);
  Tensor values = a.values;
  while (values.dim() > s.places().size()) values = values.squeeze(0);
  const int64_t split = s.indexed + s.place;
  const Name shape = node(
      "Concat", {part_of_shape(base, s.indexed, split), s.shape, part_of_shape(base, split, a.self.dim())},
      {{"axis", 0}});
  const Name updates = permuted(
      node("Expand", {cast(cast(values, held_type(a.self.dtype())), base.dtype), shape}), s.places());
  return permuted(
      node("ScatterND", {base, s.coordinates, updates}, {{"reduction", a.accumulate ? "add" : "none"}}),
      inverse_of(s.order));
}

Name combined(const op_combine_at_::Args& a) {
  const auto step = static_cast<PointwiseOp>(a.step);
  const char* how = step == PointwiseOp::add       ? "add"
                    : step == PointwiseOp::mul     ? "mul"
                    : step == PointwiseOp::maximum ? "max"
                    : step == PointwiseOp::minimum ? "min"
                                                   : "none";
  const Tensor index = atleast_1d(a.index);
  const Name source = node("Slice", {atleast_1d(a.src), Shape::filled(index.dim(), 0), shape_of(index)});
  // ONNX Runtime combines no 16-bit floats.
  const DType dtype = step == PointwiseOp::identity ? source.dtype : wide_type(working_type(source.dtype));
  const auto scatter = [&](const Name& target, const Name& values, const char* reduction) {
    return node("ScatterElements", {target, index, values}, {{"axis", a.dim}, {"reduction", reduction}});
  };
  const Name base = cast(atleast_1d(a.self), dtype);
  Name result = scatter(base, cast(source, dtype), how);
  if ((step == PointwiseOp::maximum || step == PointwiseOp::minimum) && !is_integral(dtype)) {
    const Name nans = scatter(cast(is_nan(base), dtype), cast(is_nan(source), dtype), "max");
    result = choose(cast(nans, DType::bool_), like(result, NAN), result);
  }
  return a.self.dim() == 0 ? reshaped(result, Shape()) : result;
}

// No dimensions means all, in both.
Name reduced(const char* type, const Tensor& t, DType dtype, Shape dims, bool keepdim) {
  Name x = working(cast(t, held_type(dtype)));
  if (t.dim() == 0) return x;
  for (int64_t& dim : dims) dim = wrap_dim(dim, t.dim());
  return node(type, {x, dims.empty() ? Name() : Name(dims)}, {{"keepdims", keepdim}});
}

Name holds_nan(const Tensor& t, const Shape& dims, bool keepdim) {
  const Name most = reduced("ReduceMax", isnan(t), DType::bool_, dims, keepdim);
  return test("Greater", most, like(most, 0));
}

// ONNX leaves open what these two do with a NaN. In PyTorch it wins.

template <class Args>
Name extreme(const char* type, const Args& a) {
  Name found = reduced(type, a.self, a.self.dtype(), a.dim, a.keepdim);
  if (is_integral(a.self.dtype())) return found;
  return choose(holds_nan(a.self, a.dim, a.keepdim), like(found, NAN), found);
}

template <class Args>
Name place_of_extreme(const char* type, const Args& a, const Tensor& out) {
  const bool is_flat = !a.dim || a.self.dim() == 0;
  const Tensor x = is_flat ? a.self.flatten() : a.self;
  const int64_t dim = is_flat ? 0 : *a.dim;
  const Attributes attributes{{"axis", dim}, {"keepdims", a.keepdim}};
  Name found = node(type, {working(x)}, attributes, DType::int64);
  if (!is_integral(x.dtype())) {
    const Name first_nan = node("ArgMax", {working(isnan(x))}, attributes, DType::int64);
    found = choose(holds_nan(x, {dim}, a.keepdim), first_nan, found);
  }
  return is_flat ? reshaped(found, out.shape()) : found;
}

// ONNX leaves the mean of nothing open.
Name mean_of(const op_mean_dim::Args& a, const Tensor& out) {
  const Shape dims = a.dim.value_or(Shape());
  Name mean = reduced("ReduceMean", a.self, out.dtype(), dims, a.keepdim);
  Size count = 1;
  for (const int64_t dim : dims.empty() || a.self.dim() == 0 ? row_major_order(a.self.dim()) : dims)
    count = count * size_of(a.self, dim);
  if (count.id_() == kNoSymbol && count.value() > 0) return mean;
  return choose(test("Equal", Scalar(count), Scalar(0)), like(mean, NAN), mean);
}

Name running_products(const op_cumprod::Args& a, DType dtype) {
  const Tensor x = a.self.to(dtype).to(working_type(dtype));
  if (x.dim() == 0) return x;
  const auto body = builder().nested([&] {
    const Name before = builder().input(x.dtype());
    const Name product = node("Mul", {before, builder().input(x.dtype())});
    builder().output(product);
    builder().output(product);
  });
  const Shape axis{wrap_dim(a.dim, x.dim())};
  SizeList rest = sizes_of(x);
  rest.erase(axis[0]);
  return builder().add(
      "Scan", {x.new_ones(rest), x}, {x.dtype(), x.dtype()},
      {{"body", body}, {"num_scan_inputs", 1}, {"scan_input_axes", axis}, {"scan_output_axes", axis}})[1];
}

constexpr Mapping kIndexing[] = {
  rule<op_index_Tensor>([](const auto& a) { return gathered(a); }),
  rule<op_index_put_>([](const auto& a) { return scattered(a); }),
  rule<op_combine_at_>([](const auto& a) { return combined(a); }),
  rule<op_embedding>([](const auto& a) { return node("Gather", {a.weight, a.indices}); }),
  rule<op_index_select>([](const auto& a) {
    return a.self.dim() == 0 ? Name(a.self) : node("Gather", {a.self, a.index.flatten()}, {{"axis", a.dim}});
  }),
  rule<op_gather>([](const auto& a) {
    const Name found = node("GatherElements", {atleast_1d(a.self), atleast_1d(a.index)}, {{"axis", a.dim}});
    return a.index.dim() == 0 ? reshaped(found, Shape()) : found;
  }),
  rule<op_nonzero>([](const auto& a) {
    require(a.self.dim() > 0);
    return permuted(node("NonZero", {a.self != 0}, {}, DType::int64), {1, 0});
  }),

  rule<op_sum_dim_IntList>([](const auto& a, const Tensor& out) {
    return reduced("ReduceSum", a.self, out.dtype(), a.dim.value_or(Shape()), a.keepdim);
  }),
  rule<op_mean_dim>([](const auto& a, const Tensor& out) { return mean_of(a, out); }),
  rule<op_prod_dim_int>([](const auto& a, const Tensor& out) {
    return reduced("ReduceProd", a.self, out.dtype(), {a.dim}, a.keepdim);
  }),
  rule<op_amax>([](const auto& a) { return extreme("ReduceMax", a); }),
  rule<op_amin>([](const auto& a) { return extreme("ReduceMin", a); }),
  rule<op_cumsum>([](const auto& a, const Tensor& out) {
    const Name x = cast(cast(a.self, held_type(out.dtype())), wide_type(working_type(out.dtype())));
    return a.self.dim() == 0 ? x : node("CumSum", {x, Scalar(a.dim)});
  }),
  rule<op_cumprod>([](const auto& a, const Tensor& out) { return running_products(a, out.dtype()); }),
  rule<op_argmax>([](const auto& a, const Tensor& out) { return place_of_extreme("ArgMax", a, out); }),
  rule<op_argmin>([](const auto& a, const Tensor& out) { return place_of_extreme("ArgMin", a, out); }),
  rule<op_rank>([](const auto& a, const Tensor& out) {
    if (a.self.dim() == 0) return Name(zeros({}, out.dtype()));
    const Name x = working(with_nan_largest(a.self));
    return builder().add("TopK", {x, SizeList{a.count}}, {x.dtype, DType::int64},
                         {{"axis", a.dim}, {"largest", a.descending}})[1];
  }),
  // It compares each value with every bound.
  rule<op_searchsorted_Tensor>([](const auto& a) {
    const Tensor bounds = a.sorted_sequence.dim() == 1 ? a.sorted_sequence : a.sorted_sequence.unsqueeze(-2);
    const Tensor x = a.self.unsqueeze(-1);
    return sum(~(a.right || a.side == "right" ? bounds > x : bounds >= x), -1);
  }),
};

}  // namespace

std::span<const Mapping> indexing_mappings() { return kIndexing; }

}  // namespace taper::detail::onnx
