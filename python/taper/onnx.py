"""Writing an ONNX file, under the name that PyTorch's scripts use."""

from __future__ import annotations

import os
from typing import Any

from . import _C

__all__ = ["export", "is_in_onnx_export"]


def export(model: Any, args: Any = (), f: str | os.PathLike[str] | None = None, **options: Any) -> None:
    """Writes a loaded program to the .onnx file `f`, with the inputs and sizes that it was exported with."""
    if not isinstance(model, _C.Program):
        raise TypeError(
            f"only a loaded program can be written as ONNX, not a {type(model).__name__}. Export the model "
            "from PyTorch with taper.export.module, and open it with taper.load"
        )
    if options:
        raise TypeError(
            f"a program keeps the names and sizes of its export, so {min(options)} cannot be given"
        )
    if f is None or not os.fspath(f).endswith(".onnx"):
        raise ValueError(f"the path must end in .onnx, but is {f!r}")
    model.save(f)


def is_in_onnx_export() -> bool:
    return False
