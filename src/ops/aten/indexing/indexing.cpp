// Reading and writing the elements that index tensors select.
#include "backends/cpu/kernels/axis.h"
#include "backends/cpu/kernels/indexed.h"
#include "ops/support/define.h"

namespace taper::detail {
namespace {

// Converts an index to int64. A broadcast dimension shrinks to size 1, so that each value is converted only
// once.
Tensor as_int64(const Tensor& index) {
  if (index.dtype() == DType::int64) return index;
  Geometry distinct(index);
  for (int64_t d = 0; d < index.dim(); ++d) {
    if (distinct.strides[d] == 0) distinct.shape[d] = std::min<int64_t>(distinct.shape[d], 1);
  }
  return as_dense(make_view(distinct), DType::int64);
}

// With `from_end`, a negative index counts from the end. Otherwise it is an error.
cpu::IndexedDimension indexed_dimension(const Tensor& base, int64_t dim, bool from_end) {
  return {dim, base.shape()[dim], base.strides()[dim], from_end};
}

// Checks each index, and turns it into an offset in elements.
Tensor element_offsets(const Tensor& index, const cpu::IndexedDimension& dimension) {
  Tensor offsets = allocate({index.shape(), DType::int64});
  copy_into(Context(), offsets, index);
  for (int64_t& i : std::span(pointer<int64_t>(offsets), offsets.numel())) i = dimension.offset(i);
  return offsets;
}

void check_index_dtype(const Tensor& index) {
  check_index(index.dtype() == DType::int64 || index.dtype() == DType::int32,
              "indices must be int64 or int32, not {}", index.dtype());
}

// Which elements of a base tensor an indexing operator selects. It is a cpu::Indexed that owns its index.
struct IndexedElements {
  Shape shape;         // The shape of the selection.
  Shape base_strides;  // The base's stride for each dimension of the selection, or 0 where the index decides.
  Tensor index;        // Broadcasts to `shape`. It is undefined on the meta device.
  cpu::IndexedDimension dimension;  // How an index becomes an offset.

