"""Saves a module's state to a dict, and loads it. Module's methods call these, and may be overridden."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from .. import _C
from .._C import Tensor
from .._support import _IncompatibleKeys
from .parameter import is_lazy

if TYPE_CHECKING:
    from ._module import Module

_EXTRA_STATE = "_extra_state"


def save_own(module: Module, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
    for name, tensor in module._own_state().items():
        destination[prefix + name] = tensor if keep_vars or is_lazy(tensor) else tensor.detach()
    if _overrides(module, "get_extra_state"):
        destination[prefix + _EXTRA_STATE] = module.get_extra_state()


def save(module: Module, destination: Any, prefix: str, keep_vars: bool) -> dict[str, Any]:
    if destination is None:
        destination = collections.OrderedDict()
        destination._metadata = {}
    metadata = {"version": module._version}
    if hasattr(destination, "_metadata"):
        destination._metadata[prefix[:-1]] = metadata
    for hook in tuple(module._pre_save_hooks):
        hook.function(module, prefix, keep_vars)
    module._save_to_state_dict(destination, prefix, keep_vars)
    for name, child in module._modules.items():
        if child is not None:
            child.state_dict(destination=destination, prefix=f"{prefix}{name}.", keep_vars=keep_vars)
    for hook in tuple(module._save_hooks):
        changed = hook.function(module, destination, prefix, metadata)
        if changed is not None:
            destination = changed
    return destination


def load_own(
    module: Module,
    state_dict: dict[str, Any],
    prefix: str,
    local_metadata: dict[str, Any],
    strict: bool,
    missing_keys: list[str],
    unexpected_keys: list[str],
    error_msgs: list[str],
) -> None:
    for hook in tuple(module._pre_load_hooks):
        hook.function(
            module, state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
    own = module._own_state()
    targets = {}
    for name, tensor in own.items():
        key = prefix + name
        if key not in state_dict:
            if strict and name not in module._optional_state:
                missing_keys.append(key)
        elif is_lazy(state_dict[key]):
            if not is_lazy(tensor):
                error_msgs.append(f"{key!r} is uninitialized, but the module's tensor has a shape")
        elif not hasattr(state_dict[key], "shape"):
            error_msgs.append(f"{key!r} must be a tensor, not a {type(state_dict[key]).__name__}")
        elif not is_lazy(tensor) and list(state_dict[key].shape) != list(tensor.shape):
            shape = list(state_dict[key].shape)
            error_msgs.append(f"{key!r} must hold data of shape {list(tensor.shape)}, not {shape}")
        elif local_metadata.get("assign_to_params_buffers"):
            module._assign(name, state_dict[key])
        else:
            targets[key] = tensor
    # load_state_dict() may put off the copies until the whole state dict has been checked.
    if "deferred_targets" in local_metadata:
        local_metadata["deferred_targets"].update(targets)
    else:
        _copy_state(targets, state_dict)
    known = set(own)
    if _overrides(module, "set_extra_state"):
        known.add(_EXTRA_STATE)
        if prefix + _EXTRA_STATE in state_dict:
            module.set_extra_state(state_dict[prefix + _EXTRA_STATE])
        elif strict:
            missing_keys.append(prefix + _EXTRA_STATE)
    if not strict:
        return
    for key in state_dict:
        local_name = key[len(prefix) :]
        child, dot, _ = local_name.partition(".")
        belongs_to_child = bool(dot) and module._modules.get(child) is not None
        if key.startswith(prefix) and local_name not in known and not belongs_to_child:
            unexpected_keys.append(key)


def load(module: Module, state_dict: Mapping[str, Any], strict: bool, assign: bool) -> _IncompatibleKeys:
    if not hasattr(state_dict, "items"):
        raise TypeError(f"expected a dict of tensors, not a {type(state_dict).__name__}")
    keys = _IncompatibleKeys([], [])
    problems: list[str] = []
    targets: dict[str, Tensor] = {}
    options: dict[str, Any] = {"assign_to_params_buffers": True} if assign else {}
    if not any(_has_own_loading(part) for part in module.modules()):
        options["deferred_targets"] = targets
    metadata = getattr(state_dict, "_metadata", None) or {}

    def visit(module: Module, state: dict[str, Any], prefix: str) -> None:
        module._load_from_state_dict(
            state, prefix, metadata.get(prefix[:-1], {}) | options, True, *keys, problems
        )
        for name, child in module._modules.items():
            if child is not None:
                inner = f"{prefix}{name}."
                visit(child, {key: value for key, value in state.items() if key.startswith(inner)}, inner)
        for hook in tuple(module._load_hooks):
            hook.function(module, keys)

    visit(module, dict(state_dict.items()), "")
    if strict:
        problems += [f"{key!r} is missing" for key in keys.missing_keys]
        problems += [f"{key!r} is not expected" for key in keys.unexpected_keys]
    if problems:
        raise _C.Error(f"cannot load the state dict: {'; '.join(problems)}")
    _copy_state(targets, state_dict)
    return keys


def _has_own_loading(module: Module) -> bool:
    """Returns whether a hook or an override takes part in loading this module's state."""
    has_hooks = bool(module._pre_load_hooks or module._load_hooks)
    return has_hooks or _overrides(module, "_load_from_state_dict") or _overrides(module, "set_extra_state")


def _overrides(module: Module, method: str) -> bool:
    """Returns whether the module's class, or the module itself, replaces one of Module's methods."""
    from ._module import Module  # That file imports this one.

    return getattr(type(module), method) is not getattr(Module, method) or method in vars(module)


def _copy_state(targets: dict[str, Tensor], state: Mapping[str, Any]) -> None:
    for key, target in targets.items():
        if is_lazy(target):
            target.materialize(tuple(state[key].shape))  # type: ignore[attr-defined]
    dense = {key: target for key, target in targets.items() if target.layout is _C.layout.strided}
    _C._copy_state_dict(dense, {key: state[key] for key in dense})
    for key in targets.keys() - dense.keys():
        targets[key].copy_(state[key].detach())
