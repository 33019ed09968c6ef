"""Helpers with which a module moves and converts its tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .. import _C
from .._C import Tensor
from .._tensor import cuda_device
from ..autograd import no_grad
from .parameter import is_lazy


def convert_own_tensors(module: Any, convert: Callable[[Tensor], Tensor]) -> None:
    """Converts the parameters in place, and replaces the buffers."""
    for parameter in module._parameters.values():
        if parameter is not None:
            convert_in_place(parameter, convert)
    for name, buffer in module._buffers.items():
        if is_lazy(buffer):
            convert_in_place(buffer, convert)
        elif buffer is not None:
            module._buffers[name] = convert(buffer)


@no_grad()
def convert_in_place(tensor: Tensor, convert: Callable[[Tensor], Tensor]) -> None:
    grad = tensor.grad
    tensor.data = convert(tensor.data if is_lazy(tensor) else tensor)
    if grad is not None and not tensor.is_meta:
        tensor.grad = convert(grad)


def parse_to(
    *args: Any,
    device: Any = None,
    dtype: Any = None,
    tensor: Any = None,
    non_blocking: bool = False,
    memory_format: Any = None,
) -> tuple[Any, Any, Any]:
    """Returns the device, dtype and memory format that the arguments of `to` ask for."""
    for arg in (*args, tensor):
        if isinstance(arg, Tensor):
            device = arg.device
            dtype = arg.dtype
        elif isinstance(arg, _C.dtype):
            dtype = arg
        elif isinstance(arg, str) or type(arg) is int:
            device = arg
        elif arg not in (None, False, True):
            raise TypeError(f"expected a device, a dtype or a tensor, not a {type(arg).__name__}")
    if device is not None:
        device = cuda_device(device)
    return device, dtype, memory_format
