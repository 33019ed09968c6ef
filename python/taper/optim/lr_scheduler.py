"""Learning rate schedules. Each sets its optimizer's rates when it is made, and then on each `step`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from .._C import _schedules

__all__ = [
    "ChainedScheduler",
    "ConstantLR",
    "CosineAnnealingLR",
    "CosineAnnealingWarmRestarts",
    "ExponentialLR",
    "LRScheduler",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "OneCycleLR",
    "PolynomialLR",
    "ReduceLROnPlateau",
    "SequentialLR",
    "StepLR",
]

_Schedule = Callable[[int, float], float]


def _for_each_group(optimizer: Any, value: Any) -> list[Any]:
    count = len(optimizer.param_groups)
    values = list(value) if isinstance(value, (list, tuple)) else [value] * count
    if len(values) != count:
        raise ValueError(f"there are {len(values)} values for {count} groups")
    return values


class LRScheduler:
    """The base class. A subclass defines `get_lr`, from `last_epoch` and `base_lrs`."""

    _NOT_SAVED = ("optimizer", "lr_lambdas", "_schedulers")

    def __init__(self, optimizer: Any, last_epoch: int = -1) -> None:
        self.optimizer, self.last_epoch = optimizer, last_epoch
        self.base_lrs = [group.setdefault("initial_lr", group["lr"]) for group in optimizer.param_groups]
        self.step()

    def get_lr(self) -> list[float]:
        raise NotImplementedError(f"{type(self).__name__} has no get_lr")

    def get_last_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def step(self) -> None:
        self.last_epoch += 1
        for group, rate in zip(self.optimizer.param_groups, self.get_lr()):
            group["lr"] = rate

    def state_dict(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name not in self._NOT_SAVED}
        if "_schedulers" in vars(self):
            state["_schedulers"] = [inner.state_dict() for inner in vars(self)["_schedulers"]]
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        vars(self).update({name: value for name, value in state_dict.items() if name not in self._NOT_SAVED})
        for inner, state in zip(vars(self).get("_schedulers", ()), state_dict.get("_schedulers", ())):
            inner.load_state_dict(state)


class _Closed(LRScheduler):
    """One of the library's schedules, whose arguments are the attributes that `_make` names."""

    _function: str
    _names: tuple[str, ...]

    def _make(self, optimizer: Any, last_epoch: int, **arguments: Any) -> None:
        vars(self).update(arguments, _names=tuple(arguments))
        LRScheduler.__init__(self, optimizer, last_epoch)

    def _schedule(self, group: int) -> _Schedule:
        return getattr(_schedules, self._function)(*(getattr(self, name) for name in self._names))

    def get_lr(self) -> list[float]:
        rates = enumerate(zip(self.base_lrs, self.get_last_lr()))
        return [_schedules.rate(self._schedule(i), self.last_epoch, base, now) for i, (base, now) in rates]


class StepLR(_Closed):
    _function = "step"

    def __init__(self, optimizer: Any, step_size: int, gamma: float = 0.1, last_epoch: int = -1) -> None:
        self._make(optimizer, last_epoch, step_size=step_size, gamma=gamma)


