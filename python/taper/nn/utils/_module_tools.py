"""Tools that make a module, or read and change all its parameters."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ... import _C
from ..._C import Tensor
from .._module import Module
from ..modules.conv import Conv2d, Conv3d, ConvTranspose2d, ConvTranspose3d

__all__ = [
    "convert_conv2d_weight_memory_format",
    "convert_conv3d_weight_memory_format",
    "parameters_to_vector",
    "skip_init",
    "vector_to_parameters",
]


def parameters_to_vector(parameters: Iterable[Tensor]) -> Tensor:
    return _C._nn.parameters_to_vector(list(parameters))


def vector_to_parameters(vec: Tensor, parameters: Iterable[Tensor]) -> None:
    """Copies the vector's elements into the parameters. Unlike PyTorch's, they do not then share
    its memory.
    """
    _C._nn.vector_to_parameters(vec, list(parameters))


def skip_init(module_cls: type[Module], *args: Any, **kwargs: Any) -> Any:
    """Builds a module whose parameters have memory but no values. Its constructor must take `device`."""
    import inspect

    if not (isinstance(module_cls, type) and issubclass(module_cls, Module)):
        raise RuntimeError(f"expected a subclass of Module, not {module_cls!r}")
    if "device" not in inspect.signature(module_cls).parameters:
        raise RuntimeError(f"the constructor of {module_cls.__name__} has no argument 'device'")
    device = kwargs.pop("device", None)
    return module_cls(*args, **kwargs, device="meta").to_empty(device="cpu" if device is None else device)  # type: ignore[call-arg]


def _convert_weights(module: Module, kinds: tuple[type, ...], memory_format: Any) -> Any:
    for part in module.modules():
        if isinstance(part, kinds):
            weight = part.weight  # type: ignore[attr-defined]
            weight.data = weight.detach().clone(memory_format=memory_format)
    return module


def convert_conv2d_weight_memory_format(module: Module, memory_format: Any) -> Any:
    return _convert_weights(module, (Conv2d, ConvTranspose2d), memory_format)


def convert_conv3d_weight_memory_format(module: Module, memory_format: Any) -> Any:
    return _convert_weights(module, (Conv3d, ConvTranspose3d), memory_format)
