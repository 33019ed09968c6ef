"""`LRScheduler`, the base class of the learning rate schedules."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

# Takes an epoch and the base learning rate, and returns the learning rate of that epoch.
_Schedule = Callable[[int, float], float]


def _for_each_group(optimizer: Any, value: Any) -> list[Any]:
    """Returns one value for each parameter group, given such a list or one value for all groups."""
    count = len(optimizer.param_groups)
    values = list(value) if isinstance(value, (list, tuple)) else [value] * count
    if len(values) != count:
        raise ValueError(f"there are {len(values)} values for {count} groups")
    return values


def _state_of_callable(function: Any) -> dict[str, Any] | None:
    """A state dict keeps the attributes of a callable object, and nothing of a function."""
    if function is None or isinstance(function, (types.FunctionType, types.MethodType)):
        return None
    return dict(getattr(function, "__dict__", {}))


class LRScheduler:
    """The base class. A subclass defines `get_lr`, from `last_epoch` and `base_lrs`."""

    _is_initial = False  # Whether this is the step that the constructor takes.
    _get_lr_called_within_step = False
    _step_count = 0

    def __init__(self, optimizer: Any, last_epoch: int = -1) -> None:
        if last_epoch != -1 and not all("initial_lr" in group for group in optimizer.param_groups):
            raise KeyError(
                "to resume at `last_epoch`, each group needs its 'initial_lr'. Load the optimizer first"
            )
        self.optimizer = optimizer
        self.last_epoch = last_epoch
        self.base_lrs = [group.setdefault("initial_lr", group["lr"]) for group in optimizer.param_groups]
        self._initial_step()

    def _initial_step(self) -> None:
        self._step_count = 0
        self._is_initial = True
        try:
            self.step()
        finally:
            self._is_initial = False

    def get_lr(self) -> list[float]:
        raise NotImplementedError(f"{type(self).__name__} has no get_lr")

    def _rates(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def get_last_lr(self) -> list[float]:
        return vars(self).get("_last_lr") or self._rates()

    def step(self, epoch: Any = None) -> None:
        self._step_count += 1
        self._update_lr(epoch)

    def _update_lr(self, epoch: Any = None) -> None:
        """Advances to the next epoch, or jumps to the given epoch, and sets the optimizer's rates."""
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        compute = self.get_lr if epoch is None else getattr(self, "_get_closed_form_lr", self.get_lr)
        self._get_lr_called_within_step = True
        try:
            rates = compute()
        finally:
            self._get_lr_called_within_step = False
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate
        self._last_lr = self._rates()

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "optimizer"}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        vars(self).pop("_last_lr", None)
        vars(self).update(state_dict)
