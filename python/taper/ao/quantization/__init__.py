"""Quantization-aware training.

prepared = prepare_qat(program, "int4-weight")
...  # Train `prepared`.
quantized = convert(prepared)
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ... import _C, _quantize
from . import utils as utils


def prepare_qat(
    program: _C.Program,
    scheme: str,
    calibration: Iterable[Any] | None = None,
    *,
    exclude: Iterable[str] = (),
    observer: str = "histogram",
    max_error: float | None = None,
) -> _C.Program:
    """A new program with float weights, which rounds as taper.quantize() with these arguments would.

    Its gradients pass straight through the rounding. The ranges of "int8-static" stay as calibrated.
    """
    return _quantize.run(program, scheme, calibration, exclude, observer, max_error, False)


def convert(program: _C.Program) -> _C.Program:
    """The quantized program, in eval mode, for one that prepare_qat() made."""
    return program._convert()
