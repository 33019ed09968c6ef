"""taper.compile."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from . import _C
from .nn._module import Module, as_module


class _Compiled(Module):
    """The same module, down to its attributes, but for how it is called."""

    __slots__ = ("_compiler", "_orig_mod")
    _compiler: _C._Compiler
    _orig_mod: Module

    def __init__(self, module: Module, compiler: _C._Compiler) -> None:
        for name, value in (("__dict__", vars(module)), ("_orig_mod", module), ("_compiler", compiler)):
            object.__setattr__(self, name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._compiler.run(lambda: self._orig_mod(*args, **kwargs))

    forward = __call__

    def __getattr__(self, name: str) -> Any:
        return getattr(self._orig_mod, name)

    def __deepcopy__(self, memo: dict[int, Any]) -> _Compiled:
        import copy

        return _Compiled(copy.deepcopy(self._orig_mod, memo), self._compiler)

    def train(self, mode: bool = True) -> _Compiled:
        self._orig_mod.train(mode)
        return self

    def _own_state(self) -> dict[str, _C.Tensor]:
        return self._orig_mod._own_state()


def compile(model: Callable[..., Any] | None = None, *, memory_budget: float = 1.0) -> Any:
    """Optimizes a function, a module or a program, forward and backward.

    The code still runs on every call, so a branch that has changed is followed. Of the activations that would
    be saved for the backward pass, about the share `memory_budget` is kept, and the rest is computed again.
    """
    compiler = _C._Compiler(memory_budget)
    if model is None:
        return functools.partial(compile, memory_budget=memory_budget)
    if isinstance(model, (Module, _C.Program)):
        return _Compiled(as_module(model), compiler)
    if not callable(model):
        raise TypeError(f"a {type(model).__name__} cannot be called, and so cannot be compiled")
    function: Any = functools.wraps(model)(
        lambda *args, **kwargs: compiler.run(lambda: model(*args, **kwargs))
    )
    function._compiler = compiler
    return function