  cpu::Indexed in(const Tensor& base) const {
    return {shape, cpu::Operand{pointer(base), base.dtype(), base_strides}, operand(index, shape), dimension};
  }
};

// The selection of gather and scatter: by the index along `dim`, and by position along the other dimensions.
IndexedElements select_along_dim(const Tensor& base, int64_t dim, const Shape& shape, const Tensor& index) {
  Shape strides = base.strides();
  strides[dim] = 0;
  return {shape, strides, as_int64(index), indexed_dimension(base, dim, false)};
}

// Checks that the index of a gather or scatter has the rank of `whole`, and is no larger except along
// `except`.
void check_index_fits(const Tensor& whole, const Tensor& index, int64_t except, const char* name) {
  check(index.numel() == 0 || std::max<int64_t>(whole.dim(), 1) == std::max<int64_t>(index.dim(), 1),
        "the index has shape {}, but {} has {}: their ranks must be equal", index.shape(), name,
        whole.shape());
  for (int64_t d = 0; index.numel() > 0 && d < index.dim(); ++d) {
    check(d == except || index.shape()[d] <= unsqueeze_if_0d(whole).shape()[d],
          "the index has shape {}, which is larger than {} of shape {}", index.shape(), name, whole.shape());
  }
}

bool is_mask(const Tensor& index) {
  return index.defined() && (index.dtype() == DType::bool_ || index.dtype() == DType::uint8);
}

// Replaces each mask with the indices of its true elements, one index tensor for each of the mask's
// dimensions. In a `shapes_only_call` a mask has no data, and is taken to have one true element.
TensorList expand_masks(const Tensor& base, const TensorList& indices, bool shapes_only_call = false) {
  TensorList result;
  for (const Tensor& index : indices) {
    const auto dim = static_cast<int64_t>(result.size());
    check_index(dim + (is_mask(index) ? index.dim() : 1) <= base.dim(),
                "there are too many indices for shape {}", base.shape());
    if (!is_mask(index)) {
      result.push_back(index);
      continue;
    }
    check_index(index.dim() > 0 && index.shape() == base.shape().slice(dim, dim + index.dim()),
                "a mask of shape {} does not match shape {} at dimension {}", index.shape(), base.shape(),
                dim);
    const Tensor coordinates =
        shapes_only_call ? index.new_empty({1, index.dim()}, DType::int64) : nonzero(index);
    for (const Tensor& coordinate : coordinates.unbind(1)) result.push_back(coordinate);
  }
  return result;
}

// NumPy's advanced indexing. The indices broadcast to a common shape, which replaces the indexed dimensions.
// It stands where they stood if they are adjacent, and otherwise at the front.
IndexedElements select_by_indices(const Tensor& base, const TensorList& indices, bool meta) {
  IndexedElements s;
  Shape common;
  int64_t insert_at = -1;
  for (int64_t d = 0; d < base.dim(); ++d) {
    if (d >= std::ssize(indices) || !indices[d].defined()) {
      s.shape.push_back(base.shape()[d]);
      s.base_strides.push_back(base.strides()[d]);
      continue;
    }
    check_index_dtype(indices[d]);
    common = broadcast_shapes(common, indices[d].shape());
    insert_at = insert_at < 0 || insert_at == s.shape.size() ? s.shape.size() : 0;
  }
  check_index(insert_at >= 0, "at least one index must be given");
  // Several indices are merged into one tensor of offsets.
  for (int64_t d = 0; !meta && d < std::ssize(indices); ++d) {
    if (!indices[d].defined() || product(common) == 0) continue;
    if (s.shape.size() + 1 == base.dim()) {  // A single index is used as it is.
      s.index = as_int64(indices[d]);
      s.dimension = indexed_dimension(base, d, true);
      break;
    }
    const Tensor offsets = element_offsets(indices[d], indexed_dimension(base, d, true));
    s.index = s.index.defined() ? s.index + offsets : offsets;
  }
  s.index = broadcast_along(s.index, insert_at, s.shape.size() + 1);
  for (int64_t d = common.size() - 1; d >= 0; --d) {
    s.shape.insert(insert_at, common[d]);
    s.base_strides.insert(insert_at, 0);
  }
  return s;
}

// Combines `source` into the elements of `target` that select(target) returns. Arithmetic is done on a copy
// in the compute type if `target` has another dtype. A source or an index that overlaps the target is copied
// first.
template <class Select>
void write_selected(const Tensor& target, const Tensor& source, PointwiseOp combine, Select select) {
  const DType dtype = combine == PointwiseOp::identity ? target.dtype() : compute_type(target.dtype());
  check(cpu::pointwise_function(combine, compute_type(dtype)) != nullptr, "{} tensors are not supported",
        dtype);
  const Tensor base = target.to(dtype);
  const Tensor from = source.to(dtype, false, may_overlap(source, base));
  IndexedElements s = select(base);
  if (product(s.shape) == 0) return;
  if (may_overlap(s.index, base)) s.index = s.index.clone();
  cpu::scatter(Context(), s.in(base), operand(from, s.shape), combine);
  if (!is_same(base, target)) copy_into(Context(), target, base);
}

// The coordinates of a contiguous mask's true elements, as a column-major [count, rank] matrix. The true
// elements of each block are counted first, so that every thread knows where to write.
Tensor nonzero_coordinates(const Tensor& mask) {
  constexpr int64_t kBlock = 1 << 14;
  const auto* flags = pointer<uint8_t>(mask);
  const int64_t blocks = ceil_div(mask.numel(), kBlock);
  Shape starts{0};
  for (int64_t i = 0; i < mask.numel(); i += kBlock)
    starts.push_back(starts.back() + cpu::count_flags(flags + i, std::min(kBlock, mask.numel() - i)));
  const int64_t count = starts.back();
  Tensor out = allocate({{count, mask.dim()}, DType::int64, {1, std::max<int64_t>(count, 1)}});
  if (out.numel() == 0) return out;
  const int64_t last = mask.dim() - 1;
  const int64_t width = mask.shape()[last];
  Context().parallel_for(blocks, kBlock, [&](int64_t begin, int64_t end) {
    auto* columns = pointer<int64_t>(out) + last * count;
    const int64_t stop = starts[end];
    int64_t n = starts[begin];
    int64_t column = begin * kBlock % width;
    for (int64_t row = begin * kBlock / width; n < stop; ++row) {
      const int64_t first = n;
      // Always store the column, and keep it only if the flag is set. That avoids an unpredictable branch.
      for (; column < width && n < stop; ++column) {
        columns[n] = column;
        n += flags[row * width + column] != 0 ? 1 : 0;
      }
      column = 0;
      // All the elements of one row share their other coordinates.
      int64_t rest = row;
      for (int64_t d = last - 1; d >= 0 && n > first; --d) {
        std::fill_n(pointer<int64_t>(out) + d * count + first, n - first, rest % mask.shape()[d]);
        rest /= mask.shape()[d];
      }
    }
  });
  return out;
}

// Clamps each index into range. The masked operators may hold any value where the mask is false.
TensorList clamp_indices(const Tensor& base, const TensorList& indices) {
  int64_t d = -1;
  return map_tensors(indices, [&](const Tensor& index) {
    ++d;
    return index.defined() ? clamp(index, size_of(base, d) * -1, size_of(base, d) - 1) : index;
  });
}

}  // namespace

TAPER_OP(gather, "aten::gather(Tensor self, int dim, Tensor index, *, bool sparse_grad=False) -> Tensor"){
  .tags = Tag::writes_exact | Tag::disjoint | Tag::picks,
  .meta =
      [](const Args& a) {
        if (a.index.numel() > 0) check_index_dtype(a.index);
        check_index_fits(a.self, a.index, wrap_dim(a.dim, a.self.dim()), "the input");
        return Spec{a.index.shape(), a.self.dtype()};
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        const Tensor result = unsqueeze_if_0d(out);
        cpu::gather(
            c, operand(result),
            select_along_dim(unsqueeze_if_0d(a.self), wrap_dim(a.dim, a.self.dim()), result.shape(), a.index)
                .in(a.self));
      },
  .vjp = {Arg::self, Arg::index,
          [](const Args& a, const Back& b) {
            return zeros_shaped_like(a.self).scatter_add(a.dim, a.index, b.grad);
          }},
};

TAPER_OP(index_select, "aten::index_select(Tensor self, int dim, Tensor index) -> Tensor"){
  .tags = Tag::writes_exact | Tag::disjoint | Tag::picks,
  .meta =
      [](const Args& a) {
        check_index_dtype(a.index);
        check_rank(a.index, 0, 1, "the index");
        const int64_t dim = wrap_dim(a.dim, a.self.dim());
        check_index(a.self.dim() > 0 || a.index.numel() == 1,
                    "a tensor with no dimensions takes one index, not {}", a.index.numel());
        Shape shape = a.self.shape();
        if (a.self.dim() > 0) shape[dim] = a.index.numel();
        return Spec{shape, a.self.dtype()};
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        const int64_t dim = wrap_dim(a.dim, out.dim());
        const Tensor result = unsqueeze_if_0d(out);
        // Broadcast the index along the dimensions after `dim`, which makes this a gather.
        Geometry index(a.index);
        while (index.shape.size() < result.dim() - dim) {
          index.shape.push_back(1);
          index.strides.push_back(0);
        }
        cpu::gather(
            c, operand(result),
            select_along_dim(unsqueeze_if_0d(a.self), dim, result.shape(), make_view(index)).in(a.self));
      },
  .vjp = {Arg::self, Arg::index,
          [](const Args& a, const Back& b) {
            return index_select_backward(b.grad, sizes_of(a.self), a.dim, a.index);
          }},
};

TAPER_OP(index_Tensor, "aten::index.Tensor(Tensor self, Tensor?[] indices) -> Tensor"){
  .tags = Tag::picks,
  .accepts = [](const Args& a) { return std::ranges::none_of(a.indices, is_mask); },
  .meta =
      [](const Args& a) {
        return Spec{select_by_indices(a.self, expand_masks(a.self, a.indices), true).shape, a.self.dtype()};
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        cpu::gather(c, operand(out), select_by_indices(a.self, a.indices, false).in(a.self));
      },
  .ref =
      [](const Args& a) {
        // The ref takes the calls with masks. A mask over the whole tensor needs only one index if both are
        // flattened.
        const Tensor& mask = a.indices[0];
        if (a.indices.size() == 1 && mask.dim() > 1 && mask.shape() == a.self.shape() &&
            a.self.is_contiguous())
          return index(a.self.flatten(), {mask.flatten()});
        return index(a.self, expand_masks(a.self, a.indices));
      },
  .vjp = {Arg::self, Arg::indices,
          [](const Args& a, const Back& b) {
            return index_put(zeros_shaped_like(a.self), a.indices, b.grad, true);
          }},
};

TAPER_OP(index_put_,
         "aten::index_put_(Tensor(a!) self, Tensor?[] indices, Tensor values, bool accumulate=False) -> "
         "Tensor(a!)"){
  .tags = Tag::picks,
  .direct =
      [](const Args& a) {
        check(a.values.dim() == 0 || a.values.dtype() == a.self.dtype(),
              "the values are {}, but the tensor holds {}", a.values.dtype(), a.self.dtype());
        const TensorList indices = expand_masks(a.self, a.indices, a.meta);
        const Shape shape = select_by_indices(a.self, indices, true).shape;
        Tensor source = a.values.to(a.self.dtype());
        while (source.dim() > shape.size() && source.size(0) == 1) source = source.squeeze(0);
        // Check that the values broadcast, unless the shape depends on a mask that has no data.
        if (!a.meta || std::ranges::none_of(a.indices, is_mask)) broadcast_strides(source, shape);
        const Write write = begin_write(a.self);
        if (!a.meta)
          write_selected(a.self, source, a.accumulate ? PointwiseOp::add : PointwiseOp::identity,
                         [&](const Tensor& base) { return select_by_indices(base, indices, false); });
        return a.self;
      },
};

// The kernel of the scatter operators. `step` is the PointwiseOp that merges a source value into its target
// element.
TAPER_OP(combine_at_,
         "taper::combine_at_(Tensor(a!) self, int dim, Tensor index, Tensor src, int step) -> Tensor(a!)"){
  .tags = Tag::picks,
  .direct =
      [](const Args& a) {
        const int64_t dim = wrap_dim(a.dim, a.self.dim());
        const auto step = static_cast<PointwiseOp>(a.step);
        check(step == PointwiseOp::identity || step == PointwiseOp::add || step == PointwiseOp::mul ||
                  step == PointwiseOp::maximum || step == PointwiseOp::minimum,
              "step {} cannot combine values", a.step);
        check_same_dtype(a.self, a.src);
        check_index_fits(a.self, a.index, dim, "the input");
        check_index_fits(a.src, a.index, -1, "the source");
        const Write write = begin_write(a.self);
        if (a.index.numel() == 0) return a.self;
        check_index_dtype(a.index);
        if (a.meta) return a.self;
        const Tensor index = unsqueeze_if_0d(a.index);
        const Tensor source = unsqueeze_if_0d(a.src);
        Geometry used(source);
        used.shape = index.shape();
        write_selected(unsqueeze_if_0d(a.self), make_view(used), step,
                       [&](const Tensor& base) { return select_along_dim(base, dim, index.shape(), index); });
        return a.self;
      },
};

TAPER_OP(nonzero, "aten::nonzero(Tensor self) -> Tensor"){
  .tags = Tag::data_dependent,
  .direct = [](const Args& a) { return nonzero_coordinates(as_dense(a.self, DType::bool_)); },
};

TAPER_OP(nonzero_numpy, "aten::nonzero_numpy(Tensor self) -> Tensor[]"){
  .ref = [](const Args& a) { return nonzero(unsqueeze_if_0d(a.self)).unbind(1); }};
TAPER_OP(where, "aten::where(Tensor condition) -> Tensor[]"){
  .ref = [](const Args& a) { return nonzero_numpy(a.condition); }};
TAPER_OP(argwhere, "aten::argwhere(Tensor self) -> Tensor"){
  .ref = [](const Args& a) { return nonzero(a.self); }};
TAPER_OP(_unsafe_index_Tensor, "aten::_unsafe_index.Tensor(Tensor self, Tensor?[] indices) -> Tensor"){
  .ref = [](const Args& a) { return index(a.self, a.indices); }};
TAPER_OP(index_put,
         "aten::index_put(Tensor self, Tensor?[] indices, Tensor values, bool accumulate=False) -> Tensor"){
  .ref = [](const Args& a) { return index_put_(a.self.clone(), a.indices, a.values, a.accumulate); },
  .vjp = {{Arg::self, Arg::indices,
           [](const Args& a, const Back& b) {
             return a.accumulate ? b.grad : index_put(b.grad, a.indices, b.grad.new_zeros({}));
           }},
          {Arg::values, Arg::indices,
           [](const Args& a, const Back& b) {
             Tensor picked = index(b.grad, a.indices);
             while (picked.dim() < a.values.dim()) picked = picked.unsqueeze(0);
             return sum_to(picked, a.values);
           }}},
};
TAPER_OP(take, "aten::take(Tensor self, Tensor index) -> Tensor"){
  .tags = Tag::disjoint, .ref = [](const Args& a) { return index(a.self.flatten(), {a.index}); }};
TAPER_OP(take_along_dim, "aten::take_along_dim(Tensor self, Tensor indices, int? dim=None) -> Tensor"){
  .ref =
      [](const Args& a) {
        if (!a.dim) return a.self.flatten().gather(0, a.indices.flatten());
        const int64_t dim = wrap_dim(*a.dim, a.self.dim());
        check_rank(a.indices, a.self.dim(), a.self.dim(), "the indices");
        // Broadcast the two tensors along every dimension but `dim`.
        SizeList sizes =
            sizes_of(broadcast_tensors({a.self.slice(dim, 0, 0), a.indices.slice(dim, 0, 0)})[0]);
        sizes[dim] = -1;
        return a.self.expand(sizes).gather(
            dim, where(a.indices < 0, a.indices + size_of(a.self, dim), a.indices).expand(sizes));
      },
};

TAPER_OP(masked_select, "aten::masked_select(Tensor self, Tensor mask) -> Tensor"){
  .tags = Tag::disjoint,
  .ref =
      [](const Args& a) {
        check(a.mask.dtype() == DType::bool_, "the mask must be bool, not {}", a.mask.dtype());
        const TensorList both = broadcast_tensors({unsqueeze_if_0d(a.self), a.mask});
        return index(both[0], {both[1]});
      },
};

TAPER_OP(_unsafe_index_put,
         "aten::_unsafe_index_put(Tensor self, Tensor?[] indices, Tensor values, bool accumulate=False) -> "
         "Tensor"){.ref = [](const Args& a) { return index_put(a.self, a.indices, a.values, a.accumulate); }};

TAPER_OP(nonzero_static, "aten::nonzero_static(Tensor self, *, SymInt size, int fill_value=-1) -> Tensor"){
  .tags = Tag::no_gradient,
  .ref =
      [](const Args& a) {
        check(a.size.example_() >= 0, "the size is negative: {}", a.size.example_());
        // The n-th nonzero element is where the running count of nonzero elements first reaches n.
        Tensor positions = searchsorted(cumsum(a.self.flatten() != 0, 0), arange(a.size) + 1).unsqueeze(1);
        const Tensor is_missing = positions == numel_of(a.self);
        TensorList coordinates{positions.slice(1, 0, 0)};
        for (int64_t d = a.self.dim() - 1; d >= 0; --d) {
          const Size size = max_size(size_of(a.self, d), 1);
          coordinates.insert(coordinates.begin(), remainder(positions, size));
          positions = div(positions, size, "floor");
        }
        return masked_fill(cat(coordinates, 1), is_missing, a.fill_value);
      },
};

TAPER_OP(_unsafe_masked_index,
         "aten::_unsafe_masked_index(Tensor self, Tensor mask, Tensor?[] indices, Scalar fill) -> Tensor"){
  .ref =
      [](const Args& a) {
        // If an indexed dimension is empty, every element is masked. Pad it so that there is something to
        // read.
        SizeList sizes = sizes_of(a.self);
        for (size_t d = 0; d < std::min<size_t>(a.indices.size(), sizes.size()); ++d) {
          if (a.indices[d].defined()) sizes[d] = max_size(sizes[d], 1);
        }
        const Tensor source = pad_to(a.self, sizes);
        return masked_fill(index(source, clamp_indices(source, a.indices)), ~a.mask, a.fill);
      },
};

TAPER_OP(_unsafe_masked_index_put_accumulate,
         "aten::_unsafe_masked_index_put_accumulate(Tensor self, Tensor mask, Tensor?[] indices, Tensor "
         "values) -> Tensor"){
  .ref =
      [](const Args& a) {
        if (a.self.numel() == 0) return a.self.clone();
        return index_put(a.self, clamp_indices(a.self, a.indices), masked_fill(a.values, ~a.mask, 0), true);
      },
};

}  // namespace taper::detail
