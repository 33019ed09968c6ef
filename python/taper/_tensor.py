"""The parts of Tensor that follow Python's protocols: conversion, copying and in-place arithmetic."""

from __future__ import annotations

import array
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

from . import _C, autograd
from ._C import Tensor, dtype
from .ops import aten


def _from_numbers(data: Any) -> Tensor | None:
    """Nested lists of Python's own real numbers, which need no NumPy."""
    shape: list[int] = []
    items = [data]
    while items and all(type(item) in (list, tuple) for item in items):
        if len({len(item) for item in items}) > 1 or len(shape) == 64:
            raise ValueError(f"the lists at depth {len(shape)} differ in length, or are nested too deep")
        shape.append(len(items[0]))
        items = [inner for item in items for inner in item]
    items = [item.item() if type(item) is Tensor and item.ndim == 0 else item for item in items]
    kinds = {type(item) for item in items}
    if not kinds <= {bool, int, float}:
        return None
    flat = _C.from_dlpack(array.array("q" if kinds and float not in kinds else "d", items))
    return aten.view(flat.bool() if kinds == {bool} else flat, shape)


def tensor(
    data: Any, dtype: dtype | None = None, device: str | None = None, requires_grad: bool = False
) -> Tensor:
    """A copy of nested lists, a number or an array. Python's floats become float32."""
    is_numpy = hasattr(data, "__array_interface__")
    if isinstance(data, Tensor):
        result: Tensor | None = data.detach()
    else:
        result = _C.from_dlpack(data) if hasattr(data, "__dlpack__") and not is_numpy else _from_numbers(data)
    if result is None:
        import numpy as np

        values = np.asarray(data)
        result = _C.from_numpy(values.astype(values.dtype.newbyteorder("="), order="C"))
    if dtype is None and not hasattr(data, "dtype"):
        narrower = {_C.dtype.float64: _C.dtype.float32, _C.dtype.complex128: _C.dtype.complex64}
        dtype = narrower.get(result.dtype)
    return result.to(dtype=dtype, device=device, copy=True).requires_grad_(bool(requires_grad))


def as_tensor(data: Any, dtype: dtype | None = None, device: str | None = None) -> Tensor:
    """The same without the copy, where the memory can be shared."""
    try:
        shared = data if isinstance(data, Tensor) else _C.from_dlpack(data)
    except (TypeError, _C.Error):
        return tensor(data, dtype, device)
    return shared.to(dtype=dtype, device=device)


def _typed(target: dtype) -> Callable[..., Tensor]:
    def make(*args: Any) -> Tensor:
        """Takes sizes, and leaves the values unset, or takes the values."""
        if all(isinstance(arg, int) for arg in args):
            return aten.empty(args or [0], dtype=target)
        (values,) = args
        return tensor(values, dtype=target)

    return make


FloatTensor, LongTensor = _typed(dtype.float32), _typed(dtype.int64)


def is_tensor(obj: object) -> bool:
    return isinstance(obj, Tensor)


