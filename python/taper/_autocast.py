"""taper.autocast."""

from __future__ import annotations

import contextlib
import threading

from . import _C


class _Entered(threading.local):
    def __init__(self) -> None:
        self.outer: list[tuple[_C.dtype | None, _C.dtype | None]] = []


_entered = _Entered()


def _is_gpu(device_type: str) -> bool:
    """A block for a GPU holds for all GPUs, and leaves the CPU's operators alone."""
    if device_type not in ("cpu", "cuda", "hip", "opencl"):
        raise _C.Error(f"autocast is for 'cpu' or 'cuda', 'hip' or 'opencl', not {device_type!r}")
    return device_type != "cpu"


class autocast(contextlib.ContextDecorator):
    """Runs matmuls and convolutions in a 16-bit type, inside a `with` block or a decorated function.

    Operators that need float32 run in float32. The rules are PyTorch's for the CPU, on every device.
    """

    def __init__(
        self,
        device_type: str,
        dtype: _C.dtype | None = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        self._is_gpu = _is_gpu(device_type)
        if enabled and dtype not in (None, _C.dtype.bfloat16, _C.dtype.float16):
            raise _C.Error(f"autocast takes bfloat16 or float16, not {dtype}")
        self._dtype = (dtype or get_autocast_dtype(device_type)) if enabled else None

    def __enter__(self) -> autocast:
        cpu, gpu = _C._autocast_types()
        _entered.outer.append((cpu, gpu))
        _C._set_autocast_types(*((cpu, self._dtype) if self._is_gpu else (self._dtype, gpu)))
        return self

    def __exit__(self, *exception: object) -> None:
        _C._set_autocast_types(*_entered.outer.pop())


def is_autocast_enabled(device_type: str = "cpu") -> bool:
    return _C._autocast_types()[_is_gpu(device_type)] is not None


def get_autocast_dtype(device_type: str) -> _C.dtype:
    is_gpu = _is_gpu(device_type)
    return _C._autocast_types()[is_gpu] or (_C.dtype.float16 if is_gpu else _C.dtype.bfloat16)
