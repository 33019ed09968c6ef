"""Normalization functions."""

from __future__ import annotations

from typing import Any

from ..._C import Tensor
from ...ops import aten
from .._checks import ArgumentError

__all__ = ["batch_norm", "instance_norm", "local_response_norm", "normalize"]


def normalize(
    input: Tensor, p: Any = 2.0, dim: Any = 1, eps: float = 1e-12, out: Tensor | None = None
) -> Tensor:
    length = input.norm(p, dim, True).clamp_min(eps)
    return input / length if out is None else aten.div(input, length, out=out)


def _check_several_values(input: Tensor, groups: int) -> None:
    """Refuses an input with only one value for each of its `groups` sets of statistics."""
    if input.numel() == groups > 0:
        raise ArgumentError(
            f"a norm needs more than one value for each channel in training, but the shape is {input.shape}"
        )


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    use_input_stats: bool | None = None,
) -> Tensor:
    training = training if use_input_stats is None else use_input_stats
    if training and input.ndim > 1:
        _check_several_values(input, input.size(1))
    return aten.batch_norm(input, weight, bias, running_mean, running_var, training, momentum, eps, False)


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    training: bool | None = None,
) -> Tensor:
    from_input = use_input_stats if training is None else training
    if from_input:
        _check_several_values(input, input.size(0) * input.size(1))
    return aten.instance_norm(
        input, weight, bias, running_mean, running_var, from_input, momentum, eps, False
    )


def local_response_norm(
    input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Tensor:
    if input.ndim < 3:
        raise ArgumentError(f"the input needs a batch, channels and a length, but has shape {input.shape}")
    if input.numel() == 0:
        return input
    squares = aten.pad(input.square().flatten(2), [0, 0, size // 2, (size - 1) // 2])
    means = aten.avg_pool2d(squares.unsqueeze(1), [size, 1], 1).reshape(input.shape)
    return input / (means * alpha + k) ** beta
