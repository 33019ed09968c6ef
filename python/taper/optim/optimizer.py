"""`Optimizer`, the base class of all optimizers, and its hooks."""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .. import _support
from .._C import Tensor
from .._creation import tensor
from ..nn._hooks import Hook

__all__ = ["Optimizer", "register_optimizer_step_post_hook", "register_optimizer_step_pre_hook"]

# The names that annotations in optimizers for PyTorch use.
ParamsT = Iterable[Any]
StateDict = dict[str, Any]

# The hooks that run around the step of every optimizer.
_global_pre_hooks: list[Hook] = []
_global_post_hooks: list[Hook] = []


class _Required:
    def __repr__(self) -> str:
        return "<required parameter>"


# The default of an option for which each group must have a value.
required = _Required()


class Optimizer:
    """The base class. A subclass defines `step`."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if _global_pre_hooks or _global_post_hooks:
            _wrap_step(cls)

    def __init__(self, params: Iterable[Any], defaults: dict[str, Any]) -> None:
        if isinstance(params, Tensor):
            raise TypeError("the optimizer takes an iterable of tensors, not one tensor")
        self.defaults = defaults
        self.state: dict[Tensor, dict[str, Any]] = collections.defaultdict(dict)
        self.param_groups: list[dict[str, Any]] = []
        groups = list(params)
        if not groups:
            raise ValueError("the optimizer was given no parameters")
        if not isinstance(groups[0], dict):
            groups = [{"params": groups}]
        for group in groups:
            self.add_param_group(group)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        given = param_group["params"]
        if isinstance(given, set):
            raise TypeError("a set's order differs between runs, and so would the state dict. Pass a list")
        if isinstance(given, Tensor):
            given = [given]
        # An item may be a pair of a name and a parameter, from named_parameters().
        items = [item if isinstance(item, tuple) else (None, item) for item in given]
        params = [param for _, param in items]
        if not all(isinstance(p, Tensor) and p.is_leaf for p in params):
            raise ValueError("each parameter must be a tensor that is a leaf")
        existing = (p for group in self.param_groups for p in group["params"])
        if not set(params).isdisjoint(existing):
            raise ValueError("a parameter is in more than one group")
        names = {param: name for name, param in items}
        param_group.update(self.defaults | param_group, params=list(names))
        if names and None not in names.values():
            param_group["param_names"] = list(names.values())
        for name, value in param_group.items():
            if value is required:
                raise ValueError(f"a group of parameters needs a value for {name!r}")
        self._check(param_group)
        self.param_groups.append(param_group)

    def _check(self, group: dict[str, Any]) -> None:
        """Refuses options that are out of range."""

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no step")

    def zero_grad(self, set_to_none: bool = True) -> None:
        for group in self.param_groups:
            _support.zero_grad(group["params"], set_to_none)

    def _hooks_of(self, kind: str) -> list[Hook]:
        return vars(self).setdefault("_hooks", {}).setdefault(kind, [])

    def register_step_pre_hook(self, hook: Callable[..., Any]) -> Hook:
        _wrap_step(type(self))
        return Hook(self._hooks_of("step_pre"), hook)

    def register_step_post_hook(self, hook: Callable[..., Any]) -> Hook:
        _wrap_step(type(self))
        return Hook(self._hooks_of("step_post"), hook)

    def register_state_dict_pre_hook(self, hook: Callable[..., Any], prepend: bool = False) -> Hook:
        return Hook(self._hooks_of("save_pre"), hook, prepend)

    def register_state_dict_post_hook(self, hook: Callable[..., Any], prepend: bool = False) -> Hook:
        return Hook(self._hooks_of("save_post"), hook, prepend)

    def register_load_state_dict_pre_hook(self, hook: Callable[..., Any], prepend: bool = False) -> Hook:
        return Hook(self._hooks_of("load_pre"), hook, prepend)

    def register_load_state_dict_post_hook(self, hook: Callable[..., Any], prepend: bool = False) -> Hook:
        return Hook(self._hooks_of("load_post"), hook, prepend)

    def _notify(self, kind: str) -> None:
        for hook in tuple(self._hooks_of(kind)):
            hook.function(self)

    def _through_hooks(self, kind: str, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Lets each hook change or replace a state dict."""
        for hook in tuple(self._hooks_of(kind)):
            result = hook.function(self, state_dict)
            state_dict = state_dict if result is None else result
        return state_dict

    def state_dict(self) -> dict[str, Any]:
        self._notify("save_pre")
        params = [p for group in self.param_groups for p in group["params"]]
        indices = {p: i for i, p in enumerate(params)}
        state = {i: self.state[p] for p, i in indices.items() if self.state.get(p)}
        groups = []
        for group in self.param_groups:
            groups.append(group | {"params": [indices[p] for p in group["params"]]})
        return self._through_hooks("save_post", {"state": state, "param_groups": groups})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copies the state in, or on any mismatch changes nothing."""
        state_dict = self._through_hooks("load_pre", dict(state_dict))
        groups = copy.deepcopy(state_dict["param_groups"])
        saved_sizes = [len(group["params"]) for group in groups]
        own_sizes = [len(group["params"]) for group in self.param_groups]
        if saved_sizes != own_sizes:
            raise ValueError(
                f"the state has groups of {saved_sizes} parameters, and the optimizer of {own_sizes}"
            )
        state = {}
        for saved, own in zip(groups, self.param_groups):
            for index, param in zip(saved["params"], own["params"]):
                saved_state = state_dict["state"].get(index, {})
                state[param] = {
                    key: self._copy_state_value(key, value, param) for key, value in saved_state.items()
                }
            saved.update(self.defaults | saved, params=own["params"])
            if "param_names" in own:
                saved.setdefault("param_names", own["param_names"])
            self._check(saved)
        self.__setstate__({"state": collections.defaultdict(dict, state), "param_groups": groups})
        self._notify("load_post")

    def __repr__(self) -> str:
        lines = [f"{type(self).__name__} ("]
        for i, group in enumerate(self.param_groups):
            lines.append(f"Parameter Group {i}")
            lines += [f"    {name}: {group[name]}" for name in sorted(group) if name != "params"]
        return "\n".join([*lines, ")"])

    def __getstate__(self) -> dict[str, Any]:
        """As in PyTorch, a copy or a pickle has no hooks."""
        return {name: value for name, value in vars(self).items() if name != "_hooks"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A subclass overrides it to bring a loaded state up to date."""
        vars(self).update(state)

    def _copy_state_value(self, key: str, value: Any, param: Tensor) -> Any:
        """Copies one entry of a loaded state. A tensor other than `step` follows its parameter's dtype and
        device.
        """
        if type(value) in (list, tuple):
            return type(value)(self._copy_state_value(key, item, param) for item in value)
        if type(value) is dict:
            return {name: self._copy_state_value(name, item, param) for name, item in value.items()}
        if not hasattr(value, "__dlpack__"):
            return copy.deepcopy(value)
        if key == "step":
            return tensor(value)
        return tensor(value, param.dtype if param.is_floating_point() else None, param.device)


