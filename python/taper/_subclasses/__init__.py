"""Subclasses of Tensor, of which Parameter is the first, and how a copy of a tensor keeps its class."""

from __future__ import annotations

import copy
import importlib
from typing import TYPE_CHECKING, Any, TypeVar

from .. import _C
from .._C import Tensor

if TYPE_CHECKING:
    from typing_extensions import Self

_Subclass = TypeVar("_Subclass", bound=Tensor)


def as_subclass(self: Tensor, cls: type[_Subclass]) -> _Subclass:
    """Returns a tensor of the class `cls` that shares this one's elements and stays in its autograd graph."""
    if not (isinstance(cls, type) and issubclass(cls, Tensor)):
        raise TypeError(f"expected Tensor or a subclass of it, not {cls!r}")
    return _wrap(cls, self.alias())


def make_subclass(cls: type[_Subclass], data: Tensor, require_grad: bool = False) -> _Subclass:
    """Returns a leaf of the class `cls` that shares the elements of `data`."""
    return _wrap(cls, data.detach().requires_grad_(require_grad))


def _wrap(cls: type[_Subclass], fresh: Tensor) -> _Subclass:
    result = Tensor.__new__(cls)
    adopt(result, fresh)
    return result


def adopt(empty: Tensor, fresh: Tensor) -> None:
    """Moves a tensor that nothing else refers to into an object that holds none."""
    fresh._is_parameter = isinstance(empty, Parameter)
    _C._construct(empty, fresh)


def _check_subclass(cls: type) -> None:
    for name in ("__torch_function__", "__torch_dispatch__"):
        if name in vars(cls):
            raise TypeError(
                f"{cls.__name__} defines {name}, which Taper's operators never call. "
                "Override methods, or use an autograd.Function or a Module"
            )


def _deep_copy(self: Tensor, memo: dict[int, Any]) -> Tensor:
    if not self.is_leaf:
        raise _C.Error("only a leaf can be deep-copied. Detach the tensor first")
    twin = memo[id(self)] = make_subclass(type(self), self.detach().clone(), self.requires_grad)
    if self.grad is not None and not isinstance(self, Parameter):
        twin.grad = self.grad.detach().clone()
    for name, value in vars(self).items():
        vars(twin)[name] = copy.deepcopy(value, memo)
    return twin


class Parameter(Tensor):
    """A tensor that a module takes as one of its parameters when it is assigned."""

    __module__ = "taper.nn.parameter"

    def __new__(cls, data: Tensor | None = None, requires_grad: bool = True) -> Self:
        if data is not None and not isinstance(data, Tensor):
            raise TypeError(f"a Parameter is made from a tensor, not from a {type(data).__name__}")
        return make_subclass(cls, Tensor() if data is None else data, bool(requires_grad))

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"


def add_methods() -> None:
    for name, member in (
        ("as_subclass", as_subclass),
        ("_make_subclass", staticmethod(make_subclass)),
        ("__init_subclass__", classmethod(_check_subclass)),
        ("__deepcopy__", _deep_copy),
    ):
        setattr(Tensor, name, member)


def __getattr__(name: str) -> Any:
    """PyTorch keeps the names of `taper.fake` here."""
    if name not in ("fake_tensor", "FakeTensor", "FakeTensorMode"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.fake_tensor")
    return module if name == "fake_tensor" else getattr(module, name)
