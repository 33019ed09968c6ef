// Reading and writing elements that tensors of indices name.
#include "ops/define.h"

namespace taper::detail {
namespace {

// Checks each index against `size`, and scales it to an offset in elements.
Tensor offsets_of(const Tensor& index, int64_t dim, int64_t size, int64_t stride, bool from_end) {
  Geometry distinct(index);  // An expanded index is checked once.
  for (int64_t d = 0; d < index.dim(); ++d)
    distinct.shape[d] =
        distinct.strides[d] == 0 ? std::min<int64_t>(distinct.shape[d], 1) : distinct.shape[d];
  Tensor offsets = allocate({distinct.shape, DType::int64});
  copy_into(Context(), offsets, make_view(distinct));
  for (int64_t& i : std::span(pointer<int64_t>(offsets), offsets.numel())) {
    check_index(i < size && i >= (from_end ? -size : 0),
                "index {} is out of range for dimension {} of size {}", i, dim, size);
    i = (i < 0 ? i + size : i) * stride;
  }
  return offsets;
}

void check_indices(const Tensor& index) {
  check_index(index.dtype() == DType::int64 || index.dtype() == DType::int32,
              "indices must be int64 or int32, not {}", index.dtype());
}

// The elements base[i + offsets[i]] for every i in `shape`.
struct Selection {
  Shape shape;
  Shape base_strides;
  Tensor offsets;  // Broadcasts to the shape. Undefined on the meta device.

  void read(const Context& c, const Tensor& base, const Tensor& out) const {
    cpu::gather(c, shape, operand(out), {pointer(base), base.dtype(), base_strides}, operand(offsets, shape));
  }
};

// As gather and scatter select: along `dim` by the index, and elsewhere by position.
Selection along_dimension(const Tensor& base, int64_t dim, const Tensor& index) {
  Shape strides = base.strides();
  const int64_t stride = std::exchange(strides[dim], 0);
  return {index.shape(), strides, offsets_of(index, dim, base.shape()[dim], stride, false)};
}

// An embedding's lookup, which needs no table of offsets.
void select_rows(const Context& c, const Tensor& table, const Tensor& index, const Tensor& out) {
  const int64_t step = index.dim() == 0 ? 0 : index.stride(0);
  const DType dtype = out.dtype();
  const int64_t rows = table.size(0);
  const int64_t width = out.size(1);
  const int64_t size = itemsize(dtype);
  const int64_t* indices = pointer<int64_t>(index);
  const Shape& strides = table.strides();
  c.parallel_for(out.size(0), width, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t row = indices[i * step];
      check_index(row >= 0 && row < rows, "index {} is out of range for dimension 0 of size {}", row, rows);
      cpu::convert({pointer(out) + i * width * size, dtype},
                   {pointer(table) + row * strides[0] * size, dtype, strides[1]}, width);
    }
  });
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

// A mask stands for the indices of its true elements, in as many dimensions as it has.
TensorList without_masks(const Tensor& base, const TensorList& indices) {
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
    for (const Tensor& coordinate : nonzero(index).unbind(1)) result.push_back(coordinate);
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
    const Tensor offsets = offsets_of(indices[d], d, base.shape()[d], base.strides()[d], true);
    s.offsets = s.offsets.defined() ? s.offsets + offsets : offsets;
  }
  s.offsets = along(s.offsets, place, s.shape.size() + 1);
  for (int64_t d = common.size() - 1; d >= 0; --d) {
    s.shape.insert(place, common[d]);
    s.base_strides.insert(place, 0);
  }
  return s;
}

// Combines `source` into the elements of `target` that select(target) names.
template <class Select>
void write_selected(const Tensor& target, const Tensor& source, Step combine, Select select) {
  const DType dtype = combine == Step::identity ? target.dtype() : compute_type(target.dtype());
  check(cpu::step_function(combine, compute_type(dtype)) != nullptr, "{} tensors are not supported", dtype);
  const Tensor base = target.to(dtype);
  const Tensor from = source.to(dtype, false, may_overlap(source, base));
  const Selection s = select(base);
  if (product(s.shape) == 0) return;
  cpu::scatter(s.shape, operand(from, s.shape), {pointer(base), dtype, s.base_strides},
               operand(s.offsets, s.shape), combine);
  if (!is_same(base, target)) copy_into(Context(), target, base);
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
  .tags = Tag::disjoint,
  .meta =
      [](const Args& a) {
        if (a.index.numel() > 0) check_indices(a.index);
        check_covers(a.self, a.index, wrap_dim(a.dim, a.self.dim()), "the input");
        return Spec{a.index.shape(), a.self.dtype()};
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        along_dimension(with_a_dimension(a.self), wrap_dim(a.dim, a.self.dim()), with_a_dimension(a.index))
            .read(c, a.self, with_a_dimension(out));
      },
  .vjp = {Arg::self, Arg::index,
          [](const Args& a, const Back& b) { return zeros_for(a.self).scatter_add(a.dim, a.index, b.grad); }},
};

