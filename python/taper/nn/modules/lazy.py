"""The base of layers that find some of their sizes from their first input."""

from __future__ import annotations

from typing import Any, ClassVar

from .._module import Module
from ..parameter import is_lazy

__all__ = ["LazyModuleMixin"]


class LazyModuleMixin(Module):
    """Calls `initialize_parameters` with the arguments of the first call, and then becomes
    `cls_to_become`.
    """

    cls_to_become: ClassVar[type[Any] | None] = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._initialize_hook = self.register_forward_pre_hook(_initialize, with_kwargs=True)

    def initialize_parameters(self, *args: Any, **kwargs: Any) -> None:
        """A subclass overrides this to materialize its parameters and buffers."""
        raise NotImplementedError(f"{type(self).__name__} has no initialize_parameters")

    def has_uninitialized_params(self) -> bool:
        return any(map(is_lazy, (*self._parameters.values(), *self._buffers.values())))

    def _materialize(self, **shapes: tuple[int, ...]) -> None:
        """Gives the named tensors their shapes and initial values, unless a state dict has brought them."""
        if not self.has_uninitialized_params():
            return
        for name, shape in shapes.items():
            if is_lazy(getattr(self, name)):
                getattr(self, name).materialize(shape)
        self.reset_parameters()


def _initialize(module: LazyModuleMixin, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    module.initialize_parameters(*args, **kwargs)
    if module.has_uninitialized_params():
        raise RuntimeError(f"initialize_parameters of {type(module).__name__} left a tensor without a shape")
    module._initialize_hook.remove()
    del module._initialize_hook
    if module.cls_to_become is not None:
        module.__class__ = module.cls_to_become
