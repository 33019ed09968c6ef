"""The operators that take sparse tensors, apart from products. Each is dense operators on the values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from .. import _C
from .._C import Tensor
from .._composite import wrap_dim
from ..ops import aten
from ._creation import values_at
from ._pattern import Pattern, matches
from ._products import times_dense
from ._tensor import SparseTensor, as_sparse

_implements = SparseTensor._implements


# Copies and conversions.


@_implements("to")
def _to(self: Tensor, *args: Any, **options: Any) -> Tensor:
    args = tuple(arg._entries if isinstance(arg, SparseTensor) else arg for arg in args)
    if not isinstance(self, SparseTensor):
        return aten.to(self, *args, **options)
    values = aten.to(self._entries, *args, **options)
    if values is self._entries:
        return self
    return SparseTensor(self._pattern.moved(values.device, options.get("copy", False)), values)


@_implements("type_as")
def _type_as(self: Tensor, other: Tensor) -> Tensor:
    return self.to(other.device, other.dtype)


@_implements("clone")
def _clone(self: SparseTensor, *, memory_format: _C.memory_format | None = None) -> SparseTensor:
    return SparseTensor(self._pattern.moved(self.device, copy=True), self._entries.clone())


@_implements("zeros_like", "empty_like")
def _zeros_like(self: SparseTensor, **options: Any) -> SparseTensor:
    values = aten.zeros_like(self._entries[:0], **options)
    pattern = Pattern.coo(self._pattern.indices()[:, :0].to(values.device), self._pattern.sizes)
    return SparseTensor(pattern, values)._in_layout(self.layout)


def _replace(self: Tensor, result: Tensor) -> SparseTensor:
    """Finishes an in-place operator. The tensor gets new parts, since the number of entries may change."""
    target = as_sparse(self, "writing a sparse result")
    if not isinstance(result, SparseTensor) or result.shape != target.shape:
        raise _C.Error(f"a sparse tensor of shape {list(target.shape)} can hold only another of that shape")
    if not _C.can_cast(result.dtype, target.dtype):
        raise _C.Error(f"the result is {result.dtype.name}, which cannot be written to {target.dtype.name}")
    result = result._in_layout(target.layout)._as(target.dtype)
    if result.device != target.device:
        result = as_sparse(result.to(target.device), "to")
    if result._pattern is target._pattern and not (_C.is_grad_enabled() and result.requires_grad):
        target._entries.copy_(result._entries)
    elif not _C.is_grad_enabled():
        target.data = result
    elif target.is_leaf and target.requires_grad:
        raise _C.Error("a leaf tensor that requires grad cannot be changed in place. Do it under no_grad")
    else:
        target._pattern = result._pattern
        target._entries = result._entries
    return target


@_implements("copy_")
def _copy_(self: Tensor, src: Tensor, non_blocking: bool = False) -> Tensor:
    return _replace(self, src.clone().to(self.dtype))


@_implements("zero_")
def _zero_(self: SparseTensor) -> Tensor:
    return _replace(self, _zeros_like(self))


# Pointwise operators.


def _on_values(name: str, is_linear: bool) -> None:
    """Adds an operator that maps 0 to 0. Unless it is linear, entries in one place must be added up first."""
    operator = getattr(aten, name)

    @_implements(name)
    def function(self: SparseTensor) -> SparseTensor:
        source = self if is_linear else self._merged()._in_layout(self.layout)
        return source._with(operator(source._entries))


for _name in "alias conj conj_physical detach neg negative positive".split():
    _on_values(_name, is_linear=True)
for (
    _name
) in """abs asin asinh atan atanh ceil erf erfinv expm1 floor frac isinf isnan log1p relu round sgn sign
        sin sinh sqrt square tan tanh trunc""".split():
    _on_values(_name, is_linear=False)


def _is_number(operand: object) -> bool:
    return not isinstance(operand, Tensor) or (operand.ndim == 0 and not isinstance(operand, SparseTensor))


@_implements("pow")
def _pow(self: Tensor, exponent: Any) -> SparseTensor:
    if not isinstance(self, SparseTensor) or not _is_number(exponent) or exponent == 0:
        SparseTensor._refuse("pow, unless its exponent is a number other than 0,")
    merged = self._merged()._in_layout(self.layout)
    return merged._with(merged._entries**exponent)


def _check_alike(self: Tensor, other: Tensor) -> None:
    are_sparse = isinstance(self, SparseTensor) and isinstance(other, SparseTensor)
    if self.shape != other.shape or (are_sparse and self.sparse_dim() != other.sparse_dim()):
        raise _C.Error(
            f"tensors of shapes {list(self.shape)} and {list(other.shape)} do not fit. A sparse tensor "
            "does not broadcast, and two must have the same number of sparse dimensions"
        )


@_implements("add")
def _add(self: Any, other: Any, *, alpha: Any = 1) -> Tensor:
    if _is_number(self) or _is_number(other):
        SparseTensor._refuse("Adding a number")
    _check_alike(self, other)
    if not isinstance(self, SparseTensor) or not isinstance(other, SparseTensor):
        return aten.add(self.to_dense(), other.to_dense(), alpha=alpha)
    if self._pattern is other._pattern:
        return self._with(self._entries.add(other._entries, alpha=alpha))
    indices = aten.cat([self._pattern.indices(), other._pattern.indices()], 1)
    values = aten.cat([self._entries, other._entries if alpha == 1 else other._entries * alpha])
    return SparseTensor(Pattern.coo(indices, self._pattern.sizes), values)._merged()._in_layout(self.layout)


@_implements("sub", "subtract")
def _sub(self: Any, other: Any, *, alpha: Any = 1) -> Tensor:
    return _add(self, other, alpha=-alpha)


@_implements("mul", "multiply")
def _mul(self: Any, other: Any) -> SparseTensor:
    if not isinstance(self, SparseTensor):
        self, other = other, self
    if _is_number(other):
        return self._with(self._entries * other)
    if not isinstance(other, SparseTensor):
        return self._with(self._entries * values_at(other.expand(self.shape), self._pattern))
    _check_alike(self, other)
    # Sorted together, the two entries of a place that both tensors have are neighbours.
    first, second = self._merged(), other._merged()
    indices = aten.cat([first._pattern.indices(), second._pattern.indices()], 1)
    pattern, order, places = Pattern.coo(indices, self._pattern.sizes).merging()
    pairs = order[:0] if places is None else aten.nonzero(places[1:] == places[:-1])[:, 0]
    values = first._entries[order[pairs]] * second._entries[order[pairs + 1] - first._nnz()]
    return SparseTensor(Pattern.coo(indices[:, order[pairs]], pattern.sizes, True), values)._in_layout(
        self.layout
    )


@_implements("div", "divide", "true_divide")
def _div(self: Any, other: Any, *, rounding_mode: str | None = None) -> SparseTensor:
    if not _is_number(other):
        SparseTensor._refuse("Division, unless it is by a number,")
    source = self if rounding_mode is None else self._merged()._in_layout(self.layout)
    return source._with(source._entries.div(other, rounding_mode=rounding_mode))


def _in_place(name: str, function: Callable[..., Tensor]) -> None:
    @_implements(f"{name}_")
    def write(self: Tensor, *args: Any, **options: Any) -> Tensor:
        if isinstance(self, SparseTensor):
            return _replace(self, function(self, *args, **options))
        _check_alike(self, args[0])
        return getattr(self, f"{name}_")(args[0].to_dense(), **options)


for _name in "add sub mul div pow neg abs sqrt relu".split():
    _in_place(_name, SparseTensor._OPERATORS[_name])


# Shapes.


@_implements("permute")
def _permute(self: SparseTensor, *dims: Any) -> SparseTensor:
    order = [wrap_dim(dim, self.ndim) for dim in (dims if isinstance(dims[0], int) else dims[0])]
    count = self.sparse_dim()
    if sorted(order[:count]) != list(range(count)) or sorted(order) != list(range(self.ndim)):
        raise _C.Error(f"{order} must order the {count} sparse dimensions, and after them the dense ones")
    pattern = self._pattern.transposed() if order[:count] == [1, 0] else self._pattern.permuted(order[:count])
    return SparseTensor(pattern, self._entries.permute(0, *(dim - count + 1 for dim in order[count:])))


@_implements("transpose", "swapaxes", "swapdims")
def _transpose(self: SparseTensor, dim0: int, dim1: int) -> SparseTensor:
    order = list(range(self.ndim))
    first, second = wrap_dim(dim0, self.ndim), wrap_dim(dim1, self.ndim)
    order[first], order[second] = second, first
    return _permute(self, order)


@_implements("t", "numpy_T")
def _t(self: SparseTensor) -> SparseTensor:
    if self.ndim > 2:
        raise _C.Error(f"expected at most 2 dimensions, not {self.ndim}. Use transpose")
    return _transpose(self, 0, 1) if self.ndim == 2 else self


@_implements("mT")
def _matrix_transpose(self: SparseTensor) -> SparseTensor:
    return _transpose(self, -2, -1)


@_implements("index_select")
def _index_select(self: SparseTensor, dim: int, index: Tensor) -> SparseTensor:
    dim = wrap_dim(dim, self.ndim)
    if dim >= self.sparse_dim():
        return self._with(self._entries.index_select(dim - self.sparse_dim() + 1, index))
    indices = self._pattern.indices()
    entries, positions = matches(indices[dim], self.shape[dim], index.long())
    selected = indices.index_select(1, entries)
    selected[dim] = positions
    sizes = list(self._pattern.sizes)
    sizes[dim] = len(index)
    return SparseTensor(Pattern.coo(selected, sizes), self._entries.index_select(0, entries))._in_layout(
        self.layout
    )


@_implements("select")
def _select(self: SparseTensor, dim: int, index: int) -> Tensor:
    dim = wrap_dim(dim, self.ndim)
    if dim >= self.sparse_dim():
        return self._with(self._entries.select(dim - self.sparse_dim() + 1, index))
    if not -self.shape[dim] <= index < self.shape[dim]:
        raise IndexError(f"index {index} is out of range for dimension {dim}, of size {self.shape[dim]}")
    indices = self._pattern.indices()
    is_kept = indices[dim] == index % self.shape[dim]
    part = SparseTensor(Pattern.coo(indices[:, is_kept], self._pattern.sizes), self._entries[is_kept])
    return _summed(part, [dim])


@_implements("cat", "concat", "concatenate")
def _cat(tensors: Sequence[Tensor], dim: int = 0) -> SparseTensor:
    parts = [as_sparse(tensor, "cat with a sparse tensor") for tensor in tensors]
    first = parts[0]
    dim = wrap_dim(dim, first.ndim)
    kinds = {(part.sparse_dim(), part.shape[:dim], part.shape[dim + 1 :]) for part in parts}
    if len(kinds) > 1 or dim >= first.sparse_dim():
        shapes = [list(part.shape) for part in parts]
        raise _C.Error(
            f"tensors of shapes {shapes} can be joined only along a sparse dimension, where they differ"
        )
    sizes = list(first._pattern.sizes)
    sizes[dim] = 0
    indices = []
    for part in parts:
        indices.append(part._pattern.indices().clone())
        indices[-1][dim] += sizes[dim]
        sizes[dim] += part.shape[dim]
    values = aten.cat([part._entries for part in parts])
    return SparseTensor(Pattern.coo(aten.cat(indices, 1), sizes), values)._in_layout(first.layout)


# Reductions.


def _without(self: SparseTensor, dims: Sequence[int]) -> Pattern:
    """Returns the pattern with these sparse dimensions left out."""
    kept = [dim for dim in range(self.sparse_dim()) if dim not in dims]
    return Pattern.coo(self._pattern.indices()[kept], [self.shape[dim] for dim in kept])


def _summed(self: SparseTensor, dims: Sequence[int]) -> Tensor:
    """The result is dense if no sparse dimension is left."""
    count = self.sparse_dim()
    values = self._entries
    if dense_dims := [dim - count + 1 for dim in dims if dim >= count]:
        values = values.sum(dense_dims, dtype=values.dtype)
    if all(dim in dims for dim in range(count)):
        return values.sum(0, dtype=values.dtype)
    if self.ndim == 2 and count == 2 and len(dims) == 1 and values.is_floating_point():
        return _sums_of_matrix(self, 1 - dims[0])
    return SparseTensor(_without(self, dims), values)._merged()


def _sums_of_matrix(self: SparseTensor, kept_dim: int) -> SparseTensor:
    """The sums of the rows or the columns are a product with a vector of ones, which needs no sorting."""
    ones = self._entries.new_ones(self.shape[1 - kept_dim], 1)
    present = aten.nonzero(self._pattern.grouping(kept_dim)[0].diff()).t()
    sums = times_dense(self, ones, transposed=kept_dim == 1)[:, 0]
    return SparseTensor(Pattern.coo(present, [self.shape[kept_dim]], True), sums.index_select(0, present[0]))


def _dims_of(self: Tensor, dim: int | Sequence[int] | None) -> list[int]:
    listed = [dim] if isinstance(dim, int) else dim or range(self.ndim)
    dims = sorted({wrap_dim(d, self.ndim) for d in listed})
    if len(dims) != len(listed):
        raise _C.Error(f"a dimension appears twice in {dim}")
    return dims


def sum(input: Tensor, dim: int | Sequence[int] | None = None, dtype: _C.dtype | None = None) -> Tensor:
    """Sums over dimensions. The result is dense if no sparse dimension is left."""
    tensor = as_sparse(input, "sparse.sum")
    is_exact = not (tensor.is_floating_point() or tensor.is_complex())
    return _summed(tensor._as(dtype or (_C.dtype.int64 if is_exact else tensor.dtype)), _dims_of(tensor, dim))


@_implements("sum")
def _sum(
    self: SparseTensor,
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
    *,
    dtype: _C.dtype | None = None,
) -> Tensor:
    result = sum(self, dim, dtype)
    if not keepdim:
        return result if dim is None or isinstance(result, SparseTensor) else result.to_sparse()
    dims = _dims_of(self, dim)
    shape = [1 if d in dims else size for d, size in enumerate(self.shape)]
    count = self.sparse_dim()
    if not isinstance(result, SparseTensor):
        return result.view(shape).to_sparse(count, layout=self.layout)
    indices = result._indices().new_zeros(count, result._nnz())
    indices[[d for d in range(count) if d not in dims]] = result._indices()
    values = result._entries.reshape(result._nnz(), *shape[count:])
    return SparseTensor(Pattern.coo(indices, shape[:count], True), values)._in_layout(self.layout)


def _shifted_scores(input: Tensor, dim: int, dtype: _C.dtype | None) -> tuple[SparseTensor, Tensor]:
    """Returns each entry less the largest of its line along `dim`, and each line's sum of exp() of those."""
    tensor = as_sparse(input, "sparse.softmax")._as(dtype)
    tensor = tensor._merged()._in_layout(tensor.layout)
    values = tensor._entries
    if not values.is_floating_point():
        raise _C.Error(f"softmax needs floating-point values, not {values.dtype.name}")
    dim = wrap_dim(dim, tensor.ndim)
    if dim >= tensor.sparse_dim():
        dim -= tensor.sparse_dim() - 1
        shifted = values - values.detach().amax(dim, keepdim=True)
        return tensor._with(shifted), shifted.exp().sum(dim, keepdim=True)
    if tensor.sparse_dim() == 2 and tensor.shape[1 - dim] <= max(8 * tensor._nnz(), 1024):
        lines, count = tensor._pattern.indices()[1 - dim], tensor.shape[1 - dim]
    else:
        pattern, order, places = _without(tensor, [dim]).merging()
        numbers = aten.arange(len(order), device=order.device) if places is None else places
        lines, count = aten.empty_like(order).scatter_(0, order, numbers), pattern.count
    zeros = values.new_zeros(count, *values.shape[1:])
    spread = lines.view(-1, *[1] * tensor.dense_dim()).expand_as(values)
    largest = zeros.scatter_reduce(0, spread, values.detach(), "amax", include_self=False)
    shifted = values - largest.index_select(0, lines)
    return tensor._with(shifted), zeros.index_add(0, lines, shifted.exp()).index_select(0, lines)


def softmax(input: Tensor, dim: int, dtype: _C.dtype | None = None) -> SparseTensor:
    """A softmax over the entries alone, as if every other element were minus infinity."""
    shifted, sums = _shifted_scores(input, dim, dtype)
    return shifted._with(shifted._entries.exp() / sums)


def log_softmax(input: Tensor, dim: int, dtype: _C.dtype | None = None) -> SparseTensor:
    shifted, sums = _shifted_scores(input, dim, dtype)
    return shifted._with(shifted._entries - sums.log())
