// Losses on differences and on likelihoods.
#include <numbers>
#include <numeric>

#include "backends/cpu/kernels/kernels.h"
#include "ops/aten/loss/losses.h"
#include "ops/support/define.h"

namespace taper::detail {
namespace {

// A mean is by the weights, and not by the count.
Tensor weighted_total(const Tensor& losses, int64_t reduction, const Tensor& weights) {
  return reduction == 1 ? sum(losses) / sum(weights) : reduced(losses, reduction);
}

// The gradient of each loss.
template <class Args>
Tensor spread(const Args& a) {
  return a.reduction == 1 ? a.grad_output / max_size(numel_of(a.self), 1) : a.grad_output;
}

Tensor huber(const Tensor& error, double delta) {
  return where(abs(error) < delta, square(error) * 0.5, (abs(error) - delta / 2) * delta);
}

void check_same_shape(const Tensor& input, const Tensor& target) {
  check(input.shape() == target.shape(), "the input has shape {}, but the target has {}", input.shape(),
        target.shape());
}

int64_t class_dim(const Tensor& scores) { return scores.dim() > 1 ? 1 : 0; }

void check_classes(const Tensor& scores, const Tensor& target) {
  check_rank(scores, 1, kMaxRank);
  check_floating(scores);
  Shape expected = scores.shape();
  expected.erase(class_dim(scores));
  check(target.shape() == expected || (expected.empty() && target.numel() == 1),
        "scores of shape {} need a target of shape {}, not {}", scores.shape(), expected, target.shape());
  check(target.dtype() == DType::int64 || target.dtype() == DType::uint8, "classes must be int64, not {}",
        target.dtype());
}

// Each target's class, with 0 for an ignored one, and its weight.
struct Targets {
  template <class Args>
  explicit Targets(const Args& a) : dim(class_dim(a.self)) {
    check_classes(a.self, a.target);
    check(!a.weight.defined() || a.weight.shape() == Shape{a.self.size(dim)},
          "there must be a weight for each of the {} classes", a.self.size(dim));
    target = (dim == 0 ? a.target.reshape({}) : a.target).to(DType::int64);
    counts = target != a.ignore_index;
    if (a.weight.defined()) weights = take(a.weight, classes().squeeze(dim)) * counts;
  }

  Tensor classes() const { return where(counts, target, 0).unsqueeze(dim); }
  Tensor weighted(const Tensor& losses) const { return scale_and_shift(losses, weights, Tensor()); }
  const Tensor& shares() const { return weights.defined() ? weights : counts; }

  int64_t dim;
  Tensor target, counts, weights;
};

template <class Args>
std::array<Tensor, 2> negative_likelihood(const Args& a) {
  const Targets t(a);
  const Tensor losses = t.weighted(where(t.counts, -a.self.gather(t.dim, t.classes()).squeeze(t.dim), 0));
  return {weighted_total(losses, a.reduction, t.shares()), a.reduction == 0 && t.dim == 1
                                                               ? a.self.new_zeros({})
                                                               : sum(t.shares().detach()).to(a.self.dtype())};
}

template <class Args>
Tensor negative_likelihood_gradient(const Args& a) {
  const Targets t(a);
  const Tensor each =
      where(t.counts, -t.weighted(a.reduction == 1 ? a.grad_output / a.total_weight : a.grad_output), 0);
  return zeros_for(a.self).scatter(t.dim, t.classes(), each.unsqueeze(t.dim));
}

template <class Args>
bool suits_row_kernel(const Args& a) {
  return a.self.dtype() == DType::float32 && a.self.dim() == 2 && a.self.size(1) > 0;
}

// Calls body(row, scores, class), with a class of -1 for an ignored target.
template <class Args, class Body>
void for_targets(const Context& c, const Args& a, Body body) {
  const Tensor scores = dense(a.self, DType::float32);
  const Tensor targets = dense(a.target, DType::int64);
  const int64_t classes = scores.size(1);
  c.parallel_for(scores.size(0), 4 * classes, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t target = pointer<int64_t>(targets)[i];
      const bool counts = target != a.ignore_index.value();
      check_index(!counts || (target >= 0 && target < classes), "target {} is out of range for {} classes",
                  target, classes);
      body(i, pointer<float>(scores) + i * classes, counts ? target : -1);
    }
  });
}

// Of row-major float32 tensors, by blocks whose differences stay in the cache.
double squared_distance(const Context& c, const Tensor& a, const Tensor& b) {
  constexpr int64_t kBlock = 2048;
  const int64_t blocks = ceil_div(a.numel(), kBlock);
  const Scratch<double> sums(blocks);
  c.parallel_for(blocks, kBlock, [&](int64_t begin, int64_t end) {
    float error[kBlock];
    for (int64_t i = begin; i < end; ++i) {
      const int64_t count = std::min(kBlock, a.numel() - i * kBlock);
      cpu::kernels().step(PointwiseOp::add)(
          {error, {pointer<float>(a) + i * kBlock, pointer<float>(b) + i * kBlock}, count, {{-1, 0}}});
      sums[i] = cpu::kernels().sum_products(error, 0, error, 0, count)[1];
    }
  });
  return std::accumulate(sums.data(), sums.data() + blocks, 0.0);
}

}  // namespace

