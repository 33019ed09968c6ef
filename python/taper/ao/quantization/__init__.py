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
    """Returns a copy of a program that keeps float weights, but rounds as `taper.quantize()` would.

    The arguments are those of `taper.quantize()`. Gradients pass straight through the rounding. The ranges
    of "int8-static" stay as calibrated, "int4-weight" rounds without error feedback, and "int4-dynamic" is
    refused.
    """
    return _quantize.run(program, scheme, calibration, exclude, observer, max_error, False)


def convert(program: _C.Program) -> _C.Program:
    """Returns the quantized program, in eval mode, for a program that `prepare_qat()` made."""
    return program._convert()
