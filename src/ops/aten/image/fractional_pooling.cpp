// Fractional max pooling, whose windows start at pseudo-random steps, and max unpooling.
#include "ops/support/define.h"

namespace taper::detail {
namespace {

// Lists the indices of every window's elements, gathers those elements, and takes each window's maximum.
template <class Args>
std::array<Tensor, 2> fractional_max_pool_ref(const Args& a, int64_t dims) {
  check_rank(a.self, dims + 1, dims + 2);
  check_floating(a.self);
  check_same_dtype(a.self, a.random_samples);
  const Shape kernel = expand_int_list(a.kernel_size, dims, "the kernel size", 1);
  const Shape output = expand_int_list(a.output_size, dims, "the output size", 1);
  const Tensor x = a.self.dim() == dims + 1 ? a.self.unsqueeze(0) : a.self;
  const Shape& samples_shape = a.random_samples.shape();
  check(samples_shape.size() == 3 && samples_shape[0] >= x.size(0) && samples_shape[1] == x.size(1) &&
            samples_shape[2] == dims,
        "random samples of shape {} do not suit shape {}", samples_shape, a.self.shape());
  const Tensor samples = a.random_samples.detach().slice(0, 0, size_of(x, 0));
  // Indices into one channel's flattened image, as [batch, channels, windows, elements of a window].
  Tensor indices = x.new_zeros({1, 1, 1, 1}, DType::int64);
  for (int64_t d = 0; d < dims; ++d) {
    const Size last_start = size_of(x, 2 + d) - kernel[d];
    check(output[d] - 1 <= last_start.example_(), "{} windows of size {} do not fit shape {}", output, kernel,
          a.self.shape());
    const Tensor step =
        samples.new_full({}, last_start) / samples.new_full({}, std::max<int64_t>(output[d] - 1, 1));
    // As in PyTorch, the two samples of the 2-d operator are in the order (width, height).
    const Tensor u = samples.select(2, dims == 2 ? 1 - d : d).unsqueeze(-1);
    const Tensor i = arange(output[d]);
    // The starts are evenly spaced, shifted by the sample and rounded down. The last window ends at the edge.
    const Tensor starts = where(i == output[d] - 1, last_start,
                                ((u + i) * step).to(DType::int64) - (u * step).to(DType::int64));
    // Combine the indices so far with this dimension's, as [batch, channels, windows, new windows, elements,
    // new elements].
    const Tensor so_far = (indices * size_of(x, 2 + d)).unsqueeze(3).unsqueeze(-1);
    const Tensor along_d = (starts.unsqueeze(-1) + arange(kernel[d])).unsqueeze(2).unsqueeze(4);
    indices = (so_far + along_d).flatten(4).flatten(2, 3);
  }
  const auto [values, best] = max(x.flatten(2).gather(2, indices.flatten(2)).view_as(indices), -1, true);
  const SizeList sizes = sizes_of(a.self).slice(0, a.self.dim() - dims) + SizeList(output);
  return {values.reshape(sizes), indices.gather(-1, best).reshape(sizes)};
}

// Writes each value at its index in an image of zeros.
template <class Args>
Tensor unpool(const Args& a, int64_t dims) {
  check_rank(a.self, dims + 1, dims + 2);
  check_floating(a.self);
  check(a.indices.dtype() == DType::int64 && a.indices.shape() == a.self.shape(),
        "expected int64 indices of shape {}, not {} of shape {}", a.self.shape(), a.indices.dtype(),
        a.indices.shape());
  check(a.output_size.size() == dims && product(a.self.shape().slice(1, a.self.dim())) > 0,
        "shape {} cannot be unpooled to size {}", a.self.shape(), examples(a.output_size));
  const Tensor planes = a.self.new_zeros(sizes_of(a.self).slice(0, a.self.dim() - dims) + a.output_size);
  return planes.flatten(-dims).scatter(-1, a.indices.flatten(-dims), a.self.flatten(-dims)).view_as(planes);
}

}  // namespace

TAPER_OP(fractional_max_pool2d,
         "aten::fractional_max_pool2d(Tensor self, int[2] kernel_size, int[2] output_size, Tensor "
         "random_samples) -> (Tensor, Tensor)"){
  .tags = Tag::autocast_float,
  .ref = [](const Args& a) { return fractional_max_pool_ref(a, 2); },
};
TAPER_OP(fractional_max_pool3d,
         "aten::fractional_max_pool3d(Tensor self, int[3] kernel_size, int[3] output_size, Tensor "
         "random_samples) -> (Tensor, Tensor)"){
  .tags = Tag::autocast_float,
  .ref = [](const Args& a) { return fractional_max_pool_ref(a, 3); },
};
TAPER_OP(max_unpool2d, "aten::max_unpool2d(Tensor self, Tensor indices, SymInt[2] output_size) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref = [](const Args& a) { return unpool(a, 2); },
};

TAPER_OP(max_unpool3d,
         "aten::max_unpool3d(Tensor self, Tensor indices, SymInt[3] output_size, int[3] stride, int[3] "
         "padding) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref =
      [](const Args& a) {
        // The stride and the padding are only checked, because the output size is given.
        expand_int_list(a.stride, 3, "the stride", 1);
        expand_int_list(a.padding, 3, "the padding", 0);
        return unpool(a, 3);
      },
};

}  // namespace taper::detail
