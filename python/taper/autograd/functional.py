"""Jacobians, Hessians and their products with vectors, computed by backward passes on the ordinary tape.

Where the inputs or the outputs are one tensor and not a tuple, the results are too. With `strict`, a
derivative that is zero because an output does not depend on an input is an error.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from .._C import Error, Tensor
from ..ops import aten
from . import _as_tuple, enable_grad, grad

__all__ = ["hessian", "hvp", "jacobian", "jvp", "vhp", "vjp"]

_Function = Callable[..., Any]


def _tensors(given: Any, what: str) -> tuple[Tensor, ...]:
    items = _as_tuple(given)
    for item in items:
        if not isinstance(item, Tensor):
            raise TypeError(f"the {what} must be a tensor or a tuple of tensors, not {type(item).__name__}")
    return items


def _tracked(inputs: Any, create_graph: bool) -> list[Tensor]:
    """Returns handles to differentiate by. With `create_graph` they keep the inputs' histories."""
    return [
        x.view_as(x) if create_graph and x.requires_grad else x.detach().requires_grad_()
        for x in _tensors(inputs, "inputs")
    ]


def _like(given: Any, items: Sequence[Any]) -> Any:
    return tuple(items) if isinstance(given, tuple) else items[0]


def _finished(given: Any, tensors: Sequence[Tensor], create_graph: bool) -> Any:
    return _like(given, tensors if create_graph else [t.detach() for t in tensors])


def _vectors(v: Any, like: Sequence[Tensor]) -> Sequence[Tensor]:
    if v is None:
        if len(like) != 1 or like[0].numel() != 1:
            raise Error("v may be None only where it would be one tensor of one element")
        return [aten.ones_like(like[0])]
    vectors = _tensors(v, "vector v")
    expected, found = ([list(t.shape) for t in tensors] for tensors in (like, vectors))
    if found != expected:
        raise Error(f"v must have the shapes {expected}, not {found}")
    return vectors


def _pull(
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    vectors: Sequence[Tensor],
    create_graph: bool,
    strict: bool,
    rows: int | None = None,
) -> list[Tensor]:
    """Returns the gradient of each input, with zeros for an unused one. The vectors may be `rows` deep."""
    used = [i for i, y in enumerate(outputs) if y.requires_grad]
    found: Sequence[Tensor | None] = [None] * len(inputs)
    if used:
        found = grad(
            [outputs[i] for i in used],
            inputs,
            [vectors[i] for i in used],
            retain_graph=True,
            create_graph=create_graph,
            allow_unused=True,
            is_grads_batched=rows is not None,
        )
    if strict and (len(used) < len(outputs) or any(g is None for g in found)):
        raise Error(
            "a derivative is zero because it does not depend on an input. Pass strict=False for zeros"
        )
    leading = () if rows is None else (rows,)
    return [x.new_zeros((*leading, *x.shape)) if g is None else g for g, x in zip(found, inputs)]


def _push(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], v: Any, create_graph: bool, strict: bool
) -> list[Tensor]:
    """Returns the Jacobian times `v`. The backward pass is linear in its seeds, and this is its transpose."""
    seeds = [aten.zeros_like(y).requires_grad_() for y in outputs]
    gradients = _pull(outputs, inputs, seeds, True, strict)
    return _pull(gradients, seeds, _vectors(v, inputs), create_graph, strict)


def _scalar(value: Any) -> Tensor:
    if not isinstance(value, Tensor) or value.numel() != 1:
        raise Error("the function of a Hessian must return a tensor of one element")
    return value


@enable_grad()
def vjp(func: _Function, inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False) -> Any:
    """Returns the function's output, and `v` times its Jacobian."""
    tracked = _tracked(inputs, create_graph)
    result = func(*tracked)
    outputs = _tensors(result, "function's result")
    product = _pull(outputs, tracked, _vectors(v, outputs), create_graph, strict)
    return _finished(result, outputs, create_graph), _finished(inputs, product, create_graph)


