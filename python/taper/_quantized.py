"""Quantized tensors: integers with a scale and a zero point, as `torch.quantize_per_tensor` makes them.

They convert, pool and normalize. Quantizing a model is the job of `taper.quantize`, which does not use them.
"""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable
from typing import Any, ClassVar

from . import _C
from ._C import Tensor
from ._composite import CompositeTensor, wrap_dim
from ._limits import iinfo
from .ops import aten, quantized_decomposed

__all__ = [
    "dequantize",
    "int_repr",
    "per_channel_affine",
    "per_tensor_affine",
    "q_per_channel_axis",
    "q_per_channel_scales",
    "q_per_channel_zero_points",
    "q_scale",
    "q_zero_point",
    "qint8",
    "qint32",
    "qscheme",
    "quantize_per_channel",
    "quantize_per_tensor",
    "quantize_per_tensor_dynamic",
    "quantized_batch_norm",
    "quantized_max_pool1d",
    "quantized_max_pool2d",
    "quantized_max_pool3d",
    "quint8",
]


class _Named(enum.Enum):
    def __repr__(self) -> str:
        return f"taper.{self.name}"

    __str__ = __repr__


class _QuantizedDType(_Named):
    """Each value is the dtype of the integers."""

    quint8 = _C.dtype.uint8
    qint8 = _C.dtype.int8
    qint32 = _C.dtype.int32

    def __init__(self, integers: _C.dtype) -> None:
        self.itemsize = integers.itemsize
        self.is_floating_point = self.is_complex = False


class qscheme(_Named):
    per_tensor_affine = 0
    per_channel_affine = 1


quint8, qint8, qint32 = _QuantizedDType
per_tensor_affine, per_channel_affine = qscheme


@dataclasses.dataclass
class _Scaling:
    """One scale and zero point, or with an axis a vector of each."""

    scale: Any
    zero_point: Any
    axis: int | None = None

    def apply(self, direction: str, tensor: Tensor, integers: _C.dtype) -> Tensor:
        """`direction` is "quantize" or "dequantize"."""
        limits = iinfo(integers).min, iinfo(integers).max, integers
        if self.axis is None:
            return getattr(quantized_decomposed, f"{direction}_per_tensor")(
                tensor, self.scale, self.zero_point, *limits
            )
        operator = getattr(quantized_decomposed, f"{direction}_per_channel")
        return operator(tensor, self.scale.float(), self.zero_point, self.axis, *limits)


class QuantizedTensor(CompositeTensor):
    _KIND = "quantized"
    _TO_DENSE = "dequantize"
    _OPERATORS: ClassVar[dict[str, Callable[..., Any]]] = {}
    is_quantized = True
    requires_grad = False

    def __init__(self, integers: Tensor, scaling: _Scaling) -> None:
        self._integers = integers
        self._scaling = scaling

    @property
    def shape(self) -> _C.Size:
        return self._integers.shape

    @property
    def dtype(self) -> Any:
        return _QuantizedDType(self._integers.dtype)

    @property
    def device(self) -> Any:
        return self._integers.device

    def qscheme(self) -> qscheme:
        return per_tensor_affine if self._scaling.axis is None else per_channel_affine

    def __repr__(self) -> str:
        return f"quantized({dequantize(self)!r}, dtype={self.dtype.name}, scheme={self.qscheme().name})"

    def __reduce__(self) -> tuple[Any, ...]:
        return QuantizedTensor, (self._integers, self._scaling)

    def __deepcopy__(self, memo: object) -> QuantizedTensor:
        return QuantizedTensor(self._integers.clone(), self._scaling)


def _quantize(input: Tensor, scaling: _Scaling, dtype: _QuantizedDType) -> QuantizedTensor:
    if not isinstance(dtype, _QuantizedDType) or input.dtype is not _C.dtype.float32:
        raise _C.Error(f"float32 can be quantized to quint8, qint8 or qint32, not {input.dtype} to {dtype}")
    limits = iinfo(dtype.value)
    for zero_point in [scaling.zero_point] if scaling.axis is None else scaling.zero_point.tolist():
        if not limits.min <= zero_point <= limits.max:
            raise _C.Error(f"the zero point {zero_point} does not fit in {dtype.name}")
    return QuantizedTensor(scaling.apply("quantize", input.detach(), dtype.value), scaling)


