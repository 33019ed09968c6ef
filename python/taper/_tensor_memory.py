"""The members of Tensor that concern its memory: its storage, and how the elements lie in it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from . import _C
from ._C import Tensor
from ._optional import gpu_count

if TYPE_CHECKING:
    from .storage import TypedStorage, UntypedStorage


def _untyped_storage(self: Tensor) -> UntypedStorage:
    from .storage import UntypedStorage

    return UntypedStorage._of(self)


def _storage(self: Tensor) -> TypedStorage:
    from .storage import TypedStorage

    return TypedStorage(wrap_storage=_untyped_storage(self), dtype=self.dtype)


def _storage_type(self: Tensor) -> type[TypedStorage]:
    from .storage import legacy_storage_type

    return legacy_storage_type(self.dtype)


def _set(
    self: Tensor,
    source: Any = None,
    storage_offset: int = 0,
    size: Sequence[int] | None = None,
    stride: Sequence[int] | None = None,
) -> Tensor:
    """Makes the tensor a view of the memory of a tensor or a storage."""
    if self.requires_grad and _C.is_grad_enabled():
        raise _C.Error("set_ has no gradient. Call it under no_grad")
    if source is None:
        source = self.new_empty(0)
    elif not isinstance(source, Tensor):
        source = source._elements(self.dtype)
    if (source.dtype, source.device) != (self.dtype, self.device):
        raise _C.Error(
            f"a tensor of {self.dtype.name} on {self.device} cannot take over "
            f"the memory of one of {source.dtype.name} on {source.device}"
        )
    if size is not None:
        strides = stride or self.new_empty(size, device="meta").stride()
        source = source.as_strided(size, strides, source.storage_offset() + storage_offset)
    self.data = source
    return self


def _is_set_to(self: Tensor, tensor: Tensor) -> bool:
    storage = _C._storage_of(self)
    is_shared = storage is not None and storage is _C._storage_of(tensor)
    first, second = ((part.storage_offset(), part.shape, part.stride()) for part in (self, tensor))
    return is_shared and first == second


def _dim_order(self: Tensor, *, ambiguity_check: bool | list[_C.memory_format] = False) -> tuple[int, ...]:
    """Returns the dimensions from the outermost in memory to the innermost."""
    formats = _C.memory_format
    if ambiguity_check is not False:
        named = [formats.contiguous_format, formats.channels_last]
        fitting = sum(map(self.is_contiguous, named if ambiguity_check is True else ambiguity_check))
        sizes_tie = any(a == b == 1 for a, b in itertools.pairwise(self.shape)) or 0 in self.stride()
        if fitting > 1 or (fitting == 0 and sizes_tie):
            raise _C.Error(f"shape {list(self.shape)} with strides {self.stride()} fits several orders")
    if self.is_contiguous():
        return tuple(range(self.ndim))
    if self.is_contiguous(formats.channels_last):
        return 0, 2, 3, 1
    # An expanded dimension has no place in memory, and keeps its place in the order.
    placed = [dim for dim in range(self.ndim) if self.stride(dim) != 0]
    order = iter(sorted(placed, key=lambda dim: (-self.stride(dim), -self.size(dim))))
    return tuple(next(order) if dim in placed else dim for dim in range(self.ndim))


def _pin_memory(self: Tensor, device: str | None = None) -> Tensor:
    """Returns the tensor itself, because Taper copies to a GPU from any memory."""
    if self.device != "cpu":
        raise _C.Error(f"only a tensor on the CPU can be pinned, not one on {self.device}")
    if not _C._is_fake(self) and not any(map(gpu_count, ("cuda", "hip", "opencl"))):
        raise _C.Error("pinned memory is for copies to a GPU, and this machine has none")
    return self


def add_methods() -> None:
    members: dict[str, Any] = {
        "untyped_storage": _untyped_storage,
        "storage": _storage,
        "storage_type": _storage_type,
        "set_": _set,
        "is_set_to": _is_set_to,
        "dim_order": _dim_order,
        "const_data_ptr": Tensor.data_ptr,
        "pin_memory": _pin_memory,
        "is_pinned": lambda self, device=None: False,
        # Conjugates and negations are computed at once, and never only marked.
        "is_conj": lambda self: False,
        "is_neg": lambda self: False,
    }
    for name, member in members.items():
        setattr(Tensor, name, member)
