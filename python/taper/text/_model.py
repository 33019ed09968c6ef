"""A model with its tokenizer and its settings."""

from __future__ import annotations

import os
from typing import Any

from .. import _C
from .._optional import text as bindings
from ._chat import ChatMethods
from ._encoding import EncodingMethods
from ._generation import GenerationMethods
from ._speech import SpeechMethods
from ._tokenizer import Tokenizer

_PROGRAM_OPTIONS = (
    "model device threads precision optimize mmap verify approximate_training trainable".split()
)


class Model(EncodingMethods, ChatMethods, GenerationMethods, SpeechMethods):
    """A program that `python -m taper.export` wrote, which may since have been trained or quantized.

    `max_length` lowers the most tokens in one input or conversation. `max_batch` is the most conversations in
    one step. With `share_prefixes`, a prompt that starts like an earlier one reuses its keys and values.
    `max_cache_bytes` is the budget for keys and values, where 0 means a quarter of the machine's memory.
    Any number of threads may call a model at once.
    """

    def __init__(
        self,
        program: _C.Program,
        *,
        max_length: int = 0,
        max_batch: int = 32,
        share_prefixes: bool = True,
        max_cache_bytes: int = 0,
    ) -> None:
        self._program = program
        self._options = {
            "max_length": max_length,
            "max_batch": max_batch,
            "share_prefixes": share_prefixes,
            "max_cache_bytes": max_cache_bytes,
        }
        self._model = bindings.Model(program, **self._options)

    @property
    def program(self) -> _C.Program:
        """The network. A change to its weights changes the model's later answers."""
        return self._program

    @property
    def tokenizer(self) -> Tokenizer:
        """The model's tokenizer. As in transformers, it neither truncates nor pads unless it is asked to."""
        return Tokenizer(self._model.tokenizer, truncates_and_pads=False)

    @property
    def task(self) -> str:
        """What the model was exported for, such as "embedding"."""
        return self._model.task

    @property
    def name(self) -> str:
        """The name under which the model was exported."""
        return self._model.name

    @property
    def max_length(self) -> int:
        """The most tokens in one input or conversation."""
        return self._model.max_length

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self._program, self._options)


def _restore(program: _C.Program, options: dict[str, Any]) -> Model:
    return Model(program, **options)


def load(
    path: str | os.PathLike[str],
    *,
    max_length: int = 0,
    max_batch: int = 32,
    share_prefixes: bool = True,
    max_cache_bytes: int = 0,
    **options: Any,
) -> Model:
    """Loads a .pt2 or .taper file that `python -m taper.export` wrote. `options` are those of taper.load."""
    for name in options.keys() - _PROGRAM_OPTIONS:
        known = ["max_length", "max_batch", "share_prefixes", "max_cache_bytes", *_PROGRAM_OPTIONS]
        raise TypeError(f"'{name}' is not an option of loading. The options are {', '.join(known)}")
    program = _C.load(path, **options)
    if not isinstance(program, _C.Program):
        raise _C.Error(f"{path}: the file holds tensors, and not a model")
    return Model(
        program,
        max_length=max_length,
        max_batch=max_batch,
        share_prefixes=share_prefixes,
        max_cache_bytes=max_cache_bytes,
    )
