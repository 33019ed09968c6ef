"""What a model calls so that PyTorch can export its branches, loops and checks.

Taper runs Python as it is written, so sizes are plain numbers and these functions act at once.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from . import _C

__all__ = [
    "cond",
    "sym_float",
    "sym_int",
    "sym_ite",
    "sym_max",
    "sym_min",
    "sym_not",
    "sym_sqrt",
    "sym_sum",
    "while_loop",
]

_T = TypeVar("_T")


def cond(
    pred: Any, true_fn: Callable[..., _T], false_fn: Callable[..., _T], operands: Sequence[Any] = ()
) -> _T:
    return true_fn(*operands) if pred else false_fn(*operands)


def while_loop(
    cond_fn: Callable[..., Any], body_fn: Callable[..., Sequence[Any]], carried_inputs: Sequence[Any]
) -> Sequence[Any]:
    carried = carried_inputs
    while cond_fn(*carried):
        carried = body_fn(*carried)
        if not isinstance(carried, (tuple, list)) or len(carried) != len(carried_inputs):
            raise _C.Error(f"the body must return a tuple of {len(carried_inputs)} values, as it was given")
    return carried


def _assert(condition: Any, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def _check(cond: bool, message: Callable[[], str] | None = None) -> None:
    if not cond:
        raise _C.Error(message() if message else "a condition that was passed to _check is false")


def sym_float(a: Any) -> float:
    return float(a)


def sym_int(a: Any) -> int:
    return int(a)


def sym_ite(b: bool, t: _T, f: _T) -> _T:
    return t if b else f


def _promoted(result: float, *operands: float) -> float:
    """Unlike with Python's `max` and `min`, the result is a float if either operand is."""
    return float(result) if any(isinstance(operand, float) for operand in operands) else result


def sym_max(a: float, b: float) -> float:
    return _promoted(max(a, b), a, b)


def sym_min(a: float, b: float) -> float:
    return _promoted(min(a, b), a, b)


def sym_not(a: Any) -> bool:
    return not a


def sym_sqrt(a: float) -> float:
    return math.sqrt(a)


def sym_sum(*args: Any) -> Any:
    """Takes the numbers one by one, or as a list."""
    return sum(args[0] if len(args) == 1 and isinstance(args[0], (list, tuple)) else args)
