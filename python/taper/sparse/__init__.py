"""Sparse COO, CSR and CSC tensors for graph networks, with the names of `torch.sparse`."""

from __future__ import annotations

from collections.abc import Callable as _Callable
from typing import Any as _Any

from .. import _C
from ._creation import sparse_coo_tensor as _sparse_coo_tensor
from ._operators import log_softmax, softmax, sum
from ._products import addmm, mm, sampled_addmm

__all__ = [
    "DoubleTensor",
    "FloatTensor",
    "LongTensor",
    "addmm",
    "log_softmax",
    "mm",
    "sampled_addmm",
    "softmax",
    "sum",
]


def _legacy_constructor(dtype: _C.dtype) -> _Callable[..., _C.Tensor]:
    def make(*args: _Any) -> _C.Tensor:
        """Takes the arguments of `sparse_coo_tensor`, or the sizes of a tensor with no entries."""
        are_sizes = all(isinstance(arg, int) for arg in args)
        return _sparse_coo_tensor(*([args] if are_sizes else args), dtype=dtype)

    return make


DoubleTensor = _legacy_constructor(_C.dtype.float64)
FloatTensor = _legacy_constructor(_C.dtype.float32)
LongTensor = _legacy_constructor(_C.dtype.int64)
