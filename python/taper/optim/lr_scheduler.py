"""Learning rate schedules. Each sets its optimizer's rates when it is made, and then on each `step`."""

from __future__ import annotations

import bisect
import collections
import math
from collections.abc import Sequence
from typing import Any

from .._C import _schedules
from ._cycles import CyclicLR, OneCycleLR
from ._scheduler import LRScheduler, _for_each_group, _Schedule, _state_of_callable

__all__ = [
    "ChainedScheduler",
    "ConstantLR",
    "CosineAnnealingLR",
    "CosineAnnealingWarmRestarts",
    "CyclicLR",
    "ExponentialLR",
    "LRScheduler",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "MultiplicativeLR",
    "OneCycleLR",
    "PolynomialLR",
    "ReduceLROnPlateau",
    "SequentialLR",
    "StepLR",
]

_LRScheduler = LRScheduler


class _Chainable(LRScheduler):
    """A schedule that is computed in C++.

    Each step scales the present rates, so it keeps any change that another scheduler has made to them.
    """

    _steps_on_resuming = False  # Whether the constructor's step changes the rates when `last_epoch` is given.

    def _schedule(self) -> _Schedule:
        raise NotImplementedError

    def get_lr(self) -> list[float]:
        if self._is_initial and self.last_epoch > 0 and not self._steps_on_resuming:
            return self._rates()
        return [self._next_rate(base, current) for base, current in zip(self.base_lrs, self._rates())]

    def _next_rate(self, base: float, current: float) -> float:
        return _schedules.rate(self._schedule(), self.last_epoch, base, current)

    def _get_closed_form_lr(self) -> list[float]:
        return [self._schedule()(self.last_epoch, base) for base in self.base_lrs]


class StepLR(_Chainable):
    _steps_on_resuming = True

    def __init__(self, optimizer: Any, step_size: int, gamma: float = 0.1, last_epoch: int = -1) -> None:
        self.step_size = step_size
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def _schedule(self) -> _Schedule:
        return _schedules.step(self.step_size, self.gamma)


