"""`taper.ops.profiler`: the two ends of a `record_function` block as calls, which an `fx` graph can hold."""

from __future__ import annotations

from typing import Any

from . import record_function


class _OpenRange:
    def __init__(self, name: str) -> None:
        self.block = record_function(name)
        self.block.__enter__()


def _record_function_enter(name: str, args: str | None = None) -> _OpenRange:
    """Opens a range of the profile, and returns the handle that closes it."""
    return _OpenRange(name)


def _record_function_exit(handle: Any) -> Any:
    """Closes a range. Given the proxy of a handle, it adds this call to the proxy's graph."""
    if isinstance(handle, _OpenRange):
        return handle.block.__exit__(None, None, None)
    from ..fx import Proxy

    if not isinstance(handle, Proxy):
        raise TypeError(f"expected what _record_function_enter returned, not a {type(handle).__name__}")
    return handle._record(_record_function_exit, (handle,), {})
