"""The functions for sparse tensors that PyTorch has outside `torch.sparse`, and `taper` therefore too."""

from __future__ import annotations

from .._C import Tensor
from ._creation import (
    sparse_compressed_tensor,
    sparse_coo_tensor,
    sparse_csc_tensor,
    sparse_csr_tensor,
)
from ._products import hspmm, mm, smm, sspaddmm

__all__ = [
    "ccol_indices_copy",
    "col_indices_copy",
    "crow_indices_copy",
    "dsmm",
    "hsmm",
    "hspmm",
    "indices_copy",
    "row_indices_copy",
    "saddmm",
    "smm",
    "sparse_compressed_tensor",
    "sparse_coo_tensor",
    "sparse_csc_tensor",
    "sparse_csr_tensor",
    "spmm",
    "sspaddmm",
    "values_copy",
]

spmm = dsmm = mm
hsmm = hspmm
saddmm = sspaddmm


def indices_copy(input: Tensor) -> Tensor:
    return input.indices().clone()


def values_copy(input: Tensor) -> Tensor:
    return input.values().clone()


def crow_indices_copy(input: Tensor) -> Tensor:
    return input.crow_indices().clone()


def col_indices_copy(input: Tensor) -> Tensor:
    return input.col_indices().clone()


def ccol_indices_copy(input: Tensor) -> Tensor:
    return input.ccol_indices().clone()


def row_indices_copy(input: Tensor) -> Tensor:
    return input.row_indices().clone()