class MultiStepLR(_Chainable):
    _steps_on_resuming = True

    def __init__(
        self, optimizer: Any, milestones: Sequence[int], gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self.milestones = list(milestones)
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def _schedule(self) -> _Schedule:
        # A state dict from PyTorch holds the milestones as a Counter.
        return _schedules.multi_step(list(collections.Counter(self.milestones).elements()), self.gamma)


class ExponentialLR(_Chainable):
    def __init__(self, optimizer: Any, gamma: float, last_epoch: int = -1) -> None:
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def _schedule(self) -> _Schedule:
        return _schedules.exponential(self.gamma)

    def _next_rate(self, base: float, current: float) -> float:
        # Inside a ChainedScheduler that begins a SequentialLR, PyTorch's scheduler also decays at epoch 0.
        is_repeated_start = self.last_epoch == 0 and not self._is_initial
        return current * self.gamma if is_repeated_start else super()._next_rate(base, current)


class ConstantLR(_Chainable):
    _steps_on_resuming = True

    def __init__(
        self, optimizer: Any, factor: float = 1 / 3, total_iters: int = 5, last_epoch: int = -1
    ) -> None:
        self.factor = factor
        self.total_iters = total_iters
        super().__init__(optimizer, last_epoch)

    def _schedule(self) -> _Schedule:
        return _schedules.constant(self.factor, self.total_iters)


class LinearLR(_Chainable):
    def __init__(
        self,
        optimizer: Any,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        self.start_factor = start_factor
        self.end_factor = end_factor
        self.total_iters = total_iters
        super().__init__(optimizer, last_epoch)

    def _schedule(self) -> _Schedule:
        return _schedules.linear(self.start_factor, self.end_factor, self.total_iters)


class PolynomialLR(_Chainable):
    def __init__(
        self, optimizer: Any, total_iters: int = 5, power: float = 1.0, last_epoch: int = -1
    ) -> None:
        self.total_iters = total_iters
        self.power = power
        super().__init__(optimizer, last_epoch)

    def _schedule(self) -> _Schedule:
        return _schedules.polynomial(self.total_iters, self.power)


class CosineAnnealingLR(_Chainable):
    def __init__(self, optimizer: Any, T_max: float, eta_min: float = 0.0, last_epoch: int = -1) -> None:
        self.T_max = T_max
        self.eta_min = eta_min
        super().__init__(optimizer, last_epoch)

    def _schedule(self) -> _Schedule:
        return _schedules.cosine_annealing(self.T_max, self.eta_min)

    def _next_rate(self, base: float, current: float) -> float:
        """Scales the distance between the rate and `eta_min`, rather than the rate itself."""
        height = _schedules.cosine_annealing(self.T_max, 0)
        floor = self.eta_min
        return floor + _schedules.rate(height, self.last_epoch, base - floor, current - floor)


class CosineAnnealingWarmRestarts(LRScheduler):
    """`step` may be given an epoch with a fraction."""

    _fraction = 0.0

    def __init__(
        self, optimizer: Any, T_0: int, T_mult: int = 1, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        if min(T_0, T_mult) < 1:
            raise ValueError(f"T_0 and T_mult must be at least 1, not {T_0} and {T_mult}")
        self.T_0 = T_0
        self.T_mult = T_mult
        self.eta_min = eta_min
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return [_schedules.along_cosine(base, self.eta_min, self.T_cur / self.T_i) for base in self.base_lrs]

    def _update_lr(self, epoch: Any = None) -> None:
        epoch = self.last_epoch + 1 + self._fraction if epoch is None else epoch
        if epoch < 0:
            raise ValueError(f"the epoch must not be negative, but is {epoch}")
        whole = math.floor(epoch)
        self._fraction = epoch - whole
        since_restart, self.T_i = _schedules.place_in_cycle(whole, self.T_0, self.T_mult)
        self.T_cur = since_restart + self._fraction
        super()._update_lr(whole)


class LambdaLR(LRScheduler):
    """The state dict keeps the attributes of a callable object, and nothing of a function."""

    def __init__(self, optimizer: Any, lr_lambda: Any, last_epoch: int = -1) -> None:
        self.lr_lambdas = _for_each_group(optimizer, lr_lambda)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return [base * factor(self.last_epoch) for base, factor in zip(self.base_lrs, self.lr_lambdas)]

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"lr_lambdas": [_state_of_callable(f) for f in self.lr_lambdas]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict | {"lr_lambdas": self.lr_lambdas})
        for function, state in zip(self.lr_lambdas, state_dict.get("lr_lambdas", ())):
            if state:
                vars(function).update(state)


class MultiplicativeLR(LambdaLR):
    """Multiplies the present rates by what `lr_lambda` gives for each epoch."""

    def get_lr(self) -> list[float]:
        if self._is_initial:
            return self._rates()
        return [rate * factor(self.last_epoch) for rate, factor in zip(self._rates(), self.lr_lambdas)]


class _Combined(LRScheduler):
    """The base of the schedulers that are made of other schedulers."""

    def __init__(self, optimizer: Any, schedulers: Sequence[LRScheduler]) -> None:
        if any(isinstance(scheduler, ReduceLROnPlateau) for scheduler in schedulers):
            raise ValueError("ReduceLROnPlateau needs a metric at each step, so it cannot be combined")
        if not schedulers or any(scheduler.optimizer is not optimizer for scheduler in schedulers):
            raise ValueError("there must be at least one scheduler, and all must have the same optimizer")
        self.optimizer = optimizer
        self._schedulers = list(schedulers)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"_schedulers": [inner.state_dict() for inner in self._schedulers]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict | {"_schedulers": self._schedulers})
        for inner, state in zip(self._schedulers, state_dict["_schedulers"]):
            inner.load_state_dict(state)


class SequentialLR(_Combined):
    """Each scheduler starts from its own step 0, at its milestone."""

    def __init__(
        self, optimizer: Any, schedulers: Sequence[Any], milestones: Sequence[int], last_epoch: int = -1
    ) -> None:
        super().__init__(optimizer, schedulers)
        self._milestones = list(milestones)
        if len(schedulers) != len(milestones) + 1 or sorted(milestones) != self._milestones:
            raise ValueError("there must be one more scheduler than milestones, which must be in order")
        self._update_lr(last_epoch + 1)

    def _update_lr(self, epoch: Any = None) -> None:
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        passed = bisect.bisect_right(self._milestones, self.last_epoch)
        inner = self._schedulers[passed]
        own_epoch = self.last_epoch - (self._milestones[passed - 1] if passed else 0)
        if self.last_epoch == 0:
            for group in self.optimizer.param_groups:
                group["lr"] = group["initial_lr"]
            _rewind(inner)
            inner._initial_step()
        elif own_epoch == 0 or epoch is not None:
            inner._update_lr(own_epoch)
        else:
            inner.last_epoch = own_epoch - 1
            inner.step()
        self._last_lr = self._rates()


def _rewind(scheduler: LRScheduler) -> None:
    """Returns a scheduler, and any schedulers inside it, to the state before the first step."""
    scheduler.last_epoch = -1
    if isinstance(scheduler, _Combined):
        for inner in scheduler._schedulers:
            _rewind(inner)


class ChainedScheduler(_Combined):
    def __init__(self, schedulers: Sequence[LRScheduler], optimizer: Any = None) -> None:
        super().__init__(optimizer or (schedulers[0].optimizer if schedulers else None), schedulers)

    def step(self) -> None:  # type: ignore[override]
        for scheduler in self._schedulers:
            scheduler.step()
        self._last_lr = self._rates()


class ReduceLROnPlateau(LRScheduler):
    def __init__(
        self,
        optimizer: Any,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: Any = 0,
        eps: float = 1e-8,
    ) -> None:
        if mode not in ("min", "max") or threshold_mode not in ("rel", "abs") or factor >= 1:
            raise ValueError(
                "the mode must be 'min' or 'max', the threshold mode 'rel' or 'abs', and the factor below 1"
            )
        self.optimizer = optimizer
        self.min_lrs = _for_each_group(optimizer, min_lr)
        self.eps = eps
        self.mode = mode
        self.threshold = threshold
        self.threshold_mode = threshold_mode
        self.factor = factor
        self.patience = patience
        self.cooldown = cooldown
        self.last_epoch = 0
        self._reset()

    def _reset(self) -> None:
        self.best = math.inf if self.mode == "min" else -math.inf
        self.num_bad_epochs = self.cooldown_counter = 0

    @property
    def in_cooldown(self) -> bool:
        return self.cooldown_counter > 0

    def _is_better(self, a: float, best: float) -> bool:
        return _schedules.is_better(a, best, self.mode == "max", self.threshold, self.threshold_mode == "rel")

    def _reduce_lr(self, epoch: int) -> None:
        for group, lowest in zip(self.optimizer.param_groups, self.min_lrs, strict=True):
            rate = max(group["lr"] * self.factor, lowest)
            if group["lr"] - rate > self.eps:
                group["lr"] = rate

    def step(self, metrics: Any, epoch: int | None = None) -> None:  # type: ignore[override]
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        is_better = bool(self._is_better(float(metrics), self.best))
        if is_better:
            self.best = float(metrics)
        is_due, self.num_bad_epochs, self.cooldown_counter = _schedules.count_epoch(
            is_better, self.patience, self.cooldown, self.num_bad_epochs, self.cooldown_counter
        )
        if is_due:
            self._reduce_lr(self.last_epoch)
        self._last_lr = self._rates()
