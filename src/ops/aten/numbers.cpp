// Operators that return a Python number, and the assertions that exported graphs hold.
#include "ops/support/define.h"

namespace taper::detail {

// Python's arithmetic on numbers and symbolic sizes. `function` is an Arithmetic.
TAPER_OP(arithmetic, "taper::arithmetic(int function, Scalar a, Scalar b=0, Scalar c=0) -> Scalar"){
  .direct =
      [](const Args& a) {
        check(a.function >= 0 && a.function <= static_cast<int64_t>(kLastArithmetic), "{} is not a function",
              a.function);
        return apply(static_cast<Arithmetic>(a.function), a.a, a.b, a.c);
      },
};

TAPER_OP(sym_size_int, "aten::sym_size.int(Tensor self, int dim) -> SymInt"){
  .direct = [](const Args& a) { return a.self.size(a.dim); }};

TAPER_OP(sym_numel, "aten::sym_numel(Tensor self) -> SymInt"){
  .direct = [](const Args& a) { return a.self.numel(); }};

TAPER_OP(sym_stride_int, "aten::sym_stride.int(Tensor self, int dim) -> SymInt"){
  .tags = Tag::reads_strides, .direct = [](const Args& a) { return a.self.stride(a.dim); }};

TAPER_OP(sym_storage_offset, "aten::sym_storage_offset(Tensor self) -> SymInt"){
  .tags = Tag::reads_strides, .direct = [](const Args& a) { return a.self.storage_offset(); }};

TAPER_OP(sym_is_contiguous, "aten::sym_is_contiguous(Tensor self, MemoryFormat memory_format=0) -> SymBool"){
  .tags = Tag::reads_strides,
  .direct = [](const Args& a) { return a.self.is_contiguous(a.memory_format); },
};

TAPER_OP(_local_scalar_dense, "aten::_local_scalar_dense(Tensor self) -> Scalar"){
  .tags = Tag::data_dependent,
  .direct =
      [](const Args& a) {
        check(a.self.numel() > 0, "the tensor is empty");
        // View the first element as a 0-d tensor.
        Geometry first(a.self);
        first.shape = {};
        first.strides = {};
        if (is_complex(first.dtype))
          return Scalar(*pointer<Complex>(as_dense(make_view(first), DType::complex128)));
        if (!is_integral(first.dtype))
          return Scalar(*pointer<double>(as_dense(make_view(first), DType::float64)));
        const int64_t value = *pointer<int64_t>(as_dense(make_view(first), DType::int64));
        check(value >= 0 || first.dtype != DType::uint64, "the value does not fit in int64");
        return first.dtype == DType::bool_ ? Scalar(value != 0) : Scalar(value);
      },
};

TAPER_OP(item, "aten::item(Tensor self) -> Scalar"){
  .ref =
      [](const Args& a) {
        check(a.self.numel() == 1, "only a tensor of one element is a number, and this has shape {}",
              a.self.shape());
        return _local_scalar_dense(a.self);
      },
};

TAPER_OP(is_nonzero, "aten::is_nonzero(Tensor self) -> bool"){
  .ref = [](const Args& a) { return scalar_op(Arithmetic::ne, a.self.item(), 0); }};
TAPER_OP(equal, "aten::equal(Tensor self, Tensor other) -> bool"){
  .ref =
      [](const Args& a) {
        return a.self.shape() == a.other.shape() ? all(a.self == a.other).item() : Scalar(false);
      },
};

TAPER_OP(allclose,
         "aten::allclose(Tensor self, Tensor other, float rtol=1.0000000000000001e-05, float atol=1e-08, "
         "bool equal_nan=False) -> bool"){
  .ref = [](const Args& a) { return all(isclose(a.self, a.other, a.rtol, a.atol, a.equal_nan)).item(); },
};

TAPER_OP(_assert_scalar, "aten::_assert_scalar(Scalar self, str assert_msg) -> ()"){
  .tags = Tag::effect, .direct = [](const Args& a) { check(a.self.to<bool>(), "{}", a.assert_msg); }};

TAPER_OP(_assert_async_msg, "aten::_assert_async.msg(Tensor self, str assert_msg) -> ()"){
  .tags = Tag::effect,
  .direct = [](const Args& a) { check(a.meta || is_nonzero(a.self), "{}", a.assert_msg); },
};

TAPER_OP(_assert_async, "aten::_assert_async(Tensor self) -> ()"){
  .tags = Tag::effect,
  .ref = [](const Args& a) { return _assert_async(a.self, "a check in the model failed"); },
};

// Taper chooses strides and devices for itself, so only the sizes and the dtype are compared.
TAPER_OP(_assert_tensor_metadata,
         "aten::_assert_tensor_metadata(Tensor a, SymInt[]? size=None, SymInt[]? stride=None, ScalarType? "
         "dtype=None, *, Device? device=None, Layout? layout=None) -> ()"){
  .tags = Tag::effect,
  .ref =
      [](const Args& a) {
        check(!a.size || examples(*a.size) == a.a.shape(), "expected another shape than {}", a.a.shape());
        check(a.dtype.value_or(a.a.dtype()) == a.a.dtype(), "expected {}, not {}",
              a.dtype.value_or(a.a.dtype()), a.a.dtype());
      },
};

TAPER_OP(sym_constrain_range,
         "aten::sym_constrain_range(Scalar size, *, int? min=None, int? max=None) -> ()"){
  .tags = Tag::effect,
  .direct =
      [](const Args& a) {
        const auto size = a.size.to<int64_t>();
        check(size >= a.min.value_or(size) && size <= a.max.value_or(size),
              "{} is outside the range that the model declares", size);
      },
};

TAPER_OP(sym_constrain_range_for_size,
         "aten::sym_constrain_range_for_size(Scalar size, *, int? min=None, int? max=None) -> ()"){
  .tags = Tag::effect,
  .ref = [](const Args& a) { return sym_constrain_range(a.size, a.min.value_or(0), a.max); },
};

TAPER_OP(is_same_size, "aten::is_same_size(Tensor self, Tensor other) -> bool"){
  .ref = [](const Args& a) { return Scalar(sizes_of(a.self) == sizes_of(a.other)); },
};

}  // namespace taper::detail
