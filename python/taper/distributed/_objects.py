"""Collectives on plain objects: None, numbers, strings, bytes, tensors and arrays, in lists, tuples, sets and
dicts. They travel as data, and not as pickles, so no rank runs code from another. Tensors arrive on the
CPU."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from typing import Any

from .. import _C
from .._C import Tensor
from .._tensor import tensor
from ..ops import aten
from ._collectives import all_to_all, all_to_all_single, broadcast, peer
from ._groups import get_group_rank, member_of

__all__ = ["all_gather_object", "broadcast_object_list", "gather_object", "scatter_object_list"]

_BYTE = _C.dtype.uint8
_CONTAINERS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset, "dict": dict}


def _bytes_tensor(data: bytes) -> Tensor:
    import numpy

    return tensor(numpy.frombuffer(data, numpy.uint8))


def _encode(root: Any) -> Tensor:
    """The length of a tree in JSON, that tree, and the bytes of its tensors."""
    blocks: list[Tensor] = []

    def tree(item: Any) -> Any:
        if item is None or isinstance(item, (bool, int, float, str)):
            return item
        if isinstance(item, bytes):
            return ["bytes", tree(_bytes_tensor(item))]
        if isinstance(item, Tensor):
            blocks.append(
                item.detach()
                .cpu()
                .flatten()
                .clone(memory_format=_C.memory_format.contiguous_format)
                .view(_BYTE)
            )
            return ["tensor", item.dtype.name, item.shape]
        if hasattr(item, "__array_interface__"):
            return ["array", tree(tensor(item))]
        for name, kind in _CONTAINERS.items():
            if isinstance(item, kind):
                return [name, *map(tree, item.items() if kind is dict else item)]
        raise TypeError(
            f"cannot send a {type(item).__name__}: only numbers, strings, bytes, tensors and arrays, in "
            "lists, tuples, sets and dicts"
        )

    text = json.dumps(tree(root)).encode()
    return aten.cat([_bytes_tensor(len(text).to_bytes(8, "little") + text), *blocks])


def _decode(data: Tensor) -> Any:
    used = 0

    def take(count: int) -> Tensor:
        nonlocal used
        used += count
        return data[used - count : used].clone()

    def build(tree: Any) -> Any:
        if not isinstance(tree, list):
            return tree
        if tree[0] == "tensor":
            outline = aten.empty(tree[2], dtype=_C.dtype[tree[1]], device="meta")
            return take(outline.numel() * outline.dtype.itemsize).view(outline.dtype).view(outline.shape)
        if tree[0] in ("bytes", "array"):
            array = build(tree[1]).numpy()
            return array.tobytes() if tree[0] == "bytes" else array[()]
        return _CONTAINERS[tree[0]](map(build, tree[1:]))

    return build(json.loads(take(int(take(8).view(_C.dtype.int64))).numpy().tobytes()))


def _exchange(outgoing: Iterable[Tensor | None], group: Any) -> list[Any]:
    """What each member has sent this one, or None."""
    blocks = [aten.empty(0, dtype=_BYTE) if block is None else block for block in outgoing]
    sizes = aten.empty(len(blocks), dtype=_C.dtype.int64)
    all_to_all_single(sizes, tensor([len(block) for block in blocks]), group=group)
    incoming = [aten.empty(size, dtype=_BYTE) for size in sizes.tolist()]
    all_to_all(incoming, blocks, group)
    return [_decode(block) if len(block) else None for block in incoming]


def _checked(objects: Any, count: int) -> Any:
    if objects is None or len(objects) != count:
        raise ValueError(f"the list must have {count} places, not {objects and len(objects)}")
    return objects


def all_gather_object(object_list: list[Any], obj: Any, group: Any = None) -> None:
    if own := member_of(group):
        _checked(object_list, own.size())
        object_list[:] = _exchange([_encode(obj)] * own.size(), own)


def gather_object(
    obj: Any,
    object_gather_list: list[Any] | None = None,
    dst: int | None = None,
    group: Any = None,
    group_dst: int | None = None,
) -> None:
    if own := member_of(group):
        root = get_group_rank(own, peer(own, dst, group_dst) or 0)
        found = _checked(object_gather_list, own.size()) if own.rank() == root else []
        found[:] = _exchange((_encode(obj) if place == root else None for place in range(own.size())), own)


def scatter_object_list(
    scatter_object_output_list: list[Any],
    scatter_object_input_list: Sequence[Any] | None = None,
    src: int | None = None,
    group: Any = None,
    group_src: int | None = None,
) -> None:
    """This rank's object becomes the first of the output list."""
    if own := member_of(group):
        root = get_group_rank(own, peer(own, src, group_src) or 0)
        given = (
            map(_encode, _checked(scatter_object_input_list, own.size()))
            if own.rank() == root
            else [None] * own.size()
        )
        scatter_object_output_list[:1] = [_exchange(given, own)[root]]


def broadcast_object_list(
    object_list: list[Any],
    src: int | None = None,
    group: Any = None,
    device: Any = None,
    group_src: int | None = None,
) -> None:
    if own := member_of(group):
        root = peer(own, src, group_src) or 0
        sent = _encode(object_list) if own.rank() == get_group_rank(own, root) else None
        size = tensor(0 if sent is None else len(sent))
        broadcast(size, root, own)
        data = aten.empty(size.item(), dtype=_BYTE) if sent is None else sent
        broadcast(data, root, own)
        if sent is None:
            object_list[:] = _checked(_decode(data), len(object_list))
