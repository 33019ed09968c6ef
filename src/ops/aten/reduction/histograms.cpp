// Counting values in bins.
#include "ops/support/define.h"

namespace taper::detail {
namespace {

// Flattens the input of histogramdd to a matrix with one point in each row.
Tensor as_point_rows(const Tensor& t) {
  check_rank(t, 2, kMaxRank);
  check_floating(t);
  return t.flatten(0, -2);
}

// The lowest and highest bin edges for coordinate `d`, in float64. They come from `range`, or else from the
// values, or else are 0 and 1. If the two are equal, each moves outward by `margin`.
std::array<Tensor, 2> histogram_range(const Tensor& values, const std::vector<double>& range, int64_t d,
                                      double margin) {
  const auto limit = [&](int side) {
    if (range.empty() && values.numel() > 0)
      return (side == 0 ? amin(values) : amax(values)).to(DType::float64);
    return values.new_full({}, range.empty() ? side : range[2 * d + side], DType::float64);
  };
  const Tensor low = limit(0);
  const Tensor high = limit(1);
  _assert_async(isfinite(high - low) & (low <= high), "the range must be finite, and must not fall");
  return {where(low == high, low - margin, low), where(low == high, high + margin, high)};
}

// Sums the weights, or counts the values, in each of `count` bins. Values to ignore have the bin number
// `count`.
Tensor sum_per_bin(const Tensor& bins, const Tensor& weights, Size count) {
  const Tensor amounts =
      weights.defined() ? weights.flatten().to(DType::float64) : ones_like(bins, DType::float64);
  return bins.new_zeros({count + 1}, DType::float64).index_add_(0, bins, amounts).slice(0, 0, count).clone();
}

}  // namespace

TAPER_OP(bincount, "aten::bincount(Tensor self, Tensor? weights=None, SymInt minlength=0) -> Tensor"){
  .ref =
      [](const Args& a) {
        check_rank(a.self, 1, 1);
        const Tensor bins = a.self.to(DType::int64);
        // The padding makes the largest bin -1 if there are no values.
        const Size largest = as_size(max(constant_pad_nd(bins, {0, 1}, -1)).item());
        const Size count = max_size(largest + 1, a.minlength);
        const bool is_weighted = a.weights.defined() && bins.numel() > 0;
        const DType dtype =
            is_weighted && a.weights.dtype() == DType::float32 ? DType::float32 : DType::float64;
        const Tensor weights = is_weighted ? a.weights.to(dtype) : ones_like(bins);
        return weights.new_zeros({count}).index_add_(0, bins, weights);
      },
};

TAPER_OP(histc, "aten::histc(Tensor self, int bins=100, Scalar min=0, Scalar max=0) -> Tensor"){
  .tags = Tag::no_gradient,
  .ref =
      [](const Args& a) {
        check_floating(a.self);
        check(a.bins > 0, "the number of bins must be positive, not {}", a.bins);
        const Tensor x = a.self.flatten();
        // Equal limits ask for the range of the data.
        std::vector range{a.min.to<double>(), a.max.to<double>()};
        if (range[0] == range[1] && x.numel() > 0) range.clear();
        const auto [low, high] = histogram_range(x, range, 0, 1);
        const Tensor start = low.to(x.dtype());
        const Tensor end = high.to(x.dtype());
        const Tensor bin =
            clamp_max(nan_to_num((x - start) * a.bins / (end - start)).to(DType::int64), a.bins - 1);
        return sum_per_bin(where((x >= start) & (x <= end), bin, a.bins), Tensor(), a.bins).to(x.dtype());
      },
};

TAPER_OP(_histogramdd_bin_edges,
         "aten::_histogramdd_bin_edges(Tensor self, int[] bins, *, float[]? range=None, Tensor? weight=None, "
         "bool density=False) -> Tensor[]"){
  .tags = Tag::no_gradient,
  .ref =
      [](const Args& a) {
        const Tensor points = as_point_rows(a.self);
        const int64_t dims = points.size(1);
        check(a.bins.size() == dims && (!a.range || std::ssize(*a.range) == 2 * dims),
              "points of {} dimensions need as many numbers of bins, and twice as many limits", dims);
        TensorList edges;
        for (int64_t d = 0; d < dims; ++d) {
          check(a.bins[d] > 0, "the number of bins must be positive, not {}", a.bins[d]);
          const auto [low, high] =
              histogram_range(points.select(1, d), a.range.value_or(std::vector<double>()), d, 0.5);
          edges.push_back(linspace(low, high, checked_add(a.bins[d], 1), points.dtype()));
        }
        return edges;
      },
};

TAPER_OP(_histogramdd_from_bin_tensors,
         "aten::_histogramdd_from_bin_tensors(Tensor self, Tensor[] bins, *, Tensor? weight=None, bool "
         "density=False) -> Tensor"){
  .tags = Tag::no_gradient,
  .ref =
      [](const Args& a) {
        const Tensor points = as_point_rows(a.self);
        check(std::ssize(a.bins) == points.size(1),
              "points of {} dimensions need as many lists of edges, not {}", points.size(1), a.bins.size());
        if (a.weight.defined()) {
          check_same_dtype(a.self, a.weight);
          check(a.weight.shape() == a.self.shape().slice(0, a.self.dim() - 1),
                "the weights have shape {}, but the points have {}", a.weight.shape(), a.self.shape());
        }
        // Build each point's row-major index into the histogram, one coordinate at a time.
        Tensor bin = points.new_zeros({size_of(points, 0)}, DType::int64);
        Tensor is_inside = bin == 0;
        Tensor volumes = wrap(1);
        SizeList sizes;
        for (const Tensor& edges : a.bins) {
          check_same_dtype(a.self, edges);
          check(edges.dim() == 1 && edges.numel() > 0,
                "the edges must be a list of numbers, but have shape {}", edges.shape());
          const Tensor x = points.select(1, sizes.size());
          sizes.push_back(size_of(edges, 0) - 1);
          // The clamp makes the last bin include its right edge.
          bin = bin * sizes.back() + clamp_max(bucketize(x, edges, false, true), sizes.back()) - 1;
          is_inside = is_inside & (x >= edges.select(0, 0)) & (x <= edges.select(0, -1)) & (bin >= 0);
          volumes = volumes.unsqueeze(-1) * diff(edges);
        }
        const Tensor counts =
            sum_per_bin(where(is_inside, bin, product(sizes)), a.weight, product(sizes)).view(sizes);
        return (a.density ? counts / sum(counts) / volumes : counts).to(a.self.dtype());
      },
};

TAPER_OP(_histogramdd_from_bin_cts,
         "aten::_histogramdd_from_bin_cts(Tensor self, int[] bins, *, float[]? range=None, Tensor? "
         "weight=None, bool density=False) -> Tensor"){
  .tags = Tag::no_gradient,
  .ref = [](const Args& a) { return histogramdd(a.self, a.bins, a.range, a.weight, a.density)[0]; },
};

TAPER_OP(histogramdd_TensorList_bins,
         "aten::histogramdd.TensorList_bins(Tensor self, Tensor[] bins, float[]? range=None, Tensor? "
         "weight=None, bool density=False) -> (Tensor hist, Tensor[] bin_edges)"){
  .tags = Tag::no_gradient,
  .ref =
      [](const Args& a) {
        TensorList results = map_tensors(a.bins, [](const Tensor& t) { return t.clone(); });
        results.insert(results.begin(), _histogramdd_from_bin_tensors(a.self, a.bins, a.weight, a.density));
        return results;
      },
};

TAPER_OP(histogramdd,
         "aten::histogramdd(Tensor self, int[] bins, float[]? range=None, Tensor? weight=None, bool "
         "density=False) -> (Tensor hist, Tensor[] bin_edges)"){
  .tags = Tag::no_gradient,
  .ref =
      [](const Args& a) {
        return histogramdd(a.self, _histogramdd_bin_edges(a.self, a.bins, a.range), kNone, a.weight,
                           a.density);
      },
};
TAPER_OP(histogramdd_int_bins,
         "aten::histogramdd.int_bins(Tensor self, int bins, float[]? range=None, Tensor? weight=None, bool "
         "density=False) -> (Tensor hist, Tensor[] bin_edges)"){
  .tags = Tag::no_gradient,
  .ref =
      [](const Args& a) {
        return histogramdd(a.self, Shape::filled(size_of(as_point_rows(a.self), 1).value(), a.bins), a.range,
                           a.weight, a.density);
      },
};

TAPER_OP(histogram_bins_tensor,
         "aten::histogram.bins_tensor(Tensor self, Tensor bins, *, Tensor? weight=None, bool density=False) "
         "-> (Tensor hist, Tensor bin_edges)"){
  .tags = Tag::no_gradient,
  .ref =
      [](const Args& a) {
        check(!a.weight.defined() || a.weight.shape() == a.self.shape(),
              "the weights must have the input's shape, {}", a.self.shape());
        const Tensor points = a.self.flatten().unsqueeze(1);
        const Tensor weight = a.weight.defined() ? a.weight.flatten() : a.weight;
        return std::array{_histogramdd_from_bin_tensors(points, {a.bins}, weight, a.density), a.bins.clone()};
      },
};

TAPER_OP(histogram_bin_ct,
         "aten::histogram.bin_ct(Tensor self, int bins=100, *, float[]? range=None, Tensor? weight=None, "
         "bool density=False) -> (Tensor hist, Tensor bin_edges)"){
  .tags = Tag::no_gradient,
  .ref =
      [](const Args& a) {
        return histogram(a.self, _histogramdd_bin_edges(a.self.flatten().unsqueeze(1), {a.bins}, a.range)[0],
                         a.weight, a.density);
      },
};

}  // namespace taper::detail
