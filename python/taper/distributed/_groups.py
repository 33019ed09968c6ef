"""Joining a job, and its groups."""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

from .._C import _distributed as _core

__all__ = [
    "Backend",
    "GroupMember",
    "ProcessGroup",
    "destroy_process_group",
    "dump_flight_recorder",
    "get_backend",
    "get_global_rank",
    "get_group_rank",
    "get_process_group_ranks",
    "get_rank",
    "get_world_size",
    "group",
    "init_process_group",
    "is_available",
    "is_gloo_available",
    "is_initialized",
    "is_mpi_available",
    "is_nccl_available",
    "is_torchelastic_launched",
    "new_group",
]

ProcessGroup = _core.ProcessGroup


class Backend:
    GLOO, MPI, NCCL = "gloo", "mpi", "nccl"


class _HasWorld(type):
    @property
    def WORLD(cls) -> Any:
        return _core.world() if is_initialized() else None


class group(metaclass=_HasWorld):
    """`group.WORLD` is the group of all ranks."""


class GroupMember(group):
    # What new_group() gives a rank that is not in it. Collectives on that do nothing.
    NON_GROUP_MEMBER = -100


def member_of(group: Any) -> Any:
    """The group, which by default is all ranks, or None if this rank is not in it."""
    if group is None or isinstance(group, ProcessGroup):
        return group or _core.world()
    if group != GroupMember.NON_GROUP_MEMBER:
        raise TypeError(f"a group must come from new_group(), and cannot be a {type(group).__name__}")
    return None


def own(group: Any) -> Any:
    if (found := member_of(group)) is None:
        raise ValueError("this rank is not in the process group")
    return found


def milliseconds(timeout: timedelta | None) -> int | None:
    if timeout is not None and not isinstance(timeout, timedelta):
        raise TypeError(f"a time-out must be a datetime.timedelta, not a {type(timeout).__name__}")
    return None if timeout is None else -(-timeout // timedelta(milliseconds=1))


def is_available() -> bool:
    """Returns whether Taper was built with a back end."""
    return bool(_core.available_backends())


def is_gloo_available() -> bool:
    return Backend.GLOO in _core.available_backends()


def is_mpi_available() -> bool:
    return Backend.MPI in _core.available_backends()


def is_nccl_available() -> bool:
    """Returns whether there is a GPU, and its vendor's NCCL or RCCL."""
    return is_available() and _core.has_rings()


def is_torchelastic_launched() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def is_initialized() -> bool:
    return _core.is_initialized()


def _backend_name(backend: str | None) -> str:
    """Of PyTorch's "cpu:gloo,cuda:nccl", that for the GPU if it is there, and otherwise that for the CPU."""
    name = (backend or "").lower()
    parts = dict(part.partition(":")[::2] for part in name.split(","))
    on_gpu = parts.get("cuda", parts.get("hip", name))
    has_rings = on_gpu in ("nccl", "rccl") and parts.get("cpu") != Backend.MPI and is_nccl_available()
    return on_gpu if has_rings else parts.get("cpu", on_gpu)


def init_process_group(
    backend: str | None = None,
    init_method: str | None = None,
    timeout: timedelta | None = None,
    world_size: int = -1,
    rank: int = -1,
    *,
    device_id: Any = None,
) -> None:
    """Joins the job, and returns once all ranks have called it.

    Arguments that are left out come from the launcher's environment variables. `device_id` is accepted and
    ignored: a group's GPU is that of its first tensor.
    """
    _core.init_process_group(
        _backend_name(backend), init_method or "", milliseconds(timeout), world_size, rank
    )


def destroy_process_group(group: Any = None) -> None:
    """Finishes this rank's collectives and sends, and leaves the job. A subgroup lasts as long as the job."""
    if group is None or group == GroupMember.WORLD:
        _core.destroy_process_group()


@atexit.register
def _leave() -> None:
    """While the interpreter can still free what the job's threads hold."""
    if (error := getattr(sys, "last_value", None)) is not None and not hasattr(sys, "ps1"):
        _core.abandon_job(
            f"the program raised {type(error).__name__}: {error}".encode(errors="replace").decode()
        )
    _core.destroy_process_group()


def new_group(
    ranks: Iterable[int] | None = None, timeout: timedelta | None = None, backend: str | None = None
) -> Any:
    """Makes a group of some ranks. Every rank of the job must call it, member or not."""
    # NCCL runs beside Gloo, which carries the CPU's tensors in every group.
    allowed = ("gloo", "nccl", "rccl") if get_backend() in ("nccl", "rccl") else (get_backend(),)
    if _backend_name(backend) not in ("", *allowed):
        raise ValueError(f"a group has the job's back end, {get_backend()}, and not {backend}")
    made = _core.new_group(list(range(get_world_size()) if ranks is None else ranks), milliseconds(timeout))
    return made if made.rank() >= 0 else GroupMember.NON_GROUP_MEMBER


def get_rank(group: Any = None) -> int:
    """Returns this process's rank within the group, or -1 if the process is not a member."""
    return found.rank() if (found := member_of(group)) else -1


def get_world_size(group: Any = None) -> int:
    return found.size() if (found := member_of(group)) else -1


def get_backend(group: Any = None) -> str:
    return own(group).backend()


def get_process_group_ranks(group: Any) -> list[int]:
    return own(group).ranks()


def get_group_rank(group: Any, global_rank: int) -> int:
    if global_rank not in (ranks := own(group).ranks()):
        raise ValueError(f"rank {global_rank} is not in the group of {ranks}")
    return ranks.index(global_rank)


def get_global_rank(group: Any, group_rank: int) -> int:
    if not 0 <= group_rank < len(ranks := own(group).ranks()):
        raise ValueError(f"a group of {len(ranks)} has no place {group_rank}")
    return ranks[group_rank]


def dump_flight_recorder() -> str:
    """Writes this rank's record of its latest collectives to a file, and returns the file's path."""
    return _core.dump_flight_recorder()
