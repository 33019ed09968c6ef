"""Matrix products in groups, as a mixture of experts has them."""

from __future__ import annotations

from typing import Any

from ..._C import Tensor
from ...ops import aten

__all__ = ["grouped_mm"]


def grouped_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    *,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: Any = None,
) -> Tensor:
    return aten._grouped_mm(mat_a, mat_b, offs, bias, out_dtype)
