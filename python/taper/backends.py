"""PyTorch's names for the settings in `taper.gpu.settings`.

They are `cuda.matmul.allow_tf32`, `cudnn.allow_tf32`, `cudnn.enabled`, `cudnn.benchmark`,
`cudnn.benchmark_limit` and `miopen.immediate`.
"""

from __future__ import annotations

from types import SimpleNamespace as _Namespace
from typing import Any as _Any

from .gpu import settings as _settings

__all__ = ["cuda", "cudnn", "miopen"]


def _alias(setting: str, fallback: str | None = None) -> property:
    """Returns a property for a GPU setting. While that setting is None, the property reads `fallback`."""

    def read(_: object) -> _Any:
        value = getattr(_settings, setting)
        if value is None and fallback:
            return getattr(_settings, fallback)
        return value

    def write(_: object, value: _Any) -> None:
        setattr(_settings, setting, value)

    return property(read, write)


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
