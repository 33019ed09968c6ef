"""Choosing how a GPU computes attention, under PyTorch's names."""

from __future__ import annotations

import enum as _enum
from collections.abc import Sequence as _Sequence
from contextlib import AbstractContextManager as _Block

from ..gpu import flags as _flags

__all__ = ["SDPBackend", "sdpa_kernel"]


class SDPBackend(_enum.Enum):
    MATH = "plain"
    FLASH_ATTENTION = "flash"
    EFFICIENT_ATTENTION = "flash"
    CUDNN_ATTENTION = "vendor"


def sdpa_kernel(backends: SDPBackend | _Sequence[SDPBackend]) -> _Block[None]:
    """In the block, attention on a GPU takes one of these. Of several, Taper's own come first."""
    allowed = {backend.value for backend in ([backends] if isinstance(backends, SDPBackend) else backends)}
    if not allowed:
        raise ValueError("at least one back end must be allowed")
    return _flags(attention="automatic" if {"flash", "plain"} <= allowed else min(allowed))
