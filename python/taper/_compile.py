"""`taper.compile`, which records the operators that Python code calls, and runs them as optimized graphs."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from . import _C
from .nn._module import Module, as_module


def _refuse_pytorch(item: Any) -> None:
    """Refuses PyTorch's tensors and modules. Taper cannot record their operators, so it would optimize
    nothing.
    """
    torch = sys.modules.get("torch")
    if torch is None:
        return
    if isinstance(item, (list, tuple, dict)):
        for part in item.values() if isinstance(item, dict) else item:
            _refuse_pytorch(part)
    elif not isinstance(item, _C.Tensor) and isinstance(item, (torch.Tensor, torch.nn.Module)):
        raise TypeError(
            f"taper.compile optimizes code that is written in Taper, but this {type(item).__name__} is "
            "PyTorch's. Export the model with taper.export.module, and open it with taper.load"
        )


def _run(compiler: _C._Compiler, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    result = compiler.run(lambda: function(*args, **kwargs))
    _refuse_pytorch(result)
    return result


class _Compiled(Module):
    """A compiled module. It shares the original module's attributes, and differs only in how it is called."""

    __slots__ = ("_compiler", "_orig_mod")
    _compiler: _C._Compiler
    _orig_mod: Module

    def __init__(self, module: Module, compiler: _C._Compiler) -> None:
        object.__setattr__(self, "__dict__", vars(module))
        object.__setattr__(self, "_orig_mod", module)
        object.__setattr__(self, "_compiler", compiler)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _run(self._compiler, self._orig_mod, args, kwargs)

    forward = __call__

    def __getattr__(self, name: str) -> Any:
        return getattr(self._orig_mod, name)

    def __deepcopy__(self, memo: dict[int, Any]) -> _Compiled:
        import copy

        return _Compiled(copy.deepcopy(self._orig_mod, memo), self._compiler)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._orig_mod, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._orig_mod, name)


def _forwarded(name: str, compiled: _Compiled) -> Any:
    """Returns a member of the original module. A method that returns that module returns `compiled`
    instead.
    """
    member = getattr(compiled._orig_mod, name)

    def call(*args: Any, **kwargs: Any) -> Any:
        result = member(*args, **kwargs)
        return compiled if result is compiled._orig_mod else result

    return call if callable(member) else member


# The original module's class may override any method of Module, so each one is forwarded to the original.
for _name in vars(Module):
    if not _name.startswith("__") and _name != "forward":
        setattr(_Compiled, _name, property(functools.partial(_forwarded, _name)))


def compile(model: Callable[..., Any] | None = None, *, memory_budget: float = 1.0) -> Any:
    """Optimizes a function, a module or a program, forward and backward.

    The Python code still runs on every call, so a branch that has changed is followed. `memory_budget` is
    the fraction of the activations to save for the backward pass, which computes the rest again.
    """
    compiler = _C._Compiler(memory_budget)
    if model is None:
        return functools.partial(compile, memory_budget=memory_budget)
    if isinstance(model, (Module, _C.Program)):
        return _Compiled(as_module(model), compiler)
    _refuse_pytorch(model)
    if not callable(model):
        raise TypeError(f"a {type(model).__name__} cannot be called, and so cannot be compiled")
    function: Any = functools.wraps(model)(lambda *args, **kwargs: _run(compiler, model, args, kwargs))
    function._compiler = compiler
    return function
