"""A loaded program as a module."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .. import _C
from .._C import Tensor
from ..ops import aten
from ._conversion import convert_in_place
from ._module import Module

if TYPE_CHECKING:
    from typing_extensions import Self


class Exported(Module):
    """Wraps a loaded program, so that it can be a child of a module.

    The wrapper has no children, so the names of its own parameters and buffers contain dots.
    """

    def __init__(self, program: _C.Program) -> None:
        super().__init__()
        self._parameters.update(program.named_parameters())
        self._buffers.update(program.named_buffers())
        vars(self).update(
            _program=program, _originals=self._parameters | self._buffers, training=program.training
        )
        self._optional_state = tuple(name for name in self._buffers if name.endswith("num_batches_tracked"))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # func.functional_call replaces weights for the length of one call.
        weights = self._parameters | self._buffers
        replaced = {name: t for name, t in weights.items() if t is not self._originals[name]}
        if replaced:
            return self._program._call_with(replaced, True, args, kwargs)
        return self._program(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_program"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._originals and value is self._originals[name]:
            return
        if isinstance(value, Tensor) or self._is_part(name):
            self._refuse_change(name)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if self._is_part(name):
            self._refuse_change(name)
        super().__delattr__(name)

    def _is_part(self, name: str) -> bool:
        """Returns whether `name` is a weight of the program, or a submodule that has weights."""
        return any(key.partition(".")[0] == name for key in self._originals)

    def _register(self, group: str, name: str, value: Any, kind: type) -> None:
        self._refuse_change(name)

    def _refuse_change(self, name: str) -> None:
        raise _C.Error(
            f"a program runs the graph that was exported, so its {name!r} cannot be set or deleted. "
            "Copy into its weights, or use func.functional_call"
        )

    def train(self, mode: bool = True) -> Self:
        self._program.train(mode)
        return super().train(mode)

    def _own_state(self) -> dict[str, Tensor]:
        return self._program.state_dict()

    def _assign(self, name: str, value: Any) -> None:
        raise _C.Error("a program's weight cannot be given other memory. Load it without `assign`")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        device = fn(aten.empty(0, device=self._program.device)).device
        if device != self._program.device:
            self._program.to(device)
        for tensor in self._originals.values():
            convert_in_place(tensor, fn)
        return self
