"""Collectives, sends and receives.

`src` and `dst` are global ranks, while `group_src` and `group_dst` are ranks within the group. With
`async_op`, a collective returns a Work, and its tensors must not be used until that work is complete.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

from .._C import Tensor
from .._optional import distributed as _core
from ._groups import get_global_rank, milliseconds, resolve_group

__all__ = [
    "P2POp",
    "ReduceOp",
    "Work",
    "all_gather",
    "all_gather_into_tensor",
    "all_gather_single",
    "all_reduce",
    "all_to_all",
    "all_to_all_single",
    "barrier",
    "batch_isend_irecv",
    "broadcast",
    "gather",
    "irecv",
    "isend",
    "monitored_barrier",
    "recv",
    "reduce",
    "reduce_scatter",
    "reduce_scatter_single",
    "reduce_scatter_tensor",
    "scatter",
    "send",
]

ReduceOp = _core.ReduceOp


class Work:
    """A collective, a send or a receive that has been started."""

    def __init__(self, work: Any) -> None:
        self._work = work

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Waits for the operation. It raises `Error` if the job has failed, or if `timeout` passes first.

        After a timeout it can be called again.
        """
        self._work.wait(milliseconds(timeout) or None)
        return True

    def is_completed(self) -> bool:
        """Returns whether `wait()` would return or raise at once."""
        return self._work.is_completed()

    def source_rank(self) -> int:
        """Waits for a receive, and returns the sender's rank."""
        self.wait()
        return self._work.source_rank()


def _run(start: Callable[..., Any], group: Any, async_op: bool, *arguments: Any) -> Work | None:
    """Starts a collective, and waits for it unless `async_op`. A rank outside the group does nothing."""
    resolved = resolve_group(group)
    if resolved is None:
        return None
    work = start(*arguments, resolved)
    if async_op:
        return Work(work)
    work.wait(None)
    return None


def peer(group: Any, rank: int | None, group_rank: int | None, default: int | None = None) -> int | None:
    """Returns the global rank that is given either directly or as a rank within the group."""
    if rank is not None and group_rank is not None:
        raise ValueError("give either a global rank or a rank within the group, but not both")
    if group_rank is not None and resolve_group(group):
        return get_global_rank(group, group_rank)
    return default if rank is None else rank


def _required_peer(group: Any, rank: int | None, group_rank: int | None) -> int | None:
    if rank is None and group_rank is None:
        raise ValueError("the rank at the other end is missing: give `src` or `dst`")
    return peer(group, rank, group_rank)


def all_reduce(
    tensor: Tensor, op: Any = ReduceOp.SUM, group: Any = None, async_op: bool = False
) -> Work | None:
    return _run(_core.all_reduce, group, async_op, tensor, op)