TAPER_OP(index_select, "aten::index_select(Tensor self, int dim, Tensor index) -> Tensor"){
  .tags = Tag::disjoint,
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
        if (out.dim() == 2 && dim == 0 && a.index.dtype() == DType::int64)
          return select_rows(c, a.self, a.index, out);
        const Tensor result = with_a_dimension(out);
        along_dimension(with_a_dimension(a.self), dim, along(a.index, dim, result.dim()).expand_as(result))
            .read(c, a.self, result);
      },
  .vjp = {Arg::self, Arg::index,
          [](const Args& a, const Back& b) {
            return index_select_backward(b.grad, sizes_of(a.self), a.dim, a.index);
          }},
};

TAPER_OP(index_Tensor, "aten::index.Tensor(Tensor self, Tensor?[] indices) -> Tensor"){
  .accepts = [](const Args& a) { return std::ranges::none_of(a.indices, is_mask); },
  .meta =
      [](const Args& a) {
        return Spec{by_indices(a.self, without_masks(a.self, a.indices), true).shape, a.self.dtype()};
      },
  .cpu = [](const Context& c, const Args& a,
            const Tensor& out) { by_indices(a.self, a.indices, false).read(c, a.self, out); },
  .ref =
      [](const Args& a) {
        const TensorList indices = without_masks(a.self, a.indices);
        return index(a.self, indices);
      },
  .vjp = {Arg::self, Arg::indices,
          [](const Args& a, const Back& b) { return index_put(zeros_for(a.self), a.indices, b.grad, true); }},
};

TAPER_OP(index_put_,
         "aten::index_put_(Tensor(a!) self, Tensor?[] indices, Tensor values, bool accumulate=False) -> "
         "Tensor(a!)"){
  .direct =
      [](const Args& a) {
        check(a.values.dim() == 0 || a.values.dtype() == a.self.dtype(),
              "the values are {}, but the tensor holds {}", a.values.dtype(), a.self.dtype());
        const TensorList indices = without_masks(a.self, a.indices);
        const Shape shape = by_indices(a.self, indices, true).shape;
        Tensor source = a.values.to(a.self.dtype());
        while (source.dim() > shape.size() && source.size(0) == 1) source = source.squeeze(0);
        broadcast_strides(source, shape);
        begin_write(a.self);
        if (!a.meta)
          write_selected(a.self, source, a.accumulate ? Step::add : Step::identity,
                         [&](const Tensor& base) { return by_indices(base, indices, false); });
        return a.self;
      },
};

// Every scatter: `step` merges each source value into the element that it lands on.

TAPER_OP(combine_at_,
         "taper::combine_at_(Tensor(a!) self, int dim, Tensor index, Tensor src, int step) -> Tensor(a!)"){
  .direct =
      [](const Args& a) {
        const int64_t dim = wrap_dim(a.dim, a.self.dim());
        const auto step = static_cast<Step>(a.step);
        check(step == Step::identity || step == Step::add || step == Step::mul || step == Step::maximum ||
                  step == Step::minimum,
              "step {} cannot combine values", a.step);
        same_dtype(a.self, a.src);
        check_covers(a.self, a.index, dim, "the input");
        check_covers(a.src, a.index, -1, "the source");
        begin_write(a.self);
        if (a.index.numel() == 0) return a.self;
        check_indices(a.index);
        if (a.meta) return a.self;
        const Tensor index = with_a_dimension(a.index);
        const Tensor source = with_a_dimension(a.src);
        Geometry used(source);
        used.shape = index.shape();
        write_selected(with_a_dimension(a.self), make_view(used), step,
                       [&](const Tensor& base) { return along_dimension(base, dim, index); });
        return a.self;
      },
};

TAPER_OP(nonzero, "aten::nonzero(Tensor self) -> Tensor"){
  .tags = Tag::data_dependent,
  .direct =
      [](const Args& a) {
        const Tensor mask = dense(a.self, DType::bool_);
        const std::span flags(pointer<uint8_t>(mask), mask.numel());
        const int64_t count = std::ssize(flags) - std::ranges::count(flags, 0);
        Tensor out = allocate({{count, mask.dim()}, DType::int64, {1, std::max<int64_t>(count, 1)}});
        auto* next = pointer<int64_t>(out);
        for (int64_t i = 0; i < mask.numel(); ++i) {
          if (flags[i] == 0) continue;
          for (int64_t d = mask.dim() - 1, rest = i; d >= 0; rest /= mask.shape()[d--])
            next[d * count] = rest % mask.shape()[d];
          ++next;
        }
        return out;
      },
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
