"""Automatic mixed precision: `taper.autocast` and the functions that query it."""

from __future__ import annotations

import contextlib
import functools
import threading

from . import _C


class _ThreadState(threading.local):
    def __init__(self) -> None:
        # The dtypes for the CPU and for GPUs that were in force before each open block, innermost last.
        self.previous: list[tuple[_C.dtype | None, _C.dtype | None]] = []
        # By whether the device is a GPU: the dtype that autocast takes unless it is given one.
        self.default_dtypes = {False: _C.dtype.bfloat16, True: _C.dtype.float16}


_thread = _ThreadState()

DEVICE_TYPES = ("cpu", "cuda", "hip", "opencl")


def _is_gpu(device_type: str) -> bool:
    """Checks a device type. A block for one kind of GPU applies to all GPUs, but not to the CPU."""
    if device_type not in DEVICE_TYPES:
        raise _C.Error(f"autocast is for 'cpu' or 'cuda', 'hip' or 'opencl', not {device_type!r}")
    return device_type != "cpu"


def _check_dtype(dtype: _C.dtype) -> None:
    if dtype not in (_C.dtype.bfloat16, _C.dtype.float16):
        raise _C.Error(f"autocast takes bfloat16 or float16, not {dtype}")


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
        self._dtype: _C.dtype | None = None
        if enabled:
            self._dtype = dtype or get_autocast_dtype(device_type)
            _check_dtype(self._dtype)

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
    is_gpu = _is_gpu(device_type)
    return (gpu if is_gpu else cpu) or _thread.default_dtypes[is_gpu]


def _set_dtype_in_force(device_type: str, dtype: _C.dtype | None) -> None:
    cpu, gpu = _C._autocast_types()
    _C._set_autocast_types(*((cpu, dtype) if _is_gpu(device_type) else (dtype, gpu)))


def set_autocast_enabled(device_type: str | bool, enabled: bool | None = None) -> None:
    """Turns autocast on or off for this thread. With one argument, the device type is "cuda"."""
    if isinstance(device_type, str):
        _set_dtype_in_force(device_type, get_autocast_dtype(device_type) if enabled else None)
    else:
        set_autocast_enabled("cuda", device_type)


def set_autocast_dtype(device_type: str, dtype: _C.dtype) -> None:
    """Sets this thread's dtype for autocast, which is also the default of later `autocast` blocks."""
    _check_dtype(dtype)
    _thread.default_dtypes[_is_gpu(device_type)] = dtype
    if is_autocast_enabled(device_type):
        _set_dtype_in_force(device_type, dtype)


is_autocast_cpu_enabled = functools.partial(is_autocast_enabled, "cpu")
set_autocast_cpu_enabled = functools.partial(set_autocast_enabled, "cpu")
get_autocast_cpu_dtype = functools.partial(get_autocast_dtype, "cpu")
set_autocast_cpu_dtype = functools.partial(set_autocast_dtype, "cpu")
get_autocast_gpu_dtype = functools.partial(get_autocast_dtype, "cuda")
set_autocast_gpu_dtype = functools.partial(set_autocast_dtype, "cuda")
