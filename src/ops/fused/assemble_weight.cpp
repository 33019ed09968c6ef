// The weight of a fused matmul, before a back end has chosen how to store it.
#include "ops/support/define.h"

namespace taper::detail {
namespace {

Shape assembled_shape(const TensorList& weights) {
  check(!weights.empty() && weights[0].dim() >= 2, "expected at least one weight, of two or more dimensions");
  Shape shape = weights[0].shape();
  int64_t outputs = 0;
  for (const Tensor& weight : weights) {
    shape[0] = weight.size(0);
    check(weight.shape() == shape, "weights of shapes {} and {} cannot be joined", weights[0].shape(),
          weight.shape());
    outputs = checked_add(outputs, shape[0]);
  }
  shape[0] = outputs;
  if (weights[0].dtype() == DType::uint8) shape[1] = checked_mul(shape[1], 2);  // Two values in each byte.
  return shape;
}

}  // namespace

// Joins the weights along their first dimension, multiplies each output's row by its scale, and casts the
// result. A uint8 weight, its scale and `uneven` are those of dequantize_int4. With `transposed`, the result
// is the transpose of that matrix, which a back end may read from the stored form of the matrix itself.
// Lowering replaces this operator, so it needs no kernel: the shape function serves the passes, and the ref
// serves a back end that wants the plain weight.
TAPER_OP(assemble_weight,
         "taper::assemble_weight(Tensor[] weights, Tensor? scale, ScalarType dtype, bool uneven=False, "
         "bool transposed=False) -> Tensor"){
  .accepts = [](const Args& a) { return a.meta; },
  .meta =
      [](const Args& a) {
        const Shape shape = assembled_shape(a.weights);
        check(!a.transposed || shape.size() == 2, "only a matrix can be transposed");
        return Spec{a.transposed ? Shape{shape[1], shape[0]} : shape, a.dtype};
      },
  .ref =
      [](const Args& a) {
        const Shape shape = assembled_shape(a.weights);
        Tensor weight = a.weights.size() == 1 ? a.weights[0] : cat(a.weights);
        if (weight.dtype() == DType::uint8) {
          check(a.scale.defined(), "4-bit weights need their scales");
          weight = dequantize_int4(weight, a.scale, DType::float32, a.uneven);
        } else if (a.scale.defined()) {
          weight = weight * broadcast_along(a.scale, 0, shape.size());
        }
        return (a.transposed ? weight.t() : weight).to(a.dtype);
      },
};

}  // namespace taper::detail
