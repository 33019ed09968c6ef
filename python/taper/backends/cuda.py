"""The settings `matmul.allow_tf32` and `matmul.fp32_precision`."""

from typing import Any

from .._optional import HAS_GPU
from ._settings import alias, precision

__all__ = ["is_built", "matmul"]


class _Matmul:
    __slots__ = ()
    allow_tf32 = alias("matmul_tf32", "allow_tf32")
    fp32_precision = precision("matmul_tf32")


matmul: Any = _Matmul()


def is_built() -> bool:
    return HAS_GPU
