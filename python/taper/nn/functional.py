"""The layers as functions, with PyTorch's arguments. Most are operators as they stand."""

from __future__ import annotations

import math as _math
from collections.abc import Callable as _Callable
from typing import Any as _Any

from .._C import Tensor as _Tensor
from ..ops import aten as _aten

linear, bilinear = _aten.linear, _aten.bilinear
conv1d, conv2d, conv3d = _aten.conv1d, _aten.conv2d, _aten.conv3d
conv_transpose1d, conv_transpose2d = _aten.conv_transpose1d, _aten.conv_transpose2d
conv_transpose3d = _aten.conv_transpose3d
gelu, glu, prelu, softplus, threshold = _aten.gelu, _aten.glu, _aten.prelu, _aten.softplus, _aten.threshold
sigmoid, logsigmoid, tanh = _aten.sigmoid, _aten.log_sigmoid, _aten.tanh
hardshrink, softshrink = _aten.hardshrink, _aten.softshrink
layer_norm, group_norm, rms_norm = _aten.layer_norm, _aten.group_norm, _aten.rms_norm
adaptive_avg_pool1d, adaptive_avg_pool2d = _aten.adaptive_avg_pool1d, _aten.adaptive_avg_pool2d
adaptive_avg_pool3d = _aten.adaptive_avg_pool3d
pixel_shuffle, pixel_unshuffle, channel_shuffle = (
    _aten.pixel_shuffle,
    _aten.pixel_unshuffle,
    _aten.channel_shuffle,
)
pad, one_hot, scaled_dot_product_attention = _aten.pad, _aten.one_hot, _aten.scaled_dot_product_attention
cosine_similarity, pairwise_distance, pdist = _aten.cosine_similarity, _aten.pairwise_distance, _aten.pdist

_Function = _Callable[..., _Any]


def _activation(name: str, arguments: int = 0) -> _Function:
    """`inplace` comes after that many other arguments."""
    plain, writing = getattr(_aten, name), getattr(_aten, f"{name}_")

    def function(input: _Tensor, *args: _Any, inplace: bool = False, **kwargs: _Any) -> _Tensor:
        return (writing if inplace or any(args[arguments:]) else plain)(input, *args[:arguments], **kwargs)

    return function


relu, relu6, selu, silu, mish = map(_activation, ("relu", "relu6", "selu", "silu", "mish"))
hardsigmoid, hardswish, hardtanh = (
    _activation("hardsigmoid"),
    _activation("hardswish"),
    _activation("hardtanh", 2),
)
rrelu = _activation("rrelu", 3)
leaky_relu, elu, celu = (_activation(name, 1) for name in ("leaky_relu", "elu", "celu"))


def softmax(input: _Tensor, dim: int, *, dtype: _Any = None) -> _Tensor:
    return _aten.softmax(input, dim, dtype)


def log_softmax(input: _Tensor, dim: int, *, dtype: _Any = None) -> _Tensor:
    return _aten.log_softmax(input, dim, dtype)


def normalize(input: _Tensor, p: float = 2.0, dim: _Any = 1, eps: float = 1e-12) -> _Tensor:
    return input / _aten.linalg_vector_norm(input, p, dim, True).clamp_min(eps)


def _dropout(name: str, default: bool) -> _Function:
    def function(input: _Tensor, p: float = 0.5, training: bool = default, inplace: bool = False) -> _Tensor:
        result = getattr(_aten, name)(input, p, training)
        return input.copy_(result) if inplace and result is not input else result

    return function


dropout, alpha_dropout = _dropout("dropout", True), _dropout("alpha_dropout", False)
feature_alpha_dropout = _dropout("feature_alpha_dropout", False)
dropout1d = dropout2d = dropout3d = _dropout("feature_dropout", True)


