"""`taper.quantize`, and the helpers that quantization-aware training shares with it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from . import _C


def as_call(item: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Converts one item of calibration data to the positional and keyword arguments of a call."""
    if isinstance(item, Mapping):
        return (), dict(item)
    if isinstance(item, (tuple, list)):
        return tuple(item), {}
    return (item,), {}


def run(
    program: _C.Program,
    scheme: str,
    calibration: Iterable[Any] | None,
    exclude: Iterable[str],
    observer: str,
    max_error: float | None,
    convert: bool,
) -> _C.Program:
    """Returns the quantized program, or without `convert` a program that keeps float weights but rounds
    them.
    """
    if not isinstance(program, _C.Program):
        raise TypeError(f"only a program from taper.load() can be quantized, not a {type(program).__name__}")
    calls = map(as_call, () if calibration is None else calibration)
    names = [exclude] if isinstance(exclude, str) else list(exclude)
    return program._quantize(scheme, calls, names, observer, max_error, convert)


def quantize(
    program: _C.Program,
    scheme: str,
    calibration: Iterable[Any] | None = None,
    *,
    exclude: Iterable[str] = (),
    observer: str = "histogram",
    max_error: float | None = None,
) -> _C.Program:
    """Returns a quantized copy of a program.

    `scheme` is "int8-dynamic", "int8-static", "int8-weight" or "int4-weight". Each item of `calibration`
    holds the arguments of one call, as a tuple or a dict of keywords. `exclude` names modules to leave in
    float. `observer` is "histogram" or "min-max". With `max_error`, the most sensitive layers stay in
    float until the relative error of the outputs is at most that.
    """
    return run(program, scheme, calibration, exclude, observer, max_error, True)
