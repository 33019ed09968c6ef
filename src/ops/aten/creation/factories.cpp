// Factory operators, which make a tensor from sizes and numbers. `empty` has no `cpu`, since allocating is
// all it does.
#include "ops/support/define.h"

namespace taper::detail {
namespace {

DType default_dtype(const Scalar& value) {
  if (value.is_bool()) return DType::bool_;
  if (value.is_integer()) return DType::int64;
  return value.is_complex() ? DType::complex64 : DType::float32;
}

void fill_with(const Context& c, const Tensor& out, const Scalar& value) {
  copy_into(c, out, as_dense(wrap(check_fits(value, out.dtype())), out.dtype()));
}

// Sets out[i] = element(i) for a vector, computing in the type T.
template <class T, class Element>
void tabulate(const Context& c, const Tensor& out, Element element) {
  fill_as_dense(c, out, dtype_of<T>(), {0}, [&](const Tensor& t) {
    T* data = pointer<T>(t);
    for (int64_t i = 0; i < t.numel(); ++i) data[i] = element(i);
  });
}

bool all_integral(const Scalar& a, const Scalar& b, const Scalar& c) {
  return !a.is_floating_point() && !b.is_floating_point() && !c.is_floating_point();
}

// Checks the ends of linspace or logspace, and returns the result's dtype.
template <class Args>
DType linspace_dtype(const Args& a) {
  check(a.start.dim() == 0 && a.end.dim() == 0, "the ends must be numbers, but have shapes {} and {}",
        a.start.shape(), a.end.shape());
  const bool has_complex = is_complex(a.start.dtype()) || is_complex(a.end.dtype());
  const DType dtype = a.dtype.value_or(has_complex ? DType::complex64 : DType::float32);
  check(!has_complex || is_complex(dtype), "complex ends cannot give {}", dtype);
  return dtype;
}

template <class Args>
Tensor triangle_indices(const Args& a, bool lower) {
  check(a.row >= 0 && a.col >= 0, "a matrix cannot have {} rows and {} columns", a.row, a.col);
  const int64_t offset = std::clamp(a.offset, -a.row, a.col);
  const Tensor all = ones({a.row, a.col}, DType::bool_, a.layout, a.device);
  // The count is worked out ahead, so that the result's shape does not depend on data. The elements on or
  // below a diagonal form a triangle, less the parts of it that lie outside the matrix.
  const auto count_below = [&](int64_t diagonal) {
    const auto triangle_number = [](int64_t side) {
      return side > 0 ? checked_mul(side, checked_add(side, 1)) / 2 : 0;
    };
    const int64_t side = checked_add(a.row, diagonal);
    return triangle_number(side) - triangle_number(diagonal) - triangle_number(side - a.col) +
           triangle_number(diagonal - a.col);
  };
  const int64_t count = lower ? count_below(offset) : all.numel() - count_below(offset - 1);
  return nonzero_static(lower ? tril(all, offset) : triu(all, offset), count)
      .t()
      .to(a.dtype.value_or(DType::int64));
}

}  // namespace

TAPER_OP(empty_memory_format,
         "aten::empty.memory_format(SymInt[] size, *, ScalarType? dtype=None, Layout? layout=None, Device? "
         "device=None, bool? pin_memory=None, MemoryFormat? memory_format=None) -> Tensor"){
  .meta =
      [](const Args& a) {
        const Shape shape = values(a.size);
        return Spec{shape, a.dtype.value_or(DType::float32),
                    dense_strides(shape, order_of(a.memory_format.value_or(kContiguous), shape.size()))};
      },
};

TAPER_OP(empty_strided,
         "aten::empty_strided(SymInt[] size, SymInt[] stride, *, ScalarType? dtype=None, Layout? "
         "layout=None, Device? device=None, bool? pin_memory=None) -> Tensor"){
  .meta =
      [](const Args& a) {
        extent(values(a.size), values(a.stride));  // Checks the sizes and strides.
        return Spec{values(a.size), a.dtype.value_or(DType::float32), values(a.stride)};
      },
};

TAPER_OP(empty_like,
         "aten::empty_like(Tensor self, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, "
         "bool? pin_memory=None, MemoryFormat? memory_format=None) -> Tensor"){
  .tags = Tag::no_gradient,
  .meta = [](const Args& a) { return like_spec(a.self, a.dtype.value_or(a.self.dtype()), a.memory_format); },
};

TAPER_OP(new_empty,
         "aten::new_empty(Tensor self, SymInt[] size, *, ScalarType? dtype=None, Layout? layout=None, "
         "Device? device=None, bool? pin_memory=None) -> Tensor"){
  .tags = Tag::no_gradient,
  .meta = [](const Args& a) { return Spec{values(a.size), a.dtype.value_or(a.self.dtype())}; }};

TAPER_OP(empty_permuted,
         "aten::empty_permuted(SymInt[] size, int[] physical_layout, *, ScalarType? dtype=None, Layout? "
         "layout=None, Device? device=None, bool? pin_memory=None) -> Tensor"){
  .ref =
      [](const Args& a) {
        SizeList sizes;
        for (const int64_t d : a.physical_layout) sizes.push_back(a.size[wrap_dim(d, a.size.size())]);
        return empty(sizes, a.dtype, a.layout, a.device)
            .movedim(row_major_order(a.size.size()), a.physical_layout);
      },
};

TAPER_OP(full,
         "aten::full(SymInt[] size, Scalar fill_value, *, ScalarType? dtype=None, Layout? layout=None, "
         "Device? device=None, bool? pin_memory=None) -> Tensor"){
  .meta = [](const Args& a) { return Spec{values(a.size), a.dtype.value_or(default_dtype(a.fill_value))}; },
  .cpu = [](const Context& c, const Args& a, const Tensor& out) { fill_with(c, out, a.fill_value); },
};

TAPER_OP(full_like,
         "aten::full_like(Tensor self, Scalar fill_value, *, ScalarType? dtype=None, Layout? layout=None, "
         "Device? device=None, bool? pin_memory=None, MemoryFormat? memory_format=None) -> Tensor"){
  .tags = Tag::no_gradient,
  .meta = [](const Args& a) { return like_spec(a.self, a.dtype.value_or(a.self.dtype()), a.memory_format); },
  .cpu = [](const Context& c, const Args& a, const Tensor& out) { fill_with(c, out, a.fill_value); },
};

TAPER_OP(new_full,
         "aten::new_full(Tensor self, SymInt[] size, Scalar fill_value, *, ScalarType? dtype=None, Layout? "
         "layout=None, Device? device=None, bool? pin_memory=None) -> Tensor"){
  .tags = Tag::no_gradient,
  .meta = [](const Args& a) { return Spec{values(a.size), a.dtype.value_or(a.self.dtype())}; },
  .cpu = [](const Context& c, const Args& a, const Tensor& out) { fill_with(c, out, a.fill_value); },
};

TAPER_OP(zeros,
         "aten::zeros(SymInt[] size, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, "
         "bool? pin_memory=None) -> Tensor"){
  .ref = [](const Args& a) { return full(a.size, 0.0, a.dtype, a.layout, a.device); }};
TAPER_OP(ones,
         "aten::ones(SymInt[] size, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, "
         "bool? pin_memory=None) -> Tensor"){
  .ref = [](const Args& a) { return full(a.size, 1.0, a.dtype, a.layout, a.device); }};
TAPER_OP(scalar_tensor,
         "aten::scalar_tensor(Scalar s, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, "
         "bool? pin_memory=None) -> Tensor"){
  .ref = [](const Args& a) { return full({}, a.s, a.dtype.value_or(DType::float32), a.layout, a.device); },
};

TAPER_OP(zeros_like,
         "aten::zeros_like(Tensor self, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, "
         "bool? pin_memory=None, MemoryFormat? memory_format=None) -> Tensor"){
  .ref =
      [](const Args& a) { return full_like(a.self, 0, a.dtype, a.layout, a.device, kNone, a.memory_format); },
};

TAPER_OP(ones_like,
         "aten::ones_like(Tensor self, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, "
         "bool? pin_memory=None, MemoryFormat? memory_format=None) -> Tensor"){
  .ref =
      [](const Args& a) { return full_like(a.self, 1, a.dtype, a.layout, a.device, kNone, a.memory_format); },
};

TAPER_OP(new_zeros,
         "aten::new_zeros(Tensor self, SymInt[] size, *, ScalarType? dtype=None, Layout? layout=None, "
         "Device? device=None, bool? pin_memory=None) -> Tensor"){
  .ref = [](const Args& a) { return a.self.new_full(a.size, 0, a.dtype, a.layout, a.device); }};
TAPER_OP(new_ones,
         "aten::new_ones(Tensor self, SymInt[] size, *, ScalarType? dtype=None, Layout? layout=None, Device? "
         "device=None, bool? pin_memory=None) -> Tensor"){
  .ref = [](const Args& a) { return a.self.new_full(a.size, 1, a.dtype, a.layout, a.device); }};
TAPER_OP(fill_Scalar, "aten::fill.Scalar(Tensor self, Scalar value) -> Tensor"){
  .ref = [](const Args& a) { return full_like(a.self, a.value); },
  .vjp = {Arg::self, kNothing, [](const Args&, const Back& b) { return zeros_like(b.grad); }},
};
TAPER_OP(fill__Scalar, "aten::fill_.Scalar(Tensor(a!) self, Scalar value) -> Tensor(a!)"){
  .ref = [](const Args& a) { return a.self.copy_(wrap(check_fits(a.value, a.self.dtype()))); }};
TAPER_OP(zero, "aten::zero(Tensor self) -> Tensor"){.ref = [](const Args& a) { return fill(a.self, 0); }};
TAPER_OP(zero_, "aten::zero_(Tensor(a!) self) -> Tensor(a!)"){
  .ref = [](const Args& a) { return a.self.fill_(0); }};

TAPER_OP(fill_Tensor, "aten::fill.Tensor(Tensor self, Tensor value) -> Tensor"){
  .ref =
      [](const Args& a) {
        check_rank(a.value, 0, 0, "the value");
        return copy(a.self, a.value);
      },
};

TAPER_OP(arange_start_step,
         "aten::arange.start_step(Scalar start, Scalar end, Scalar step=1, *, ScalarType? dtype=None, "
         "Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor"){
  .meta =
      [](const Args& a) {
        const bool integral = all_integral(a.start, a.end, a.step);
        const DType dtype = a.dtype.value_or(integral ? DType::int64 : DType::float32);
        const double span = a.end.to<double>() - a.start.to<double>();
        const auto step = a.step.to<double>();
        check(dtype != DType::bool_ && step != 0 && std::isfinite(span) && span * step >= 0,
              "steps of {} do not lead from {} to {} in {}", a.step, a.start, a.end, dtype);
        if (!integral && dtype != DType::int64)
          return Spec{{Scalar(std::ceil(span / step)).to<int64_t>()}, dtype};
        // Integer arithmetic gives the exact length even beyond 2^53.
        const Scalar length = apply(Arithmetic::sub, a.end.to<int64_t>(), a.start.to<int64_t>());
        return Spec{{apply(Arithmetic::ceildiv, length, a.step.to<int64_t>()).to<int64_t>()}, dtype};
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        if (is_integral(out.dtype())) {
          const auto start = a.start.to<int64_t>();
          const auto step = a.step.to<int64_t>();
          return tabulate<int64_t>(c, out, [=](int64_t i) { return start + i * step; });
        }
        const auto start = a.start.to<double>();
        const auto step = a.step.to<double>();
        tabulate<double>(c, out, [=](int64_t i) { return start + static_cast<double>(i) * step; });
      },
};

TAPER_OP(arange,
         "aten::arange(Scalar end, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, "
         "bool? pin_memory=None) -> Tensor"){
  .ref = [](const Args& a) { return arange(0, a.end, 1, a.dtype, a.layout, a.device); }};
TAPER_OP(arange_start,
         "aten::arange.start(Scalar start, Scalar end, *, ScalarType? dtype=None, Layout? layout=None, "
         "Device? device=None, bool? pin_memory=None) -> Tensor"){
  .ref = [](const Args& a) { return arange(a.start, a.end, 1, a.dtype, a.layout, a.device); }};

TAPER_OP(linspace,
         "aten::linspace(Scalar start, Scalar end, int steps, *, ScalarType? dtype=None, Layout? "
         "layout=None, Device? device=None, bool? pin_memory=None) -> Tensor"){
  .ref =
      [](const Args& a) {
        return linspace(wrap(a.start), wrap(a.end), a.steps, a.dtype, a.layout, a.device);
      },
};

TAPER_OP(logspace,
         "aten::logspace(Scalar start, Scalar end, int steps, float base=10., *, ScalarType? dtype=None, "
         "Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor"){
  .ref =
      [](const Args& a) {
        return logspace(wrap(a.start), wrap(a.end), a.steps, a.base, a.dtype, a.layout, a.device);
      },
};

TAPER_OP(eye,
         "aten::eye(SymInt n, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? "
         "pin_memory=None) -> Tensor"){
  .ref = [](const Args& a) { return eye(a.n, a.n, a.dtype, a.layout, a.device); }};
TAPER_OP(eye_m,
         "aten::eye.m(SymInt n, SymInt m, *, ScalarType? dtype=None, Layout? layout=None, Device? "
         "device=None, bool? pin_memory=None) -> Tensor"){
  .ref =
      [](const Args& a) {
        return (arange(a.n, kNone, a.layout, a.device).unsqueeze(1) == arange(a.m))
            .to(a.dtype.value_or(DType::float32));
      },
};

TAPER_OP(one_hot, "aten::one_hot(Tensor self, int num_classes=-1) -> Tensor"){
  .ref =
      [](const Args& a) {
        check(a.self.dtype() == DType::int64, "the classes must be int64, not {}", a.self.dtype());
        const Size classes = a.num_classes == -1 ? as_size(max(a.self).item()) + 1 : Size(a.num_classes);
        return a.self.new_zeros(sizes_of(a.self) + SizeList{classes}).scatter_(-1, a.self.unsqueeze(-1), 1);
      },
};

TAPER_OP(triu_indices,
         "aten::triu_indices(int row, int col, int offset=0, *, ScalarType? dtype=4, Layout? layout=None, "
         "Device? device=None, bool? pin_memory=None) -> Tensor"){
  .ref = [](const Args& a) { return triangle_indices(a, false); }};

TAPER_OP(tril_indices,
         "aten::tril_indices(int row, int col, int offset=0, *, ScalarType? dtype=4, Layout? layout=None, "
         "Device? device=None, bool? pin_memory=None) -> Tensor"){
  .ref = [](const Args& a) { return triangle_indices(a, true); }};

// Each value is computed from the nearer end, so that both ends are exact.
TAPER_OP(linspace_Tensor_Tensor,
         "aten::linspace.Tensor_Tensor(Tensor start, Tensor end, int steps, *, ScalarType? dtype=None, "
         "Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor"){
  .tags = Tag::no_gradient,
  .ref =
      [](const Args& a) {
        const DType dtype = linspace_dtype(a);
        check(a.steps >= 0 && (dtype != DType::bool_ || a.steps <= 1), "cannot make {} steps of {}", a.steps,
              dtype);
        // As in PyTorch, the ends are truncated first if the result holds integers.
        const auto endpoint = [&](const Tensor& t) {
          return (is_integral(dtype) ? trunc(t) : t).to(widest_type(dtype));
        };
        const Tensor start = endpoint(a.start);
        const Tensor end = endpoint(a.end);
        const Tensor i = arange(a.steps, DType::float64, a.layout, a.device);
        const int64_t last = std::max<int64_t>(a.steps - 1, 1);
        const Tensor step = (end - start) / last;
        return where(i == 0, start, where(i < a.steps / 2, start + step * i, end - step * (last - i)))
            .to(dtype);
      },
};

TAPER_OP(linspace_Tensor_Scalar,
         "aten::linspace.Tensor_Scalar(Tensor start, Scalar end, int steps, *, ScalarType? dtype=None, "
         "Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor"){
  .ref = [](const Args& a) { return linspace(a.start, wrap(a.end), a.steps, a.dtype, a.layout, a.device); }};
TAPER_OP(linspace_Scalar_Tensor,
         "aten::linspace.Scalar_Tensor(Scalar start, Tensor end, int steps, *, ScalarType? dtype=None, "
         "Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor"){
  .ref = [](const Args& a) { return linspace(wrap(a.start), a.end, a.steps, a.dtype, a.layout, a.device); }};

TAPER_OP(logspace_Tensor_Tensor,
         "aten::logspace.Tensor_Tensor(Tensor start, Tensor end, int steps, float base=10., *, ScalarType? "
         "dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor"){
  .tags = Tag::no_gradient,
  .ref =
      [](const Args& a) {
        const DType dtype = linspace_dtype(a);
        const auto endpoint = [&](const Tensor& t) { return is_integral(dtype) ? trunc(t) : t; };
        return pow(a.base, linspace(endpoint(a.start), endpoint(a.end), a.steps, widest_type(dtype), a.layout,
                                    a.device))
            .to(dtype);
      },
};

TAPER_OP(logspace_Tensor_Scalar,
         "aten::logspace.Tensor_Scalar(Tensor start, Scalar end, int steps, float base=10., *, ScalarType? "
         "dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor"){
  .ref =
      [](const Args& a) {
        return logspace(a.start, wrap(a.end), a.steps, a.base, a.dtype, a.layout, a.device);
      },
};
TAPER_OP(logspace_Scalar_Tensor,
         "aten::logspace.Scalar_Tensor(Scalar start, Tensor end, int steps, float base=10., *, ScalarType? "
         "dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor"){
  .ref =
      [](const Args& a) {
        return logspace(wrap(a.start), a.end, a.steps, a.base, a.dtype, a.layout, a.device);
      },
};

TAPER_OP(new_empty_strided,
         "aten::new_empty_strided(Tensor self, SymInt[] size, SymInt[] stride, *, ScalarType? dtype=None, "
         "Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor"){
  .tags = Tag::no_gradient,
  .ref =
      [](const Args& a) {
        return empty_strided(a.size, a.stride, a.dtype.value_or(a.self.dtype()), a.layout, a.device);
      },
};

}  // namespace taper::detail
