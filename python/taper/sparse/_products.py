"""Products with sparse matrices. The operators `sparse_mm` and `sparse_sampled_mm` do the work."""

from __future__ import annotations

import math
from typing import Any

from .. import _C
from .._C import Tensor, layout
from ..ops import aten
from ._creation import to_sparse
from ._pattern import Pattern, matches
from ._tensor import SparseTensor, as_sparse

_sparse_mm = _C.functions["taper::sparse_mm"]
_sampled_mm = _C.functions["taper::sparse_sampled_mm"]
_implements = SparseTensor._implements


def _groupings(pattern: Pattern, dim: int, *operands: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """Returns the entries grouped along `dim`, and if a gradient may need them along the other dimension."""
    needs_both = _C.is_grad_enabled() and any(operand.requires_grad for operand in operands)
    # Under a function transform, an operand that is being differentiated need not say so.
    needs_both = needs_both or _C._is_transforming()
    return pattern.grouping(dim), pattern.grouping(1 - dim) if needs_both else []


def times_dense(matrix: SparseTensor, dense: Tensor, transposed: bool = False) -> Tensor:
    values = matrix._entries
    return _sparse_mm(values, dense, *_groupings(matrix._pattern, int(transposed), values, dense))


def _times_sparse(left: SparseTensor, right: SparseTensor) -> SparseTensor:
    """Pairs each entry of `left` with each entry in its row of `right`, and adds up the products."""
    rows, inner = left._pattern.indices()
    right_rows, columns = right._pattern.indices()
    second, first = matches(right_rows, right.shape[0], inner)
    products = left._entries.index_select(0, first) * right._entries.index_select(0, second)
    pattern = Pattern.coo(aten.stack([rows[first], columns[second]]), (left.shape[0], right.shape[1]))
    return SparseTensor(pattern, products)._merged()._in_layout(left.layout)


def _check_matrices(left: Tensor, right: Tensor) -> None:
    if left.ndim != 2 or right.ndim != 2 or left.shape[1] != right.shape[0]:
        raise _C.Error(f"matrices of shapes {list(left.shape)} and {list(right.shape)} cannot be multiplied")
    if any(isinstance(matrix, SparseTensor) and matrix.dense_dim() for matrix in (left, right)):
        raise _C.Error("both dimensions of a sparse matrix in a product must be sparse")


@_implements("mm")
def mm(mat1: Tensor, mat2: Tensor, reduce: str = "sum") -> Tensor:
    """Multiplies two matrices, of which either or both may be sparse.

    For a sparse matrix times a dense one, `reduce` says how the terms of a row are combined: "sum", "mean",
    "amax" or "amin".
    """
    _check_matrices(mat1, mat2)
    if reduce != "sum":
        return _reduced_product(as_sparse(mat1, f"reduce={reduce!r}"), mat2, reduce)
    if not isinstance(mat2, SparseTensor):
        return times_dense(mat1, mat2) if isinstance(mat1, SparseTensor) else aten.mm(mat1, mat2)
    if isinstance(mat1, SparseTensor):
        return _times_sparse(mat1, mat2)
    return times_dense(mat2, mat1.t(), transposed=True).t().contiguous()


def _reduced_product(matrix: SparseTensor, dense: Tensor, reduce: str) -> Tensor:
    if reduce == "mean":
        counts = matrix._pattern.grouping(0)[0].diff().clamp_min(1)
        return times_dense(matrix, dense) / counts.unsqueeze(1)
    if reduce not in ("amax", "amin", "max", "min"):
        raise _C.Error(f"reduce must be 'sum', 'mean', 'amax' or 'amin', not {reduce!r}")
    rows, columns = matrix._pattern.indices()
    terms = dense.index_select(0, columns) * matrix._entries.unsqueeze(1)
    result = terms.new_zeros(matrix.shape[0], dense.shape[1])
    return result.scatter_reduce(
        0, rows[:, None].expand_as(terms), terms, f"a{reduce[-3:]}", include_self=False
    )


@_implements("bmm")
def _bmm(input: Tensor, mat2: Tensor) -> Tensor:
    """A batch of sparse matrices is one sparse matrix with those on its diagonal."""
    batch = as_sparse(input, "the first operand of bmm")
    if batch.sparse_dim() != 3 or batch.ndim != 3 or mat2.shape[:-1] != (batch.shape[0], batch.shape[2]):
        raise _C.Error(f"batches of shapes {list(batch.shape)} and {list(mat2.shape)} cannot be multiplied")
    count, height, width = batch.shape
    item, rows, columns = batch._pattern.indices()
    indices = aten.stack([item * height + rows, item * width + columns])
    diagonal = SparseTensor(Pattern.coo(indices, (count * height, count * width)), batch._entries)
    return mm(diagonal, mat2.flatten(0, 1)).unflatten(0, (count, height))


@_implements("matmul", "mv", "linalg_matmul")
def _matmul(input: Tensor, other: Tensor) -> Tensor:
    """The dense operand may be a vector, or a batch of matrices."""
    if input.ndim == other.ndim == 2:
        return mm(input, other)
    if isinstance(input, SparseTensor) and input.ndim == 3:
        return _bmm(input, other)
    if min(input.ndim, other.ndim) == 0:
        raise _C.Error("an operand of a product needs at least one dimension")
    if not isinstance(input, SparseTensor):
        rows = mm(input.reshape(math.prod(input.shape[:-1]), input.shape[-1]), other)
        return rows.view(*input.shape[:-1], other.shape[1])
    stacked = other if other.ndim == 1 else other.movedim(-2, 0)
    product = mm(input, stacked.reshape(len(stacked), math.prod(stacked.shape[1:])))
    product = product.view(len(product), *stacked.shape[1:])
    return product if other.ndim == 1 else product.movedim(0, -2).contiguous()


@_implements("addmm", "addmv")
def addmm(mat: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    """Returns `beta * mat + alpha * (mat1 @ mat2)`. With a `beta` of 0, not even a NaN in `mat` counts."""
    product = _matmul(mat1, mat2)
    if not isinstance(mat, SparseTensor):
        mat = mat.expand(product.shape)
        product = product.to_dense()
    if alpha != 1:
        product = product * alpha
    return product if beta == 0 else aten.add(product, mat, alpha=beta)


@_implements("linear")
def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = _matmul(input, weight.t())
    return product if bias is None else product + bias


def sampled_addmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Any = 1, alpha: Any = 1
) -> SparseTensor:
    """Returns `beta * input + alpha * (mat1 @ mat2)`, computed only at the entries of the sparse `input`."""
    matrix = as_sparse(input, "sampled_addmm")
    _check_matrices(mat1, mat2)
    if matrix.dense_dim() or matrix.shape != (mat1.shape[0], mat2.shape[1]):
        raise _C.Error(
            f"the product has shape {[len(mat1), mat2.shape[1]]}, but the input has {list(matrix.shape)}"
        )
    values = _sampled_mm(mat1, mat2.t(), *_groupings(matrix._pattern, 0, mat1, mat2))
    if alpha != 1:
        values = values * alpha
    return matrix._with(values if beta == 0 else values.add(matrix._entries, alpha=beta))


def hspmm(mat1: Tensor, mat2: Tensor) -> SparseTensor:
    """Multiplies a sparse matrix by a dense one. The result has a dense row for each row that has entries."""
    matrix = as_sparse(mat1, "the first operand of hspmm")
    rows = aten.nonzero(matrix._pattern.grouping(0)[0].diff()).t()
    return SparseTensor(Pattern.coo(rows, matrix.shape[:1], True), mm(matrix, mat2.to_dense())[rows[0]])


def smm(input: Tensor, mat: Tensor) -> SparseTensor:
    """Multiplies a sparse matrix by a dense one, and returns a sparse matrix."""
    return to_sparse(mm(as_sparse(input, "the first operand of smm"), mat), layout=layout.sparse_coo)


def sspaddmm(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    """Like `addmm`, for a sparse `input` and with a sparse result."""
    return aten.add(as_sparse(input, "sspaddmm") * beta, smm(mat1, mat2), alpha=alpha)
