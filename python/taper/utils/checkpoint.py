"""Activation checkpointing, which trades time for memory. `taper.compile` can choose the checkpoints
itself.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from .. import _C
from .._support import tensors_in

__all__ = ["checkpoint", "checkpoint_sequential"]


def checkpoint(
    function: Callable[..., Any],
    *args: Any,
    use_reentrant: bool | None = None,
    preserve_rng_state: bool = True,
    **kwargs: Any,
) -> Any:
    """Calls `function` without saving its activations.

    The backward pass computes them again, with the same random numbers and no effect on running
    statistics.
    """
    results: list[Any] | None = []  # Receives the result of the first call. It is None during recomputation.

    def call(inputs: object) -> list[_C.Tensor]:
        result = function(*args, **kwargs)
        if results is not None:
            results.append(result)
        return []

    _C._checkpoint(call, tensors_in((args, kwargs)))
    assert results is not None
    result = results[0]
    results = None  # The autograd graph holds `call`, so `call` must not hold the result.
    return result


def checkpoint_sequential(
    functions: Iterable[Callable[[Any], Any]], segments: int, input: Any, use_reentrant: bool | None = None
) -> Any:
    """Calls the functions in turn, with a checkpoint around each of the segments but the last."""
    steps = list(functions)
    length = len(steps) // segments

    def run(segment: list[Callable[[Any], Any]], x: Any) -> Any:
        for function in segment:
            x = function(x)
        return x

    for i in range(segments - 1):
        input = checkpoint(run, steps[i * length : (i + 1) * length], input)
    return run(steps[(segments - 1) * length :], input)
