"""Joins and leaves a job, and creates and queries its process groups."""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

from .._optional import HAS_DISTRIBUTED
from .._optional import distributed as _core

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
    "is_ucc_available",
    "new_group",
]

ProcessGroup = _core.ProcessGroup


class Backend:
    GLOO = "gloo"
    MPI = "mpi"
    NCCL = "nccl"
    UCC = "ucc"


class _HasWorld(type):
    """A metaclass that makes `WORLD` a property of the class itself."""

    @property
    def WORLD(cls) -> Any:
        return _core.world() if is_initialized() else None


class group(metaclass=_HasWorld):
    """`group.WORLD` is the group of all ranks."""


class GroupMember(group):
    # What new_group() returns on a rank outside the group. A collective on this value does nothing.
    NON_GROUP_MEMBER = -100


def resolve_group(group: Any) -> Any:
    """Returns the group, which by default has all ranks, or None if this rank is not a member of it."""
    if group is None or isinstance(group, ProcessGroup):
        return group or _core.world()
    if group != GroupMember.NON_GROUP_MEMBER:
        raise TypeError(f"a group must come from new_group(), and cannot be a {type(group).__name__}")
    return None


def require_group(group: Any) -> Any:
    """Like `resolve_group`, but raises an error if this rank is not a member."""
    resolved = resolve_group(group)
    if resolved is None:
        raise ValueError("this rank is not in the process group")
    return resolved


def milliseconds(timeout: timedelta | None) -> int | None:
    """Converts a timeout to whole milliseconds, rounding up."""
    if timeout is None:
        return None
    if not isinstance(timeout, timedelta):
        raise TypeError(f"a time-out must be a datetime.timedelta, not a {type(timeout).__name__}")
    return -(-timeout // timedelta(milliseconds=1))


def _available_backends() -> list[str]:
    return _core.available_backends() if HAS_DISTRIBUTED else []


def is_available() -> bool:
    """Returns whether Taper was built with the distributed library and a back end."""
    return bool(_available_backends())


def is_gloo_available() -> bool:
    return Backend.GLOO in _available_backends()


def is_mpi_available() -> bool:
    return Backend.MPI in _available_backends()


def is_ucc_available() -> bool:
    return Backend.UCC in _available_backends()


def is_nccl_available() -> bool:
    """Returns whether there is a GPU, and its vendor's NCCL or RCCL."""
    return is_available() and _core.has_nccl()


def is_torchelastic_launched() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def is_initialized() -> bool:
    return HAS_DISTRIBUTED and _core.is_initialized()


def _backend_name(backend: str | None) -> str:
    """Returns one back end's name.

    PyTorch also accepts a back end for each device, as in "cpu:gloo,cuda:nccl". The GPU's back end is then
    chosen if it is available, and otherwise the CPU's.
    """
    name = (backend or "").lower()
    by_device = {}
    for part in name.split(","):
        device, _, device_backend = part.partition(":")
        by_device[device] = device_backend
    gpu_backend = by_device.get("cuda", by_device.get("hip", name))
    if gpu_backend in ("nccl", "rccl") and by_device.get("cpu") != Backend.MPI and is_nccl_available():
        return gpu_backend
    return by_device.get("cpu", gpu_backend)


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


def _leave_job_at_exit() -> None:
    """Leaves the job while the interpreter can still free the objects that the job's threads hold.

    If the script died of an exception, the other ranks are told why.
    """
    error = getattr(sys, "last_value", None)
    is_interactive = hasattr(sys, "ps1")
    if error is not None and not is_interactive:
        reason = f"the program raised {type(error).__name__}: {error}"
        _core.abandon_job(reason.encode(errors="replace").decode())
    _core.destroy_process_group()


if HAS_DISTRIBUTED:
    atexit.register(_leave_job_at_exit)


def new_group(
    ranks: Iterable[int] | None = None, timeout: timedelta | None = None, backend: str | None = None
) -> Any:
    """Makes a group of some ranks. Every rank of the job must call it, member or not."""
    # NCCL runs beside Gloo, which carries the CPU's tensors in every group.
    allowed = ("gloo", "nccl", "rccl") if get_backend() in ("nccl", "rccl") else (get_backend(),)
    if _backend_name(backend) not in ("", *allowed):
        raise ValueError(f"a group has the job's back end, {get_backend()}, and not {backend}")
    created = _core.new_group(
        list(range(get_world_size()) if ranks is None else ranks), milliseconds(timeout)
    )
    return created if created.rank() >= 0 else GroupMember.NON_GROUP_MEMBER


def get_rank(group: Any = None) -> int:
    """Returns this process's rank within the group, or -1 if the process is not a member."""
    resolved = resolve_group(group)
    return resolved.rank() if resolved else -1


def get_world_size(group: Any = None) -> int:
    resolved = resolve_group(group)
    return resolved.size() if resolved else -1


def get_backend(group: Any = None) -> str:
    return require_group(group).backend()


def get_process_group_ranks(group: Any) -> list[int]:
    return require_group(group).ranks()


def get_group_rank(group: Any, global_rank: int) -> int:
    ranks = require_group(group).ranks()
    if global_rank not in ranks:
        raise ValueError(f"rank {global_rank} is not in the group of {ranks}")
    return ranks.index(global_rank)


def get_global_rank(group: Any, group_rank: int) -> int:
    ranks = require_group(group).ranks()
    if not 0 <= group_rank < len(ranks):
        raise ValueError(f"a group of {len(ranks)} ranks has no rank {group_rank}")
    return ranks[group_rank]


def dump_flight_recorder() -> str:
    """Writes this rank's record of its latest collectives to a file, and returns the file's path."""
    return _core.dump_flight_recorder()
