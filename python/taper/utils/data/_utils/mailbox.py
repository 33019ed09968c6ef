"""The shared memory through which a loader and a worker exchange a request and then its reply."""

from __future__ import annotations

import contextlib
import copyreg
import io
import mmap
import os
import pickle
import struct
from multiprocessing import reduction
from typing import Any

from .... import _C

_NUMBER = struct.Struct("q")
# A storage that is smaller than this travels inside the pickle.
_SEPARATE_BYTES = 4096


def _reduce_tensor(tensor: _C.Tensor) -> Any:
    """Sends only the elements of a view, which may be one row of a tensor that holds the whole data set."""
    storage = _C._storage_of(tensor)
    if storage is not None and storage.size > tensor.numel() * tensor.dtype.itemsize:
        tensor = tensor.detach().clone().requires_grad_(tensor.requires_grad)
    return tensor.__reduce_ex__(5)


def _serialize(message: Any) -> list[memoryview]:
    """Returns the pickle, followed by the memory of the large storages that it refers to."""
    storages = []

    def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
        # Unpickling copies a storage out of the mailbox. An array of NumPy would go on using the mailbox.
        view = buffer.raw()
        if view.nbytes < _SEPARATE_BYTES or not isinstance(view.obj, _C._Storage):
            return True
        storages.append(view)
        return False

    stream = io.BytesIO()
    pickler = pickle.Pickler(stream, 5, buffer_callback=stays_in_pickle)
    pickler.dispatch_table = {**copyreg.dispatch_table, _C.Tensor: _reduce_tensor}
    pickler.dump(message)
    return [stream.getbuffer(), *storages]


class Mailbox:
    """A file in memory that holds one message, and grows to fit it. Only one side uses it at a time.

    The pages are used again for each batch, which is several times faster than mapping new ones. The file
    starts with the number of parts and the size of each, and the parts follow.
    """

    def __init__(self, descriptor: int | None = None) -> None:
        self._file = io.FileIO(_C._create_memory_file() if descriptor is None else descriptor, "r+")
        self._mapping: mmap.mmap | None = None

    def __reduce__(self) -> Any:
        return _open_mailbox, (reduction.DupFd(self._file.fileno()),)

    def _view(self, size: int) -> memoryview:
        """Returns at least the first `size` bytes of the file."""
        if self._mapping is None or len(self._mapping) < size:
            descriptor = self._file.fileno()
            if os.fstat(descriptor).st_size < size:
                self._file.truncate(2 * size)  # A page takes memory only once it is used.
            self._mapping = mmap.mmap(descriptor, 0)
        return memoryview(self._mapping)

    def put(self, message: Any) -> None:
        parts = _serialize(message)
        header = struct.pack(f"{len(parts) + 1}q", len(parts), *(part.nbytes for part in parts))
        view = self._view(len(header) + sum(part.nbytes for part in parts))
        start = 0
        for part in (memoryview(header), *parts):
            view[start : start + part.nbytes] = part
            start += part.nbytes

    def get(self) -> Any:
        (count,) = _NUMBER.unpack_from(self._view(_NUMBER.size))
        start = _NUMBER.size * (count + 1)
        sizes = struct.unpack_from(f"{count}q", self._view(start), _NUMBER.size)
        view = self._view(start + sum(sizes))
        parts = []
        for size in sizes:
            parts.append(view[start : start + size])
            start += size
        return pickle.loads(parts[0], buffers=parts[1:])

    def discard(self) -> None:
        """Frees the memory, even if a process that was forked meanwhile still has the file open."""
        with self._file, contextlib.suppress(OSError):
            self._file.truncate(0)
        self._mapping = None


def _open_mailbox(handle: Any) -> Mailbox:
    return Mailbox(handle.detach())