@enable_grad()
def jvp(func: _Function, inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False) -> Any:
    """Returns the function's output, and its Jacobian times `v`. `taper.func.jvp` is faster."""
    tracked = _tracked(inputs, create_graph)
    result = func(*tracked)
    outputs = _tensors(result, "function's result")
    product = _push(outputs, tracked, v, create_graph, strict)
    return _finished(result, outputs, create_graph), _finished(result, product, create_graph)


@enable_grad()
def vhp(func: _Function, inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False) -> Any:
    """Returns the output of a scalar function, and `v` times its Hessian."""
    tracked = _tracked(inputs, create_graph)
    value = _scalar(func(*tracked))
    gradients = _pull([value], tracked, _vectors(None, [value]), True, strict)
    product = _pull(gradients, tracked, _vectors(v, tracked), create_graph, strict)
    return _finished(value, [value], create_graph), _finished(inputs, product, create_graph)


@enable_grad()
def hvp(func: _Function, inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False) -> Any:
    """Returns the output of a scalar function, and its Hessian times `v`."""
    tracked = _tracked(inputs, create_graph)
    value = _scalar(func(*tracked))
    gradients = _pull([value], tracked, _vectors(None, [value]), True, strict)
    product = _push(gradients, tracked, v, create_graph, strict)
    return _finished(value, [value], create_graph), _finished(inputs, product, create_graph)


def _jacobian_blocks(
    output: Tensor, inputs: list[Tensor], create_graph: bool, strict: bool, vectorize: bool
) -> list[Tensor]:
    """Returns the Jacobian of one output with respect to each input."""
    count = output.numel()
    if count == 0:
        return [x.new_zeros(output.shape + x.shape) for x in inputs]
    flat = output.reshape(-1)
    if vectorize:
        identity = aten.eye(count, dtype=output.dtype, device=output.device)
        columns = _pull([flat], inputs, [identity], create_graph, strict, count)
    else:
        one = output.new_ones(())
        rows = [_pull([y], inputs, [one], create_graph, strict) for y in flat]
        columns = [aten.stack(column) for column in zip(*rows)]
    return [column.reshape(output.shape + x.shape) for column, x in zip(columns, inputs)]


def _forward_jacobian(func: _Function, inputs: Any, create_graph: bool) -> Any:
    from .._transforms import jacfwd

    given = [x if create_graph else x.detach() for x in _tensors(inputs, "inputs")]
    argnums = tuple(range(len(given))) if isinstance(inputs, tuple) else 0
    return jacfwd(func, argnums, randomness="same")(*given)


@enable_grad()
def jacobian(
    func: _Function,
    inputs: Any,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    strategy: str = "reverse-mode",
) -> Any:
    """Returns the Jacobian, in which entry [i][j] is the derivative of output i by input j.

    It takes a backward pass for each row, or with `vectorize` one pass for all the rows of an output.
    """
    if strategy not in ("reverse-mode", "forward-mode"):
        raise ValueError(f"the strategy must be 'reverse-mode' or 'forward-mode', not {strategy!r}")
    if strategy == "forward-mode":
        if strict or not vectorize:
            raise Error("the strategy 'forward-mode' needs vectorize=True and strict=False")
        return _forward_jacobian(func, inputs, create_graph)
    tracked = _tracked(inputs, create_graph)
    result = func(*tracked)
    outputs = _tensors(result, "function's result")
    blocks = [_jacobian_blocks(y, tracked, create_graph, strict, vectorize) for y in outputs]
    return _like(result, [_like(inputs, row) for row in blocks])


def hessian(
    func: _Function,
    inputs: Any,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    outer_jacobian_strategy: str = "reverse-mode",
) -> Any:
    """Returns the Hessian, in which entry [i][j] is the second derivative of a scalar by inputs i and j."""

    def scalar(*args: Tensor) -> Tensor:
        return _scalar(func(*args)).reshape(())

    def gradient(*args: Tensor) -> Any:
        if outer_jacobian_strategy == "forward-mode":
            from .._transforms import grad as grad_of

            return _like(inputs, grad_of(scalar, tuple(range(len(args))))(*args))
        return jacobian(scalar, _like(inputs, args), create_graph=True, strict=strict)

    return jacobian(gradient, inputs, create_graph, strict, vectorize, outer_jacobian_strategy)
