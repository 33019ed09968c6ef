"""Joins examples into a batch."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any

from .... import _C
from ...._creation import as_tensor, tensor
from ....ops import aten

CollateFunctions = dict[Any, Callable[..., Any]]


def _same_container(original: Any, parts: Any) -> Any:
    """Puts `parts`, a dict or a list, into the type of `original` if that type accepts them.

    As in PyTorch, a plain tuple becomes a list.
    """
    if type(original) is type(parts):
        return parts
    if isinstance(original, tuple):
        return type(original)(*parts) if hasattr(original, "_fields") else parts
    with contextlib.suppress(TypeError):
        if not isinstance(original, (MutableMapping, MutableSequence)):
            return type(original)(parts)
        # A copy keeps the container's other attributes, and needs no knowledge of its constructor.
        container = copy.copy(original)
        for key, part in parts.items() if isinstance(parts, dict) else enumerate(parts):
            container[key] = part
        return container
    return parts


def _is_array(item: Any) -> bool:
    """Recognizes the arrays and scalars of NumPy, and other libraries' tensors, without importing any."""
    return hasattr(item, "dtype") and (hasattr(item, "__array_interface__") or hasattr(item, "__dlpack__"))


def _holds_numbers(array: Any) -> bool:
    return getattr(array.dtype, "kind", "f") not in "OSU"


def default_convert(data: Any) -> Any:
    """Makes a tensor of each array of numbers in one example."""
    if isinstance(data, _C.Tensor):
        return data
    if _is_array(data):
        return as_tensor(data) if _holds_numbers(data) else data
    if isinstance(data, Mapping):
        return _same_container(data, {key: default_convert(value) for key, value in data.items()})
    if isinstance(data, Sequence) and not isinstance(data, (str, bytes)):
        return _same_container(data, [default_convert(item) for item in data])
    return data


def collate(batch: Sequence[Any], *, collate_fn_map: CollateFunctions | None = None) -> Any:
    """Joins what stands at the same place in each example's dicts, lists and tuples.

    `collate_fn_map` maps a type, or a tuple of types, to a function with this signature that joins such
    items.
    """
    first = batch[0]
    if collate_fn_map:
        function = collate_fn_map.get(type(first)) or next(
            (function for kind, function in collate_fn_map.items() if isinstance(first, kind)), None
        )
        if function:
            return function(batch, collate_fn_map=collate_fn_map)
    if isinstance(first, Mapping):
        columns = {key: [item[key] for item in batch] for key in first}
        parts = {key: collate(column, collate_fn_map=collate_fn_map) for key, column in columns.items()}
        return _same_container(first, parts)
    if not isinstance(first, Sequence) or isinstance(first, str):
        raise TypeError(f"examples that hold a {type(first).__name__} need a collate_fn")
    lengths = set(map(len, batch))
    if len(lengths) > 1:
        raise _C.Error(f"the examples hold lists of the lengths {sorted(lengths)}. Pad them in a collate_fn")
    return _same_container(first, [collate(column, collate_fn_map=collate_fn_map) for column in zip(*batch)])


class _IsArray(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return _is_array(instance) and not isinstance(instance, (str, bytes))


class _Array(metaclass=_IsArray):
    """The key of `default_collate_fn_map` for the arrays of other libraries."""


def collate_tensor_fn(batch: Sequence[Any], *, collate_fn_map: CollateFunctions | None = None) -> Any:
    return aten.stack(list(batch))


def collate_numpy_array_fn(batch: Sequence[Any], *, collate_fn_map: CollateFunctions | None = None) -> Any:
    if not _holds_numbers(batch[0]):
        raise TypeError(f"examples that hold an array of {batch[0].dtype} need a collate_fn")
    if not hasattr(batch[0], "__len__"):  # NumPy's scalars convert faster all together.
        return tensor(list(batch))
    return collate([as_tensor(item) for item in batch], collate_fn_map=collate_fn_map)


def collate_float_fn(batch: Sequence[Any], *, collate_fn_map: CollateFunctions | None = None) -> Any:
    return tensor(list(batch), _C.dtype.float64)


def collate_int_fn(batch: Sequence[Any], *, collate_fn_map: CollateFunctions | None = None) -> Any:
    return tensor(list(batch))


def collate_str_fn(batch: Sequence[Any], *, collate_fn_map: CollateFunctions | None = None) -> Any:
    return batch


default_collate_fn_map: CollateFunctions = {
    _C.Tensor: collate_tensor_fn,
    _Array: collate_numpy_array_fn,
    float: collate_float_fn,
    int: collate_int_fn,
    str: collate_str_fn,
    bytes: collate_str_fn,
}


def default_collate(batch: Sequence[Any]) -> Any:
    """Stacks the tensors, arrays and numbers that stand at the same place in each example."""
    return collate(batch, collate_fn_map=default_collate_fn_map)
