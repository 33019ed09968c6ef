// Helpers for refs and gradient rules. They are written in operators, so autograd and graph capture see
// through them.
#pragma once

#include <taper/ops.h>

#include <complex>

#include "core/dispatch/op.h"
#include "core/promotion.h"

namespace taper::detail {

// Returns function(tensor) for each of the tensors.
template <class Function>
TensorList map_tensors(const TensorList& tensors, Function function) {
  TensorList result;
  for (const Tensor& t : tensors) result.push_back(function(t));
  return result;
}

// The number of elements that a reduction over `dims` combines into one. An empty list means every dimension.
Size reduced_numel(const Tensor& t, const Shape& dims);

// Converts float16 and bfloat16 to float32, and returns any other tensor as it is.
inline Tensor upcast_half(const Tensor& t) { return t.defined() ? t.to(wide_type(t.dtype())) : t; }
// PyTorch accepts `dim` 0 or -1 for a 0-d tensor. This gives such a tensor a dimension to work along.
inline Tensor unsqueeze_if_0d(const Tensor& t) { return t.dim() == 0 ? t.unsqueeze(0) : t; }
// Views a vector so that it broadcasts along dimension `dim` of a tensor of `rank` dimensions. For example, a
// bias of shape [C] becomes [C, 1, 1] for dimension 1 of 4. An undefined vector stays undefined.
Tensor broadcast_along(const Tensor& vector, int64_t dim, int64_t rank);
// Contiguous zeros with the shape and dtype of `like`. Unlike zeros_like(), it gives real data even if `like`
// has none, as an argument that a gradient rule did not save has none.
Tensor zeros_shaped_like(const Tensor& like);

// The complex conjugate, which costs nothing for real values. As in PyTorch, the gradient of a complex
// function is the incoming gradient times the conjugate of the derivative.
inline Tensor conjugate(const Tensor& t) { return is_complex(t.dtype()) ? conj_physical(t) : t; }
inline Scalar conjugate(const Scalar& z) { return z.is_complex() ? Scalar(std::conj(z.to<Complex>())) : z; }

// Whether `number` equals `value` in every run. A number that a captured graph computes never does.
inline bool is_constant(const Scalar& number, double value) {
  return number.id_() == kNoSymbol && number.to<Complex>() == value;
}
// Returns t * factor, and skips the multiplication if the factor is the constant 1.
inline Tensor scale_by(const Tensor& t, const Scalar& factor) {
  return is_constant(factor, 1) ? t : t * factor;
}
// Returns x * weight + bias. The weight and the bias may each be undefined.
Tensor scale_and_shift(const Tensor& x, const Tensor& weight, const Tensor& bias);
// Python's arithmetic on numbers. It is an operator call, so graph capture records it if a number varies.
Scalar scalar_op(Arithmetic function, const Scalar& a, const Scalar& b = 0, const Scalar& c = 0);

// The gap between 1 and the next larger number, as torch.finfo(dtype).eps gives it.
double epsilon_of(DType dtype);
// The limits of an integer dtype, or the infinities for any other.
Scalar lowest_value(DType dtype);
Scalar highest_value(DType dtype);

}  // namespace taper::detail
