// Vector norms, and distances between vectors.
#include "backends/cpu/kernels/kernels.h"
#include "ops/support/define.h"
#include "ops/support/lines.h"

namespace taper::detail {
namespace {

// The norm of a real tensor over `dims`.
Tensor vector_norm_of_order(const Tensor& x, double order, const Shape& dims, bool keepdim) {
  const auto total = [&](const Tensor& terms) { return sum(terms, dims, keepdim); };
  if (order == 2) return power_of_size(total(square(x)), 0.5);
  if (order == 1) return total(abs(x));
  if (order == 0) return total(masked_fill(abs(x), x != 0, 1));
  if (order == kInfinity) return amax(abs(x), dims, keepdim);
  if (order == -kInfinity) return amin(abs(x), dims, keepdim);
  return power_of_size(total(power_of_size(abs(x), order)), 1 / order);
}

}  // namespace

TAPER_OP(linalg_vector_norm,
         "aten::linalg_vector_norm(Tensor self, Scalar ord=2, int[1]? dim=None, bool keepdim=False, *, "
         "ScalarType? dtype=None) -> Tensor"){
  // The kernel computes the 2-norm over the last dimension, for rows short enough to sum accurately in
  // float32.
  .accepts =
      [](const Args& a) {
        return a.self.dtype() == DType::float32 && !a.dtype && is_constant(a.ord, 2) && a.self.dim() > 0 &&
               (a.dim == Shape{-1} || a.dim == Shape{a.self.dim() - 1}) && a.self.size(-1) > 0 &&
               a.self.size(-1) <= 4096;
      },
  .meta =
      [](const Args& a) {
        return Spec{a.self.shape().slice(0, a.self.dim() - 1) + Shape::filled(a.keepdim ? 1 : 0, 1),
                    DType::float32};
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        for_each_line<float>(c, a.self, -1, a.keepdim ? out : out.unsqueeze(-1), 1,
                             []<class T>(const T* x, int64_t length, float* norm) {
                               if constexpr (std::is_same_v<T, float>)
                                 *norm = std::sqrt(cpu::kernels().sum_products(x, 0, x, 0, length)[1]);
                             });
      },
  .ref =
      [](const Args& a) {
        check(!is_integral(a.self.dtype()), "expected a floating-point tensor, not {}", a.self.dtype());
        const DType dtype = a.dtype.value_or(a.self.dtype());
        const Tensor x = is_complex(dtype) ? abs(a.self.to(dtype)) : a.self.to(wide_type(dtype));
        return vector_norm_of_order(x, a.ord.to<double>(), a.dim.value_or(Shape()), a.keepdim)
            .to(real_type(dtype));
      },
};

TAPER_OP(norm_Scalar, "aten::norm.Scalar(Tensor self, Scalar p=2) -> Tensor"){
  .ref = [](const Args& a) { return linalg_vector_norm(a.self, a.p); }};

TAPER_OP(norm_ScalarOpt_dim,
         "aten::norm.ScalarOpt_dim(Tensor self, Scalar? p, int[1] dim, bool keepdim=False) -> Tensor"){
  .ref = [](const Args& a) { return linalg_vector_norm(a.self, a.p.value_or(2), a.dim, a.keepdim); }};

TAPER_OP(frobenius_norm_dim,
         "aten::frobenius_norm.dim(Tensor self, int[1] dim, bool keepdim=False) -> Tensor"){
  .ref = [](const Args& a) { return linalg_vector_norm(a.self, 2, a.dim, a.keepdim); }};

TAPER_OP(cosine_similarity,
         "aten::cosine_similarity(Tensor x1, Tensor x2, int dim=1, float eps=1e-08) -> Tensor"){
  .tags = Tag::widen_half,
  .ref =
      [](const Args& a) {
        const TensorList x = broadcast_tensors({a.x1, a.x2});
        const auto unit = [&](const Tensor& t) {
          const Tensor length = linalg_vector_norm(t, 2, {a.dim}, true);
          // As in PyTorch, a length is clamped to `eps` in a way that does not block its gradient.
          return t / where(length < a.eps, length - length.detach() + a.eps, length);
        };
        return sum(unit(x[0]) * unit(x[1]), {a.dim});
      },
};

TAPER_OP(pairwise_distance,
         "aten::pairwise_distance(Tensor x1, Tensor x2, float p=2., float eps=9.9999999999999995e-07, bool "
         "keepdim=False) -> Tensor"){
  .ref = [](const Args& a) { return linalg_vector_norm(a.x1 - a.x2 + a.eps, a.p, {-1}, a.keepdim); }};

TAPER_OP(cdist, "aten::cdist(Tensor x1, Tensor x2, float p=2., int? compute_mode=None) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref = [](const Args& a) { return _cdist_forward(a.x1, a.x2, a.p, a.compute_mode); },
};

TAPER_OP(pdist, "aten::pdist(Tensor self, float p=2.) -> Tensor"){
  .ref = [](const Args& a) { return _pdist_forward(a.self, a.p); }};

TAPER_OP(_cdist_forward, "aten::_cdist_forward(Tensor x1, Tensor x2, float p, int? compute_mode) -> Tensor"){
  .tags = Tag::autocast_whole,
  .ref =
      [](const Args& a) {
        check_rank(a.x1, 2, kMaxRank, "x1");
        check_rank(a.x2, 2, kMaxRank, "x2");
        check(a.x1.size(-1) == a.x2.size(-1) && a.p >= 0,
              "cannot take the {}-distance between shapes {} and {}", a.p, a.x1.shape(), a.x2.shape());
        // For p = 2, |x - y|^2 = |x|^2 + |y|^2 - 2 x.y gives a faster but less accurate way, through a
        // matmul. As in PyTorch, mode 1 always takes that way, mode 2 never does, and mode 0 does for more
        // than 25 points.
        const int64_t mode = a.compute_mode.value_or(0);
        const bool has_few_points = a.x1.size(-2) <= 25 && a.x2.size(-2) <= 25;
        if (a.p != 2 || mode == 2 || (mode == 0 && has_few_points)) {
          const Tensor gaps = abs(a.x1.unsqueeze(-2) - a.x2.unsqueeze(-3));
          // These two differ from the vector norms: p = 0 propagates a NaN, and p = infinity ignores one.
          if (a.p == 0) return sum(clamp_max(ceil(gaps), 1), {-1});
          if (a.p == kInfinity) return amax(constant_pad_nd(masked_fill(gaps, isnan(gaps), 0), {0, 1}), {-1});
          return linalg_vector_norm(gaps, a.p, {-1});
        }
        const Tensor squared_norms = sum(square(a.x1), {-1}, true) + sum(square(a.x2), {-1}, true).mT();
        return power_of_size(clamp_min(sub(squared_norms, matmul(a.x1, a.x2.mT()), 2), 0), 0.5);
      },
};

TAPER_OP(_pdist_forward, "aten::_pdist_forward(Tensor self, float p=2.) -> Tensor"){
  .tags = Tag::autocast_whole,
  .ref =
      [](const Args& a) {
        check_rank(a.self, 2, 2);
        const Size count = size_of(a.self, 0);
        // A stable sort of this mask lists the pairs above the diagonal first, in row-major order. Unlike
        // nonzero(), it has a shape that does not depend on data.
        const Tensor below = (arange(count).unsqueeze(1) >= arange(count)).flatten();
        const Tensor pairs = sort(below, true, 0, false)[1].slice(0, 0, count * (count - 1) / 2);
        return _cdist_forward(a.self, a.self, a.p, 2).flatten().index_select(0, pairs);
      },
};

TAPER_OP(_cdist_backward,
         "aten::_cdist_backward(Tensor grad, Tensor x1, Tensor x2, float p, Tensor cdist) -> Tensor"){
  .ref =
      [](const Args& a) {
        return pull_back([&](const TensorList& x) { return _cdist_forward(x[0], a.x2, a.p, 2); }, {a.x1},
                         a.grad)[0];
      },
};

TAPER_OP(_pdist_backward, "aten::_pdist_backward(Tensor grad, Tensor self, float p, Tensor pdist) -> Tensor"){
  .ref =
      [](const Args& a) {
        return pull_back([&](const TensorList& x) { return _pdist_forward(x[0], a.p); }, {a.self}, a.grad)[0];
      },
};

// pow() for magnitudes, which are never negative. Its gradient at 0 is 0, which is what PyTorch gives a norm
// there.
TAPER_OP(power_of_size, "taper::power_of_size(Tensor self, float exponent) -> Tensor"){
  .ref = [](const Args& a) { return pow(a.self, a.exponent); },
  .vjp = {Arg::self, Arg::self | kResult,
          [](const Args& a, const Back& b) {
            const Tensor is_zero = a.self == 0;
            return masked_fill(b.grad * b.result * a.exponent / masked_fill(a.self, is_zero, 1), is_zero, 0);
          }},
};

TAPER_OP(norm_ScalarOpt_dtype,
         "aten::norm.ScalarOpt_dtype(Tensor self, Scalar? p, *, ScalarType dtype) -> Tensor"){
  .ref = [](const Args& a) { return linalg_vector_norm(a.self, a.p.value_or(2), kNone, false, a.dtype); }};
TAPER_OP(norm_ScalarOpt_dim_dtype,
         "aten::norm.ScalarOpt_dim_dtype(Tensor self, Scalar? p, int[1] dim, bool keepdim, *, ScalarType "
         "dtype) -> Tensor"){
  .ref = [](const Args& a) { return linalg_vector_norm(a.self, a.p.value_or(2), a.dim, a.keepdim, a.dtype); },
};
TAPER_OP(dist, "aten::dist(Tensor self, Tensor other, Scalar p=2) -> Tensor"){
  .tags = Tag::widen_half,
  .ref = [](const Args& a) { return linalg_vector_norm(a.self - a.other, a.p); },
};
TAPER_OP(_euclidean_dist, "aten::_euclidean_dist(Tensor x1, Tensor x2) -> Tensor"){
  .ref = [](const Args& a) { return _cdist_forward(a.x1, a.x2, 2, 1); }};

TAPER_OP(renorm, "aten::renorm(Tensor self, Scalar p, int dim, Scalar maxnorm) -> Tensor"){
  .tags = Tag::widen_half,
  .ref =
      [](const Args& a) {
        check_rank(a.self, 2, kMaxRank);
        check(a.p.to<double>() > 0 && a.maxnorm.to<double>() >= 0,
              "p must be positive and maxnorm not negative, but they are {} and {}", a.p, a.maxnorm);
        Shape others = row_major_order(a.self.dim());
        others.erase(wrap_dim(a.dim, a.self.dim()));
        const Tensor norms = linalg_vector_norm(a.self, a.p, others, true);
        // The 1e-7 is PyTorch's guard against dividing by zero.
        return a.self * where(norms > a.maxnorm, a.maxnorm / (norms + 1e-7), 1);
      },
};

TAPER_OP(embedding_renorm_,
         "aten::embedding_renorm_(Tensor(a!) self, Tensor indices, float max_norm, float norm_type) -> "
         "Tensor(a!)"){
  .ref =
      [](const Args& a) {
        check_rank(a.self, 2, 2, "the weight");
        const NoGrad no_grad;
        const Tensor rows = a.indices.flatten();
        return index_put_(a.self, {rows}, renorm(index(a.self, {rows}), a.norm_type, 0, a.max_norm));
      },
};

}  // namespace taper::detail
