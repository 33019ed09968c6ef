"""Gradient clipping."""

from collections.abc import Iterable

from ... import _C
from ..._C import Tensor
from ...autograd import _as_list

__all__ = ["clip_grad_norm", "clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_", "get_total_norm"]


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scales the gradients so that their joint norm is at most `max_norm`, and returns what it was."""
    return _C._clip_grad_norm(_as_list(parameters), float(max_norm), float(norm_type), error_if_nonfinite)


def clip_grad_value_(
    parameters: Tensor | Iterable[Tensor], clip_value: float, foreach: bool | None = None
) -> None:
    _C._clip_grad_value(_as_list(parameters), float(clip_value))


def get_total_norm(
    tensors: Tensor | Iterable[Tensor],
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Returns the norm of all elements of the tensors together."""
    return _C._nn.get_total_norm(_as_list(tensors), float(norm_type), bool(error_if_nonfinite))


def clip_grads_with_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, total_norm: Tensor, foreach: bool | None = None
) -> None:
    """Scales the gradients, whose joint norm is `total_norm`, so that it is at most `max_norm`."""
    _C._nn.clip_grads_with_norm_(_as_list(parameters), float(max_norm), total_norm)


clip_grad_norm = clip_grad_norm_  # The older spelling.
