// Matmuls. Two operators have kernels, `linear` and `batched_matmul`, and the others are refs over those.
#include "backends/cpu/kernels/matmul/double_gemm.h"
#include "backends/cpu/kernels/matmul/outer_products.h"
#include "ops/aten/linalg/matrices.h"
#include "ops/support/define.h"
#include "ops/support/tuned_matmul.h"

namespace taper::detail {
namespace {

// Finds where each matrix of a tensor starts, once its batch dimensions are broadcast to `batch`.
struct BatchOffsets {
  BatchOffsets(const Tensor& t, const Shape& batch)
      : sizes(batch), strides(broadcast_strides(t, batch + t.shape().slice(t.dim() - 2, t.dim()))) {}
  int64_t offset(int64_t item) const {
    int64_t result = 0;
    for (int64_t d = sizes.size() - 1; d >= 0; --d) {
      result += item % sizes[d] * strides[d];
      item /= sizes[d];
    }
    return result;
  }
  Shape sizes;
  Shape strides;
};

void matmul_float32(const Context& c, const Tensor& out, const Tensor& left, const Tensor& right) {
  const bool has_dense_rows = left.dtype() == DType::float32 && (left.stride(-1) == 1 || left.size(-1) == 1);
  const Tensor a = has_dense_rows ? left : as_dense(left, DType::float32);
  const Tensor b = right.to(DType::float32);
  const BatchOffsets a_batch(a, batch_shape(out));
  const BatchOffsets b_batch(b, batch_shape(out));
  const cpu::GemmShape shape{out.size(-2), out.size(-1), a.size(-1), product(a_batch.sizes)};
  const cpu::Word* const a_words = cpu::as_words(pointer(a));
  const cpu::Word* const b_words = cpu::as_words(pointer(b));
  float* const results = pointer<float>(out);
  const int64_t lda = a.stride(-2);
  const int64_t b_row_stride = b.stride(-2);
  const int64_t b_column_stride = b.stride(-1);
  // A result with one column would use one SIMD lane. Compute its transpose, which is one row.
  if (shape.n == 1 && b_row_stride == 1) {
    return cpu::gemm(c, {1, shape.m, shape.k, shape.batch}, [&](int64_t item) {
      return cpu::GemmOperands{.a = {b_words + b_batch.offset(item), shape.k},
                               .b = cpu::StridedMatrix{a_words + a_batch.offset(item), 1, lda},
                               .c = results + item * shape.m,
                               .ldc = shape.m};
    });
  }
  cpu::gemm(c, shape, [&](int64_t item) {
    return cpu::GemmOperands{
      .a = {a_words + a_batch.offset(item), lda},
      .b = cpu::StridedMatrix{b_words + b_batch.offset(item), b_row_stride, b_column_stride},
      .c = results + item * shape.m * shape.n,
      .ldc = shape.n};
  });
}

cpu::DoubleMatrix double_matrix(const Tensor& t, int64_t offset = 0) {
  return {pointer<double>(t) + offset, t.stride(-2), t.stride(-1)};
}

void matmul_float64(const Context& c, const Tensor& out, const Tensor& a, const Tensor& b) {
  const BatchOffsets a_batch(a, batch_shape(out));
  const BatchOffsets b_batch(b, batch_shape(out));
  const int64_t m = out.size(-2);
  const int64_t n = out.size(-1);
  cpu::gemm(c, m, n, a.size(-1), product(a_batch.sizes), [&](int64_t item) {
    return cpu::DoubleOperands{double_matrix(a, a_batch.offset(item)), double_matrix(b, b_batch.offset(item)),
                               pointer<double>(out) + item * m * n};
  });
}

// A simple matmul for int64 and complex128, which have no tuned kernel.
template <class T>
void matmul_untuned(const Context& c, const Tensor& out, const Tensor& left, const Tensor& right) {
  const Tensor a = as_compute_type(left);
  const Tensor b = as_compute_type(right);
  const BatchOffsets a_batch(a, batch_shape(out));
  const BatchOffsets b_batch(b, batch_shape(out));
  const int64_t m = out.size(-2);
  const int64_t n = out.size(-1);
  const int64_t depth = a.size(-1);
  c.parallel_for(out.numel() / n, n * depth, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      T* __restrict sums = pointer<T>(out) + row * n;
      const T* x = pointer<T>(a) + a_batch.offset(row / m) + row % m * depth;
      const T* y = pointer<T>(b) + b_batch.offset(row / m);
      std::fill_n(sums, n, T{});
      for (int64_t k = 0; k < depth; ++k, y += n) {
        for (int64_t j = 0; j < n; ++j) sums[j] += x[k] * y[j];
      }
    }
  });
}

