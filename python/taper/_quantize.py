"""`taper.quantize`, and the helpers that quantization-aware training shares with it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar, cast

from . import _C, _optional

if TYPE_CHECKING:
    from .text import Model

ProgramOrModel = TypeVar("ProgramOrModel", _C.Program, "Model")


def as_call(item: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Converts one item of calibration data to the positional and keyword arguments of a call."""
    if isinstance(item, Mapping):
        return (), dict(item)
    if isinstance(item, (tuple, list)):
        return tuple(item), {}
    return (item,), {}


def as_list(items: Iterable[Any]) -> list[Any]:
    """A string is one item."""
    return [items] if isinstance(items, str) else list(items)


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
    return program._quantize(scheme, calls, as_list(exclude), observer, max_error, convert)


def reads_text(program: Any) -> bool:
    """Returns whether this is a program that the text library can calibrate."""
    is_built = hasattr(_C, "_text")
    return is_built and isinstance(program, _C.Program) and bool(_optional.text.is_reader_of_text(program))


def quantize(
    program: ProgramOrModel,
    scheme: str,
    calibration: Iterable[Any] | None = None,
    *,
    exclude: Iterable[str] = (),
    observer: str = "histogram",
    max_error: float | None = None,
    calibration_tokens: int | None = None,
) -> ProgramOrModel:
    """Returns a quantized copy of a program, or of a `taper.text.Model`.

    `scheme` is "int8-dynamic", "int8-static", "int8-weight", "int4-dynamic" or "int4-weight". Each item of
    `calibration` holds the arguments of one call, as a tuple or a dict of keywords. For a model that reads
    text, the items may be strings, of which at most `calibration_tokens` tokens are used. Without any, such a
    model is calibrated on text that it writes itself or that Taper holds, unless `calibration_tokens` is 0.

    `exclude` names modules to leave in float. `observer` is "histogram" or "min-max". With `max_error`, the
    most sensitive layers stay in float until the relative error of the outputs is at most that.
    """
    from .text import Model

    source: Any = program
    network = source.program if isinstance(source, Model) else source
    # The items are read one by one, since a loader may give each batch in the same memory.
    items: Iterator[Any] = iter(
        [calibration] if isinstance(calibration, str) else () if calibration is None else calibration
    )
    first: list[Any] = list(itertools.islice(items, 1))
    has_text = any(isinstance(item, str) for item in first)
    if calibration_tokens is not None and first and not has_text:
        raise ValueError("calibration_tokens counts tokens of text, so it cannot go with tensors")
    if (
        (has_text and "taper/text.json" in getattr(network, "extra_files", ()))
        or calibration_tokens is not None
        or (not first and reads_text(network))
    ):
        model = source if isinstance(source, Model) else Model(source)
        texts = [*first, *items]
        result = model._model.quantize(
            scheme, texts, calibration_tokens, as_list(exclude), observer, max_error
        )
    else:
        result = run(network, scheme, itertools.chain(first, items), exclude, observer, max_error, True)
    if isinstance(source, Model):
        options: dict[str, Any] = source._options
        result = Model(result, **options)
    return cast(ProgramOrModel, result)
