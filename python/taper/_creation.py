"""Makes tensors from Python numbers, nested lists and arrays."""

from __future__ import annotations

import array
import functools
from collections.abc import Iterable, Sequence
from typing import Any

from . import _C
from ._C import Tensor, dtype
from .ops import aten

_NUMBERS = frozenset((bool, int, float, complex))
_MAX_DIMS = 64


def promote_types(type1: dtype, type2: dtype) -> dtype:
    return _C._promote_types(type1, type2)


def _is_list(item: object) -> bool:
    return type(item) not in _NUMBERS and isinstance(item, Sequence) and not isinstance(item, (str, bytes))


def _flattened(data: Any) -> tuple[list[int], list[Any]]:
    """Returns the shape of nested lists, and their innermost items in order."""
    shape: list[int] = []
    items = [data]
    while items and all(map(_is_list, items)):
        if len({len(item) for item in items}) > 1 or len(shape) == _MAX_DIMS:
            raise ValueError(f"the lists at depth {len(shape)} differ in length, or are nested too deep")
        shape.append(len(items[0]))
        items = [inner for item in items for inner in item]
    return shape, items


def _check_range(numbers: list[Any], target: dtype) -> None:
    """Refuses numbers that an integer dtype cannot hold.

    As in PyTorch, an unsigned dtype accepts a negative number, which wraps around.
    """
    if not numbers:
        return
    bits = 8 * target.itemsize
    if target.name.startswith("u"):
        low = 1 - 2**bits
        high = 2**bits
    else:
        low = -(2 ** (bits - 1))
        high = 2 ** (bits - 1)
    for number in (min(numbers), max(numbers)):
        if not low <= number < high:
            raise _C.Error(f"{number} does not fit in {target.name}")


def _packed(type_code: str, numbers: Iterable[Any], target: dtype) -> Tensor:
    """Packs numbers into an `array.array` with the given type code, and copies that to a tensor."""
    return aten.to.dtype(_C.from_dlpack(array.array(type_code, numbers)), target, False, True)


def _default_dtype(kinds: set[type]) -> dtype:
    """Returns the dtype for the widest of the given types of number."""
    if complex in kinds:
        return _C.get_default_dtype().to_complex()
    if float in kinds or not kinds:
        return _C.get_default_dtype()
    return dtype.int64 if int in kinds else dtype.bool


def _from_numbers(numbers: list[Any], kinds: set[type], target: dtype | None) -> Tensor:
    """Makes a vector from Python numbers, whose types are `kinds`, without importing NumPy."""
    if target is None:
        target = _default_dtype(kinds)
    if complex in kinds:
        if not target.is_complex:
            raise TypeError(f"a complex number cannot be converted to {target.name}")
        parts = array.array("d", (part for n in numbers for part in (n.real, n.imag)))
        return aten.view_as_complex(_C.from_dlpack(parts).view(-1, 2)).to(target, copy=True)
    if target.is_floating_point or target.is_complex or target is dtype.bool:
        return _packed("d", numbers, target)
    _check_range(numbers, target)
    whole = map(int, numbers) if float in kinds else numbers
    return _packed("Q" if target is dtype.uint64 else "q", whole, target)


def _from_array(data: Any) -> Tensor:
    """Converts an array or a tensor. The result may share the memory of `data`."""
    if isinstance(data, Tensor):
        return data.detach()
    if hasattr(data, "__dlpack__") and not hasattr(data, "__array_interface__"):
        return _C._read_array(data)
    import numpy as np

    return _C._read_array(np.asarray(data))


def _from_lists(data: Any, target: dtype | None) -> Tensor:
    """Converts nested lists, whose items may be numbers, arrays or tensors."""
    shape, items = _flattened(data)
    kinds = {type(item) for item in items}
    if kinds <= _NUMBERS:
        return _from_numbers(items, kinds, target).view(shape)
    # Arrays and NumPy scalars have dtypes of their own, which take part in type promotion.
    are_scalars = all(hasattr(kind, "__array_interface__") and not hasattr(kind, "__len__") for kind in kinds)
    if are_scalars and len(kinds) == 1:
        return _from_array(items).to(dtype=target, copy=True).view(shape)
    parts = [_from_item(item, target) for item in items]
    if target is None:
        target = functools.reduce(promote_types, (part.dtype for part in parts))
        # Python's numbers are converted again, to the final dtype, so that they are rounded only once.
        for i, item in enumerate(items):
            if not hasattr(item, "dtype"):
                parts[i] = _from_item(item, target)
    if len({part.shape for part in parts}) > 1:
        raise ValueError(f"the items at depth {len(shape)} differ in shape")
    return aten.stack([part.to("cpu", target) for part in parts]).view([*shape, *parts[0].shape])


def _from_item(item: Any, target: dtype | None) -> Tensor:
    """Converts one item of a list that holds more than plain numbers."""
    if _is_list(item):
        return _from_lists(item, target)
    # A subclass of a number, such as an IntEnum, counts as that number. NumPy's scalars keep their dtypes.
    kind = next((kind for kind in (bool, int, float, complex) if isinstance(item, kind)), None)
    if kind is not None and not hasattr(item, "dtype"):
        return _from_lists(kind(item), target)
    part = _from_array(item)
    # PyTorch reads a tensor of one element as a number, whatever its shape.
    return part.reshape(()) if part.numel() == 1 and hasattr(item, "numel") else part


def from_data(data: Any, target: dtype | None) -> Tensor:
    """Returns a copy of nested lists, a number or an array, whatever the default device is."""
    if hasattr(data, "__dlpack__") or hasattr(data, "__array_interface__"):
        return _from_array(data).to(dtype=target, copy=True)
    return _from_lists(data, None if target is None else _C._as_dtype(target))


def tensor(
    data: Any,
    dtype: dtype | None = None,
    device: str | None = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """Returns a copy of nested lists, a number or an array. Python's floats get the default dtype."""
    result = from_data(data, dtype)
    if device is not None or _C._default_device():
        result = result.to(_C._default_device() if device is None else device)
    if pin_memory:
        result = result.pin_memory()
    return result.requires_grad_() if requires_grad else result


def as_tensor(data: Any, dtype: dtype | None = None, device: str | None = None) -> Tensor:
    """Converts like `tensor()`, but shares the memory where it can."""
    try:
        shared = data if isinstance(data, Tensor) else _C.from_dlpack(data)
    except (TypeError, _C.Error):
        return tensor(data, dtype, device)
    return shared.to(dtype=dtype, device=(_C._default_device() or None) if device is None else device)


def from_legacy_arguments(args: tuple[Any, ...], target: dtype | None = None, device: str = "") -> Tensor:
    """Implements `Tensor(...)` and its typed forms, which take sizes, a `Size`, values or a tensor."""
    first = args[0] if len(args) == 1 else None
    if isinstance(first, Tensor):
        return first.to(device or None, target or first.dtype).alias()
    options: dict[str, Any] = {"dtype": target or _C.get_default_dtype(), "device": device or "cpu"}
    if isinstance(first, _C.Size):
        return aten.empty(first, **options)
    if hasattr(first, "__len__"):
        return as_tensor(first, **options)
    return aten.empty(args or [0], **options)
