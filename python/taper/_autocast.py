"""Automatic mixed precision: `taper.autocast` and the functions that query it."""

from __future__ import annotations

import contextlib
import threading

from . import _C


class _ThreadState(threading.local):
    def __init__(self) -> None:
        # The dtypes for the CPU and for GPUs that were in force before each open block, innermost last.
        self.previous: list[tuple[_C.dtype | None, _C.dtype | None]] = []


_thread = _ThreadState()

DEVICE_TYPES = ("cpu", "cuda", "hip", "opencl")


def _is_gpu(device_type: str) -> bool:
    """Checks a device type. A block for one kind of GPU applies to all GPUs, but not to the CPU."""
    if device_type not in DEVICE_TYPES:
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
        self._dtype: _C.dtype | None = None
        if enabled:
            self._dtype = dtype or get_autocast_dtype(device_type)

    def __enter__(self) -> autocast:
        cpu, gpu = _C._autocast_types()
        _thread.previous.append((cpu, gpu))
        if self._is_gpu:
            _C._set_autocast_types(cpu, self._dtype)
        else:
            _C._set_autocast_types(self._dtype, gpu)
        return self

    def __exit__(self, *exception: object) -> None:
        _C._set_autocast_types(*_thread.previous.pop())


def is_autocast_enabled(device_type: str = "cpu") -> bool:
    cpu, gpu = _C._autocast_types()
    return (gpu if _is_gpu(device_type) else cpu) is not None


def get_autocast_dtype(device_type: str) -> _C.dtype:
    cpu, gpu = _C._autocast_types()
    if _is_gpu(device_type):
        return gpu or _C.dtype.float16
    return cpu or _C.dtype.bfloat16
