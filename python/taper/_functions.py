"""The functions that PyTorch writes in Python, and whose arguments or results therefore differ from those of
the operator of the same name."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from . import _C
from ._C import Tensor
from .ops import aten

_Function = TypeVar("_Function", bound=Callable[..., Any])

IN_PLACE_OF_OPERATORS: dict[str, Callable[..., Any]] = {}


def _in_place_of_operator(function: _Function) -> _Function:
    """The operator's overloads stay within reach, as attributes."""
    vars(function).update(vars(getattr(aten, function.__name__)))
    IN_PLACE_OF_OPERATORS[function.__name__] = function
    return function


def _listed(tensors: tuple[Any, ...], by_name: Sequence[Tensor] | None = None) -> Any:
    """Tensors may be given one by one, or as a list."""
    if by_name is not None:
        return by_name
    return tensors[0] if len(tensors) == 1 and isinstance(tensors[0], (list, tuple)) else tensors


def _into(out: Tensor | None, result: Tensor) -> Tensor:
    if out is None:
        return result
    if out.dtype != result.dtype:
        raise _C.Error(f"the result is {result.dtype.name}, but `out` is {out.dtype.name}")
    return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)


def is_tensor(obj: object) -> bool:
    return isinstance(obj, Tensor)


@_in_place_of_operator
def atleast_1d(*tensors: Any) -> Any:
    return aten.atleast_1d(tensors[0] if len(tensors) == 1 else tensors)


@_in_place_of_operator
def atleast_2d(*tensors: Any) -> Any:
    return aten.atleast_2d(tensors[0] if len(tensors) == 1 else tensors)


@_in_place_of_operator
def atleast_3d(*tensors: Any) -> Any:
    return aten.atleast_3d(tensors[0] if len(tensors) == 1 else tensors)


@_in_place_of_operator
def block_diag(*args: Any, tensors: Sequence[Tensor] | None = None) -> Tensor:
    return aten.block_diag(_listed(args, tensors))


@_in_place_of_operator
def broadcast_tensors(*args: Any, tensors: Sequence[Tensor] | None = None) -> tuple[Tensor, ...]:
    return aten.broadcast_tensors(_listed(args, tensors))


@_in_place_of_operator
def cartesian_prod(*args: Any, tensors: Sequence[Tensor] | None = None) -> Tensor:
    return aten.cartesian_prod(_listed(args, tensors))


@_in_place_of_operator
def meshgrid(
    *args: Any, tensors: Sequence[Tensor] | None = None, indexing: str | None = None
) -> tuple[Tensor, ...]:
    return aten.meshgrid(_listed(args, tensors), indexing=indexing or "ij")


def broadcast_shapes(*shapes: int | Sequence[int]) -> _C.Size:
    outlines = [aten.empty(shape, device="meta") for shape in ((), *shapes)]
    return aten.broadcast_tensors(outlines)[0].shape


_CDIST_MODES = {
    "use_mm_for_euclid_dist_if_necessary": None,
    "use_mm_for_euclid_dist": 1,
    "donot_use_mm_for_euclid_dist": 2,
}


@_in_place_of_operator
def cdist(
    x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: Any = "use_mm_for_euclid_dist_if_necessary"
) -> Tensor:
    if isinstance(compute_mode, str) and compute_mode not in _CDIST_MODES:
        raise ValueError(f"compute_mode must be one of {', '.join(_CDIST_MODES)}, not {compute_mode!r}")
    return aten.cdist(x1, x2, p, _CDIST_MODES.get(compute_mode, compute_mode))


def _subscripts(numbers: Sequence[Any]) -> str:
    letters = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
    if not all(n is ... or 0 <= n < len(letters) for n in numbers):
        raise ValueError(f"each subscript must be ... or from 0 to {len(letters) - 1}, unlike in {numbers}")
    return "".join("..." if n is ... else letters[n] for n in numbers)


@_in_place_of_operator
def einsum(*args: Any, **options: Any) -> Tensor:
    """Takes an equation and the operands, or each operand and its subscripts and then the result's."""
    if options and len(args) < 2:
        return aten.einsum(*args, **options)
    if len(args) < 2 or isinstance(args[0], str):
        return aten.einsum(*args[:1], _listed(args[1:]), **options)
    equation = ",".join(map(_subscripts, args[1::2]))
    if len(args) % 2:
        equation += f"->{_subscripts(args[-1])}"
    return aten.einsum(equation, args[:-1:2], **options)