TAPER_OP(mse_loss, "aten::mse_loss(Tensor self, Tensor target, int reduction=1) -> Tensor"){
  .tags = Tag::widen_half | Tag::autocast_float,
  .accepts =
      [](const Args& a) {
        return (a.reduction == 1 || a.reduction == 2) && a.self.dtype() == DType::float32 &&
               a.target.dtype() == DType::float32 && a.self.shape() == a.target.shape();
      },
  .meta = [](const Args&) { return Spec{{}, DType::float32}; },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        const double total = squared_distance(c, computable(a.self), computable(a.target));
        *pointer<float>(out) =
            static_cast<float>(total / static_cast<double>(a.reduction == 1 ? a.self.numel() : 1));
      },
  .ref = [](const Args& a) { return reduced(square(a.self - a.target), a.reduction); },
  .vjp = {Arg::self | Arg::target, Arg::self | Arg::target,
          [](const Args& a, const Back& b) {
            const Tensor error = a.self - a.target;
            const Scalar count = a.reduction == 1 ? max_size(numel_of(error), 1) : 1;
            const Tensor grad = error * (b.grad * calculate(Arithmetic::truediv, 2, count));
            return std::array{sum_to(grad, a.self),
                              b.needs(Arg::target) ? sum_to(-grad, a.target) : Tensor()};
          }},
};

TAPER_OP(mse_loss_backward,
         "aten::mse_loss_backward(Tensor grad_output, Tensor self, Tensor target, int reduction) -> Tensor"){
  .tags = Tag::widen_half,
  .ref = [](const Args& a) { return (a.self - a.target) * (spread(a) * 2); },
};

TAPER_OP(l1_loss, "aten::l1_loss(Tensor self, Tensor target, int reduction=1) -> Tensor"){
  .tags = Tag::widen_half | Tag::autocast_float,
  .ref = [](const Args& a) { return reduced(abs(a.self - a.target), a.reduction); },
};

TAPER_OP(smooth_l1_loss,
         "aten::smooth_l1_loss(Tensor self, Tensor target, int reduction=1, float beta=1.) -> Tensor"){
  .tags = Tag::widen_half | Tag::autocast_float,
  .ref =
      [](const Args& a) {
        check(a.beta >= 0, "beta is negative: {}", a.beta);
        return a.beta == 0 ? l1_loss(a.self, a.target, a.reduction)
                           : reduced(huber(a.self - a.target, a.beta) / a.beta, a.reduction);
      },
};

TAPER_OP(smooth_l1_loss_backward,
         "aten::smooth_l1_loss_backward(Tensor grad_output, Tensor self, Tensor target, int reduction, float "
         "beta) -> Tensor"){
  .tags = Tag::widen_half,
  .ref =
      [](const Args& a) {
        return (a.beta == 0 ? sign(a.self - a.target) : clamp((a.self - a.target) / a.beta, -1, 1)) *
               spread(a);
      },
};

TAPER_OP(huber_loss,
         "aten::huber_loss(Tensor self, Tensor target, int reduction=1, float delta=1.) -> Tensor"){
  .tags = Tag::widen_half | Tag::autocast_float,
  .ref =
      [](const Args& a) {
        check(a.delta > 0, "delta must be positive, not {}", a.delta);
        return reduced(huber(a.self - a.target, a.delta), a.reduction);
      },
};

TAPER_OP(huber_loss_backward,
         "aten::huber_loss_backward(Tensor grad_output, Tensor self, Tensor target, int reduction, float "
         "delta) -> Tensor"){
  .tags = Tag::widen_half,
  .ref = [](const Args& a) { return clamp(a.self - a.target, -a.delta, a.delta) * spread(a); },
};

