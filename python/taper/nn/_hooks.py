"""The functions that a module calls around its own work."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from typing_extensions import Self


class Hook:
    """A function in a list of hooks, and the handle that removes it."""

    def __init__(
        self,
        hooks: list[Hook],
        function: Callable[..., Any],
        prepend: bool = False,
        with_kwargs: bool = False,
        always_call: bool = False,
    ) -> None:
        self.hooks, self.function = hooks, function
        self.with_kwargs, self.always_call = with_kwargs, always_call
        hooks.insert(0 if prepend else len(hooks), self)

    def remove(self) -> None:
        if self in self.hooks:
            self.hooks.remove(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def call_with_hooks(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    waiting, result = list(module._hooks), None

    def call(hook: Hook) -> Any:
        changed = hook.function(module, args, *([kwargs] if hook.with_kwargs else []), result)
        return result if changed is None else changed

    try:
        for hook in tuple(module._pre_hooks):
            if hook.with_kwargs:
                args, kwargs = hook.function(module, args, kwargs) or (args, kwargs)
            elif (changed := hook.function(module, args)) is not None:
                args = changed if isinstance(changed, tuple) else (changed,)
        result = module.forward(*args, **kwargs)
        waiting = list(module._hooks)
        while waiting:
            result = call(waiting.pop(0))
    except Exception:
        for hook in waiting:
            if hook.always_call:
                call(hook)
        raise
    return result
