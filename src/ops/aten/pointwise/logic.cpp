// Comparisons, logical and bitwise operators, and selection by a mask.
#include "ops/support/define.h"

namespace taper::detail {
namespace {

Tensor to_bool_mask(const Tensor& t) { return t.to(DType::bool_); }

}  // namespace

TAPER_OP(eq_Tensor, "aten::eq.Tensor(Tensor self, Tensor other) -> Tensor"){
  .map = [](const Args& a) { return Map{PointwiseOp::eq, Promotion::to_bool, {&a.self, &a.other}}; }};
TAPER_OP(ne_Tensor, "aten::ne.Tensor(Tensor self, Tensor other) -> Tensor"){
  .map = [](const Args& a) { return Map{PointwiseOp::ne, Promotion::to_bool, {&a.self, &a.other}}; }};
TAPER_OP(lt_Tensor, "aten::lt.Tensor(Tensor self, Tensor other) -> Tensor"){
  .map = [](const Args& a) { return Map{PointwiseOp::lt, Promotion::to_bool, {&a.self, &a.other}}; }};
TAPER_OP(le_Tensor, "aten::le.Tensor(Tensor self, Tensor other) -> Tensor"){
  .map = [](const Args& a) { return Map{PointwiseOp::le, Promotion::to_bool, {&a.self, &a.other}}; }};
TAPER_OP(gt_Tensor, "aten::gt.Tensor(Tensor self, Tensor other) -> Tensor"){
  .map = [](const Args& a) { return Map{PointwiseOp::lt, Promotion::to_bool, {&a.other, &a.self}}; }};
TAPER_OP(ge_Tensor, "aten::ge.Tensor(Tensor self, Tensor other) -> Tensor"){
  .map = [](const Args& a) { return Map{PointwiseOp::le, Promotion::to_bool, {&a.other, &a.self}}; }};
TAPER_OP(eq_Scalar, "aten::eq.Scalar(Tensor self, Scalar other) -> Tensor"){
  .ref = [](const Args& a) { return eq(a.self, wrap(a.other)); }};
TAPER_OP(ne_Scalar, "aten::ne.Scalar(Tensor self, Scalar other) -> Tensor"){
  .ref = [](const Args& a) { return ne(a.self, wrap(a.other)); }};
TAPER_OP(lt_Scalar, "aten::lt.Scalar(Tensor self, Scalar other) -> Tensor"){
  .ref = [](const Args& a) { return lt(a.self, wrap(a.other)); }};
TAPER_OP(le_Scalar, "aten::le.Scalar(Tensor self, Scalar other) -> Tensor"){
  .ref = [](const Args& a) { return le(a.self, wrap(a.other)); }};
TAPER_OP(gt_Scalar, "aten::gt.Scalar(Tensor self, Scalar other) -> Tensor"){
  .ref = [](const Args& a) { return gt(a.self, wrap(a.other)); }};
TAPER_OP(ge_Scalar, "aten::ge.Scalar(Tensor self, Scalar other) -> Tensor"){
  .ref = [](const Args& a) { return ge(a.self, wrap(a.other)); }};
TAPER_OP(greater_Tensor, "aten::greater.Tensor(Tensor self, Tensor other) -> Tensor"){
  .ref = [](const Args& a) { return a.self > a.other; }};
TAPER_OP(greater_Scalar, "aten::greater.Scalar(Tensor self, Scalar other) -> Tensor"){
  .ref = [](const Args& a) { return a.self > a.other; }};
TAPER_OP(less_Tensor, "aten::less.Tensor(Tensor self, Tensor other) -> Tensor"){
  .ref = [](const Args& a) { return a.self < a.other; }};
TAPER_OP(less_Scalar, "aten::less.Scalar(Tensor self, Scalar other) -> Tensor"){
  .ref = [](const Args& a) { return a.self < a.other; }};

TAPER_OP(bitwise_left_shift_Tensor, "aten::bitwise_left_shift.Tensor(Tensor self, Tensor other) -> Tensor"){
  .map = [](const Args& a) { return Map{PointwiseOp::shift_left, Promotion::integers, {&a.self, &a.other}}; },
};

TAPER_OP(bitwise_right_shift_Tensor, "aten::bitwise_right_shift.Tensor(Tensor self, Tensor other) -> Tensor"){
  .map =
      [](const Args& a) { return Map{PointwiseOp::shift_right, Promotion::integers, {&a.self, &a.other}}; },
};

TAPER_OP(bitwise_left_shift_Tensor_Scalar,
         "aten::bitwise_left_shift.Tensor_Scalar(Tensor self, Scalar other) -> Tensor"){
  .ref = [](const Args& a) { return bitwise_left_shift(a.self, wrap(a.other)); }};
TAPER_OP(bitwise_right_shift_Tensor_Scalar,
         "aten::bitwise_right_shift.Tensor_Scalar(Tensor self, Scalar other) -> Tensor"){
  .ref = [](const Args& a) { return bitwise_right_shift(a.self, wrap(a.other)); }};
TAPER_OP(__lshift___Tensor, "aten::__lshift__.Tensor(Tensor self, Tensor other) -> Tensor"){
  .ref = [](const Args& a) { return bitwise_left_shift(a.self, a.other); }};
TAPER_OP(__lshift___Scalar, "aten::__lshift__.Scalar(Tensor self, Scalar other) -> Tensor"){
  .ref = [](const Args& a) { return bitwise_left_shift(a.self, a.other); }};
TAPER_OP(__rshift___Tensor, "aten::__rshift__.Tensor(Tensor self, Tensor other) -> Tensor"){
  .ref = [](const Args& a) { return bitwise_right_shift(a.self, a.other); }};
TAPER_OP(__rshift___Scalar, "aten::__rshift__.Scalar(Tensor self, Scalar other) -> Tensor"){
  .ref = [](const Args& a) { return bitwise_right_shift(a.self, a.other); }};

TAPER_OP(bitwise_and_Tensor, "aten::bitwise_and.Tensor(Tensor self, Tensor other) -> Tensor"){
  .map =
      [](const Args& a) { return Map{PointwiseOp::bitwise_and, Promotion::integers, {&a.self, &a.other}}; },
};

TAPER_OP(bitwise_and_Scalar, "aten::bitwise_and.Scalar(Tensor self, Scalar other) -> Tensor"){
  .ref = [](const Args& a) { return bitwise_and(a.self, wrap(a.other)); }};
TAPER_OP(__and___Tensor, "aten::__and__.Tensor(Tensor self, Tensor other) -> Tensor"){
  .ref = [](const Args& a) { return bitwise_and(a.self, a.other); }};
TAPER_OP(__and___Scalar, "aten::__and__.Scalar(Tensor self, Scalar other) -> Tensor"){
  .ref = [](const Args& a) { return bitwise_and(a.self, a.other); }};
TAPER_OP(logical_and, "aten::logical_and(Tensor self, Tensor other) -> Tensor"){
  .ref = [](const Args& a) { return bitwise_and(to_bool_mask(a.self), to_bool_mask(a.other)); }};

TAPER_OP(bitwise_or_Tensor, "aten::bitwise_or.Tensor(Tensor self, Tensor other) -> Tensor"){
  .map = [](const Args& a) { return Map{PointwiseOp::bitwise_or, Promotion::integers, {&a.self, &a.other}}; },
};

TAPER_OP(bitwise_or_Scalar, "aten::bitwise_or.Scalar(Tensor self, Scalar other) -> Tensor"){
  .ref = [](const Args& a) { return bitwise_or(a.self, wrap(a.other)); }};
TAPER_OP(__or___Tensor, "aten::__or__.Tensor(Tensor self, Tensor other) -> Tensor"){
  .ref = [](const Args& a) { return bitwise_or(a.self, a.other); }};
TAPER_OP(__or___Scalar, "aten::__or__.Scalar(Tensor self, Scalar other) -> Tensor"){
  .ref = [](const Args& a) { return bitwise_or(a.self, a.other); }};
TAPER_OP(logical_or, "aten::logical_or(Tensor self, Tensor other) -> Tensor"){
  .ref = [](const Args& a) { return bitwise_or(to_bool_mask(a.self), to_bool_mask(a.other)); }};

TAPER_OP(bitwise_xor_Tensor, "aten::bitwise_xor.Tensor(Tensor self, Tensor other) -> Tensor"){
  .map =
      [](const Args& a) { return Map{PointwiseOp::bitwise_xor, Promotion::integers, {&a.self, &a.other}}; },
};

TAPER_OP(bitwise_xor_Scalar, "aten::bitwise_xor.Scalar(Tensor self, Scalar other) -> Tensor"){
  .ref = [](const Args& a) { return bitwise_xor(a.self, wrap(a.other)); }};
TAPER_OP(__xor___Tensor, "aten::__xor__.Tensor(Tensor self, Tensor other) -> Tensor"){
  .ref = [](const Args& a) { return bitwise_xor(a.self, a.other); }};
TAPER_OP(__xor___Scalar, "aten::__xor__.Scalar(Tensor self, Scalar other) -> Tensor"){
  .ref = [](const Args& a) { return bitwise_xor(a.self, a.other); }};
TAPER_OP(logical_xor, "aten::logical_xor(Tensor self, Tensor other) -> Tensor"){
  .ref = [](const Args& a) { return bitwise_xor(to_bool_mask(a.self), to_bool_mask(a.other)); }};

TAPER_OP(where_self, "aten::where.self(Tensor condition, Tensor self, Tensor other) -> Tensor"){
  .map =
      [](const Args& a) {
        check(a.condition.dtype() == DType::bool_ || a.condition.dtype() == DType::uint8,
              "the condition must be bool, not {}", a.condition.dtype());
        return Map{PointwiseOp::where, Promotion::condition, {&a.condition, &a.self, &a.other}};
      },
  .vjp = {{Arg::self, Arg::condition,
           [](const Args& a, const Back& b) { return where(a.condition, b.grad, 0); }},
          {Arg::other, Arg::condition,
           [](const Args& a, const Back& b) { return where(a.condition, 0, b.grad); }}},
};

TAPER_OP(where_ScalarSelf, "aten::where.ScalarSelf(Tensor condition, Scalar self, Tensor other) -> Tensor"){
  .ref = [](const Args& a) { return where(a.condition, wrap(a.self), a.other); }};
TAPER_OP(where_ScalarOther, "aten::where.ScalarOther(Tensor condition, Tensor self, Scalar other) -> Tensor"){
  .ref = [](const Args& a) { return where(a.condition, a.self, wrap(a.other)); }};
TAPER_OP(where_Scalar, "aten::where.Scalar(Tensor condition, Scalar self, Scalar other) -> Tensor"){
  .ref = [](const Args& a) { return where(a.condition, wrap(a.self), wrap(a.other)); }};
TAPER_OP(masked_fill_Scalar, "aten::masked_fill.Scalar(Tensor self, Tensor mask, Scalar value) -> Tensor"){
  .ref = [](const Args& a) { return masked_fill(a.self, a.mask, scalar_tensor(a.value, a.self.dtype())); },
};

TAPER_OP(masked_fill_Tensor, "aten::masked_fill.Tensor(Tensor self, Tensor mask, Tensor value) -> Tensor"){
  .ref =
      [](const Args& a) {
        check(a.mask.dtype() == DType::bool_, "the mask must be bool, not {}", a.mask.dtype());
        check_rank(a.value, 0, 0, "the value");
        check(!is_complex(a.value.dtype()) || is_complex(a.self.dtype()),
              "the value is complex, but the tensor is {}", a.self.dtype());
        return where(a.mask, a.value.to(a.self.dtype()), a.self);
      },
};

TAPER_OP(isclose,
         "aten::isclose(Tensor self, Tensor other, float rtol=1.0000000000000001e-05, float atol=1e-08, bool "
         "equal_nan=False) -> Tensor"){
  .ref =
      [](const Args& a) {
        check_same_dtype(a.self, a.other);
        check(a.rtol >= 0 && a.atol >= 0, "the tolerances {} and {} must not be negative", a.rtol, a.atol);
        const DType dtype = float_type(a.self.dtype());
        const Tensor error = abs(a.self.to(dtype) - a.other.to(dtype));
        const Tensor close =
            (a.self == a.other) | (isfinite(error) & (error <= a.atol + abs(a.other * a.rtol)));
        return a.equal_nan ? close | (isnan(a.self) & isnan(a.other)) : close;
      },
};

TAPER_OP(isin_Tensor_Tensor,
         "aten::isin.Tensor_Tensor(Tensor elements, Tensor test_elements, *, bool assume_unique=False, bool "
         "invert=False) -> Tensor"){
  .tags = Tag::writes_exact,
  .ref =
      [](const Args& a) {
        const Tensor found = any(a.elements.unsqueeze(-1) == a.test_elements.flatten(), -1);
        return a.invert ? ~found : found;
      },
};

TAPER_OP(greater_equal_Tensor, "aten::greater_equal.Tensor(Tensor self, Tensor other) -> Tensor"){
  .ref = [](const Args& a) { return a.self >= a.other; }};
TAPER_OP(greater_equal_Scalar, "aten::greater_equal.Scalar(Tensor self, Scalar other) -> Tensor"){
  .ref = [](const Args& a) { return a.self >= a.other; }};
TAPER_OP(less_equal_Tensor, "aten::less_equal.Tensor(Tensor self, Tensor other) -> Tensor"){
  .ref = [](const Args& a) { return a.self <= a.other; }};
TAPER_OP(less_equal_Scalar, "aten::less_equal.Scalar(Tensor self, Scalar other) -> Tensor"){
  .ref = [](const Args& a) { return a.self <= a.other; }};
TAPER_OP(not_equal_Tensor, "aten::not_equal.Tensor(Tensor self, Tensor other) -> Tensor"){
  .ref = [](const Args& a) { return a.self != a.other; }};
TAPER_OP(not_equal_Scalar, "aten::not_equal.Scalar(Tensor self, Scalar other) -> Tensor"){
  .ref = [](const Args& a) { return a.self != a.other; }};
TAPER_OP(isin_Tensor_Scalar,
         "aten::isin.Tensor_Scalar(Tensor elements, Scalar test_element, *, bool assume_unique=False, bool "
         "invert=False) -> Tensor"){
  .tags = Tag::writes_exact,
  .ref = [](const Args& a) { return a.invert ? a.elements != a.test_element : a.elements == a.test_element; },
};

TAPER_OP(bitwise_and_Scalar_Tensor, "aten::bitwise_and.Scalar_Tensor(Scalar self, Tensor other) -> Tensor"){
  .ref = [](const Args& a) { return bitwise_and(wrap(a.self), a.other); }};
TAPER_OP(bitwise_or_Scalar_Tensor, "aten::bitwise_or.Scalar_Tensor(Scalar self, Tensor other) -> Tensor"){
  .ref = [](const Args& a) { return bitwise_or(wrap(a.self), a.other); }};
TAPER_OP(bitwise_xor_Scalar_Tensor, "aten::bitwise_xor.Scalar_Tensor(Scalar self, Tensor other) -> Tensor"){
  .ref = [](const Args& a) { return bitwise_xor(wrap(a.self), a.other); }};
TAPER_OP(bitwise_left_shift_Scalar_Tensor,
         "aten::bitwise_left_shift.Scalar_Tensor(Scalar self, Tensor other) -> Tensor"){
  .ref = [](const Args& a) { return bitwise_left_shift(wrap(a.self), a.other); }};
TAPER_OP(bitwise_right_shift_Scalar_Tensor,
         "aten::bitwise_right_shift.Scalar_Tensor(Scalar self, Tensor other) -> Tensor"){
  .ref = [](const Args& a) { return bitwise_right_shift(wrap(a.self), a.other); }};
TAPER_OP(isin_Scalar_Tensor,
         "aten::isin.Scalar_Tensor(Scalar element, Tensor test_elements, *, bool assume_unique=False, bool "
         "invert=False) -> Tensor"){
  .tags = Tag::writes_exact,
  .ref =
      [](const Args& a) {
        // PyTorch rounds the number to the tensor's type only if that has fewer than ten elements.
        const Tensor element = a.test_elements.numel() < 10 ? wrap(a.element) : wrap(a.element).unsqueeze(0);
        const Tensor found = any(a.test_elements == element);
        return a.invert ? ~found : found;
      },
};

}  // namespace taper::detail