def unique(
    input: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    """The distinct values or slices in order, and then what else is asked for."""
    flags = (sorted, return_inverse, return_counts)
    results = aten._unique2(input, *flags) if dim is None else aten.unique_dim(input, dim, *flags)
    wanted = tuple(itertools.compress(results, (True, return_inverse, return_counts)))
    return wanted if len(wanted) > 1 else wanted[0]


def stft(*args: Any, **kwargs: Any) -> Any:
    """As in PyTorch, the function centres its frames unless told not to, though the operator does not."""
    try:
        return aten.stft.center(*args, **kwargs)
    except TypeError:
        return aten.stft(*args, **kwargs)


vars(stft).update(vars(aten.stft))


def _backward(
    self: Tensor,
    gradient: Tensor | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Any = None,
) -> None:
    autograd.backward(self, gradient, retain_graph, create_graph, inputs)


def _deep_copy(self: Tensor, memo: Any) -> Tensor:
    if not self.is_leaf:
        raise _C.Error("only a leaf can be deep-copied. Detach the tensor first")
    copy = self.detach().clone().requires_grad_(self.requires_grad)
    copy._is_parameter = self._is_parameter
    if self.grad is not None and not self._is_parameter:
        copy.grad = self.grad.detach().clone()
    return copy


def _length(self: Tensor) -> int:
    if self.ndim == 0:
        raise TypeError("a tensor with no dimensions has no length")
    return self.shape[0]


def _iterate(self: Tensor) -> Iterator[Tensor]:
    return (self.select(0, i) for i in range(len(self)))


def _to(self: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not args and kwargs.get("dtype") is None:
        kwargs["dtype"] = self.dtype
    if len(args) == 1 and isinstance(args[0], str):
        return aten.to(self, device=args[0], **kwargs)
    return aten.to(self, *args, **kwargs)


def cuda_device(device: str | int | None) -> str:
    return "cuda" if device is None else f"cuda:{device}" if isinstance(device, int) else device


def _new_tensor(self: Tensor, data: Any, dtype: dtype | None = None, device: str | None = None) -> Tensor:
    return tensor(data, dtype or self.dtype, device or (None if self.device == "meta" else self.device))


def _to_array(self: Tensor, dtype: Any = None, copy: bool | None = None) -> Any:
    values = self.numpy()
    return values.astype(values.dtype if dtype is None else dtype, copy=bool(copy))


def _caster(target: dtype) -> Any:
    return lambda self: aten.to.dtype(self, target)


def add_methods() -> None:
    members: dict[str, Any] = {
        name.removeprefix("aten::"): _C.functions[name]
        for name in _C.methods
        if name.startswith("aten::") and not name.startswith("aten::_")
    }
    casts = {"bool": dtype.bool, "int": dtype.int32, "long": dtype.int64, "half": dtype.float16}
    casts |= {"bfloat16": dtype.bfloat16, "float": dtype.float32, "double": dtype.float64}
    casts |= {"cfloat": dtype.complex64, "cdouble": dtype.complex128}
    members |= {name: _caster(target) for name, target in casts.items()}
    members |= {name: property(getattr(aten, name)) for name in ("mT", "mH", "real", "imag")}
    members |= {
        "T": property(aten.numpy_T),
        "H": property(aten.matrix_H),
        "unique": unique,
        "stft": stft,
        "to": _to,
        "where": lambda self, condition, other: aten.where(condition, self, other),
        "__array__": _to_array,
        "__array_priority__": 1000,
        "__deepcopy__": _deep_copy,
        "backward": _backward,
        "cpu": lambda self: self.to("cpu"),
        "type": lambda self, dtype: aten.to.dtype(self, dtype),
        "nelement": Tensor.numel,
        "element_size": lambda self: self.dtype.itemsize,
        "is_floating_point": lambda self: self.dtype.is_floating_point,
        "is_complex": lambda self: self.dtype.is_complex,
        "cuda": lambda self, device=None, non_blocking=False: self.to(cuda_device(device)),
        "is_cuda": property(lambda self: self.device.type == "cuda"),
        "is_cpu": property(lambda self: self.device.type == "cpu"),
        "record_stream": lambda self, stream: _C._gpu.record_stream(self, stream._native),
        "is_meta": property(lambda self: str(self.device) == "meta"),
        "new_tensor": _new_tensor,
        "__len__": _length,
        "__iter__": _iterate,
        "__bool__": aten.is_nonzero,
        "__int__": lambda self: int(self.item()),
        "__float__": lambda self: float(self.item()),
        "__complex__": lambda self: complex(self.item()),
        "__index__": lambda self: operator.index(self.item()),
        "__format__": lambda self, spec: format(self.item(), spec) if spec else repr(self),
        "__neg__": aten.neg,
        "__pos__": aten.positive,
        "__abs__": aten.abs,
        "__invert__": aten.bitwise_not,
        "__pow__": aten.pow,
        "__rpow__": lambda self, base: aten.pow(base, self),
        "__lshift__": aten.bitwise_left_shift,
        "__rshift__": aten.bitwise_right_shift,
        "__iadd__": aten.add_,
        "__isub__": aten.sub_,
        "__imul__": aten.mul_,
        "__itruediv__": aten.div_,
        "__ifloordiv__": aten.floor_divide_,
        "__imod__": aten.remainder_,
        "__ipow__": aten.pow_,
        "__iand__": aten.bitwise_and_,
        "__ior__": aten.bitwise_or_,
        "__ixor__": aten.bitwise_xor_,
    }
    for name, member in members.items():
        setattr(Tensor, name, member)
