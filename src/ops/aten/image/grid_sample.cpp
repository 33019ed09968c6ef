// Sampling an image at the points of a grid.
#include "ops/aten/image/separable.h"
#include "ops/support/define.h"

namespace taper::detail {
namespace {

// Interpolation 0 is linear, 1 nearest and 2 cubic; padding 0 is zeros, 1 border and 2 reflection.
template <class T>
struct GridAxis {
  T inside(T x) const {
    const auto last = static_cast<T>(size - 1);
    if (padding == 2) {
      const T low = align ? 0 : T{-0.5};
      const T span = last - 2 * low;
      const T folded = span == 0 ? 0 : std::fmod(std::abs(x - low), 2 * span);
      x = (folded > span ? 2 * span - folded : folded) + low;
    }
    return padding == 0 ? x : x > 0 ? std::min(x, last) : 0;
  }

  // Calls visit(offset, weight) for each pixel near `coordinate`, which runs from -1 to 1.
  template <class Visit>
  void for_taps(T coordinate, int64_t interpolation, Visit visit) const {
    const auto emit = [&](T x, T weight) {
      if (x >= 0 && x < static_cast<T>(size))
        visit(static_cast<int64_t>(x) * stride, weight);
      else if (weight != weight)
        visit(0, weight);
    };
    const T x = (coordinate + 1) * (static_cast<T>(size - (align ? 1 : 0)) / 2) - (align ? 0 : T{0.5});
    const T place = interpolation == 2 ? x : inside(x);
    const T left = std::floor(place);
    if (interpolation == 1) return emit(std::nearbyint(place), 1);
    for (int i = interpolation == 2 ? -1 : 0; i < (interpolation == 2 ? 3 : 2); ++i) {
      const T distance = place - left - static_cast<T>(i);
      if (interpolation == 0)
        emit(left + static_cast<T>(i), 1 - std::abs(distance));
      else
        emit(inside(left + static_cast<T>(i)),
             distance != distance ? distance : cubic_weight(distance, -0.75));
    }
  }

