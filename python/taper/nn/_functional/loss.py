"""Loss functions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ..._C import Tensor
from ...ops import aten
from .._checks import ArgumentError, choice, reduction_of

__all__ = [
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "cosine_embedding_loss",
    "cross_entropy",
    "ctc_loss",
    "gaussian_nll_loss",
    "hinge_embedding_loss",
    "huber_loss",
    "kl_div",
    "l1_loss",
    "margin_ranking_loss",
    "mse_loss",
    "multi_margin_loss",
    "multilabel_margin_loss",
    "multilabel_soft_margin_loss",
    "nll_loss",
    "poisson_nll_loss",
    "smooth_l1_loss",
    "soft_margin_loss",
    "triplet_margin_loss",
    "triplet_margin_with_distance_loss",
]


def _reduction_code(reduction: str, size_average: bool | None = None, reduce: bool | None = None) -> int:
    """Returns the number by which operators take a reduction: 0 for "none", 1 for "mean" and 2 for "sum"."""
    return choice("reduction", reduction_of(size_average, reduce, reduction), "none", "mean", "sum")


def _reduced(losses: Tensor, code: int) -> Tensor:
    if code == 0:
        return losses
    return losses.mean() if code == 1 else losses.sum()


def _weighted(losses: Tensor, weight: Tensor) -> Tensor:
    if weight.shape != losses.shape:
        raise ArgumentError(f"the weight must have shape {losses.shape}, not {weight.shape}")
    return losses * weight


def _weighted_mean(losses: Tensor, weight: Tensor, code: int) -> Tensor:
    losses = _weighted(losses, weight)
    return losses.sum() / weight.sum() if code == 1 else _reduced(losses, code)


def _check_same_shape(input: Tensor, target: Tensor) -> None:
    if input.shape != target.shape:
        raise ArgumentError(f"the target must have the input's shape, {input.shape}, not {target.shape}")


def mse_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    if weight is None:
        return aten.mse_loss(input, target, _reduction_code(reduction, size_average, reduce))
    return _weighted_mean(
        aten.mse_loss(input, target, 0), weight, _reduction_code(reduction, size_average, reduce)
    )


def l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    if weight is None:
        return aten.l1_loss(input, target, _reduction_code(reduction, size_average, reduce))
    return _weighted_mean(
        aten.l1_loss(input, target, 0), weight, _reduction_code(reduction, size_average, reduce)
    )


def smooth_l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> Tensor:
    code = _reduction_code(reduction, size_average, reduce)
    return aten.l1_loss(input, target, code) if beta == 0 else aten.smooth_l1_loss(input, target, code, beta)


def huber_loss(
    input: Tensor, target: Tensor, reduction: str = "mean", delta: float = 1.0, weight: Tensor | None = None
) -> Tensor:
    if weight is None:
        return aten.huber_loss(input, target, _reduction_code(reduction), delta)
    return _reduced(_weighted(aten.huber_loss(input, target, 0, delta), weight), _reduction_code(reduction))


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    return aten.cross_entropy_loss(
        input, target, weight, _reduction_code(reduction, size_average, reduce), ignore_index, label_smoothing
    )


def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    return aten.nll_loss_nd(
        input, target, weight, _reduction_code(reduction, size_average, reduce), ignore_index
    )


def binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    _check_same_shape(input, target)
    return aten.binary_cross_entropy(input, target, weight, _reduction_code(reduction, size_average, reduce))


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    _check_same_shape(input, target)
    return aten.binary_cross_entropy_with_logits(
        input, target, weight, pos_weight, _reduction_code(reduction, size_average, reduce)
    )


def kl_div(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Tensor:
    reduction = reduction_of(size_average, reduce, reduction)
    code = choice("reduction", reduction, "none", "mean", "sum", "batchmean")
    # "batchmean" is the sum, divided by the size of the batch.
    loss = aten.kl_div(input, target, min(code, 2), log_target=log_target)
    return loss / len(input) if reduction == "batchmean" and input.ndim > 0 else loss


def poisson_nll_loss(
    input: Tensor,
    target: Tensor,
    log_input: bool = True,
    full: bool = False,
    size_average: bool | None = None,
    eps: float = 1e-8,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    return aten.poisson_nll_loss(
        input, target, log_input, full, eps, _reduction_code(reduction, size_average, reduce)
    )


def gaussian_nll_loss(
    input: Tensor,
    target: Tensor,
    var: Tensor | float,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Tensor:
    variance = var if isinstance(var, Tensor) else aten.full_like(input, var)
    if (variance < 0).any():
        raise ArgumentError("a variance is negative")
    if variance.shape != input.shape and variance.shape == input.shape[:-1]:
        variance = variance.unsqueeze(-1)
    if variance.ndim != input.ndim or any(n not in (1, m) for n, m in zip(variance.shape, input.shape)):
        raise ArgumentError(f"variances of shape {variance.shape} do not fit an input of shape {input.shape}")
    # Clamping through detach() changes the values, but lets the gradient pass as if nothing were clamped.
    variance = variance.clone()
    variance.detach().clamp_(min=eps)
    losses = (variance.log() + (input - target) ** 2 / variance) / 2
    if full:
        losses = losses + math.log(2 * math.pi) / 2
    return _reduced(losses, _reduction_code(reduction))


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    lengths = [
        n.reshape(-1).tolist() if isinstance(n, Tensor) else n for n in (input_lengths, target_lengths)
    ]
    return aten.ctc_loss(log_probs, targets, *lengths, blank, _reduction_code(reduction), zero_infinity)


def margin_ranking_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    return aten.margin_ranking_loss(
        input1, input2, target, margin, _reduction_code(reduction, size_average, reduce)
    )


def cosine_embedding_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    return aten.cosine_embedding_loss(
        input1, input2, target, margin, _reduction_code(reduction, size_average, reduce)
    )


def hinge_embedding_loss(
    input: Tensor,
    target: Tensor,
    margin: float = 1.0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    return aten.hinge_embedding_loss(input, target, margin, _reduction_code(reduction, size_average, reduce))


def soft_margin_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    return aten.soft_margin_loss(input, target, _reduction_code(reduction, size_average, reduce))


def multi_margin_loss(
    input: Tensor,
    target: Tensor,
    p: int = 1,
    margin: float = 1.0,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    return aten.multi_margin_loss(
        input, target, p, margin, weight, _reduction_code(reduction, size_average, reduce)
    )


def multilabel_margin_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    return aten.multilabel_margin_loss(input, target, _reduction_code(reduction, size_average, reduce))


def multilabel_soft_margin_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    losses = (target - 1) * aten.log_sigmoid(-input) - target * aten.log_sigmoid(input)
    if weight is not None:
        losses = losses * weight
    return _reduced(losses.mean(input.ndim - 1), _reduction_code(reduction, size_average, reduce))


def _check_margin(margin: float) -> None:
    if margin <= 0:
        raise ArgumentError(f"the margin must be positive, not {margin}")


def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    _check_margin(margin)
    return aten.triplet_margin_loss(
        anchor, positive, negative, margin, p, eps, swap, _reduction_code(reduction, size_average, reduce)
    )


def triplet_margin_with_distance_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    *,
    distance_function: Callable[[Tensor, Tensor], Tensor] | None = None,
    margin: float = 1.0,
    swap: bool = False,
    reduction: str = "mean",
) -> Tensor:
    _check_margin(margin)
    distance = aten.pairwise_distance if distance_function is None else distance_function
    near = distance(anchor, positive)
    far = distance(anchor, negative)
    if swap:
        far = far.minimum(distance(positive, negative))
    return _reduced((margin + near - far).clamp_min(0), _reduction_code(reduction))
