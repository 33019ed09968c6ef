"""The settings in taper.gpu that PyTorch has too, under its names."""

from __future__ import annotations

from types import SimpleNamespace as _Namespace
from typing import Any as _Any

from .gpu import settings as _settings

__all__ = ["cuda", "cudnn", "miopen"]


def _aliases(**names: str) -> _Any:
    def alias(own: str) -> property:
        return property(lambda _: getattr(_settings, own), lambda _, value: setattr(_settings, own, value))

    return type("Settings", (), {"__slots__": ()} | {name: alias(own) for name, own in names.items()})()


cudnn = _aliases(
    enabled="vendor_libraries",
    benchmark="benchmark",
    benchmark_limit="benchmark_limit",
    allow_tf32="allow_tf32",
)
miopen = _aliases(immediate="immediate")
cuda = _Namespace(matmul=_aliases(allow_tf32="allow_tf32"))
