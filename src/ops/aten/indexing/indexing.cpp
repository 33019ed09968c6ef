// Reading and writing elements that tensors of indices name.
#include "backends/cpu/kernels/axis.h"
#include "backends/cpu/kernels/indexed.h"
#include "ops/support/define.h"

namespace taper::detail {
namespace {

// The same values as int64. An expanded index is converted once.
Tensor as_int64(const Tensor& index) {
  if (index.dtype() == DType::int64) return index;
  Geometry distinct(index);
  for (int64_t d = 0; d < index.dim(); ++d)
    distinct.shape[d] =
        distinct.strides[d] == 0 ? std::min<int64_t>(distinct.shape[d], 1) : distinct.shape[d];
  return dense(make_view(distinct), DType::int64);
}

cpu::IndexedDimension dimension_of(const Tensor& base, int64_t dim, bool from_end) {
  return {dim, base.shape()[dim], base.strides()[dim], from_end};
}

Tensor offsets_of(const Tensor& index, const cpu::IndexedDimension& along) {
  Tensor offsets = allocate({index.shape(), DType::int64});
  copy_into(Context(), offsets, index);
  for (int64_t& i : std::span(pointer<int64_t>(offsets), offsets.numel())) i = along.offset(i);
  return offsets;
}

void check_indices(const Tensor& index) {
  check_index(index.dtype() == DType::int64 || index.dtype() == DType::int32,
              "indices must be int64 or int32, not {}", index.dtype());
}

// A cpu::Indexed that holds its index.
struct Selection {
  Shape shape;
  Shape base_strides;
  Tensor index;  // Broadcasts to the shape. Undefined on the meta device.
  cpu::IndexedDimension along;

  cpu::Indexed in(const Tensor& base) const {
    return {shape, cpu::Operand{pointer(base), base.dtype(), base_strides}, operand(index, shape), along};
  }
};

// As gather and scatter select: along `dim` by the index, and elsewhere by position.
Selection along_dimension(const Tensor& base, int64_t dim, const Shape& shape, const Tensor& index) {
  Shape strides = base.strides();
  strides[dim] = 0;
  return {shape, strides, as_int64(index), dimension_of(base, dim, false)};
}

void check_covers(const Tensor& whole, const Tensor& index, int64_t except, const char* name) {
  check(index.numel() == 0 || std::max<int64_t>(whole.dim(), 1) == std::max<int64_t>(index.dim(), 1),
        "the index has shape {}, but {} has {}: their ranks must be equal", index.shape(), name,
        whole.shape());
  for (int64_t d = 0; index.numel() > 0 && d < index.dim(); ++d) {
    check(d == except || index.shape()[d] <= with_a_dimension(whole).shape()[d],
          "the index has shape {}, which is larger than {} of shape {}", index.shape(), name, whole.shape());
  }
}

bool is_mask(const Tensor& index) {
  return index.defined() && (index.dtype() == DType::bool_ || index.dtype() == DType::uint8);
}

// A mask stands for the indices of its true elements, in as many dimensions as it has. With `as_one` it is
// not read, and stands for one element.
TensorList without_masks(const Tensor& base, const TensorList& indices, bool as_one = false) {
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
    for (const Tensor& coordinate :
         (as_one ? index.new_empty({1, index.dim()}, DType::int64) : nonzero(index)).unbind(1))
      result.push_back(coordinate);
  }
  return result;
}

// NumPy's advanced indexing. The indexed dimensions give way to the indices' common shape: in their
// place if they are adjacent, and otherwise first.
Selection by_indices(const Tensor& base, const TensorList& indices, bool meta) {
  Selection s;
  Shape common;
  int64_t place = -1;
  for (int64_t d = 0; d < base.dim(); ++d) {
    if (d >= std::ssize(indices) || !indices[d].defined()) {
      s.shape.push_back(base.shape()[d]);
      s.base_strides.push_back(base.strides()[d]);
      continue;
    }
    check_indices(indices[d]);
    common = broadcast_shapes(common, indices[d].shape());
    place = place < 0 || place == s.shape.size() ? s.shape.size() : 0;
  }
  check_index(place >= 0, "at least one index must be given");
  for (int64_t d = 0; !meta && d < std::ssize(indices); ++d) {
    if (!indices[d].defined() || product(common) == 0) continue;
    if (s.shape.size() + 1 == base.dim()) {  // The only index needs no table of offsets.
      s.index = as_int64(indices[d]);
      s.along = dimension_of(base, d, true);
      break;
    }
    const Tensor offsets = offsets_of(indices[d], dimension_of(base, d, true));
    s.index = s.index.defined() ? s.index + offsets : offsets;
  }
  s.index = along(s.index, place, s.shape.size() + 1);
  for (int64_t d = common.size() - 1; d >= 0; --d) {
    s.shape.insert(place, common[d]);
    s.base_strides.insert(place, 0);
  }
  return s;
}

// Combines `source` into the elements of `target` that select(target) names.
template <class Select>
void write_selected(const Tensor& target, const Tensor& source, PointwiseOp combine, Select select) {
  const DType dtype = combine == PointwiseOp::identity ? target.dtype() : compute_type(target.dtype());
  check(cpu::pointwise_function(combine, compute_type(dtype)) != nullptr, "{} tensors are not supported",
        dtype);
  const Tensor base = target.to(dtype);
  const Tensor from = source.to(dtype, false, may_overlap(source, base));
  Selection s = select(base);
  if (product(s.shape) == 0) return;
  if (may_overlap(s.index, base)) s.index = s.index.clone();
  cpu::scatter(Context(), s.in(base), operand(from, s.shape), combine);
  if (!is_same(base, target)) copy_into(Context(), target, base);
}

// The coordinates of the true elements. Each block is counted first, so that threads know where to write.
Tensor places_of(const Tensor& mask) {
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
    for (int64_t row = begin * kBlock / width, column = begin * kBlock % width; n < stop; ++row, column = 0) {
      const int64_t first = n;
      for (; column < width && n < stop; ++column) {  // With no branch on the data.
        columns[n] = column;
        n += flags[row * width + column] != 0 ? 1 : 0;
      }
      for (int64_t d = last - 1, rest = row; d >= 0 && n > first; rest /= mask.shape()[d--])
        std::fill_n(pointer<int64_t>(out) + d * count + first, n - first, rest % mask.shape()[d]);
    }
  });
  return out;
}

