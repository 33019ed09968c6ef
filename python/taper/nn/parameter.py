"""The tensors that a module registers when they are assigned to it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

from .._C import Tensor
from .._subclasses import Parameter, adopt, make_subclass
from ..ops import aten
from ._checks import ArgumentError

if TYPE_CHECKING:
    from typing_extensions import Self

    _TensorMixin = Tensor
else:
    _TensorMixin = object  # A class may have only one base that derives from Tensor.

__all__ = [
    "Buffer",
    "Parameter",
    "UninitializedBuffer",
    "UninitializedParameter",
    "UninitializedTensorMixin",
    "is_lazy",
]


class Buffer(Tensor):
    """A tensor that a module takes as one of its buffers when it is assigned."""

    persistent: bool

    def __new__(cls, data: Tensor | None = None, *, persistent: bool = True) -> Self:
        source = Tensor() if data is None else data
        buffer = make_subclass(cls, source, source.requires_grad)
        buffer.persistent = persistent
        return buffer


class UninitializedTensorMixin(_TensorMixin):
    """A tensor that has a dtype and a device, but no shape yet. No operator takes it.

    Until `materialize()`, the object holds no tensor. Its `data` is an empty tensor that stands in for it.
    """

    cls_to_become: ClassVar[type[Tensor]]
    # What is read from the stand-in. Tensor's other public members are refused.
    _KNOWN = frozenset(
        """device dtype grad grad_fn is_complex is_cpu is_cuda is_floating_point is_leaf is_meta is_sparse
        layout requires_grad""".split()
    )

    @classmethod
    def _create(cls, requires_grad: bool, device: Any, dtype: Any) -> Self:
        result = Tensor.__new__(cls)
        vars(result)["_stand_in"] = aten.empty(0, device=device, dtype=dtype).requires_grad_(requires_grad)
        return result

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Leaves the object without a tensor."""

    def __getattribute__(self, name: str) -> Any:
        if name in UninitializedTensorMixin._KNOWN:
            return getattr(self._stand_in, name)
        if name == "data":
            return self._stand_in.detach()
        if name in vars(Tensor) and name[0] != "_" and name != "requires_grad_":
            self._dispatch(name)
        return super().__getattribute__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("data", "grad", "requires_grad"):
            setattr(self._stand_in, name, value)
        else:
            super().__setattr__(name, value)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Sets whether the tensor will require grad once it has a shape."""
        self.requires_grad = requires_grad
        return self

    @classmethod
    def _dispatch(cls, name: str, *args: Any, **kwargs: Any) -> NoReturn:
        """Refuses an operator or a member of Tensor."""
        raise ArgumentError(
            f"{name} cannot use an {cls.__name__}, which has no shape yet. "
            "Call its lazy module once on an example input, or load a state dict into it"
        )

    def materialize(self, shape: Sequence[int], device: Any = None, dtype: Any = None) -> None:
        """Gives the tensor a shape and memory, whose values are not set. It stays the same object."""
        like = self._stand_in
        tensor = aten.empty(
            shape, device=like.device if device is None else device, dtype=dtype or like.dtype
        )
        tensor.requires_grad_(like.requires_grad)
        del self._stand_in
        self.__class__ = self.cls_to_become  # type: ignore[assignment]
        adopt(self, tensor)

    def __reduce__(self) -> tuple[Any, ...]:
        attributes = {name: value for name, value in vars(self).items() if name != "_stand_in"}
        return type(self), (self.requires_grad, self.device, self.dtype), attributes or None

    __deepcopy__ = None  # copy.deepcopy then uses __reduce__.

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"

    def __format__(self, spec: str) -> str:
        return format(repr(self), spec)


class UninitializedParameter(UninitializedTensorMixin, Parameter):
    """A parameter whose shape a lazy module finds at its first call."""

    cls_to_become = Parameter

    def __new__(cls, requires_grad: bool = True, device: Any = None, dtype: Any = None) -> Self:
        return cls._create(requires_grad, device, dtype)


class UninitializedBuffer(UninitializedTensorMixin, Buffer):
    """A buffer whose shape a lazy module finds at its first call."""

    cls_to_become = Buffer

    def __new__(
        cls, requires_grad: bool = False, device: Any = None, dtype: Any = None, persistent: bool = True
    ) -> Self:
        buffer = cls._create(requires_grad, device, dtype)
        buffer.persistent = persistent
        return buffer


def is_lazy(param: Any) -> bool:
    """Returns whether `param` is a parameter or a buffer that has no shape yet."""
    return isinstance(param, UninitializedTensorMixin)
