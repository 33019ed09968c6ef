"""Choosing how a GPU computes attention, under PyTorch's names."""

from __future__ import annotations

import enum as _enum
from collections.abc import Sequence as _Sequence
from contextlib import AbstractContextManager as _Block

from ...gpu import flags as _flags

__all__ = ["SDPBackend", "sdpa_kernel"]


class SDPBackend(_enum.Enum):
    MATH = "plain"
    FLASH_ATTENTION = "flash"
    EFFICIENT_ATTENTION = "flash"
    CUDNN_ATTENTION = "vendor"


def sdpa_kernel(backends: SDPBackend | _Sequence[SDPBackend], set_priority: bool = False) -> _Block[None]:
    """Restricts attention on a GPU to these back ends inside a `with` block. Taper's own kernels come
    first, unless `set_priority` gives the order.
    """
    choices = [backends] if isinstance(backends, SDPBackend) else backends
    allowed = {backend.value for backend in choices}
    if not allowed:
        raise ValueError("at least one back end must be allowed")
    if set_priority:
        return _flags(attention=choices[0].value)
    # The alphabetical order of the settings, "flash", "plain" and "vendor", is also the order of preference.
    return _flags(attention="automatic" if {"flash", "plain"} <= allowed else min(allowed))
