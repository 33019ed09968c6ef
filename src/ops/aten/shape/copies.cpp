// Copies, conversions of dtype and device, and concatenation.
#include "ops/aten/shape/as_strided_gradient.h"
#include "ops/support/define.h"

namespace taper::detail {
namespace {

// For historical reasons, PyTorch's cat ignores a tensor of shape [0], whatever the shapes of the others.
bool is_legacy_empty(const Tensor& t) { return t.dim() == 1 && t.numel() == 0; }

// The ref of every overload of `to`. It copies only if it must. A captured value is never moved between
// devices.
Tensor to_ref(const Tensor& t, std::optional<DType> dtype, std::optional<Device> device, bool copy,
              std::optional<MemoryFormat> format) {
  const bool moves = device && *device != t.device() && t.impl_().symbol == kNoSymbol;
  if (copy || moves || dtype.value_or(t.dtype()) != t.dtype())
    return _to_copy(t, dtype, kNone, moves ? device : kNone, kNone, false, format);
  return format && format != MemoryFormat::preserve_format ? t.contiguous(*format) : t;
}

// The device to which `to(other)` and `type_as` move `t`, if any. A meta tensor or a number lends only its
// dtype.
std::optional<Device> device_like(const Tensor& t, const Tensor& other) {
  return is_meta(t) || is_meta(other) || is_wrapped(other) ? kNone : std::optional(other.device());
}

// Returns a copy of `base` in which the view that part() selects holds `src`.
template <class Part>
Tensor scatter_into_view(const Tensor& base, const Tensor& src, Part part) {
  Tensor result = base.clone();
  const Tensor target = part(result);
  check(target.shape() == src.shape(), "the source has shape {}, but the part that it replaces has {}",
        src.shape(), target.shape());
  target.copy_(src);
  return result;
}

}  // namespace

TAPER_OP(clone, "aten::clone(Tensor self, *, MemoryFormat? memory_format=None) -> Tensor"){
  .tags = Tag::identity,
  .meta = [](const Args& a) { return like_spec(a.self, a.self.dtype(), a.memory_format); },
  .cpu = [](const Context& c, const Args& a, const Tensor& out) { copy_into(c, out, a.self); },
  .vjp = {Arg::self, kNothing, [](const Args&, const Back& b) { return b.grad; }},
};

TAPER_OP(_to_copy,
         "aten::_to_copy(Tensor self, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, "
         "bool? pin_memory=None, bool non_blocking=False, MemoryFormat? memory_format=None) -> Tensor"){
  .meta =
      [](const Args& a) {
        check(!is_meta(a.self) || !a.device || a.device->is_meta(),
              "copying needs data, and a meta tensor has none");
        return like_spec(a.self, a.dtype.value_or(a.self.dtype()), a.memory_format);
      },
  .cpu = [](const Context& c, const Args& a, const Tensor& out) { copy_into(c, out, a.self); },
  .vjp = {Arg::self, kNothing, [](const Args&, const Back& b) { return b.grad; }},
};

TAPER_OP(contiguous, "aten::contiguous(Tensor(a) self, *, MemoryFormat memory_format=0) -> Tensor(a)"){
  .tags = Tag::identity,
  .direct =
      [](const Args& a) {
        return a.self.is_contiguous(a.memory_format) ? a.self : a.self.clone(a.memory_format);
      },
  .vjp = {Arg::self, kNothing, [](const Args&, const Back& b) { return b.grad; }},
};

TAPER_OP(copy_, "aten::copy_(Tensor(a!) self, Tensor src, bool non_blocking=False) -> Tensor(a!)"){
  .direct =
      [](const Args& a) {
        Tensor source = a.src;
        broadcast_strides(source, a.self.shape());  // Checks that the source broadcasts.
        const bool overlaps = !a.meta && may_overlap(source, a.self);
        // Copying a tensor onto itself does not count as a write. An exported graph ends with such a copy for
        // each buffer that the model updated with `+=`.
        if (overlaps && pointer(source) == pointer(a.self) && source.dtype() == a.self.dtype() &&
            source.shape() == a.self.shape() && source.strides() == a.self.strides())
          return a.self;
        const Write write = begin_write(a.self);
        if (a.meta) return a.self;
        if (overlaps) source = source.clone();
        copy_into(Context(), a.self, source);
        return a.self;
      },
  .vjp = {{Arg::self, kNothing, [](const Args&, const Back& b) { return zeros_like(b.grad); }},
          {Arg::src, kNothing, [](const Args& a, const Back& b) { return sum_to(b.grad, a.src); }}},
};

TAPER_OP(copy, "aten::copy(Tensor self, Tensor src, bool non_blocking=False) -> Tensor"){
  .ref = [](const Args& a) { return empty_like(a.self).copy_(a.src); },
  .vjp = {{Arg::self, kNothing, [](const Args&, const Back& b) { return zeros_like(b.grad); }},
          {Arg::src, kNothing, [](const Args& a, const Back& b) { return sum_to(b.grad, a.src); }}},
};
TAPER_OP(lift_fresh_copy, "aten::lift_fresh_copy(Tensor self) -> Tensor"){
  .tags = Tag::identity, .ref = [](const Args& a) { return a.self.clone(); }};
TAPER_OP(to_dtype,
         "aten::to.dtype(Tensor(a) self, ScalarType dtype, bool non_blocking=False, bool copy=False, "
         "MemoryFormat? memory_format=None) -> Tensor(a)"){
  .ref = [](const Args& a) { return to_ref(a.self, a.dtype, kNone, a.copy, a.memory_format); },
};

TAPER_OP(to_device,
         "aten::to.device(Tensor(a) self, Device device, ScalarType dtype, bool non_blocking=False, bool "
         "copy=False, MemoryFormat? memory_format=None) -> Tensor(a)"){
  .ref = [](const Args& a) { return to_ref(a.self, a.dtype, a.device, a.copy, a.memory_format); },
};

TAPER_OP(to_dtype_layout,
         "aten::to.dtype_layout(Tensor(a) self, *, ScalarType? dtype=None, Layout? layout=None, Device? "
         "device=None, bool? pin_memory=None, bool non_blocking=False, bool copy=False, MemoryFormat? "
         "memory_format=None) -> Tensor(a)"){
  .ref = [](const Args& a) { return to_ref(a.self, a.dtype, a.device, a.copy, a.memory_format); },
};

TAPER_OP(to_other,
         "aten::to.other(Tensor(a) self, Tensor other, bool non_blocking=False, bool copy=False, "
         "MemoryFormat? memory_format=None) -> Tensor(a)"){
  .ref =
      [](const Args& a) {
        return to_ref(a.self, a.other.dtype(), device_like(a.self, a.other), a.copy, a.memory_format);
      },
};

TAPER_OP(type_as, "aten::type_as(Tensor self, Tensor other) -> Tensor"){
  .tags = Tag::may_alias,
  .ref =
      [](const Args& a) {
        return to_ref(a.self, a.other.dtype(), device_like(a.self, a.other), false, kNone);
      },
};
TAPER_OP(slice_scatter,
         "aten::slice_scatter(Tensor self, Tensor src, int dim=0, SymInt? start=None, SymInt? end=None, "
         "SymInt step=1) -> Tensor"){
  .ref =
      [](const Args& a) {
        return scatter_into_view(a.self, a.src,
                                 [&](const Tensor& t) { return t.slice(a.dim, a.start, a.end, a.step); });
      },
  .vjp = {{Arg::self, kNothing,
           [](const Args& a, const Back& b) {
             return slice_scatter(b.grad, zeros_shaped_like(a.src), a.dim, a.start, a.end, a.step);
           }},
          {Arg::src, kNothing,
           [](const Args& a, const Back& b) { return b.grad.slice(a.dim, a.start, a.end, a.step); }}},
};

TAPER_OP(select_scatter, "aten::select_scatter(Tensor self, Tensor src, int dim, SymInt index) -> Tensor"){
  .ref =
      [](const Args& a) {
        return scatter_into_view(a.self, a.src, [&](const Tensor& t) { return t.select(a.dim, a.index); });
      },
  .vjp = {{Arg::self, kNothing,
           [](const Args& a, const Back& b) {
             return select_scatter(b.grad, zeros_shaped_like(a.src), a.dim, a.index);
           }},
          {Arg::src, kNothing, [](const Args& a, const Back& b) { return b.grad.select(a.dim, a.index); }}},
};

TAPER_OP(diagonal_scatter,
         "aten::diagonal_scatter(Tensor self, Tensor src, int offset=0, int dim1=0, int dim2=1) -> Tensor"){
  .ref =
      [](const Args& a) {
        return scatter_into_view(a.self, a.src,
                                 [&](const Tensor& t) { return t.diagonal(a.offset, a.dim1, a.dim2); });
      },
  .vjp = {{Arg::self, kNothing,
           [](const Args& a, const Back& b) {
             return diagonal_scatter(b.grad, zeros_shaped_like(a.src), a.offset, a.dim1, a.dim2);
           }},
          {Arg::src, kNothing,
           [](const Args& a, const Back& b) { return b.grad.diagonal(a.offset, a.dim1, a.dim2); }}},
};

TAPER_OP(cat, "aten::cat(Tensor[] tensors, int dim=0) -> Tensor"){
  .tags = Tag::writes_strided | Tag::disjoint,
  .meta =
      [](const Args& a) {
        check(!a.tensors.empty(), "the list of tensors is empty");
        DType dtype = a.tensors[0].dtype();
        for (const Tensor& t : a.tensors) dtype = promote_types(dtype, t.dtype());
        const auto first = std::ranges::find_if_not(a.tensors, is_legacy_empty);
        if (first == a.tensors.end()) return Spec{{0}, dtype};
        check_rank(*first, 1, kMaxRank);
        const int64_t dim = wrap_dim(a.dim, first->dim());
        Shape shape = first->shape();
        int64_t total = 0;
        // The result is channels-last only if every input is.
        bool channels_last = first->dim() > 3;
        bool row_major = true;
        for (const Tensor& t : a.tensors) {
          if (is_legacy_empty(t)) continue;
          shape[dim] = t.dim() == shape.size() ? t.shape()[dim] : 0;
          check(t.shape() == shape, "shapes {} and {} cannot be joined along dimension {}", first->shape(),
                t.shape(), dim);
          total = checked_add(total, shape[dim]);
          channels_last = channels_last && is_channels_last(t);
          row_major = row_major && t.is_contiguous();
        }
        shape[dim] = total;
        return Spec{
          shape, dtype,
          channels_last && !row_major ? dense_strides(shape, channels_last_order(shape.size())) : Shape()};
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        const int64_t dim = wrap_dim(a.dim, out.dim());
        cpu::Operand destination = operand(out);
        for (const Tensor& t : a.tensors) {
          if (is_legacy_empty(t)) continue;
          // A plan may have arranged for this input to be computed directly into its part of the result.
          if (pointer(t) != destination.data) cpu::copy(c, t.shape(), destination, operand(t));
          destination.data = destination.at(t.shape()[dim] * destination.strides[dim]);
        }
      },
  .vjp = {Arg::tensors, kNothing,
          [](const Args& a, const Back& b) {
            Size start = 0;
            return map_tensors(a.tensors, [&](const Tensor& t) {
              if (t.dim() != b.grad.dim() || (is_legacy_empty(t) && b.grad.numel() == 0))
                return zeros_shaped_like(t);
              const Size end = start + size_of(t, a.dim);
              Tensor piece = b.grad.slice(a.dim, start, end);
              start = end;
              return piece;
            });
          }},
};

TAPER_OP(concat, "aten::concat(Tensor[] tensors, int dim=0) -> Tensor"){
  .ref = [](const Args& a) { return cat(a.tensors, a.dim); }};
TAPER_OP(concatenate, "aten::concatenate(Tensor[] tensors, int dim=0) -> Tensor"){
  .ref = [](const Args& a) { return cat(a.tensors, a.dim); }};
TAPER_OP(stack, "aten::stack(Tensor[] tensors, int dim=0) -> Tensor"){
  .ref =
      [](const Args& a) {
        return cat(map_tensors(a.tensors, [&](const Tensor& t) { return t.unsqueeze(a.dim); }), a.dim);
      },
};

TAPER_OP(vstack, "aten::vstack(Tensor[] tensors) -> Tensor"){
  .ref =
      [](const Args& a) {
        return cat(map_tensors(a.tensors, [](const Tensor& t) { return atleast_2d(t); }), 0);
      },
};

TAPER_OP(hstack, "aten::hstack(Tensor[] tensors) -> Tensor"){
  .ref =
      [](const Args& a) {
        return cat(map_tensors(a.tensors, unsqueeze_if_0d),
                   !a.tensors.empty() && a.tensors[0].dim() > 1 ? 1 : 0);
      },
};

TAPER_OP(complex, "aten::complex(Tensor real, Tensor imag) -> Tensor"){
  .tags = Tag::writes_exact,
  .ref =
      [](const Args& a) {
        check_same_dtype(a.real, a.imag);
        return view_as_complex(stack(broadcast_tensors({a.real, a.imag}), -1).contiguous());
      },
};

TAPER_OP(polar, "aten::polar(Tensor abs, Tensor angle) -> Tensor"){
  .ref = [](const Args& a) { return complex(a.abs * cos(a.angle), a.abs * sin(a.angle)); }};
TAPER_OP(angle, "aten::angle(Tensor self) -> Tensor"){
  .ref =
      [](const Args& a) {
        // Adding 0 turns -0 into +0, whose angle is 0 and not pi.
        return is_complex(a.self.dtype()) ? atan2(imag(a.self), real(a.self)) : atan2(wrap(0), a.self + 0);
      },
};

TAPER_OP(as_strided_scatter,
         "aten::as_strided_scatter(Tensor self, Tensor src, SymInt[] size, SymInt[] stride, SymInt? "
         "storage_offset=None) -> Tensor"){
  .tags = Tag::reads_strides,
  .direct =
      [](const Args& a) {
        if (a.meta) return empty_like(a.self);
        // The strides refer to the storage, so copy the whole storage and view the copy as `self` views the
        // original.
        Geometry whole(a.self);
        whole.shape = {storage_of(a.self)->size / itemsize(whole.dtype)};
        whole.strides = {1};
        whole.offset = 0;
        Tensor result = make_view(whole).clone();
        result = result.as_strided(a.self.shape(), a.self.strides(), a.self.storage_offset());
        result.as_strided(a.size, a.stride, a.storage_offset).copy_(a.src);
        return result;
      },
  .vjp = {Arg::self | Arg::src, kNothing,
          [](const Args& a, const Back& b) { return AsStridedGradient(a).scatter_gradients(b.grad); }},
};

TAPER_OP(conj_physical, "aten::conj_physical(Tensor self) -> Tensor"){
  .tags = Tag::may_alias,
  .ref =
      [](const Args& a) {
        return is_complex(a.self.dtype()) ? complex(real(a.self), -imag(a.self)) : a.self;
      },
};

TAPER_OP(_conj_physical, "aten::_conj_physical(Tensor self) -> Tensor"){
  .ref = [](const Args& a) { return is_complex(a.self.dtype()) ? conj_physical(a.self) : a.self.clone(); }};
TAPER_OP(dstack, "aten::dstack(Tensor[] tensors) -> Tensor"){
  .ref = [](const Args& a) { return cat(atleast_3d(a.tensors), 2); }};
TAPER_OP(column_stack, "aten::column_stack(Tensor[] tensors) -> Tensor"){
  .ref =
      [](const Args& a) {
        return cat(map_tensors(a.tensors,
                               [](const Tensor& t) { return t.dim() < 2 ? t.flatten().unsqueeze(1) : t; }),
                   1);
      },
};

TAPER_OP(block_diag, "aten::block_diag(Tensor[] tensors) -> Tensor"){
  .ref =
      [](const Args& a) {
        for (const Tensor& t : a.tensors) check_rank(t, 0, 2);
        const TensorList blocks = atleast_2d(a.tensors);
        if (blocks.empty()) return empty({1, 0});
        // Pad each block to the full width with zeros before and after it, and stack the rows.
        Size before = 0;
        Size after = 0;
        for (const Tensor& t : blocks) after = after + size_of(t, 1);
        return cat(map_tensors(blocks, [&](const Tensor& t) {
          after = after - size_of(t, 1);
          Tensor padded = constant_pad_nd(t, {before, after});
          before = before + size_of(t, 1);
          return padded;
        }));
      },
};

TAPER_OP(_chunk_cat, "aten::_chunk_cat(Tensor[] tensors, int dim, int num_chunks) -> Tensor"){
  .ref =
      [](const Args& a) {
        check(a.num_chunks > 0 && !a.tensors.empty(),
              "expected some tensors and a positive number of chunks");
        const int64_t dim = wrap_dim(a.dim, a.tensors[0].dim());
        // Pads a tensor to a multiple of the number of chunks, and flattens each chunk.
        const auto chunked = [&](const Tensor& t) {
          check_same_dtype(t, a.tensors[0]);
          check(t.numel() > 0 && (a.dim >= 0 || t.dim() == a.tensors[0].dim()),
                "shape {} cannot be cut along dimension {}", t.shape(), a.dim);
          const Size length = (size_of(t, dim) + a.num_chunks - 1) / a.num_chunks;
          SizeList sizes = sizes_of(t);
          sizes[dim] = length * a.num_chunks;
          return pad_to(t, sizes).unflatten(dim, {a.num_chunks, length}).flatten(dim + 1);
        };
        return cat(map_tensors(a.tensors, chunked), -1);
      },
};

}  // namespace taper::detail
