"""Hooks, which are functions that a module calls before or after its own work."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any

from .._C import is_grad_enabled

if TYPE_CHECKING:
    from typing_extensions import Self


class Event(enum.Enum):
    """When a hook is called. One list may hold hooks of several events, so that a call has few to test."""

    BEFORE_FORWARD = enum.auto()
    AFTER_FORWARD = enum.auto()
    BEFORE_BACKWARD = enum.auto()
    AFTER_BACKWARD = enum.auto()
    AFTER_BACKWARD_OLD_FORM = enum.auto()
    OTHER = enum.auto()


class Hook:
    """A function in a list of hooks, and the handle that removes it."""

    def __init__(
        self,
        hooks: list[Hook],
        function: Callable[..., Any],
        prepend: bool = False,
        with_kwargs: bool = False,
        always_call: bool = False,
        event: Event = Event.OTHER,
    ) -> None:
        self.hooks = hooks
        self.function = function
        self.with_kwargs = with_kwargs
        self.always_call = always_call
        self.event = event
        hooks.insert(0 if prepend else len(hooks), self)

    @property
    def id(self) -> int:
        return id(self)

    def remove(self) -> None:
        if self in self.hooks:
            self.hooks.remove(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


# The hooks that every module calls before its own: those of its calls, and by group those of its
# registrations.
global_hooks: list[Hook] = []
registration_hooks: dict[str, list[Hook]] = {"_parameters": [], "_buffers": [], "_modules": []}


def add_backward_hook(hooks: list[Hook], function: Callable[..., Any], event: Event, prepend: bool) -> Hook:
    if {Event.AFTER_BACKWARD, Event.AFTER_BACKWARD_OLD_FORM} <= {event, *(hook.event for hook in hooks)}:
        raise RuntimeError(
            "full backward hooks cannot be mixed with those of the old form. Register them all as full hooks"
        )
    return Hook(hooks, function, prepend, event=event)


class _HookDict(MutableMapping[int, Callable[..., Any]]):
    """The functions of one event by their handles' ids, as PyTorch's `_forward_hooks` and its kin
    show them.
    """

    def __init__(self, hooks: list[Hook], *events: Event) -> None:
        self._all = hooks
        self._events = events

    def _by_id(self) -> dict[int, Hook]:
        return {hook.id: hook for hook in self._all if hook.event in self._events}

    def __getitem__(self, key: int) -> Callable[..., Any]:
        return self._by_id()[key].function

    def __setitem__(self, key: int, function: Callable[..., Any]) -> None:
        self._by_id()[key].function = function

    def __delitem__(self, key: int) -> None:
        self._by_id()[key].remove()

    def __iter__(self) -> Iterator[int]:
        return iter(self._by_id())

    def __len__(self) -> int:
        return len(self._by_id())

    def __repr__(self) -> str:
        return repr(dict(self))


def hook_dict(attribute: str, *events: Event) -> property:
    """Returns a property that shows one of a module's lists as a dict. Assigning an empty dict clears it."""

    def get(module: Any) -> _HookDict:
        return _HookDict(getattr(module, attribute), *events)

    def replace(module: Any, functions: Mapping[int, Callable[..., Any]]) -> None:
        hooks = get(module)
        kept = dict(functions)
        for key in set(hooks) - set(kept):
            del hooks[key]
        hooks.update(kept)

    return property(get, replace)


def hooks_of(module: Any, *events: Event) -> list[Hook]:
    """Returns the global hooks and then the module's own, for those events of a call."""
    return [hook for hook in (*global_hooks, *module._pre_hooks, *module._hooks) if hook.event in events]


def call_with_hooks(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Calls a module's pre-hooks, `forward` and hooks. After an error, the `always_call` hooks still run."""
    pending = hooks_of(module, Event.AFTER_FORWARD)
    result = taps = None

    def call(hook: Hook) -> Any:
        if hook.with_kwargs:
            changed = hook.function(module, args, kwargs, result)
        else:
            changed = hook.function(module, args, result)
        return result if changed is None else changed

    try:
        for hook in hooks_of(module, Event.BEFORE_FORWARD):
            if hook.with_kwargs:
                args, kwargs = hook.function(module, args, kwargs) or (args, kwargs)
            else:
                changed = hook.function(module, args)
                if changed is not None:
                    args = changed if isinstance(changed, tuple) else (changed,)
        backward_hooks = hooks_of(
            module, Event.BEFORE_BACKWARD, Event.AFTER_BACKWARD, Event.AFTER_BACKWARD_OLD_FORM
        )
        if backward_hooks and is_grad_enabled():
            from ._backward_hooks import GradientTaps  # That file imports this one.

            taps = GradientTaps(module, backward_hooks)
            args = taps.tap_inputs(args)
        result = module.forward(*args, **kwargs)
        pending = hooks_of(module, Event.AFTER_FORWARD)
        while pending:
            result = call(pending.pop(0))
    except Exception:
        for hook in pending:
            if hook.always_call:
                call(hook)
        raise
    return result if taps is None else taps.tap_outputs(result)
