"""What all kinds of GPU share: settings, statistics, custom kernels and compiling ahead of time.

`settings` has an attribute for each setting of the process. `get_statistics()` returns the counts of
compilations, launches, graph captures, replays and fallbacks to the CPU.
"""

from __future__ import annotations

import contextlib as _contextlib
import os as _os
from collections.abc import Callable as _Callable
from collections.abc import Iterator as _Iterator
from collections.abc import Sequence as _Sequence
from typing import Any as _Any

from ._C import Tensor as _Tensor
from ._optional import gpu as _gpu

__all__ = ["compile", "flags", "get_statistics", "jiterator", "settings"]

# `allow_tf32` applies to every kind of work, so setting it clears the settings that override it for one kind.
_OVERRIDES = {"allow_tf32": ("matmul_tf32", "convolution_tf32")}


class _Settings:
    """The process's settings, as attributes. docs/gpu.md lists them."""

    def __getattr__(self, name: str) -> _Any:
        if name.startswith("_"):
            raise AttributeError(name)
        value = getattr(_gpu.get_settings(), name)
        return value.name if name == "attention" else value

    def __setattr__(self, name: str, value: _Any) -> None:
        changed = _gpu.get_settings()
        if name not in dir(self):
            raise AttributeError(f"there is no setting '{name}', only: {', '.join(dir(self))}")
        if name == "attention":
            if value not in _gpu.Attention.__members__:
                raise ValueError(
                    f"attention must be one of {list(_gpu.Attention.__members__)}, not {value!r}"
                )
            value = _gpu.Attention[value]
        setattr(changed, name, _os.fspath(value) if name.endswith("_directory") else value)
        for override in _OVERRIDES.get(name, ()):
            setattr(changed, override, None)
        _gpu.set_settings(changed)

    def __dir__(self) -> list[str]:
        return [name for name in dir(_gpu.Settings) if not name.startswith("_")]

    def __repr__(self) -> str:
        items = [f"{name}={getattr(self, name)!r}" for name in dir(self)]
        return f"settings({', '.join(items)})"


settings = _Settings()
get_statistics = _gpu.get_statistics


@_contextlib.contextmanager
def flags(**changes: _Any) -> _Iterator[None]:
    """Changes some of `settings` inside a `with` block, for every thread."""
    with _contextlib.ExitStack() as undo:
        # A setting that clears others is applied first, so that the caller can set those others too.
        for name in sorted(changes, key=lambda name: name not in _OVERRIDES):
            affected = (*_OVERRIDES.get(name, ()), name)
            previous = {setting: getattr(settings, setting, None) for setting in affected}
            setattr(settings, name, changes[name])
            for setting, value in previous.items():
                undo.callback(setattr, settings, setting, value)
        yield


def jiterator(code: str, outputs: int = 1, /, **defaults: float) -> _Callable[..., _Any]:
    """Returns an elementwise GPU operator, made from the source code of a scalar function.

        jiterator("template <typename T> T scaled(T x, T y, T alpha) { return x + alpha * y; }", alpha=1)

    The function's first parameters take the tensors' elements. The next ones take the numbers that
    `defaults` names, in their order.
    """
    native = _gpu.Jiterator(code, outputs)

    def operator(*tensors: _Tensor, **numbers: float) -> _Any:
        unknown = numbers.keys() - defaults.keys()
        if unknown:
            raise TypeError(f"the function was not given a number named {min(unknown)!r}")
        results = native(tensors, list((defaults | numbers).values()))
        return results[0] if outputs == 1 else tuple(results)

    return operator


def compile(
    model: str | _os.PathLike[str],
    arch: str,
    directory: str | _os.PathLike[str],
    inputs: _Sequence[_Tensor] = (),
) -> list[str]:
    """Compiles a model's kernels for an architecture such as "sm_90", and returns the kernels' names.

    It writes into `directory` the kernels that the model runs on `inputs`, or else on its sample inputs.
    It needs the vendor's run-time compiler, but no GPU.
    """
    return _gpu.compile(model, arch, directory, inputs)
