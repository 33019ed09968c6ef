"""Turns tensors into the values of TensorBoard's `Summary` message. The numbers are those of its fields."""

from __future__ import annotations

import io
import math
import wave
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ... import _C
from ._files import field, float32_field, png

_FLOAT, _DOUBLE, _STRING = 1, 2, 7  # TensorFlow's numbers for dtypes.


def as_array(value: Any) -> Any:
    if isinstance(value, _C.Tensor):
        value = value.detach().cpu()
        value = (value.float() if value.dtype is _C.dtype.bfloat16 else value).numpy()
    return np.asarray(value)


def _plugin(name: str, content: bytes | None = None) -> bytes:
    return field(9, field(1, field(1, name) + field(2, content)))


def _tensor(dtype: int, shape: Sequence[int], values: bytes) -> bytes:
    sizes = b"".join(field(2, field(1, size)) for size in shape)
    return field(8, field(1, dtype) + field(2, sizes or None) + values)


def scalar(value: Any, new_style: bool = False, double_precision: bool = False) -> bytes:
    array = as_array(value)
    if array.size != 1:
        raise ValueError(f"a scalar must have one element, not the shape {array.shape}")
    number = float(array.item())
    if not new_style:
        return float32_field(2, number)
    if double_precision:
        return _plugin("scalars") + _tensor(_DOUBLE, (), field(6, number))
    return _plugin("scalars") + _tensor(_FLOAT, (), float32_field(5, number))


def text(string: str) -> bytes:
    return _plugin("text") + _tensor(_STRING, [1], field(8, string))


def _growing_edges() -> Any:
    """TensorFlow's bins, each a tenth wider than the one nearer to zero."""
    positive = 1e-12 * 1.1 ** np.arange(math.ceil(math.log(1e32, 1.1)))
    return np.concatenate([-positive[::-1], [0], positive])


def histogram(values: Any, bins: Any, max_bins: int | None) -> bytes:
    numbers = as_array(values).astype(np.float64).ravel()
    counts, edges = np.histogram(numbers, _growing_edges() if str(bins) == "tensorflow" else bins)
    if max_bins is not None and len(counts) > max_bins:
        starts = np.arange(0, len(counts), len(counts) // max_bins)
        counts, edges = np.add.reduceat(counts, starts), np.append(edges[starts], edges[-1])
    (used,) = counts.nonzero()
    if len(used) == 0:
        raise ValueError("the histogram is empty: there are no finite values within its bins")
    # A bucket has only its upper edge, so an empty one before the first gives the lower edge.
    first, end = used[0], used[-1] + 1
    totals = numbers.min(), numbers.max(), len(numbers), numbers.sum(), numbers @ numbers
    message = b"".join(field(i + 1, float(total)) for i, total in enumerate(totals))
    message += field(6, edges[first : end + 1].astype("<f8").tobytes())
    message += field(7, np.append(0, counts[first:end]).astype("<f8").tobytes())
    return field(5, message)


def pixels(images: Any, dataformats: str, columns: int = 8) -> Any:
    """Lays one or several images out as one array of RGB or RGBA bytes. Floats go from 0 to 1."""
    array, axes = as_array(images), dataformats.upper()
    if array.ndim != len(axes) or sorted(axes) not in map(sorted, ("HW", "CHW", "NCHW")):
        raise ValueError(f"dataformats={dataformats!r} does not describe images of the shape {array.shape}")
    missing = [axis for axis in "NC" if axis not in axes]
    array = array.reshape((1,) * len(missing) + array.shape)
    array = array.transpose([[*missing, *axes].index(axis) for axis in "NHWC"])
    if array.dtype != np.uint8:
        array = (array.astype(np.float32) * 255).clip(0, 255).astype(np.uint8)
    count, height, width, channels = array.shape
    if channels not in (1, 3, 4):
        raise ValueError(
            f"an image has 1, 3 or 4 channels, not {channels}. Check dataformats={dataformats!r}"
        )
    columns = min(columns, count)
    grid = np.zeros((-(-count // columns) * columns, height, width, max(channels, 3)), np.uint8)
    grid[:count] = array
    rows = grid.reshape(-1, columns, *grid.shape[1:]).swapaxes(1, 2)
    return rows.reshape(-1, columns * width, grid.shape[-1])


def image(images: Any, dataformats: str) -> bytes:
    array = pixels(images, dataformats)
    return field(4, b"".join(field(i + 1, size) for i, size in enumerate(array.shape)) + field(4, png(array)))


def audio(samples: Any, sample_rate: int) -> bytes:
    array = as_array(samples).squeeze()
    if array.ndim != 1:
        raise ValueError(f"sound must have one channel, not the shape {array.shape}")
    stream = io.BytesIO()
    with wave.open(stream, "wb") as file:
        file.setparams((1, 2, sample_rate, len(array), "NONE", ""))
        file.writeframes((array.clip(-1, 1) * 32767).astype("<i2").tobytes())
    sizes = float32_field(1, sample_rate) + field(2, 1) + field(3, len(array))
    return field(6, sizes + field(4, stream.getvalue()) + field(5, "audio/wav"))


def pr_curve(labels: Any, predictions: Any, num_thresholds: int, weights: Any) -> bytes:
    count = min(num_thresholds, 127)  # TensorBoard draws no more.
    positive = as_array(labels).astype(np.float64)
    weights = 1.0 if weights is None else as_array(weights)
    buckets = np.floor(as_array(predictions) * (count - 1))
    tp, fp = (
        np.histogram(buckets, count, (0, count - 1), weights=share * weights)[0][::-1].cumsum()[::-1]
        for share in (positive, 1 - positive)
    )
    tn, fn = fp[0] - fp, tp[0] - tp
    rows = np.stack([tp, fp, tn, fn, tp / np.maximum(1e-7, tp + fp), tp / np.maximum(1e-7, tp + fn)])
    values = field(5, rows.astype("<f4").tobytes())
    return _plugin("pr_curves", field(2, count)) + _tensor(_FLOAT, rows.shape, values)


def _hparam(value: Any) -> tuple[int, bytes]:
    """Returns a hyperparameter's type and its `Value` message."""
    if isinstance(value, str):
        return 1, field(3, value)
    array = as_array(value)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise ValueError(f"a hyperparameter must be a number, a string or a bool, not {value!r}")
    return 3, field(2, float(array.item()))


def hparams(
    values: Mapping[str, Any], metrics: Sequence[str], domains: Mapping[str, Any]
) -> dict[str, bytes]:
    """Returns by their tags the summaries of an experiment, and of the start and the end of its run."""
    experiment = start = b""
    for name, value in values.items():
        if value is None:
            continue
        kind, message = _hparam(value)
        domain = b"".join(field(1, _hparam(choice)[1]) for choice in domains.get(name, ()))
        experiment += field(4, field(1, name) + field(4, kind) + field(5, domain or None))
        start += field(1, field(1, name) + field(2, message))
    experiment += b"".join(field(5, field(1, field(2, name))) for name in metrics)
    parts = {"experiment": experiment, "session_start_info": start, "session_end_info": field(1, 1)}
    return {
        f"_hparams_/{name}": _plugin("hparams", field(i + 2, part))
        for i, (name, part) in enumerate(parts.items())
    }
