// grid_sample, which interpolates an image at the points of a grid, and affine_grid. A "tap" is one pixel
// that contributes to a sample, together with its weight.
#include "ops/aten/image/separable.h"
#include "ops/support/define.h"

namespace taper::detail {
namespace {

// ATen's codes for `interpolation_mode` and `padding_mode`.
constexpr int64_t kLinearMode = 0;
constexpr int64_t kNearestMode = 1;
constexpr int64_t kCubicMode = 2;
constexpr int64_t kZerosPadding = 0;
constexpr int64_t kReflectionPadding = 2;  // The code between the two is "border".

// The interpolation along one spatial dimension of the image.
template <class T>
struct GridAxis {
  // Moves a position in pixels into the image, by reflection or clamping. With zeros padding it is left
  // outside.
  T apply_padding(T x) const {
    const auto last = static_cast<T>(size - 1);
    if (padding == kReflectionPadding) {
      const T low = align ? 0 : T{-0.5};
      const T span = last - 2 * low;
      const T folded = span == 0 ? 0 : std::fmod(std::abs(x - low), 2 * span);
      x = (folded > span ? 2 * span - folded : folded) + low;
    }
    if (padding == kZerosPadding) return x;
    return x > 0 ? std::min(x, last) : 0;  // A NaN becomes 0.
  }

  // Calls visit(offset, weight) for each pixel near `coordinate`, which runs from -1 to 1.
  template <class Visit>
  void for_each_tap(T coordinate, int64_t interpolation, Visit visit) const {
    // A tap outside the image is dropped, unless its weight is NaN, which must reach the result.
    const auto emit = [&](T x, T weight) {
      if (x >= 0 && x < static_cast<T>(size))
        visit(static_cast<int64_t>(x) * stride, weight);
      else if (weight != weight)
        visit(0, weight);
    };
    const T x = (coordinate + 1) * (static_cast<T>(size - (align ? 1 : 0)) / 2) - (align ? 0 : T{0.5});
    // Cubic interpolation pads each of its four taps. The other modes pad the position itself.
    const bool is_cubic = interpolation == kCubicMode;
    const T position = is_cubic ? x : apply_padding(x);
    const T left = std::floor(position);
    if (interpolation == kNearestMode) return emit(std::nearbyint(position), 1);
    for (int i = is_cubic ? -1 : 0; i < (is_cubic ? 3 : 2); ++i) {
      const T distance = position - left - static_cast<T>(i);
      if (interpolation == kLinearMode)
        emit(left + static_cast<T>(i), 1 - std::abs(distance));
      else
        emit(apply_padding(left + static_cast<T>(i)),
             distance != distance ? distance : cubic_weight(distance, -0.75));
    }
  }

