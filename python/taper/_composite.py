"""The base of the tensors that consist of several dense ones: sparse tensors and quantized tensors.

Such an object is a `Tensor` to Python, but has no C++ tensor inside, so no native code can mistake it for a
dense one. An operator that is given one calls `dispatch`, which finds the class's own version or refuses.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, NoReturn, TypeVar

from . import _C
from ._C import Tensor

_Function = TypeVar("_Function", bound=Callable[..., Any])
# Members of Tensor that are written in Python, but hand the tensor to native code.
_READ_THE_STORAGE = "is_set_to is_shared pin_memory share_memory_ storage untyped_storage".split()


class CompositeTensor(Tensor):
    """A subclass sets the class attributes, and defines `shape`, `dtype` and `device`."""

    _KIND: ClassVar[str]  # For messages, such as "sparse".
    _TO_DENSE: ClassVar[str]  # The method that gives an ordinary tensor.
    _OPERATORS: ClassVar[dict[str, Callable[..., Any]]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return Tensor.__new__(cls)

    @classmethod
    def _implements(cls, *names: str) -> Callable[[_Function], _Function]:
        """Makes a function the version of these operators that runs if an argument is of this class."""

        def register(function: _Function) -> _Function:
            cls._OPERATORS.update(dict.fromkeys(names, function))
            return function

        return register

    @classmethod
    def _refuse(cls, what: str) -> NoReturn:
        raise _C.Error(f"{what} does not take a {cls._KIND} tensor. Convert it with {cls._TO_DENSE}() first")

    @classmethod
    def _dispatch(cls, name: str, /, *args: Any, **options: Any) -> Any:
        if options.pop("out", None) is not None:
            cls._refuse(f"{name} with `out`")
        if name not in cls._OPERATORS:
            cls._refuse(name)
        if not args and "input" in options:
            args = (options.pop("input"),)
        return cls._OPERATORS[name](*args, **options)

    @property
    def _is_parameter(self) -> bool:
        return False

    @_is_parameter.setter
    def _is_parameter(self, is_parameter: bool) -> None:
        raise _C.Error(
            f"a {self._KIND} tensor cannot be a Parameter. Register it as a buffer, or train its values"
        )

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        return self.shape.numel()

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[wrap_dim(dim, self.ndim)]

    def __format__(self, spec: str) -> str:
        return format(repr(self), spec)

    ndimension = dim
    nelement = numel
    __hash__ = object.__hash__


def wrap_dim(dim: int, rank: int) -> int:
    if not -rank <= dim < rank:
        raise IndexError(f"dimension {dim} is out of range: expected {-rank} to {rank - 1}")
    return dim % rank


def _refusal(name: str) -> Callable[..., NoReturn]:
    def refuse(self: CompositeTensor, *args: Any, **kwargs: Any) -> NoReturn:
        self._refuse(name)

    return refuse


def _refuse_native_members() -> None:
    """Tensor's other members are operators, or are written in Python, and so refuse by themselves."""
    for name, member in vars(Tensor).items():
        if name in ("__delattr__", "__getattribute__", "__setattr__"):
            continue
        is_property = isinstance(member, property)
        kind = type(member.fget if is_property else member).__name__
        is_native = kind in ("nb_method", "wrapper_descriptor") or name in _READ_THE_STORAGE
        if is_native and name not in vars(CompositeTensor):
            setattr(CompositeTensor, name, property(_refusal(name)) if is_property else _refusal(name))


_refuse_native_members()


def dispatch(name: str, values: list[Any], keywords: tuple[str, ...], odd: object) -> Any:
    """Receives each call of an operator that has an argument, `odd`, which the extension cannot convert.

    `values` are the positional arguments, followed by one value for each of the `keywords`.
    """
    name = name.removeprefix("aten::")
    if isinstance(odd, _C.layout):
        raise _C.Error(f"{name} makes only dense tensors. Convert its result with to_sparse()")
    args = values[: len(values) - len(keywords)]
    for item in odd if isinstance(odd, (list, tuple)) else [odd]:  # A proxy of fx has a handler too.
        if handler := getattr(type(item), "_dispatch", None):
            return handler(name, *args, **dict(zip(keywords, values[len(args) :])))
    raise TypeError(f"Taper cannot use this {type(odd).__name__} as an argument")
