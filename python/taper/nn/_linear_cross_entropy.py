"""A linear layer and its cross-entropy in one call, which need not hold all the logits at once."""

from __future__ import annotations

import math
import re
import warnings
from dataclasses import dataclass

from .. import _C
from .._C import Tensor
from ..ops import aten
from ._checks import ArgumentError, choice
from ._functional.loss import cross_entropy

_chunked = _C.functions["torch_nn::_linear_cross_entropy_batch_chunked"]
_chunked_rows = _C.functions["torch_nn::_linear_cross_entropy_batch_chunked_no_reduction"]


@dataclass(frozen=True)
class LinearCrossEntropyOptions:
    """Makes `linear_cross_entropy` hold only some of the logits at a time.

    As many logits are held as `batch_chunk_size` rows have, but those of 512 classes at least. Without that
    number, `chunking_method` chooses it: "aspect_ratio" makes the logits about as large as the input,
    "aspect_ratio:N" N times smaller, "auto" half as large, and None holds them all.

    Sums over the classes are in float32 at least, and a second backward pass always works. So every value of
    `acc_policy`, `acc_dtype` and `allow_retain_graph` gives the same result.
    """

    allow_retain_graph: bool = False
    batch_chunk_size: int | None = None
    chunking_method: str | None = "auto"
    acc_policy: str = "auto"
    acc_dtype: _C.dtype | None = None

    def __post_init__(self) -> None:
        choice("acc_policy", self.acc_policy, "auto", "accurate", "balanced", "compact")
        method, size = self.chunking_method, self.batch_chunk_size
        if method is not None and not re.fullmatch(r"auto|aspect_ratio(:0*[1-9][0-9]*)?", method):
            raise ArgumentError(
                f"chunking_method must be 'auto', 'aspect_ratio', 'aspect_ratio:N' or None, not {method!r}"
            )
        if size is not None and not (isinstance(size, int) and size > 0):
            raise ArgumentError(f"batch_chunk_size must be a positive integer or None, not {size!r}")
        if self.acc_dtype is not None and not self.acc_dtype.is_floating_point:
            raise ArgumentError(f"acc_dtype must be a floating-point type or None, not {self.acc_dtype}")


def _rows_in_chunk(options: LinearCrossEntropyOptions, rows: int, features: int, classes: int) -> int:
    method, size = options.chunking_method, options.batch_chunk_size
    if method is None or (method == "auto" and size is not None):
        return size or max(rows, 1)
    divisor = 2 if method == "auto" else int(method.partition(":")[2] or 1)
    as_large_as_input = max(math.ceil(rows / math.ceil(max(classes, 1) / max(features, 1))), 1)
    chosen = max((1 << (as_large_as_input - 1).bit_length()) // divisor, 1)
    if size is not None and size != chosen:
        raise ArgumentError(
            f"batch_chunk_size is {size}, but the method {method!r} chooses {chosen}. Give only one"
        )
    return chosen


def _obstacle_to_chunks(linear_weight: Tensor, target: Tensor, label_smoothing: float) -> str | None:
    if linear_weight.dim() > 2:
        return "a weight of more than two dimensions"
    if target.is_floating_point():
        return "probabilities as the target"
    if target.dtype != _C.dtype.int64:
        return f"a target of {target.dtype}"
    return "label smoothing" if label_smoothing != 0 else None


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: LinearCrossEntropyOptions | None = None,
) -> Tensor:
    """Returns `cross_entropy(linear(input, linear_weight, linear_bias), target, ...)`.

    With `options`, it holds only some of the logits at a time, and the backward pass computes them again.
    """
    choice("reduction", reduction, "none", "mean", "sum")
    if not linear_weight.is_floating_point():
        raise ArgumentError(
            f"the weight must hold floats, not {linear_weight.dtype}. For a quantized program, use "
            "taper.lora.with_cross_entropy"
        )
    if (
        input.dim() not in (1, 2)
        or linear_weight.dim() < 2
        or (input.dim(), linear_weight.dim() > 2) == (1, True)
    ):
        raise ArgumentError(
            "expected an input of [rows, features] and a weight of [classes, ..., features], or an input of "
            f"[features] and a matrix, not {list(input.shape)} and {list(linear_weight.shape)}"
        )
    outputs = linear_weight.shape[:-1]
    if linear_bias is not None and linear_bias.shape != outputs:
        raise ArgumentError(f"the bias must have shape {list(outputs)}, not {list(linear_bias.shape)}")
    if ignore_index is not None and target.is_floating_point():
        raise ArgumentError("ignore_index needs class indices as the target, not probabilities")
    ignored = -100 if ignore_index is None else ignore_index

    obstacle = _obstacle_to_chunks(linear_weight, target, label_smoothing)
    if options is not None and obstacle is not None:
        warnings.warn(
            f"linear_cross_entropy has no chunks with {obstacle}, and holds all logits", stacklevel=2
        )
    if options is None or obstacle is not None:
        bias = None if linear_bias is None else linear_bias.flatten()
        logits = aten.linear(input, linear_weight.flatten(0, -2), bias).unflatten(-1, outputs)
        return cross_entropy(
            logits, target, weight, ignore_index=ignored, reduction=reduction, label_smoothing=label_smoothing
        )

    rows, targets = (input, target) if input.dim() == 2 else (input.unsqueeze(0), target.reshape(1))
    chunk = _rows_in_chunk(options, rows.shape[0], rows.shape[1], outputs[0])
    tensors = (rows, linear_weight, targets, linear_bias, weight)
    settings = (chunk, options.acc_policy, input.dtype)
    if reduction == "none":
        return _chunked_rows(*tensors, ignored, *settings).view(input.shape[:-1])
    # The operator is asked for no gradient, as autograd gives them.
    return _chunked(*tensors, reduction, ignored, 0.0, *settings, True, False, False, False)[0]
