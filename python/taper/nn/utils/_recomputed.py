"""Helpers for the tools that compute one of a module's tensors from others before each call."""

from __future__ import annotations

from typing import Any

from ..._C import Error, Tensor
from .._checks import ArgumentError
from .._hooks import Hook
from .._module import Module
from ..parameter import is_lazy


def parameter_to_replace(module: Module, name: str) -> Tensor:
    """Returns the parameter that a hook is about to compute in its place."""
    parameter = module._parameters.get(name)
    if parameter is None:
        raise ArgumentError(f"{type(module).__name__} has no parameter {name!r}, or already computes it")
    if is_lazy(parameter):
        raise ArgumentError(f"{name!r} is uninitialized. Call its lazy module once first")
    return parameter


def set_values(tensor: Tensor, values: Tensor) -> None:
    """Gives a tensor other values. It stays the object that an optimizer may hold."""
    try:
        tensor.data = values.detach()
    except Error:
        # A program's weight keeps its memory.
        if (tensor.shape, tensor.dtype) != (values.shape, values.dtype):
            raise
        tensor.detach().copy_(values.detach().clone())


def find_hook(module: Module, kind: type, name: str, attribute: str = "name") -> Hook | None:
    """Returns the handle of the pre-hook of that class whose `attribute` is `name`."""
    for hook in module._pre_hooks:
        if isinstance(hook.function, kind) and getattr(hook.function, attribute) == name:
            return hook
    return None


def remove_hook(module: Module, kind: type, name: str, attribute: str = "name") -> Any:
    """Removes that hook, and lets it turn its tensor back into a parameter."""
    hook = find_hook(module, kind, name, attribute)
    if hook is None:
        raise ArgumentError(f"{name!r} of {type(module).__name__} has no {kind.__name__} to remove")
    hook.function.remove(module)  # type: ignore[attr-defined]
    hook.remove()
    return module
