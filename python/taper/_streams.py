"""`Stream` and `Event`, which give the stream or the event of whichever kind of device is named."""

from __future__ import annotations

import importlib
from typing import Any

from . import _support, accelerator

__all__ = ["Event", "Stream"]


def _module_for(device: str | int | None) -> Any:
    """Without a name, the device is the machine's accelerator, or else the CPU."""
    if device is None or isinstance(device, int):
        device = accelerator.current_accelerator(check_available=True) or "cpu"
    return importlib.import_module(f"taper.{_support.device(device).type}")


def Stream(device: str | int | None = None) -> Any:
    module = _module_for(device)
    return module.Stream() if module.__name__ == "taper.cpu" else module.Stream(device)


def Event(device: str | int | None = None, *, enable_timing: bool = False, blocking: bool = False) -> Any:
    module = _module_for(device)
    return module.Event() if module.__name__ == "taper.cpu" else module.Event(enable_timing, blocking)