def _max_pool(name: str) -> _Function:
    def function(
        input: _Tensor,
        kernel_size: _Any,
        stride: _Any = None,
        padding: _Any = 0,
        dilation: _Any = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> _Any:
        pool = getattr(_aten, f"{name}_with_indices" if return_indices else name)
        return pool(input, kernel_size, () if stride is None else stride, padding, dilation, ceil_mode)

    return function


def _avg_pool(name: str) -> _Function:
    def function(input: _Tensor, kernel_size: _Any, stride: _Any = None, *args: _Any, **kwargs: _Any) -> _Any:
        return getattr(_aten, name)(input, kernel_size, () if stride is None else stride, *args, **kwargs)

    return function


def _adaptive_max_pool(name: str) -> _Function:
    def function(input: _Tensor, output_size: _Any, return_indices: bool = False) -> _Any:
        both = getattr(_aten, name)(input, output_size)
        return both if return_indices else both[0]

    return function


max_pool1d, max_pool2d, max_pool3d = (_max_pool(f"max_pool{n}d") for n in (1, 2, 3))
avg_pool1d, avg_pool2d, avg_pool3d = (_avg_pool(f"avg_pool{n}d") for n in (1, 2, 3))
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = (
    _adaptive_max_pool(f"adaptive_max_pool{n}d") for n in (1, 2, 3)
)


def embedding(
    input: _Tensor, weight: _Tensor, padding_idx: int | None = None, *, scale_grad_by_freq: bool = False
) -> _Tensor:
    return _aten.embedding(
        weight, input, -1 if padding_idx is None else range(len(weight))[padding_idx], scale_grad_by_freq
    )


def _channel_norm(name: str, default: bool) -> _Function:
    def function(
        input: _Tensor,
        running_mean: _Any = None,
        running_var: _Any = None,
        weight: _Any = None,
        bias: _Any = None,
        training: bool = default,
        momentum: float = 0.1,
        eps: float = 1e-5,
        *,
        use_input_stats: bool | None = None,
    ) -> _Tensor:
        training = training if use_input_stats is None else use_input_stats
        return getattr(_aten, name)(
            input, weight, bias, running_mean, running_var, training, momentum, eps, False
        )

    return function


batch_norm, instance_norm = _channel_norm("batch_norm", False), _channel_norm("instance_norm", True)


def _choice(what: str, given: str, *choices: str) -> int:
    if given not in choices:
        raise ValueError(f"the {what} must be one of {', '.join(choices)}, not {given!r}")
    return choices.index(given)


def interpolate(
    input: _Tensor,
    size: _Any = None,
    scale_factor: _Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> _Tensor:
    _choice("mode", mode, "nearest", "nearest-exact", "linear", "bilinear", "trilinear", "bicubic", "area")
    if (size is None) == (scale_factor is None):
        raise ValueError("give either a size or a scale_factor")
    dims = input.ndim - 2
    size, scales = (
        v if v is None or isinstance(v, (list, tuple)) else [v] * dims for v in (size, scale_factor)
    )
    if scales is not None and (recompute_scale_factor or mode == "area"):
        size, scales = [_math.floor(n * scale) for n, scale in zip(input.shape[2:], scales)], None
    name = {"area": "adaptive_avg_pool", "nearest-exact": "_upsample_nearest_exact"}.get(
        mode, f"upsample_{mode}"
    )
    function = getattr(_aten, f"_{name}{dims}d_aa" if antialias else f"{name}{dims}d", None)
    if function is None:
        raise ValueError(
            f"the mode {mode!r}{' with antialias' * antialias} cannot resize a tensor of shape {input.shape}"
        )
    if mode == "area":
        return function(input, size)
    return function.vec(input, size, *([] if "nearest" in mode else [bool(align_corners)]), scales)


def grid_sample(
    input: _Tensor,
    grid: _Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> _Tensor:
    how = _choice("mode", mode, "bilinear", "nearest", "bicubic")
    outside = _choice("padding mode", padding_mode, "zeros", "border", "reflection")
    return _aten.grid_sampler(input, grid, how, outside, bool(align_corners))


def affine_grid(theta: _Tensor, size: _Any, align_corners: bool | None = None) -> _Tensor:
    return _aten.affine_grid_generator(theta, size, bool(align_corners))


def unfold(
    input: _Tensor, kernel_size: _Any, dilation: _Any = 1, padding: _Any = 0, stride: _Any = 1
) -> _Tensor:
    return _aten.im2col(input, kernel_size, dilation, padding, stride)


def fold(
    input: _Tensor,
    output_size: _Any,
    kernel_size: _Any,
    dilation: _Any = 1,
    padding: _Any = 0,
    stride: _Any = 1,
) -> _Tensor:
    return _aten.col2im(input, output_size, kernel_size, dilation, padding, stride)


def _loss(operator: _Function, by_place: int) -> _Function:
    """Only the arguments that come before `reduction` in the operator's schema may be given by place."""

    def function(*args: _Any, reduction: str = "mean", **kwargs: _Any) -> _Tensor:
        if len(args) > by_place:
            raise TypeError(f"give all but the first {by_place} arguments by name")
        return operator(*args, reduction=_choice("reduction", reduction, "none", "mean", "sum"), **kwargs)

    return function


mse_loss, l1_loss = _loss(_aten.mse_loss, 2), _loss(_aten.l1_loss, 2)
smooth_l1_loss, huber_loss = _loss(_aten.smooth_l1_loss, 2), _loss(_aten.huber_loss, 2)
cross_entropy, nll_loss = _loss(_aten.cross_entropy_loss, 3), _loss(_aten.nll_loss_nd, 3)
binary_cross_entropy = _loss(_aten.binary_cross_entropy, 3)
binary_cross_entropy_with_logits = _loss(_aten.binary_cross_entropy_with_logits, 3)
margin_ranking_loss, cosine_embedding_loss = (
    _loss(_aten.margin_ranking_loss, 4),
    _loss(_aten.cosine_embedding_loss, 4),
)
triplet_margin_loss, hinge_embedding_loss = (
    _loss(_aten.triplet_margin_loss, 7),
    _loss(_aten.hinge_embedding_loss, 3),
)
soft_margin_loss, multi_margin_loss = _loss(_aten.soft_margin_loss, 2), _loss(_aten.multi_margin_loss, 5)
multilabel_margin_loss, ctc_loss = _loss(_aten.multilabel_margin_loss, 2), _loss(_aten.ctc_loss, 5)


def poisson_nll_loss(
    input: _Tensor,
    target: _Tensor,
    log_input: bool = True,
    full: bool = False,
    *,
    eps: float = 1e-8,
    reduction: str = "mean",
) -> _Tensor:
    return _aten.poisson_nll_loss(
        input, target, log_input, full, eps, _choice("reduction", reduction, "none", "mean", "sum")
    )


def kl_div(input: _Tensor, target: _Tensor, *, reduction: str = "mean", log_target: bool = False) -> _Tensor:
    code = _choice("reduction", reduction, "none", "mean", "sum", "batchmean")
    loss = _aten.kl_div(input, target, min(code, 2), log_target=log_target)
    return loss / len(input) if reduction == "batchmean" and input.ndim > 0 else loss
