"""Checkpoints that all ranks write together, and that any number of ranks can resume from.

state = {"model": model, "optimizer": optimizer, "step": step}
checkpoint.save(state, checkpoint_id="run/latest")
checkpoint.load(state, checkpoint_id="run/latest")
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from functools import partial
from typing import Any

from .. import _C
from .._C import Tensor
from .._C import _distributed as _core
from ._groups import is_initialized, own
from ._objects import all_gather_object
from .optim import ZeroRedundancyOptimizer, joined

__all__ = ["load", "save"]


def _has_state(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _leaves(state: Mapping[Any, Any], path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    for key, value in state.items():
        if isinstance(value, Mapping) and value:
            yield from _leaves(value, (*path, key))
        else:
            yield (*path, key), value


def save(
    state_dict: Mapping[str, Any], *, checkpoint_id: str | os.PathLike[str], process_group: Any = None
) -> None:
    """All ranks call it, on a folder that they share. Its old checkpoint stays until the new one is whole.

    The state holds, in nested dicts, what taper.save() takes and objects that have a state_dict(). Of entries
    with one name the lowest rank's is kept, but each rank writes its own part of a ZeroRedundancyOptimizer.
    """
    group = own(process_group) if is_initialized() else None
    leaves = dict(_leaves(state_dict))
    paths: list[Any] = [None] * (group.size() if group else 0)
    if group:
        all_gather_object(paths, list(leaves), group)
    taken = {path for earlier in paths[: group.rank() if group else 0] for path in earlier}

    def write(file: bytes) -> None:
        shard: dict[Any, Any] = {}
        for path, value in leaves.items():
            if isinstance(value, ZeroRedundancyOptimizer):
                value = value.optim
            elif path in taken:
                continue
            place = shard
            for key in path[:-1]:
                place = place.setdefault(key, {})
            place[path[-1]] = value.state_dict() if _has_state(value) else value
        _C.save(shard, file)

    _core.write_shards(checkpoint_id, group, write)


def _plan(state: MutableMapping[Any, Any], parts: list[Any], name: str) -> Iterator[Callable[[], object]]:
    """The steps that fill `state` from each shard's part of it."""
    for key, value in state.items():
        found = [part[key] for part in parts if isinstance(part, dict) and key in part]
        if not found:
            raise KeyError(f"the checkpoint has no '{name}{key}'")
        if _has_state(value):
            is_shared_out = isinstance(found[0], dict) and {"state", "param_groups"} <= found[0].keys()
            yield partial(value.load_state_dict, joined(found) if is_shared_out else found[0])
        elif isinstance(value, MutableMapping) and value:
            yield from _plan(value, found, f"{name}{key}.")
        elif not isinstance(value, Tensor):
            yield partial(state.__setitem__, key, found[0])
        elif isinstance(found[0], Tensor) and found[0].shape == value.shape:
            yield partial(value.detach().copy_, found[0])
        else:
            saved = getattr(found[0], "shape", None)
            raise ValueError(f"'{name}{key}' has shape {value.shape}, but {saved} in the checkpoint")


def load(
    state_dict: MutableMapping[str, Any], *, checkpoint_id: str | os.PathLike[str], process_group: Any = None
) -> None:
    """Fills in the entries of `state_dict`: objects by load_state_dict(), tensors in place, and the rest by
    replacing them. Each rank reads what it needs by itself, so no job is needed."""
    shards = [_C.load(path, weights_only=True) for path in _core.shard_paths(checkpoint_id)]
    for step in list(_plan(state_dict, shards, "")):
        step()