def quantize_per_tensor(input: Tensor, scale: Any, zero_point: Any, dtype: _QuantizedDType) -> Tensor:
    return _quantize(input, _Scaling(float(scale), int(zero_point)), dtype)


def quantize_per_channel(
    input: Tensor, scales: Tensor, zero_points: Tensor, axis: int, dtype: _QuantizedDType
) -> Tensor:
    if zero_points.is_floating_point():
        raise _C.Error(f"the zero points must be integers, not {zero_points.dtype.name}")
    return _quantize(input, _Scaling(scales.double(), zero_points.long(), wrap_dim(axis, input.ndim)), dtype)


def quantize_per_tensor_dynamic(input: Tensor, dtype: Any, reduce_range: bool) -> Tensor:
    """Chooses the scale and the zero point so that the integers span the input's range, and zero."""
    if dtype is _C.dtype.float16:
        return input.half()
    if dtype not in (quint8, qint8):
        raise _C.Error(f"the dtype must be quint8, qint8 or float16, not {dtype}")
    limits = iinfo(dtype.value)
    lowest, highest = (limit // 2 if reduce_range else limit for limit in (limits.min, limits.max))
    low, high = min(float(input.min()), 0), max(float(input.max()), 0)
    if low == high:  # Any scale holds zeros. These are PyTorch's choices.
        return quantize_per_tensor(input, 0.1, min(lowest, highest, key=abs), dtype)
    scale = (high - low) / (highest - lowest)
    return quantize_per_tensor(input, scale, min(max(round(lowest - low / scale), lowest), highest), dtype)


def _as_quantized(input: Tensor) -> QuantizedTensor:
    if not isinstance(input, QuantizedTensor):
        raise _C.Error(f"expected a quantized tensor, not one of {input.dtype.name}")
    return input


def _scaling_of(input: Tensor, scheme: qscheme) -> _Scaling:
    tensor = _as_quantized(input)
    if tensor.qscheme() is not scheme:
        raise _C.Error(f"expected the scheme {scheme.name}, not {tensor.qscheme().name}")
    return tensor._scaling


def dequantize(tensor: Any) -> Any:
    """Converts a tensor, or each of a list, to float32."""
    if not isinstance(tensor, Tensor):
        return tuple(map(dequantize, tensor))
    if not isinstance(tensor, QuantizedTensor):
        return tensor.float()
    return tensor._scaling.apply("dequantize", tensor._integers, tensor._integers.dtype)


def int_repr(input: Tensor) -> Tensor:
    return _as_quantized(input)._integers.clone()


def scheme_of(input: Tensor) -> qscheme:
    return _as_quantized(input).qscheme()


def q_scale(input: Tensor) -> float:
    return _scaling_of(input, per_tensor_affine).scale


def q_zero_point(input: Tensor) -> int:
    return _scaling_of(input, per_tensor_affine).zero_point


def q_per_channel_scales(input: Tensor) -> Tensor:
    return _scaling_of(input, per_channel_affine).scale


def q_per_channel_zero_points(input: Tensor) -> Tensor:
    return _scaling_of(input, per_channel_affine).zero_point


def q_per_channel_axis(input: Tensor) -> int | None:
    return _scaling_of(input, per_channel_affine).axis


def _max_pool(operator: _C.Operator) -> Callable[..., Tensor]:
    def pool(input: Tensor, *args: Any, **options: Any) -> Tensor:
        """Takes the arguments of the float operator. The result has the input's scale and zero point."""
        integers = int_repr(input)
        pooled = operator(integers.double(), *args, **options).to(integers.dtype)
        return QuantizedTensor(pooled, _scaling_of(input, per_tensor_affine))

    return pool


quantized_max_pool1d = _max_pool(aten.max_pool1d)
quantized_max_pool2d = _max_pool(aten.max_pool2d)
quantized_max_pool3d = _max_pool(aten.max_pool3d)


def quantized_batch_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    var: Tensor,
    eps: float,
    output_scale: float,
    output_zero_point: int,
) -> Tensor:
    dtype = _as_quantized(input).dtype
    normalized = aten.batch_norm(dequantize(input), weight, bias, mean, var, False, 0.0, eps, False)
    return quantize_per_tensor(normalized, output_scale, output_zero_point, dtype)
