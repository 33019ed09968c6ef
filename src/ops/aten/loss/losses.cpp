// Regression losses and likelihood losses.
#include <numbers>
#include <numeric>

#include "backends/cpu/kernels/kernels.h"
#include "ops/aten/loss/losses.h"
#include "ops/support/define.h"

namespace taper::detail {
namespace {

// The gradient of each element's loss, given that of the reduced loss.
template <class Args>
Tensor grad_per_element(const Args& a) {
  return a.reduction == kReduceMean ? a.grad_output / max_size(numel_of(a.self), 1) : a.grad_output;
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

// The checked targets of a classification loss, with `ignore_index` and the class weights applied.
struct ClassTargets {
  template <class Args>
  explicit ClassTargets(const Args& a) : dim(class_dim(a.self)) {
    check_classes(a.self, a.target);
    check(!a.weight.defined() || a.weight.shape() == Shape{a.self.size(dim)},
          "there must be a weight for each of the {} classes", a.self.size(dim));
    target = (dim == 0 ? a.target.reshape({}) : a.target).to(DType::int64);
    is_counted = target != a.ignore_index;
    if (a.weight.defined()) weights = take(a.weight, classes().squeeze(dim)) * is_counted;
  }

  // The targets as an index for gather, with class 0 standing in for an ignored one.
  Tensor classes() const { return where(is_counted, target, 0).unsqueeze(dim); }
  Tensor weighted(const Tensor& losses) const { return scale_and_shift(losses, weights, Tensor()); }
  // What a mean divides by the sum of.
  const Tensor& mean_weights() const { return weights.defined() ? weights : is_counted; }

  int64_t dim;  // The scores' class dimension.
  Tensor target;
  Tensor is_counted;  // False where the target is ignored.
  Tensor weights;     // Each target's weight. It is undefined if there are no class weights.
};

// Returns the loss and ATen's total_weight.
template <class Args>
std::array<Tensor, 2> nll_loss_ref(const Args& a) {
  const ClassTargets t(a);
  const Tensor losses = t.weighted(where(t.is_counted, -a.self.gather(t.dim, t.classes()).squeeze(t.dim), 0));
  // PyTorch leaves total_weight at 0 for a batch that is not reduced.
  const bool skips_total = a.reduction == kReduceNone && t.dim == 1;
  return {apply_weighted_reduction(losses, a.reduction, t.mean_weights()),
          skips_total ? a.self.new_zeros({}) : sum(t.mean_weights().detach()).to(a.self.dtype())};
}

template <class Args>
Tensor nll_loss_backward_ref(const Args& a) {
  const ClassTargets t(a);
  const Tensor grad_at_target =
      where(t.is_counted,
            -t.weighted(a.reduction == kReduceMean ? a.grad_output / a.total_weight : a.grad_output), 0);
  return zeros_shaped_like(a.self).scatter(t.dim, t.classes(), grad_at_target.unsqueeze(t.dim));
}

template <class Args>
bool has_cross_entropy_kernel(const Args& a) {
  return a.self.dtype() == DType::float32 && a.self.dim() == 2 && a.self.size(1) > 0;
}

// Calls body(row, scores, target) for each row in parallel. An ignored target is passed as -1.
template <class Args, class Body>
void for_each_target(const Context& c, const Args& a, Body body) {
  const Tensor scores = as_dense(a.self, DType::float32);
  const Tensor targets = as_dense(a.target, DType::int64);
  const int64_t classes = scores.size(1);
  c.parallel_for(scores.size(0), 4 * classes, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t target = pointer<int64_t>(targets)[i];
      const bool is_counted = target != a.ignore_index.value();
      check_index(!is_counted || (target >= 0 && target < classes),
                  "target {} is out of range for {} classes", target, classes);
      body(i, pointer<float>(scores) + i * classes, is_counted ? target : -1);
    }
  });
}

// The sum of (a - b)^2 over two contiguous float32 tensors. It works in blocks whose differences stay in the
// cache, and adds the blocks' sums in a fixed order, so the result does not depend on the number of threads.
double squared_distance(const Context& c, const Tensor& a, const Tensor& b) {
  constexpr int64_t kBlock = 2048;
  const int64_t blocks = ceil_div(a.numel(), kBlock);
  const Scratch<double> sums(blocks);
  c.parallel_for(blocks, kBlock, [&](int64_t begin, int64_t end) {
    float error[kBlock];
    for (int64_t i = begin; i < end; ++i) {
      const int64_t count = std::min(kBlock, a.numel() - i * kBlock);
      cpu::kernels().float_pointwise(PointwiseOp::add)(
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
        return (a.reduction == kReduceMean || a.reduction == kReduceSum) &&
               a.self.dtype() == DType::float32 && a.target.dtype() == DType::float32 &&
               a.self.shape() == a.target.shape();
      },
  .meta = [](const Args&) { return Spec{{}, DType::float32}; },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        const double total = squared_distance(c, as_compute_type(a.self), as_compute_type(a.target));
        *pointer<float>(out) =
            static_cast<float>(total / static_cast<double>(a.reduction == kReduceMean ? a.self.numel() : 1));
      },
  .ref = [](const Args& a) { return apply_reduction(square(a.self - a.target), a.reduction); },
  .vjp = {Arg::self | Arg::target, Arg::self | Arg::target,
          [](const Args& a, const Back& b) {
            const Tensor error = a.self - a.target;
            const Scalar count = a.reduction == kReduceMean ? max_size(numel_of(error), 1) : 1;
            const Tensor grad = error * (b.grad * scalar_op(Arithmetic::truediv, 2, count));
            return std::array{sum_to(grad, a.self),
                              b.needs(Arg::target) ? sum_to(-grad, a.target) : Tensor()};
          }},
};

TAPER_OP(mse_loss_backward,
         "aten::mse_loss_backward(Tensor grad_output, Tensor self, Tensor target, int reduction) -> Tensor"){
  .tags = Tag::widen_half,
  .ref = [](const Args& a) { return (a.self - a.target) * (grad_per_element(a) * 2); },
};

TAPER_OP(l1_loss, "aten::l1_loss(Tensor self, Tensor target, int reduction=1) -> Tensor"){
  .tags = Tag::widen_half | Tag::autocast_float,
  .ref = [](const Args& a) { return apply_reduction(abs(a.self - a.target), a.reduction); },
};

TAPER_OP(smooth_l1_loss,
         "aten::smooth_l1_loss(Tensor self, Tensor target, int reduction=1, float beta=1.) -> Tensor"){
  .tags = Tag::widen_half | Tag::autocast_float,
  .ref =
      [](const Args& a) {
        check(a.beta >= 0, "beta is negative: {}", a.beta);
        return a.beta == 0 ? l1_loss(a.self, a.target, a.reduction)
                           : apply_reduction(huber(a.self - a.target, a.beta) / a.beta, a.reduction);
      },
};

TAPER_OP(smooth_l1_loss_backward,
         "aten::smooth_l1_loss_backward(Tensor grad_output, Tensor self, Tensor target, int reduction, float "
         "beta) -> Tensor"){
  .tags = Tag::widen_half,
  .ref =
      [](const Args& a) {
        return (a.beta == 0 ? sign(a.self - a.target) : clamp((a.self - a.target) / a.beta, -1, 1)) *
               grad_per_element(a);
      },
};

TAPER_OP(huber_loss,
         "aten::huber_loss(Tensor self, Tensor target, int reduction=1, float delta=1.) -> Tensor"){
  .tags = Tag::widen_half | Tag::autocast_float,
  .ref =
      [](const Args& a) {
        check(a.delta > 0, "delta must be positive, not {}", a.delta);
        return apply_reduction(huber(a.self - a.target, a.delta), a.reduction);
      },
};

TAPER_OP(huber_loss_backward,
         "aten::huber_loss_backward(Tensor grad_output, Tensor self, Tensor target, int reduction, float "
         "delta) -> Tensor"){
  .tags = Tag::widen_half,
  .ref = [](const Args& a) { return clamp(a.self - a.target, -a.delta, a.delta) * grad_per_element(a); },
};

TAPER_OP(binary_cross_entropy,
         "aten::binary_cross_entropy(Tensor self, Tensor target, Tensor? weight=None, int reduction=1) -> "
         "Tensor"){
  .tags = Tag::widen_half | Tag::autocast_float,
  .ref =
      [](const Args& a) {
        check_same_shape(a.self, a.target);
        _assert_async(all((a.self >= 0) & (a.self <= 1) & (a.target >= 0) & (a.target <= 1)),
                      "the input and the target must be from 0 to 1. For logits, use "
                      "binary_cross_entropy_with_logits");
        // As in PyTorch, each log is clamped at -100, so that the loss stays finite at 0 and 1.
        const Tensor losses =
            (a.target - 1) * clamp_min(log1p(-a.self), -100) - a.target * clamp_min(log(a.self), -100);
        return apply_reduction(scale_and_shift(losses, a.weight, Tensor()), a.reduction);
      },
  .vjp = {{Arg::self, Arg::self | Arg::target | Arg::weight,
           [](const Args& a, const Back& b) {
             return binary_cross_entropy_backward(b.grad, a.self, a.target, a.weight, a.reduction);
           }},
          {Arg::target, Arg::self | Arg::weight,
           [](const Args& a, const Back& b) {
             const Tensor grad = a.reduction == kReduceMean ? b.grad / max_size(numel_of(a.self), 1) : b.grad;
             return scale_and_shift(-logit(a.self) * grad, a.weight, Tensor());
           }}},
};

TAPER_OP(binary_cross_entropy_backward,
         "aten::binary_cross_entropy_backward(Tensor grad_output, Tensor self, Tensor target, Tensor? "
         "weight=None, int reduction=1) -> Tensor"){
  .tags = Tag::widen_half,
  .ref =
      [](const Args& a) {
        return scale_and_shift(
            (a.self - a.target) / clamp_min(a.self * (1 - a.self), 1e-12) * grad_per_element(a), a.weight,
            Tensor());
      },
};

TAPER_OP(binary_cross_entropy_with_logits,
         "aten::binary_cross_entropy_with_logits(Tensor self, Tensor target, Tensor? weight=None, Tensor? "
         "pos_weight=None, int reduction=1) -> Tensor"){
  .tags = Tag::widen_half | Tag::autocast_float,
  .ref =
      [](const Args& a) {
        check_same_shape(a.self, a.target);
        // This uses log(1 - sigmoid(x)) = log_sigmoid(x) - x, which cannot overflow.
        const Tensor likelihood = log_sigmoid(a.self);
        const Tensor losses =
            (1 - a.target) * a.self -
            (a.pos_weight.defined() ? likelihood * ((a.pos_weight - 1) * a.target + 1) : likelihood);
        return apply_reduction(scale_and_shift(losses, a.weight, Tensor()), a.reduction);
      },
};

TAPER_OP(kl_div,
         "aten::kl_div(Tensor self, Tensor target, int reduction=1, *, bool log_target=False) -> Tensor"){
  .tags = Tag::widen_half | Tag::autocast_float,
  .ref =
      [](const Args& a) {
        return apply_reduction(a.log_target ? exp(a.target) * (a.target - a.self)
                                            : xlogy(a.target, a.target) - a.target * a.self,
                               a.reduction);
      },
};

TAPER_OP(nll_loss,
         "aten::nll_loss(Tensor self, Tensor target, Tensor? weight=None, int reduction=1, SymInt "
         "ignore_index=-100) -> Tensor"){
  .tags = Tag::widen_half | Tag::autocast_float,
  .ref = [](const Args& a) { return nll_loss_ref(a)[0]; },
};

TAPER_OP(nll_loss_nd,
         "aten::nll_loss_nd(Tensor self, Tensor target, Tensor? weight=None, int reduction=1, SymInt "
         "ignore_index=-100) -> Tensor"){
  .tags = Tag::widen_half | Tag::autocast_float,
  .ref = [](const Args& a) { return nll_loss_ref(a)[0]; },
};

TAPER_OP(nll_loss_forward,
         "aten::nll_loss_forward(Tensor self, Tensor target, Tensor? weight, int reduction, SymInt "
         "ignore_index) -> (Tensor output, Tensor total_weight)"){
  .tags = Tag::widen_half,
  .ref = [](const Args& a) { return nll_loss_ref(a); },
};

TAPER_OP(nll_loss_backward,
         "aten::nll_loss_backward(Tensor grad_output, Tensor self, Tensor target, Tensor? weight, int "
         "reduction, SymInt ignore_index, Tensor total_weight) -> Tensor"){
  .tags = Tag::widen_half,
  .ref = [](const Args& a) { return nll_loss_backward_ref(a); },
};

TAPER_OP(nll_loss2d_forward,
         "aten::nll_loss2d_forward(Tensor self, Tensor target, Tensor? weight, int reduction, SymInt "
         "ignore_index) -> (Tensor output, Tensor total_weight)"){
  .tags = Tag::widen_half,
  .ref = [](const Args& a) { return nll_loss_ref(a); },
};

TAPER_OP(nll_loss2d_backward,
         "aten::nll_loss2d_backward(Tensor grad_output, Tensor self, Tensor target, Tensor? weight, int "
         "reduction, SymInt ignore_index, Tensor total_weight) -> Tensor"){
  .tags = Tag::widen_half,
  .ref = [](const Args& a) { return nll_loss_backward_ref(a); },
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
          return scale_and_shift(log_softmax(a.self, dim), broadcast_along(a.weight, dim, a.self.dim()),
                                 Tensor());
        };
        // Label smoothing mixes in the loss against a uniform distribution.
        const auto smoothed = [&](const Tensor& loss, const Tensor& uniform) {
          return loss * (1 - a.label_smoothing) + uniform * a.label_smoothing;
        };
        // The target holds either class probabilities or class indices.
        if (is_floating_point(a.target.dtype()) && a.target.shape() == a.self.shape()) {
          const Tensor logs = weighted_logs();
          const Tensor losses = -sum(logs * a.target, {dim});
          return apply_reduction(a.label_smoothing == 0 ? losses : smoothed(losses, -mean(logs, {dim})),
                                 a.reduction);
        }
        const ClassTargets t(a);
        Tensor losses = t.weighted(softmax_loss(a.self, t.target, a.ignore_index));
        if (a.label_smoothing > 0)
          losses = smoothed(losses, where(t.is_counted, -mean(weighted_logs(), {dim}), 0));
        return apply_weighted_reduction(losses, a.reduction, t.mean_weights());
      },
};

// Each row's cross-entropy: log_softmax and nll_loss in one, so that the probabilities are never stored as a
// tensor.
TAPER_OP(softmax_loss, "taper::softmax_loss(Tensor self, Tensor target, SymInt ignore_index) -> Tensor"){
  .accepts = [](const Args& a) { return has_cross_entropy_kernel(a); },
  .meta =
      [](const Args& a) {
        check_classes(a.self, a.target);
        return Spec{a.target.shape(), a.self.dtype()};
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        for_each_target(c, a, [&, classes = a.self.size(1)](int64_t i, const float* scores, int64_t target) {
          const Scratch<float> logs(classes);
          if (target >= 0) cpu::kernels().softmax(logs.data(), scores, classes, true);
          pointer<float>(out)[i] = target < 0 ? 0 : -logs[target];
        });
      },
  .ref =
      [](const Args& a) {
        return nll_loss_nd(log_softmax(a.self, class_dim(a.self)), a.target, Tensor(), kReduceNone,
                           a.ignore_index);
      },
  .vjp = {Arg::self, Arg::self | Arg::target,
          [](const Args& a, const Back& b) {
            return softmax_loss_backward(b.grad, a.self, a.target, a.ignore_index);
          }},
};

TAPER_OP(softmax_loss_backward,
         "taper::softmax_loss_backward(Tensor grad, Tensor self, Tensor target, SymInt ignore_index) -> "
         "Tensor"){
  .accepts = [](const Args& a) { return has_cross_entropy_kernel(a) && a.grad.shape() == a.target.shape(); },
  .meta =
      [](const Args& a) {
        check_classes(a.self, a.target);
        return Spec{a.self.shape(), a.self.dtype()};
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        const Tensor grad = as_dense(a.grad, DType::float32);
        for_each_target(c, a, [&, classes = a.self.size(1)](int64_t i, const float* scores, int64_t target) {
          float* row = pointer<float>(out) + i * classes;
          if (target < 0) {
            std::fill_n(row, classes, 0.0F);
            return;
          }
          // The gradient is (softmax - one-hot target) times the row's incoming gradient.
          cpu::kernels().softmax(row, scores, classes, false);
          row[target] -= 1;
          std::array<float, cpu::kSplat> factor{};
          factor.fill(pointer<float>(grad)[i]);
          cpu::kernels().float_pointwise(PointwiseOp::mul)(
              {row, {cpu::StridedOperand(row), cpu::StridedOperand(factor.data(), 0, false)}, classes});
        });
      },
  .ref =
      [](const Args& a) {
        const int64_t dim = class_dim(a.self);
        const Tensor is_target =
            broadcast_along(arange(size_of(a.self, dim)), dim, a.self.dim()) == a.target.unsqueeze(dim);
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
        if (!a.full) return apply_reduction(losses, a.reduction);
        // The full loss adds Stirling's approximation of log(target!).
        const Tensor count = masked_fill(a.target, a.target <= 1, 1);
        const Tensor stirling = count * log(count) - count + log(count * (2 * std::numbers::pi)) / 2;
        return apply_reduction(losses + where(a.target <= 1, 0, stirling), a.reduction);
      },
};

}  // namespace taper::detail
