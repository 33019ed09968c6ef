// Operators that walk one dimension in order: scans, searches and sorts.
#include <numeric>

#include "ops/define.h"

namespace taper::detail {
namespace {

int64_t length_along(const Tensor& t, int64_t dim) {
  return t.dim() == 0 ? (wrap_dim(dim, 0), 1) : t.size(dim);
}

// Calls row(in, length, out) for each line of `t` along `dim`. `in` has the compute type.
template <class Out, class Row>
void for_lines(const Context& c, const Tensor& t, int64_t dim, const Tensor& out, int64_t cost, Row row) {
  const Shape order = order_with_last(t.dim(), wrap_dim(dim, t.dim()));
  const int64_t length = length_along(t, dim);
  const int64_t lines = t.numel() / length;
  check(t.dtype() != DType::uint64, "uint64 tensors are not supported");
  const Tensor in = dense(t, compute_type(t.dtype()), order);
  with_real_type(in.dtype(), [&]<class T>(T) {
    using Result = std::conditional_t<std::is_void_v<Out>, T, Out>;
    write_as(c, out, dtype_of<Result>(), order, [&](const Tensor& result) {
      c.parallel_for(lines, length * cost, [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i)
          row(pointer<const T>(in) + i * length, length, pointer<Result>(result) + i * (out.numel() / lines));
      });
    });
  });
}

// NaN is the largest value.
template <class T>
bool sorts_before(T a, T b) {
  return a < b || (a == a && b != b);
}

// The places of the first `count` values in sorted order. Equal values keep their order.
void rank_into(const Context& c, const Tensor& t, int64_t dim, bool descending, const Tensor& out) {
  const int64_t count = length_along(out, dim);
  for_lines<int64_t>(c, t, dim, out, 16, [&]<class T>(const T* in, int64_t length, int64_t* first) {
    const Scratch<int64_t> places(length);
    std::iota(places.data(), places.data() + length, 0);
    const auto before = [&](int64_t i, int64_t j) {
      const T a = in[descending ? j : i];
      const T b = in[descending ? i : j];
      return sorts_before(a, b) || (!sorts_before(b, a) && i < j);
    };
    if (count < length)
      std::nth_element(places.data(), places.data() + count, places.data() + length, before);
    std::sort(places.data(), places.data() + count, before);
    std::copy_n(places.data(), count, first);
  });
}

Spec extreme_spec(const Tensor& t, std::optional<int64_t> dim, bool keepdim) {
  check_index((dim ? length_along(t, *dim) : t.numel()) > 0, "cannot reduce an empty dimension of shape {}",
              t.shape());
  Shape shape = dim ? t.shape() : Shape::filled(keepdim ? t.dim() : 0, 1);
  if (dim && t.dim() > 0) {
    shape[wrap_dim(*dim, t.dim())] = 1;
    if (!keepdim) shape.erase(wrap_dim(*dim, t.dim()));
  }
  return {shape, DType::int64};
}

// The first NaN wins, and otherwise the first of equals.
void extreme_into(const Context& c, const Tensor& t, std::optional<int64_t> dim, bool largest,
                  const Tensor& out) {
  const Tensor in = dim ? t : t.flatten();
  for_lines<int64_t>(c, in, dim.value_or(0), out.view(extreme_spec(in, dim.value_or(0), true).shape), 2,
                     [&]<class T>(const T* x, int64_t length, int64_t* place) {
                       int64_t best = 0;
                       for (int64_t i = 1; i < length && x[best] == x[best]; ++i) {
                         if (!(largest ? x[i] <= x[best] : x[i] >= x[best])) best = i;
                       }
                       *place = best;
                     });
}

std::array<Tensor, 2> with_values(const Tensor& t, int64_t dim, const Tensor& places, bool keepdim = true) {
  const Tensor found = t.gather(dim, places);
  return keepdim ? std::array{found, places} : std::array{found.squeeze(dim), places.squeeze(dim)};
}

Spec scan_spec(const Tensor& t, int64_t dim, std::optional<DType> dtype) {
  wrap_dim(dim, t.dim());
  return {t.shape(), dtype.value_or(is_integral(t.dtype()) ? DType::int64 : t.dtype())};
}

void scan_into(const Context& c, const Tensor& t, int64_t dim, bool multiply, const Tensor& out) {
  for_lines<void>(c, t.to(out.dtype()), dim, out, 2, [&]<class T>(const T* in, int64_t length, T* result) {
    std::conditional_t<std::is_integral_v<T>, T, double> total = multiply ? 1 : 0;
    for (int64_t i = 0; i < length; ++i)
      result[i] = static_cast<T>(total = multiply ? total * in[i] : total + in[i]);
  });
}

}  // namespace

