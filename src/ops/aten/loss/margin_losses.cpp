// Margin losses, which penalize scores that are not far enough apart.
#include "ops/aten/loss/losses.h"
#include "ops/support/define.h"

namespace taper::detail {
namespace {

// Checks the scores, and returns them as [batch, classes].
Tensor score_rows(const Tensor& scores) {
  check_rank(scores, 0, 2);
  check_floating(scores);
  check(unsqueeze_if_0d(scores).size(-1) > 0, "shape {} has no classes", scores.shape());
  return atleast_2d(scores);
}

}  // namespace

TAPER_OP(margin_ranking_loss,
         "aten::margin_ranking_loss(Tensor input1, Tensor input2, Tensor target, float margin=0., int "
         "reduction=1) -> Tensor"){
  .tags = Tag::widen_half | Tag::autocast_float,
  .ref =
      [](const Args& a) {
        return apply_reduction(clamp_min(a.target * (a.input2 - a.input1) + a.margin, 0), a.reduction);
      },
};

TAPER_OP(triplet_margin_loss,
         "aten::triplet_margin_loss(Tensor anchor, Tensor positive, Tensor negative, float margin=1., float "
         "p=2., float eps=9.9999999999999995e-07, bool swap=False, int reduction=1) -> Tensor"){
  .tags = Tag::widen_half | Tag::autocast_float,
  .ref =
      [](const Args& a) {
        const auto distance = [&](const Tensor& x, const Tensor& y) {
          return pairwise_distance(x, y, a.p, a.eps);
        };
        Tensor to_negative = distance(a.anchor, a.negative);
        if (a.swap) to_negative = minimum(to_negative, distance(a.positive, a.negative));
        return apply_reduction(clamp_min(distance(a.anchor, a.positive) + a.margin - to_negative, 0),
                               a.reduction);
      },
};

TAPER_OP(cosine_embedding_loss,
         "aten::cosine_embedding_loss(Tensor input1, Tensor input2, Tensor target, float margin=0., int "
         "reduction=1) -> Tensor"){
  .tags = Tag::widen_half | Tag::autocast_float,
  .ref =
      [](const Args& a) {
        const auto squared_norm = [](const Tensor& x) { return sum(square(x), {-1}) + 1e-12; };
        const Tensor cosine =
            sum(a.input1 * a.input2, {-1}) / sqrt(squared_norm(a.input1) * squared_norm(a.input2));
        return apply_reduction(
            where(a.target == 1, 1 - cosine, where(a.target == -1, clamp_min(cosine - a.margin, 0), 0)),
            a.reduction);
      },
};

TAPER_OP(
        hinge_embedding_loss,
        "aten::hinge_embedding_loss(Tensor self, Tensor target, float margin=1., int reduction=1) -> Tensor"){
  .tags = Tag::widen_half | Tag::autocast_float,
  .ref =
      [](const Args& a) {
        return apply_reduction(
            where(a.target != 1, clamp_min(a.margin - a.self, 0), 0) + where(a.target != -1, a.self, 0),
            a.reduction);
      },
};

TAPER_OP(soft_margin_loss, "aten::soft_margin_loss(Tensor self, Tensor target, int reduction=1) -> Tensor"){
  .tags = Tag::widen_half | Tag::autocast_float,
  .ref =
      [](const Args& a) {
        check(a.self.shape() == broadcast_shapes(a.self.shape(), a.target.shape()),
              "a target of shape {} does not match shape {}", a.target.shape(), a.self.shape());
        return apply_reduction(-log_sigmoid(a.self * a.target), a.reduction);
      },
};

TAPER_OP(multi_margin_loss,
         "aten::multi_margin_loss(Tensor self, Tensor target, Scalar p=1, Scalar margin=1, Tensor? "
         "weight=None, int reduction=1) -> Tensor"){
  .tags = Tag::widen_half | Tag::autocast_float,
  .ref =
      [](const Args& a) {
        const Tensor x = score_rows(a.self);
        check(a.target.dtype() == DType::int64 && a.target.dim() <= 1 && a.target.numel() == x.size(0),
              "scores of shape {} need an int64 class for each row, not {} of shape {}", a.self.shape(),
              a.target.dtype(), a.target.shape());
        check(is_constant(a.p, 1) || is_constant(a.p, 2), "p must be 1 or 2, not {}", a.p);
        check(!a.weight.defined() || (a.weight.dim() <= 1 && a.weight.numel() == x.size(1)),
              "there must be a weight for each of the {} classes", x.size(1));
        const Tensor classes = a.target.reshape({size_of(x, 0), 1});
        const Tensor shortfalls = pow(relu(x - x.gather(1, classes) + a.margin), a.p).scatter(1, classes, 0);
        const Tensor losses =
            mean(a.weight.defined() ? shortfalls * take(a.weight, classes) : shortfalls, {1});
        return apply_reduction(a.target.dim() == 0 ? losses.squeeze(0) : losses, a.reduction);
      },
};

// Each row of `target` lists classes, and ends at its first negative entry.
TAPER_OP(multilabel_margin_loss_forward,
         "aten::multilabel_margin_loss_forward(Tensor self, Tensor target, int reduction) -> (Tensor output, "
         "Tensor is_target)"){
  .tags = Tag::widen_half | Tag::autocast_float,
  .ref =
      [](const Args& a) {
        const Tensor x = score_rows(a.self);
        check(a.target.dtype() == DType::int64 &&
                  unsqueeze_if_0d(a.target).shape() == unsqueeze_if_0d(a.self).shape(),
              "scores of shape {} need int64 targets of that shape, not {} of shape {}", a.self.shape(),
              a.target.dtype(), a.target.shape());
        const Tensor classes = a.target.reshape_as(x);
        _assert_async(all((classes >= -1) & (classes < size_of(x, 1))), "a target is out of range");
        // How often each class is listed. Every listed class should beat every other class by a margin of 1.
        const Tensor counts =
            zeros_like(x).scatter_add(1, clamp_min(classes, 0), (cumsum(classes < 0, 1) == 0).to(x.dtype()));
        const Tensor shortfalls =
            relu(1 - x.unsqueeze(2) + x.unsqueeze(1)) * counts.unsqueeze(2) * (counts == 0).unsqueeze(1);
        const Tensor losses = sum(shortfalls, {1, 2}) / size_of(x, 1);
        return std::array{apply_reduction(a.self.dim() < 2 ? losses.squeeze(0) : losses, a.reduction),
                          sign(counts).reshape_as(a.target)};
      },
};

TAPER_OP(multilabel_margin_loss,
         "aten::multilabel_margin_loss(Tensor self, Tensor target, int reduction=1) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref = [](const Args& a) { return multilabel_margin_loss_forward(a.self, a.target, a.reduction)[0]; },
};

}  // namespace taper::detail
