"""Makes sparse tensors, from indices and values or from other tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .. import _C
from .._C import Tensor, dtype, layout
from .._creation import as_tensor
from ..ops import aten
from ._pattern import Pattern, is_strictly_sorted
from ._tensor import SparseTensor, as_sparse


def _as_values(values: Any, target: dtype | None, device: str | None, requires_grad: bool) -> Tensor:
    values = aten.alias(as_tensor(values, target, device))
    if values.ndim == 0:
        values = values.reshape(1)
    return values.requires_grad_() if requires_grad else values


def _as_indices(indices: Any, device: str) -> Tensor:
    indices = as_tensor(indices, device=device)
    return indices if indices.dtype in (dtype.int32, dtype.int64) else indices.long()


def _should_check(check_invariants: bool | None, indices: Tensor) -> bool:
    return check_invariants is not False and not indices.is_meta and not _C._is_fake(indices)


def _check_range(indices: Tensor, size: int, dim: int) -> None:
    for index in aten.aminmax(indices) if indices.numel() else ():
        if not 0 <= int(index) < size:
            raise _C.Error(f"the index {int(index)} is out of range for dimension {dim}, of size {size}")


def _sparse_sizes(size: Sequence[int], sparse_dims: int, count: int, values: Tensor) -> tuple[int, ...]:
    """Checks that the values fit the tensor's size, and returns the sizes of the sparse dimensions."""
    sizes = tuple(map(int, size))
    if len(sizes) < sparse_dims or min(sizes, default=0) < 0 or values.shape != (count, *sizes[sparse_dims:]):
        raise _C.Error(
            f"{count} entries in {sparse_dims} sparse dimensions, with values of shape {list(values.shape)}, "
            f"do not fit a tensor of shape {list(sizes)}"
        )
    return sizes[:sparse_dims]


def _size_for(indices: Tensor) -> int:
    return int(indices.max()) + 1 if indices.numel() else 0


def sparse_coo_tensor(
    indices: Any = None,
    values: Any = None,
    size: Sequence[int] | None = None,
    *,
    dtype: dtype | None = None,
    device: str | None = None,
    requires_grad: bool = False,
    check_invariants: bool | None = None,
    is_coalesced: bool | None = None,
) -> SparseTensor:
    """Each column of `indices` places one of the `values`. Entries in the same place add up.

    With only a size, the tensor has no entries. The indices are checked unless `check_invariants` is False.
    """
    if values is None:
        size = indices if size is None else size
        indices, values = aten.empty(len(size), 0, dtype=_C.dtype.int64), []
    values = _as_values(values, dtype, device, requires_grad)
    indices = _as_indices(indices, values.device).long()
    if indices.ndim != 2:
        raise _C.Error(
            f"the indices need a row for each sparse dimension, not the shape {list(indices.shape)}"
        )
    if size is None:
        size = (*map(_size_for, indices), *values.shape[1:])
    sizes = _sparse_sizes(size, indices.shape[0], indices.shape[1], values)
    if _should_check(check_invariants, indices):
        for dim, row in enumerate(indices):
            _check_range(row, sizes[dim], dim)
        if is_coalesced and not is_strictly_sorted(indices):
            raise _C.Error("is_coalesced is True, but the indices are not in order or not distinct")
    return SparseTensor(Pattern.coo(indices, sizes, bool(is_coalesced)), values)


