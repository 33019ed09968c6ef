"""Checks of arguments that the functions and the layers share."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from .._C import Error


class ArgumentError(Error, ValueError):
    """A bad argument. It is a ValueError, as in PyTorch, and an Error, as in the rest of Taper."""


def choice(what: str, given: str, *choices: str) -> int:
    """Checks that `given` is one of the choices, and returns its index, which is what operators take."""
    if given not in choices:
        listed = ", ".join(map(repr, choices[:-1]))
        raise ArgumentError(f"the {what} must be {listed} or {choices[-1]!r}, not {given!r}")
    return choices.index(given)


def check_probability(p: float) -> None:
    if not 0 <= p <= 1:
        raise ArgumentError(f"a probability must be from 0 to 1, not {p}")


def check_rank(who: str, input: Any, *ranks: int) -> None:
    if input.ndim not in ranks:
        wanted = " or ".join(map(str, ranks))
        raise ArgumentError(f"{who} takes an input of {wanted} dimensions, not one of shape {input.shape}")


def repeated(value: Any, count: int) -> tuple[Any, ...]:
    """Returns a tuple of the given values, or of one number repeated `count` times."""
    is_several = isinstance(value, Iterable) and getattr(value, "ndim", None) != 0
    return tuple(value) if is_several else (value,) * count


def reduction_of(size_average: bool | None, reduce: bool | None, reduction: str) -> str:
    """Returns a loss's reduction. The older `size_average` and `reduce` take precedence if given."""
    if size_average is None and reduce is None:
        return reduction
    if any(flag not in (None, False, True) for flag in (size_average, reduce)):
        raise TypeError(
            f"size_average and reduce are {size_average!r} and {reduce!r}, but must be bools or None. "
            "Give `reduction` and the arguments after them by name"
        )
    if reduce is not None and not reduce:
        return "none"
    return "mean" if size_average is None or size_average else "sum"