TensorList clamped(const Tensor& base, const TensorList& indices) {
  int64_t d = -1;
  return each(indices, [&](const Tensor& index) {
    ++d;
    return index.defined() ? clamp(index, size_of(base, d) * -1, size_of(base, d) - 1) : index;
  });
}

}  // namespace

TAPER_OP(gather, "aten::gather(Tensor self, int dim, Tensor index, *, bool sparse_grad=False) -> Tensor"){
  .tags = Tag::writes_exact | Tag::disjoint | Tag::picks,
  .meta =
      [](const Args& a) {
        if (a.index.numel() > 0) check_indices(a.index);
        check_covers(a.self, a.index, wrap_dim(a.dim, a.self.dim()), "the input");
        return Spec{a.index.shape(), a.self.dtype()};
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        const Tensor result = with_a_dimension(out);
        cpu::gather(
            c, operand(result),
            along_dimension(with_a_dimension(a.self), wrap_dim(a.dim, a.self.dim()), result.shape(), a.index)
                .in(a.self));
      },
  .vjp = {Arg::self, Arg::index,
          [](const Args& a, const Back& b) { return zeros_for(a.self).scatter_add(a.dim, a.index, b.grad); }},
};

TAPER_OP(index_select, "aten::index_select(Tensor self, int dim, Tensor index) -> Tensor"){
  .tags = Tag::writes_exact | Tag::disjoint | Tag::picks,
  .meta =
      [](const Args& a) {
        check_indices(a.index);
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
        const Tensor result = with_a_dimension(out);
        Geometry index(a.index);
        while (index.shape.size() < result.dim() - dim) {
          index.shape.push_back(1);
          index.strides.push_back(0);
        }
        cpu::gather(
            c, operand(result),
            along_dimension(with_a_dimension(a.self), dim, result.shape(), make_view(index)).in(a.self));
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
        return Spec{by_indices(a.self, without_masks(a.self, a.indices), true).shape, a.self.dtype()};
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        cpu::gather(c, operand(out), by_indices(a.self, a.indices, false).in(a.self));
      },
  .ref =
      [](const Args& a) {
        const Tensor& mask = a.indices[0];
        if (a.indices.size() == 1 && mask.dim() > 1 && mask.shape() == a.self.shape() &&
            a.self.is_contiguous())
          return index(a.self.flatten(), {mask.flatten()});
        return index(a.self, without_masks(a.self, a.indices));
      },
  .vjp = {Arg::self, Arg::indices,
          [](const Args& a, const Back& b) { return index_put(zeros_for(a.self), a.indices, b.grad, true); }},
};

