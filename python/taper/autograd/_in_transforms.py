"""Applies a subclass of `Function` while a function transform, such as vmap, is active."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from .. import _C
from .._C import Tensor
from .._trees import flatten, leaves_like
from . import Function, FunctionCtx, _as_tuple, _backward_of, _call_rule, _only_tensors


class VmapInfo(NamedTuple):
    """What a function's static method `vmap` is told of the batch."""

    batch_size: int
    randomness: str


def _replace(items: Sequence[Any], tensors: Sequence[Tensor | None]) -> tuple[Any, ...]:
    return tuple(old if new is None else new for old, new in zip(items, tensors))


def _new_context(args: tuple[Any, ...]) -> FunctionCtx:
    # Which transforms will differentiate the call is not known yet, so every gradient is asked for.
    context = FunctionCtx()
    context.needs_input_grad = tuple(
        isinstance(a, Tensor) and (a.dtype.is_floating_point or a.dtype.is_complex) for a in args
    )
    return context


def _describe(function: type[Function], context: FunctionCtx, count: int) -> tuple[Any, ...]:
    """Returns what the user's code told the context, and the rules for reverse mode and forward mode."""

    def jvp(saved: list[Tensor | None], tangents: list[Tensor | None]) -> Any:
        return _call_rule(function, "jvp", context, saved, tangents)

    names = ("_to_save", "_for_forward", "_dirty", "_non_differentiable")
    return (
        *(vars(context).pop(name, ()) for name in names),
        context._materialize_grads,
        _backward_of(function, context, count),
        jvp if hasattr(function, "jvp") else None,
    )


def apply(function: type[Function], args: tuple[Any, ...]) -> Any:
    returned: list[Any] = [None]  # The latest result, from which those that are no tensors are taken.

    def like_returned(outputs: Sequence[Tensor | None]) -> Any:
        results = _replace(_as_tuple(returned[0]), outputs)
        return results if isinstance(returned[0], tuple) else results[0]

    def forward_with_context(inputs: list[Tensor | None]) -> Any:
        context = _new_context(args)
        returned[0] = function.forward(context, *_replace(args, inputs))
        return _only_tensors(_as_tuple(returned[0])), _describe(function, context, len(args))

    def forward(inputs: list[Tensor | None]) -> Any:
        returned[0] = function.forward(*_replace(args, inputs))
        return _only_tensors(_as_tuple(returned[0]))

    def setup(inputs: list[Tensor | None], outputs: list[Tensor | None]) -> Any:
        context = _new_context(args)
        function.setup_context(context, _replace(args, inputs), like_returned(outputs))
        return _describe(function, context, len(args))

    def vmap(size: int, randomness: _C._Randomness, is_batch: list[bool], inputs: list[Tensor | None]) -> Any:
        in_dims = tuple(0 if flag else None for flag in is_batch)
        result = function.vmap(VmapInfo(size, randomness.name), in_dims, *_replace(args, inputs))
        if isinstance(result, tuple) and len(result) == 2:
            returned[0] = result[0]
            outputs = _only_tensors(_as_tuple(result[0]))
            structure = flatten(tuple(outputs))[1] if isinstance(result[0], tuple) else None
            if (out_dims := leaves_like(result[1], structure, spreads=True)) is not None:
                return outputs, out_dims
        raise _C.Error(
            f"{function.__name__}.vmap must return (output, out_dims), with an out_dim for each output"
        )

    if function.generate_vmap_rule and hasattr(function, "vmap"):
        raise _C.Error(f"{function.__name__} has both generate_vmap_rule = True and a method vmap. Keep one")
    inputs = _only_tensors(args)
    if not hasattr(function, "setup_context"):
        return like_returned(
            _C._apply_in_transform(function.__name__, forward_with_context, None, False, inputs)
        )
    rule = vmap if hasattr(function, "vmap") else bool(function.generate_vmap_rule)
    return like_returned(_C._apply_in_transform(function.__name__, forward, setup, rule, inputs))
