"""`taper.amp`, with the device type "cpu" filled in."""

from __future__ import annotations

from typing import Any

from .. import _C, amp

__all__ = ["GradScaler", "autocast"]


class autocast(amp.autocast):
    def __init__(
        self, enabled: bool = True, dtype: _C.dtype = _C.dtype.bfloat16, cache_enabled: bool = True
    ) -> None:
        super().__init__("cpu", dtype, enabled, cache_enabled)


class GradScaler(amp.GradScaler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Takes the arguments of `taper.amp.GradScaler` that follow `device`."""
        super().__init__("cpu", *args, **kwargs)