  int64_t size, stride, padding;
  bool align;
};

template <class T, class Args>
void sample_grid(const Context& c, const Args& a, const Tensor& out) {
  const Tensor image = a.input.to(out.dtype());
  const Tensor grid = dense(a.grid, out.dtype());
  const int64_t dims = image.dim() - 2;
  const int64_t channels = image.size(1);
  const int64_t points = out.numel() / (out.size(0) * channels);
  c.parallel_for(out.size(0) * points, 8 * channels + 64, [&](int64_t begin, int64_t end) {
    std::vector<std::pair<int64_t, T>> taps;
    std::vector<std::pair<int64_t, T>> wider;
    for (int64_t point = begin; point < end; ++point) {
      taps.assign(1, {point / points * image.strides()[0], 1});
      for (int64_t d = 0; d < dims; ++d) {  // The grid lists the last dimension first.
        const GridAxis<T> axis{image.shape()[1 + dims - d], image.strides()[1 + dims - d], a.padding_mode,
                               a.align_corners};
        wider.clear();
        axis.for_taps(pointer<T>(grid)[point * dims + d], a.interpolation_mode,
                      [&](int64_t offset, T weight) {
                        for (const auto& [before, by] : taps)
                          wider.emplace_back(before + offset, by * weight);
                      });
        taps.swap(wider);
      }
      const T* plane = pointer<T>(image);
      T* result = pointer<T>(out) + point / points * channels * points + point % points;
      for (int64_t channel = 0, step = image.strides()[1]; channel < channels; ++channel, plane += step) {
        T sum = 0;
        for (const auto& [offset, weight] : taps) sum += plane[offset] * weight;
        result[channel * points] = sum;
      }
    }
  });
}

template <class Args>
Tensor sample_rank(const Args& a, int64_t rank) {
  check_rank(a.input, rank, rank);
  return grid_sampler(a.input, a.grid, a.interpolation_mode, a.padding_mode, a.align_corners);
}

// Returns the number of spatial dimensions.
template <class Args>
int64_t check_sampling(const Args& a) {
  check_rank(a.input, 4, 5);
  check_floating(a.input);
  same_dtype(a.input, a.grid);
  const int64_t dims = a.input.dim() - 2;
  check(a.grid.dim() == a.input.dim() && a.grid.size(0) == a.input.size(0) && a.grid.size(-1) == dims,
        "a grid of shape {} does not match an input of shape {}", a.grid.shape(), a.input.shape());
  check(a.interpolation_mode >= 0 && a.interpolation_mode <= (dims == 2 ? 2 : 1) && a.padding_mode >= 0 &&
            a.padding_mode <= 2,
        "interpolation mode {} or padding mode {} is not supported in {} dimensions", a.interpolation_mode,
        a.padding_mode, dims);
  return dims;
}

// The same sampling in operators, from which its gradient follows.
template <class Args>
Tensor sample_by_gathering(const Args& a, const Tensor& image, const Tensor& grid) {
  const int64_t dims = image.dim() - 2;
  const bool is_cubic = a.interpolation_mode == 2;
  std::vector<std::pair<Tensor, Tensor>> taps{{wrap(0), wrap(1)}};  // Places in a plane, and their weights.
  for (int64_t d = 0; d < dims; ++d) {
    const int64_t size = size_of(image, 2 + d).value();
    const auto inside = [&](Tensor x) {
      const double low = a.align_corners ? 0 : -0.5;
      const double span = static_cast<double>(size - 1) - 2 * low;
      if (a.padding_mode == 2 && span > 0) x = span + low - abs(fmod(abs(x - low), 2 * span) - span);
      return a.padding_mode == 0 ? x : hardtanh(x, 0, size - 1);
    };
    const Tensor x = (grid.select(-1, dims - 1 - d).flatten(1) + 1) *
                         (static_cast<double>(size - (a.align_corners ? 1 : 0)) / 2) -
                     (a.align_corners ? 0 : 0.5);
    const Tensor place = is_cubic ? x : inside(x);
    const Tensor left = (a.interpolation_mode == 1 ? round(place) : floor(place)).detach();
    std::vector<std::pair<Tensor, Tensor>> wider;
    for (int i = is_cubic ? -1 : 0; i < (is_cubic ? 3 : 2 - a.interpolation_mode); ++i) {
      const Tensor far = i <= 0 ? place - left - i : left - place + i;
      const Tensor weight = a.interpolation_mode == 1 ? ones_like(far)
                            : !is_cubic               ? 1 - far
                            : i == 0 || i == 1        ? (far * 1.25 - 2.25) * square(far) + 1
                                                      : ((3.75 - far * 0.75) * far - 6) * far + 3;
      const Tensor pixel = is_cubic ? inside(left + i) : left + i;
      const Tensor is_inside = (pixel >= 0) & (pixel < size);
      for (const auto& [before, by] : taps)
        wider.emplace_back(before * size + where(is_inside, pixel, 0).to(DType::int64),
                           by * where(is_inside, weight, 0));
    }
    taps = std::move(wider);
  }
  Tensor total = wrap(0);
  for (const auto& [places, weights] : taps)
    total =
        addcmul(total, image.flatten(2).gather(2, places.unsqueeze(1).expand({-1, size_of(image, 1), -1})),
                weights.unsqueeze(1));
  return total.unflatten(2, sizes_of(grid).slice(1, dims + 1));
}

template <class Args>
std::array<Tensor, 2> sampling_gradients(const Args& a, const Tensor& grad) {
  check_sampling(a);
  const TensorList grads = pull_back([&](const TensorList& x) { return sample_by_gathering(a, x[0], x[1]); },
                                     {widened(a.input), widened(a.grid)}, widened(grad));
  return {grads[0].to(grad.dtype()), grads[1].to(grad.dtype())};
}

}  // namespace

TAPER_OP(grid_sampler,
         "aten::grid_sampler(Tensor input, Tensor grid, int interpolation_mode, int padding_mode, bool "
         "align_corners) -> Tensor"){
  .tags = Tag::autocast_float,
  .meta =
      [](const Args& a) {
        const int64_t dims = check_sampling(a);
        return Spec{filtered_spec(a.input, a.grid.shape().slice(1, dims + 1)).shape, a.input.dtype()};
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        const auto sample =
            out.dtype() == DType::float64 ? sample_grid<double, Args> : sample_grid<float, Args>;
        write_as(c, out, compute_type(out.dtype()), row_major_order(out.dim()),
                 [&](const Tensor& result) { sample(c, a, result); });
      },
  .vjp = {Arg::input | Arg::grid, Arg::input | Arg::grid,
          [](const Args& a, const Back& b) { return sampling_gradients(a, b.grad); }},
};

TAPER_OP(grid_sampler_2d,
         "aten::grid_sampler_2d(Tensor input, Tensor grid, int interpolation_mode, int padding_mode, bool "
         "align_corners) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref = [](const Args& a) { return sample_rank(a, 4); },
};

TAPER_OP(grid_sampler_3d,
         "aten::grid_sampler_3d(Tensor input, Tensor grid, int interpolation_mode, int padding_mode, bool "
         "align_corners) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref = [](const Args& a) { return sample_rank(a, 5); },
};

TAPER_OP(affine_grid_generator,
         "aten::affine_grid_generator(Tensor theta, SymInt[] size, bool align_corners) -> Tensor"){
  .ref =
      [](const Args& a) {
        const int64_t dims = a.size.size() - 2;
        check((dims == 2 || dims == 3) && a.theta.shape() == Shape{a.size[0].example_(), dims, dims + 1},
              "theta of shape {} does not match the size {}", a.theta.shape(), examples(a.size));
        const SizeList size = a.size.slice(2, a.size.size());
        TensorList coordinates;
        for (int64_t d = dims - 1; d >= 0; --d) {
          const Tensor doubled = arange(size[d], wide_type(a.theta.dtype())) * 2 - (size[d] - 1);
          coordinates.push_back(
              along(doubled / max_size(size[d] - (a.align_corners ? 1 : 0), 1), d, dims).expand(size));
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
  .ref = [](const Args& a) { return sampling_gradients(a, a.grad_output); },
};

TAPER_OP(
        grid_sampler_3d_backward,
        "aten::grid_sampler_3d_backward(Tensor grad_output, Tensor input, Tensor grid, int "
        "interpolation_mode, int padding_mode, bool align_corners, bool[2] output_mask) -> (Tensor, Tensor)"){
  .ref = [](const Args& a) { return sampling_gradients(a, a.grad_output); },
};

}  // namespace taper::detail
