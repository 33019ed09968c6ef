"""The tensors that a module registers when they are assigned to it."""

from __future__ import annotations

from .._C import Tensor

__all__ = ["Parameter"]


class _IsParameter(type):
    """Makes `isinstance(tensor, Parameter)` read the tensor's flag, because Tensor has no subclasses."""

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Tensor) and instance._is_parameter


class Parameter(metaclass=_IsParameter):
    """A tensor that a module takes as one of its parameters when it is assigned."""

    def __new__(cls, data: Tensor | None = None, requires_grad: bool = True) -> Tensor:  # type: ignore[misc]
        parameter = (Tensor() if data is None else data).detach().requires_grad_(requires_grad)
        parameter._is_parameter = True
        return parameter

    def __init_subclass__(cls) -> None:
        raise TypeError(
            "a parameter is a plain Tensor, so a subclass's methods would never be called. Use a Module"
        )
