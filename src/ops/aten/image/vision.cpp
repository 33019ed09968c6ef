// torchvision's operators for object detection.
#include "backends/cpu/kernels/axis.h"
#include "ops/aten/image/windows.h"
#include "ops/support/define.h"

namespace taper::detail {
namespace {

// Greedy non-maximum suppression, which returns the indices of the boxes that it keeps. `boxes` has the shape
// [4, n], and is sorted by falling score.
template <class T>
std::vector<int64_t> suppress_overlaps(const Tensor& boxes, double threshold) {
  const int64_t count = boxes.size(1);
  const T* left = pointer<T>(boxes);
  const T* top = left + count;
  const T* right = top + count;
  const T* bottom = right + count;
  const auto area = [&](int64_t i) { return (right[i] - left[i]) * (bottom[i] - top[i]); };
  std::vector<int64_t> kept;
  for (int64_t i = 0; i < count; ++i) {
    const auto overlaps = [&](int64_t j) {
      const T width = std::min(right[i], right[j]) - std::max(left[i], left[j]);
      const T intersection =
          std::max<T>(0, width) * std::max<T>(0, std::min(bottom[i], bottom[j]) - std::max(top[i], top[j]));
      return intersection / (area(j) + area(i) - intersection) > threshold;
    };
    if (std::ranges::none_of(kept, overlaps)) kept.push_back(i);
  }
  return kept;
}

template <class Args>
void check_regions(const Args& a, const Tensor& values) {
  check_floating(values);
  check_same_dtype(values, a.rois);
  check(a.rois.dim() == 2 && a.rois.size(1) == 5, "the regions must have shape [n, 5], not {}",
        a.rois.shape());
}

// The taps of one side of a region, which is divided into `bins`. Each bin is the mean of linear
// interpolations at evenly spaced points.
template <class T, class Args>
cpu::Taps bin_taps(const Args& a, T from, T to, int64_t bins, int64_t size) {
  constexpr int kMaxSamples = 1 << 20;
  const T shift = a.aligned ? 0.5 : 0;
  const T start = from * static_cast<T>(a.spatial_scale) - shift;
  const T length = to * static_cast<T>(a.spatial_scale) - shift - start;
  const T width = (a.aligned ? length : std::max<T>(length, 1)) / static_cast<T>(bins);
  const T count = a.sampling_ratio > 0 ? static_cast<T>(a.sampling_ratio) : std::ceil(width);
  check(!(count > kMaxSamples), "a bin would take {} samples along one side, and the limit is {}", count,
        kMaxSamples);
  cpu::Taps taps;
  for (int64_t bin = 0; bin < bins; ++bin) {
    for (int i = 0; static_cast<T>(i) < count && size > 0; ++i) {
      const T x = start + static_cast<T>(bin) * width + (static_cast<T>(i) + T{0.5}) * width / count;
      if (!(x >= -1 && x <= static_cast<T>(size))) continue;
      const T inside = std::clamp<T>(x, 0, static_cast<T>(size - 1));
      const auto low = static_cast<int64_t>(inside);
      const T fraction = inside - static_cast<T>(low);
      taps.add(low, (1 - fraction) / count);
      taps.add(std::min(low + 1, size - 1), fraction / count);
    }
    taps.end_output();
  }
  return taps;
}

// Computes `pooled` from `image`, or with `backward`, the gradient `image` from the gradient `pooled`. Both
// are channels-last, so each tap is one vectorized addition over the channels. A region is (image index, x1,
// y1, x2, y2).
template <class T, class Args>
void roi_align_typed(const Context& c, const Args& a, const Tensor& image, const Tensor& pooled,
                     bool backward) {
  const Tensor rois = as_dense(a.rois, image.dtype());
  const Shape& size = image.shape();
  const int64_t channels = size[1];
  const cpu::PointwiseFunction add = cpu::pointwise_function(PointwiseOp::add, image.dtype());
  copy_into(c, backward ? image : pooled, wrap(0));
  c.parallel_for(rois.size(0), 16 * pooled.stride(0), [&](int64_t begin, int64_t end) {
    for (int64_t region = begin; region < end; ++region) {
      const T* box = pointer<T>(rois) + 5 * region;
      check_index(box[0] >= 0 && box[0] < static_cast<T>(size[0]), "region {} is in image {} of {}", region,
                  box[0], size[0]);
      const cpu::Taps rows = bin_taps(a, box[2], box[4], pooled.size(2), size[2]);
      const cpu::Taps columns = bin_taps(a, box[1], box[3], pooled.size(3), size[3]);
      const auto image_index = static_cast<int64_t>(box[0]);
      const int64_t bins = rows.outputs() * columns.outputs();
      for (int64_t bin = 0; bin < bins; ++bin) {
        const int64_t row = bin / columns.outputs();
        const int64_t column = bin % columns.outputs();
        T* cell = pointer<T>(pooled) + (region * bins + bin) * channels;
        for (int64_t y = rows.first[row]; y < rows.first[row + 1]; ++y) {
          for (int64_t x = columns.first[column]; x < columns.first[column + 1]; ++x) {
            T* pixel = pointer<T>(image) +
                       ((image_index * size[2] + rows.index[y]) * size[3] + columns.index[x]) * channels;
            T* total = backward ? pixel : cell;
            add({total, {total, backward ? cell : pixel}, channels, {{rows.weight[y] * columns.weight[x]}}});
          }
        }
      }
    }
  });
}

template <class Args>
void roi_align_kernel(const Context& c, const Args& a, const Tensor& image, const Tensor& pooled,
                      bool backward) {
  if (image.dtype() == DType::float64) return roi_align_typed<double>(c, a, image, pooled, backward);
  roi_align_typed<float>(c, a, image, pooled, backward);
}

}  // namespace

TAPER_OP(nms, "torchvision::nms(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"){
  .tags = Tag::data_dependent | Tag::no_gradient,
  .direct =
      [](const Args& a) {
        check(a.dets.dim() == 2 && a.dets.size(1) == 4 && a.scores.shape() == Shape{a.dets.size(0)},
              "expected boxes of shape [n, 4] and n scores, not shapes {} and {}", a.dets.shape(),
              a.scores.shape());
        check_floating(a.dets);
        check_same_dtype(a.dets, a.scores);
        const Tensor order = argsort(a.scores, 0, true);
        const Tensor boxes = as_compute_type(a.dets.index_select(0, order).t());
        const auto suppress =
            boxes.dtype() == DType::float64 ? suppress_overlaps<double> : suppress_overlaps<float>;
        return order.index_select(0, tensor(suppress(boxes, a.iou_threshold)));
      },
};

TAPER_OP(roi_align,
         "torchvision::roi_align(Tensor input, Tensor rois, float spatial_scale, SymInt pooled_height, "
         "SymInt pooled_width, int sampling_ratio, bool aligned) -> Tensor"){
  .tags = Tag::autocast_float,
  .meta =
      [](const Args& a) {
        check_rank(a.input, 4, 4);
        check_regions(a, a.input);
        return Spec{{a.rois.size(0), a.input.size(1), a.pooled_height.value(), a.pooled_width.value()},
                    a.input.dtype()};
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        const Tensor image = as_dense(a.input, compute_type(out.dtype()), channels_last_order(4));
        fill_as_dense(c, out, image.dtype(), channels_last_order(4),
                      [&](const Tensor& pooled) { roi_align_kernel(c, a, image, pooled, false); });
      },
  .vjp = {Arg::input, Arg::rois,
          [](const Args& a, const Back& b) {
            return _roi_align_backward(b.grad, a.rois, a.spatial_scale, a.pooled_height, a.pooled_width,
                                       size_of(a.input, 0), size_of(a.input, 1), size_of(a.input, 2),
                                       size_of(a.input, 3), a.sampling_ratio, a.aligned);
          }},
};

TAPER_OP(_roi_align_backward,
         "torchvision::_roi_align_backward(Tensor grad, Tensor rois, float spatial_scale, SymInt "
         "pooled_height, SymInt pooled_width, SymInt batch_size, SymInt channels, SymInt height, SymInt "
         "width, int sampling_ratio, bool aligned) -> Tensor"){
  .meta =
      [](const Args& a) {
        check_regions(a, a.grad);
        check(a.grad.shape() == values({a.rois.size(0), a.channels, a.pooled_height, a.pooled_width}),
              "a gradient of shape {} does not match the regions", a.grad.shape());
        return Spec{values({a.batch_size, a.channels, a.height, a.width}), a.grad.dtype()};
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        const Tensor pooled = as_dense(a.grad, compute_type(out.dtype()), channels_last_order(4));
        // Regions may overlap, so the backward pass runs on one thread.
        fill_as_dense(c, out, pooled.dtype(), channels_last_order(4), [&](const Tensor& image) {
          roi_align_kernel(Context::serial(), a, image, pooled, true);
        });
      },
  .vjp = {Arg::grad, Arg::rois,
          [](const Args& a, const Back& b) {
            return roi_align(b.grad, a.rois, a.spatial_scale, a.pooled_height, a.pooled_width,
                             a.sampling_ratio, a.aligned);
          }},
};

// Samples the image at each tap's displaced position, and then applies the weight as a 1 x 1 convolution.
TAPER_OP(deform_conv2d,
         "torchvision::deform_conv2d(Tensor input, Tensor weight, Tensor offset, Tensor mask, Tensor bias, "
         "SymInt stride_h, SymInt stride_w, SymInt pad_h, SymInt pad_w, SymInt dilation_h, SymInt "
         "dilation_w, SymInt groups, SymInt offset_groups, bool use_mask) -> Tensor"){
  .tags = Tag::widen_half | Tag::autocast_float,
  .ref =
      [](const Args& a) {
        for (const Tensor* t : {&a.input, &a.weight, &a.offset}) check_rank(*t, 4, 4);
        const WindowSteps s(2, values({a.stride_h, a.stride_w}), values({a.pad_h, a.pad_w}),
                            values({a.dilation_h, a.dilation_w}));
        const Size batch = size_of(a.input, 0);
        const Size channels = size_of(a.input, 1);
        const int64_t taps = a.weight.size(2) * a.weight.size(3);
        const SizeList out{s.count(0, size_of(a.input, 2), a.weight.size(2)),
                           s.count(1, size_of(a.input, 3), a.weight.size(3))};
        const auto check_shape = [&](const Tensor& t, int64_t per_tap, const char* name) {
          const Shape wanted = examples(SizeList{batch, a.offset_groups * taps * per_tap} + out);
          check(t.shape() == wanted, "the {} must have shape {}, not {}", name, wanted, t.shape());
        };
        check_shape(a.offset, 2, "offset");
        if (a.use_mask) check_shape(a.mask, 1, "mask");
        const Tensor offsets =
            a.offset.reshape(SizeList{batch * a.offset_groups, a.weight.size(2), a.weight.size(3), 2} + out);
        // Every tap's position along dimension d, scaled to the range of -1 to 1 that grid_sampler takes.
        const auto coordinate = [&](int64_t d) {
          const Tensor regular = broadcast_along(arange(a.weight.size(2 + d)) * s.dilation[d], d, 4) +
                                 broadcast_along(arange(out[d]) * s.stride[d] - s.padding[d], 2 + d, 4);
          return ((offsets.select(3, d) + regular) * 2 + 1) / size_of(a.input, 2 + d) - 1;
        };
        const Tensor planes =
            a.input.unflatten(1, {a.offset_groups, channels / a.offset_groups}).flatten(0, 1);
        Tensor samples =
            grid_sampler(planes, stack({coordinate(1), coordinate(0)}, -1).flatten(1, 3), 0, 0, false);
        if (a.use_mask)
          samples = samples * a.mask.reshape({batch * a.offset_groups, 1, out[0] * taps, out[1]});
        return conv2d(samples.reshape(SizeList{batch, channels * taps} + out),
                      a.weight.flatten(1).unsqueeze(-1).unsqueeze(-1), a.bias, {1}, SizeList{0}, {1},
                      a.groups);
      },
};

}  // namespace taper::detail
