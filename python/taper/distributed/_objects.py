"""Collectives on Python objects.

An object may hold None, numbers, strings, bytes, tensors and arrays, in lists, tuples, sets and dicts.
Objects are sent as JSON and raw bytes instead of pickles, so no rank runs code from another rank. Tensors
arrive on the CPU.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from typing import Any

from .. import _C
from .._C import Tensor
from .._tensor import tensor
from ..ops import aten
from ._collectives import all_to_all, all_to_all_single, broadcast, peer
from ._groups import get_group_rank, resolve_group

__all__ = ["all_gather_object", "broadcast_object_list", "gather_object", "scatter_object_list"]

_BYTE = _C.dtype.uint8
_CONTAINERS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset, "dict": dict}


def _bytes_tensor(data: bytes) -> Tensor:
    import numpy

    return tensor(numpy.frombuffer(data, numpy.uint8))


def _encode(root: Any) -> Tensor:
    """Serializes an object as a vector of bytes.

    The vector holds the length of a JSON text as 8 bytes, that text, and then the data of each tensor. In
    the JSON, a list begins with a tag such as "tuple" or "tensor".
    """
    blocks: list[Tensor] = []

    def to_json(item: Any) -> Any:
        if item is None or isinstance(item, (bool, int, float, str)):
            return item
        if isinstance(item, bytes):
            return ["bytes", to_json(_bytes_tensor(item))]
        if isinstance(item, Tensor):
            flat = item.detach().cpu().flatten()
            blocks.append(flat.clone(memory_format=_C.memory_format.contiguous_format).view(_BYTE))
            return ["tensor", item.dtype.name, item.shape]
        if hasattr(item, "__array_interface__"):
            return ["array", to_json(tensor(item))]
        for name, kind in _CONTAINERS.items():
            if isinstance(item, kind):
                children = item.items() if kind is dict else item
                return [name, *map(to_json, children)]
        raise TypeError(
            f"cannot send a {type(item).__name__}: only numbers, strings, bytes, tensors and arrays, in "
            "lists, tuples, sets and dicts"
        )

    text = json.dumps(to_json(root)).encode()
    return aten.cat([_bytes_tensor(len(text).to_bytes(8, "little") + text), *blocks])


def _decode(data: Tensor) -> Any:
    """Rebuilds the object that `_encode` serialized."""
    offset = 0

    def take(count: int) -> Tensor:
        nonlocal offset
        offset += count
        return data[offset - count : offset].clone()

    def build(tree: Any) -> Any:
        if not isinstance(tree, list):
            return tree
        if tree[0] == "tensor":
            meta = aten.empty(tree[2], dtype=_C.dtype[tree[1]], device="meta")
            return take(meta.numel() * meta.dtype.itemsize).view(meta.dtype).view(meta.shape)
        if tree[0] in ("bytes", "array"):
            array = build(tree[1]).numpy()
            return array.tobytes() if tree[0] == "bytes" else array[()]
        return _CONTAINERS[tree[0]](map(build, tree[1:]))

    text_length = int(take(8).view(_C.dtype.int64))
    text = take(text_length).numpy().tobytes()
    return build(json.loads(text))


def _exchange(outgoing: Iterable[Tensor | None], group: Any) -> list[Any]:
    """Sends an encoded object or None to each member, and returns what each member sent."""
    blocks = [aten.empty(0, dtype=_BYTE) if block is None else block for block in outgoing]
    sizes = aten.empty(len(blocks), dtype=_C.dtype.int64)
    all_to_all_single(sizes, tensor([len(block) for block in blocks]), group=group)
    incoming = [aten.empty(size, dtype=_BYTE) for size in sizes.tolist()]
    all_to_all(incoming, blocks, group)
    return [_decode(block) if len(block) else None for block in incoming]


def _check_length(objects: Any, count: int) -> Any:
    if objects is None or len(objects) != count:
        raise ValueError(f"the list must have {count} items, not {objects and len(objects)}")
    return objects


def all_gather_object(object_list: list[Any], obj: Any, group: Any = None) -> None:
    resolved = resolve_group(group)
    if not resolved:
        return
    _check_length(object_list, resolved.size())
    object_list[:] = _exchange([_encode(obj)] * resolved.size(), resolved)


def gather_object(
    obj: Any,
    object_gather_list: list[Any] | None = None,
    dst: int | None = None,
    group: Any = None,
    group_dst: int | None = None,
) -> None:
    resolved = resolve_group(group)
    if not resolved:
        return
    root = get_group_rank(resolved, peer(resolved, dst, group_dst) or 0)
    gathered = _check_length(object_gather_list, resolved.size()) if resolved.rank() == root else []
    outgoing = [_encode(obj) if rank == root else None for rank in range(resolved.size())]
    gathered[:] = _exchange(outgoing, resolved)


def scatter_object_list(
    scatter_object_output_list: list[Any],
    scatter_object_input_list: Sequence[Any] | None = None,
    src: int | None = None,
    group: Any = None,
    group_src: int | None = None,
) -> None:
    """Sends one object to each rank, where the object becomes the first item of the output list."""
    resolved = resolve_group(group)
    if not resolved:
        return
    root = get_group_rank(resolved, peer(resolved, src, group_src) or 0)
    outgoing: list[Tensor | None] = [None] * resolved.size()
    if resolved.rank() == root:
        outgoing = [_encode(item) for item in _check_length(scatter_object_input_list, resolved.size())]
    scatter_object_output_list[:1] = [_exchange(outgoing, resolved)[root]]


def broadcast_object_list(
    object_list: list[Any],
    src: int | None = None,
    group: Any = None,
    device: Any = None,
    group_src: int | None = None,
) -> None:
    resolved = resolve_group(group)
    if not resolved:
        return
    root = peer(resolved, src, group_src) or 0
    sent = _encode(object_list) if resolved.rank() == get_group_rank(resolved, root) else None
    size = tensor(0 if sent is None else len(sent))
    broadcast(size, root, resolved)
    data = aten.empty(size.item(), dtype=_BYTE) if sent is None else sent
    broadcast(data, root, resolved)
    if sent is None:
        object_list[:] = _check_length(_decode(data), len(object_list))
