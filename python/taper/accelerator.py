"""The functions of `torch.accelerator`, for the kind of GPU that this machine has: CUDA's, or else HIP's.

An OpenCL device may be the CPU itself, so it is never chosen here. Name it to use it.
"""

from __future__ import annotations

import contextlib
import importlib
from typing import Any

from . import _C, _support, cuda, hip
from ._autocast import DEVICE_TYPES
from ._devices import DeviceLike

__all__ = [
    "current_accelerator",
    "current_device_idx",
    "current_device_index",
    "current_stream",
    "device_count",
    "device_index",
    "empty_cache",
    "is_available",
    "max_memory_allocated",
    "memory_allocated",
    "memory_reserved",
    "reset_peak_memory_stats",
    "set_device_idx",
    "set_device_index",
    "set_stream",
    "synchronize",
]

_MODULES: dict[str, Any] = {"cuda": cuda, "hip": hip}


def current_accelerator(check_available: bool = False) -> _support.device | None:
    """Returns the kind of GPU, as a device without an index, or None if the machine has no GPU."""
    return next((_support.device(kind) for kind, module in _MODULES.items() if module.is_available()), None)


def _module() -> Any:
    kind = current_accelerator()
    if kind is None:
        raise _C.Error("this machine has no CUDA or HIP device. Ask accelerator.is_available() first")
    return _MODULES[kind.type]


def get_device_module(device: str | None = None) -> Any:
    """Returns the module of a device's kind, such as `taper.cuda`: by default the accelerator's or CPU's."""
    kind = str(device or current_accelerator() or "cpu").partition(":")[0]
    if kind not in DEVICE_TYPES:
        raise _C.Error(f"there is no module for the device {kind!r}, only for: {', '.join(DEVICE_TYPES)}")
    return importlib.import_module(f"taper.{kind}")


def is_available() -> bool:
    return current_accelerator() is not None


def device_count() -> int:
    return _module().device_count() if is_available() else 0


def current_device_index() -> int:
    return _module().current_device()


def set_device_index(device: DeviceLike) -> None:
    if not (isinstance(device, int) and device < 0):
        _module().set_device(device)


current_device_idx = current_device_index
set_device_idx = set_device_index


def device_index(device: int | None) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if device is None else _module().device(device)


def current_stream(device: DeviceLike = None) -> Any:
    return _module().current_stream(device)


def set_stream(stream: Any) -> None:
    _module().set_stream(stream)


def synchronize(device: DeviceLike = None) -> None:
    _module().synchronize(device)


def empty_cache() -> None:
    if is_available():
        _module().empty_cache()


def memory_allocated(device_index: DeviceLike = None) -> int:
    return _module().memory_allocated(device_index) if is_available() else 0


def max_memory_allocated(device_index: DeviceLike = None) -> int:
    return _module().max_memory_allocated(device_index) if is_available() else 0


def memory_reserved(device_index: DeviceLike = None) -> int:
    return _module().memory_reserved(device_index) if is_available() else 0


def reset_peak_memory_stats(device_index: DeviceLike = None) -> None:
    if is_available():
        _module().reset_peak_memory_stats(device_index)