class MultiStepLR(_Closed):
    _function = "multi_step"

    def __init__(
        self, optimizer: Any, milestones: Sequence[int], gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self._make(optimizer, last_epoch, milestones=list(milestones), gamma=gamma)


class ExponentialLR(_Closed):
    _function = "exponential"

    def __init__(self, optimizer: Any, gamma: float, last_epoch: int = -1) -> None:
        self._make(optimizer, last_epoch, gamma=gamma)


class ConstantLR(_Closed):
    _function = "constant"

    def __init__(
        self, optimizer: Any, factor: float = 1 / 3, total_iters: int = 5, last_epoch: int = -1
    ) -> None:
        self._make(optimizer, last_epoch, factor=factor, total_iters=total_iters)


class LinearLR(_Closed):
    _function = "linear"

    def __init__(
        self,
        optimizer: Any,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        self._make(
            optimizer, last_epoch, start_factor=start_factor, end_factor=end_factor, total_iters=total_iters
        )


class PolynomialLR(_Closed):
    _function = "polynomial"

    def __init__(
        self, optimizer: Any, total_iters: int = 5, power: float = 1.0, last_epoch: int = -1
    ) -> None:
        self._make(optimizer, last_epoch, total_iters=total_iters, power=power)


class CosineAnnealingLR(_Closed):
    _function = "cosine_annealing"

    def __init__(self, optimizer: Any, T_max: float, eta_min: float = 0.0, last_epoch: int = -1) -> None:
        self._make(optimizer, last_epoch, T_max=T_max, eta_min=eta_min)


class _Absolute(_Closed):
    """It ignores what else has been done to the rates."""

    def get_lr(self) -> list[float]:
        return [self._schedule(i)(self.last_epoch, base) for i, base in enumerate(self.base_lrs)]


class CosineAnnealingWarmRestarts(_Absolute):
    _function = "cosine_annealing_warm_restarts"

    def __init__(
        self, optimizer: Any, T_0: int, T_mult: int = 1, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        self._make(optimizer, last_epoch, T_0=T_0, T_mult=T_mult, eta_min=eta_min)


class LambdaLR(_Absolute):
    def __init__(self, optimizer: Any, lr_lambda: Any, last_epoch: int = -1) -> None:
        self.lr_lambdas = _for_each_group(optimizer, lr_lambda)
        self._make(optimizer, last_epoch)

    def _schedule(self, group: int) -> _Schedule:
        return lambda step, base: base * self.lr_lambdas[group](step)


class OneCycleLR(_Absolute):
    _function = "one_cycle"

    def __init__(
        self,
        optimizer: Any,
        max_lr: Any,
        total_steps: int | None = None,
        epochs: int = 0,
        steps_per_epoch: int = 0,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: Any = 0.85,
        max_momentum: Any = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        *,
        last_epoch: int = -1,
    ) -> None:
        if anneal_strategy not in ("cos", "linear"):
            raise ValueError(f"the strategy must be 'cos' or 'linear', not {anneal_strategy!r}")
        columns = (_for_each_group(optimizer, value) for value in (max_lr, base_momentum, max_momentum))
        for group, peak, low, high in zip(optimizer.param_groups, *columns) if last_epoch == -1 else ():
            group.update(initial_lr=peak / div_factor, base_momentum=low, max_momentum=high)
        self.cycle_momentum = cycle_momentum
        steps = total_steps or epochs * steps_per_epoch
        self._make(
            optimizer,
            last_epoch,
            total_steps=steps,
            pct_start=pct_start,
            peak=div_factor,
            end=1 / final_div_factor,
            cosine=anneal_strategy == "cos",
        )

    def step(self) -> None:
        super().step()
        steps, start, _, _, cosine = (getattr(self, name) for name in self._names)
        for group in self.optimizer.param_groups if self.cycle_momentum else ():
            height = _schedules.one_cycle(steps, start, 2, 1, cosine)(self.last_epoch, 1) - 1
            momentum = group["max_momentum"] + height * (group["base_momentum"] - group["max_momentum"])
            group.update(
                {"betas": (momentum, group["betas"][1])} if "betas" in group else {"momentum": momentum}
            )


class SequentialLR(_Absolute):
    """Each scheduler starts from its own step 0, at its milestone."""

    def __init__(
        self, optimizer: Any, schedulers: Sequence[Any], milestones: Sequence[int], last_epoch: int = -1
    ) -> None:
        if not all(isinstance(scheduler, _Closed) for scheduler in schedulers):
            raise TypeError(
                "only this module's schedules by step can follow one another. Use LambdaLR for your own"
            )
        self._schedulers, self._milestones = list(schedulers), list(milestones)
        self._make(optimizer, last_epoch)

    def _schedule(self, group: int) -> _Schedule:
        return _schedules.sequential([inner._schedule(group) for inner in self._schedulers], self._milestones)


class ChainedScheduler(LRScheduler):
    def __init__(self, schedulers: Sequence[LRScheduler], optimizer: Any = None) -> None:
        self._schedulers, self.optimizer = list(schedulers), optimizer or schedulers[0].optimizer

    def step(self) -> None:
        for scheduler in self._schedulers:
            scheduler.step()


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
        self.optimizer, self.min_lrs, self.eps = optimizer, _for_each_group(optimizer, min_lr), eps
        self._rule = (mode == "max", factor, patience, threshold, threshold_mode == "rel", cooldown)
        self.best = math.inf if mode == "min" else -math.inf
        self.last_epoch = self.num_bad_epochs = self.cooldown_counter = 0

    def step(self, metrics: Any) -> None:  # type: ignore[override]
        self.last_epoch += 1
        factor, self.best, self.num_bad_epochs, self.cooldown_counter = _schedules.plateau(
            float(metrics), *self._rule, self.best, self.num_bad_epochs, self.cooldown_counter
        )
        for group, lowest in zip(self.optimizer.param_groups, self.min_lrs):
            if group["lr"] - (rate := max(group["lr"] * factor, lowest)) > self.eps:
                group["lr"] = rate
