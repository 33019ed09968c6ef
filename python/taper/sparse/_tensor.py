"""The class of sparse tensors: a pattern and a dense tensor of values, which carries the gradients."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, ClassVar

from .. import _C, _pickling
from .._C import Tensor, layout
from .._composite import CompositeTensor
from ..ops import aten
from ._pattern import Pattern


class SparseTensor(CompositeTensor):
    """A tensor in the COO, CSR or CSC layout. `sparse_coo_tensor` and `Tensor.to_sparse` make one."""

    _KIND = "sparse"
    _TO_DENSE = "to_dense"
    _OPERATORS: ClassVar[dict[str, Callable[..., Any]]] = {}

    def __init__(self, pattern: Pattern, values: Tensor) -> None:
        self._pattern = pattern
        self._entries = values  # A value for each entry, or for a hybrid tensor a dense block.

    def _with(self, values: Tensor) -> SparseTensor:
        return SparseTensor(self._pattern, values)

    def _as(self, dtype: _C.dtype | None) -> SparseTensor:
        return self._with(self._entries.to(dtype=dtype))

    def _require(self, kind: layout, member: str) -> Pattern:
        if self.layout is not kind:
            raise _C.Error(f"{member} needs the layout {kind.name}, not {self.layout.name}")
        return self._pattern

    # Attributes.

    @property
    def shape(self) -> _C.Size:
        return _C.Size((*self._pattern.sizes, *self._entries.shape[1:]))

    @property
    def dtype(self) -> _C.dtype:
        return self._entries.dtype

    @property
    def device(self) -> Any:
        return self._entries.device

    @property
    def layout(self) -> _C.layout:
        return self._pattern.layout

    @property
    def is_sparse(self) -> bool:
        return self.layout is layout.sparse_coo

    @property
    def is_sparse_csr(self) -> bool:
        return self.layout is layout.sparse_csr

    def sparse_dim(self) -> int:
        return len(self._pattern.sizes)

    def dense_dim(self) -> int:
        return self._entries.ndim - 1

    def _nnz(self) -> int:
        return self._pattern.count

    def is_coalesced(self) -> bool:
        return self._require(layout.sparse_coo, "is_coalesced").is_coalesced

    # The dense parts.

    def _indices(self) -> Tensor:
        return self._require(layout.sparse_coo, "_indices").parts[0]

    def _values(self) -> Tensor:
        return self._entries.detach()

    def indices(self) -> Tensor:
        self._require_coalesced("indices")
        return self._indices()

    def values(self) -> Tensor:
        self._require_coalesced("values")
        return aten.alias(self._entries)

    def _require_coalesced(self, member: str) -> None:
        if self.is_sparse and not self._pattern.is_coalesced:
            raise _C.Error(f"{member}() needs a coalesced tensor. Call coalesce() first, or use _{member}()")

    def crow_indices(self) -> Tensor:
        return self._require(layout.sparse_csr, "crow_indices").parts[0]

    def col_indices(self) -> Tensor:
        return self._require(layout.sparse_csr, "col_indices").parts[1]

    def ccol_indices(self) -> Tensor:
        return self._require(layout.sparse_csc, "ccol_indices").parts[0]

    def row_indices(self) -> Tensor:
        return self._require(layout.sparse_csc, "row_indices").parts[1]

    # Conversions.

    def coalesce(self) -> SparseTensor:
        self._require(layout.sparse_coo, "coalesce")
        return self._merged()

    def _merged(self) -> SparseTensor:
        """Returns the tensor with one entry for each place: itself if it has that, and otherwise as COO."""
        if self._pattern.is_coalesced:
            return self
        return self._sorted()

    def _sorted(self) -> SparseTensor:
        pattern, order, places = self._pattern.merging()
        values = self._entries.index_select(0, order)
        if places is not None:
            values = values.new_zeros(pattern.count, *values.shape[1:]).index_add(0, places, values)
        return SparseTensor(pattern, values)

    def _in_layout(self, kind: _C.layout) -> SparseTensor:
        if kind is self.layout:
            return self
        if kind is layout.sparse_coo:
            is_sorted = self.is_sparse_csr and self._pattern.is_coalesced
            return SparseTensor(
                Pattern.coo(self._pattern.indices(), self._pattern.sizes, is_sorted), self._entries
            )
        if kind is layout.strided or self.sparse_dim() != 2:
            raise _C.Error(
                f"a tensor of {self.sparse_dim()} sparse dimensions cannot get the layout {kind.name}"
            )
        merged = self._merged()
        pattern, order = merged._pattern.compressed(kind)
        return SparseTensor(
            pattern, merged._entries if order is None else merged._entries.index_select(0, order)
        )

    def to_dense(self, dtype: _C.dtype | None = None, *, masked_grad: bool = True) -> Tensor:
        values = self._entries.to(dtype=dtype)
        if not self.sparse_dim():
            return values.sum(0, dtype=values.dtype)
        return values.new_zeros(self.shape).index_put_(self._pattern.indices().unbind(), values, True)

    # Autograd.

    @property
    def requires_grad(self) -> bool:
        return self._entries.requires_grad

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        self.requires_grad_(requires_grad)

    def requires_grad_(self, requires_grad: bool = True) -> SparseTensor:
        if requires_grad and not self.requires_grad:
            self._entries = self._entries.detach()  # Another tensor may have the same values.
        self._entries.requires_grad_(requires_grad)
        return self

    @property
    def is_leaf(self) -> bool:
        return self._entries.is_leaf

    @property
    def grad_fn(self) -> _C.Node | None:
        return self._entries.grad_fn

    def retain_grad(self) -> None:
        self._entries.retain_grad()

    def backward(self, gradient: Tensor | None = None, *args: Any, **options: Any) -> None:
        self.to_dense().backward(None if gradient is None else gradient.to_dense(), *args, **options)

    def _gradient_from(self, grad: Tensor | None) -> SparseTensor | None:
        """Converts the gradient of the values. Entries in one place each have that place's whole gradient."""
        if grad is None:
            return None
        if self._pattern.is_coalesced:
            return self._with(grad)
        pattern, order, places = self._pattern.merging()
        if places is not None:
            order = order.new_empty(pattern.count).scatter_(0, places, order)
        return SparseTensor(pattern, grad.index_select(0, order))._in_layout(self.layout)

    @property
    def grad(self) -> Tensor | None:
        return self._gradient_from(self._entries.grad)

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        if grad is not None:
            raise _C.Error("the gradient of a sparse tensor can be set only to None")
        self._entries.grad = None

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, data: Tensor) -> None:
        if not isinstance(data, SparseTensor) or data.layout is not self.layout:
            raise _C.Error(f"the data of a {self.layout.name} tensor cannot be {data.layout.name}")
        self._pattern = data._pattern
        self._entries.data = data._entries

    # Python's protocols.

    def __repr__(self) -> str:
        names = {
            layout.sparse_coo: ["indices"],
            layout.sparse_csr: ["crow_indices", "col_indices"],
            layout.sparse_csc: ["ccol_indices", "row_indices"],
        }[self.layout]
        fields = [f"{name}={part!r}" for name, part in zip(names, self._pattern.parts)]
        fields.append(f"values={self._entries!r}")
        fields.append(f"shape={list(self.shape)}, nnz={self._nnz()}, layout={self.layout.name}")
        return "tensor(" + ",\n".join(fields).replace("\n", "\n       ") + ")"

    def __reduce__(self) -> tuple[Any, ...]:
        pattern = self._pattern
        parts = self.layout, pattern.parts, self._entries, tuple(self.shape), pattern.is_coalesced
        return _pickling.rebuild_sparse, parts

    def __deepcopy__(self, memo: dict[int, Any]) -> SparseTensor:
        return SparseTensor(self._pattern.moved(self.device, copy=True), copy.deepcopy(self._entries, memo))

    def is_shared(self) -> bool:
        return self._entries.is_shared()

    def share_memory_(self) -> SparseTensor:
        for part in (*self._pattern.parts, self._entries):
            part.share_memory_()
        return self

    def __getitem__(self, key: Any) -> Tensor:
        result: Tensor = self
        for index in key if isinstance(key, tuple) else (key,):
            if not isinstance(index, int):
                self._refuse("Indexing with anything but integers")
            result = result.select(0, index)
        return result

    def __add__(self, other: Any) -> Tensor:
        return aten.add(self, other)

    def __radd__(self, other: Any) -> Tensor:
        return aten.add(other, self)

    def __sub__(self, other: Any) -> Tensor:
        return aten.sub(self, other)

    def __rsub__(self, other: Any) -> Tensor:
        return aten.sub(other, self)

    def __mul__(self, other: Any) -> Tensor:
        return aten.mul(self, other)

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> Tensor:
        return aten.div(self, other)

    def __matmul__(self, other: Any) -> Tensor:
        return aten.matmul(self, other)

    def __rmatmul__(self, other: Any) -> Tensor:
        return aten.matmul(other, self)


def as_sparse(tensor: Tensor, function: str) -> SparseTensor:
    if not isinstance(tensor, SparseTensor):
        raise _C.Error(
            f"{function} needs a sparse tensor, not a dense one. Convert it with to_sparse() first"
        )
    return tensor
