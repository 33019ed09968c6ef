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
from .._optional import distributed as _core
from ..nn import Module
from ._groups import is_initialized, require_group, resolve_group
from ._shards import SHARED_OUT, Saved, entries_of, shard_of
from .optim import ZeroRedundancyOptimizer

__all__ = ["load", "save"]

_DDP_PREFIX = "module."  # DistributedDataParallel puts this before the names of its model's weights.


def _has_state(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _as_data(value: Any) -> Any:
    """Replaces each object that has a `state_dict()` with that dict, at any depth."""
    if isinstance(value, ZeroRedundancyOptimizer):
        local = value.optim.state_dict()
        local_state = {SHARED_OUT: True} | local["state"]
        return local | {"state": local_state}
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
    group = require_group(process_group) if is_initialized() else None
    failure = None
    try:
        data = _as_data(state_dict)
        entries = list(entries_of(data))
    except Exception as error:
        # The other ranks wait for this one. They learn of the failure when the shards are written.
        failure = error
        entries = []
    parts = _core.parts_of(entries, group)

    def write(file: bytes) -> None:
        if failure is not None:
            raise failure
        _C._save_data(shard_of(data, parts), file)

    _core.write_shards(checkpoint_id, group, write)


def _without_ddp_prefixes(name: str) -> str:
    *path, last = name.split(".")
    kept = [part for part in path if f"{part}." != _DDP_PREFIX]
    return ".".join([*kept, last])


def _match_names(saved: Collection[Any], wanted: Collection[Any]) -> dict[Any, Any]:
    """Returns a dict from the names that the model has now to the saved names.

    DistributedDataParallel may have been added or removed since the save, around the whole model or around
    parts of it. Of the ways to account for that, the one that matches most of `wanted` is chosen.
    """
    choices = [{name: name for name in saved}]
    if all(isinstance(name, str) for name in (*saved, *wanted)):
        # A model may have a submodule called `module` of its own, so the whole model's prefix is tried first.
        choices.append({_DDP_PREFIX + name: name for name in saved})
        choices.append({name.removeprefix(_DDP_PREFIX): name for name in saved})
        plain = {_without_ddp_prefixes(name): name for name in wanted}
        if len(plain) == len(wanted):
            choices.append({plain.get(_without_ddp_prefixes(name), name): name for name in saved})
    distinct = (names for names in choices if len(names) == len(saved))
    return max(distinct, key=lambda names: sum(name in names for name in wanted))


def _load_actions(state: MutableMapping[Any, Any], saved: Saved) -> Iterator[Callable[[], object]]:
    """Yields the actions that fill `state`. All are collected before any runs, so a missing entry changes
    nothing.
    """
    names = _match_names(saved.names(), state)
    for key, value in state.items():
        entry = saved.child(names.get(key, key))
        if isinstance(value, MutableMapping) and value and not _has_state(value):
            yield from _load_actions(value, entry)
            continue
        loaded = entry.value()
        if isinstance(value, Module | _C.Program) and isinstance(loaded, dict):
            loaded = {new: loaded[old] for new, old in _match_names(loaded, value.state_dict()).items()}
        if _has_state(value):
            yield partial(value.load_state_dict, loaded)
        elif not isinstance(value, Tensor):
            yield partial(state.__setitem__, key, loaded)
        elif isinstance(loaded, Tensor) and loaded.shape == value.shape:
            yield partial(value.detach().copy_, loaded)
        else:
            shape = getattr(loaded, "shape", None)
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
    Where a value differed between ranks, `rank` chooses the rank of the saving group to take it from. The
    default is this process's rank, if the groups are equally large. Otherwise such a value is refused.
    """
    group = resolve_group(process_group) if is_initialized() else None
    saved = Saved.read(checkpoint_id, rank, group)
    for action in list(_load_actions(state_dict, saved)):
        action()
