"""Helpers that the layers share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ...ops import aten
from .._checks import repeated
from .._module import Module
from ..parameter import Parameter

__all__: list[str] = []


def _single(value: Any) -> tuple[Any, ...]:
    return repeated(value, 1)


def _pair(value: Any) -> tuple[Any, ...]:
    return repeated(value, 2)


def _triple(value: Any) -> tuple[Any, ...]:
    return repeated(value, 3)


def _quadruple(value: Any) -> tuple[Any, ...]:
    return repeated(value, 4)


def factory_kwargs(kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
    """Merges a layer's `device`, `dtype` and `memory_format` with those under its key "factory_kwargs"."""
    given = dict(kwargs or {})
    nested = dict(given.pop("factory_kwargs", {}))
    unknown = given.keys() - {"device", "dtype", "memory_format"}
    if unknown or given.keys() & nested.keys():
        raise TypeError(
            f"these arguments are unknown or given twice: {sorted(unknown or given.keys() & nested)}"
        )
    return nested | given


def _add_parameter(
    module: Module, name: str, shape: Sequence[int], device: Any, dtype: Any, present: bool = True
) -> None:
    """Registers an uninitialized parameter, or None if the parameter is not `present`."""
    parameter: Any = Parameter(aten.empty(shape, device=device, dtype=dtype)) if present else None
    module.register_parameter(name, parameter)


class _Layer(Module):
    """A module whose `repr` shows the attributes that `__constants__` names."""

    __constants__: Sequence[str] = ()

    def extra_repr(self) -> str:
        return ", ".join(
            f"{name}={getattr(self, name)!r}" for name in self.__constants__ if hasattr(self, name)
        )