  int64_t size;
  int64_t stride;
  int64_t padding;
  bool align;
};

// For each point, builds the taps as the product of those along each dimension, and applies them to every
// channel.
template <class T, class Args>
void sample_grid(const Context& c, const Args& a, const Tensor& out) {
  const Tensor image = a.input.to(out.dtype());
  const Tensor grid = as_dense(a.grid, out.dtype());
  const int64_t dims = image.dim() - 2;
  const int64_t channels = image.size(1);
  const int64_t points = out.numel() / (out.size(0) * channels);
  c.parallel_for(out.size(0) * points, 8 * channels + 64, [&](int64_t begin, int64_t end) {
    std::vector<std::pair<int64_t, T>> taps;
    std::vector<std::pair<int64_t, T>> next_taps;
    for (int64_t point = begin; point < end; ++point) {
      taps.assign(1, {point / points * image.strides()[0], 1});
      for (int64_t d = 0; d < dims; ++d) {  // The grid lists the last dimension first.
        const GridAxis<T> axis{image.shape()[1 + dims - d], image.strides()[1 + dims - d], a.padding_mode,
                               a.align_corners};
        next_taps.clear();
        axis.for_each_tap(pointer<T>(grid)[point * dims + d], a.interpolation_mode,
                          [&](int64_t offset, T weight) {
                            for (const auto& [outer, outer_weight] : taps)
                              next_taps.emplace_back(outer + offset, outer_weight * weight);
                          });
        taps.swap(next_taps);
      }
      const T* plane = pointer<T>(image);
      T* result = pointer<T>(out) + point / points * channels * points + point % points;
      const int64_t step = image.strides()[1];
      for (int64_t channel = 0; channel < channels; ++channel, plane += step) {
        T sum = 0;
        for (const auto& [offset, weight] : taps) sum += plane[offset] * weight;
        result[channel * points] = sum;
      }
    }
  });
}

template <class Args>
Tensor grid_sample_of_rank(const Args& a, int64_t rank) {
  check_rank(a.input, rank, rank);
  return grid_sampler(a.input, a.grid, a.interpolation_mode, a.padding_mode, a.align_corners);
}

// Checks the arguments, and returns the number of spatial dimensions.
template <class Args>
int64_t check_grid_sample(const Args& a) {
  check_rank(a.input, 4, 5);
  check_floating(a.input);
  check_same_dtype(a.input, a.grid);
  const int64_t dims = a.input.dim() - 2;
  check(a.grid.dim() == a.input.dim() && a.grid.size(0) == a.input.size(0) && a.grid.size(-1) == dims,
        "a grid of shape {} does not match an input of shape {}", a.grid.shape(), a.input.shape());
  const int64_t last_mode = dims == 2 ? kCubicMode : kNearestMode;
  check(a.interpolation_mode >= 0 && a.interpolation_mode <= last_mode && a.padding_mode >= 0 &&
            a.padding_mode <= kReflectionPadding,
        "interpolation mode {} or padding mode {} is not supported in {} dimensions", a.interpolation_mode,
        a.padding_mode, dims);
  return dims;
}

// The weight of the tap at `offset` pixels from the one left of the sample, given its distance from the
// sample. The two cubic polynomials are cubic_weight() with a = -0.75.
Tensor tap_weight(int64_t interpolation, int offset, const Tensor& distance) {
  if (interpolation == kNearestMode) return ones_like(distance);
  if (interpolation == kLinearMode) return 1 - distance;
  if (offset == 0 || offset == 1) return (distance * 1.25 - 2.25) * square(distance) + 1;
  return ((3.75 - distance * 0.75) * distance - 6) * distance + 3;
}

// The same sampling as sample_grid(), written in operators so that autograd can differentiate it.
template <class Args>
Tensor sample_by_gathering(const Args& a, const Tensor& image, const Tensor& grid) {
  const int64_t dims = image.dim() - 2;
  const bool is_cubic = a.interpolation_mode == kCubicMode;
  const bool is_nearest = a.interpolation_mode == kNearestMode;
  // For each tap, every point's index into the flattened image, and its weight.
  std::vector<std::pair<Tensor, Tensor>> taps{{wrap(0), wrap(1)}};
  for (int64_t d = 0; d < dims; ++d) {
    const int64_t size = size_of(image, 2 + d).value();
    const auto apply_padding = [&](Tensor x) {
      const double low = a.align_corners ? 0 : -0.5;
      const double span = static_cast<double>(size - 1) - 2 * low;
      if (a.padding_mode == kReflectionPadding && span > 0)
        x = span + low - abs(fmod(abs(x - low), 2 * span) - span);
      return a.padding_mode == kZerosPadding ? x : hardtanh(x, 0, size - 1);
    };
    const Tensor coordinate = grid.select(-1, dims - 1 - d).flatten(1);
    const double half_extent = static_cast<double>(size - (a.align_corners ? 1 : 0)) / 2;
    const Tensor x = (coordinate + 1) * half_extent - (a.align_corners ? 0 : 0.5);
    const Tensor position = is_cubic ? x : apply_padding(x);
    const Tensor left = (is_nearest ? round(position) : floor(position)).detach();
    std::vector<std::pair<Tensor, Tensor>> next_taps;
    const int first_offset = is_cubic ? -1 : 0;
    int last_offset = is_cubic ? 2 : 1;
    if (is_nearest) last_offset = 0;
    for (int i = first_offset; i <= last_offset; ++i) {
      const Tensor distance = i <= 0 ? position - left - i : left - position + i;
      const Tensor weight = tap_weight(a.interpolation_mode, i, distance);
      const Tensor pixel = is_cubic ? apply_padding(left + i) : left + i;
      const Tensor is_inside = (pixel >= 0) & (pixel < size);
      for (const auto& [outer, outer_weight] : taps)
        next_taps.emplace_back(outer * size + where(is_inside, pixel, 0).to(DType::int64),
                               outer_weight * where(is_inside, weight, 0));
    }
    taps = std::move(next_taps);
  }
  Tensor total = wrap(0);
  for (const auto& [indices, weights] : taps) {
    const Tensor pixels =
        image.flatten(2).gather(2, indices.unsqueeze(1).expand({-1, size_of(image, 1), -1}));
    total = addcmul(total, pixels, weights.unsqueeze(1));
  }
  return total.unflatten(2, sizes_of(grid).slice(1, dims + 1));
}

template <class Args>
std::array<Tensor, 2> grid_sample_backward(const Args& a, const Tensor& grad) {
  check_grid_sample(a);
  const TensorList grads = pull_back([&](const TensorList& x) { return sample_by_gathering(a, x[0], x[1]); },
                                     {upcast_half(a.input), upcast_half(a.grid)}, upcast_half(grad));
  return {grads[0].to(grad.dtype()), grads[1].to(grad.dtype())};
}

}  // namespace

TAPER_OP(grid_sampler,
         "aten::grid_sampler(Tensor input, Tensor grid, int interpolation_mode, int padding_mode, bool "
         "align_corners) -> Tensor"){
  .tags = Tag::autocast_float,
  .meta =
      [](const Args& a) {
        const int64_t dims = check_grid_sample(a);
        return Spec{filtered_spec(a.input, a.grid.shape().slice(1, dims + 1)).shape, a.input.dtype()};
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        const auto sample =
            out.dtype() == DType::float64 ? sample_grid<double, Args> : sample_grid<float, Args>;
        fill_as_dense(c, out, compute_type(out.dtype()), row_major_order(out.dim()),
                      [&](const Tensor& result) { sample(c, a, result); });
      },
  .vjp = {Arg::input | Arg::grid, Arg::input | Arg::grid,
          [](const Args& a, const Back& b) { return grid_sample_backward(a, b.grad); }},
};

TAPER_OP(grid_sampler_2d,
         "aten::grid_sampler_2d(Tensor input, Tensor grid, int interpolation_mode, int padding_mode, bool "
         "align_corners) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref = [](const Args& a) { return grid_sample_of_rank(a, 4); },
};

TAPER_OP(grid_sampler_3d,
         "aten::grid_sampler_3d(Tensor input, Tensor grid, int interpolation_mode, int padding_mode, bool "
         "align_corners) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref = [](const Args& a) { return grid_sample_of_rank(a, 5); },
};

TAPER_OP(affine_grid_generator,
         "aten::affine_grid_generator(Tensor theta, SymInt[] size, bool align_corners) -> Tensor"){
  .ref =
      [](const Args& a) {
        const int64_t dims = a.size.size() - 2;
        check((dims == 2 || dims == 3) && a.theta.shape() == Shape{a.size[0].example_(), dims, dims + 1},
              "theta of shape {} does not match the size {}", a.theta.shape(), examples(a.size));
        const SizeList size = a.size.slice(2, a.size.size());
        // Each pixel's homogeneous coordinates (x, y, 1) or (x, y, z, 1), from -1 to 1, times theta.
        TensorList coordinates;
        for (int64_t d = dims - 1; d >= 0; --d) {
          const Tensor doubled = arange(size[d], wide_type(a.theta.dtype())) * 2 - (size[d] - 1);
          coordinates.push_back(
              broadcast_along(doubled / max_size(size[d] - (a.align_corners ? 1 : 0), 1), d, dims)
                  .expand(size));
        }
        coordinates.push_back(ones_like(coordinates[0]));
        return matmul(stack(coordinates, -1).flatten(0, -2).to(a.theta.dtype()), a.theta.mT())
            .unflatten(1, size);
      },
};

TAPER_OP(
        grid_sampler_2d_backward,
        "aten::grid_sampler_2d_backward(Tensor grad_output, Tensor input, Tensor grid, int "
        "interpolation_mode, int padding_mode, bool align_corners, bool[2] output_mask) -> (Tensor, Tensor)"){
  .ref = [](const Args& a) { return grid_sample_backward(a, a.grad_output); },
};

TAPER_OP(
        grid_sampler_3d_backward,
        "aten::grid_sampler_3d_backward(Tensor grad_output, Tensor input, Tensor grid, int "
        "interpolation_mode, int padding_mode, bool align_corners, bool[2] output_mask) -> (Tensor, Tensor)"){
  .ref = [](const Args& a) { return grid_sample_backward(a, a.grad_output); },
};

}  // namespace taper::detail