TAPER_OP(binary_cross_entropy, "aten::binary_cross_entropy(Tensor self, Tensor target, Tensor? weight=None, int reduction=1) -> Tensor")
    {
      .tags = Tag::widen_half | Tag::autocast_float,
      .ref =
          [](const Args& a) {
            check_same_shape(a.self, a.target);
            _assert_async(all((a.self >= 0) & (a.self <= 1) & (a.target >= 0) & (a.target <= 1)),
                          "the input and the target must be from 0 to 1. For logits, use "
                          "binary_cross_entropy_with_logits");
            const Tensor losses =
                (a.target - 1) * clamp_min(log1p(-a.self), -100) - a.target * clamp_min(log(a.self), -100);
            return reduced(scale_and_shift(losses, a.weight, Tensor()), a.reduction);
          },
      .vjp = {{Arg::self, Arg::self | Arg::target | Arg::weight,
               [](const Args& a, const Back& b) {
                 return binary_cross_entropy_backward(b.grad, a.self, a.target, a.weight, a.reduction);
               }},
              {Arg::target, Arg::self | Arg::weight,
               [](const Args& a, const Back& b) {
                 return scale_and_shift(
                     -logit(a.self) * (a.reduction == 1 ? b.grad / max_size(numel_of(a.self), 1) : b.grad),
                     a.weight, Tensor());
               }}},
};

TAPER_OP(binary_cross_entropy_backward,
         "aten::binary_cross_entropy_backward(Tensor grad_output, Tensor self, Tensor target, Tensor? "
         "weight=None, int reduction=1) -> Tensor"){
  .tags = Tag::widen_half,
  .ref =
      [](const Args& a) {
        return scale_and_shift((a.self - a.target) / clamp_min(a.self * (1 - a.self), 1e-12) * spread(a),
                               a.weight, Tensor());
      },
};

TAPER_OP(binary_cross_entropy_with_logits,
         "aten::binary_cross_entropy_with_logits(Tensor self, Tensor target, Tensor? weight=None, Tensor? "
         "pos_weight=None, int reduction=1) -> Tensor"){
  .tags = Tag::widen_half | Tag::autocast_float,
  .ref =
      [](const Args& a) {
        check_same_shape(a.self, a.target);
        const Tensor likelihood = log_sigmoid(a.self);
        const Tensor losses =
            (1 - a.target) * a.self -
            (a.pos_weight.defined() ? likelihood * ((a.pos_weight - 1) * a.target + 1) : likelihood);
        return reduced(scale_and_shift(losses, a.weight, Tensor()), a.reduction);
      },
};

TAPER_OP(kl_div,
         "aten::kl_div(Tensor self, Tensor target, int reduction=1, *, bool log_target=False) -> Tensor"){
  .tags = Tag::widen_half | Tag::autocast_float,
  .ref =
      [](const Args& a) {
        return reduced(a.log_target ? exp(a.target) * (a.target - a.self)
                                    : xlogy(a.target, a.target) - a.target * a.self,
                       a.reduction);
      },
};

TAPER_OP(nll_loss,
         "aten::nll_loss(Tensor self, Tensor target, Tensor? weight=None, int reduction=1, SymInt "
         "ignore_index=-100) -> Tensor"){
  .tags = Tag::widen_half | Tag::autocast_float,
  .ref = [](const Args& a) { return negative_likelihood(a)[0]; },
};

TAPER_OP(nll_loss_nd,
         "aten::nll_loss_nd(Tensor self, Tensor target, Tensor? weight=None, int reduction=1, SymInt "
         "ignore_index=-100) -> Tensor"){
  .tags = Tag::widen_half | Tag::autocast_float,
  .ref = [](const Args& a) { return negative_likelihood(a)[0]; },
};

TAPER_OP(nll_loss_forward,
         "aten::nll_loss_forward(Tensor self, Tensor target, Tensor? weight, int reduction, SymInt "
         "ignore_index) -> (Tensor output, Tensor total_weight)"){
  .tags = Tag::widen_half,
  .ref = [](const Args& a) { return negative_likelihood(a); },
};

TAPER_OP(nll_loss_backward,
         "aten::nll_loss_backward(Tensor grad_output, Tensor self, Tensor target, Tensor? weight, int "
         "reduction, SymInt ignore_index, Tensor total_weight) -> Tensor"){
  .tags = Tag::widen_half,
  .ref = [](const Args& a) { return negative_likelihood_gradient(a); },
};

TAPER_OP(nll_loss2d_forward,
         "aten::nll_loss2d_forward(Tensor self, Tensor target, Tensor? weight, int reduction, SymInt "
         "ignore_index) -> (Tensor output, Tensor total_weight)"){
  .tags = Tag::widen_half,
  .ref = [](const Args& a) { return negative_likelihood(a); },
};

TAPER_OP(nll_loss2d_backward,
         "aten::nll_loss2d_backward(Tensor grad_output, Tensor self, Tensor target, Tensor? weight, int "
         "reduction, SymInt ignore_index, Tensor total_weight) -> Tensor"){
  .tags = Tag::widen_half,
  .ref = [](const Args& a) { return negative_likelihood_gradient(a); },
};

