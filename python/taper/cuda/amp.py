"""`taper.amp`, with the device type "cuda" filled in."""

from __future__ import annotations

import functools
from typing import Any

from .. import _C, amp

__all__ = ["GradScaler", "autocast", "custom_bwd", "custom_fwd"]


class autocast(amp.autocast):
    def __init__(
        self, enabled: bool = True, dtype: _C.dtype = _C.dtype.float16, cache_enabled: bool = True
    ) -> None:
        super().__init__("cuda", dtype, enabled, cache_enabled)


class GradScaler(amp.GradScaler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Takes the arguments of `taper.amp.GradScaler` that follow `device`."""
        super().__init__("cuda", *args, **kwargs)


custom_fwd = functools.partial(amp.custom_fwd, device_type="cuda")
custom_bwd = functools.partial(amp.custom_bwd, device_type="cuda")
