"""Jacobians and Hessians, computed with one backward pass for each row."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._C import Error, Tensor
from ..ops import aten
from . import _as_tuple, enable_grad, grad

__all__ = ["hessian", "jacobian"]


def _jacobian_blocks(output: Tensor, inputs: list[Tensor], create_graph: bool) -> list[Tensor]:
    """Returns the Jacobian of one output with respect to each input."""
    if not output.requires_grad or output.numel() == 0:
        return [x.new_zeros(output.shape + x.shape) for x in inputs]
    rows = [grad(y, inputs, None, True, create_graph, materialize_grads=True) for y in output.reshape(-1)]
    return [aten.stack(column).view(output.shape + x.shape) for column, x in zip(zip(*rows), inputs)]


@enable_grad()
def jacobian(func: Callable[..., Any], inputs: Any, create_graph: bool = False) -> Any:
    """Returns the Jacobian, in which entry [i][j] is the derivative of output i by input j.

    Where the inputs or the outputs are one tensor and not a tuple, that index is left out.
    """
    tracked = [
        x.view_as(x) if create_graph and x.requires_grad else x.detach().requires_grad_()
        for x in _as_tuple(inputs)
    ]
    outputs = func(*tracked)
    blocks = [_jacobian_blocks(y, tracked, create_graph) for y in _as_tuple(outputs)]
    entries = [tuple(row) if isinstance(inputs, tuple) else row[0] for row in blocks]
    return tuple(entries) if isinstance(outputs, tuple) else entries[0]


def hessian(func: Callable[..., Tensor], inputs: Any, create_graph: bool = False) -> Any:
    """Returns the Hessian, in which entry [i][j] is the second derivative of a scalar by inputs i and j."""

    def scalar(*args: Tensor) -> Tensor:
        value = func(*args)
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise Error("the function of a Hessian must return a tensor of one element")
        return value.reshape(())

    def gradient(*args: Tensor) -> Any:
        return jacobian(scalar, args if isinstance(inputs, tuple) else args[0], create_graph=True)

    return jacobian(gradient, inputs, create_graph)
