// One generator makes the kernels for matmuls, convolutions and convolutions' weight gradients. All are
// contractions:
//
//   out[batch, m, n] = epilogue(bias + the sum over k of a[batch, m, k] * b[batch, n, k])
//
// Each of batch, m, n and k may stand for several dimensions, with any strides. So a convolution is an
// implicit GEMM, and its input is never unfolded.
#pragma once

#include "backends/gpu/codegen/kernel.h"
#include "core/fused/fused_program.h"

namespace taper::detail::gpu {

// The work that is fused after the sum. The program's first input is the sum plus the bias, and `operands`
// are its other inputs. The tensors broadcast to the result.
struct Epilogue {
  bool is_empty() const { return !bias.defined() && program.empty(); }

  Tensor bias = {};
  TensorList operands = {};
  FusedProgram program = {};
};

struct Contraction {
  // A tensor's strides over batch, m and n.
  using OutputStrides = std::array<Shape, 3>;

  // The bounds of one padded dimension of a convolution's input. The coordinate in that dimension is `start`
  // plus the offsets that the strides `m` and `k` give. Where it is outside [0, size), `a` reads as 0.
  struct Edge {
    Shape m;
    Shape k;
    int64_t start;
    int64_t size;
  };

  const char* name;  // The kernel's name.
  // The sizes of the dimensions that each index stands for.
  Shape batch, m, n, k;
  Tensor a, b;
  // Each operand's strides over those dimensions.
  Shape a_batch, a_m, a_k;
  Shape b_batch, b_n, b_k;
  // Converts the strides of a tensor of the result's shape to strides over batch, m and n.
  std::function<OutputStrides(const Shape&)> split;
  int64_t a_start = 0;  // The offset in `a` when all indices are 0. Padding makes it negative.
  std::vector<Edge> edges = {};
};

void contract(const Contraction& contraction, const Epilogue& epilogue, const Tensor& out);
// Applies an epilogue in place, to sums that a vendor library has written to `out`.
void apply_epilogue(const Epilogue& epilogue, const Tensor& out);

}  // namespace taper::detail::gpu
