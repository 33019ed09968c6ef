"""How a checkpoint's nested dicts are divided among its shards, and put together again.

A shard is {"common": tree, "own": tree}. The first shard's common tree has all that the ranks had alike, and
each own tree has the rest of one rank's state.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from .. import _C
from .._C import Tensor
from .._C import _distributed as _core
from .._tensor import tensor

# The key that marks a dict whose whole is the union of all ranks' entries.
SHARED_OUT = "taper.shared_out"
# In a dict of an own tree that has a common counterpart: all of that rank's keys, in order.
_KEYS = "taper.keys"
_ABSENT: Any = object()


def _described(value: Any, tensors: list[Tensor]) -> str:
    """All of a value but its tensors, which are added to the list."""
    if hasattr(value, "__dlpack__"):
        tensors.append(value if isinstance(value, Tensor) else tensor(value))
        return "tensor"
    if isinstance(value, Mapping | list | tuple):
        items = value.items() if isinstance(value, Mapping) else value
        return f"{type(value).__name__}({', '.join(_described(item, tensors) for item in items)})"
    return ascii(value)


def entries_of(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[str, list[Tensor]]]:
    """What the ranks compare: a description and the tensors of each dict and each value, outermost first."""
    if isinstance(value, Mapping):
        yield f"{path!a} is a dict", []
        for key, item in value.items():
            yield from entries_of(item, (*path, key))
    else:
        tensors: list[Tensor] = []
        yield f"{path!a} = {_described(value, tensors)}", tensors


def _divided(value: Any, parts: Iterator[Any]) -> tuple[Any, Any]:
    """Its common tree and its own tree."""
    part = next(parts)
    common = own = value
    if isinstance(value, Mapping):
        trees = {key: _divided(item, parts) for key, item in value.items()}
        common = {key: tree for key, (tree, _) in trees.items() if tree is not _ABSENT}
        own = {key: tree for key, (_, tree) in trees.items() if tree is not _ABSENT}
        if own and part != _core.Part.OWN:
            return common if part == _core.Part.COMMON else _ABSENT, own | {_KEYS: list(value)}
    return common if part == _core.Part.COMMON else _ABSENT, own if part == _core.Part.OWN else _ABSENT


def shard_of(state: Any, parts: Iterable[Any]) -> dict[str, Any]:
    """`parts` says where each of entries_of(state) belongs."""
    trees = zip(("common", "own"), _divided(state, iter(parts)))
    return {name: tree for name, tree in trees if tree is not _ABSENT}


def _item(tree: Any, key: Any) -> Any:
    return tree.get(key, _ABSENT) if isinstance(tree, dict) else _ABSENT


def _part(shard: dict[str, Any], part: str) -> Any:
    """C++ has no nested dicts, and joins the part to each name with a dot."""
    if part in shard:
        return shard[part]
    return {name.partition(".")[2]: t for name, t in shard.items() if name.startswith(f"{part}.")}


def _names(trees: Iterable[Any]) -> list[Any]:
    keys = (key for tree in trees if isinstance(tree, dict) for key in tree)
    return [key for key in dict.fromkeys(keys) if key not in (SHARED_OUT, _KEYS)]


def _union(trees: list[Any]) -> Any:
    """Of the shards of version 1, in which the first one with an entry counts."""
    present = [tree for tree in trees if tree is not _ABSENT]
    if len(present) == 1 or not isinstance(present[0], dict):
        return present[0]
    return {key: _union([_item(tree, key) for tree in present]) for key in _names(present)}


def _are_alike(first: Any, second: Any) -> bool:
    ours: list[Tensor] = []
    theirs: list[Tensor] = []
    if _described(first, ours) != _described(second, theirs):
        return False
    return all(a.dtype == b.dtype and a.equal(b) for a, b in zip(ours, theirs))


@dataclasses.dataclass(frozen=True)
class Saved:
    """One place in a checkpoint's nested dicts."""

    folder: str | os.PathLike[str]
    saver: int | None  # The rank whose own values this process takes.
    name: str
    common: Any
    own: list[Any]  # By rank.

    @classmethod
    def read(cls, folder: str | os.PathLike[str], rank: int | None, group: Any) -> Saved:
        paths, has_parts = _core.read_index(folder)
        saver = _core.saver_for(len(paths), rank, group)
        shards = [_C.load(path, weights_only=True) for path in paths]
        if not has_parts:
            return cls(folder, saver, "", _union(shards), [_ABSENT] * len(shards))
        return cls(folder, saver, "", _part(shards[0], "common"), [_part(shard, "own") for shard in shards])

    def names(self) -> list[Any]:
        """The keys that any rank has here."""
        return _names([self.common, *self.own])

    def child(self, key: Any) -> Saved:
        name = f"{self.name}.{key}" if self.name else str(key)
        common, own = _item(self.common, key), [_item(tree, key) for tree in self.own]
        if all(tree is _ABSENT for tree in (common, *own)):
            raise KeyError(f"the checkpoint has no '{name}'")
        return dataclasses.replace(self, name=name, common=common, own=own)

    def value(self) -> Any:
        own = _ABSENT if self.saver is None else self.own[self.saver]
        if isinstance(self.common, dict):
            return {key: self.child(key).value() for key in self._keys(own)}
        if own is not _ABSENT:
            return own
        if self.common is not _ABSENT:
            return self.common
        first, *others = (tree for tree in self.own if tree is not _ABSENT)
        if all(_are_alike(first, other) for other in others):
            return first
        if self.saver is None:
            _core.refuse_entry(self.folder, self.name, len(self.own))
        raise KeyError(f"the checkpoint has no '{self.name}' for rank {self.saver}")

    def _keys(self, own: Any) -> list[Any]:
        """Those of the dict that this process is to have."""
        if SHARED_OUT in self.common:
            return sorted(self.names())
        if self.saver is not None:
            return list(self.common if own is _ABSENT else own[_KEYS])
        for key in self.names():
            if key not in self.common:
                _core.refuse_entry(self.folder, self.child(key).name, len(self.own))
        return list(self.common)
