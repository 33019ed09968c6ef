// Kernels that copy, convert, fill, pad, concatenate and flip.
#include "backends/cpu/kernels/pointwise/pointwise.h"
#include "backends/gpu/codegen/kernels/table.h"
#include "backends/gpu/timing.h"

namespace taper::detail::gpu {
namespace {

// Whether a plain copy of the bytes does the job.
bool has_same_layout(const Tensor& to, const Tensor& from) {
  return to.dtype() == from.dtype() && to.shape() == from.shape() && is_dense(to) &&
         is_dense(from, order_of(to));
}

// The type in which a kernel holds an element that it copies.
DType copy_compute_type(const Tensor& to, const Tensor& from) {
  if (to.dtype() == from.dtype()) return as_bits(to).dtype();
  if (to.dtype() == DType::float64 || is_integral(from.dtype())) return compute_type(to.dtype());
  return compute_type(from.dtype());
}

// Copies with a kernel. The source's strides and the offset of its first element are given separately,
// because flip needs negative strides, which no tensor has.
void copy_by_strides(const Tensor& to, const Tensor& from, const Shape& strides, int64_t first = 0) {
  const bool is_same_dtype = to.dtype() == from.dtype();
  Kernel(is_same_dtype ? "copy" : "convert", to.device(), copy_compute_type(to, from), to.numel())
      .writes("out", is_same_dtype ? as_bits(to) : to)
      .reads("in", is_same_dtype ? as_bits(from) : from)
      .size("first", first)
      .for_each(Space{to.shape()}.with("out", to).with("in", strides).sorted_by(),
                "  set_out(out_at, in(first + in_at));");
}

void copy_on_cpu(const Tensor& to, const Tensor& from) {
  cpu::copy(Context(), to.shape(), {pointer(to), to.dtype(), to.strides()},
            {pointer(from), from.dtype(), broadcast_strides(from, to.shape())});
}

// Returns `t` without the gaps between its elements, in the same memory order.
Tensor without_gaps(const Tensor& t) {
  const Shape order = order_of(t);
  if (is_dense(t, order)) return t;
  Tensor copy = allocate({t.shape(), t.dtype(), dense_strides(t.shape(), order)}, t.device());
  copy_elements(copy, t);
  return copy;
}

// Converts to or from a complex type, by copying real and imaginary parts.
void copy_complex(const Tensor& to, const Tensor& from) {
  if (is_complex(to.dtype()) && is_complex(from.dtype()))
    return copy_elements(view_as_real(to), view_as_real(from));
  if (is_complex(to.dtype())) {
    copy_elements(real(to), from);
    return copy_elements(imag(to), wrap(0));
  }
  copy_elements(to, to.dtype() == DType::bool_ ? (real(from) != 0) | (imag(from) != 0) : real(from));
}

void fill_with(const Tensor& out, const Scalar& value) {
  // Making a scalar on the CPU raises the usual error if the value does not fit the type.
  full({}, value, out.dtype(), std::nullopt, Device());
  copy_elements(out, wrap(value));
}

// Fills the result with the value, and then copies the input into its interior. Negative padding crops the
// input.
void pad_with_constant(const op_constant_pad_nd::Args& a, const Tensor& out) {
  Tensor from = a.self;
  Tensor interior = out;
  for (int64_t i = 0; i < a.pad.size(); i += 2) {
    const int64_t dim = out.dim() - 1 - i / 2;
    const int64_t before = a.pad[i].value();
    from = from.slice(dim, std::max<int64_t>(-before, 0),
                      from.size(dim) + std::min<int64_t>(a.pad[i + 1].value(), 0));
    interior = interior.narrow(dim, std::max<int64_t>(before, 0), from.size(dim));
  }
  if (interior.numel() < out.numel()) copy_elements(out, wrap(a.value));
  copy_elements(interior, from);
}

void fill_arange(const op_arange_start_step::Args& a, const Tensor& out) {
  const bool has_float64 = gpu_of(out.device()).driver().properties().has_float64;
  const DType widest_float = has_float64 ? DType::float64 : DType::float32;
  Kernel("arange", out.device(), is_integral(out.dtype()) ? DType::int64 : widest_float, INT64_MAX)
      .writes("out", out)
      .number("start", a.start)
      .number("by", a.step)
      .for_each({{out.numel()}}, "  set_out(index, start + (T)index * by);");
}

}  // namespace

Tensor as_bits(const Tensor& t) {
  Geometry geometry(t);
  constexpr std::array kBySize = {DType::uint8, DType::int16, DType::int32, DType::int64, DType::complex128};
  geometry.dtype = kBySize[std::countr_zero<uint64_t>(itemsize(t.dtype()))];
  return make_view(geometry);
}

void copy_elements(const Tensor& to, const Tensor& from) {
  if (to.numel() == 0) return;
  const Device target = to.device();
  const Device source = from.device();
  if (!target.is_gpu() && !source.is_gpu()) return copy_on_cpu(to, from);
  const int64_t span = extent(from.shape(), from.strides());
  if (!source.is_gpu() && span == 1) {  // A scalar is passed to the kernel by value.
    const Tensor number = allocate({{}, to.dtype()});
    Geometry first(from);
    first.shape = first.strides = {};
    copy_on_cpu(number, make_view(first));
    return copy_by_strides(to, number, Shape::filled(to.dim(), 0));
  }
  if (has_same_layout(to, from)) {
    const char* direction = source.is_gpu() ? "download" : "upload";
    const TimedWork timed(gpu_of(source.is_gpu() ? source : target), source == target ? "copy" : direction);
    return transfer(address(to), target, address(from), source, nbytes(to));
  }
  // Any other copy between devices is a transfer of the source's memory, and then a copy on the target.
  if (source != target)
    return copy_elements(to, moved(span > from.numel() ? without_gaps(from) : from, target));
  const auto converts = [&](auto test) {
    return to.dtype() != from.dtype() && (test(to.dtype()) || test(from.dtype()));
  };
  if (converts(is_complex)) return copy_complex(to, from);
  if (converts([](DType t) { return t == DType::float64; }) &&
      !gpu_of(target).driver().properties().has_float64) {
    // The device has no float64, so the CPU converts.
    const Tensor converted = allocate({from.shape(), to.dtype()});
    copy_elements(converted, from);
    return copy_elements(to, converted);
  }
  copy_by_strides(to, from, broadcast_strides(from, to.shape()));
}

void add_copies(KernelTable& table) {
  const auto copy_self = [](const auto& a, const Tensor& out) { copy_elements(out, a.self); };
  const auto fill = [](const auto& a, const Tensor& out) { fill_with(out, a.fill_value); };
  const auto leave_uninitialized = [](const auto&, const Tensor&) {};
  const auto concatenate = [](const auto& a, const Tensor& out) {
    const int64_t dim = wrap_dim(a.dim, out.dim());
    for (int64_t start = 0; const Tensor& t : a.tensors) {
      if (t.numel() == 0) continue;
      const Tensor slice = out.narrow(dim, start, t.size(dim));
      start += t.size(dim);
      // A plan may have had the input's producer write it straight into the result.
      if (address(t) != address(slice)) copy_elements(slice, t);
    }
  };
  const auto reverse = [](const auto& a, const Tensor& out) {
    Shape strides = a.self.strides();
    int64_t first = 0;
    for (int64_t i = 0; out.dim() > 0 && i < a.dims.size(); ++i) {
      const int64_t d = wrap_dim(a.dims[i], out.dim());
      first += (out.size(d) - 1) * strides[d];
      strides[d] = -strides[d];
    }
    copy_by_strides(out, a.self, strides, first);
  };
  for (KernelEntry* added :
       {&table.add<op_clone>(copy_self), &table.add<op__to_copy>(copy_self), &table.add<op_full>(fill),
        &table.add<op_full_like>(fill), &table.add<op_new_full>(fill),
        &table.add<op_empty_memory_format>(leave_uninitialized),
        &table.add<op_empty_strided>(leave_uninitialized), &table.add<op_empty_like>(leave_uninitialized),
        &table.add<op_new_empty>(leave_uninitialized), &table.add<op_cat>(concatenate),
        &table.add<op_flip>(reverse),
        &table.add<op_constant_pad_nd>([](const auto& a, const Tensor& out) { pad_with_constant(a, out); }),
        &table.add<op_copy_>([](const auto& a) {
          copy_elements(a.self, may_overlap(a.self, a.src) ? a.src.clone() : a.src);
        })})
    added->takes_any_dtype = true;
  table.add<op_arange_start_step>([](const auto& a, const Tensor& out) { fill_arange(a, out); });
}

}  // namespace taper::detail::gpu
