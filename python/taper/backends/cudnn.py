"""The settings `enabled`, `benchmark`, `benchmark_limit`, `allow_tf32` and `deterministic`.

With `deterministic`, convolutions use Taper's own kernels, which always sum in one order.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator

from .._optional import gpu_count
from ._settings import add_properties, alias, settings

__all__ = ["flags", "is_available"]

# While `deterministic` keeps the vendor's convolutions off, this holds the value of `enabled`.
_suspended: list[bool] = []


def _is_enabled(_: object) -> bool:
    return _suspended[0] if _suspended else settings.vendor_convolutions


def _set_enabled(_: object, value: bool) -> None:
    if _suspended:
        _suspended[0] = value
    else:
        settings.vendor_convolutions = value


def _set_deterministic(_: object, value: bool) -> None:
    if value and not _suspended:
        _suspended.append(settings.vendor_convolutions)
        settings.vendor_convolutions = False
    elif _suspended and not value:
        settings.vendor_convolutions = _suspended.pop()


def is_available() -> bool:
    """Returns whether there is a CUDA device. Without cuDNN, its convolutions use Taper's own kernels."""
    return gpu_count("cuda") > 0


@contextlib.contextmanager
def flags(
    enabled: bool = False,
    benchmark: bool = False,
    benchmark_limit: int = 10,
    deterministic: bool = False,
    allow_tf32: bool = True,
) -> Iterator[None]:
    """Sets all the settings inside a `with` block."""
    module = sys.modules[__name__]
    changes = dict(
        enabled=enabled, benchmark=benchmark, benchmark_limit=benchmark_limit, deterministic=deterministic
    )
    with contextlib.ExitStack() as undo:
        undo.callback(setattr, settings, "convolution_tf32", settings.convolution_tf32)
        settings.convolution_tf32 = allow_tf32
        for name, value in changes.items():
            undo.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, value)
        yield


enabled: bool
benchmark: bool
benchmark_limit: int
allow_tf32: bool
deterministic: bool
add_properties(
    __name__,
    enabled=property(_is_enabled, _set_enabled),
    benchmark=alias("benchmark"),
    benchmark_limit=alias("benchmark_limit"),
    allow_tf32=alias("convolution_tf32", "allow_tf32"),
    deterministic=property(lambda _: bool(_suspended), _set_deterministic),
)
