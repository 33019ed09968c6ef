"""Divides a checkpoint's nested dicts among its shards, and puts the dicts together again.

Each rank writes one shard, which is {"common": tree, "own": tree}. The common tree of the first shard holds
every value that was equal on all ranks. The own tree of each shard holds the rest of that rank's state.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from .. import _C
from .._C import Tensor
from .._optional import distributed as _core
from .._tensor import tensor

# The key that marks a dict whose whole is the union of all ranks' entries.
SHARED_OUT = "taper.shared_out"
# A dict that is split between the common tree and an own tree lists all of that rank's keys, in order, under
# this key in the own tree.
_KEYS = "taper.keys"
_ABSENT: Any = object()  # Marks a missing value, since None is a valid value.


def _describe(value: Any, tensors: list[Tensor]) -> str:
    """Describes a value apart from its tensors, and appends those tensors to `tensors`."""
    if hasattr(value, "__dlpack__"):
        tensors.append(value if isinstance(value, Tensor) else tensor(value))
        return "tensor"
    if isinstance(value, Mapping | list | tuple):
        items = value.items() if isinstance(value, Mapping) else value
        return f"{type(value).__name__}({', '.join(_describe(item, tensors) for item in items)})"
    return ascii(value)


def entries_of(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[str, list[Tensor]]]:
    """Yields what ranks compare: a description and the tensors of each dict and value, outermost first."""
    if isinstance(value, Mapping):
        yield f"{path!a} is a dict", []
        for key, item in value.items():
            yield from entries_of(item, (*path, key))
    else:
        tensors: list[Tensor] = []
        yield f"{path!a} = {_describe(value, tensors)}", tensors


def _split(value: Any, parts: Iterator[Any]) -> tuple[Any, Any]:
    """Returns the value's share of the common tree and of the own tree. Either may be `_ABSENT`."""
    part = next(parts)
    common = own = value
    has_own = part == _core.Part.OWN
    if isinstance(value, Mapping):
        trees = {key: _split(item, parts) for key, item in value.items()}
        common = {key: tree for key, (tree, _) in trees.items() if tree is not _ABSENT}
        own = {key: tree for key, (_, tree) in trees.items() if tree is not _ABSENT}
        if own and not has_own:  # All ranks have this dict, but some of its entries are this rank's own.
            own[_KEYS] = list(value)
            has_own = True
    has_common = part == _core.Part.COMMON
    return (common if has_common else _ABSENT), (own if has_own else _ABSENT)


def shard_of(state: Any, parts: Iterable[Any]) -> dict[str, Any]:
    """Returns this rank's shard. `parts` says which tree each entry of `entries_of(state)` belongs to."""
    trees = zip(("common", "own"), _split(state, iter(parts)))
    return {name: tree for name, tree in trees if tree is not _ABSENT}


def _item(tree: Any, key: Any) -> Any:
    return tree.get(key, _ABSENT) if isinstance(tree, dict) else _ABSENT


def _part(shard: dict[str, Any], part: str) -> Any:
    """Returns a shard's "common" or "own" tree. A shard from C++ is flat, with names such as "own.weight"."""
    if part in shard:
        return shard[part]
    return {name.partition(".")[2]: t for name, t in shard.items() if name.startswith(f"{part}.")}


def _names(trees: Iterable[Any]) -> list[Any]:
    """Returns the keys of all the trees that are dicts, in order, without duplicates or marker keys."""
    keys = (key for tree in trees if isinstance(tree, dict) for key in tree)
    return [key for key in dict.fromkeys(keys) if key not in (SHARED_OUT, _KEYS)]


def _union(trees: list[Any]) -> Any:
    """Merges the shards of a version 1 checkpoint. The first shard that has an entry provides its value."""
    present = [tree for tree in trees if tree is not _ABSENT]
    if len(present) == 1 or not isinstance(present[0], dict):
        return present[0]
    return {key: _union([_item(tree, key) for tree in present]) for key in _names(present)}


def _are_equal(first: Any, second: Any) -> bool:
    ours: list[Tensor] = []
    theirs: list[Tensor] = []
    if _describe(first, ours) != _describe(second, theirs):
        return False
    return all(a.dtype == b.dtype and a.equal(b) for a, b in zip(ours, theirs))


@dataclasses.dataclass(frozen=True)
class Saved:
    """One node of a checkpoint's nested dicts, with its value in the common tree and in each own tree."""

    folder: str | os.PathLike[str]
    saver: int | None  # The rank whose own values this process takes.
    name: str
    common: Any
    own: list[Any]  # One for each rank that saved.

    @classmethod
    def read(cls, folder: str | os.PathLike[str], rank: int | None, group: Any) -> Saved:
        paths, has_parts = _core.read_index(folder)
        saver = _core.saver_for(len(paths), rank, group)
        shards = [_C.load(path, weights_only=True) for path in paths]
        if not has_parts:
            return cls(folder, saver, "", _union(shards), [_ABSENT] * len(shards))
        return cls(folder, saver, "", _part(shards[0], "common"), [_part(shard, "own") for shard in shards])

    def names(self) -> list[Any]:
        """Returns the keys that any rank has in this node."""
        return _names([self.common, *self.own])

    def child(self, key: Any) -> Saved:
        name = f"{self.name}.{key}" if self.name else str(key)
        common = _item(self.common, key)
        own = [_item(tree, key) for tree in self.own]
        if all(tree is _ABSENT for tree in (common, *own)):
            raise KeyError(f"the checkpoint has no '{name}'")
        return dataclasses.replace(self, name=name, common=common, own=own)

    def value(self) -> Any:
        """Returns the value that this process loads. A value that differed between ranks needs a `saver`."""
        own = _ABSENT if self.saver is None else self.own[self.saver]
        if isinstance(self.common, dict):
            return {key: self.child(key).value() for key in self._keys(own)}
        if own is not _ABSENT:
            return own
        if self.common is not _ABSENT:
            return self.common
        first, *others = (tree for tree in self.own if tree is not _ABSENT)
        if all(_are_equal(first, other) for other in others):
            return first
        if self.saver is None:
            _core.refuse_entry(self.folder, self.name, len(self.own))
        raise KeyError(f"the checkpoint has no '{self.name}' for rank {self.saver}")

    def _keys(self, own: Any) -> list[Any]:
        """Returns the keys of the dict that this process loads."""
        if SHARED_OUT in self.common:
            return sorted(self.names())
        if self.saver is not None:
            return list(self.common if own is _ABSENT else own[_KEYS])
        for key in self.names():
            if key not in self.common:
                _core.refuse_entry(self.folder, self.child(key).name, len(self.own))
        return list(self.common)
