"""Optimizers, with PyTorch's arguments and state dicts. A step is one pass over each group's parameters."""

from __future__ import annotations

import collections
import copy
from collections.abc import Callable, Iterable
from typing import Any

from .. import _C, _support
from .._C import Tensor
from .._creation import tensor
from ..autograd import enable_grad
from . import lr_scheduler

__all__ = ["SGD", "Adam", "AdamW", "Optimizer", "lr_scheduler"]


class Optimizer:
    """The base class. A subclass defines `step`."""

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
        params = [item[1] if isinstance(item, tuple) else item for item in given]
        if not all(isinstance(p, Tensor) and p.is_leaf for p in params):
            raise ValueError("each parameter must be a tensor that is a leaf")
        existing = (p for group in self.param_groups for p in group["params"])
        if not set(params).isdisjoint(existing):
            raise ValueError("a parameter is in more than one group")
        param_group.update(self.defaults | param_group, params=list(dict.fromkeys(params)))
        self._check(param_group)
        self.param_groups.append(param_group)

    def _check(self, group: dict[str, Any]) -> None:
        """Refuses options that are out of range."""

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no step")

    def zero_grad(self, set_to_none: bool = True) -> None:
        for group in self.param_groups:
            _support.zero_grad(group["params"], set_to_none)

    def state_dict(self) -> dict[str, Any]:
        params = [p for group in self.param_groups for p in group["params"]]
        indices = {p: i for i, p in enumerate(params)}
        state = {i: self.state[p] for p, i in indices.items() if self.state.get(p)}
        groups = []
        for group in self.param_groups:
            groups.append(group | {"params": [indices[p] for p in group["params"]]})
        return {"state": state, "param_groups": groups}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copies the state in, or on any mismatch changes nothing."""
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
            self._check(saved)
        self.__setstate__({"state": collections.defaultdict(dict, state), "param_groups": groups})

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


class _Fused(Optimizer):
    """An optimizer whose step runs in C++."""

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else enable_grad()(closure)()
        for group in self.param_groups:
            _C._step_group(group, self.state, isinstance(self, Adam))
        return loss

    def _check(self, group: dict[str, Any]) -> None:
        try:
            _C._check_options(group)
        except _C.Error as error:
            raise ValueError(error) from None

    def _copy_state_value(self, key: str, value: Any, param: Tensor) -> Any:
        if value is None:
            return None
        if key == "step":
            return tensor(value, _C.dtype.float32, "cpu")
        if tuple(value.shape) != param.shape:
            raise ValueError(f"{key} has shape {tuple(value.shape)}, but its parameter has {param.shape}")
        return _C.functions["aten::empty_like"](param).copy_(tensor(value))


class SGD(_Fused):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        super().__init__(
            params,
            dict(
                lr=lr,
                momentum=momentum,
                dampening=dampening,
                weight_decay=weight_decay,
                nesterov=nesterov,
                maximize=maximize,
            ),
        )


class Adam(_Fused):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
    ) -> None:
        super().__init__(
            params,
            dict(
                lr=lr,
                betas=betas,
                eps=eps,
                weight_decay=weight_decay,
                amsgrad=amsgrad,
                maximize=maximize,
                decoupled_weight_decay=decoupled_weight_decay,
            ),
        )


class AdamW(Adam):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(
            params, lr, betas, eps, weight_decay, amsgrad, decoupled_weight_decay=True, **options
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:
            group["decoupled_weight_decay"] = True
