"""The names of the functions that nodes call, and the spelling of Python's operators."""

from __future__ import annotations

import functools
import importlib
import operator
from typing import Any

from .. import _C

_BINARY = "add + sub - mul * truediv / floordiv // mod % pow ** matmul @ lshift << rshift >> and & or | xor ^"
_COMPARISONS = "eq == ne != lt < le <= gt > ge >="


def _table(pairs: str) -> dict[str, str]:
    words = pairs.split()
    return dict(zip(words[::2], words[1::2]))


REFLECTED = _table(_BINARY)
INFIX = REFLECTED | _table(_COMPARISONS)
PREFIX = _table("neg - pos + invert ~")


def operator_function(name: str) -> Any:
    return getattr(operator, f"__{name}__")


@functools.cache
def _public_operators() -> dict[Any, str]:
    """An operator does not know the name under which it is offered. The later modules' names win."""
    names = {}
    for module in ("taper.special", "taper.linalg", "taper.fft", "taper.nn.functional", "taper"):
        for name, member in vars(importlib.import_module(module)).items():
            if isinstance(member, _C.Operator):
                names[member] = f"{module}.{name}"
    return names


def qualified_name(target: Any) -> str:
    if isinstance(target, str):
        return target
    if isinstance(target, _C.Operator):
        schema_name = repr(target).partition("(")[0].replace("::", ".")
        return _public_operators().get(target, f"taper.ops.{schema_name}")
    name = getattr(target, "__name__", type(target).__name__)
    module = getattr(target, "__module__", None) or ""
    if module.startswith("taper.nn._functional"):
        module = "taper.nn.functional"
    return f"{module.strip('_')}.{name}"