def _wrap_step(cls: type[Optimizer]) -> None:
    """Makes the `step` of a class run hooks.

    It is left alone until a hook exists, so that steps stay quick.
    """
    if getattr(vars(cls).get("step"), "_runs_hooks", False):
        return
    plain = cls.step

    @functools.wraps(plain)
    def step(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if type(self) is not cls:  # The hooks belong around the step of the subclass.
            return plain(self, *args, **kwargs)
        # As in PyTorch, the arguments that a hook sees begin with the optimizer.
        args = (self, *args)
        for hook in (*_global_pre_hooks, *self._hooks_of("step_pre")):
            result = hook.function(self, args, kwargs)
            if result is not None:
                if not (isinstance(result, tuple) and len(result) == 2):
                    raise RuntimeError(
                        f"a step's pre-hook must return None or (args, kwargs), not {result!r}"
                    )
                args, kwargs = result
        loss = plain(*args, **kwargs)
        for hook in (*self._hooks_of("step_post"), *_global_post_hooks):
            hook.function(self, args, kwargs)
        return loss

    step._runs_hooks = True  # type: ignore[attr-defined]
    cls.step = step  # type: ignore[method-assign]


def _wrap_all_steps(cls: type[Optimizer]) -> None:
    for subclass in cls.__subclasses__():
        _wrap_all_steps(subclass)
    _wrap_step(cls)


def register_optimizer_step_pre_hook(hook: Callable[..., Any]) -> Hook:
    _wrap_all_steps(Optimizer)
    return Hook(_global_pre_hooks, hook)


def register_optimizer_step_post_hook(hook: Callable[..., Any]) -> Hook:
    _wrap_all_steps(Optimizer)
    return Hook(_global_post_hooks, hook)


@contextlib.contextmanager
def swap_in_optimizer_params_and_state(
    optimizer: Optimizer, swapin_parameters: dict[str, Tensor], swapin_optim_state: StateDict
) -> Iterator[None]:
    """Inside the block, the optimizer trains other parameters, with other state and options.

    A step writes to the given tensors. The optimizer's own parameters and state return at the end.
    """
    if not optimizer.state:
        raise RuntimeError("the optimizer has no state to swap out yet. Take a step first")
    saved_groups = swapin_optim_state["param_groups"]
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    if [len(group["params"]) for group in saved_groups] != sizes or len(swapin_parameters) != sum(sizes):
        raise RuntimeError(
            f"the parameters and the state must fit the optimizer's groups of {sizes} parameters"
        )
    remaining = iter(swapin_parameters.values())
    state: dict[Tensor, dict[str, Any]] = collections.defaultdict(dict)
    own_state = optimizer.state
    own_groups = [dict(group) for group in optimizer.param_groups]
    try:
        for group, saved in zip(optimizer.param_groups, saved_groups):
            group.update(saved, params=[next(remaining) for _ in saved["params"]])
            for index, param in zip(saved["params"], group["params"]):
                state[param] = dict(swapin_optim_state["state"].get(index, {}))
        optimizer.state = state
        yield
    finally:
        optimizer.state = own_state
        for group, own in zip(optimizer.param_groups, own_groups):
            group.clear()
            group.update(own)
