// Products of vectors and tensors that are spelled in the matrix products.
#include "ops/support/define.h"

namespace taper::detail {
namespace {

// The cheapest order for a product of several matrices, by dynamic programming.
class Chain {
 public:
  explicit Chain(const TensorList& matrices)
      : matrices_(matrices), cuts_(matrices.size(), std::vector<size_t>(matrices.size())) {
    const size_t n = matrices.size();
    std::vector costs(n, std::vector(n, 0.0));
    const auto size = [&](size_t i, int64_t dim) { return static_cast<double>(matrices[i].size(dim)); };
    for (size_t last = 1; last < n; ++last) {
      for (size_t first = last; first-- > 0;) {
        costs[first][last] = kInfinity;
        for (size_t cut = first; cut < last; ++cut) {
          const double cost =
              costs[first][cut] + costs[cut + 1][last] + size(first, 0) * size(cut, 1) * size(last, 1);
          if (cost < costs[first][last]) {
            costs[first][last] = cost;
            cuts_[first][last] = cut;
          }
        }
      }
    }
  }

  Tensor multiply(size_t first, size_t last) const {
    return first == last ? matrices_[first]
                         : mm(multiply(first, cuts_[first][last]), multiply(cuts_[first][last] + 1, last));
  }

 private:
  const TensorList& matrices_;
  std::vector<std::vector<size_t>> cuts_;
};

}  // namespace

TAPER_OP(bilinear,
         "aten::bilinear(Tensor input1, Tensor input2, Tensor weight, Tensor? bias=None) -> Tensor"){
  .tags = Tag::autocast_whole,
  .ref =
      [](const Args& a) {
        return scale_and_shift(einsum("...i,oij,...j->...o", {a.input1, a.weight, a.input2}), Tensor(),
                               a.bias);
      },
};

TAPER_OP(tensordot,
         "aten::tensordot(Tensor self, Tensor other, int[] dims_self, int[] dims_other) -> Tensor"){
  .ref =
      [](const Args& a) {
        const int64_t count = a.dims_self.size();
        check(count == a.dims_other.size(), "dimensions {} and {} differ in number", a.dims_self,
              a.dims_other);
        const int64_t kept = a.self.dim() - count;
        Tensor left = a.self.movedim(
            a.dims_self, row_major_order(a.self.dim()).slice(std::max<int64_t>(kept, 0), a.self.dim()));
        Tensor right = a.other.movedim(a.dims_other, row_major_order(count));
        for (int64_t d = 0; d < count; ++d) {  // A size of 1 is broadcast, so the other side is just summed.
          const int64_t ours = left.shape()[kept + d];
          if (ours == 1 && right.shape()[d] != 1) right = sum(right, {d}, true, right.dtype());
          if (ours != 1 && right.shape()[d] == 1) left = sum(left, {kept + d}, true, left.dtype());
        }
        const SizeList rows = sizes_of(left).slice(0, kept);
        const SizeList inner = sizes_of(right).slice(0, count);
        const SizeList columns = sizes_of(right).slice(count, right.dim());
        check(left.shape().slice(kept, left.dim()) == examples(inner),
              "the contracted sizes of shapes {} and {} differ", a.self.shape(), a.other.shape());
        return mm(left.reshape({product(rows), product(inner)}),
                  right.reshape({product(inner), product(columns)}))
            .view(rows + columns);
      },
};

TAPER_OP(linalg_cross, "aten::linalg_cross(Tensor self, Tensor other, *, int dim=-1) -> Tensor"){
  .ref =
      [](const Args& a) {
        check(a.self.dim() == a.other.dim() && a.self.size(a.dim) == 3 && a.other.size(a.dim) == 3,
              "dimension {} of shapes {} and {} must have size 3", a.dim, a.self.shape(), a.other.shape());
        const auto turned = [&](const Tensor& t, int64_t by) { return roll(t, {-by}, {a.dim}); };
        return turned(a.self, 1) * turned(a.other, 2) - turned(a.self, 2) * turned(a.other, 1);
      },
};

TAPER_OP(trace, "aten::trace(Tensor self) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref =
      [](const Args& a) {
        check_rank(a.self, 2, 2);
        return sum(a.self.diagonal());
      },
};

TAPER_OP(cross, "aten::cross(Tensor self, Tensor other, int? dim=None) -> Tensor"){
  .ref =
      [](const Args& a) {
        int64_t dim = a.dim.value_or(0);
        while (!a.dim && size_of(a.self, dim) != 3) ++dim;
        return linalg_cross(a.self, a.other, dim);
      },
};

TAPER_OP(ger, "aten::ger(Tensor self, Tensor vec2) -> Tensor"){
  .ref = [](const Args& a) { return outer(a.self, a.vec2); }};
TAPER_OP(vdot, "aten::vdot(Tensor self, Tensor other) -> Tensor"){
  .tags = Tag::autocast_whole, .ref = [](const Args& a) { return dot(conjugate(a.self), a.other); }};

TAPER_OP(linalg_vecdot, "aten::linalg_vecdot(Tensor x, Tensor y, *, int dim=-1) -> Tensor"){
  .tags = Tag::widen_half | Tag::autocast_low,
  .ref =
      [](const Args& a) {
        check_inexact(a.x);
        same_dtype(a.x, a.y);
        return sum(conjugate(a.x) * a.y, {a.dim});
      },
};

TAPER_OP(inner, "aten::inner(Tensor self, Tensor other) -> Tensor"){
  .ref =
      [](const Args& a) {
        return a.self.dim() == 0 || a.other.dim() == 0 ? a.self * a.other
                                                       : tensordot(a.self, a.other, {-1}, {-1});
      },
};

TAPER_OP(kron, "aten::kron(Tensor self, Tensor other) -> Tensor"){
  .ref =
      [](const Args& a) {
        const int64_t rank = std::max(a.self.dim(), a.other.dim());
        const auto padded = [&](const Tensor& t) {
          return SizeList::filled(rank - t.dim(), 1) + sizes_of(t);
        };
        const std::array sizes{padded(a.self), padded(a.other)};
        SizeList left;
        SizeList right;
        SizeList merged;
        for (int64_t d = 0; d < rank; ++d) {
          left = left + SizeList{sizes[0][d], 1};
          right = right + SizeList{1, sizes[1][d]};
          merged.push_back(sizes[0][d] * sizes[1][d]);
        }
        return (a.self.reshape(left) * a.other.reshape(right)).reshape(merged);
      },
};

TAPER_OP(_trilinear,
         "aten::_trilinear(Tensor i1, Tensor i2, Tensor i3, int[] expand1, int[] expand2, int[] expand3, "
         "int[] sumdim, int unroll_dim=1) -> Tensor"){
  .tags = Tag::widen_half,
  .ref =
      [](const Args& a) {
        const auto spread = [&](Tensor t, const Shape& dims) {
          const int64_t rank = t.dim() + dims.size();
          const DimSet added(dims, rank);
          for (int64_t d = 0; d < rank; ++d) t = added.has(d) ? t.unsqueeze(d) : t;
          return t;
        };
        const Tensor terms = spread(a.i1, a.expand1) * spread(a.i2, a.expand2) * spread(a.i3, a.expand3);
        return a.sumdim.empty() ? terms : sum(terms, a.sumdim, false, terms.dtype());
      },
};

TAPER_OP(linalg_multi_dot, "aten::linalg_multi_dot(Tensor[] tensors) -> Tensor"){
  .tags = Tag::autocast_low,
  .ref =
      [](const Args& a) {
        check(a.tensors.size() >= 2, "expected at least 2 tensors, not {}", a.tensors.size());
        TensorList chain = a.tensors;
        for (size_t i = 0; i < chain.size(); ++i)
          check_rank(chain[i], i == 0 || i + 1 == chain.size() ? 1 : 2, 2, "each tensor");
        chain.front() = atleast_2d(chain.front());
        chain.back() = atleast_2d(chain.back().t()).t();
        Tensor result = Chain(chain).multiply(0, chain.size() - 1);
        if (a.tensors.back().dim() == 1) result = result.squeeze(1);
        return a.tensors.front().dim() == 1 ? result.squeeze(0) : result;
      },
};

TAPER_OP(linalg_vander, "aten::linalg_vander(Tensor x, *, SymInt? N=None) -> Tensor"){
  .ref =
      [](const Args& a) {
        const Tensor x = with_a_dimension(a.x).unsqueeze(-1);
        const Size count = a.N.value_or(size_of(x, -2));
        check(count.example_() > 1, "N must be above 1, not {}", count.example_());
        const Tensor powers = cumprod(x.expand(SizeList::filled(x.dim() - 1, -1) + SizeList{count - 1}), -1);
        return constant_pad_nd(powers, {1, 0}, 1);
      },
};

TAPER_OP(vander, "aten::vander(Tensor x, int? N=None, bool increasing=False) -> Tensor"){
  .ref =
      [](const Args& a) {
        check_rank(a.x, 1, 1);
        const Size count = a.N ? Size(*a.N) : size_of(a.x, 0);
        check(count.example_() >= 0, "N is negative: {}", count.example_());
        const Tensor powers = linalg_vander(a.x, max_size(count, 2)).slice(1, 0, count);
        return a.increasing ? powers : powers.flip({1});
      },
};

}  // namespace taper::detail
