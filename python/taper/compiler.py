"""What code can ask of `taper.compile`, or tell it, under the names of `torch.compiler`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from . import _C, _compile
from ._compile import compile
from .nn._module import Module

__all__ = [
    "allow_in_graph",
    "assume_constant_result",
    "compile",
    "cudagraph_mark_step_begin",
    "disable",
    "is_compiling",
    "is_dynamo_compiling",
    "is_exporting",
    "list_backends",
    "reset",
    "set_stance",
]

_T = TypeVar("_T")


def is_compiling() -> bool:
    """Returns whether this thread is inside a compiled function, whose operators are being recorded."""
    return _compile.thread.is_compiling


is_dynamo_compiling = is_compiling


def is_exporting() -> bool:
    """Returns False, because exporting is PyTorch's work."""
    return False


def _run_eagerly(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    thread = _compile.thread
    was_compiling = thread.is_compiling
    thread.is_compiling = False
    try:
        return _C._run_eagerly(lambda: function(*args, **kwargs))
    finally:
        thread.is_compiling = was_compiling


class _Uncompiled(_compile._Compiled):
    __slots__ = ()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _run_eagerly(self._orig_mod, args, kwargs)

    forward = __call__


def disable(fn: Any = None, recursive: bool = True, *, reason: str | None = None) -> Any:
    """Keeps a function or a module, with all that it calls, out of compiled graphs. It is also a decorator.

    Taper records operators and not Python's frames, so `recursive=False` also leaves out what `fn` calls.
    """
    if fn is None:
        return disable
    if isinstance(fn, Module):
        return _Uncompiled(fn, None)
    if isinstance(fn, type):
        fn.__call__ = disable(fn.__call__)  # type: ignore[method-assign]
        return fn
    return functools.wraps(fn)(lambda *args, **kwargs: _run_eagerly(fn, args, kwargs))


class set_stance:
    """With "force_eager", compiled code runs as it is written, until the stance is "default" again.

    It takes effect at once. It is also a `with` block and a decorator, which then restore the stance.
    """

    def __init__(self, stance: str = "default") -> None:
        if stance not in ("default", "force_eager"):
            raise _C.Error(f"the stance must be 'default' or 'force_eager', not {stance!r}")
        self._stance = stance
        self._previous = _compile.stance.forces_eager
        _compile.stance.forces_eager = stance == "force_eager"

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        _compile.stance.forces_eager = self._previous

    def __call__(self, function: Callable[..., _T]) -> Callable[..., _T]:
        self.__exit__()

        @functools.wraps(function)
        def with_stance(*args: Any, **kwargs: Any) -> _T:
            with set_stance(self._stance):
                return function(*args, **kwargs)

        return with_stance


def list_backends(exclude_tags: Sequence[str] | None = ("debug", "experimental")) -> list[str]:
    hides_eager = "debug" in (exclude_tags or ())
    return sorted(name for name, optimizes in _compile.BACKENDS.items() if optimizes or not hides_eager)


def allow_in_graph(fn: _T) -> _T:
    """Returns `fn`. Taper records the operators of any function."""
    return fn


def assume_constant_result(fn: _T) -> _T:
    """Returns `fn`, which still runs on every call."""
    return fn


def reset() -> None:
    """Has nothing to do. A cached graph is found by all that it computes, and so is never stale."""


def cudagraph_mark_step_begin() -> None:
    """Has nothing to do. A later call never overwrites a compiled function's results."""
