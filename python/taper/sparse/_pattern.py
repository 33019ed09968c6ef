"""Where a sparse tensor's entries lie, and what is worked out from that once and kept."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .. import _C
from .._C import Tensor, layout
from ..ops import aten

_group_by_key = _C.functions["taper::group_by_key"]


class Merging(NamedTuple):
    """How the entries of a pattern become those of its coalesced form."""

    pattern: Pattern
    order: Tensor  # The positions of the entries, sorted by their indices.
    places: Tensor | None  # For each of those, the entry that it adds to. None if no two are in one place.


class Pattern:
    """The indices of the entries along the sparse dimensions. Tensors that differ only in values share one.

    `parts` is the matrix of indices for COO, and the offsets and the other indices for CSR and CSC.
    """

    def __init__(
        self, kind: layout, parts: Sequence[Tensor], sizes: Sequence[int], is_coalesced: bool
    ) -> None:
        self.layout = kind
        self.parts = tuple(parts)
        self.sizes = tuple(sizes)
        self.is_coalesced = (
            is_coalesced  # The entries are in the layout's order, and no two are in one place.
        )
        self._cache: dict[object, Any] = {}
        self._versions: list[int] = []

    @staticmethod
    def coo(indices: Tensor, sizes: Sequence[int], is_coalesced: bool = False) -> Pattern:
        return Pattern(layout.sparse_coo, [indices], sizes, is_coalesced or indices.shape[1] < 2)

    @property
    def count(self) -> int:
        return self.parts[-1].shape[-1]

    @property
    def compressed_dim(self) -> int | None:
        return {layout.sparse_csr: 0, layout.sparse_csc: 1}.get(self.layout)

    def _cached(self, key: object, compute: Callable[[], Any]) -> Any:
        versions = [part._version for part in self.parts]
        if versions != self._versions:  # The user has written to the indices.
            self._cache = {}
            self._versions = versions
        if key not in self._cache:
            self._cache[key] = compute()
        return self._cache[key]

    def indices(self) -> Tensor:
        """Returns a row of int64 indices for each sparse dimension."""

        def expanded() -> Tensor:
            offsets, others = (part.long() for part in self.parts)
            own = aten.repeat_interleave(offsets.diff(), output_size=self.count)
            return aten.stack([own, others] if self.layout is layout.sparse_csr else [others, own])

        return self.parts[0] if self.layout is layout.sparse_coo else self._cached("indices", expanded)

    def grouping(self, dim: int) -> list[Tensor]:
        """Returns a matrix's entries by row or by column, as the operator `taper::sparse_mm` takes them."""

        def grouped() -> list[Tensor]:
            if dim == self.compressed_dim:
                return [part.long() for part in self.parts]
            indices = self.indices()
            offsets, order = _group_by_key(indices[dim], self.sizes[dim])
            if dim == 0 and self.layout is layout.sparse_coo and self.is_coalesced:
                return [offsets, indices[1]]
            return [offsets, indices[1 - dim].index_select(0, order), order]

        return self._cached(dim, grouped)

    def permuted(self, dims: Sequence[int]) -> Pattern:
        """Returns the same entries, in the same order, with the sparse dimensions in another order."""
        sizes = [self.sizes[dim] for dim in dims]
        if list(dims) == sorted(dims):
            return self
        if self.layout is layout.sparse_coo:
            return Pattern.coo(self.parts[0][list(dims)], sizes)
        other = layout.sparse_csc if self.layout is layout.sparse_csr else layout.sparse_csr
        return Pattern(other, self.parts, sizes, self.is_coalesced)

    def transposed(self) -> Pattern:
        """Like `permuted`, for a matrix. The result is kept, and with it what products with it work out."""
        return self._cached("transposed", lambda: self.permuted((1, 0)))

    def merging(self) -> Merging:
        return self._cached("merging", self._merging)

    def _merging(self) -> Merging:
        indices = self.indices()
        order = _sorted_positions(indices, self.sizes)
        indices = indices.index_select(1, order)
        is_new = aten.ones_like(order, dtype=_C.dtype.bool)
        is_new[1:] = (indices[:, 1:] != indices[:, :-1]).any(0)
        if is_new.all():
            return Merging(Pattern.coo(indices, self.sizes, True), order, None)
        distinct = indices.index_select(1, aten.nonzero(is_new)[:, 0])
        return Merging(Pattern.coo(distinct, self.sizes, True), order, is_new.cumsum(0) - 1)

    def compressed(self, kind: layout) -> tuple[Pattern, Tensor | None]:
        """Converts a coalesced matrix to CSR or CSC. Also returns the entries' order, if it changes."""
        offsets, others, *order = self.grouping(0 if kind is layout.sparse_csr else 1)
        pattern = self._cached(kind, lambda: Pattern(kind, [offsets, others], self.sizes, True))
        return pattern, order[0] if order else None

    def moved(self, device: str, copy: bool) -> Pattern:
        if not copy and self.parts[0].device == device:
            return self
        parts = [part.to(device, copy=copy) for part in self.parts]
        return Pattern(self.layout, parts, self.sizes, self.is_coalesced)


def _sorted_positions(indices: Tensor, sizes: Sequence[int]) -> Tensor:
    """Sorts the columns of a matrix of indices, with one stable sort for each row, from the last."""
    count = indices.shape[1]
    order = aten.arange(count, device=indices.device)
    for dim in reversed(range(len(sizes))):
        keys = indices[dim].index_select(0, order)
        # A counting sort takes memory for each possible key.
        step = _group_by_key(keys, sizes[dim])[1] if sizes[dim] <= 8 * count else keys.argsort(stable=True)
        order = order.index_select(0, step)
    return order


def matches(keys: Tensor, size: int, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """Returns every pair of positions at which the two lists of indices below `size` are equal."""
    offsets, order = _group_by_key(keys, size)
    counts = offsets.diff().index_select(0, wanted)
    positions = aten.repeat_interleave(counts)
    starts = offsets.index_select(0, wanted) - (counts.cumsum(0) - counts)
    steps = aten.arange(len(positions), device=keys.device)
    return order.index_select(0, starts.index_select(0, positions) + steps), positions


def is_strictly_sorted(indices: Tensor) -> bool:
    """Returns whether each column of a matrix of indices comes after the one before."""
    is_later = indices.new_zeros(max(indices.shape[1] - 1, 0), dtype=_C.dtype.bool)
    for row in reversed(indices.unbind()):
        is_later = (row[1:] > row[:-1]) | ((row[1:] == row[:-1]) & is_later)
    return bool(is_later.all())
