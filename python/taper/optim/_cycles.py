"""The schedules that raise and lower the learning rate, and move the momentum the opposite way."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._C import _schedules
from ._scheduler import LRScheduler, _for_each_group, _Schedule, _state_of_callable


def _set_momentum(group: dict[str, Any], momentum: float) -> None:
    if "betas" in group:
        group["betas"] = (momentum, *group["betas"][1:])
    else:
        group["momentum"] = momentum


class OneCycleLR(LRScheduler):
    def __init__(
        self,
        optimizer: Any,
        max_lr: Any,
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: Any = 0.85,
        max_momentum: Any = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        if anneal_strategy not in ("cos", "linear"):
            raise ValueError(f"the strategy must be 'cos' or 'linear', not {anneal_strategy!r}")
        if last_epoch == -1:
            columns = [_for_each_group(optimizer, value) for value in (max_lr, base_momentum, max_momentum)]
            for group, peak, low, high in zip(optimizer.param_groups, *columns):
                start = peak / div_factor
                group.update(initial_lr=start, max_lr=peak, min_lr=start / final_div_factor)
                group.update(base_momentum=low, max_momentum=high)
        self.total_steps = total_steps or (epochs or 0) * (steps_per_epoch or 0)
        self.pct_start = pct_start
        self.cosine = anneal_strategy == "cos"
        self.cycle_momentum = cycle_momentum
        self.three_phase = three_phase
        self.peak = div_factor
        self.end = 1 / final_div_factor
        super().__init__(optimizer, last_epoch)

    def _cycle(self, peak: float, end: float) -> _Schedule:
        """Returns the cycle whose peak and end are these multiples of the initial rate."""
        return _schedules.one_cycle(
            self.total_steps, self.pct_start, peak, end, self.cosine, self.three_phase
        )

    def get_lr(self) -> list[float]:
        if self.cycle_momentum:
            for group in self.optimizer.param_groups:
                self._update_momentum(group)
        return [self._rate_of(group) for group in self.optimizer.param_groups]

    def _update_momentum(self, group: dict[str, Any]) -> None:
        """Lowers the momentum while the learning rate rises, and raises it again while the rate falls."""
        # A cycle from 1 up to 2 and back gives the position between the two momenta.
        height = self._cycle(2, 1)(self.last_epoch, 1) - 1
        momentum = group["max_momentum"] + height * (group["base_momentum"] - group["max_momentum"])
        _set_momentum(group, momentum)

    def _rate_of(self, group: dict[str, Any]) -> float:
        start = group["initial_lr"]
        if "max_lr" in group and start != 0:
            cycle = self._cycle(group["max_lr"] / start, group["min_lr"] / start)
        else:
            cycle = self._cycle(self.peak, self.end)
        return cycle(self.last_epoch, start)


class CyclicLR(LRScheduler):
    def __init__(
        self,
        optimizer: Any,
        base_lr: Any,
        max_lr: Any,
        step_size_up: int = 2000,
        step_size_down: int | None = None,
        mode: str = "triangular",
        gamma: float = 1.0,
        scale_fn: Callable[[float], float] | None = None,
        scale_mode: str = "cycle",
        cycle_momentum: bool = True,
        base_momentum: Any = 0.8,
        max_momentum: Any = 0.9,
        last_epoch: int = -1,
    ) -> None:
        if scale_fn is None:
            if mode not in ("triangular", "triangular2", "exp_range"):
                raise ValueError(f"the mode must be 'triangular', 'triangular2' or 'exp_range', not {mode!r}")
            scale_mode = "iterations" if mode == "exp_range" else "cycle"
        if cycle_momentum and not {"momentum", "betas"} & optimizer.defaults.keys():
            raise ValueError(
                f"{type(optimizer).__name__} has no momentum to cycle. Pass cycle_momentum=False"
            )
        base_lrs = _for_each_group(optimizer, base_lr)
        self.max_lrs = _for_each_group(optimizer, max_lr)
        self.total_size = float(step_size_up + (step_size_up if step_size_down is None else step_size_down))
        if self.total_size <= 0:
            raise ValueError(f"a cycle's length must be positive, not {self.total_size}")
        self.step_ratio = step_size_up / self.total_size
        self.mode = mode
        self.gamma = gamma
        self.scale_mode = scale_mode
        self._scale_fn_custom = scale_fn
        self.cycle_momentum = cycle_momentum
        self.base_momentums = _for_each_group(optimizer, base_momentum)
        self.max_momentums = _for_each_group(optimizer, max_momentum)
        if last_epoch == -1:
            for group, rate, low, high in zip(
                optimizer.param_groups, base_lrs, self.base_momentums, self.max_momentums
            ):
                group["lr"] = rate
                if cycle_momentum:
                    group.update(base_momentum=low, max_momentum=high)
        super().__init__(optimizer, last_epoch)
        self.base_lrs = base_lrs

    def scale_fn(self, x: float) -> float:
        """Returns the height of a cycle, or of a step if `scale_mode` is "iterations".

        Cycles count from 1.
        """
        if self._scale_fn_custom is not None:
            return self._scale_fn_custom(x)
        if self.mode == "exp_range":
            return self.gamma**x
        return 0.5 ** (x - 1) if self.mode == "triangular2" else 1.0

    def get_lr(self) -> list[float]:
        cycles, height = _schedules.place_in_triangle(self.last_epoch, self.total_size, self.step_ratio)
        height *= self.scale_fn(cycles + 1 if self.scale_mode == "cycle" else self.last_epoch)
        if self.cycle_momentum:
            for group, low, high in zip(self.optimizer.param_groups, self.base_momentums, self.max_momentums):
                _set_momentum(group, high - height * (high - low))
        return [low + height * (high - low) for low, high in zip(self.base_lrs, self.max_lrs)]

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"_scale_fn_custom": _state_of_callable(self._scale_fn_custom)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict | {"_scale_fn_custom": self._scale_fn_custom})
        if state := state_dict.get("_scale_fn_custom"):
            vars(self._scale_fn_custom).update(state)
