"""PyTorch's names for the settings in `taper.gpu.settings`.

They are `cuda.matmul.allow_tf32`, `cudnn.allow_tf32`, `cudnn.enabled`, `cudnn.benchmark`,
`cudnn.benchmark_limit` and `miopen.immediate`.
"""

from __future__ import annotations

from types import SimpleNamespace as _Namespace
from typing import Any as _Any

from .gpu import settings as _settings

__all__ = ["cuda", "cudnn", "miopen"]


def _alias(own: str, fallback: str | None = None) -> property:
    def get(_: object) -> _Any:
        value = getattr(_settings, own)
        return getattr(_settings, fallback) if value is None and fallback else value

    return property(get, lambda _, value: setattr(_settings, own, value))


class _Cudnn:
    __slots__ = ()
    enabled = _alias("vendor_convolutions")
    benchmark = _alias("benchmark")
    benchmark_limit = _alias("benchmark_limit")
    allow_tf32 = _alias("convolution_tf32", "allow_tf32")


class _Miopen:
    __slots__ = ()
    immediate = _alias("immediate")


class _Matmul:
    __slots__ = ()
    allow_tf32 = _alias("matmul_tf32", "allow_tf32")


cudnn: _Any = _Cudnn()
miopen: _Any = _Miopen()
cuda = _Namespace(matmul=_Matmul())
