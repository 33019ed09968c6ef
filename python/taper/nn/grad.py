"""The gradients of convolutions as functions, for a hand-written `backward`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .._C import Tensor
from ..ops import aten
from ._checks import repeated

__all__ = ["conv1d_input", "conv1d_weight", "conv2d_input", "conv2d_weight", "conv3d_input", "conv3d_weight"]


def _gradient(
    index: int, grad_output: Tensor, operands: list[Any], window: tuple[Any, ...], groups: int
) -> Tensor:
    """Returns the gradient of operand 0, the input, or 1, the weight. That operand is given as its shape."""
    dims = grad_output.ndim - 2
    operands[index] = grad_output.new_zeros(()).expand(operands[index])
    stride, padding, dilation = (repeated(value, dims) for value in window)
    wanted = [index == 0, index == 1, False]
    return aten.convolution_backward(
        grad_output, *operands, None, stride, padding, dilation, False, [0] * dims, groups, wanted
    )[index]


def _conv_input(
    input_size: Sequence[int],
    weight: Tensor,
    grad_output: Tensor,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    return _gradient(0, grad_output, [input_size, weight], (stride, padding, dilation), groups)


def _conv_weight(
    input: Tensor,
    weight_size: Sequence[int],
    grad_output: Tensor,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    return _gradient(1, grad_output, [input, weight_size], (stride, padding, dilation), groups)


conv1d_input = conv2d_input = conv3d_input = _conv_input
conv1d_weight = conv2d_weight = conv3d_weight = _conv_weight