// beta * self + alpha * product. As in BLAS, a beta of 0 ignores `self`, even if it holds a NaN.
Tensor scaled_sum(const Tensor& self, const Tensor& product, const Scalar& beta, const Scalar& alpha) {
  check_same_dtype(self, product);
  broadcast_strides(self, product.shape());  // Checks that `self` broadcasts to the product's shape.
  const auto scaled = [](const Tensor& t, const Scalar& by) {
    return is_constant(by, 1) ? t : t * (is_integral(t.dtype()) ? Scalar(by.to<int64_t>()) : by);
  };
  return is_constant(beta, 0) ? scaled(product, alpha) : scaled(product, alpha) + scaled(self, beta);
}

void check_ranks(const Tensor& a, int64_t a_rank, const Tensor& b, int64_t b_rank) {
  check(a.dim() == a_rank && b.dim() == b_rank,
        "expected tensors of {} and {} dimensions, but the shapes are {} and {}", a_rank, b_rank, a.shape(),
        b.shape());
}

// Flattens all dimensions but the last.
Tensor as_matrix(const Tensor& t) { return atleast_2d(t).flatten(0, -2); }

// Whether `t` is a column-major matrix.
bool is_transposed(const Tensor& t) {
  return t.dim() == 2 && t.stride(0) == 1 && t.stride(1) != 1 && t.size(0) > 1 && t.size(1) > 1;
}

void linear_in_float64(const Context& c, const Tensor& out, const Tensor& input, const Tensor& weight,
                       const Tensor& bias) {
  const Tensor x = as_matrix(input);
  const Tensor dense_bias = bias.defined() ? bias.contiguous() : bias;
  const cpu::DoubleOperands operands{double_matrix(x), double_matrix(weight.t()), pointer<double>(out),
                                     dense_bias.defined() ? pointer<double>(dense_bias) : nullptr};
  cpu::gemm(c, x.size(0), weight.size(0), x.size(1), 1, [&](int64_t) { return operands; });
}

// For CPUs that multiply pairs of bfloat16. The kernel reads each pair as one 32-bit word.
void linear_in_bfloat16(const Context& c, const Tensor& out, const Tensor& input, const Tensor& weight,
                        const Tensor& bias) {
  const auto word_aligned = [](const Tensor& t) {
    return t.is_contiguous() && reinterpret_cast<uintptr_t>(pointer(t)) % 4 == 0 ? t : t.clone(kContiguous);
  };
  const Tensor x = word_aligned(input);
  const Tensor w = word_aligned(weight);
  const int64_t k = w.size(1) / 2;
  const cpu::LeftMatrix left{cpu::as_words(pointer(x)), k, cpu::NumberFormat::bfloat16};
  const cpu::StridedMatrix right{cpu::as_words(pointer(w)), 1, k, cpu::NumberFormat::bfloat16};
  as_matrices(c, out, out.dim() - 1, {bias}, [&](const cpu::ResultMatrix& result) {
    cpu::gemm(c, {out.numel() / w.size(0), w.size(0), k},
              cpu::GemmOperands{left, right, result.data, result.stride, &result.epilogue});
  });
}

}  // namespace

