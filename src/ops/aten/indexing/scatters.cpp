// Scatter operators. All are refs over two kernels in indexing.cpp: combine_at_ and index_put_.
#include "ops/support/define.h"

namespace taper::detail {
namespace {

// Scatters in place, and applies `combine` to each old and new value. PointwiseOp::identity overwrites.
Tensor scatter_with(const Tensor& target, int64_t dim, const Tensor& index, const Tensor& source,
                    PointwiseOp combine) {
  return combine_at_(target, dim, index, source, static_cast<int64_t>(combine));
}

Tensor scalar_per_index(const Tensor& index, const Scalar& value, DType dtype) {
  return scalar_tensor(value, dtype).expand_as(index);
}

// Turns the 1-d index of index_add or index_copy into a scatter's index, which has the shape of `source`.
Tensor expand_index(const Tensor& target, int64_t dim, const Tensor& index, const Tensor& source) {
  check_rank(index, 0, 1, "the index");
  dim = wrap_dim(dim, target.dim());
  Shape expected = unsqueeze_if_0d(target).shape();
  expected[dim] = index.numel();
  check(unsqueeze_if_0d(source).shape() == expected, "the source must have shape {}, not {}", expected,
        source.shape());
  return broadcast_along(index, dim, source.dim()).expand_as(unsqueeze_if_0d(source));
}

// A scatter's source may be larger than its index. This pads the gradient of the used part with zeros.
Tensor pad_to_source(const Tensor& used, const Tensor& source) {
  if (used.numel() == 0) return zeros_shaped_like(source);
  return pad_to(unsqueeze_if_0d(used), sizes_of(unsqueeze_if_0d(source))).reshape(sizes_of(source));
}

// Returns the gradients of `self` and `src`.
template <class Args>
std::array<Tensor, 2> scatter_reduce_backward(const Args& a, const Back& b) {
  Tensor source = a.src;
  for (int64_t d = 0; d < std::min(source.dim(), a.index.dim()); ++d)
    source = source.slice(d, 0, size_of(a.index, d));
  const auto gathered = [&](const Tensor& t) { return t.gather(a.dim, a.index); };
  // Without include_self, an element of `self` that is scattered to plays no part in the result.
  const auto mask_overwritten = [&](const Tensor& t, int fill) {
    return a.include_self ? t : t.scatter(a.dim, a.index, fill);
  };
  // For each element of the result, counts the contributions that are marked in `self` and in the source.
  const auto count_per_target = [&](const Tensor& of_self, const Tensor& of_source) {
    return mask_overwritten(of_self.to(b.grad.dtype()), 0)
        .scatter_add(a.dim, a.index, of_source.to(b.grad.dtype()));
  };
  // Sends `grad` to each contribution, times that contribution's factor.
  const auto split_grad = [&](const Tensor& grad, const Tensor& of_self, const Tensor& of_source) {
    return std::array{mask_overwritten(grad * of_self, 0), pad_to_source(gathered(grad) * of_source, a.src)};
  };
  if (a.reduce == "sum") return split_grad(b.grad, wrap(1), wrap(1));
  if (a.reduce == "mean")
    return split_grad(b.grad / count_per_target(ones_like(a.self), ones_like(source)), wrap(1), wrap(1));
  if (a.reduce != "prod") {
    // For amax and amin, the contributions that tie share the gradient equally.
    const std::array hits{a.self == b.result, source == gathered(b.result)};
    return split_grad(b.grad / count_per_target(hits[0], hits[1]), hits[0], hits[1]);
  }
  // For prod, the derivative is the product of the other factors. That is 0 if another factor is 0, and
  // otherwise the product of all the nonzero factors, divided by this one unless it is 0 itself.
  const auto without_zeros = [](const Tensor& t) { return masked_fill(t, t == 0, 1); };
  const Tensor zeros = count_per_target(a.self == 0, source == 0);
  const auto factor = [&](const Tensor& t, const Tensor& count) {
    return (count == (t == 0)) / without_zeros(t);
  };
  const Tensor nonzero_product =
      scatter_reduce(without_zeros(a.self), a.dim, a.index, without_zeros(source), "prod", a.include_self);
  return split_grad(b.grad * nonzero_product, factor(a.self, zeros), factor(source, gathered(zeros)));
}

// Translates the `reduce` argument of scatter to that of scatter_reduce.
std::string_view scatter_reduce_name(std::string_view reduce) {
  check(reduce == "add" || reduce == "multiply", "reduce must be 'add' or 'multiply', not '{}'", reduce);
  return reduce == "add" ? "sum" : "prod";
}

// How scatter_reduce combines two values, and the value that changes nothing when combined.
struct ScatterReduction {
  PointwiseOp combine;
  Scalar identity;
};

ScatterReduction scatter_reduction(std::string_view reduce, DType dtype) {
  if (reduce == "prod") return {PointwiseOp::mul, 1};
  if (reduce == "amax") return {PointwiseOp::maximum, lowest_value(dtype)};
  if (reduce == "amin") return {PointwiseOp::minimum, highest_value(dtype)};
  check(reduce == "sum" || reduce == "mean",
        "reduce must be 'sum', 'prod', 'mean', 'amax' or 'amin', not '{}'", reduce);
  return {PointwiseOp::add, 0};
}

// Translates the `reduce` argument of segment_reduce to that of scatter_reduce. A mean is a sum that is
// divided later.
std::string_view segment_reduce_name(std::string_view reduce) {
  if (reduce == "max") return "amax";
  if (reduce == "min") return "amin";
  return reduce == "mean" ? "sum" : reduce;
}

}  // namespace

TAPER_OP(scatter__src,
         "aten::scatter_.src(Tensor(a!) self, int dim, Tensor index, Tensor src) -> Tensor(a!)"){
  .ref = [](const Args& a) { return scatter_with(a.self, a.dim, a.index, a.src, PointwiseOp::identity); }};
TAPER_OP(scatter__value,
         "aten::scatter_.value(Tensor(a!) self, int dim, Tensor index, Scalar value) -> Tensor(a!)"){
  .ref =
      [](const Args& a) {
        return a.self.scatter_(a.dim, a.index, scalar_per_index(a.index, a.value, a.self.dtype()));
      },
};

TAPER_OP(scatter_add_,
         "aten::scatter_add_(Tensor(a!) self, int dim, Tensor index, Tensor src) -> Tensor(a!)"){
  .ref = [](const Args& a) { return scatter_with(a.self, a.dim, a.index, a.src, PointwiseOp::add); }};
TAPER_OP(scatter_src, "aten::scatter.src(Tensor self, int dim, Tensor index, Tensor src) -> Tensor"){
  .ref = [](const Args& a) { return a.self.clone().scatter_(a.dim, a.index, a.src); },
  .vjp = {{Arg::self, Arg::index,
           [](const Args& a, const Back& b) { return b.grad.scatter(a.dim, a.index, 0); }},
          {Arg::src, Arg::index,
           [](const Args& a, const Back& b) { return pad_to_source(b.grad.gather(a.dim, a.index), a.src); }}},
};
TAPER_OP(scatter_value, "aten::scatter.value(Tensor self, int dim, Tensor index, Scalar value) -> Tensor"){
  .ref = [](const Args& a) { return a.self.clone().scatter_(a.dim, a.index, a.value); },
  .vjp = {Arg::self, Arg::index,
          [](const Args& a, const Back& b) { return b.grad.scatter(a.dim, a.index, 0); }},
};
TAPER_OP(scatter_add, "aten::scatter_add(Tensor self, int dim, Tensor index, Tensor src) -> Tensor"){
  .ref = [](const Args& a) { return a.self.clone().scatter_add_(a.dim, a.index, a.src); },
  .vjp = {{Arg::self, kNothing, [](const Args&, const Back& b) { return b.grad; }},
          {Arg::src, Arg::index,
           [](const Args& a, const Back& b) { return pad_to_source(b.grad.gather(a.dim, a.index), a.src); }}},
};
TAPER_OP(index_copy_,
         "aten::index_copy_(Tensor(a!) self, int dim, Tensor index, Tensor source) -> Tensor(a!)"){
  .ref =
      [](const Args& a) {
        return a.self.scatter_(a.dim, expand_index(a.self, a.dim, a.index, a.source), a.source);
      },
};

TAPER_OP(index_add_,
         "aten::index_add_(Tensor(a!) self, int dim, Tensor index, Tensor source, *, Scalar alpha=1) -> "
         "Tensor(a!)"){
  .ref =
      [](const Args& a) {
        return a.self.scatter_add_(
            a.dim, expand_index(a.self, a.dim, a.index, a.source),
            is_constant(a.alpha, 1) ? a.source : a.source * scalar_tensor(a.alpha, a.source.dtype()));
      },
};

TAPER_OP(index_copy, "aten::index_copy(Tensor self, int dim, Tensor index, Tensor source) -> Tensor"){
  .tags = Tag::autocast_promote,
  .ref = [](const Args& a) { return a.self.clone().index_copy_(a.dim, a.index, a.source); },
  .vjp = {{Arg::self, Arg::index,
           [](const Args& a, const Back& b) { return b.grad.index_fill(a.dim, a.index, 0); }},
          {Arg::source, Arg::index,
           [](const Args& a, const Back& b) {
             return b.grad.index_select(a.dim, a.index).reshape(sizes_of(a.source));
           }}},
};
TAPER_OP(index_add,
         "aten::index_add(Tensor self, int dim, Tensor index, Tensor source, *, Scalar alpha=1) -> Tensor"){
  .ref = [](const Args& a) { return a.self.clone().index_add_(a.dim, a.index, a.source, a.alpha); },
  .vjp = {{Arg::self, kNothing, [](const Args&, const Back& b) { return b.grad; }},
          {Arg::source, Arg::index,
           [](const Args& a, const Back& b) {
             const Tensor gathered = scale_by(b.grad.index_select(a.dim, a.index), conjugate(a.alpha));
             return a.source.dim() == 0 ? gathered.reshape({}) : gathered;
           }}},
};

TAPER_OP(index_fill_int_Scalar,
         "aten::index_fill.int_Scalar(Tensor self, int dim, Tensor index, Scalar value) -> Tensor"){
  .ref =
      [](const Args& a) {
        check_rank(a.index, 0, 1, "the index");
        Tensor result = a.self.clone();
        index_put_(unsqueeze_if_0d(result).transpose(0, a.dim), {a.index},
                   scalar_tensor(a.value, result.dtype()));
        return result;
      },
  .vjp = {Arg::self, Arg::index,
          [](const Args& a, const Back& b) { return b.grad.index_fill(a.dim, a.index, 0); }},
};

TAPER_OP(scatter_reduce_two,
         "aten::scatter_reduce.two(Tensor self, int dim, Tensor index, Tensor src, str reduce, *, bool "
         "include_self=True) -> Tensor"){
  .ref =
      [](const Args& a) {
        const DType dtype = a.self.dtype();
        const auto [combine, identity] = scatter_reduction(a.reduce, dtype);
        const Tensor start = a.include_self ? a.self.clone() : a.self.scatter(a.dim, a.index, identity);
        Tensor result = scatter_with(start, a.dim, a.index, a.src, combine);
        if (a.reduce != "mean") return result;
        const Tensor own_count = full_like(a.self, a.include_self ? 1 : 0, DType::int64);
        const Tensor counts =
            clamp_min(own_count.scatter_add_(a.dim, a.index, scalar_per_index(a.index, 1, DType::int64)), 1);
        return (is_integral(dtype) ? floor_divide(result, counts) : result / counts).to(dtype);
      },
  .vjp = {Arg::self | Arg::src, Arg::self | Arg::index | Arg::src | kResult,
          [](const Args& a, const Back& b) { return scatter_reduce_backward(a, b); }},
};

TAPER_OP(masked_scatter, "aten::masked_scatter(Tensor self, Tensor mask, Tensor source) -> Tensor"){
  .ref =
      [](const Args& a) {
        check(a.mask.dtype() == DType::bool_, "the mask must be bool, not {}", a.mask.dtype());
        check_same_dtype(a.self, a.source);
        const Tensor mask = broadcast_tensors({a.self, a.mask})[1];
        // The running count of true elements is a 1-based index into the source, so pad the source at the
        // front.
        const Tensor padded = cat({a.source.new_zeros({1}), a.source.flatten()});
        return where(mask, padded.index_select(0, cumsum(mask.flatten(), 0)).view_as(mask), a.self);
      },
};

TAPER_OP(scatter_reduce,
         "aten::scatter.reduce(Tensor self, int dim, Tensor index, Tensor src, *, str reduce) -> Tensor"){
  .ref =
      [](const Args& a) {
        return scatter_reduce(a.self, a.dim, a.index, a.src, scatter_reduce_name(a.reduce));
      },
};
TAPER_OP(scatter_value_reduce,
         "aten::scatter.value_reduce(Tensor self, int dim, Tensor index, Scalar value, *, str reduce) -> "
         "Tensor"){
  .ref =
      [](const Args& a) {
        return scatter_reduce(a.self, a.dim, a.index, scalar_per_index(a.index, a.value, a.self.dtype()),
                              scatter_reduce_name(a.reduce));
      },
};

TAPER_OP(index_reduce,
         "aten::index_reduce(Tensor self, int dim, Tensor index, Tensor source, str reduce, *, bool "
         "include_self=True) -> Tensor"){
  .ref =
      [](const Args& a) {
        check(a.reduce != "sum", "reduce must be 'prod', 'mean', 'amax' or 'amin'. For a sum, use index_add");
        return scatter_reduce(a.self, a.dim, expand_index(a.self, a.dim, a.index, a.source),
                              unsqueeze_if_0d(a.source), a.reduce, a.include_self);
      },
};

TAPER_OP(index_fill_int_Tensor,
         "aten::index_fill.int_Tensor(Tensor self, int dim, Tensor index, Tensor value) -> Tensor"){
  .ref =
      [](const Args& a) {
        check_rank(a.value, 0, 0, "the value");
        return where(zeros_like(a.self, DType::bool_).index_fill(a.dim, a.index, true),
                     a.value.to(a.self.dtype()), a.self);
      },
};

TAPER_OP(put, "aten::put(Tensor self, Tensor index, Tensor source, bool accumulate=False) -> Tensor"){
  .ref =
      [](const Args& a) {
        check_same_dtype(a.self, a.source);
        check(a.index.dtype() == DType::int64 && a.index.numel() == a.source.numel(),
              "expected an int64 index for each of the {} values", a.source.numel());
        return index_put(a.self.flatten(), {a.index.flatten()}, a.source.flatten(), a.accumulate)
            .reshape_as(a.self);
      },
};

TAPER_OP(segment_reduce,
         "aten::segment_reduce(Tensor data, str reduce, *, Tensor? lengths=None, Tensor? indices=None, "
         "Tensor? offsets=None, int axis=0, bool unsafe=False, Scalar? initial=None) -> Tensor"){
  .tags = Tag::widen_half,
  .ref =
      [](const Args& a) {
        check_floating(a.data);
        check(!a.indices.defined() && a.lengths.defined() != a.offsets.defined(),
              "segments are given by lengths or else by offsets");
        const int64_t axis = wrap_dim(a.axis, a.data.dim());
        check_rank(a.lengths.defined() ? a.lengths : a.offsets, axis + 1, axis + 1, "the lengths or offsets");
        const Tensor bounds =
            (a.lengths.defined() ? constant_pad_nd(cumsum(a.lengths, -1), {1, 0}) : a.offsets)
                .to(DType::int64);
        const Tensor lengths = diff(bounds);
        SizeList sizes = sizes_of(a.data);
        if (a.lengths.defined() && !a.unsafe)
          _assert_async(all(lengths >= 0) & all(bounds.select(-1, -1) == sizes[axis]),
                        "the lengths must not be negative, and must add up to the data's");
        // Elements before the first segment or after the last go to two spare segments, which are dropped
        // below.
        const Tensor segment =
            searchsorted(bounds, arange(sizes[axis]).expand(sizes.slice(0, axis + 1)), false, true);
        sizes[axis] = size_of(lengths, -1) + 2;
        const std::string_view how = segment_reduce_name(a.reduce);
        const Scalar initial = a.initial.value_or(scatter_reduction(how, a.data.dtype()).identity);
        const Tensor index = broadcast_along(segment, axis, a.data.dim()).expand_as(a.data);
        Tensor result = a.data.new_full(sizes, initial)
                            .scatter_reduce(axis, index, a.data, how)
                            .slice(axis, 1, -1)
                            .contiguous();
        if (a.reduce != "mean") return result;
        return result / broadcast_along(a.initial ? clamp_min(lengths, 1) : lengths, axis, a.data.dim());
      },
};

}  // namespace taper::detail
