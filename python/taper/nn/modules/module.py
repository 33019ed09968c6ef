"""Hooks that apply to every module. Each function returns a handle, whose `remove()` ends the hook."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._hooks import Event, Hook, add_backward_hook, global_hooks, registration_hooks
from .._module import Module

__all__ = [
    "Module",
    "register_module_backward_hook",
    "register_module_buffer_registration_hook",
    "register_module_forward_hook",
    "register_module_forward_pre_hook",
    "register_module_full_backward_hook",
    "register_module_full_backward_pre_hook",
    "register_module_module_registration_hook",
    "register_module_parameter_registration_hook",
]


def register_module_forward_pre_hook(hook: Callable[..., Any]) -> Hook:
    return Hook(global_hooks, hook, event=Event.BEFORE_FORWARD)


def register_module_forward_hook(
    hook: Callable[..., Any], *, with_kwargs: bool = False, always_call: bool = False
) -> Hook:
    return Hook(global_hooks, hook, False, with_kwargs, always_call, Event.AFTER_FORWARD)


def register_module_full_backward_pre_hook(hook: Callable[..., Any]) -> Hook:
    return add_backward_hook(global_hooks, hook, Event.BEFORE_BACKWARD, False)


def register_module_full_backward_hook(hook: Callable[..., Any]) -> Hook:
    return add_backward_hook(global_hooks, hook, Event.AFTER_BACKWARD, False)


def register_module_backward_hook(hook: Callable[..., Any]) -> Hook:
    return add_backward_hook(global_hooks, hook, Event.AFTER_BACKWARD_OLD_FORM, False)


def register_module_parameter_registration_hook(hook: Callable[..., Any]) -> Hook:
    return Hook(registration_hooks["_parameters"], hook)


def register_module_buffer_registration_hook(hook: Callable[..., Any]) -> Hook:
    return Hook(registration_hooks["_buffers"], hook)


def register_module_module_registration_hook(hook: Callable[..., Any]) -> Hook:
    return Hook(registration_hooks["_modules"], hook)
