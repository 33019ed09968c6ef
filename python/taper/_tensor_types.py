"""PyTorch's older names for a dtype on a device, such as `FloatTensor` and "torch.cuda.LongTensor"."""

from __future__ import annotations

import functools
from typing import Any

from . import _C, _settings
from ._C import Tensor, dtype
from ._creation import from_legacy_arguments

__all__ = [
    "BFloat16Tensor",
    "BoolTensor",
    "ByteTensor",
    "CharTensor",
    "DoubleTensor",
    "FloatTensor",
    "HalfTensor",
    "IntTensor",
    "LongTensor",
    "ShortTensor",
    "set_default_tensor_type",
    "typename",
]

PREFIXES = {
    dtype.bool: "Bool",
    dtype.uint8: "Byte",
    dtype.int8: "Char",
    dtype.int16: "Short",
    dtype.int32: "Int",
    dtype.int64: "Long",
    dtype.uint16: "UInt16",
    dtype.uint32: "UInt32",
    dtype.uint64: "UInt64",
    dtype.float16: "Half",
    dtype.bfloat16: "BFloat16",
    dtype.float32: "Float",
    dtype.float64: "Double",
    dtype.complex64: "ComplexFloat",
    dtype.complex128: "ComplexDouble",
}


class _TensorType(type):
    """Calling a type such as `FloatTensor` makes a tensor, and `isinstance` tests its dtype and device."""

    dtype: _C.dtype
    device_type: str

    def __call__(cls, *sizes_or_values: Any, device: str | None = None) -> Tensor:
        return from_legacy_arguments(sizes_or_values, cls.dtype, device or cls.device_type)

    def __instancecheck__(cls, instance: object) -> bool:
        is_dense = isinstance(instance, Tensor) and instance.layout is _C.layout.strided
        return is_dense and _type_of(instance) is cls


@functools.cache
def tensor_type(element: dtype, device_type: str) -> _TensorType:
    members = {"dtype": element, "device_type": device_type, "is_cuda": device_type == "cuda"}
    return _TensorType(f"{PREFIXES[element]}Tensor", (), members)


def types_on(device_type: str) -> list[_TensorType]:
    """Returns the types that have names in PyTorch's module for a kind of device."""
    return [
        tensor_type(element, device_type) for element in PREFIXES if f"{PREFIXES[element]}Tensor" in __all__
    ]


def _type_of(tensor: Any) -> _TensorType:
    return tensor_type(tensor.dtype, tensor.device.type)


def _parsed(kind: object) -> _TensorType:
    """Takes a type, or its name as `Tensor.type()` returns it."""
    if isinstance(kind, _TensorType):
        return kind
    if kind is Tensor:
        return tensor_type(_C.get_default_dtype(), "cpu")
    library, *device, name = str(kind).split(".") if "." in str(kind) else ("", "")
    for element, prefix in PREFIXES.items():
        if library in ("torch", "taper") and name == f"{prefix}Tensor" and len(device) <= 1:
            return tensor_type(element, device[0] if device else "cpu")
    raise ValueError(f"expected a dtype or a type such as 'torch.FloatTensor', not {kind!r}")


def type_name(tensor: Tensor) -> str:
    """Scripts compare this name with literals, so it starts with "torch" as in PyTorch."""
    device = [] if tensor.device == "cpu" else [tensor.device.type]
    layout = [] if tensor.layout is _C.layout.strided else ["sparse"]
    return ".".join(["torch", *device, *layout, f"{PREFIXES[tensor.dtype]}Tensor"])


def convert(tensor: Tensor, kind: object) -> Tensor:
    if kind in (bool, int, float, complex):
        return tensor.to(kind)
    target = _parsed(kind)
    return tensor.to(
        tensor.device if tensor.device.type == target.device_type else target.device_type, target.dtype
    )


def typename(obj: object, /) -> str:
    if isinstance(obj, Tensor):
        return type_name(obj)
    module = getattr(obj, "__module__", None)
    name = getattr(obj, "__qualname__", None) or getattr(obj, "__name__", None) or type(obj).__qualname__
    return name if module in (None, "", "builtins") else f"{module}.{name}"


def set_default_tensor_type(t: object, /) -> None:
    kind = _parsed(t)
    _settings.warn_once("set_default_tensor_type is deprecated. Use set_default_dtype and set_default_device")
    _C.set_default_dtype(kind.dtype)
    _settings.set_default_device(None if kind.device_type == "cpu" else kind.device_type)


BFloat16Tensor = tensor_type(dtype.bfloat16, "cpu")
BoolTensor = tensor_type(dtype.bool, "cpu")
ByteTensor = tensor_type(dtype.uint8, "cpu")
CharTensor = tensor_type(dtype.int8, "cpu")
DoubleTensor = tensor_type(dtype.float64, "cpu")
FloatTensor = tensor_type(dtype.float32, "cpu")
HalfTensor = tensor_type(dtype.float16, "cpu")
IntTensor = tensor_type(dtype.int32, "cpu")
LongTensor = tensor_type(dtype.int64, "cpu")
ShortTensor = tensor_type(dtype.int16, "cpu")