TAPER_OP(index_put_,
         "aten::index_put_(Tensor(a!) self, Tensor?[] indices, Tensor values, bool accumulate=False) -> "
         "Tensor(a!)"){
  .tags = Tag::picks,
  .direct =
      [](const Args& a) {
        check(a.values.dim() == 0 || a.values.dtype() == a.self.dtype(),
              "the values are {}, but the tensor holds {}", a.values.dtype(), a.self.dtype());
        const TensorList indices = without_masks(a.self, a.indices, a.meta);
        const Shape shape = by_indices(a.self, indices, true).shape;
        Tensor source = a.values.to(a.self.dtype());
        while (source.dim() > shape.size() && source.size(0) == 1) source = source.squeeze(0);
        if (!a.meta || std::ranges::none_of(a.indices, is_mask)) broadcast_strides(source, shape);
        const Write write = begin_write(a.self);
        if (!a.meta)
          write_selected(a.self, source, a.accumulate ? PointwiseOp::add : PointwiseOp::identity,
                         [&](const Tensor& base) { return by_indices(base, indices, false); });
        return a.self;
      },
};

// Every scatter: `step` merges each source value into the element that it lands on.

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
        same_dtype(a.self, a.src);
        check_covers(a.self, a.index, dim, "the input");
        check_covers(a.src, a.index, -1, "the source");
        const Write write = begin_write(a.self);
        if (a.index.numel() == 0) return a.self;
        check_indices(a.index);
        if (a.meta) return a.self;
        const Tensor index = with_a_dimension(a.index);
        const Tensor source = with_a_dimension(a.src);
        Geometry used(source);
        used.shape = index.shape();
        write_selected(with_a_dimension(a.self), make_view(used), step,
                       [&](const Tensor& base) { return along_dimension(base, dim, index.shape(), index); });
        return a.self;
      },
};

TAPER_OP(nonzero, "aten::nonzero(Tensor self) -> Tensor"){
  .tags = Tag::data_dependent,
  .direct = [](const Args& a) { return places_of(dense(a.self, DType::bool_)); },
};

TAPER_OP(nonzero_numpy, "aten::nonzero_numpy(Tensor self) -> Tensor[]"){
  .ref = [](const Args& a) { return nonzero(with_a_dimension(a.self)).unbind(1); }};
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
        const TensorList both = broadcast_tensors({with_a_dimension(a.self), a.mask});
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
        // The n-th element that is not zero lies where the count of them reaches n.
        Tensor places = searchsorted(cumsum(a.self.flatten() != 0, 0), arange(a.size) + 1).unsqueeze(1);
        const Tensor is_missing = places == numel_of(a.self);
        TensorList coordinates{places.slice(1, 0, 0)};
        for (int64_t d = a.self.dim() - 1; d >= 0; --d) {
          const Size size = max_size(size_of(a.self, d), 1);
          coordinates.insert(coordinates.begin(), remainder(places, size));
          places = div(places, size, "floor");
        }
        return masked_fill(cat(coordinates, 1), is_missing, a.fill_value);
      },
};

TAPER_OP(_unsafe_masked_index,
         "aten::_unsafe_masked_index(Tensor self, Tensor mask, Tensor?[] indices, Scalar fill) -> Tensor"){
  .ref =
      [](const Args& a) {
        // With nothing to read, every element is masked.
        SizeList sizes = sizes_of(a.self);
        for (size_t d = 0; d < std::min<size_t>(a.indices.size(), sizes.size()); ++d)
          sizes[d] = a.indices[d].defined() ? max_size(sizes[d], 1) : sizes[d];
        const Tensor source = pad_to(a.self, sizes);
        return masked_fill(index(source, clamped(source, a.indices)), ~a.mask, a.fill);
      },
};

TAPER_OP(_unsafe_masked_index_put_accumulate, "aten::_unsafe_masked_index_put_accumulate(Tensor self, Tensor mask, Tensor?[] indices, Tensor values) -> Tensor"){.ref = [](const Args& a) {
  return a.self.numel() == 0
             ? a.self.clone()
             : index_put(a.self, clamped(a.self, a.indices), masked_fill(a.values, ~a.mask, 0), true);
}};

}  // namespace taper::detail