TAPER_OP(cumsum, "aten::cumsum(Tensor self, int dim, *, ScalarType? dtype=None) -> Tensor"){
  .meta = [](const Args& a) { return scan_spec(a.self, a.dim, a.dtype); },
  .cpu = [](const Context& c, const Args& a, const Tensor& out) { scan_into(c, a.self, a.dim, false, out); },
  .vjp = {Arg::self, kNothing,
          [](const Args& a, const Back& b) { return cumsum(b.grad.flip(a.dim), a.dim).flip(a.dim); }},
};

TAPER_OP(cumprod, "aten::cumprod(Tensor self, int dim, *, ScalarType? dtype=None) -> Tensor"){
  .meta = [](const Args& a) { return scan_spec(a.self, a.dim, a.dtype); },
  .cpu = [](const Context& c, const Args& a, const Tensor& out) { scan_into(c, a.self, a.dim, true, out); },
  .vjp = {Arg::self, Arg::self | kResult,
          [](const Args& a, const Back& b) {
            if (a.self.dim() == 0) return b.grad;
            // Each element gets what follows it, by doubling strides. Nothing is divided, so zeros need no
            // care.
            const auto ahead = [&](const Tensor& t, int64_t by) {
              return cat({t.slice(a.dim, by), zeros_like(t.slice(a.dim, 0, by))}, a.dim);
            };
            Tensor total = b.grad;
            Tensor factor = ahead(a.self.to(b.grad.dtype()), 1);
            for (int64_t by = 1; by < size_of(a.self, a.dim).value(); by *= 2) {
              total = addcmul(total, factor, ahead(total, by));
              factor = factor * ahead(factor, by);
            }
            return total * cat({ones_like(total.slice(a.dim, 0, 1)), b.result.slice(a.dim, 0, -1)}, a.dim);
          }},
};

TAPER_OP(cumsum_, "aten::cumsum_(Tensor(a!) self, int dim, *, ScalarType? dtype=None) -> Tensor(a!)"){};

TAPER_OP(diff,
         "aten::diff(Tensor self, int n=1, int dim=-1, Tensor? prepend=None, Tensor? append=None) -> Tensor"){
  .ref =
      [](const Args& a) {
        check(a.n >= 0, "the order is negative: {}", a.n);
        TensorList parts{a.prepend, a.self, a.append};
        std::erase_if(parts, [](const Tensor& t) { return !t.defined(); });
        if (a.n == 0) return a.self.clone();
        Tensor x = cat(parts, a.dim);
        for (int64_t i = 0; i < a.n && (i == 0 || x.size(a.dim) > 0); ++i) {
          x = x.dtype() == DType::bool_ ? x.slice(a.dim, 1) != x.slice(a.dim, 0, -1)
                                        : x.slice(a.dim, 1) - x.slice(a.dim, 0, -1);
        }
        return x;
      },
};

TAPER_OP(argmax, "aten::argmax(Tensor self, int? dim=None, bool keepdim=False) -> Tensor"){
  .meta = [](const Args& a) { return extreme_spec(a.self, a.dim, a.keepdim); },
  .cpu = [](const Context& c, const Args& a,
            const Tensor& out) { extreme_into(c, a.self, a.dim, true, out); },
};

TAPER_OP(argmin, "aten::argmin(Tensor self, int? dim=None, bool keepdim=False) -> Tensor"){
  .meta = [](const Args& a) { return extreme_spec(a.self, a.dim, a.keepdim); },
  .cpu = [](const Context& c, const Args& a,
            const Tensor& out) { extreme_into(c, a.self, a.dim, false, out); },
};

TAPER_OP(max_dim,
         "aten::max.dim(Tensor self, int dim, bool keepdim=False) -> (Tensor values, Tensor indices)"){
  .ref = [](const Args& a) { return with_values(a.self, a.dim, argmax(a.self, a.dim, true), a.keepdim); },
};

TAPER_OP(min_dim,
         "aten::min.dim(Tensor self, int dim, bool keepdim=False) -> (Tensor values, Tensor indices)"){
  .ref = [](const Args& a) { return with_values(a.self, a.dim, argmin(a.self, a.dim, true), a.keepdim); },
};

TAPER_OP(rank, "taper::rank(Tensor self, SymInt count, int dim, bool descending) -> Tensor"){
  .meta =
      [](const Args& a) {
        const int64_t length = length_along(a.self, a.dim);
        check(a.count.value() >= 0 && a.count.value() <= length,
              "cannot take {} of the {} values along dimension {}", a.count.value(), length, a.dim);
        Shape shape = a.self.shape();
        if (a.self.dim() > 0) shape[wrap_dim(a.dim, a.self.dim())] = a.count.value();
        return Spec{shape, DType::int64};
      },
  .cpu = [](const Context& c, const Args& a,
            const Tensor& out) { rank_into(c, a.self, a.dim, a.descending, out); },
};

TAPER_OP(argsort, "aten::argsort(Tensor self, int dim=-1, bool descending=False) -> Tensor"){
  .ref =
      [](const Args& a) {
        return rank(a.self, size_of(with_a_dimension(a.self), a.dim), a.dim, a.descending);
      },
};

