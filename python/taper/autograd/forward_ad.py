"""Forward-mode differentiation with dual tensors, each of which carries a tangent."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

from .. import _C
from .._C import Tensor

__all__ = [
    "UnpackedDualTensor",
    "dual_level",
    "enter_dual_level",
    "exit_dual_level",
    "make_dual",
    "unpack_dual",
]


class UnpackedDualTensor(NamedTuple):
    """The two parts of a dual tensor. The tangent is None if the tensor has none."""

    primal: Tensor
    tangent: Tensor | None


def _check_level(level: int | None) -> None:
    if level not in (None, 0):
        raise _C.Error(f"the only dual level is 0, not {level}. Use func.jvp to nest forward mode")


def enter_dual_level() -> int:
    """Begins forward mode on this thread, and returns the number of the level."""
    _C._enter_dual_level()
    return 0


def exit_dual_level(*, level: int | None = None) -> None:
    """Ends forward mode. The dual tensors become ordinary tensors."""
    _check_level(level)
    _C._exit_dual_level()


def make_dual(tensor: Tensor, tangent: Tensor, *, level: int | None = None) -> Tensor:
    """Returns a view of `tensor` that carries `tangent` through the operators that it is given to."""
    _check_level(level)
    return _C._make_dual(tensor, tangent)


def unpack_dual(tensor: Tensor, *, level: int | None = None) -> UnpackedDualTensor:
    """Returns a view of `tensor` without its tangent, and the tangent."""
    _check_level(level)
    return UnpackedDualTensor(*_C._unpack_dual(tensor))


class dual_level(contextlib.ContextDecorator):
    """Runs a `with` block, or each call of a function that it decorates, in forward mode."""

    def __enter__(self) -> int:
        return enter_dual_level()

    def __exit__(self, *exception: object) -> None:
        exit_dual_level()