def sparse_compressed_tensor(
    compressed_indices: Any,
    plain_indices: Any,
    values: Any,
    size: Sequence[int] | None = None,
    *,
    dtype: dtype | None = None,
    layout: layout | None = None,
    device: str | None = None,
    requires_grad: bool = False,
    check_invariants: bool | None = None,
) -> SparseTensor:
    """Makes a matrix in the layout `sparse_csr` or `sparse_csc`."""
    if layout not in (_C.layout.sparse_csr, _C.layout.sparse_csc):
        raise _C.Error(f"the layout must be sparse_csr or sparse_csc, not {layout}")
    values = _as_values(values, dtype, device, requires_grad)
    offsets, others = (_as_indices(part, values.device) for part in (compressed_indices, plain_indices))
    if offsets.ndim != 1 or others.ndim != 1:
        raise _C.Error("the indices must be vectors. For a batch of matrices, use sparse_coo_tensor")
    dim = 0 if layout is _C.layout.sparse_csr else 1
    if size is None:
        size = (*(len(offsets) - 1, _size_for(others))[:: -1 if dim else 1], *values.shape[1:])
    sizes = _sparse_sizes(size, 2, len(others), values)
    if len(offsets) != sizes[dim] + 1:
        raise _C.Error(f"a size of {sizes[dim]} needs {sizes[dim] + 1} offsets, not {len(offsets)}")
    if _should_check(check_invariants, offsets):
        if int(offsets[0]) != 0 or int(offsets[-1]) != len(others) or (offsets.diff() < 0).any():
            raise _C.Error(f"the offsets must rise from 0 to the number of entries, {len(others)}")
        _check_range(others, sizes[1 - dim], 1 - dim)
    # Edge lists are often unsorted within a row, or have repeats, so nothing relies on their order.
    return SparseTensor(Pattern(layout, [offsets, others], sizes, False), values)


def sparse_csr_tensor(
    crow_indices: Any, col_indices: Any, values: Any, size: Sequence[int] | None = None, **options: Any
) -> SparseTensor:
    """Row r has the entries from `crow_indices[r]` up to `crow_indices[r + 1]`."""
    options.setdefault("layout", layout.sparse_csr)
    return sparse_compressed_tensor(crow_indices, col_indices, values, size, **options)


def sparse_csc_tensor(
    ccol_indices: Any, row_indices: Any, values: Any, size: Sequence[int] | None = None, **options: Any
) -> SparseTensor:
    """Column c has the entries from `ccol_indices[c]` up to `ccol_indices[c + 1]`."""
    options.setdefault("layout", layout.sparse_csc)
    return sparse_compressed_tensor(ccol_indices, row_indices, values, size, **options)


def to_sparse(
    tensor: Tensor,
    sparse_dim: int | None = None,
    *,
    layout: layout | None = None,
    dense_dim: int | None = None,
) -> SparseTensor:
    if not isinstance(tensor, SparseTensor):
        if sparse_dim is None:
            sparse_dim = tensor.ndim - (dense_dim or 0)
        if not min(tensor.ndim, 1) <= sparse_dim <= tensor.ndim:
            raise _C.Error(f"a tensor of {tensor.ndim} dimensions cannot have {sparse_dim} sparse ones")
        is_kept = tensor != 0
        if sparse_dim < tensor.ndim:
            is_kept = is_kept.flatten(sparse_dim).any(-1)
        pattern = Pattern.coo(aten.nonzero(is_kept).t().contiguous(), is_kept.shape, True)
        tensor = SparseTensor(pattern, values_at(tensor, pattern))
    elif sparse_dim not in (None, tensor.sparse_dim()) or dense_dim not in (None, tensor.dense_dim()):
        raise _C.Error("the number of sparse dimensions of a sparse tensor cannot change")
    return tensor._in_layout(layout or _C.layout.sparse_coo)


def values_at(dense: Tensor, pattern: Pattern) -> Tensor:
    """Returns the element, or the block, of a dense tensor at each of a pattern's entries."""
    if not pattern.sizes:
        return dense.expand(pattern.count, *dense.shape).clone()
    return dense[pattern.indices().unbind()]


def sparse_mask(tensor: Tensor, mask: Tensor) -> SparseTensor:
    mask = as_sparse(mask, "the mask of sparse_mask")
    if tensor.shape != mask.shape:
        raise _C.Error(f"a tensor of shape {list(tensor.shape)} cannot take a mask of {list(mask.shape)}")
    if isinstance(tensor, SparseTensor):
        SparseTensor._refuse("sparse_mask, except as its mask,")
    return mask._with(values_at(tensor, mask._pattern))
