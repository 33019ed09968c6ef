"""`taper.compile`, which records the operators that Python code calls, and runs them as optimized graphs."""

from __future__ import annotations

import functools
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any

from . import _C
from .nn._module import Module, as_module

# PyTorch's modes trade compile time for speed. Taper's passes are quick, so every mode runs them all.
_MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
# Whether each back end optimizes. The others are for finding out whether the compiler causes a fault.
BACKENDS = {"taper": True, "inductor": True, "cudagraphs": True, "eager": False, "aot_eager": False}


class _ThreadState(threading.local):
    is_compiling = False


thread = _ThreadState()


class _Stance:
    """What `compiler.set_stance` has set, for all threads."""

    forces_eager = False


stance = _Stance()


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


def _run(compiler: _C._Compiler | None, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if compiler is None or stance.forces_eager:
        return function(*args, **kwargs)
    was_compiling = thread.is_compiling
    thread.is_compiling = True
    try:
        result = compiler.run(lambda: function(*args, **kwargs))
    finally:
        thread.is_compiling = was_compiling
    _refuse_pytorch(result)
    return result


def _make_compiler(budget: float | None) -> _C._Compiler | None:
    """A budget of None stands for code that runs as it is written."""
    return None if budget is None else _C._Compiler(budget)


class _Compiled(Module):
    """A compiled module. It shares the original module's attributes, and differs only in how it is called."""

    __slots__ = ("_budget", "_compiler", "_orig_mod")
    _budget: float | None
    _compiler: _C._Compiler | None
    _orig_mod: Module

    def __init__(self, module: Module, budget: float | None) -> None:
        object.__setattr__(self, "__dict__", vars(module))
        object.__setattr__(self, "_orig_mod", module)
        object.__setattr__(self, "_budget", budget)
        object.__setattr__(self, "_compiler", _make_compiler(budget))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _run(self._compiler, self._orig_mod, args, kwargs)

    forward = __call__

    def __getattr__(self, name: str) -> Any:
        return getattr(self._orig_mod, name)

    def __deepcopy__(self, memo: dict[int, Any]) -> _Compiled:
        import copy

        duplicate = type(self)(copy.deepcopy(self._orig_mod, memo), self._budget)
        object.__setattr__(duplicate, "_compiler", self._compiler)
        return duplicate

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return type(self), (self._orig_mod, self._budget)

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


class _CompiledForward:
    """The `forward` of a module after `Module.compile`. A copy or a pickle of the module compiles anew."""

    def __init__(self, module: Module, budget: float | None) -> None:
        self._module = module
        self._budget = budget
        self._compiler = _make_compiler(budget)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _run(self._compiler, type(self._module).forward, (self._module, *args), kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _CompiledForward, (self._module, self._budget)


def compile_in_place(module: Module, options: dict[str, Any]) -> None:
    own = vars(module)
    if "forward" in own and not isinstance(own["forward"], _CompiledForward):
        own["forward"] = compile(own["forward"], **options)
    else:
        own["forward"] = _CompiledForward(module, getattr(compile(module, **options), "_budget", None))


def _check_options(backend: Any, mode: str | None, options: dict[str, Any] | None) -> None:
    if not isinstance(backend, str):
        raise TypeError("a custom back end takes an FX graph, which Taper does not make. Leave `backend` out")
    if backend not in BACKENDS:
        raise _C.Error(f"there is no back end {backend!r}, only: {', '.join(BACKENDS)}")
    if mode is not None and options is not None:
        raise _C.Error("give either `mode` or `options`, not both")
    if mode is not None and mode not in _MODES:
        raise _C.Error(f"there is no mode {mode!r}, only: {', '.join(_MODES)}")
    if options:
        warnings.warn(f"Inductor's options have no effect in Taper: {', '.join(options)}", stacklevel=3)


def compile(
    model: Callable[..., Any] | None = None,
    *,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    backend: str | None = None,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    disable: bool = False,
    memory_budget: float = 1.0,
) -> Any:
    """Optimizes a function, a module or a program, forward and backward. It is also a decorator.

    The Python code still runs on every call, so a branch that has changed is followed. `memory_budget` is the
    fraction of the activations to save for the backward pass, which computes the rest again.

    With `disable`, or the back end "eager" or "aot_eager", the code runs as it is written. `mode`, `dynamic`
    and `fullgraph` change nothing: every pass always runs, any sizes are taken, and no Python code is
    refused.
    """
    backend = "taper" if backend is None else backend
    _check_options(backend, mode, options)
    compiler = _C._Compiler(memory_budget)
    if model is None:
        return functools.partial(compile, backend=backend, disable=disable, memory_budget=memory_budget)
    if disable:
        return model
    if isinstance(model, (Module, _C.Program)):
        return _Compiled(as_module(model), memory_budget if BACKENDS[backend] else None)
    _refuse_pytorch(model)
    if not callable(model):
        raise TypeError(f"a {type(model).__name__} cannot be called, and so cannot be compiled")
    used = compiler if BACKENDS[backend] else None
    function: Any = functools.wraps(model)(lambda *args, **kwargs: _run(used, model, args, kwargs))
    function._compiler = used
    return function
