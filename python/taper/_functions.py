"""The functions that PyTorch writes in Python.

Their arguments or results differ from those of the operator of the same name, if there is one.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from . import _C
from ._C import Tensor
from .ops import aten

_Function = TypeVar("_Function", bound=Callable[..., Any])

# The functions that `taper` exports instead of the operators of the same names.
OPERATOR_REPLACEMENTS: dict[str, Callable[..., Any]] = {}


def _replaces_operator(function: _Function) -> _Function:
    """Exports a function instead of its operator. The operator's overloads become the function's
    attributes.
    """
    vars(function).update(vars(getattr(aten, function.__name__)))
    OPERATOR_REPLACEMENTS[function.__name__] = function
    return function


def _tensor_list(tensors: tuple[Any, ...], by_name: Sequence[Tensor] | None = None) -> Any:
    """Returns the tensors of a call that may pass them one by one, as a list, or by keyword."""
    if by_name is not None:
        return by_name
    return tensors[0] if len(tensors) == 1 and isinstance(tensors[0], (list, tuple)) else tensors


def _copy_to_out(out: Tensor | None, result: Tensor) -> Tensor:
    """Copies `result` into `out`, which is resized if necessary. Without `out`, returns `result`."""
    if out is None:
        return result
    if out.dtype != result.dtype:
        raise _C.Error(f"the result is {result.dtype.name}, but `out` is {out.dtype.name}")
    if out.shape != result.shape:
        out.resize_(result.shape)
    return out.copy_(result)


def is_tensor(obj: object) -> bool:
    return isinstance(obj, Tensor)


@_replaces_operator
def atleast_1d(*tensors: Any) -> Any:
    return aten.atleast_1d(tensors[0] if len(tensors) == 1 else tensors)


@_replaces_operator
def atleast_2d(*tensors: Any) -> Any:
    return aten.atleast_2d(tensors[0] if len(tensors) == 1 else tensors)


@_replaces_operator
def atleast_3d(*tensors: Any) -> Any:
    return aten.atleast_3d(tensors[0] if len(tensors) == 1 else tensors)


@_replaces_operator
def block_diag(*args: Any, tensors: Sequence[Tensor] | None = None) -> Tensor:
    return aten.block_diag(_tensor_list(args, tensors))


@_replaces_operator
def broadcast_tensors(*args: Any, tensors: Sequence[Tensor] | None = None) -> tuple[Tensor, ...]:
    return aten.broadcast_tensors(_tensor_list(args, tensors))


@_replaces_operator
def cartesian_prod(*args: Any, tensors: Sequence[Tensor] | None = None) -> Tensor:
    return aten.cartesian_prod(_tensor_list(args, tensors))


@_replaces_operator
def meshgrid(
    *args: Any, tensors: Sequence[Tensor] | None = None, indexing: str | None = None
) -> tuple[Tensor, ...]:
    return aten.meshgrid(_tensor_list(args, tensors), indexing=indexing or "ij")


def broadcast_shapes(*shapes: int | Sequence[int]) -> _C.Size:
    meta_tensors = [aten.empty(shape, device="meta") for shape in ((), *shapes)]
    return aten.broadcast_tensors(meta_tensors)[0].shape


_CDIST_MODES = {
    "use_mm_for_euclid_dist_if_necessary": None,
    "use_mm_for_euclid_dist": 1,
    "donot_use_mm_for_euclid_dist": 2,
}


@_replaces_operator
def cdist(
    x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: Any = "use_mm_for_euclid_dist_if_necessary"
) -> Tensor:
    if isinstance(compute_mode, str) and compute_mode not in _CDIST_MODES:
        raise ValueError(f"compute_mode must be one of {', '.join(_CDIST_MODES)}, not {compute_mode!r}")
    return aten.cdist(x1, x2, p, _CDIST_MODES.get(compute_mode, compute_mode))


def _subscripts(numbers: Sequence[Any]) -> str:
    """Converts einsum's numeric subscripts to letters."""
    letters = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
    if not all(n is ... or 0 <= n < len(letters) for n in numbers):
        raise ValueError(f"each subscript must be ... or from 0 to {len(letters) - 1}, unlike in {numbers}")
    return "".join("..." if n is ... else letters[n] for n in numbers)


@_replaces_operator
def einsum(*args: Any, **options: Any) -> Tensor:
    """Takes an equation and the operands, or else each operand followed by a list of its subscripts.

    In the second form, a last list may give the subscripts of the result.
    """
    if options and len(args) < 2:
        return aten.einsum(*args, **options)
    if len(args) < 2 or isinstance(args[0], str):
        return aten.einsum(*args[:1], _tensor_list(args[1:]), **options)
    equation = ",".join(map(_subscripts, args[1::2]))
    if len(args) % 2:
        equation += f"->{_subscripts(args[-1])}"
    return aten.einsum(equation, args[:-1:2], **options)