// Every matmul whose right operand is a single matrix comes here, so this is the operator whose weight is
// packed.
TAPER_OP(linear, "aten::linear(Tensor input, Tensor weight, Tensor? bias=None) -> Tensor"){
  .tags = Tag::autocast_low,
  .accepts =
      [](const Args& a) {
        return is_floating_point(a.input.dtype()) && a.weight.dim() == 2 &&
               (!a.bias.defined() || a.bias.shape() == Shape{a.weight.size(0)});
      },
  .meta =
      [](const Args& a) {
        check(a.input.dim() > 0 && a.input.size(-1) == a.weight.size(1), "inner sizes differ: {} times {}",
              a.input.shape(), Shape{a.weight.size(1), a.weight.size(0)});
        if (a.bias.defined()) check_same_dtype(a.input, a.bias);
        Shape shape = a.input.shape();
        shape.back() = a.weight.size(0);
        return Spec{shape, check_same_dtype(a.input, a.weight)};
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        if (out.dtype() == DType::float64) return linear_in_float64(c, out, a.input, a.weight, a.bias);
        if (out.dtype() == DType::bfloat16 &&
            cpu::kernels().default_micro_kernel(cpu::NumberFormat::bfloat16) && a.weight.size(1) % 2 == 0 &&
            a.weight.size(1) > 0)
          return linear_in_bfloat16(c, out, a.input, a.weight, a.bias);
        const Tensor weight = a.weight.to(DType::float32);
        // Two column-major operands are the gradient of a weight. That kernel reads both without packing
        // them.
        if (out.dtype() == DType::float32 && !a.bias.defined() && is_transposed(a.input) &&
            is_transposed(weight)) {
          return cpu::sum_outer_products(c, {.m = out.size(0),
                                             .n = out.size(1),
                                             .k = weight.size(1),
                                             .a = pointer<float>(a.input),
                                             .lda = a.input.stride(1),
                                             .b = pointer<float>(weight),
                                             .ldb = weight.stride(1),
                                             .c = pointer<float>(out)});
        }
        const cpu::StridedMatrix transposed{cpu::as_words(pointer(weight)), weight.strides()[1],
                                            weight.strides()[0]};
        run_linear(c, out, a.input, transposed, {a.bias});
      },
  .ref =
      [](const Args& a) {
        check_rank(a.input, 1, kMaxRank);
        check_rank(a.weight, 1, 2, "the weight");
        Tensor result = batched_matmul(atleast_2d(a.input), atleast_2d(a.weight).t());
        if (a.input.dim() == 1) result = result.squeeze(0);
        if (a.weight.dim() == 1) result = result.squeeze(-1);
        return a.bias.defined() ? scaled_sum(a.bias, result, 1, 1) : result;
      },
  .vjp = {{Arg::input, Arg::weight,
           [](const Args& a, const Back& b) {
             return a.weight.dim() == 1 ? b.grad.unsqueeze(-1) * conjugate(a.weight)
                                        : linear(b.grad, conjugate(a.weight).t());
           }},
          {Arg::weight, Arg::input,
           [](const Args& a, const Back& b) {
             const Tensor grad = as_matrix(a.weight.dim() == 1 ? b.grad.unsqueeze(-1) : b.grad).t();
             const Tensor x = as_matrix(conjugate(a.input)).t();
             // Give the gradient the same layout as the weight.
             if (is_transposed(a.weight)) return linear(x, grad).t();
             return a.weight.dim() == 1 ? linear(grad, x).squeeze(0) : linear(grad, x);
           }},
          {Arg::bias, kNothing, [](const Args& a, const Back& b) { return sum_to(b.grad, a.bias); }}},
  .flops = [](const Args& a) { return 2 * a.input.numel() * (a.weight.dim() == 2 ? a.weight.size(0) : 1); },
};

// Multiplies matrices whose batch dimensions broadcast.
TAPER_OP(batched_matmul, "taper::batched_matmul(Tensor self, Tensor other) -> Tensor"){
  .tags = Tag::autocast_low,
  .meta =
      [](const Args& a) {
        check(a.self.dim() >= 2 && a.other.dim() >= 2 && a.self.size(-1) == a.other.size(-2),
              "inner sizes differ: {} times {}", a.self.shape(), a.other.shape());
        check(a.self.dtype() != DType::bool_, "bool tensors are not supported");
        return Spec{broadcast_shapes(batch_shape(a.self), batch_shape(a.other)) +
                        Shape{a.self.size(-2), a.other.size(-1)},
                    check_same_dtype(a.self, a.other)};
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        const DType compute = compute_type(out.dtype());
        fill_as_dense(c, out, compute, row_major_order(out.dim()), [&](const Tensor& result) {
          if (compute == DType::float32) return matmul_float32(c, result, a.self, a.other);
          if (compute == DType::float64) return matmul_float64(c, result, a.self, a.other);
          if (compute == DType::int64) return matmul_untuned<int64_t>(c, result, a.self, a.other);
          matmul_untuned<std::complex<double>>(c, result, a.self, a.other);
        });
      },
  .vjp = {{Arg::self, Arg::other,
           [](const Args& a, const Back& b) {
             return sum_to(batched_matmul(b.grad, conjugate(a.other).mT()), a.self);
           }},
          {Arg::other, Arg::self,
           [](const Args& a, const Back& b) {
             return sum_to(batched_matmul(conjugate(a.self).mT(), b.grad), a.other);
           }}},
  .flops =
      [](const Args& a) {
        return 2 * product(broadcast_shapes(batch_shape(a.self), batch_shape(a.other))) * a.self.size(-2) *
               a.self.size(-1) * a.other.size(-1);
      },
};

TAPER_OP(matmul, "aten::matmul(Tensor self, Tensor other) -> Tensor"){
  .tags = Tag::autocast_low,
  .ref =
      [](const Args& a) {
        check(a.self.dim() > 0 && a.other.dim() > 0,
              "both tensors need a dimension, but the shapes are {} and {}", a.self.shape(), a.other.shape());
        if (a.other.dim() <= 2) return linear(a.self, a.other.t());
        return a.self.dim() == 1 ? batched_matmul(a.self.unsqueeze(0), a.other).squeeze(-2)
                                 : batched_matmul(a.self, a.other);
      },
};