def reduce(
    tensor: Tensor,
    dst: int | None = None,
    op: Any = ReduceOp.SUM,
    group: Any = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> Work | None:
    """Combines `tensor` over all ranks. Only the tensor of rank `dst` changes."""
    return _run(_core.reduce, group, async_op, tensor, _required_peer(group, dst, group_dst), op)


def broadcast(
    tensor: Tensor,
    src: int | None = None,
    group: Any = None,
    async_op: bool = False,
    group_src: int | None = None,
) -> Work | None:
    return _run(_core.broadcast, group, async_op, tensor, _required_peer(group, src, group_src))


def gather(
    tensor: Tensor,
    gather_list: Sequence[Tensor] | None = None,
    dst: int | None = None,
    group: Any = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> Work | None:
    return _run(_core.gather, group, async_op, tensor, gather_list, peer(group, dst, group_dst, 0))


def scatter(
    tensor: Tensor,
    scatter_list: Sequence[Tensor] | None = None,
    src: int | None = None,
    group: Any = None,
    async_op: bool = False,
    group_src: int | None = None,
) -> Work | None:
    return _run(_core.scatter, group, async_op, tensor, scatter_list, peer(group, src, group_src, 0))


def all_gather(
    tensor_list: Sequence[Tensor], tensor: Tensor, group: Any = None, async_op: bool = False
) -> Work | None:
    return _run(_core.all_gather, group, async_op, tensor_list, tensor)


def all_gather_single(
    output_tensor: Tensor, input_tensor: Tensor, group: Any = None, async_op: bool = False
) -> Work | None:
    """The ranks' tensors are joined or stacked along the first dimension."""
    return _run(_core.all_gather_single, group, async_op, output_tensor, input_tensor)


def reduce_scatter(
    output: Tensor,
    input_list: Sequence[Tensor],
    op: Any = ReduceOp.SUM,
    group: Any = None,
    async_op: bool = False,
) -> Work | None:
    return _run(_core.reduce_scatter, group, async_op, output, input_list, op)


def reduce_scatter_single(
    output: Tensor, input: Tensor, op: Any = ReduceOp.SUM, group: Any = None, async_op: bool = False
) -> Work | None:
    return _run(_core.reduce_scatter_single, group, async_op, output, input, op)


all_gather_into_tensor = all_gather_single
reduce_scatter_tensor = reduce_scatter_single


def all_to_all(
    output_tensor_list: Sequence[Tensor],
    input_tensor_list: Sequence[Tensor],
    group: Any = None,
    async_op: bool = False,
) -> Work | None:
    """Exchanges one tensor with each rank. Each pair of ranks may use its own sizes."""
    return _run(_core.all_to_all, group, async_op, output_tensor_list, input_tensor_list)


def all_to_all_single(
    output: Tensor,
    input: Tensor,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    group: Any = None,
    async_op: bool = False,
) -> Work | None:
    """Exchanges parts of one tensor, split along its first dimension. The splits are even by default."""
    output_sizes = [] if output_split_sizes is None else list(output_split_sizes)
    input_sizes = [] if input_split_sizes is None else list(input_split_sizes)
    return _run(_core.all_to_all_single, group, async_op, output, input, output_sizes, input_sizes)


def barrier(group: Any = None, async_op: bool = False, device_ids: Any = None) -> Work | None:
    """Waits until all ranks have called it. It uses no GPU, so `device_ids` is accepted and ignored."""
    return _run(_core.barrier, group, async_op)


def monitored_barrier(
    group: Any = None, timeout: timedelta | None = None, wait_all_ranks: bool = False
) -> None:
    """A barrier with a time-out of its own. As for any collective, the error names all ranks that are
    missing."""
    resolved = resolve_group(group)
    if resolved:
        _core.monitored_barrier(milliseconds(timeout), resolved).wait(None)


def isend(
    tensor: Tensor, dst: int | None = None, group: Any = None, tag: int = 0, group_dst: int | None = None
) -> Work | None:
    return _run(_core.send, group, True, tensor, _required_peer(group, dst, group_dst), tag)


def irecv(
    tensor: Tensor, src: int | None = None, group: Any = None, tag: int = 0, group_src: int | None = None
) -> Work | None:
    """Starts to receive a tensor from rank `src`, or from any rank if `src` is not given."""
    return _run(_core.recv, group, True, tensor, peer(group, src, group_src), tag)


def send(
    tensor: Tensor, dst: int | None = None, group: Any = None, tag: int = 0, group_dst: int | None = None
) -> None:
    work = isend(tensor, dst, group, tag, group_dst)
    if work:
        work.wait()


def recv(
    tensor: Tensor, src: int | None = None, group: Any = None, tag: int = 0, group_src: int | None = None
) -> int:
    """Receives a tensor, and returns the sender's rank."""
    work = irecv(tensor, src, group, tag, group_src)
    return work.source_rank() if work else -1


@dataclasses.dataclass
class P2POp:
    """One send or receive for `batch_isend_irecv`."""

    op: Callable[..., Work | None]  # isend or irecv.
    tensor: Tensor
    peer: int | None = None
    group: Any = None
    tag: int = 0
    group_peer: int | None = None


def batch_isend_irecv(p2p_op_list: Sequence[P2POp]) -> list[Work]:
    if not all(p2p.op in (isend, irecv) for p2p in p2p_op_list):
        raise ValueError("each operation must be isend or irecv")
    works = [p2p.op(p2p.tensor, p2p.peer, p2p.group, p2p.tag, p2p.group_peer) for p2p in p2p_op_list]
    return [work for work in works if work]
