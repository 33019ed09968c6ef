// Copying, converting, filling and rearranging.
#include "backends/cpu/kernels/pointwise/pointwise.h"
#include "backends/gpu/codegen/kernels/table.h"
#include "backends/gpu/timing.h"

namespace taper::detail::gpu {
namespace {

bool lies_alike(const Tensor& to, const Tensor& from) {
  return to.dtype() == from.dtype() && to.shape() == from.shape() && is_dense(to) &&
         is_dense(from, order_of(to));
}

// With the source's strides and first element given, since no tensor has negative strides.
void copy_by_strides(const Tensor& to, const Tensor& from, const Shape& strides, int64_t first = 0) {
  const bool is_plain = to.dtype() == from.dtype();
  const DType compute = is_plain ? as_bits(to).dtype()
                        : to.dtype() == DType::float64 || is_integral(from.dtype())
                            ? compute_type(to.dtype())
                            : compute_type(from.dtype());
  Kernel(is_plain ? "copy" : "convert", to.device(), compute, to.numel())
      .writes("out", is_plain ? as_bits(to) : to)
      .reads("in", is_plain ? as_bits(from) : from)
      .size("first", first)
      .for_each(Space{to.shape()}.with("out", to).with("in", strides).sorted_by(),
                "  set_out(out_at, in(first + in_at));");
}

void copy_on_cpu(const Tensor& to, const Tensor& from) {
  cpu::copy(Context(), to.shape(), {pointer(to), to.dtype(), to.strides()},
            {pointer(from), from.dtype(), broadcast_strides(from, to.shape())});
}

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
  full({}, value, out.dtype(), std::nullopt, Device());  // It refuses what does not fit.
  copy_elements(out, wrap(value));
}

void pad(const op_constant_pad_nd::Args& a, const Tensor& out) {
  Tensor from = a.self;
  Tensor inside = out;
  for (int64_t i = 0; i < a.pad.size(); i += 2) {
    const int64_t dim = out.dim() - 1 - i / 2;
    const int64_t before = a.pad[i].value();
    from = from.slice(dim, std::max<int64_t>(-before, 0),
                      from.size(dim) + std::min<int64_t>(a.pad[i + 1].value(), 0));
    inside = inside.narrow(dim, std::max<int64_t>(before, 0), from.size(dim));
  }
  if (inside.numel() < out.numel()) copy_elements(out, wrap(a.value));
  copy_elements(inside, from);
}

void count_up(const op_arange_start_step::Args& a, const Tensor& out) {
  const bool is_whole = is_integral(out.dtype());
  const bool has_float64 = gpu_of(out.device()).driver().properties().has_float64;
  Kernel("arange", out.device(),
         is_whole      ? DType::int64
         : has_float64 ? DType::float64
                       : DType::float32,
         INT64_MAX)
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

Tensor in_order(const Tensor& t, const Shape& order) {
  if (is_dense(t, order)) return t;
  Tensor copy = allocate({t.shape(), t.dtype(), dense_strides(t.shape(), order)}, t.device());
  copy_elements(copy, t);
  return copy;
}

void copy_elements(const Tensor& to, const Tensor& from) {
  if (to.numel() == 0) return;
  const Device target = to.device();
  const Device source = from.device();
  if (!target.is_gpu() && !source.is_gpu()) return copy_on_cpu(to, from);
  const int64_t span = extent(from.shape(), from.strides());
  if (!source.is_gpu() && span == 1) {  // A number goes as the kernel's argument.
    const Tensor number = allocate({{}, to.dtype()});
    Geometry first(from);
    first.shape = first.strides = {};
    copy_on_cpu(number, make_view(first));
    return copy_by_strides(to, number, Shape::filled(to.dim(), 0));
  }
  if (lies_alike(to, from)) {
    const TimedWork timed(gpu_of(source.is_gpu() ? source : target), source == target  ? "copy"
                                                                     : source.is_gpu() ? "download"
                                                                                       : "upload");
    return transfer(address(to), target, address(from), source, nbytes(to));
  }
  if (source != target)
    return copy_elements(to, moved(span > from.numel() ? in_order(from, order_of(from)) : from, target));
  const auto either = [&](auto test) {
    return to.dtype() != from.dtype() && (test(to.dtype()) || test(from.dtype()));
  };
  if (either(is_complex)) return copy_complex(to, from);
  if (either([](DType t) { return t == DType::float64; }) &&
      !gpu_of(target).driver().properties().has_float64) {
    const Tensor converted = allocate({from.shape(), to.dtype()});
    copy_elements(converted, from);
    return copy_elements(to, converted);
  }
  copy_by_strides(to, from, broadcast_strides(from, to.shape()));
}

void add_copies(KernelTable& table) {
  const auto copy_self = [](const auto& a, const Tensor& out) { copy_elements(out, a.self); };
  const auto fill = [](const auto& a, const Tensor& out) { fill_with(out, a.fill_value); };
  const auto leave = [](const auto&, const Tensor&) {};
  const auto join = [](const auto& a, const Tensor& out) {
    const int64_t dim = wrap_dim(a.dim, out.dim());
    for (int64_t start = 0; const Tensor& t : a.tensors) {
      if (t.numel() == 0) continue;
      const Tensor place = out.narrow(dim, std::exchange(start, start + t.size(dim)), t.size(dim));
      if (address(t) != address(place)) copy_elements(place, t);  // A plan may have had it written there.
    }
  };
  const auto reverse = [](const auto& a, const Tensor& out) {
    Shape strides = a.self.strides();
    int64_t first = 0;
    for (int64_t i = 0; out.dim() > 0 && i < a.dims.size(); ++i) {
      const int64_t d = wrap_dim(a.dims[i], out.dim());
      first += (out.size(d) - 1) * std::exchange(strides[d], -strides[d]);
    }
    copy_by_strides(out, a.self, strides, first);
  };
  for (Implementation* added :
       {&table.add<op_clone>(copy_self), &table.add<op__to_copy>(copy_self), &table.add<op_full>(fill),
        &table.add<op_full_like>(fill), &table.add<op_new_full>(fill),
        &table.add<op_empty_memory_format>(leave), &table.add<op_empty_strided>(leave),
        &table.add<op_empty_like>(leave), &table.add<op_new_empty>(leave), &table.add<op_cat>(join),
        &table.add<op_flip>(reverse),
        &table.add<op_constant_pad_nd>([](const auto& a, const Tensor& out) { pad(a, out); }),
        &table.add<op_copy_>([](const auto& a) {
          copy_elements(a.self, may_overlap(a.self, a.src) ? a.src.clone() : a.src);
        })})
    added->only_moves = true;
  table.add<op_arange_start_step>([](const auto& a, const Tensor& out) { count_up(a, out); });
}

}  // namespace taper::detail::gpu