TAPER_OP(cross_entropy_loss,
         "aten::cross_entropy_loss(Tensor self, Tensor target, Tensor? weight=None, int reduction=1, SymInt "
         "ignore_index=-100, float label_smoothing=0.) -> Tensor"){
  .tags = Tag::widen_half | Tag::autocast_float,
  .ref =
      [](const Args& a) {
        check(a.label_smoothing >= 0 && a.label_smoothing <= 1,
              "the label smoothing must be from 0 to 1, not {}", a.label_smoothing);
        const int64_t dim = class_dim(a.self);
        const auto weighted_logs = [&] {
          return scale_and_shift(log_softmax(a.self, dim), along(a.weight, dim, a.self.dim()), Tensor());
        };
        const auto smoothed = [&](const Tensor& loss, const Tensor& uniform) {
          return loss * (1 - a.label_smoothing) + uniform * a.label_smoothing;
        };
        if (is_floating_point(a.target.dtype()) && a.target.shape() == a.self.shape()) {
          const Tensor logs = weighted_logs();
          const Tensor losses = -sum(logs * a.target, {dim});
          return reduced(a.label_smoothing == 0 ? losses : smoothed(losses, -mean(logs, {dim})), a.reduction);
        }
        const Targets t(a);
        Tensor losses = t.weighted(softmax_loss(a.self, t.target, a.ignore_index));
        if (a.label_smoothing > 0)
          losses = smoothed(losses, where(t.counts, -mean(weighted_logs(), {dim}), 0));
        return weighted_total(losses, a.reduction, t.shares());
      },
};

// Each row's cross-entropy. Neither it nor its gradient writes the probabilities to memory on the way.
TAPER_OP(softmax_loss, "taper::softmax_loss(Tensor self, Tensor target, SymInt ignore_index) -> Tensor"){
  .accepts = [](const Args& a) { return suits_row_kernel(a); },
  .meta =
      [](const Args& a) {
        check_classes(a.self, a.target);
        return Spec{a.target.shape(), a.self.dtype()};
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        for_targets(c, a, [&, classes = a.self.size(1)](int64_t i, const float* scores, int64_t target) {
          const Scratch<float> logs(classes);
          if (target >= 0) cpu::kernels().softmax(logs.data(), scores, classes, true);
          pointer<float>(out)[i] = target < 0 ? 0 : -logs[target];
        });
      },
  .ref =
      [](const Args& a) {
        return nll_loss_nd(log_softmax(a.self, class_dim(a.self)), a.target, Tensor(), 0, a.ignore_index);
      },
  .vjp = {Arg::self, Arg::self | Arg::target,
          [](const Args& a, const Back& b) {
            return softmax_loss_backward(b.grad, a.self, a.target, a.ignore_index);
          }},
};

TAPER_OP(softmax_loss_backward,
         "taper::softmax_loss_backward(Tensor grad, Tensor self, Tensor target, SymInt ignore_index) -> "
         "Tensor"){
  .accepts = [](const Args& a) { return suits_row_kernel(a) && a.grad.shape() == a.target.shape(); },
  .meta =
      [](const Args& a) {
        check_classes(a.self, a.target);
        return Spec{a.self.shape(), a.self.dtype()};
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        const Tensor grad = dense(a.grad, DType::float32);
        for_targets(c, a, [&, classes = a.self.size(1)](int64_t i, const float* scores, int64_t target) {
          float* row = pointer<float>(out) + i * classes;
          if (target < 0) return void(std::fill_n(row, classes, 0.0F));
          cpu::kernels().softmax(row, scores, classes, false);
          row[target] -= 1;
          std::array<float, cpu::kSplat> factor{};
          factor.fill(pointer<float>(grad)[i]);
          cpu::kernels().step(PointwiseOp::mul)(
              {row, {cpu::StridedOperand(row), cpu::StridedOperand(factor.data(), 0, false)}, classes});
        });
      },
  .ref =
      [](const Args& a) {
        const int64_t dim = class_dim(a.self);
        const Tensor is_target =
            along(arange(size_of(a.self, dim)), dim, a.self.dim()) == a.target.unsqueeze(dim);
        return (softmax(a.self, dim) - is_target.to(a.self.dtype())) *
               where(a.target == a.ignore_index, 0, a.grad).unsqueeze(dim);
      },
};

TAPER_OP(poisson_nll_loss,
         "aten::poisson_nll_loss(Tensor input, Tensor target, bool log_input, bool full, float eps, int "
         "reduction) -> Tensor"){
  .tags = Tag::widen_half | Tag::autocast_float,
  .ref =
      [](const Args& a) {
        const Tensor losses =
            a.log_input ? exp(a.input) - a.target * a.input : a.input - a.target * log(a.input + a.eps);
        if (!a.full) return reduced(losses, a.reduction);
        const Tensor count = masked_fill(a.target, a.target <= 1, 1);
        return reduced(losses + where(a.target <= 1, 0,
                                      count * log(count) - count + log(count * (2 * std::numbers::pi)) / 2),
                       a.reduction);
      },
};

}  // namespace taper::detail
