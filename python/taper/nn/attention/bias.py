"""Causal masks for `scaled_dot_product_attention`, where the queries and the keys differ in length."""

from __future__ import annotations

import enum
from typing import TYPE_CHECKING

from ... import _C
from ..._C import Tensor
from ...ops import aten

if TYPE_CHECKING:
    from typing_extensions import Self

__all__ = ["CausalBias", "CausalVariant", "causal_lower_right", "causal_upper_left"]


class CausalVariant(enum.IntEnum):
    """Which corner the mask's diagonal starts from."""

    UPPER_LEFT = 1
    LOWER_RIGHT = 2


class CausalBias(Tensor):
    """A mask of bools, true where a query may see a key. Unlike PyTorch's, it holds its elements."""

    variant: CausalVariant
    seq_len_q: int
    seq_len_kv: int

    def __new__(cls, variant: CausalVariant, seq_len_q: int, seq_len_kv: int) -> Self:
        diagonal = seq_len_kv - seq_len_q if CausalVariant(variant) is CausalVariant.LOWER_RIGHT else 0
        mask = aten.ones((seq_len_q, seq_len_kv), dtype=_C.dtype.bool).tril(diagonal).as_subclass(cls)
        vars(mask).update(variant=variant, seq_len_q=seq_len_q, seq_len_kv=seq_len_kv)
        return mask


def causal_upper_left(*size: int) -> CausalBias:
    return CausalBias(CausalVariant.UPPER_LEFT, *size)


def causal_lower_right(*size: int) -> CausalBias:
    return CausalBias(CausalVariant.LOWER_RIGHT, *size)
