// Tensor contractions and products of vectors, written in terms of matmul and pointwise operators.
#include "ops/support/define.h"

namespace taper::detail {
namespace {

// Finds the cheapest order in which to multiply several matrices, by the classic dynamic program. For the run
// of matrices from `first` to `last`, splits_[first][last] is the last matrix of the left factor.
class MatmulChain {
 public:
  explicit MatmulChain(const TensorList& matrices)
      : matrices_(matrices), splits_(matrices.size(), std::vector<size_t>(matrices.size())) {
    const size_t n = matrices.size();
    std::vector costs(n, std::vector(n, 0.0));
    const auto size = [&](size_t i, int64_t dim) { return static_cast<double>(matrices[i].size(dim)); };
    for (size_t last = 1; last < n; ++last) {
      for (size_t first = last; first-- > 0;) {
        costs[first][last] = kInfinity;
        for (size_t split = first; split < last; ++split) {
          const double cost =
              costs[first][split] + costs[split + 1][last] + size(first, 0) * size(split, 1) * size(last, 1);
          if (cost < costs[first][last]) {
            costs[first][last] = cost;
            splits_[first][last] = split;
          }
        }
      }
    }
  }

  Tensor multiply(size_t first, size_t last) const {
    if (first == last) return matrices_[first];
    const size_t split = splits_[first][last];
    return mm(multiply(first, split), multiply(split + 1, last));
  }

 private:
  const TensorList& matrices_;
  std::vector<std::vector<size_t>> splits_;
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
        // Move the contracted dimensions to the end of `self` and the front of `other`, and do one matmul.
        const int64_t kept = a.self.dim() - count;
        Tensor left = a.self.movedim(
            a.dims_self, row_major_order(a.self.dim()).slice(std::max<int64_t>(kept, 0), a.self.dim()));
        Tensor right = a.other.movedim(a.dims_other, row_major_order(count));
        // A contracted dimension of size 1 broadcasts, which is the same as summing the other operand over
        // it.
        for (int64_t d = 0; d < count; ++d) {
          const int64_t left_size = left.shape()[kept + d];
          if (left_size == 1 && right.shape()[d] != 1) right = sum(right, {d}, true, right.dtype());
          if (left_size != 1 && right.shape()[d] == 1) left = sum(left, {kept + d}, true, left.dtype());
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
        const auto rotated = [&](const Tensor& t, int64_t by) { return roll(t, {-by}, {a.dim}); };
        return rotated(a.self, 1) * rotated(a.other, 2) - rotated(a.self, 2) * rotated(a.other, 1);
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
        // Without a `dim`, PyTorch takes the first dimension of size 3.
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
        check_floating_or_complex(a.x);
        check_same_dtype(a.x, a.y);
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
        // Interleave the operands' dimensions, so that a broadcast multiplication forms every pair of
        // elements.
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
        const auto unsqueeze_all = [&](Tensor t, const Shape& dims) {
          const int64_t rank = t.dim() + dims.size();
          const DimSet added(dims, rank);
          for (int64_t d = 0; d < rank; ++d) {
            if (added.has(d)) t = t.unsqueeze(d);
          }
          return t;
        };
        const Tensor terms =
            unsqueeze_all(a.i1, a.expand1) * unsqueeze_all(a.i2, a.expand2) * unsqueeze_all(a.i3, a.expand3);
        return a.sumdim.empty() ? terms : sum(terms, a.sumdim, false, terms.dtype());
      },
};

TAPER_OP(linalg_multi_dot, "aten::linalg_multi_dot(Tensor[] tensors) -> Tensor"){
  .tags = Tag::autocast_low,
  .ref =
      [](const Args& a) {
        check(a.tensors.size() >= 2, "expected at least 2 tensors, not {}", a.tensors.size());
        TensorList chain = a.tensors;
        // The first tensor may be a row vector, and the last a column vector.
        for (size_t i = 0; i < chain.size(); ++i) {
          const bool may_be_vector = i == 0 || i + 1 == chain.size();
          check_rank(chain[i], may_be_vector ? 1 : 2, 2, "each tensor");
        }
        chain.front() = atleast_2d(chain.front());
        chain.back() = atleast_2d(chain.back().t()).t();
        Tensor result = MatmulChain(chain).multiply(0, chain.size() - 1);
        if (a.tensors.back().dim() == 1) result = result.squeeze(1);
        return a.tensors.front().dim() == 1 ? result.squeeze(0) : result;
      },
};

TAPER_OP(linalg_vander, "aten::linalg_vander(Tensor x, *, SymInt? N=None) -> Tensor"){
  .ref =
      [](const Args& a) {
        const Tensor x = unsqueeze_if_0d(a.x).unsqueeze(-1);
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
