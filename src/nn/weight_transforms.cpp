#include "nn/weight_transforms.h"

#include <taper/ops.h>

#include "base/check.h"
#include "core/dispatch/mode.h"

namespace taper::detail {
namespace {

Tensor slices_as_rows(const Tensor& weight, int64_t dim) {
  return weight.movedim(dim, 0).reshape({weight.size(dim), -1});
}

Tensor main_diagonal(const Tensor& matrices) { return matrices.diagonal(0, -2, -1); }

// Returns -1 for a negative number, and otherwise 1.
Tensor sign_or_one(const Tensor& t) { return ones_like(t).masked_fill(t < 0, -1); }

}  // namespace

void power_iteration(const Tensor& weight, int64_t dim, const Tensor& u, const Tensor& v, int64_t rounds,
                     double eps, bool v_first) {
  const NoGrad no_grad;
  const Tensor matrix = slices_as_rows(weight, dim);
  for (int64_t i = 0; i < 2 * rounds; ++i) {
    const bool updates_v = (i % 2 == 0) == v_first;
    const Tensor next = updates_v ? mv(matrix.mH(), u) : mv(matrix, v);
    (updates_v ? v : u).copy_(next / clamp_min(linalg_vector_norm(next), eps));
  }
}

Tensor spectrally_normalized(const Tensor& weight, int64_t dim, const Tensor& u, const Tensor& v) {
  // The backward pass keeps copies, as another call may update the vectors before it runs.
  return weight / vdot(u.clone(), mv(slices_as_rows(weight, dim), v.clone()));
}

Tensor orthonormal_columns(const Tensor& coordinates, std::string_view map) {
  const int64_t rows = coordinates.size(-2);
  const int64_t columns = coordinates.size(-1);
  if (map == "householder") {
    // Each reflector is a column below the diagonal, after a leading 1.
    const Tensor reflectors = tril(coordinates, -1);
    const Tensor factors = 2 / (1 + sum(reflectors * reflectors, -2));
    return linalg_householder_product(reflectors, factors) *
           sign_or_one(main_diagonal(coordinates.detach())).unsqueeze(-2);
  }
  check(map == "matrix_exp" || map == "cayley", "there is no orthogonal map '{}'", map);
  const Tensor lower = constant_pad_nd(tril(coordinates), {0, rows - columns});
  const Tensor skew = lower - lower.mH();
  if (map == "matrix_exp") return linalg_matrix_exp(skew).narrow(-1, 0, columns);
  const Tensor identity = diag_embed(ones_like(main_diagonal(skew)));
  return linalg_solve(identity - skew / 2, (identity + skew / 2).narrow(-1, 0, columns));
}

Tensor householder_coordinates(const Tensor& columns) {
  const auto [factored, factors] = geqrf(columns);
  // Where LAPACK's factor is 0 it reflects nothing, whereas the map always reflects.
  const Tensor signs = sign_or_one(main_diagonal(factored));
  return tril(factored, -1).diagonal_scatter(where(factors == 0, -signs, signs), 0, -2, -1);
}

Tensor completed_basis(const Tensor& columns) {
  Shape rest = columns.shape();
  rest.back() = columns.size(-2) - columns.size(-1);
  const auto [q, r] = linalg_qr(cat({columns, columns.new_empty(rest).normal_()}, -1));
  // The factors are unique once R's diagonal is positive. Orthonormal columns then stay as they are.
  const Tensor diagonal = main_diagonal(r);
  return q * sgn(diagonal).masked_fill(diagonal == 0, 1).unsqueeze(-2);
}

std::array<Tensor, 2> fold_batch_norm(const Tensor& weight, const Tensor& bias, const Tensor& mean,
                                      const Tensor& variance, double eps, const Tensor& scale,
                                      const Tensor& shift, int64_t dim) {
  const NoGrad no_grad;
  // A transposed convolution's weight has the outputs of each group beside that group's inputs.
  const int64_t per_group = weight.size(dim);
  const int64_t groups = dim == 1 && per_group > 0 ? std::max(mean.numel() / per_group, int64_t{1}) : 1;
  check(mean.numel() == groups * per_group || mean.numel() == 1,
        "the batch norm has {} channels, which a weight of shape {} does not give", mean.numel(),
        weight.shape());
  Tensor factor = rsqrt(variance + eps);
  if (scale.defined()) factor = factor * scale;
  Tensor new_bias = (bias.defined() ? bias - mean : -mean).expand({groups * per_group}) * factor;
  if (shift.defined()) new_bias = new_bias + shift;
  Shape along_outputs = Shape::filled(weight.dim() + 1, 1);
  along_outputs[0] = groups;
  along_outputs[dim + 1] = -1;
  const Tensor scaled = weight.unflatten(0, {groups, -1}) * factor.view(along_outputs);
  return {scaled.flatten(0, 1).to(weight.dtype()), new_bias.to((bias.defined() ? bias : weight).dtype())};
}

}  // namespace taper::detail