TAPER_OP(argsort_stable,
         "aten::argsort.stable(Tensor self, *, bool stable, int dim=-1, bool descending=False) -> Tensor"){
  .ref = [](const Args& a) { return argsort(a.self, a.dim, a.descending); }};
TAPER_OP(sort,
         "aten::sort(Tensor self, int dim=-1, bool descending=False) -> (Tensor values, Tensor indices)"){
  .ref = [](const Args& a) { return with_values(a.self, a.dim, argsort(a.self, a.dim, a.descending)); },
};

TAPER_OP(sort_stable,
         "aten::sort.stable(Tensor self, *, bool? stable, int dim=-1, bool descending=False) -> (Tensor "
         "values, Tensor indices)"){.ref = [](const Args& a) { return sort(a.self, a.dim, a.descending); }};
TAPER_OP(topk,
         "aten::topk(Tensor self, SymInt k, int dim=-1, bool largest=True, bool sorted=True) -> (Tensor "
         "values, Tensor indices)"){
  .ref = [](const Args& a) { return with_values(a.self, a.dim, rank(a.self, a.k, a.dim, a.largest)); },
};

TAPER_OP(searchsorted_Tensor,
         "aten::searchsorted.Tensor(Tensor sorted_sequence, Tensor self, *, bool out_int32=False, bool "
         "right=False, str? side=None, Tensor? sorter=None) -> Tensor"){
  .meta =
      [](const Args& a) {
        const Tensor& sorted = a.sorted_sequence;
        check_rank(sorted, 1, kMaxRank, "the sorted sequence");
        check(sorted.dim() == 1 ||
                  (a.self.dim() == sorted.dim() &&
                   a.self.shape().slice(0, a.self.dim() - 1) == sorted.shape().slice(0, sorted.dim() - 1)),
              "shapes {} and {} must differ only in the last dimension", sorted.shape(), a.self.shape());
        check(a.side.value_or("right") == "right" || (a.side == "left" && !a.right),
              "side must be 'left' or 'right', and agree with `right`");
        return Spec{a.self.shape(), a.out_int32 ? DType::int32 : DType::int64};
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        const DType compute = compute_type(result_type(a.sorted_sequence, a.self));
        const Tensor sorted =
            dense(a.sorter.defined() ? a.sorted_sequence.gather(-1, a.sorter) : a.sorted_sequence, compute);
        const Tensor wanted = dense(a.self, compute);
        const int64_t length = sorted.size(-1);
        const int64_t per_line = sorted.dim() == 1 ? out.numel() : out.size(-1);
        const bool right = a.right || a.side == "right";
        write_as(c, out, DType::int64, row_major_order(out.dim()), [&](const Tensor& result) {
          with_real_type(compute, [&]<class T>(T) {
            for (int64_t i = 0; i < out.numel(); ++i) {
              const T* line = pointer<T>(sorted) + i / per_line * length;
              const T value = pointer<T>(wanted)[i];
              pointer<int64_t>(result)[i] =
                  std::partition_point(line, line + length,
                                       [&](T x) { return !(right ? x > value : x >= value); }) -
                  line;
            }
          });
        });
      },
};

TAPER_OP(bucketize_Tensor,
         "aten::bucketize.Tensor(Tensor self, Tensor boundaries, *, bool out_int32=False, bool right=False) "
         "-> Tensor"){
  .ref =
      [](const Args& a) {
        check_rank(a.boundaries, 1, 1, "the boundaries");
        return searchsorted(a.boundaries, a.self, a.out_int32, a.right);
      },
};

TAPER_OP(unique_consecutive,
         "aten::unique_consecutive(Tensor self, bool return_inverse=False, bool return_counts=False, int? "
         "dim=None) -> (Tensor, Tensor, Tensor)"){
  .ref =
      [](const Args& a) {
        check(!a.dim, "unique along a dimension is not supported");
        const Tensor flat = a.self.flatten();
        const Tensor is_first =
            cat({ones_like(flat.slice(0, 0, 1), DType::bool_), flat.slice(0, 1) != flat.slice(0, 0, -1)});
        const Tensor starts = nonzero(is_first).flatten();
        const Tensor nothing = starts.new_empty({0});
        return std::array{
          flat.index_select(0, starts),
          a.return_inverse ? (cumsum(is_first, 0) - 1).view_as(a.self) : nothing,
          a.return_counts ? diff(starts, 1, 0, Tensor(), starts.new_full({1}, numel_of(flat))) : nothing};
      },
};

TAPER_OP(_unique2,
         "aten::_unique2(Tensor self, bool sorted=True, bool return_inverse=False, bool return_counts=False) "
         "-> (Tensor, Tensor, Tensor)"){
  .ref =
      [](const Args& a) {
        const auto [sorted, places] = sort(a.self.flatten());
        std::array result = unique_consecutive(sorted, a.return_inverse, a.return_counts);
        if (a.return_inverse) result[1] = result[1].scatter(0, places, result[1]).view_as(a.self);
        return result;
      },
};

}  // namespace taper::detail
