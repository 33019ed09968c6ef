"""taper.autocast."""

from __future__ import annotations

import contextlib
import threading

from . import _C


class _Entered(threading.local):
    def __init__(self) -> None:
        self.outer: list[_C.dtype | None] = []


_entered = _Entered()


def _is_here(device_type: str) -> bool:
    """A block for a GPU leaves the CPU's operators alone."""
    if device_type not in ("cpu", "cuda"):
        raise _C.Error(f"autocast is for 'cpu' or 'cuda', not {device_type!r}")
    return device_type == "cpu"


class autocast(contextlib.ContextDecorator):
    """Inside it, products take a 16-bit type, and what needs float32 takes that, by PyTorch's rules."""

    def __init__(
        self,
        device_type: str,
        dtype: _C.dtype | None = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        self._is_here = _is_here(device_type)
        if enabled and dtype not in (None, _C.dtype.bfloat16, _C.dtype.float16):
            raise _C.Error(f"autocast takes bfloat16 or float16, not {dtype}")
        self._dtype = (dtype or get_autocast_dtype(device_type)) if enabled else None

    def __enter__(self) -> autocast:
        _entered.outer.append(_C._autocast_type())
        if self._is_here:
            _C._set_autocast_type(self._dtype)
        return self

    def __exit__(self, *exception: object) -> None:
        _C._set_autocast_type(_entered.outer.pop())


def is_autocast_enabled(device_type: str = "cpu") -> bool:
    return _is_here(device_type) and _C._autocast_type() is not None


def get_autocast_dtype(device_type: str) -> _C.dtype:
    return (_C._autocast_type() or _C.dtype.bfloat16) if _is_here(device_type) else _C.dtype.float16
