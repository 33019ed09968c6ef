"""Translates CUDA source to HIP."""

from . import _C

__all__ = ["translate"]


def translate(source: bytes) -> bytes:
    return _C._hipify_text(source, {})[0]
