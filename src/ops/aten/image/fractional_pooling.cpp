// Max pooling over windows at random steps, and undoing a max pool.
#include "ops/support/define.h"

namespace taper::detail {
namespace {

template <class Args>
std::array<Tensor, 2> pool_fractionally(const Args& a, int64_t dims) {
  check_rank(a.self, dims + 1, dims + 2);
  check_floating(a.self);
  same_dtype(a.self, a.random_samples);
  const Shape kernel = per_dimension(a.kernel_size, dims, "the kernel size", 1);
  const Shape output = per_dimension(a.output_size, dims, "the output size", 1);
  const Tensor x = a.self.dim() == dims + 1 ? a.self.unsqueeze(0) : a.self;
  const Shape& drawn = a.random_samples.shape();
  check(drawn.size() == 3 && drawn[0] >= x.size(0) && drawn[1] == x.size(1) && drawn[2] == dims,
        "random samples of shape {} do not suit shape {}", drawn, a.self.shape());
  const Tensor samples = a.random_samples.detach().slice(0, 0, size_of(x, 0));
  // Each window's places in its plane, as [batch, channels, windows, elements].
  Tensor places = x.new_zeros({1, 1, 1, 1}, DType::int64);
  for (int64_t d = 0; d < dims; ++d) {
    const Size room = size_of(x, 2 + d) - kernel[d];
    check(output[d] - 1 <= room.example_(), "{} windows of size {} do not fit shape {}", output, kernel,
          a.self.shape());
    const Tensor step =
        samples.new_full({}, room) / samples.new_full({}, std::max<int64_t>(output[d] - 1, 1));
    const Tensor u = samples.select(2, dims == 2 ? 1 - d : d).unsqueeze(-1);
    const Tensor i = arange(output[d]);
    const Tensor starts =
        where(i == output[d] - 1, room, ((u + i) * step).to(DType::int64) - (u * step).to(DType::int64));
    places = ((places * size_of(x, 2 + d)).unsqueeze(3).unsqueeze(-1) +
              (starts.unsqueeze(-1) + arange(kernel[d])).unsqueeze(2).unsqueeze(4))
                 .flatten(4)
                 .flatten(2, 3);
  }
  const auto [values, best] = max(x.flatten(2).gather(2, places.flatten(2)).view_as(places), -1, true);
  const SizeList sizes = sizes_of(a.self).slice(0, a.self.dim() - dims) + SizeList(output);
  return {values.reshape(sizes), places.gather(-1, best).reshape(sizes)};
}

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
  .ref = [](const Args& a) { return pool_fractionally(a, 2); },
};
TAPER_OP(fractional_max_pool3d,
         "aten::fractional_max_pool3d(Tensor self, int[3] kernel_size, int[3] output_size, Tensor "
         "random_samples) -> (Tensor, Tensor)"){
  .tags = Tag::autocast_float,
  .ref = [](const Args& a) { return pool_fractionally(a, 3); },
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
        per_dimension(a.stride, 3, "the stride", 1);
        per_dimension(a.padding, 3, "the padding", 0);
        return unpool(a, 3);
      },
};

}  // namespace taper::detail