def lu(A: Tensor, pivot: bool = True, get_infos: bool = False, out: Any = None) -> tuple[Tensor, ...]:
    results = aten._lu_with_info(A, pivot, not get_infos)
    results = results if get_infos else results[:2]
    return results if out is None else tuple(itertools.starmap(_into, zip(out, results, strict=True)))


@_in_place_of_operator
def nonzero(input: Tensor, *, out: Tensor | None = None, as_tuple: bool = False) -> Any:
    if as_tuple and out is not None:
        raise TypeError("`out` cannot take a tuple of results")
    return aten.nonzero_numpy(input) if as_tuple else aten.nonzero(input, out=out)


@_in_place_of_operator
def norm(
    input: Tensor,
    p: Any = "fro",
    dim: Any = None,
    keepdim: bool = False,
    out: Tensor | None = None,
    dtype: _C.dtype | None = None,
) -> Tensor:
    """The norm of the elements as one vector, unless `p` is "nuc"."""
    if p is None or p == "fro":
        p = 2
    if not isinstance(p, str):
        return aten.linalg_vector_norm(input, p, dim, keepdim, dtype=dtype, out=out)
    dims = list(range(input.ndim)) if dim is None else dim
    return aten.linalg_matrix_norm(input, p, dims, keepdim, dtype=dtype, out=out)


def _unset_like(input: Tensor, options: dict[str, Any]) -> tuple[Tensor, bool]:
    requires_grad = bool(options.pop("requires_grad", False))
    return aten.empty_like(input, **options), requires_grad


@_in_place_of_operator
def rand_like(input: Tensor, *, generator: _C.Generator | None = None, **options: Any) -> Tensor:
    if generator is None:
        return aten.rand_like(input, **options)
    result, requires_grad = _unset_like(input, options)
    return result.uniform_(generator=generator).requires_grad_(requires_grad)


@_in_place_of_operator
def randn_like(input: Tensor, *, generator: _C.Generator | None = None, **options: Any) -> Tensor:
    if generator is None:
        return aten.randn_like(input, **options)
    result, requires_grad = _unset_like(input, options)
    return result.normal_(generator=generator).requires_grad_(requires_grad)


@_in_place_of_operator
def split(
    tensor: Tensor, split_size_or_sections: Any = None, dim: int = 0, *, split_size: Any = None
) -> tuple[Tensor, ...]:
    return aten.split(tensor, split_size_or_sections if split_size is None else split_size, dim)


@_in_place_of_operator
def stft(*args: Any, **kwargs: Any) -> Any:
    """As in PyTorch, the function centres its frames unless told not to, though the operator does not."""
    try:
        return aten.stft.center(*args, **kwargs)
    except TypeError:
        return aten.stft(*args, **kwargs)


@_in_place_of_operator
def tensordot(a: Tensor, b: Tensor, dims: Any = 2, out: Any = None, **lists: Sequence[int]) -> Tensor:
    """`dims` is a count, or a list of dimensions for each tensor. The operator's two lists are taken too."""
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


def _wanted(results: tuple[Tensor, ...], return_inverse: bool, return_counts: bool) -> Any:
    wanted = tuple(itertools.compress(results, (True, return_inverse, return_counts)))
    return wanted if len(wanted) > 1 else wanted[0]


def unique(
    input: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    """The distinct values or slices in order, and then what else is asked for."""
    flags = (sorted, return_inverse, return_counts)
    results = aten._unique2(input, *flags) if dim is None else aten.unique_dim(input, dim, *flags)
    return _wanted(results, return_inverse, return_counts)


@_in_place_of_operator
def unique_consecutive(
    input: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    results = aten.unique_consecutive(input, return_inverse, return_counts, dim)
    return _wanted(results, return_inverse, return_counts)


def unravel_index(indices: Tensor, shape: int | Sequence[int]) -> tuple[Tensor, ...]:
    sizes = [shape] if isinstance(shape, int) else list(shape)
    if indices.is_floating_point() or indices.is_complex() or indices.dtype is _C.dtype.bool:
        raise TypeError(f"the indices must be integers, not {indices.dtype.name}")
    if any(size < 0 for size in sizes):
        raise ValueError(f"the shape {sizes} has a negative size")
    return tuple(indices.long() // math.prod(sizes[d + 1 :]) % size for d, size in enumerate(sizes))
