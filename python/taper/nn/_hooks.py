"""Hooks, which are functions that a module calls before or after its own work."""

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
        self.hooks = hooks
        self.function = function
        self.with_kwargs = with_kwargs
        self.always_call = always_call
        hooks.insert(0 if prepend else len(hooks), self)

    def remove(self) -> None:
        if self in self.hooks:
            self.hooks.remove(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def call_with_hooks(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Calls a module's pre-hooks, `forward` and hooks. After an error, the `always_call` hooks still run."""
    pending = list(module._hooks)
    result = None

    def call(hook: Hook) -> Any:
        if hook.with_kwargs:
            changed = hook.function(module, args, kwargs, result)
        else:
            changed = hook.function(module, args, result)
        return result if changed is None else changed

    try:
        for hook in tuple(module._pre_hooks):
            if hook.with_kwargs:
                args, kwargs = hook.function(module, args, kwargs) or (args, kwargs)
            else:
                changed = hook.function(module, args)
                if changed is not None:
                    args = changed if isinstance(changed, tuple) else (changed,)
        result = module.forward(*args, **kwargs)
        pending = list(module._hooks)
        while pending:
            result = call(pending.pop(0))
    except Exception:
        for hook in pending:
            if hook.always_call:
                call(hook)
        raise
    return result
