"""Tensors in shared memory, and how they reach other processes.

Importing this module teaches `multiprocessing` to send a shared tensor as a handle to its memory. Other
tensors are copied, as by `pickle`, except where `sharing_arguments` applies.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterable, Iterator
from multiprocessing import context, reduction
from typing import Any

from . import _C
from ._C import Tensor
from ._subclasses import Parameter
from .nn._parts import Source

_ALIGNMENT = 64
# Each block holds a file open, so many tensors go in one block. Its unused pages take no memory.
_BLOCK_BYTES = 64 << 20


def _aligned(size: int) -> int:
    return max(1, -(-size // _ALIGNMENT)) * _ALIGNMENT


class _Blocks:
    """Moves storages, one after another, into blocks of shared memory of at least the given size."""

    def __init__(self, block_bytes: int) -> None:
        self._block_bytes = block_bytes
        self._block: _C._SharedMemory | None = None
        self._used = 0

    def take(self, storage: _C._Storage) -> None:
        size = _aligned(storage.size)
        if self._block is None or self._used + size > self._block.size:
            self._block = _C._SharedMemory.create(max(size, self._block_bytes))
            self._used = 0
        _C._move_to_shared(storage, self._block, self._used)
        self._used += size


def _private_storage(tensor: Tensor) -> _C._Storage | None:
    """Returns the tensor's storage, if that is on the CPU and is not shared yet."""
    return _C._storage_of(tensor) if tensor.device.type == "cpu" and not tensor.is_shared() else None


def share(tensors: Iterable[Tensor]) -> None:
    """Moves the tensors' storages into one block of shared memory."""
    storages: dict[_C._Storage, None] = {}
    for tensor in tensors:
        if tensor.device.type != "cpu":
            raise _C.Error(
                f"a tensor on {tensor.device} cannot be shared between processes. Call cpu() first"
            )
        if (storage := _private_storage(tensor)) is not None:
            storages[storage] = None
    blocks = _Blocks(sum(_aligned(storage.size) for storage in storages))
    for storage in storages:
        blocks.take(storage)


class _ThreadState(threading.local):
    shares_arguments = False


_thread = _ThreadState()
_always_shares_arguments = False
_blocks_of_starting_process: weakref.WeakKeyDictionary[Any, _Blocks] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def sharing_arguments() -> Iterator[None]:
    """Inside the block, the tensors that a spawned process is started with move to shared memory first.

    A queue never moves a tensor. It pickles on a thread of its own, while an operator may be using the
    memory.
    """
    _thread.shares_arguments = True
    try:
        yield
    finally:
        _thread.shares_arguments = False


def always_share_arguments() -> None:
    """Does what `sharing_arguments` does, for good and on all threads."""
    global _always_shares_arguments
    _always_shares_arguments = True


def _reduce_tensor(tensor: Tensor) -> Any:
    process = context.get_spawning_popen()
    if process is not None and (_always_shares_arguments or _thread.shares_arguments):
        storage = _private_storage(tensor)
        if storage is not None:
            _blocks_of_starting_process.setdefault(process, _Blocks(_BLOCK_BYTES)).take(storage)
    return tensor.__reduce_ex__(4)


def _reduce_program(holder: _C.Program | Source) -> Any:
    program = holder.program if isinstance(holder, Source) else holder
    if any(parameter.is_shared() for parameter in program.parameters()):
        raise _C.Error(
            "a program travels as a copy, so its weights would no longer be shared. Start the process with "
            "the method 'fork', or send the program's state_dict() and call it with func.functional_call"
        )
    return holder.__reduce_ex__(4)


def rebuild_storage(memory: _C._SharedMemory, offset: int, size: int) -> _C._Storage:
    return _C._storage_in_shared(memory, offset, size)


def _reduce_storage(storage: _C._Storage) -> Any:
    place = _C._place_in_shared(storage)
    return storage.__reduce_ex__(4) if place is None else (rebuild_storage, place)


def rebuild_memory(handle: Any) -> _C._SharedMemory:
    try:
        descriptor = handle.detach()
    except (OSError, EOFError) as error:
        raise _C.Error(
            "cannot receive a shared tensor, because the process that sent it has ended. "
            "Keep the sender alive until the tensor has arrived, or send a clone()"
        ) from error
    return _C._SharedMemory.open(descriptor)


def _reduce_memory(memory: _C._SharedMemory) -> Any:
    return rebuild_memory, (reduction.DupFd(memory.descriptor),)


reduction.ForkingPickler.register(Tensor, _reduce_tensor)
reduction.ForkingPickler.register(Parameter, _reduce_tensor)
reduction.ForkingPickler.register(_C.Program, _reduce_program)
reduction.ForkingPickler.register(Source, _reduce_program)
reduction.ForkingPickler.register(_C._Storage, _reduce_storage)
reduction.ForkingPickler.register(_C._SharedMemory, _reduce_memory)
