"""The names of `torch.jit` that scripts use for speed. Taper has no TorchScript, and runs the Python code.

A scripted or traced module or function computes what the original does, and shares its weights. Whatever
needs TorchScript's own graph or files is refused.
"""

from __future__ import annotations

import concurrent.futures
from collections.abc import Callable
from typing import Any, Final, NoReturn, TypeVar

from . import _C
from ._compile import _Compiled
from .nn._module import Module

__all__ = [
    "Final",
    "ScriptModule",
    "annotate",
    "export",
    "fork",
    "ignore",
    "is_scripting",
    "is_tracing",
    "load",
    "save",
    "script",
    "script_if_tracing",
    "trace",
    "unused",
    "wait",
]

_T = TypeVar("_T")


def _refuse(what: str) -> NoReturn:
    raise _C.Error(
        f"Taper has no TorchScript, so it cannot {what}. Save weights with taper.save(model.state_dict(), "
        "path). To run a model without its code, export it from PyTorch with taper.export, and use taper.load"
    )


class ScriptModule(_Compiled):
    """What `script` and `trace` return for a module. It has the original module's attributes and methods."""

    __slots__ = ()

    def save(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Raises an error that says what to do instead."""
        _refuse("write a TorchScript file")

    def __getattr__(self, name: str) -> Any:
        if name in ("code", "graph", "inlined_graph") and not hasattr(self._orig_mod, name):
            _refuse(f"show a module's {name}")
        return super().__getattr__(name)


def script(obj: Any, optimize: bool | None = None, example_inputs: Any = None) -> Any:
    """Returns a function or a class as it is, and a module as a `ScriptModule`."""
    return ScriptModule(obj, None) if isinstance(obj, Module) and not isinstance(obj, ScriptModule) else obj


def trace(
    func: Any,
    example_inputs: Any = None,
    optimize: bool | None = None,
    check_trace: bool = True,
    check_inputs: Any = None,
    check_tolerance: float = 1e-5,
    strict: bool = True,
    example_kwarg_inputs: Any = None,
) -> Any:
    """Does what `script` does. Unlike a trace, the result follows each call's own branches."""
    return script(func)


def save(m: Any, f: Any, _extra_files: Any = None) -> NoReturn:
    """Raises an error that says what to do instead."""
    _refuse("write a TorchScript file")


def load(f: Any, map_location: Any = None, _extra_files: Any = None) -> NoReturn:
    """Raises an error that says what to do instead."""
    _refuse("read a TorchScript file")


def is_scripting() -> bool:
    return False


def is_tracing() -> bool:
    return False


def annotate(the_type: Any, the_value: _T) -> _T:
    return the_value


def export(fn: _T) -> _T:
    return fn


script_if_tracing = unused = export


def ignore(drop: Any = False) -> Any:
    return export if isinstance(drop, bool) else drop


def fork(func: Callable[..., _T], *args: Any, **kwargs: Any) -> concurrent.futures.Future[_T]:
    """Calls `func` at once, as PyTorch does outside TorchScript. `wait` returns the result."""
    future: concurrent.futures.Future[_T] = concurrent.futures.Future()
    future.set_result(func(*args, **kwargs))
    return future


def wait(future: concurrent.futures.Future[_T]) -> _T:
    return future.result()
