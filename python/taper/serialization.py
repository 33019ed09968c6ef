"""Which classes `taper.load` may restore from a file that holds whole objects, and where it puts tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from . import _C
from ._C import load, save
from .ops import aten

__all__ = ["add_safe_globals", "clear_safe_globals", "get_safe_globals", "load", "safe_globals", "save"]

# A class or a function, alone or with the dotted name that a file knows it by.
_Global = Callable[..., Any] | tuple[Callable[..., Any], str]
_allowed: list[_Global] = []


def add_safe_globals(safe_globals: Iterable[_Global]) -> None:
    """Lets `taper.load` restore objects of these classes, and references to these functions.

    A file can then construct the classes with any attributes, and so run their `__new__` and `__setstate__`.
    It cannot call the functions.
    """
    _allowed.extend(item for item in safe_globals if item not in _allowed)


def get_safe_globals() -> list[_Global]:
    return list(_allowed)


def clear_safe_globals() -> None:
    _allowed.clear()


@contextlib.contextmanager
def safe_globals(safe_globals: Iterable[_Global]) -> Iterator[None]:
    """Does what `add_safe_globals` does, for the length of a `with` block."""
    added = [item for item in safe_globals if item not in _allowed]
    add_safe_globals(added)
    try:
        yield
    finally:
        _allowed[:] = [item for item in _allowed if item not in added]


def _device_for(map_location: Any) -> str:
    """Returns the one device that `map_location` sends a file's tensors to. The extension module calls it."""
    if isinstance(map_location, str):
        return map_location
    if isinstance(map_location, Mapping):
        targets = set(map(str, map_location.values())) or {"cpu"}
        if len(targets) > 1:
            raise _C.Error(f"a file is loaded onto one device, but map_location names {sorted(targets)}")
        return targets.pop()
    if callable(map_location):
        moved = map_location(aten.empty(0, device="cpu"), "cpu")
        return "cpu" if moved is None else str(moved.device)
    raise TypeError(
        f"map_location must be a device, a dict or a function, not a {type(map_location).__name__}"
    )
