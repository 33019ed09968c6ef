// The one generator of matrix products, convolutions and their weights' gradients:
//   out[batch, m, n] = epilogue(bias + the sum over k of a[batch, m, k] * b[batch, n, k])
// Each of batch, m, n and k may stand for several dimensions, so nothing is copied or unfolded.
#pragma once

#include "backends/gpu/codegen/kernel.h"
#include "core/fused/fused_program.h"

namespace taper::detail::gpu {

// What follows the sum. The tensors broadcast to the result.
struct Epilogue {
  bool is_empty() const { return !bias.defined() && program.empty(); }

  Tensor bias = {};
  TensorList operands = {};
  FusedProgram program = {};
};

struct Contraction {
  // Strides over batch, m and n.
  using Parts = std::array<Shape, 3>;

  // An element of `a` is 0 unless start plus its offsets by these strides is from 0 to size - 1.
  struct Edge {
    Shape m, k;
    int64_t start, size;
  };

  const char* name;
  Shape batch, m, n, k;
  Tensor a, b;
  Shape a_batch, a_m, a_k, b_batch, b_n, b_k;
  // For the strides of a tensor of the result's shape.
  std::function<Parts(const Shape&)> split;
  int64_t a_start = 0;
  std::vector<Edge> edges = {};
};

void contract(const Contraction& contraction, const Epilogue& epilogue, const Tensor& out);
// On a product that is already in `out`.
void apply_epilogue(const Epilogue& epilogue, const Tensor& out);

}  // namespace taper::detail::gpu
