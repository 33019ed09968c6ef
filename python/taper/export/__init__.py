"""Exports a PyTorch module to an archive that Taper has run and compared with eager.

PyTorch is imported only when something is exported.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import taper

__all__ = ["module"]


def _import_torch() -> Any:
    try:
        import torch
    except ImportError as error:
        raise taper.Error(f"exporting needs PyTorch (pip install torch), but: {error}") from error
    return torch


def module(
    module: Any,
    *inputs: Any,
    path: str | os.PathLike[str],
    dynamic: Sequence[int] | Sequence[Sequence[int]] = (0,),
    extra_files: Mapping[str, str] | None = None,
) -> None:
    """Writes `module`, with the graphs of eval and training mode, to the .pt2 or .taper file `path`.

    `inputs` are example arguments. The axes in `dynamic` may vary in every input tensor that has them,
    even where the example's size is 1. For inputs that differ, give a tuple of axes for each, as in
    `[(0, 1), (0,)]`.

    The archive is run beside the module, on the example and at other shapes. If they disagree in eval mode,
    this raises taper.Error and writes nothing. If only training or a gradient cannot be reproduced, the
    loaded program refuses those, and says why.

    A torchvision detector takes a list of images. Their number is fixed, and so is axis 0, the channels.
    """
    if not isinstance(module, _import_torch().nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not a {type(module).__name__}")
    from ._exporter import Exporter

    Exporter(module, inputs, dynamic).write(path, extra_files or {})
