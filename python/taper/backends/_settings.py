"""Makes attributes of a module stand for the GPU settings."""

from __future__ import annotations

import sys
import types
from typing import Any

from .._optional import HAS_GPU
from ..gpu import settings as gpu_settings

# Scripts set these before they look for a GPU. In a build without the GPU library, the values are only kept.
settings: Any = gpu_settings
if not HAS_GPU:
    settings = types.SimpleNamespace(
        allow_tf32=False,
        matmul_tf32=None,
        convolution_tf32=None,
        vendor_convolutions=True,
        benchmark=False,
        benchmark_limit=10,
        immediate=False,
    )


def alias(setting: str, fallback: str | None = None) -> property:
    """Returns a property for a GPU setting. While that setting is None, the property reads `fallback`."""

    def read(_: object) -> Any:
        value = getattr(settings, setting)
        if value is None and fallback:
            return getattr(settings, fallback)
        return value

    def write(_: object, value: Any) -> None:
        setattr(settings, setting, value)

    return property(read, write)


def precision(setting: str) -> property:
    """Returns a property that spells a TF32 setting as "tf32", "ieee", or "none" to follow `allow_tf32`."""
    values = {"tf32": True, "ieee": False, "none": None}

    def read(_: object) -> str:
        return next(name for name, value in values.items() if value is getattr(settings, setting))

    def write(_: object, name: str) -> None:
        if name not in values:
            raise ValueError(f"fp32_precision must be one of {list(values)}, not {name!r}")
        setattr(settings, setting, values[name])

    return property(read, write)


def add_properties(module_name: str, **properties: property) -> None:
    """Gives a module properties, which only its class can have."""
    sys.modules[module_name].__class__ = type("SettingsModule", (types.ModuleType,), properties)
