"""Small helpers for the package and its extension module."""

from __future__ import annotations

import collections
import functools
import importlib
import os
import sys
from types import ModuleType
from typing import Any

from . import _C


def public_functions() -> dict[str, _C.Operator]:
    """ATen's operators by their bare names, but for those that begin with an underscore."""
    return {
        name.removeprefix("aten::"): function
        for name, function in _C.functions.items()
        if name.startswith("aten::") and not name.startswith("aten::_")
    }


def import_on_first_use(name: str) -> ModuleType:
    if name != "export":
        raise AttributeError(f"module 'taper' has no attribute {name!r}")
    return importlib.import_module("taper.export")


@functools.cache
def named_tuple(fields: tuple[str, ...]) -> Any:
    """The class of a result that was exported as a named tuple."""
    return collections.namedtuple("Output", fields, rename=True)


def run_command() -> None:
    """Becomes the native `taper` command, which lies beside the library in the package."""
    command = os.path.join(os.path.dirname(__file__), "bin", "taper")
    os.execv(command, [command, *sys.argv[1:]])
