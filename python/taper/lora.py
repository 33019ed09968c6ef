"""LoRA: training a small low-rank update beside each of some frozen layers, which may be quantized.

Each function takes a program or a `taper.text.Model`. All but `save` and `with_cross_entropy` change it in
place, and return it.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

from . import _C
from ._quantize import ProgramOrModel, as_list

__all__ = ["add", "load", "merge", "remove", "save", "with_cross_entropy"]


def _program_of(source: Any) -> _C.Program:
    if isinstance(source, _C.Program):
        return source
    if isinstance(getattr(source, "_program", None), _C.Program):  # A text model, or a program in a module.
        return source._program
    raise TypeError(
        f"adapters need a program from taper.load() or a taper.text.Model, not a {type(source).__name__}. "
        "Export the module with taper.export.module"
    )


def add(
    program: ProgramOrModel,
    targets: str | Iterable[str],
    rank: int = 8,
    alpha: float = 16,
    *,
    dropout: float = 0.0,
    use_rslora: bool = False,
) -> ProgramOrModel:
    """Gives an adapter to each linear layer, convolution or embedding that `targets` names.

    A target is the end of a module's name, such as "q_proj", or "all-linear" for every linear layer but a
    text model's head. An adapter adds `alpha / rank * B(A(dropout(x)))` to its layer's result. With
    `use_rslora`, the divisor is the square root of the rank. Afterwards only the adapters require grad, and
    until they are trained the results are as before.
    """
    _C._lora_add(_program_of(program), as_list(targets), rank, alpha, dropout, use_rslora)
    return program


def merge(program: ProgramOrModel, *, dequantize: bool = False) -> ProgramOrModel:
    """Adds each adapter's update to its layer's weight, and removes the adapters.

    A quantized layer's sum is rounded to 8 bits, even if the layer had 4, since a step of a 4-bit weight is
    far larger than a typical update. With `dequantize`, the layer becomes a float layer and nothing is
    rounded.
    """
    _C._lora_merge(_program_of(program), dequantize)
    return program


def remove(program: ProgramOrModel) -> ProgramOrModel:
    """Removes the adapters without merging them."""
    _C._lora_remove(_program_of(program))
    return program


def save(program: ProgramOrModel, folder: str | os.PathLike[str]) -> None:
    """Writes adapter_config.json and adapter_model.safetensors into `folder`, as PEFT does.

    Any other parameter that requires grad, such as a new head, is saved too.
    """
    _C._lora_save(_program_of(program), folder)


def load(
    program: ProgramOrModel, folder: str | os.PathLike[str], *, trainable: bool = False
) -> ProgramOrModel:
    """Reads the adapters that `save` or PEFT wrote into `folder`.

    With `trainable`, all that was read requires grad. Nothing else does. If the program already has the same
    adapters, their values are replaced.
    """
    _C._lora_load(_program_of(program), folder, trainable)
    return program


def with_cross_entropy(program: ProgramOrModel, *, ignore_index: int = -100) -> _C.Program:
    """Returns a clone that also takes `target=`, and gives the mean cross entropy of the logits.

    The classes are the logits' last dimension, and `target` has their other sizes. If the logits come
    straight from a linear layer, they are computed in chunks and never held whole. The clone shares the
    parameters and their gradients, so make it after adding the adapters.
    """
    return _C._with_cross_entropy(_program_of(program), ignore_index)
