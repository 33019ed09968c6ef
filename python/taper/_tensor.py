"""The parts of Tensor that follow Python's protocols: indexing, conversion and in-place arithmetic."""

from __future__ import annotations

import array
import operator
from collections.abc import Iterator
from typing import Any

from . import _C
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
    kinds = {type(item) for item in items}
    if not kinds <= {bool, int, float}:
        return None
    flat = _C.from_dlpack(array.array("q" if kinds and float not in kinds else "d", items))
    return aten.view(flat.bool() if kinds == {bool} else flat, shape)


def tensor(data: Any, dtype: dtype | None = None) -> Tensor:
    """A copy of nested lists, a number or an array. Python's floats become float32."""
    is_numpy = hasattr(data, "__array_interface__")
    result = _C.from_dlpack(data) if hasattr(data, "__dlpack__") and not is_numpy else _from_numbers(data)
    if result is None:
        import numpy as np

        values = np.asarray(data)
        result = _C.from_numpy(values.astype(values.dtype.newbyteorder("="), order="C"))
    if dtype is None and not hasattr(data, "dtype"):
        narrower = {_C.dtype.float64: _C.dtype.float32, _C.dtype.complex128: _C.dtype.complex64}
        dtype = narrower.get(result.dtype)
    return result.to(dtype or result.dtype, copy=True)


def _as_index(item: Any) -> Any:
    if isinstance(item, (list, tuple)):
        return tensor(item, None if item else dtype.int64)
    if isinstance(item, bool) or item is None or item is ... or isinstance(item, slice):
        return item
    if not hasattr(item, "__dlpack__"):
        return operator.index(item)
    index = item if isinstance(item, Tensor) else tensor(item)
    if index.ndim == 0 and index.dtype in (dtype.int64, dtype.int32, dtype.bool):
        return index.item()
    return index


def _dimensions_taken(item: Any) -> int:
    if isinstance(item, Tensor) and item.dtype in (dtype.bool, dtype.uint8):
        return item.ndim
    return 0 if item is None or item is ... or isinstance(item, bool) else 1


def _select(view: Tensor, key: Any) -> tuple[Tensor, list[Tensor | None]]:
    """Applies integers and slices, and returns the indices that remain for aten.index."""
    items = [_as_index(item) for item in (key if isinstance(key, tuple) else (key,))]
    spare = view.ndim - sum(map(_dimensions_taken, items))
    if spare < 0 or sum(item is ... for item in items) > 1:
        raise IndexError(f"too many indices or ellipses for a tensor of shape {view.shape}")
    view, dim = view.alias(), 0
    indices: list[Tensor | None] = []
    for item in items:
        if isinstance(item, bool):
            view, item = view.unsqueeze(dim), tensor([item])
        if isinstance(item, int):
            view = view.select(dim, item)
        elif isinstance(item, Tensor):
            indices.append(item)
            dim += _dimensions_taken(item)
        else:
            if item is None:
                view = view.unsqueeze(dim)
            elif item is not ...:
                view = view.slice(dim, item.start, item.stop, 1 if item.step is None else item.step)
            count = spare if item is ... else 1
            indices += [None] * count
            dim += count
    while indices and indices[-1] is None:
        indices.pop()
    return view, indices


def _get_item(self: Tensor, key: Any) -> Tensor:
    view, indices = _select(self, key)
    return view.index(indices) if indices else view


def _set_item(self: Tensor, key: Any, value: Any) -> None:
    view, indices = _select(self, key)
    source = tensor(value, self.dtype)
    while not indices and source.ndim > view.ndim and source.shape[0] == 1:
        source = source.select(0, 0)
    _ = view.index_put_(indices, source) if indices else view.copy_(source)


def _length(self: Tensor) -> int:
    if self.ndim == 0:
        raise TypeError("a tensor with no dimensions has no length")
    return self.shape[0]


def _iterate(self: Tensor) -> Iterator[Tensor]:
    return (self.select(0, i) for i in range(len(self)))


def _to(self: Tensor, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and isinstance(args[0], str):
        return aten.to(self, device=args[0], **kwargs)
    return aten.to(self, *args, **kwargs)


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
    members |= {name: _caster(target) for name, target in casts.items()}
    members |= {name: property(getattr(aten, name)) for name in ("mT", "real", "imag")}
    members |= {
        "T": property(aten.numpy_T),
        "to": _to,
        "where": lambda self, condition, other: aten.where(condition, self, other),
        "__array__": _to_array,
        "__array_priority__": 1000,
        "__getitem__": _get_item,
        "__setitem__": _set_item,
        "__len__": _length,
        "__iter__": _iterate,
        "__bool__": aten.is_nonzero,
        "__int__": lambda self: int(self.item()),
        "__float__": lambda self: float(self.item()),
        "__index__": lambda self: operator.index(self.item()),
        "__format__": lambda self, spec: format(self.item(), spec) if spec else repr(self),
        "__neg__": aten.neg,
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
