// Layer, RMS, group, batch, instance and weight norm.
#include "ops/support/define.h"
#include "ops/support/tuned_matmul.h"

namespace taper::detail {
namespace {

// Checks `t` and the weight and bias against `normalized_shape`, and returns the dimensions that are
// normalized.
Shape normalized_dims(const Tensor& t, const SizeList& normalized_shape,
                      std::initializer_list<const Tensor*> parameters = {}) {
  const Shape shape = examples(normalized_shape);
  const int64_t first = t.dim() - shape.size();
  check_floating(t);
  check(!shape.empty() && first >= 0 && t.shape().slice(first, t.dim()) == shape,
        "shape {} does not end in the normalized shape {}", t.shape(), shape);
  for (const Tensor* p : parameters) {
    if (p->defined())
      check(p->shape() == shape, "a weight or bias has shape {}, not the normalized shape {}", p->shape(),
            shape);
  }
  return row_major_order(t.dim()).slice(first, t.dim());
}

// The dtype of the mean and rstd. It is the input's, or float32 if a 16-bit input has float32 parameters.
DType statistics_type(const Tensor& input, std::initializer_list<const Tensor*> parameters) {
  DType dtype = input.dtype();
  for (const Tensor* p : parameters) {
    if (!p->defined()) continue;
    if (p->dtype() != wide_type(input.dtype())) check_same_dtype(input, *p);
    dtype = promote_types(dtype, p->dtype());
  }
  return dtype;
}

bool has_norm_kernel(const Tensor& t) { return fits_float32(t.dtype()) && t.numel() > 0; }

// The CPU kernel of layer norm and RMS norm. `statistics` points to the two results, mean and rstd, or is
// null for RMS norm.
void normalize_rows(const Context& c, const Tensor& input, int64_t length, const Tensor& weight,
                    const Tensor& bias, double eps, const Tensor& out, const Tensor* statistics) {
  const Tensor x = as_dense(input, DType::float32);
  const Tensor w = as_dense(weight, DType::float32);
  const Tensor b = as_dense(bias, DType::float32);
  const int64_t rows = x.numel() / length;
  const Scratch<cpu::Moments> moments(rows);
  fill_as_dense(c, out, DType::float32, row_major_order(out.dim()), [&](const Tensor& y) {
    c.parallel_for(rows, 2 * length, [&](int64_t begin, int64_t end) {
      cpu::NormRow row{pointer<float>(y) + begin * length,
                       pointer<float>(x) + begin * length,
                       length,
                       pointer<float>(w),
                       pointer<float>(b),
                       static_cast<float>(eps),
                       statistics != nullptr};
      for (int64_t i = begin; i < end; ++i, row.out += length, row.in += length)
        moments[i] = cpu::kernels().normalize(row);
    });
  });
  if (!statistics) return;
  // `moments` interleaves the two statistics, so each is read with a stride of 2.
  const auto store = [&](const Tensor& result, float* first) {
    cpu::convert({pointer(result), result.dtype()}, {reinterpret_cast<std::byte*>(first), DType::float32, 2},
                 rows);
  };
  store(statistics[0], &moments[0].mean);
  store(statistics[1], &moments[0].rstd);
}

double rms_epsilon(const Tensor& t, std::optional<double> eps) {
  return eps.value_or(t.dtype() == DType::float64 ? std::numeric_limits<double>::epsilon()
                                                  : std::numeric_limits<float>::epsilon());
}

void check_channels(const Tensor& input, std::initializer_list<const Tensor*> parameters) {
  check_rank(input, 2, kMaxRank);
  check_floating(input);
  for (const Tensor* p : parameters) {
    if (p->defined())
      check(p->shape() == Shape{input.size(1)},
            "a parameter of shape {} does not match the channels of shape {}", p->shape(), input.shape());
  }
}

// A single value has no variance. If the count varies between runs, the check becomes a node of the graph.
void check_several_values(Size count) {
  constexpr const char* kMessage =
      "a norm that takes its statistics from the input needs more than one value for each channel. Give a "
      "larger input, or use running statistics in eval mode";
  if (count.id_() == kNoSymbol) return check(count.value() != 1, "{}", kMessage);
  _assert_scalar(scalar_op(Arithmetic::ne, count, 1), kMessage);
}

void update_running_average(const Tensor& average, const Tensor& value, double momentum) {
  const NoGrad no_grad;
  if (average.defined()) average.copy_(value * momentum + average * (1 - momentum));
}

template <class Args>
Tensor reciprocal_rms(const Args& a) {
  const Shape dims = normalized_dims(a.input, a.normalized_shape, {&a.weight});
  return rsqrt(mean(square(upcast_half(a.input)), dims, true) + rms_epsilon(a.input, a.eps));
}

}  // namespace

TAPER_OP(native_layer_norm,
         "aten::native_layer_norm(Tensor input, SymInt[] normalized_shape, Tensor? weight, Tensor? bias, "
         "float eps) -> (Tensor, Tensor, Tensor)"){
  .accepts = [](const Args& a) { return has_norm_kernel(a.input); },
  .meta =
      [](const Args& a) {
        Shape kept = a.input.shape();
        for (const int64_t d : normalized_dims(a.input, a.normalized_shape, {&a.weight, &a.bias}))
          kept[d] = 1;
        const Spec statistic{kept, statistics_type(a.input, {&a.weight, &a.bias})};
        return std::array{Spec{a.input.shape(), a.input.dtype()}, statistic, statistic};
      },
  .cpu =
      [](const Context& c, const Args& a, const Result& out) {
        normalize_rows(c, a.input, product(values(a.normalized_shape)), a.weight, a.bias, a.eps, out[0],
                       &out[1]);
      },
  .ref =
      [](const Args& a) {
        const Shape dims = normalized_dims(a.input, a.normalized_shape, {&a.weight, &a.bias});
        const DType dtype = statistics_type(a.input, {&a.weight, &a.bias});
        const Tensor x = upcast_half(a.input).contiguous();
        const auto [variance, center] = var_mean(x, dims, Scalar(0), true);
        const Tensor rstd = rsqrt(variance + a.eps);
        return std::array{scale_and_shift((x - center) * rstd, a.weight, a.bias).to(a.input.dtype()),
                          (x.numel() == 0 ? zeros_like(center) : center).to(dtype), rstd.to(dtype)};
      },
  .vjp = {Arg::input | Arg::weight | Arg::bias, Arg::input | Arg::weight | kOtherResults,
          [](const Args& a, const Back& b) {
            const Tensor& center = b.results[1];
            const Tensor& rstd = b.results[2];
            Result grads =
                row_norm_backward(b.grad, a.input, a.normalized_shape.size(), center, rstd, a.weight);
            // The mean and rstd are results too, and get gradients when a second derivative is taken.
            const Size count = product(a.normalized_shape);
            if (b.grads[1].defined()) grads[0] = grads[0] + b.grads[1] / count;
            if (b.grads[2].defined())
              grads[0] = grads[0] - (a.input - center) * (b.grads[2] * pow(rstd, 3) / count);
            return grads;
          }},
};

TAPER_OP(layer_norm,
         "aten::layer_norm(Tensor input, SymInt[] normalized_shape, Tensor? weight=None, Tensor? bias=None, "
         "float eps=1.0000000000000001e-05, bool cudnn_enable=True) -> Tensor"){
  .ref =
      [](const Args& a) {
        return native_layer_norm(a.input, a.normalized_shape, a.weight, a.bias, a.eps)[0];
      },
};

TAPER_OP(rms_norm,
         "aten::rms_norm(Tensor input, SymInt[] normalized_shape, Tensor? weight=None, float? eps=None) -> "
         "Tensor"){
  .accepts = [](const Args& a) { return has_norm_kernel(a.input); },
  .meta =
      [](const Args& a) {
        normalized_dims(a.input, a.normalized_shape, {&a.weight});  // Checks the shapes.
        return Spec{a.input.shape(), a.input.dtype()};
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        normalize_rows(c, a.input, product(values(a.normalized_shape)), a.weight, Tensor(),
                       rms_epsilon(a.input, a.eps), out, nullptr);
      },
  .ref =
      [](const Args& a) {
        return scale_and_shift(upcast_half(a.input) * reciprocal_rms(a), a.weight, Tensor())
            .to(a.input.dtype());
      },
  .vjp = {Arg::input | Arg::weight, Arg::input | Arg::weight,
          [](const Args& a, const Back& b) {
            return row_norm_backward(b.grad, a.input, a.normalized_shape.size(), Tensor(), reciprocal_rms(a),
                                     a.weight);
          }},
};

TAPER_OP(native_group_norm,
         "aten::native_group_norm(Tensor input, Tensor? weight, Tensor? bias, SymInt N, SymInt C, SymInt "
         "HxW, int group, float eps) -> (Tensor, Tensor, Tensor)"){
  .ref =
      [](const Args& a) {
        check_channels(a.input, {&a.weight, &a.bias});
        check(a.group > 0 && a.input.size(1) % a.group == 0, "{} channels cannot form {} groups",
              a.input.size(1), a.group);
        const DType dtype = statistics_type(a.input, {&a.weight, &a.bias});
        // Group norm is a layer norm over each group's channels and pixels.
        const Size length = a.C / a.group * a.HxW;
        const auto [normalized, center, rstd] = native_layer_norm(
            upcast_half(a.input).reshape({a.N, a.group, length}), {length}, Tensor(), Tensor(), a.eps);
        const Tensor result =
            scale_and_shift(normalized.view_as(a.input), broadcast_along(a.weight, 1, a.input.dim()),
                            broadcast_along(a.bias, 1, a.input.dim()));
        return std::array{result.to(a.input.dtype()), center.squeeze(-1).to(dtype),
                          rstd.squeeze(-1).to(dtype)};
      },
};

TAPER_OP(group_norm,
         "aten::group_norm(Tensor input, int num_groups, Tensor? weight=None, Tensor? bias=None, float "
         "eps=1.0000000000000001e-05, bool cudnn_enabled=True) -> Tensor"){
  .ref =
      [](const Args& a) {
        check_rank(a.input, 2, kMaxRank);
        const SizeList sizes = sizes_of(a.input);
        return native_group_norm(a.input, a.weight, a.bias, sizes[0], sizes[1],
                                 product(sizes.slice(2, sizes.size())), a.num_groups, a.eps)[0];
      },
};

// With running statistics, this is one scale and one shift, which the compiler folds into a preceding
// convolution.
TAPER_OP(native_batch_norm,
         "aten::native_batch_norm(Tensor input, Tensor? weight, Tensor? bias, Tensor? running_mean, Tensor? "
         "running_var, bool training, float momentum, float eps) -> (Tensor, Tensor, Tensor)"){
  .tags = Tag::updates_statistics,
  .ref =
      [](const Args& a) {
        check_channels(a.input, {&a.weight, &a.bias, &a.running_mean, &a.running_var});
        check(a.training || (a.running_mean.defined() && a.running_var.defined()),
              "running_mean and running_var are needed outside training");
        const DType dtype = statistics_type(a.input, {&a.weight, &a.bias, &a.running_mean, &a.running_var});
        const Tensor x = upcast_half(a.input);
        const auto [variance, center] =
            a.training ? channel_moments(x)
                       : std::array{upcast_half(a.running_var), upcast_half(a.running_mean)};
        const Tensor rstd = rsqrt(variance + a.eps);
        if (a.training) {
          check(x.numel() > 0, "training needs at least one value in each channel, but the shape is {}",
                x.shape());
          const Size count = numel_of(x) / size_of(x, 1);
          if (a.running_mean.defined() || a.running_var.defined()) check_several_values(count);
          // A write ends a fused region, so the updates come first. A following activation can then fuse with
          // the result.
          update_running_average(a.running_mean, center, a.momentum);
          update_running_average(a.running_var, variance.detach() * count / (count - 1), a.momentum);
        }
        const Tensor result =
            scale_channels(x, center, scale_and_shift(rstd, a.weight, Tensor()), upcast_half(a.bias))
                .to(a.input.dtype());
        if (!a.training) return std::array{result, rstd.new_zeros({0}, dtype), rstd.new_zeros({0}, dtype)};
        return std::array{result, center.to(dtype), rstd.to(dtype)};
      },
};

TAPER_OP(batch_norm,
         "aten::batch_norm(Tensor input, Tensor? weight, Tensor? bias, Tensor? running_mean, Tensor? "
         "running_var, bool training, float momentum, float eps, bool cudnn_enabled) -> Tensor"){
  .tags = Tag::updates_statistics,
  .ref =
      [](const Args& a) {
        if (a.input.shape() == Shape{0}) return a.input.clone();
        // native_batch_norm checks the count only if it has running statistics to update.
        if (a.training && !a.running_var.defined() && a.input.dim() >= 2 && a.input.numel() > 0)
          check_several_values(numel_of(a.input) / size_of(a.input, 1));
        return native_batch_norm(a.input, a.weight, a.bias, a.running_mean, a.running_var,
                                 a.training && a.input.numel() > 0, a.momentum, a.eps)[0];
      },
};

TAPER_OP(
        _native_batch_norm_legit,
        "aten::_native_batch_norm_legit(Tensor input, Tensor? weight, Tensor? bias, Tensor(a!) running_mean, "
        "Tensor(b!) running_var, bool training, float momentum, float eps) -> (Tensor, Tensor, Tensor)"){
  .ref =
      [](const Args& a) {
        return native_batch_norm(a.input, a.weight, a.bias, a.running_mean, a.running_var, a.training,
                                 a.momentum, a.eps);
      },
};

TAPER_OP(_native_batch_norm_legit_no_stats,
         "aten::_native_batch_norm_legit.no_stats(Tensor input, Tensor? weight, Tensor? bias, bool training, "
         "float momentum, float eps) -> (Tensor, Tensor, Tensor)"){
  .ref =
      [](const Args& a) {
        return native_batch_norm(a.input, a.weight, a.bias, Tensor(), Tensor(), a.training, a.momentum,
                                 a.eps);
      },
};

TAPER_OP(_native_batch_norm_legit_no_training,
         "aten::_native_batch_norm_legit_no_training(Tensor input, Tensor? weight, Tensor? bias, Tensor "
         "running_mean, Tensor running_var, float momentum, float eps) -> (Tensor, Tensor, Tensor)"){
  .ref =
      [](const Args& a) {
        return native_batch_norm(a.input, a.weight, a.bias, a.running_mean, a.running_var, false, a.momentum,
                                 a.eps);
      },
};

TAPER_OP(_native_batch_norm_legit_functional,
         "aten::_native_batch_norm_legit_functional(Tensor input, Tensor? weight, Tensor? bias, Tensor "
         "running_mean, Tensor running_var, bool training, float momentum, float eps) -> (Tensor, Tensor, "
         "Tensor, Tensor running_mean_out, Tensor running_var_out)"){
  .ref =
      [](const Args& a) {
        const Tensor center = a.running_mean.clone();
        const Tensor variance = a.running_var.clone();
        const auto results =
            native_batch_norm(a.input, a.weight, a.bias, center, variance, a.training, a.momentum, a.eps);
        return std::array{results[0], results[1], results[2], center, variance};
      },
};

TAPER_OP(instance_norm,
         "aten::instance_norm(Tensor input, Tensor? weight, Tensor? bias, Tensor? running_mean, Tensor? "
         "running_var, bool use_input_stats, float momentum, float eps, bool cudnn_enabled) -> Tensor"){
  .tags = Tag::updates_statistics,
  .ref =
      [](const Args& a) {
        if (!a.use_input_stats)
          return batch_norm(a.input, a.weight, a.bias, a.running_mean, a.running_var, false, a.momentum,
                            a.eps, false);
        check_channels(a.input, {&a.running_mean, &a.running_var});
        const SizeList spatial = sizes_of(a.input).slice(2, a.input.dim());
        check_several_values(product(spatial));
        if (a.running_mean.defined() || a.running_var.defined()) {
          const auto [variance, center] = var_mean(upcast_half(a.input).flatten(2), {2}, Scalar(1), false);
          update_running_average(a.running_mean, mean(center, {0}), a.momentum);
          update_running_average(a.running_var, mean(variance, {0}), a.momentum);
        }
        const Tensor normalized = layer_norm(upcast_half(a.input), spatial, Tensor(), Tensor(), a.eps);
        return scale_and_shift(normalized, broadcast_along(a.weight, 1, a.input.dim()),
                               broadcast_along(a.bias, 1, a.input.dim()))
            .to(a.input.dtype());
      },
};

// The norms over all dimensions but one, which broadcast against `v`. A `dim` of -1 means one norm over all.
TAPER_OP(norm_except_dim, "aten::norm_except_dim(Tensor v, int pow=2, int dim=0) -> Tensor"){
  .ref =
      [](const Args& a) {
        if (a.dim == -1) return linalg_vector_norm(a.v, a.pow);
        // The added dimension keeps `others` from being empty for a vector, which would mean all dimensions.
        Shape others = row_major_order(a.v.dim() + 1);
        others.erase(wrap_dim(a.dim, a.v.dim()));
        return linalg_vector_norm(a.v.unsqueeze(-1), a.pow, others, true).squeeze(-1);
      },
};

TAPER_OP(_weight_norm, "aten::_weight_norm(Tensor v, Tensor g, int dim=0) -> Tensor"){
  .tags = Tag::widen_half,
  .ref =
      [](const Args& a) {
        // Here a `dim` of -1 means one norm over the whole tensor, as in PyTorch.
        return a.dim == -1 ? a.v * (a.g / linalg_vector_norm(a.v))
                           : _weight_norm_interface(a.v, a.g, a.dim)[0];
      },
};

TAPER_OP(_weight_norm_interface,
         "aten::_weight_norm_interface(Tensor v, Tensor g, int dim=0) -> (Tensor, Tensor)"){
  .ref =
      [](const Args& a) {
        const Tensor norms = norm_except_dim(upcast_half(a.v), 2, wrap_dim(a.dim, a.v.dim()));
        return std::array{(a.v * (a.g / norms)).to(a.v.dtype()), norms};
      },
};

TAPER_OP(_batch_norm_with_update,
         "aten::_batch_norm_with_update(Tensor input, Tensor? weight, Tensor? bias, Tensor(a!) running_mean, "
         "Tensor(b!) running_var, float momentum, float eps) -> (Tensor, Tensor, Tensor, Tensor)"){
  .ref =
      [](const Args& a) {
        const auto [result, center, rstd] = native_batch_norm(a.input, a.weight, a.bias, a.running_mean,
                                                              a.running_var, true, a.momentum, a.eps);
        // The last result is a workspace that only cuDNN uses.
        return std::array{result, center, rstd, result.new_empty({0}, DType::uint8)};
      },
};

}  // namespace taper::detail
