"""Folds a batch norm in eval mode into the convolution or the linear layer before it."""

from __future__ import annotations

import copy
from typing import Any

from ... import _C
from ..._C import Tensor
from .._checks import ArgumentError
from ..parameter import Parameter

__all__ = ["fuse_conv_bn_eval", "fuse_conv_bn_weights", "fuse_linear_bn_eval", "fuse_linear_bn_weights"]


def fuse_conv_bn_weights(
    conv_w: Tensor,
    conv_b: Tensor | None,
    bn_rm: Tensor,
    bn_rv: Tensor,
    bn_eps: float,
    bn_w: Tensor | None,
    bn_b: Tensor | None,
    transpose: bool = False,
) -> tuple[Parameter, Parameter]:
    weight, bias = _C._nn.fold_batch_norm(
        conv_w, conv_b, bn_rm, bn_rv, bn_eps, bn_w, bn_b, 1 if transpose else 0
    )
    return Parameter(weight, conv_w.requires_grad), Parameter(
        bias, conv_b is not None and conv_b.requires_grad
    )


def fuse_linear_bn_weights(
    linear_w: Tensor,
    linear_b: Tensor | None,
    bn_rm: Tensor,
    bn_rv: Tensor,
    bn_eps: float,
    bn_w: Tensor | None,
    bn_b: Tensor | None,
) -> tuple[Parameter, Parameter]:
    return fuse_conv_bn_weights(linear_w, linear_b, bn_rm, bn_rv, bn_eps, bn_w, bn_b)


def fuse_conv_bn_eval(conv: Any, bn: Any, transpose: bool = False) -> Any:
    """Returns a copy of `conv` that computes `bn(conv(x))`. Pass `transpose` for a transposed convolution."""
    if conv.training or bn.training or bn.running_mean is None:
        raise ArgumentError("both layers must be in eval mode, and the batch norm must track its statistics")
    if bool(transpose) != getattr(conv, "transposed", bool(transpose)):
        raise ArgumentError(f"transpose must be {conv.transposed} for a {type(conv).__name__}")
    fused = copy.deepcopy(conv)
    fused.weight, fused.bias = fuse_conv_bn_weights(
        conv.weight, conv.bias, bn.running_mean, bn.running_var, bn.eps, bn.weight, bn.bias, transpose
    )
    return fused


def fuse_linear_bn_eval(linear: Any, bn: Any) -> Any:
    """Returns a copy of `linear` that computes `bn(linear(x))`."""
    return fuse_conv_bn_eval(linear, bn)