def lu(A: Tensor, pivot: bool = True, get_infos: bool = False, out: Any = None) -> tuple[Tensor, ...]:
    results = aten._lu_with_info(A, pivot, not get_infos)
    if not get_infos:
        results = results[:2]
    if out is None:
        return results
    return tuple(_copy_to_out(target, result) for target, result in zip(out, results, strict=True))


@_replaces_operator
def nonzero(input: Tensor, *, out: Tensor | None = None, as_tuple: bool = False) -> Any:
    if as_tuple and out is not None:
        raise TypeError("`out` cannot take a tuple of results")
    return aten.nonzero_numpy(input) if as_tuple else aten.nonzero(input, out=out)


@_replaces_operator
def norm(
    input: Tensor,
    p: Any = "fro",
    dim: Any = None,
    keepdim: bool = False,
    out: Tensor | None = None,
    dtype: _C.dtype | None = None,
) -> Tensor:
    """Returns the norm of the elements as one vector, or with `p="nuc"` a matrix's nuclear norm."""
    if p is None or p == "fro":
        p = 2
    if not isinstance(p, str):
        return aten.linalg_vector_norm(input, p, dim, keepdim, dtype=dtype, out=out)
    dims = list(range(input.ndim)) if dim is None else dim
    return aten.linalg_matrix_norm(input, p, dims, keepdim, dtype=dtype, out=out)


def _empty_like(input: Tensor, options: dict[str, Any]) -> tuple[Tensor, bool]:
    """Returns an uninitialized tensor, and the `requires_grad` to set once the tensor is filled."""
    requires_grad = bool(options.pop("requires_grad", False))
    return aten.empty_like(input, **options), requires_grad


@_replaces_operator
def rand_like(input: Tensor, *, generator: _C.Generator | None = None, **options: Any) -> Tensor:
    if generator is None:
        return aten.rand_like(input, **options)
    result, requires_grad = _empty_like(input, options)
    return result.uniform_(generator=generator).requires_grad_(requires_grad)


@_replaces_operator
def randn_like(input: Tensor, *, generator: _C.Generator | None = None, **options: Any) -> Tensor:
    if generator is None:
        return aten.randn_like(input, **options)
    result, requires_grad = _empty_like(input, options)
    return result.normal_(generator=generator).requires_grad_(requires_grad)


@_replaces_operator
def split(
    tensor: Tensor, split_size_or_sections: Any = None, dim: int = 0, *, split_size: Any = None
) -> tuple[Tensor, ...]:
    return aten.split(tensor, split_size_or_sections if split_size is None else split_size, dim)


@_replaces_operator
def stft(*args: Any, **kwargs: Any) -> Any:
    """As in PyTorch, this function centres its frames by default, although the default operator does not."""
    try:
        return aten.stft.center(*args, **kwargs)
    except TypeError:
        return aten.stft(*args, **kwargs)


@_replaces_operator
def tensordot(a: Tensor, b: Tensor, dims: Any = 2, out: Any = None, **lists: Sequence[int]) -> Tensor:
    """`dims` is a count, or a list of dimensions for each tensor. The operator's own arguments work too."""
    if lists:
        return aten.tensordot(a, b, out=out, **lists)
    if isinstance(out, (list, tuple)):
        return aten.tensordot(a, b, dims, out)
    if isinstance(dims, Tensor):
        dims = dims.item() if dims.numel() == 1 else dims.tolist()
    if not isinstance(dims, (list, tuple)):
        if not 0 <= dims <= min(a.ndim, b.ndim):
            raise _C.Error(f"cannot contract {dims} dimensions of shapes {a.shape} and {b.shape}")
        dims = list(range(-dims, 0)), list(range(dims))
    return aten.tensordot(a, b, *dims, out=out)


def _requested_results(results: tuple[Tensor, ...], return_inverse: bool, return_counts: bool) -> Any:
    wanted = tuple(itertools.compress(results, (True, return_inverse, return_counts)))
    return wanted if len(wanted) > 1 else wanted[0]


def unique(
    input: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    """Returns the distinct values or slices in order, and on request the inverse indices and the counts."""
    flags = (sorted, return_inverse, return_counts)
    results = aten._unique2(input, *flags) if dim is None else aten.unique_dim(input, dim, *flags)
    return _requested_results(results, return_inverse, return_counts)


@_replaces_operator
def unique_consecutive(
    input: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    results = aten.unique_consecutive(input, return_inverse, return_counts, dim)
    return _requested_results(results, return_inverse, return_counts)


def unravel_index(indices: Tensor, shape: int | Sequence[int]) -> tuple[Tensor, ...]:
    sizes = [shape] if isinstance(shape, int) else list(shape)
    if indices.is_floating_point() or indices.is_complex() or indices.dtype is _C.dtype.bool:
        raise TypeError(f"the indices must be integers, not {indices.dtype.name}")
    if any(size < 0 for size in sizes):
        raise ValueError(f"the shape {sizes} has a negative size")
    strides = [math.prod(sizes[dim + 1 :]) for dim in range(len(sizes))]
    return tuple(indices.long() // stride % size for stride, size in zip(strides, sizes))
