// The backward operators of the norms, and the per-channel operators that batch norm is built from.
#include "backends/cpu/kernels/channels.h"
#include "ops/support/define.h"

namespace taper::detail {
namespace {

// Given the gradient of normalized = (x - mean) * rstd, returns that of x. The two subtracted terms are the
// paths through the mean and the variance, which are taken over `dims`.
Tensor normalization_backward(const Tensor& grad, const Tensor& normalized, const Tensor& rstd,
                              const Shape& dims) {
  return (grad - mean(grad, dims, true) - normalized * mean(grad * normalized, dims, true)) * rstd;
}

Shape all_but_channels(const Tensor& t) {
  check_rank(t, 2, kMaxRank);
  Shape dims = row_major_order(t.dim());
  dims.erase(1);
  return dims;
}

bool has_channel_kernel(const Tensor& t) {
  return t.dtype() == DType::float32 && t.dim() >= 2 && t.numel() > 0;
}

// The kernels take channels-last or contiguous data. This picks the one that `t` probably has already.
Shape channel_kernel_order(const Tensor& t) {
  return t.stride(1) == 1 ? channels_last_order(t.dim()) : row_major_order(t.dim());
}

// Views `t`, dense in channel_kernel_order(), as [outer, channels, inner].
cpu::Axis channel_axis(const Tensor& t) {
  const int64_t inner = dense_strides(t.shape(), channel_kernel_order(t))[1];
  return {t.numel() / (t.size(1) * inner), t.size(1), inner};
}

std::array<Spec, 2> per_channel_specs(const Tensor& t) {
  return {Spec{{t.size(1)}, t.dtype()}, Spec{{t.size(1)}, t.dtype()}};
}

Tensor along_channels(const Tensor& vector, const Tensor& t) { return broadcast_along(vector, 1, t.dim()); }

}  // namespace

TAPER_OP(native_group_norm_backward,
         "aten::native_group_norm_backward(Tensor grad_out, Tensor input, Tensor mean, Tensor rstd, Tensor? "
         "weight, SymInt N, SymInt C, SymInt HxW, int group, bool[3] output_mask) -> (Tensor, Tensor, "
         "Tensor)"){
  .tags = Tag::widen_half,
  .ref =
      [](const Args& a) {
        check(a.output_mask.size() == 3 && a.group > 0,
              "output_mask must have 3 entries, and there must be a group");
        const SizeList grouped{a.N, a.group, a.C / a.group, a.HxW};
        const Tensor grad = a.grad_out.reshape(grouped);
        const Tensor rstd = a.rstd.reshape({a.N, a.group, 1, 1});
        const Tensor normalized = (a.input.reshape(grouped) - a.mean.reshape_as(rstd)) * rstd;
        const Tensor weighted = a.weight.defined() ? grad * a.weight.reshape({a.group, grouped[2], 1}) : grad;
        Result grads;
        if (a.output_mask[0] != 0)
          grads[0] = normalization_backward(weighted, normalized, rstd, {2, 3}).reshape_as(a.input);
        if (a.output_mask[1] != 0) grads[1] = sum(grad * normalized, {0, 3}).flatten();
        if (a.output_mask[2] != 0) grads[2] = sum(grad, {0, 3}).flatten();
        return grads;
      },
};

// The biased variance and the mean of each channel.
TAPER_OP(channel_moments, "taper::channel_moments(Tensor self) -> (Tensor, Tensor)"){
  .accepts = [](const Args& a) { return has_channel_kernel(a.self); },
  .meta = [](const Args& a) { return per_channel_specs(a.self); },
  .cpu =
      [](const Context& c, const Args& a, const Result& out) {
        const Tensor x = as_dense(a.self, DType::float32, channel_kernel_order(a.self));
        cpu::channel_moments(c, channel_axis(a.self), pointer<float>(x), pointer<float>(out[0]),
                             pointer<float>(out[1]));
      },
  .ref = [](const Args& a) { return var_mean(a.self, all_but_channels(a.self), Scalar(0), false); },
  .vjp = {Arg::self, Arg::self | kResult,
          [](const Args& a, const Back& b) {
            // d variance / dx = 2 (x - mean) / count, and d mean / dx = 1 / count.
            const Size count = numel_of(a.self) / size_of(a.self, 1);
            return scale_channels(a.self, b.results[1], b.grad * 2 / count,
                                  b.grads[1].defined() ? b.grads[1] / count : Tensor());
          }},
};

// (self - center) * scale + shift, where the last three have one value for each channel. The ref folds the
// center into the shift, so that the large tensor sees one multiply-add.
TAPER_OP(scale_channels,
         "taper::scale_channels(Tensor self, Tensor center, Tensor scale, Tensor? shift) -> Tensor"){
  .ref =
      [](const Args& a) {
        return addcmul(along_channels(scale_and_shift(-a.center, a.scale, a.shift), a.self), a.self,
                       along_channels(a.scale, a.self));
      },
  .vjp = {{Arg::self, Arg::scale,
           [](const Args& a, const Back& b) { return b.grad * along_channels(a.scale, a.self); }},
          {Arg::center | Arg::scale | Arg::shift, Arg::self | Arg::center | Arg::scale,
           [](const Args& a, const Back& b) {
             const auto [total, product] = channel_sums(b.grad, a.self, a.center);
             return std::array{-total * a.scale, product, total};
           }}},
};

// For each channel, the sums of self and of self * (other - center).
TAPER_OP(channel_sums, "taper::channel_sums(Tensor self, Tensor other, Tensor center) -> (Tensor, Tensor)"){
  .accepts =
      [](const Args& a) {
        return has_channel_kernel(a.self) && a.other.shape() == a.self.shape() &&
               a.other.dtype() == a.self.dtype() && a.center.shape() == Shape{a.self.size(1)};
      },
  .meta = [](const Args& a) { return per_channel_specs(a.self); },
  .cpu =
      [](const Context& c, const Args& a, const Result& out) {
        const Shape order = channel_kernel_order(a.other);
        const std::array in{as_dense(a.self, DType::float32, order), as_dense(a.other, DType::float32, order),
                            as_dense(a.center, DType::float32)};
        cpu::channel_sums(c, channel_axis(a.other), pointer<float>(in[0]), pointer<float>(in[1]),
                          pointer<float>(in[2]), pointer<float>(out[0]), pointer<float>(out[1]));
      },
  .ref =
      [](const Args& a) {
        const Shape dims = all_but_channels(a.self);
        return std::array{sum(a.self, dims),
                          sum(a.self * (a.other - along_channels(a.center, a.self)), dims)};
      },
};

TAPER_OP(native_batch_norm_backward,
         "aten::native_batch_norm_backward(Tensor grad_out, Tensor input, Tensor? weight, Tensor? "
         "running_mean, Tensor? running_var, Tensor? save_mean, Tensor? save_invstd, bool train, float eps, "
         "bool[3] output_mask) -> (Tensor, Tensor, Tensor)"){
  .tags = Tag::widen_half,
  .ref =
      [](const Args& a) {
        check(a.output_mask.size() == 3, "output_mask must have 3 entries");
        const Tensor center = a.train ? a.save_mean : a.running_mean;
        const Tensor rstd = a.train ? a.save_invstd : rsqrt(a.running_var + a.eps);
        const auto [total, product] = channel_sums(a.grad_out, a.input, center);
        const Size count = numel_of(a.input) / size_of(a.input, 1);
        // In training the statistics depend on the input too. This is normalization_backward(), from the two
        // sums.
        Tensor grad = a.grad_out;
        if (a.train)
          grad = grad - scale_channels(a.input, center, product * square(rstd) / count, total / count);
        Result grads;
        if (a.output_mask[0] != 0)
          grads[0] = grad * along_channels(scale_and_shift(rstd, a.weight, Tensor()), grad);
        if (a.output_mask[1] != 0) grads[1] = product * rstd;
        if (a.output_mask[2] != 0) grads[2] = total;
        return grads;
      },
};

// The gradients of the input, weight and bias of a layer norm over the last `dims` dimensions. Without a
// mean, they are those of an RMS norm.
TAPER_OP(row_norm_backward,
         "taper::row_norm_backward(Tensor grad, Tensor input, int dims, Tensor? mean, Tensor rstd, Tensor? "
         "weight) -> (Tensor, Tensor, Tensor)"){
  .tags = Tag::widen_half,
  .accepts =
      [](const Args& a) {
        if (a.input.dtype() != DType::float32 || a.input.numel() == 0 || a.dims < 1 || a.dims > a.input.dim())
          return false;
        const int64_t rows = product(a.input.shape().slice(0, a.input.dim() - a.dims));
        return a.grad.shape() == a.input.shape() && a.rstd.numel() == rows &&
               (!a.mean.defined() || a.mean.numel() == rows) &&
               (!a.weight.defined() || a.weight.numel() * rows == a.input.numel());
      },
  .meta =
      [](const Args& a) {
        const Spec row{a.input.shape().slice(a.input.dim() - a.dims, a.input.dim()), DType::float32};
        return std::array{Spec{a.input.shape(), DType::float32}, row, row};
      },
  .cpu =
      [](const Context& c, const Args& a, const Result& out) {
        std::array in{a.grad, a.input, a.mean, a.rstd, a.weight};
        for (Tensor& t : in) t = as_dense(t, DType::float32);
        const auto at = [](const Tensor& t) { return pointer<float>(t); };
        cpu::normalize_backward(c, {a.rstd.numel(), out[1].numel(), at(in[0]), at(in[1]), at(in[2]),
                                    at(in[3]), at(in[4]), at(out[0]), at(out[1]), at(out[2])});
      },
  .ref =
      [](const Args& a) {
        check(a.dims > 0 && a.dims <= a.input.dim(), "shape {} has no {} last dimensions", a.input.shape(),
              a.dims);
        const Shape dims = row_major_order(a.input.dim()).slice(a.input.dim() - a.dims, a.input.dim());
        const Tensor normalized = (a.mean.defined() ? a.input - a.mean : a.input) * a.rstd;
        const Tensor weighted = scale_and_shift(a.grad, a.weight, Tensor());
        const auto sum_over_rows = [&](const Tensor& t) {
          // The added dimension keeps the list of dimensions from being empty, which would mean all of them.
          return sum(t.unsqueeze(0), row_major_order(dims[0] + 1));
        };
        const Tensor grad_input =
            a.mean.defined() ? normalization_backward(weighted, normalized, a.rstd, dims)
                             : (weighted - normalized * mean(weighted * normalized, dims, true)) * a.rstd;
        return std::array{grad_input, sum_over_rows(a.grad * normalized), sum_over_rows(a.grad)};
      },
};

TAPER_OP(native_layer_norm_backward,
         "aten::native_layer_norm_backward(Tensor grad_out, Tensor input, SymInt[] normalized_shape, Tensor "
         "mean, Tensor rstd, Tensor? weight, Tensor? bias, bool[3] output_mask) -> (Tensor, Tensor, Tensor)"){
  .ref =
      [](const Args& a) {
        check(a.output_mask.size() == 3, "output_mask must have 3 entries");
        Result grads =
            row_norm_backward(a.grad_out, a.input, a.normalized_shape.size(), a.mean, a.rstd, a.weight);
        for (int i = 0; i < 3; ++i) {
          if (a.output_mask[i] == 0) grads[i] = Tensor();
        }
        return grads;
      },
};

TAPER_OP(_weight_norm_interface_backward,
         "aten::_weight_norm_interface_backward(Tensor grad_w, Tensor saved_v, Tensor saved_g, Tensor "
         "saved_norms, int dim) -> (Tensor, Tensor)"){
  .ref =
      [](const Args& a) {
        const TensorList grads =
            pull_back([&](const TensorList& x) { return _weight_norm_interface(x[0], x[1], a.dim)[0]; },
                      {a.saved_v, a.saved_g}, a.grad_w);
        return std::array{grads[0], grads[1]};
      },
};

}  // namespace taper::detail
