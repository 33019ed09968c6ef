// The arithmetic of reparametrizing a weight, and of folding a batch norm into one.
#pragma once

#include <taper/tensor.h>

#include <array>
#include <string_view>

namespace taper::detail {

// Spectral normalization reads a weight as a matrix, whose rows are its slices along `dim`. `u` and `v`
// estimate that matrix's first left and right singular vectors.

// Improves `u` and `v` in place. Each round updates one from the other, and `v_first` says in which order.
void power_iteration(const Tensor& weight, int64_t dim, const Tensor& u, const Tensor& v, int64_t rounds,
                     double eps, bool v_first);
// Divides the weight by the singular value that `u` and `v` give. They count as constants.
Tensor spectrally_normalized(const Tensor& weight, int64_t dim, const Tensor& u, const Tensor& v);

// The next three take matrices that are at least as tall as they are wide, or batches of those.

// Maps free coordinates, which are the lower triangle, to orthonormal columns. `map` is "matrix_exp",
// "cayley" or "householder". The last takes each column's sign from the diagonal.
Tensor orthonormal_columns(const Tensor& coordinates, std::string_view map);
// Returns the coordinates that the map "householder" turns into these columns, once they are orthonormalized.
Tensor householder_coordinates(const Tensor& columns);
// Orthonormalizes the columns, and adds random ones until the matrix is square.
Tensor completed_basis(const Tensor& columns);

// Returns the weight and the bias of a layer that is followed by a batch norm in eval mode. `dim` is the
// weight's dimension of output channels. `bias`, `scale` and `shift` may be undefined.
std::array<Tensor, 2> fold_batch_norm(const Tensor& weight, const Tensor& bias, const Tensor& mean,
                                      const Tensor& variance, double eps, const Tensor& scale,
                                      const Tensor& shift, int64_t dim);

}  // namespace taper::detail
