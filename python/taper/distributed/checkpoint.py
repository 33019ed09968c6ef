"""Checkpoints that all ranks write together, and that any number of ranks can resume from.

state = {"model": model, "optimizer": optimizer, "step": step}
checkpoint.save(state, checkpoint_id="run/latest")
checkpoint.load(state, checkpoint_id="run/latest")
"""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping
from functools import partial
from typing import Any

from .. import _C
from .._C import Tensor
from .._C import _distributed as _core
from ..nn import Module
from ._groups import is_initialized, member_of, own
from ._shards import SHARED_OUT, Saved, entries_of, shard_of
from .optim import ZeroRedundancyOptimizer

__all__ = ["load", "save"]

_WRAPPER = "module."  # What DistributedDataParallel puts before the names of its model.


def _has_state(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _as_data(value: Any) -> Any:
    """With each object's state in its place."""
    if isinstance(value, ZeroRedundancyOptimizer):
        share = value.optim.state_dict()
        return share | {"state": {SHARED_OUT: True} | share["state"]}
    if _has_state(value):
        return value.state_dict()
    return {key: _as_data(item) for key, item in value.items()} if isinstance(value, Mapping) else value


def save(
    state_dict: Mapping[str, Any], *, checkpoint_id: str | os.PathLike[str], process_group: Any = None
) -> None:
    """Saves a checkpoint. Every rank must call it, with a folder that the ranks share.

    The state holds, in nested dicts, what `taper.save()` takes and objects that have a `state_dict()`. A
    value that is equal on all ranks is stored once, and any other value once for each rank. The folder's
    old checkpoint stays until the new one is complete.
    """
    group = own(process_group) if is_initialized() else None
    failure = None
    try:
        data = _as_data(state_dict)
        entries = list(entries_of(data))
    except Exception as error:  # The other ranks wait for this one, and learn of it when they write.
        failure, entries = error, []
    parts = _core.parts_of(entries, group)

    def write(file: bytes) -> None:
        if failure is not None:
            raise failure
        _C.save(shard_of(data, parts), file)

    _core.write_shards(checkpoint_id, group, write)


def _unwrapped(name: str) -> str:
    *path, last = name.split(".")
    return ".".join([*(part for part in path if f"{part}." != _WRAPPER), last])


def _renamed(saved: Collection[Any], wanted: Collection[Any]) -> dict[Any, Any]:
    """The saved names, by what they are called once DistributedDataParallel is put on or taken off, around
    the whole model or around parts of it."""
    choices = [{name: name for name in saved}]
    if all(isinstance(name, str) for name in (*saved, *wanted)):
        # A model may have a part called `module` of its own, so the whole model's prefix is tried first.
        choices.append({_WRAPPER + name: name for name in saved})
        choices.append({name.removeprefix(_WRAPPER): name for name in saved})
        plain = {_unwrapped(name): name for name in wanted}
        if len(plain) == len(wanted):
            choices.append({plain.get(_unwrapped(name), name): name for name in saved})
    distinct = (names for names in choices if len(names) == len(saved))
    return max(distinct, key=lambda names: sum(name in names for name in wanted))


def _plan(state: MutableMapping[Any, Any], saved: Saved) -> Iterator[Callable[[], object]]:
    """The steps that fill `state`."""
    names = _renamed(saved.names(), state)
    for key, value in state.items():
        entry = saved.child(names.get(key, key))
        if isinstance(value, MutableMapping) and value and not _has_state(value):
            yield from _plan(value, entry)
            continue
        found = entry.value()
        if isinstance(value, Module | _C.Program) and isinstance(found, dict):
            found = {new: found[old] for new, old in _renamed(found, value.state_dict()).items()}
        if _has_state(value):
            yield partial(value.load_state_dict, found)
        elif not isinstance(value, Tensor):
            yield partial(state.__setitem__, key, found)
        elif isinstance(found, Tensor) and found.shape == value.shape:
            yield partial(value.detach().copy_, found)
        else:
            shape = getattr(found, "shape", None)
            raise ValueError(f"'{entry.name}' has shape {value.shape}, but {shape} in the checkpoint")


def load(
    state_dict: MutableMapping[str, Any],
    *,
    checkpoint_id: str | os.PathLike[str],
    process_group: Any = None,
    rank: int | None = None,
) -> None:
    """Fills in the entries of `state_dict`: objects by load_state_dict(), tensors in place, and the rest by
    replacing them. Each rank reads by itself, so no job is needed.

    A model may have been saved with DistributedDataParallel around it and be loaded without, or the reverse.
    Of a value that differed by rank it takes that of `rank`, a place in the group that saved. By default that
    is this process's own, if the group is as large. With neither, such a value is refused.
    """
    group = member_of(process_group) if is_initialized() else None
    for step in list(_plan(state_dict, Saved.read(checkpoint_id, rank, group))):
        step()
