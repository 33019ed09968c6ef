"""Helpers that distributions share, and that users' own distributions may import."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from .._C import Size, Tensor
from .._limits import finfo
from ..autograd import enable_grad
from ..ops import _built_in, aten

__all__ = [
    "broadcast_all",
    "clamp_probs",
    "lazy_property",
    "logits_to_probs",
    "probs_to_logits",
    "tril_matrix_to_vec",
    "vec_to_tril_matrix",
]

euler_constant = 0.5772156649015329
# Taper's own operators, among which are the log-densities.
_kernels = _built_in["taper"]
_limits_of = functools.cache(finfo)


def broadcast_all(*values: Any) -> tuple[Tensor, ...]:
    """Broadcasts tensors and numbers to one shape.

    A number takes the dtype and device of the first tensor.
    """
    like = None
    need_work = False
    for value in values:
        if not isinstance(value, Tensor):
            need_work = True
        elif like is None:
            like = value
        elif value.shape != like.shape:
            need_work = True
    return (
        tuple(aten.broadcast_tensors([_as_tensor(value, like) for value in values])) if need_work else values
    )


def _as_tensor(value: Any, like: Tensor | None) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if not isinstance(value, (int, float)):
        if hasattr(value, "__len__") or not hasattr(value, "__float__"):
            raise ValueError(f"a distribution takes tensors and numbers, not a {type(value).__name__}")
        value = float(value)
    if like is None:
        return aten.full((), float(value))
    # A fraction beside a tensor of integers must not be cut off.
    if value % 1 and not like.dtype.is_floating_point:
        return aten.full((), value, device=like.device)
    return like.new_full((), value)


def _broadcast_shapes(*shapes: Sequence[int]) -> Size:
    result: list[int] = []
    for shape in shapes:
        result = [1] * (len(shape) - len(result)) + result
        for dim in range(-len(shape), 0):
            if result[dim] == 1:
                result[dim] = shape[dim]
            elif shape[dim] not in (1, result[dim]):
                raise RuntimeError(f"the shapes {[tuple(s) for s in shapes]} cannot be broadcast together")
    return Size(result)


def _standard_normal(shape: Sequence[int], dtype: Any, device: Any) -> Tensor:
    return aten.randn(shape, dtype=dtype, device=device)


def _sum_rightmost(value: Tensor, dim: int) -> Tensor:
    """Sums over the last `dim` dimensions."""
    return value.sum(tuple(range(-dim, 0))) if dim else value


def _diagonal(matrices: Tensor) -> Tensor:
    return matrices.diagonal(0, -2, -1)


def _identity_like(matrices: Tensor) -> Tensor:
    return aten.eye(matrices.shape[-1], dtype=matrices.dtype, device=matrices.device)


def _log_beta(a: Tensor, b: Tensor) -> Tensor:
    return a.lgamma() + b.lgamma() - (a + b).lgamma()


def _softplus(x: Tensor) -> Tensor:
    """log(1 + exp(x)), with no threshold above which it is taken to be x."""
    return -aten.log_sigmoid(-x)


def logits_to_probs(logits: Tensor, is_binary: bool = False) -> Tensor:
    return logits.sigmoid() if is_binary else logits.softmax(-1)


def clamp_probs(probs: Tensor) -> Tensor:
    """Keeps probabilities one epsilon of their dtype away from 0 and 1."""
    eps = _limits_of(probs.dtype).eps
    return probs.clamp(eps, 1 - eps)


def probs_to_logits(probs: Tensor, is_binary: bool = False) -> Tensor:
    inside = clamp_probs(probs)
    return inside.log() - (-inside).log1p() if is_binary else inside.log()


class lazy_property:
    """A property that is computed on first use, and then kept. It is recorded even under `no_grad`."""

    def __init__(self, wrapped: Callable[[Any], Any]) -> None:
        self.wrapped = wrapped
        self.__doc__ = wrapped.__doc__
        self.__name__ = wrapped.__name__

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if instance is None:
            return self
        with enable_grad():
            value = vars(instance)[self.__name__] = self.wrapped(instance)
        return value


def _lower_places(size: int, diag: int, device: Any) -> Tensor:
    """Returns the flat indices of a matrix's elements on and below a diagonal, row by row."""
    rows, columns = aten.tril_indices(size, size, diag, device=device)
    return rows * size + columns


def tril_matrix_to_vec(mat: Tensor, diag: int = 0) -> Tensor:
    size = mat.shape[-1]
    if not -size <= diag < size:
        raise ValueError(f"a matrix of size {size} has no diagonal {diag}")
    return mat.flatten(-2).index_select(-1, _lower_places(size, diag, mat.device))


def vec_to_tril_matrix(vec: Tensor, diag: int = 0) -> Tensor:
    size = _triangle_size(vec.shape[-1], diag)
    flat = vec.new_zeros((*vec.shape[:-1], size * size))
    return flat.index_copy(-1, _lower_places(size, diag, vec.device), vec).unflatten(-1, (size, size))


def _triangle_size(count: int, diag: int) -> int:
    """Returns the size of the matrix that has `count` elements on and below a diagonal."""
    # Above the main diagonal, the triangle loses a corner to the matrix's edge at the top and at the right.
    whole = count + max(diag, 0) * (diag + 1)
    side = math.isqrt(2 * whole)
    size = side - diag
    if side * (side + 1) != 2 * whole or size <= diag:
        raise ValueError(f"no square matrix has {count} elements on and below its diagonal {diag}")
    return size
