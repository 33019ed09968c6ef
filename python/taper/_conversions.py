"""The rarer ways to make a tensor: from a buffer, from a file, or from a closed range."""

from __future__ import annotations

import math
import mmap
import os
from typing import Any

from . import _C
from ._C import Tensor
from ._creation import as_tensor, tensor
from ._functions import _copy_to_out
from ._settings import warn_once
from .ops import aten

__all__ = ["asarray", "from_file", "frombuffer", "range", "to_dlpack"]


def frombuffer(
    buffer: Any, *, dtype: _C.dtype, count: int = -1, offset: int = 0, requires_grad: bool = False
) -> Tensor:
    """Returns a vector that shares a buffer's memory. It is a copy if the buffer is read-only."""
    memory = memoryview(buffer).cast("B")
    available = len(memory) - offset
    if offset < 0 or available <= 0 or count == 0:
        raise ValueError(f"{count} elements at offset {offset} of {len(memory)} bytes would be no elements")
    size = available if count < 0 else count * dtype.itemsize
    if size > available or size % dtype.itemsize:
        raise ValueError(f"the {available} bytes after the offset do not hold whole elements, or too few")
    part = memory[offset : offset + size]
    raw = _C.from_dlpack(bytearray(part) if part.readonly else part)
    if raw.data_ptr() % dtype.to_real().itemsize:
        raise ValueError(
            f"the memory at offset {offset} is not aligned for {dtype.name}. Copy the bytes first"
        )
    return raw.view(dtype).requires_grad_(requires_grad)


def from_file(
    filename: str | os.PathLike[str],
    shared: bool | None = None,
    size: int | None = 0,
    *,
    dtype: _C.dtype | None = None,
) -> Tensor:
    """Maps a file's first `size` elements. With `shared`, writes reach the file, which grows if it must."""
    dtype = dtype or _C.get_default_dtype()
    length = (size or 0) * dtype.itemsize
    if length == 0:
        return aten.empty(0, dtype=dtype, device="cpu")
    with open(filename, "a+b" if shared else "rb") as file:
        present = os.fstat(file.fileno()).st_size
        if present < length and not shared:
            raise _C.Error(f"{filename} has {present} bytes, but {size} of {dtype.name} take {length}")
        if present < length:
            file.truncate(length)
        mapping = mmap.mmap(file.fileno(), length, access=mmap.ACCESS_WRITE if shared else mmap.ACCESS_COPY)
    return frombuffer(mapping, dtype=dtype)


def _is_plain_buffer(obj: object) -> bool:
    if hasattr(obj, "__dlpack__") or hasattr(obj, "__array_interface__"):
        return False
    try:
        memoryview(obj)  # type: ignore[arg-type]
    except TypeError:
        return False
    return True


def asarray(
    obj: Any,
    *,
    dtype: _C.dtype | None = None,
    device: str | None = None,
    copy: bool | None = None,
    requires_grad: bool | None = None,
) -> Tensor:
    """Converts like `as_tensor`, but reads a buffer such as `bytes` as raw memory of the dtype."""
    if _is_plain_buffer(obj):
        source = frombuffer(obj, dtype=dtype or _C.get_default_dtype())
    elif hasattr(obj, "__dlpack__"):
        source = obj if isinstance(obj, Tensor) else as_tensor(obj, device="cpu")
    elif copy is False:
        raise ValueError(f"a {type(obj).__name__} has no memory to share, so `copy` cannot be False")
    else:
        return tensor(obj, dtype, device, bool(requires_grad))
    result = as_tensor(source, dtype, device)
    if result is not source and copy is False:
        raise ValueError("another dtype or device needs a copy, so `copy` cannot be False")
    if result is source and copy:
        result = result.clone()
    if requires_grad is None or requires_grad == result.requires_grad:
        return result
    return result.requires_grad_(requires_grad) if result.is_leaf else result.detach()


def to_dlpack(tensor: Tensor) -> Any:
    return tensor.detach().__dlpack__()


def range(start: float, end: float, step: float = 1, *, out: Tensor | None = None, **options: Any) -> Tensor:
    """Like `arange`, but includes `end`, and has the default dtype even for integers."""
    warn_once("range is deprecated, because it includes its end. Use arange")
    if step == 0 or (end - start) * step < 0:
        raise _C.Error(f"steps of {step} do not lead from {start} to {end}")
    count = math.floor((end - start) / step) + 1
    dtype = options.pop("dtype", None) or (_C.get_default_dtype() if out is None else out.dtype)
    requires_grad = options.pop("requires_grad", False)
    values = aten.arange(count, dtype=_C.dtype.float64, **options) * step + start
    return _copy_to_out(out, values.to(dtype).requires_grad_(requires_grad))
