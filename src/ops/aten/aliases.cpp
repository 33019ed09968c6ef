// ATen's other names for operators that are defined elsewhere.
#include "ops/support/define.h"

namespace taper::detail {
namespace {

Tensor contiguous_copy(const Tensor& t) { return t.clone(kContiguous); }

}  // namespace

TAPER_OP(negative, "aten::negative(Tensor self) -> Tensor"){
  .ref = [](const Args& a) { return neg(a.self); },
};
TAPER_OP(absolute, "aten::absolute(Tensor self) -> Tensor"){
  .ref = [](const Args& a) { return abs(a.self); },
};
TAPER_OP(special_expit, "aten::special_expit(Tensor self) -> Tensor"){
  .ref = [](const Args& a) { return sigmoid(a.self); }};
TAPER_OP(special_erf, "aten::special_erf(Tensor self) -> Tensor"){
  .ref = [](const Args& a) { return erf(a.self); }};
TAPER_OP(multiply_Tensor, "aten::multiply.Tensor(Tensor self, Tensor other) -> Tensor"){
  .ref = [](const Args& a) { return a.self * a.other; }};
TAPER_OP(multiply_Scalar, "aten::multiply.Scalar(Tensor self, Scalar other) -> Tensor"){
  .ref = [](const Args& a) { return a.self * a.other; }};
TAPER_OP(subtract_Tensor, "aten::subtract.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor"){
  .ref = [](const Args& a) { return sub(a.self, a.other, a.alpha); }};
TAPER_OP(subtract_Scalar, "aten::subtract.Scalar(Tensor self, Scalar other, Scalar alpha=1) -> Tensor"){
  .ref = [](const Args& a) { return sub(a.self, a.other, a.alpha); }};
TAPER_OP(divide_Tensor, "aten::divide.Tensor(Tensor self, Tensor other) -> Tensor"){
  .ref = [](const Args& a) { return a.self / a.other; }};
TAPER_OP(divide_Scalar, "aten::divide.Scalar(Tensor self, Scalar other) -> Tensor"){
  .ref = [](const Args& a) { return a.self / a.other; }};
TAPER_OP(true_divide_Tensor, "aten::true_divide.Tensor(Tensor self, Tensor other) -> Tensor"){
  .ref = [](const Args& a) { return a.self / a.other; }};
TAPER_OP(true_divide_Scalar, "aten::true_divide.Scalar(Tensor self, Scalar other) -> Tensor"){
  .ref = [](const Args& a) { return a.self / a.other; }};
TAPER_OP(arctan2, "aten::arctan2(Tensor self, Tensor other) -> Tensor"){
  .ref = [](const Args& a) { return atan2(a.self, a.other); }};
TAPER_OP(arccos, "aten::arccos(Tensor self) -> Tensor"){.ref = [](const Args& a) { return acos(a.self); }};
TAPER_OP(arcsin, "aten::arcsin(Tensor self) -> Tensor"){.ref = [](const Args& a) { return asin(a.self); }};
TAPER_OP(arctan, "aten::arctan(Tensor self) -> Tensor"){.ref = [](const Args& a) { return atan(a.self); }};
TAPER_OP(arccosh, "aten::arccosh(Tensor self) -> Tensor"){.ref = [](const Args& a) { return acosh(a.self); }};
TAPER_OP(arcsinh, "aten::arcsinh(Tensor self) -> Tensor"){.ref = [](const Args& a) { return asinh(a.self); }};
TAPER_OP(arctanh, "aten::arctanh(Tensor self) -> Tensor"){.ref = [](const Args& a) { return atanh(a.self); }};
TAPER_OP(fix, "aten::fix(Tensor self) -> Tensor"){.ref = [](const Args& a) { return trunc(a.self); }};
TAPER_OP(divide_Tensor_mode,
         "aten::divide.Tensor_mode(Tensor self, Tensor other, *, str? rounding_mode) -> Tensor"){
  .ref = [](const Args& a) { return div(a.self, a.other, a.rounding_mode); }};
TAPER_OP(divide_Scalar_mode,
         "aten::divide.Scalar_mode(Tensor self, Scalar other, *, str? rounding_mode) -> Tensor"){
  .ref = [](const Args& a) { return div(a.self, a.other, a.rounding_mode); }};
TAPER_OP(row_stack, "aten::row_stack(Tensor[] tensors) -> Tensor"){
  .ref = [](const Args& a) { return vstack(a.tensors); }};
TAPER_OP(moveaxis_intlist,
         "aten::moveaxis.intlist(Tensor(a) self, int[] source, int[] destination) -> Tensor(a)"){
  .ref = [](const Args& a) { return movedim(a.self, a.source, a.destination); }};
TAPER_OP(adjoint,
         "aten::adjoint(Tensor(a) self) -> Tensor(a)"){.ref = [](const Args& a) { return mH(a.self); }};
TAPER_OP(linalg_diagonal,
         "aten::linalg_diagonal(Tensor(a) A, *, int offset=0, int dim1=-2, int dim2=-1) -> Tensor(a)"){
  .ref = [](const Args& a) { return diagonal(a.A, a.offset, a.dim1, a.dim2); }};
TAPER_OP(native_channel_shuffle, "aten::native_channel_shuffle(Tensor self, SymInt groups) -> Tensor"){
  .ref = [](const Args& a) { return channel_shuffle(a.self, a.groups); }};
TAPER_OP(special_digamma, "aten::special_digamma(Tensor self) -> Tensor"){
  .ref = [](const Args& a) { return digamma(a.self); }};
TAPER_OP(special_psi, "aten::special_psi(Tensor self) -> Tensor"){
  .ref = [](const Args& a) { return digamma(a.self); }};
TAPER_OP(special_erfc, "aten::special_erfc(Tensor self) -> Tensor"){
  .ref = [](const Args& a) { return erfc(a.self); }};
TAPER_OP(special_erfinv, "aten::special_erfinv(Tensor self) -> Tensor"){
  .ref = [](const Args& a) { return erfinv(a.self); }};
TAPER_OP(special_exp2, "aten::special_exp2(Tensor self) -> Tensor"){
  .ref = [](const Args& a) { return exp2(a.self); }};
TAPER_OP(special_expm1, "aten::special_expm1(Tensor self) -> Tensor"){
  .ref = [](const Args& a) { return expm1(a.self); }};
TAPER_OP(special_gammainc, "aten::special_gammainc(Tensor self, Tensor other) -> Tensor"){
  .ref = [](const Args& a) { return igamma(a.self, a.other); }};
TAPER_OP(special_gammaincc, "aten::special_gammaincc(Tensor self, Tensor other) -> Tensor"){
  .ref = [](const Args& a) { return igammac(a.self, a.other); }};
TAPER_OP(special_gammaln, "aten::special_gammaln(Tensor self) -> Tensor"){
  .ref = [](const Args& a) { return lgamma(a.self); }};
TAPER_OP(special_i0,
         "aten::special_i0(Tensor self) -> Tensor"){.ref = [](const Args& a) { return i0(a.self); }};
TAPER_OP(special_log1p, "aten::special_log1p(Tensor self) -> Tensor"){
  .ref = [](const Args& a) { return log1p(a.self); }};
TAPER_OP(special_log_softmax,
         "aten::special_log_softmax(Tensor self, int dim, *, ScalarType? dtype=None) -> Tensor"){
  .ref = [](const Args& a) { return log_softmax(a.self, a.dim, a.dtype); }};
TAPER_OP(special_softmax, "aten::special_softmax(Tensor self, int dim, ScalarType? dtype=None) -> Tensor"){
  .ref = [](const Args& a) { return softmax(a.self, a.dim, a.dtype); }};
TAPER_OP(special_logit, "aten::special_logit(Tensor self, float? eps=None) -> Tensor"){
  .ref = [](const Args& a) { return logit(a.self, a.eps); }};
TAPER_OP(special_logsumexp, "aten::special_logsumexp(Tensor self, int[1] dim, bool keepdim=False) -> Tensor"){
  .ref = [](const Args& a) { return logsumexp(a.self, a.dim, a.keepdim); }};
TAPER_OP(special_multigammaln, "aten::special_multigammaln(Tensor self, int p) -> Tensor"){
  .ref = [](const Args& a) { return mvlgamma(a.self, a.p); }};
TAPER_OP(special_polygamma, "aten::special_polygamma(int n, Tensor self) -> Tensor"){
  .ref = [](const Args& a) { return polygamma(a.n, a.self); }};
TAPER_OP(special_round, "aten::special_round(Tensor self, *, int decimals=0) -> Tensor"){
  .ref = [](const Args& a) { return round(a.self, a.decimals); }};
TAPER_OP(special_sinc, "aten::special_sinc(Tensor self) -> Tensor"){
  .ref = [](const Args& a) { return sinc(a.self); }};
TAPER_OP(special_xlogy, "aten::special_xlogy(Tensor self, Tensor other) -> Tensor"){
  .ref = [](const Args& a) { return xlogy(a.self, a.other); }};
TAPER_OP(special_xlogy_self_scalar, "aten::special_xlogy.self_scalar(Scalar self, Tensor other) -> Tensor"){
  .ref = [](const Args& a) { return xlogy(a.self, a.other); }};
TAPER_OP(special_xlogy_other_scalar, "aten::special_xlogy.other_scalar(Tensor self, Scalar other) -> Tensor"){
  .ref = [](const Args& a) { return xlogy(a.self, a.other); }};
TAPER_OP(trapz_x, "aten::trapz.x(Tensor y, Tensor x, *, int dim=-1) -> Tensor"){
  .ref = [](const Args& a) { return trapezoid(a.y, a.x, a.dim); }};
TAPER_OP(trapz_dx, "aten::trapz.dx(Tensor y, *, float dx=1., int dim=-1) -> Tensor"){
  .ref = [](const Args& a) { return trapezoid(a.y, a.dx, a.dim); }};
TAPER_OP(nll_loss2d,
         "aten::nll_loss2d(Tensor self, Tensor target, Tensor? weight=None, int reduction=1, SymInt "
         "ignore_index=-100) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref = [](const Args& a) { return nll_loss_nd(a.self, a.target, a.weight, a.reduction, a.ignore_index); }};

// The `_copy` variants of the views, which return a contiguous copy of the view.
TAPER_OP(alias_copy, "aten::alias_copy(Tensor self) -> Tensor"){
  .ref = [](const Args& a) { return contiguous_copy(alias(a.self)); }};
TAPER_OP(as_strided_copy,
         "aten::as_strided_copy(Tensor self, SymInt[] size, SymInt[] stride, SymInt? storage_offset=None) -> "
         "Tensor"){
  .tags = Tag::reads_strides,
  .ref =
      [](const Args& a) { return contiguous_copy(as_strided(a.self, a.size, a.stride, a.storage_offset)); },
};
TAPER_OP(detach_copy, "aten::detach_copy(Tensor self) -> Tensor"){
  .ref = [](const Args& a) { return contiguous_copy(detach(a.self)); }};
TAPER_OP(diagonal_copy, "aten::diagonal_copy(Tensor self, int offset=0, int dim1=0, int dim2=1) -> Tensor"){
  .ref = [](const Args& a) { return contiguous_copy(diagonal(a.self, a.offset, a.dim1, a.dim2)); }};
TAPER_OP(expand_copy, "aten::expand_copy(Tensor self, SymInt[] size, *, bool implicit=False) -> Tensor"){
  .ref = [](const Args& a) { return contiguous_copy(expand(a.self, a.size, a.implicit)); }};
TAPER_OP(narrow_copy, "aten::narrow_copy(Tensor self, int dim, SymInt start, SymInt length) -> Tensor"){
  .ref = [](const Args& a) { return contiguous_copy(narrow(a.self, a.dim, a.start, a.length)); }};
TAPER_OP(permute_copy, "aten::permute_copy(Tensor self, int[] dims) -> Tensor"){
  .ref = [](const Args& a) { return contiguous_copy(permute(a.self, a.dims)); }};
TAPER_OP(select_copy_int, "aten::select_copy.int(Tensor self, int dim, SymInt index) -> Tensor"){
  .ref = [](const Args& a) { return contiguous_copy(select(a.self, a.dim, a.index)); }};
TAPER_OP(slice_copy_Tensor,
         "aten::slice_copy.Tensor(Tensor self, int dim=0, SymInt? start=None, SymInt? end=None, SymInt "
         "step=1) -> Tensor"){
  .ref = [](const Args& a) { return contiguous_copy(slice(a.self, a.dim, a.start, a.end, a.step)); }};
TAPER_OP(squeeze_copy, "aten::squeeze_copy(Tensor self) -> Tensor"){
  .ref = [](const Args& a) { return contiguous_copy(squeeze(a.self)); }};
TAPER_OP(squeeze_copy_dim, "aten::squeeze_copy.dim(Tensor self, int dim) -> Tensor"){
  .ref = [](const Args& a) { return contiguous_copy(squeeze(a.self, a.dim)); }};
TAPER_OP(squeeze_copy_dims, "aten::squeeze_copy.dims(Tensor self, int[] dim) -> Tensor"){
  .ref = [](const Args& a) { return contiguous_copy(squeeze(a.self, a.dim)); }};
TAPER_OP(t_copy, "aten::t_copy(Tensor self) -> Tensor"){
  .ref = [](const Args& a) { return contiguous_copy(t(a.self)); }};
TAPER_OP(transpose_copy_int, "aten::transpose_copy.int(Tensor self, int dim0, int dim1) -> Tensor"){
  .ref = [](const Args& a) { return contiguous_copy(transpose(a.self, a.dim0, a.dim1)); }};
TAPER_OP(unfold_copy, "aten::unfold_copy(Tensor self, int dimension, int size, int step) -> Tensor"){
  .ref = [](const Args& a) { return contiguous_copy(unfold(a.self, a.dimension, a.size, a.step)); }};
TAPER_OP(unsqueeze_copy, "aten::unsqueeze_copy(Tensor self, int dim) -> Tensor"){
  .ref = [](const Args& a) { return contiguous_copy(unsqueeze(a.self, a.dim)); }};
TAPER_OP(view_copy, "aten::view_copy(Tensor self, SymInt[] size) -> Tensor"){
  .ref = [](const Args& a) { return contiguous_copy(reshape(a.self, a.size)); }};
TAPER_OP(view_copy_dtype, "aten::view_copy.dtype(Tensor self, ScalarType dtype) -> Tensor"){
  .tags = Tag::reads_strides,
  .ref = [](const Args& a) { return contiguous_copy(view(a.self, a.dtype)); },
};
TAPER_OP(view_as_real_copy, "aten::view_as_real_copy(Tensor self) -> Tensor"){
  .ref = [](const Args& a) { return contiguous_copy(view_as_real(a.self)); }};
TAPER_OP(view_as_complex_copy, "aten::view_as_complex_copy(Tensor self) -> Tensor"){
  .ref = [](const Args& a) { return contiguous_copy(view_as_complex(a.self)); }};
TAPER_OP(split_copy_Tensor, "aten::split_copy.Tensor(Tensor self, SymInt split_size, int dim=0) -> Tensor[]"){
  .ref = [](const Args& a) { return map_tensors(split(a.self, a.split_size, a.dim), contiguous_copy); }};
TAPER_OP(split_with_sizes_copy,
         "aten::split_with_sizes_copy(Tensor self, SymInt[] split_sizes, int dim=0) -> Tensor[]"){
  .ref =
      [](const Args& a) {
        return map_tensors(split_with_sizes(a.self, a.split_sizes, a.dim), contiguous_copy);
      },
};
TAPER_OP(unbind_copy_int, "aten::unbind_copy.int(Tensor self, int dim=0) -> Tensor[]"){
  .ref = [](const Args& a) { return map_tensors(unbind(a.self, a.dim), contiguous_copy); }};

}  // namespace taper::detail