TAPER_OP(mm, "aten::mm(Tensor self, Tensor mat2) -> Tensor"){
  .tags = Tag::autocast_low,
  .ref =
      [](const Args& a) {
        check_ranks(a.self, 2, a.mat2, 2);
        return linear(a.self, a.mat2.t());
      },
};

TAPER_OP(bmm, "aten::bmm(Tensor self, Tensor mat2) -> Tensor"){
  .tags = Tag::autocast_low,
  .ref =
      [](const Args& a) {
        check_ranks(a.self, 3, a.mat2, 3);
        check(a.self.size(0) == a.mat2.size(0), "batch sizes differ: {} times {}", a.self.shape(),
              a.mat2.shape());
        return batched_matmul(a.self, a.mat2);
      },
};

TAPER_OP(mv, "aten::mv(Tensor self, Tensor vec) -> Tensor"){
  .tags = Tag::autocast_whole,
  .ref =
      [](const Args& a) {
        check_ranks(a.self, 2, a.vec, 1);
        return linear(a.self, a.vec);
      },
};

TAPER_OP(dot, "aten::dot(Tensor self, Tensor tensor) -> Tensor"){
  .tags = Tag::autocast_whole,
  .ref =
      [](const Args& a) {
        check_ranks(a.self, 1, a.tensor, 1);
        return linear(a.self, a.tensor);
      },
};

TAPER_OP(outer, "aten::outer(Tensor self, Tensor vec2) -> Tensor"){
  .ref =
      [](const Args& a) {
        check_ranks(a.self, 1, a.vec2, 1);
        return a.self.unsqueeze(1) * a.vec2;
      },
};

TAPER_OP(addmm,
         "aten::addmm(Tensor self, Tensor mat1, Tensor mat2, *, Scalar beta=1, Scalar alpha=1) -> Tensor") {
  .tags = Tag::autocast_low,
  .ref =
      [](const Args& a) {
        check_ranks(a.mat1, 2, a.mat2, 2);
        if (is_constant(a.beta, 1) && is_constant(a.alpha, 1)) return linear(a.mat1, a.mat2.t(), a.self);
        return scaled_sum(a.self, mm(a.mat1, a.mat2), a.beta, a.alpha);
      },
};

TAPER_OP(baddbmm,
         "aten::baddbmm(Tensor self, Tensor batch1, Tensor batch2, *, Scalar beta=1, Scalar alpha=1) -> "
         "Tensor"){
  .tags = Tag::autocast_low,
  .ref = [](const Args& a) { return scaled_sum(a.self, bmm(a.batch1, a.batch2), a.beta, a.alpha); },
};

TAPER_OP(addmv,
         "aten::addmv(Tensor self, Tensor mat, Tensor vec, *, Scalar beta=1, Scalar alpha=1) -> Tensor"){
  .tags = Tag::autocast_whole,
  .ref = [](const Args& a) { return scaled_sum(a.self, mv(a.mat, a.vec), a.beta, a.alpha); },
};

TAPER_OP(linalg_matmul, "aten::linalg_matmul(Tensor self, Tensor other) -> Tensor"){
  .tags = Tag::autocast_low, .ref = [](const Args& a) { return matmul(a.self, a.other); }};

TAPER_OP(addbmm,
         "aten::addbmm(Tensor self, Tensor batch1, Tensor batch2, *, Scalar beta=1, Scalar alpha=1) -> "
         "Tensor"){
  .tags = Tag::autocast_low,
  .ref =
      [](const Args& a) {
        check_ranks(a.batch1, 3, a.batch2, 3);
        check(a.batch1.size(0) == a.batch2.size(0), "batch sizes differ: {} times {}", a.batch1.shape(),
              a.batch2.shape());
        // A sum of matmuls is one matmul whose inner dimension also runs over the batch.
        return addmm(a.self, a.batch1.transpose(0, 1).flatten(1), a.batch2.flatten(0, 1), a.beta, a.alpha);
      },
};

TAPER_OP(addr,
         "aten::addr(Tensor self, Tensor vec1, Tensor vec2, *, Scalar beta=1, Scalar alpha=1) -> Tensor"){
  .tags = Tag::widen_half,
  .ref =
      [](const Args& a) {
        const DType dtype = promote_types(a.self.dtype(), result_type(a.vec1, a.vec2));
        for (const Scalar& factor : {a.beta, a.alpha})
          check((!factor.is_floating_point() || !is_integral(dtype)) &&
                    (!factor.is_bool() || dtype == DType::bool_),
                "the factor {} does not suit tensors of {}", factor, dtype);
        return scaled_sum(a.self.to(dtype), outer(a.vec1, a.vec2).to(dtype), a.beta, a.alpha).to(dtype);
      },
};

}  // namespace taper::detail
