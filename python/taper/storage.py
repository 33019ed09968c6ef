"""Storages: the memory that a tensor and its views share, with PyTorch's names."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, TypeVar

from . import _C
from ._C import Tensor
from ._creation import from_legacy_arguments
from ._tensor_types import PREFIXES
from .ops import aten

__all__ = ["Storage", "TypedStorage", "UntypedStorage", "is_storage"]

_Self = TypeVar("_Self", bound="_StorageBase")


class _StorageBase:
    """A storage is a vector of its elements. This class reaches them through a tensor over the memory."""

    _memory: Tensor  # Any tensor in the storage.
    _dtype: _C.dtype

    @classmethod
    def _of(cls: type[_Self], tensor: Tensor, dtype: _C.dtype = _C.dtype.uint8) -> _Self:
        storage = object.__new__(cls)
        storage._memory = tensor.detach()
        storage._dtype = dtype
        return storage

    def _elements(self, dtype: _C.dtype | None = None) -> Tensor:
        dtype = dtype or self._dtype
        return _C._tensor_over(_C._storage_of(self._memory), dtype, [self.nbytes() // dtype.itemsize], [1], 0)

    @property
    def device(self) -> str:
        return self._memory.device

    @property
    def is_cuda(self) -> bool:
        return self._memory.is_cuda

    def nbytes(self) -> int:
        memory = self._memory
        if (native := _C._storage_of(memory)) is not None:
            return native.size
        # A meta tensor has no storage. This is the size of the smallest one that would hold it.
        last = sum((size - 1) * stride for size, stride in zip(memory.shape, memory.stride()))
        return (memory.storage_offset() + last + 1) * memory.element_size() if memory.numel() else 0

    def element_size(self) -> int:
        return self._dtype.itemsize

    def size(self) -> int:
        return self.nbytes() // self.element_size()

    def data_ptr(self) -> int:
        return self._elements().data_ptr()

    def tolist(self) -> list[Any]:
        return self._elements().tolist()

    def is_shared(self) -> bool:
        return self._memory.is_shared()

    def share_memory_(self: _Self) -> _Self:
        self._memory.share_memory_()
        return self

    def clone(self: _Self) -> _Self:
        return self._of(self._elements().clone(), self._dtype)

    def cpu(self: _Self) -> _Self:
        return self._of(self._elements().cpu(), self._dtype)

    def copy_(self: _Self, source: _StorageBase, non_blocking: bool = False) -> _Self:
        if len(source) != len(self):
            raise _C.Error(f"a storage of {len(source)} elements cannot be copied to one of {len(self)}")
        self._elements().copy_(source._elements())
        return self

    def fill_(self: _Self, value: Any) -> _Self:
        self._elements().fill_(value)
        return self

    def resize_(self: _Self, size: int) -> _Self:
        if size < len(self):
            raise _C.Error("a storage cannot shrink, as tensors may still use it. Delete the tensors instead")
        self._elements().resize_(size)
        return self

    def __len__(self) -> int:
        return self.size()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.tolist())

    def __getitem__(self, index: int) -> Any:
        return self._elements()[index].item()

    def __setitem__(self, index: int | slice, value: Any) -> None:
        self._elements()[index] = value

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self)} of {self._dtype}, device='{self.device}')"


class UntypedStorage(_StorageBase):
    """The bytes of a tensor's memory. It is made from a size in bytes, or from a list of bytes."""

    def __init__(self, *size_or_values: Any, device: str = "") -> None:
        self._dtype = _C.dtype.uint8
        self._memory = from_legacy_arguments(size_or_values, self._dtype, device)

    def untyped(self) -> UntypedStorage:
        return self


class TypedStorage(_StorageBase):
    """A tensor's memory as elements of one `dtype`."""

    def __init__(
        self,
        *size_or_values: Any,
        wrap_storage: UntypedStorage | None = None,
        dtype: _C.dtype | None = None,
        device: str = "",
    ) -> None:
        self._dtype = dtype or getattr(self, "_dtype", None) or _C.get_default_dtype()
        if wrap_storage is None:
            self._memory = from_legacy_arguments(size_or_values, self._dtype, device)
        else:
            self._memory = aten.alias(wrap_storage._memory)

    @property
    def dtype(self) -> _C.dtype:
        return self._dtype

    def untyped(self) -> UntypedStorage:
        return UntypedStorage._of(self._memory)


@functools.cache
def legacy_storage_type(dtype: _C.dtype) -> type[TypedStorage]:
    """Returns a class such as `FloatStorage`."""
    return type(f"{PREFIXES[dtype]}Storage", (TypedStorage,), {"_dtype": dtype})


Storage = legacy_storage_type(_C.dtype.float32)


def is_storage(obj: object, /) -> bool:
    """Returns whether the object is a typed or an untyped storage."""
    return isinstance(obj, _StorageBase)
