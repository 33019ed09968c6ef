"""Calls a module's backward hooks.

A call's inputs and outputs each pass through a tap: an identity whose backward sees all their gradients at
once. A tap makes copies, so that an in-place write on either side of it cannot bypass it.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from .._C import Error, Tensor
from ..autograd import Function
from ..ops import aten
from ._hooks import Event, Hook

_Gradients = tuple[Tensor | None, ...]


class _Tap(Function):
    @staticmethod
    def forward(
        ctx: Any, on_gradients: Callable[[_Gradients], _Gradients], zero_fills: bool, *tensors: Tensor
    ) -> Any:
        ctx.on_gradients = on_gradients
        ctx.set_materialize_grads(zero_fills)
        return tuple(t.clone() for t in tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> _Gradients:
        return None, None, *ctx.on_gradients(gradients)


def _tracked_positions(items: Sequence[Any]) -> list[int]:
    return [i for i, item in enumerate(items) if isinstance(item, Tensor) and item.requires_grad]


def _tap(
    items: Sequence[Any], on_gradients: Callable[[_Gradients], _Gradients], zero_fills: bool
) -> list[Any]:
    """Taps the items that require grad. `on_gradients` gets a gradient or None for each item, and returns
    them.

    With `zero_fills`, a tapped item that no gradient reaches gets zeros in place of None.
    """
    positions = _tracked_positions(items)
    count = len(items)

    def on_tracked(gradients: _Gradients) -> _Gradients:
        given = dict(zip(positions, gradients))
        changed = on_gradients(tuple(map(given.get, range(count))))
        return tuple(changed[i] for i in positions)

    tapped = list(items)
    if positions:
        for i, tensor in zip(positions, _Tap.apply(on_tracked, zero_fills, *(items[i] for i in positions))):
            tapped[i] = tensor
    return tapped


def _replaced(gradients: _Gradients, returned: Any, what: str) -> _Gradients:
    if returned is None:
        return gradients
    changed = (returned,) if isinstance(returned, Tensor) else tuple(returned)
    if len(changed) != len(gradients):
        raise Error(
            f"a backward hook returned {len(changed)} gradients for the module's {len(gradients)} {what}"
        )
    return changed


class GradientTaps:
    """The taps of one call of a module."""

    def __init__(self, module: Any, hooks: list[Hook]) -> None:
        self._module = module
        self._before = [hook.function for hook in hooks if hook.event is Event.BEFORE_BACKWARD]
        self._after = [hook.function for hook in hooks if hook.event is not Event.BEFORE_BACKWARD]
        self._input_count = 0
        self._has_tracked_inputs = False
        self._copied: list[tuple[Tensor, Tensor, int]] = []  # Each input, its copy, and the copy's version.
        self._constants: dict[int, Tensor] = {}  # The other tensors among the inputs, by position.
        self._grad_output: _Gradients | None = None  # Set between the two taps of a backward pass.

    def tap_inputs(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        self._input_count = len(args)
        self._has_tracked_inputs = bool(_tracked_positions(args))
        if not self._after:
            return args
        if self._has_tracked_inputs:
            self._constants = {
                i: t for i, t in enumerate(args) if isinstance(t, Tensor) and not t.requires_grad
            }
        tapped = _tap(args, self._on_input_gradients, True)
        self._copied = [(args[i], tapped[i], tapped[i]._version) for i in _tracked_positions(args)]
        return tuple(tapped)

    def tap_outputs(self, result: Any) -> Any:
        # The graph holds this object, which must not go on holding the graph.
        while self._copied:
            original, copy, version = self._copied.pop()
            if copy._version != version:
                original.copy_(copy)
        if isinstance(result, Tensor):
            return _tap([result], self._on_output_gradients, False)[0]
        if not isinstance(result, tuple):
            warnings.warn(
                f"{type(self._module).__name__} returned a {type(result).__name__}. "
                "Backward hooks are called only for a module that returns a tensor or a tuple",
                stacklevel=4,
            )
            return result
        tapped = _tap(result, self._on_output_gradients, False)
        return type(result)(*tapped) if hasattr(result, "_fields") else tuple(tapped)

    def _on_output_gradients(self, gradients: _Gradients) -> _Gradients:
        for hook in self._before:
            gradients = _replaced(gradients, hook(self._module, gradients), "outputs")
        if self._after:
            self._grad_output = gradients
        if self._has_tracked_inputs:
            return gradients
        if any(g is not None for g in self._on_input_gradients((None,) * self._input_count)):
            raise Error("a backward hook returned a gradient, but no input of its module requires grad")
        return gradients

    def _on_input_gradients(self, gradients: _Gradients) -> _Gradients:
        grad_output, self._grad_output = self._grad_output, None
        if (
            grad_output is None
        ):  # These gradients did not come through the outputs, as in a second derivative.
            return gradients
        # As in PyTorch, the hooks see zeros for the tensors that do not require grad.
        gradients = tuple(
            aten.zeros_like(self._constants[i]) if i in self._constants else g
            for i, g in enumerate(gradients)
        )
        for hook in self._after:
            gradients = _replaced(gradients, hook(self._module, gradients, grad_output), "inputs")
        return gradients
