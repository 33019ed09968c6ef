// The primitive views, which give new sizes, strides and an offset over the same storage, and their in-place
// variants.
#include "ops/aten/shape/as_strided_gradient.h"
#include "ops/support/define.h"

namespace taper::detail {
namespace {

// Checks that `sizes` fits the elements of `t`, and works out a size of -1.
Shape infer_shape(const SizeList& sizes, const Tensor& t) {
  Shape shape = values(sizes);
  int64_t* unknown = std::ranges::find(shape, -1);
  if (unknown != shape.end()) *unknown = 1;
  check(std::ranges::all_of(shape, [](int64_t size) { return size >= 0; }),
        "shape {} is invalid: one size may be -1, and no other negative", values(sizes));
  const int64_t known = product(shape);
  check(unknown == shape.end() ? known == t.numel() : known != 0 && t.numel() % known == 0,
        "shape {} does not fit the {} elements of a tensor of shape {}", values(sizes), t.numel(), t.shape());
  if (unknown != shape.end()) *unknown = t.numel() / known;
  return shape;
}

// Finds strides with which `t` has the new shape, if there are any. The dimensions of `t` form runs that are
// contiguous within themselves. A run may be split into new dimensions in any way, but no new dimension may
// span two runs.
std::optional<Geometry> try_view(const Tensor& t, const Shape& shape) {
  Geometry g(t);
  g.shape = shape;
  g.strides = dense_strides(shape);
  if (t.is_contiguous()) return g;
  int64_t source_dim = t.dim() - 1;
  int64_t uncovered = 1;  // The factor of the current run that no new dimension covers yet.
  int64_t stride = 1;
  for (int64_t d = shape.size() - 1; d >= 0; --d) {
    // Add source dimensions to the run until new dimension d divides it.
    for (; source_dim >= 0 && uncovered % shape[d] != 0; --source_dim) {
      if (t.shape()[source_dim] == 1) continue;
      if (uncovered == 1) stride = t.strides()[source_dim];
      if (t.strides()[source_dim] != stride * uncovered) return kNone;
      uncovered *= t.shape()[source_dim];
    }
    g.strides[d] = stride;
    stride *= shape[d];
    uncovered /= shape[d];
  }
  return g;
}

Geometry squeezed(const Tensor& t, const DimSet& dims) {
  Geometry g(t);
  for (int64_t d = t.dim() - 1; d >= 0; --d) {
    if (dims.has(d) && g.shape[d] == 1) g.erase(d);
  }
  return g;
}

// Views the same bytes as another dtype. The last dimension takes up any difference in element size.
Geometry view_as_dtype(Geometry g, DType dtype) {
  const int64_t from = itemsize(g.dtype);
  const int64_t to = itemsize(dtype);
  if (from != to) {
    check(!g.shape.empty() && (g.strides.back() == 1 || g.shape.back() == 1),
          "viewing {} as {} needs a contiguous last dimension", g.dtype, dtype);
    const auto rescale = [&](int64_t& count, bool must_divide) {
      check(!must_divide || count * from % to == 0,
            "shape {}, strides {} and offset {} do not divide into elements of {}", g.base->shape(),
            g.base->strides(), g.base->storage_offset(), dtype);
      count = count * from / to;
    };
    rescale(g.offset, true);
    rescale(g.shape.back(), true);
    for (int64_t d = 0; d + 1 < g.shape.size(); ++d) rescale(g.strides[d], g.shape[d] > 1);
    g.strides.back() = 1;
    const Storage* storage = storage_of(*g.base);
    check(!storage || reinterpret_cast<uintptr_t>(storage->data) % itemsize(real_type(dtype)) == 0,
          "the memory is not aligned for {}", dtype);
  }
  g.dtype = dtype;
  return g;
}

// Gives `t` itself the shape and strides of `view`.
Tensor reshape_in_place(const Tensor& t, const Tensor& view) {
  Geometry g(t);
  g.shape = view.shape();
  g.strides = view.strides();
  become(t, make_view(g));
  return t;
}

}  // namespace

TAPER_OP(alias, "aten::alias(Tensor(a) self) -> Tensor(a)"){
  .tags = Tag::identity,
  .view = [](const Args& a) { return Geometry(a.self); },
  .inverse = [](const Args&, const Tensor& updated) { return updated; },
  .vjp = {Arg::self, kNothing, [](const Args&, const Back& b) { return b.grad; }},
};

TAPER_OP(as_strided,
         "aten::as_strided(Tensor(a) self, SymInt[] size, SymInt[] stride, SymInt? storage_offset=None) -> "
         "Tensor(a)"){
  .tags = Tag::reads_strides,
  .view =
      [](const Args& a) {
        const int64_t offset = a.storage_offset ? a.storage_offset->value() : a.self.storage_offset();
        Geometry g(a.self);
        g.shape = values(a.size);
        g.strides = values(a.stride);
        g.offset = offset;
        // These two calls check the geometry, and that it stays inside the storage.
        extent(g.shape, g.strides);
        make_tensor(a.self.impl_().storage, {g.shape, g.dtype, g.strides}, offset);
        return g;
      },
  .vjp = {Arg::self, kNothing,
          [](const Args& a, const Back& b) { return AsStridedGradient(a).view_gradient(b.grad); }},
};

TAPER_OP(view, "aten::view(Tensor(a) self, SymInt[] size) -> Tensor(a)"){
  .view =
      [](const Args& a) {
        const std::optional<Geometry> g = try_view(a.self, infer_shape(a.size, a.self));
        if (g) return *g;
        fail("shape {} with strides {} cannot be viewed as {}. Use reshape", a.self.shape(), a.self.strides(),
             values(a.size));
      },
  .inverse = [](const Args& a, const Tensor& updated) { return updated.reshape(sizes_of(a.self)); },
  .vjp = {Arg::self, kNothing, [](const Args& a, const Back& b) { return b.grad.reshape(sizes_of(a.self)); }},
};

TAPER_OP(reshape, "aten::reshape(Tensor(a) self, SymInt[] shape) -> Tensor(a)"){
  .direct =
      [](const Args& a) {
        const Shape shape = infer_shape(a.shape, a.self);
        const std::optional<Geometry> g = try_view(a.self, shape);
        if (!g) return a.self.clone(kContiguous).view(shape);
        Tensor view = make_view(*g);
        if (dispatch_state().grad_enabled) link_view(view, a.self);
        return view;
      },
  .inverse = [](const Args& a, const Tensor& updated) { return updated.reshape(sizes_of(a.self)); },
  .vjp = {Arg::self, kNothing, [](const Args& a, const Back& b) { return b.grad.reshape(sizes_of(a.self)); }},
};

TAPER_OP(view_dtype, "aten::view.dtype(Tensor(a) self, ScalarType dtype) -> Tensor(a)"){
  .tags = Tag::no_gradient | Tag::reads_strides,
  .view = [](const Args& a) { return view_as_dtype(Geometry(a.self), a.dtype); },
};

TAPER_OP(view_as_real, "aten::view_as_real(Tensor(a) self) -> Tensor(a)"){
  .view =
      [](const Args& a) {
        check(is_complex(a.self.dtype()), "expected a complex tensor, not {}", a.self.dtype());
        Geometry g(a.self);
        // Add a last dimension of one complex number, which becomes two real ones.
        g.insert(a.self.dim(), 1, 1);
        return view_as_dtype(g, real_type(g.dtype));
      },
  .inverse = [](const Args&,
                const Tensor& updated) { return complex(updated.select(-1, 0), updated.select(-1, 1)); },
  .vjp = {Arg::self, kNothing,
          [](const Args&, const Back& b) { return view_as_complex(b.grad.clone(kContiguous)); }},
};

TAPER_OP(view_as_complex, "aten::view_as_complex(Tensor(a) self) -> Tensor(a)"){
  .tags = Tag::reads_strides | Tag::autocast_float,
  .view =
      [](const Args& a) {
        const DType dtype = a.self.dtype();
        check((dtype == DType::float32 || dtype == DType::float64) && a.self.size(-1) == 2,
              "expected float32 or float64 with a last size of 2, not {} of shape {}", dtype, a.self.shape());
        Geometry g = view_as_dtype(Geometry(a.self), complex_type(dtype));
        g.erase(a.self.dim() - 1);
        return g;
      },
  .vjp = {Arg::self, kNothing, [](const Args&, const Back& b) { return view_as_real(b.grad); }},
};

TAPER_OP(expand, "aten::expand(Tensor(a) self, SymInt[] size, *, bool implicit=False) -> Tensor(a)"){
  .view =
      [](const Args& a) {
        Geometry g(a.self);
        g.shape = values(a.size);
        const int64_t added = g.shape.size() - a.self.dim();
        for (int64_t d = std::max<int64_t>(added, 0); d < g.shape.size(); ++d) {
          if (g.shape[d] == -1) g.shape[d] = a.self.shape()[d - added];
        }
        g.strides = broadcast_strides(a.self, g.shape);
        return g;
      },
  .vjp = {Arg::self, kNothing, [](const Args& a, const Back& b) { return sum_to(b.grad, a.self); }},
};

TAPER_OP(permute, "aten::permute(Tensor(a) self, int[] dims) -> Tensor(a)"){
  .view =
      [](const Args& a) {
        const int64_t rank = a.self.dim();
        check(a.dims.size() == rank, "{} is not an order of {} dimensions", a.dims, rank);
        const DimSet distinct(a.dims, rank);  // Refuses a repeated dimension.
        Geometry g(a.self);
        for (int64_t d = 0; d < rank; ++d) {
          g.shape[d] = a.self.shape()[wrap_dim(a.dims[d], rank)];
          g.strides[d] = a.self.strides()[wrap_dim(a.dims[d], rank)];
        }
        return g;
      },
  .inverse = [](const Args& a,
                const Tensor& updated) { return updated.movedim(row_major_order(a.self.dim()), a.dims); },
  .vjp = {Arg::self, kNothing,
          [](const Args& a, const Back& b) { return b.grad.movedim(row_major_order(a.self.dim()), a.dims); }},
};

TAPER_OP(transpose_int, "aten::transpose.int(Tensor(a) self, int dim0, int dim1) -> Tensor(a)"){
  .view =
      [](const Args& a) {
        const int64_t first = wrap_dim(a.dim0, a.self.dim());
        const int64_t second = wrap_dim(a.dim1, a.self.dim());
        Geometry g(a.self);
        if (first == second) return g;
        std::swap(g.shape[first], g.shape[second]);
        std::swap(g.strides[first], g.strides[second]);
        return g;
      },
  .inverse = [](const Args& a, const Tensor& updated) { return updated.transpose(a.dim0, a.dim1); },
  .vjp = {Arg::self, kNothing, [](const Args& a, const Back& b) { return b.grad.transpose(a.dim0, a.dim1); }},
};

TAPER_OP(select_int, "aten::select.int(Tensor(a) self, int dim, SymInt index) -> Tensor(a)"){
  .view =
      [](const Args& a) {
        const int64_t size = a.self.size(a.dim);
        const int64_t dim = wrap_dim(a.dim, a.self.dim());
        const int64_t index = a.index.value();
        check_index(index >= -size && index < size, "index {} is out of range for dimension {} of size {}",
                    index, dim, size);
        Geometry g(a.self);
        g.offset += (index < 0 ? index + size : index) * g.strides[dim];
        g.erase(dim);
        return g;
      },
  .inverse = [](const Args& a,
                const Tensor& updated) { return select_scatter(a.self, updated, a.dim, a.index); },
  .vjp = {Arg::self, kNothing,
          [](const Args& a, const Back& b) {
            return select_backward(b.grad, sizes_of(a.self), a.dim, a.index);
          }},
};

TAPER_OP(slice_Tensor,
         "aten::slice.Tensor(Tensor(a) self, int dim=0, SymInt? start=None, SymInt? end=None, SymInt step=1) "
         "-> Tensor(a)"){
  .view =
      [](const Args& a) {
        const int64_t size = a.self.size(a.dim);
        const int64_t dim = wrap_dim(a.dim, a.self.dim());
        const int64_t step = a.step.value();
        check(step > 0, "the step must be positive, not {}", step);
        const auto bound = [&](Size index) {
          return std::clamp<int64_t>(index.value() + (index.value() < 0 ? size : 0), 0, size);
        };
        const int64_t start = bound(a.start.value_or(0));
        Geometry g(a.self);
        g.offset += start * g.strides[dim];
        g.shape[dim] = ceil_div(std::max<int64_t>(bound(a.end.value_or(size)) - start, 0), step);
        // A step beyond the size gives one element, so limiting it changes nothing and avoids overflow.
        g.strides[dim] *= std::min(step, std::max<int64_t>(size, 1));
        return g;
      },
  .inverse =
      [](const Args& a, const Tensor& updated) {
        return slice_scatter(a.self, updated, a.dim, a.start, a.end, a.step);
      },
  .vjp = {Arg::self, kNothing,
          [](const Args& a, const Back& b) {
            return slice_backward(b.grad, sizes_of(a.self), a.dim, a.start.value_or(0),
                                  a.end.value_or(std::numeric_limits<int64_t>::max()), a.step);
          }},
};

TAPER_OP(squeeze, "aten::squeeze(Tensor(a) self) -> Tensor(a)"){
  .view = [](const Args& a) { return squeezed(a.self, DimSet::or_all({}, a.self.dim())); },
  .inverse = [](const Args& a, const Tensor& updated) { return updated.reshape(sizes_of(a.self)); },
  .vjp = {Arg::self, kNothing, [](const Args& a, const Back& b) { return b.grad.reshape(sizes_of(a.self)); }},
};

TAPER_OP(squeeze_dim, "aten::squeeze.dim(Tensor(a) self, int dim) -> Tensor(a)"){
  .view = [](const Args& a) { return squeezed(a.self, DimSet({a.dim}, a.self.dim())); },
  .inverse = [](const Args& a, const Tensor& updated) { return updated.reshape(sizes_of(a.self)); },
  .vjp = {Arg::self, kNothing, [](const Args& a, const Back& b) { return b.grad.reshape(sizes_of(a.self)); }},
};

TAPER_OP(squeeze_dims, "aten::squeeze.dims(Tensor(a) self, int[] dim) -> Tensor(a)"){
  .view = [](const Args& a) { return squeezed(a.self, DimSet(a.dim, a.self.dim())); },
  .inverse = [](const Args& a, const Tensor& updated) { return updated.reshape(sizes_of(a.self)); },
  .vjp = {Arg::self, kNothing, [](const Args& a, const Back& b) { return b.grad.reshape(sizes_of(a.self)); }},
};

TAPER_OP(unsqueeze, "aten::unsqueeze(Tensor(a) self, int dim) -> Tensor(a)"){
  .view =
      [](const Args& a) {
        const int64_t dim = wrap_dim(a.dim, a.self.dim() + 1);
        Geometry g(a.self);
        g.insert(dim, 1, dim == a.self.dim() ? 1 : g.shape[dim] * g.strides[dim]);
        return g;
      },
  .inverse = [](const Args& a, const Tensor& updated) { return updated.squeeze(a.dim); },
  .vjp = {Arg::self, kNothing, [](const Args& a, const Back& b) { return b.grad.squeeze(a.dim); }},
};

TAPER_OP(diagonal, "aten::diagonal(Tensor(a) self, int offset=0, int dim1=0, int dim2=1) -> Tensor(a)"){
  .view =
      [](const Args& a) {
        const int64_t row = wrap_dim(a.dim1, a.self.dim());
        const int64_t column = wrap_dim(a.dim2, a.self.dim());
        check(row != column, "the two dimensions must differ, but both are {}", row);
        Geometry g(a.self);
        const int64_t offset = std::clamp(a.offset, -g.shape[row], g.shape[column]);
        const int64_t length = std::min(g.shape[row] + std::min<int64_t>(offset, 0),
                                        g.shape[column] - std::max<int64_t>(offset, 0));
        if (length > 0) g.offset += offset >= 0 ? offset * g.strides[column] : -offset * g.strides[row];
        g.insert(a.self.dim(), length, g.strides[row] + g.strides[column]);
        g.erase(std::max(row, column));
        g.erase(std::min(row, column));
        return g;
      },
  .inverse =
      [](const Args& a, const Tensor& updated) {
        return diagonal_scatter(a.self, updated, a.offset, a.dim1, a.dim2);
      },
  .vjp = {Arg::self, kNothing,
          [](const Args& a, const Back& b) {
            return diagonal_backward(b.grad, sizes_of(a.self), a.offset, a.dim1, a.dim2);
          }},
};

TAPER_OP(unfold, "aten::unfold(Tensor(a) self, int dimension, int size, int step) -> Tensor(a)"){
  .view =
      [](const Args& a) {
        const int64_t dim = wrap_dim(a.dimension, a.self.dim());
        const int64_t size = a.self.dim() == 0 ? 1 : a.self.shape()[dim];
        check(a.size >= 0 && a.size <= size && a.step > 0,
              "windows of size {} and step {} do not fit a dimension of size {}", a.size, a.step, size);
        Geometry g(a.self);
        g.insert(a.self.dim(), a.size, a.self.dim() == 0 ? 1 : g.strides[dim]);
        if (a.self.dim() == 0) return g;
        g.shape[dim] = (size - a.size) / a.step + 1;
        g.strides[dim] *= std::min(a.step, size + 1);
        return g;
      },
  .vjp = {Arg::self, kNothing,
          [](const Args& a, const Back& b) {
            return unfold_backward(b.grad, sizes_of(a.self), a.dimension, a.size, a.step);
          }},
};

TAPER_OP(as_strided_,
         "aten::as_strided_(Tensor(a!) self, SymInt[] size, SymInt[] stride, SymInt? storage_offset=None) -> "
         "Tensor(a!)"){
  .tags = Tag::changes_shape | Tag::reads_strides,
  .direct =
      [](const Args& a) {
        become(a.self, a.self.as_strided(a.size, a.stride, a.storage_offset));
        return a.self;
      },
};

TAPER_OP(unsqueeze_, "aten::unsqueeze_(Tensor(a!) self, int dim) -> Tensor(a!)"){
  .tags = Tag::changes_shape,
  .direct = [](const Args& a) { return reshape_in_place(a.self, a.self.unsqueeze(a.dim)); },
  .vjp = {Arg::self, kNothing, [](const Args& a, const Back& b) { return b.grad.reshape(sizes_of(a.self)); }},
};

TAPER_OP(squeeze__dim, "aten::squeeze_.dim(Tensor(a!) self, int dim) -> Tensor(a!)"){
  .tags = Tag::changes_shape,
  .direct = [](const Args& a) { return reshape_in_place(a.self, a.self.squeeze(a.dim)); },
  .vjp = {Arg::self, kNothing, [](const Args& a, const Back& b) { return b.grad.reshape(sizes_of(a.self)); }},
};

TAPER_OP(transpose_, "aten::transpose_(Tensor(a!) self, int dim0, int dim1) -> Tensor(a!)"){
  .tags = Tag::changes_shape,
  .direct = [](const Args& a) { return reshape_in_place(a.self, a.self.transpose(a.dim0, a.dim1)); },
  .vjp = {Arg::self, kNothing, [](const Args& a, const Back& b) { return b.grad.transpose(a.dim0, a.dim1); }},
};

TAPER_OP(t_, "aten::t_(Tensor(a!) self) -> Tensor(a!)"){
  .tags = Tag::changes_shape,
  .direct = [](const Args& a) { return reshape_in_place(a.self, a.self.t()); },
  .vjp = {Arg::self, kNothing, [](const Args&, const Back& b) { return b.grad.t(); }},
};

TAPER_OP(resize_,
         "aten::resize_(Tensor(a!) self, SymInt[] size, *, MemoryFormat? memory_format=None) -> Tensor(a!)"){
  .tags = Tag::changes_shape | Tag::reads_strides,
  .direct =
      [](const Args& a) {
        const Shape shape = values(a.size);
        if (shape == a.self.shape() && !a.memory_format) return a.self;
        const Shape order = order_of(a.memory_format.value_or(kContiguous), shape.size());
        const Tensor wanted = allocate({shape, a.self.dtype(), dense_strides(shape, order)}, true);
        const int64_t bytes = checked_add(nbytes(wanted), a.self.storage_offset() * itemsize(a.self.dtype()));
        if (Storage* storage = storage_of(a.self); storage && wanted.numel() > 0 && bytes > storage->size) {
          check(!storage->external && !storage->is_lent(),
                "the storage cannot grow, as its memory is shared with a file or another library");
          storage->grow(bytes);
        }
        return reshape_in_place(a.self, wanted);
      },
};

TAPER_OP(squeeze_, "aten::squeeze_(Tensor(a!) self) -> Tensor(a!)"){
  .tags = Tag::changes_shape,
  .direct = [](const Args& a) { return reshape_in_place(a.self, a.self.squeeze()); },
  .vjp = {Arg::self, kNothing, [](const Args& a, const Back& b) { return b.grad.reshape(sizes_of(a.self)); }},
};

TAPER_OP(resize_as_,
         "aten::resize_as_(Tensor(a!) self, Tensor the_template, *, MemoryFormat? memory_format=None) -> "
         "Tensor(a!)"){
  .tags = Tag::changes_shape | Tag::reads_strides,
  .direct =
      [](const Args& a) {
        const bool preserve = a.memory_format == MemoryFormat::preserve_format;
        return a.self.resize_(sizes_of(a.the_template), preserve ? kNone : a.memory_format);
      },
};

TAPER_OP(squeeze__dims, "aten::squeeze_.dims(Tensor(a!) self, int[] dim) -> Tensor(a!)"){
  .tags = Tag::changes_shape,
  .direct = [](const Args& a) { return reshape_in_place(a.self, a.self.squeeze(a.dim)); },
  .vjp = {Arg::self, kNothing, [](const Args& a, const Back& b) { return b.grad.reshape(sizes_of(a.self)); }},
};

}  // namespace taper::detail
