"""Averages of a model's weights over training: stochastic weight averaging, and exponential moving
averages.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from .. import _C
from .._C import Tensor, _schedules
from .._creation import tensor
from ..autograd import no_grad
from ..nn import Module
from ..nn.modules.batchnorm import _BatchNorm
from ..ops import aten
from ._scheduler import LRScheduler, _for_each_group

__all__ = [
    "SWALR",
    "AveragedModel",
    "get_ema_avg_fn",
    "get_ema_multi_avg_fn",
    "get_swa_avg_fn",
    "get_swa_multi_avg_fn",
    "update_bn",
]

# Each takes the averages, the model's present tensors, and the number of models in the averages so far. The
# first returns a new average, and the second updates a list of them in place.
_AverageOne = Callable[[Tensor, Tensor, Any], Tensor]
_AverageMany = Callable[[Sequence[Tensor], Sequence[Tensor], Any], None]


class _Averager:
    """An exponential moving average, or without a decay a plain one.

    It is a class so that it can be pickled.
    """

    def __init__(self, decay: float | None = None) -> None:
        if decay is not None and not 0 <= decay <= 1:
            raise ValueError(f"the decay must be from 0 to 1, not {decay}")
        self.decay = decay

    def update_all(self, averages: Sequence[Tensor], tensors: Sequence[Tensor], count: Any) -> None:
        weight = 1 / (float(count) + 1) if self.decay is None else 1 - self.decay
        _C._update_averages(list(averages), list(tensors), weight)

    def updated(self, average: Tensor, present: Tensor, count: Any) -> Tensor:
        result = average.detach().clone()
        self.update_all([result], [present], count)
        return result


def get_ema_multi_avg_fn(decay: float = 0.999) -> _AverageMany:
    return _Averager(decay).update_all


def get_swa_multi_avg_fn() -> _AverageMany:
    return _Averager().update_all


def get_ema_avg_fn(decay: float = 0.999) -> _AverageOne:
    return _Averager(decay).updated


def get_swa_avg_fn() -> _AverageOne:
    return _Averager().updated


class AveragedModel(Module):
    """A copy of a module or a program, in `module`, whose weights are an average of the original's."""

    module: Any
    n_averaged: Tensor

    def __init__(
        self,
        model: Any,
        device: Any = None,
        avg_fn: _AverageOne | None = None,
        multi_avg_fn: _AverageMany | None = None,
        use_buffers: bool = False,
    ) -> None:
        super().__init__()
        if avg_fn is not None and multi_avg_fn is not None:
            raise ValueError("pass avg_fn or multi_avg_fn, but not both")
        self.module = copy.deepcopy(model)
        if device is not None:
            self.module.to(device)
        self.register_buffer("n_averaged", tensor(0, _C.dtype.int64, device))
        self.avg_fn = avg_fn
        self.multi_avg_fn = multi_avg_fn
        self.use_buffers = use_buffers

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    @no_grad()
    def update_parameters(self, model: Any) -> None:
        """Adds the model's present weights to the average.

        Buffers are copied, unless `use_buffers` is set.
        """
        module, count = self.module, self.n_averaged
        averaged = _paired(module.parameters(), model.parameters())
        copied = _paired(module.buffers(), model.buffers())
        if self.use_buffers:
            averaged, copied = averaged + copied, []
        if count.item() == 0:
            copied += averaged
        elif self.avg_fn is not None:
            for own, present in averaged:
                own.copy_(self.avg_fn(own.detach(), present.detach(), count.to(own.device)))
        elif averaged:
            update = self.multi_avg_fn or get_swa_multi_avg_fn()
            update([own for own, _ in averaged], [present for _, present in averaged], count)
        for own, present in copied:
            own.copy_(present)
        count.add_(1)


def _paired(averages: Iterable[Tensor], tensors: Iterable[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """Pairs each average with the model's tensor, on the average's device and in its dtype."""
    own, present = list(averages), list(tensors)
    if len(own) != len(present):
        raise ValueError(f"the model has {len(present)} tensors where its average has {len(own)}")
    to_like = aten.to.other
    return [(average, to_like(t, average)) for average, t in zip(own, present)]


@no_grad()
def update_bn(loader: Iterable[Any], model: Any, device: Any = None) -> None:
    """Recomputes the running statistics of a model's batch norms, as plain averages over a loader's
    batches.
    """
    momenta = {norm: norm.momentum for norm in model.modules() if isinstance(norm, _BatchNorm)}
    if not momenta:
        return
    was_training = model.training
    model.train()
    try:
        for norm in momenta:
            norm.reset_running_stats()
            norm.momentum = None
        for batch in loader:
            inputs = batch[0] if isinstance(batch, (list, tuple)) else batch
            model(inputs if device is None else inputs.to(device))
    finally:
        for norm, momentum in momenta.items():
            norm.momentum = momentum
        model.train(was_training)


class SWALR(LRScheduler):
    """Moves each rate to `swa_lr` over `anneal_epochs` epochs, and then keeps it there."""

    def __init__(
        self,
        optimizer: Any,
        swa_lr: Any,
        anneal_epochs: int = 10,
        anneal_strategy: str = "cos",
        last_epoch: int = -1,
    ) -> None:
        if anneal_strategy not in ("cos", "linear"):
            raise ValueError(f"the strategy must be 'cos' or 'linear', not {anneal_strategy!r}")
        if not isinstance(anneal_epochs, int) or anneal_epochs < 0:
            raise ValueError(f"anneal_epochs must be an integer that is not negative, not {anneal_epochs!r}")
        for group, rate in zip(optimizer.param_groups, _for_each_group(optimizer, swa_lr)):
            group["swa_lr"] = rate
        self._anneal_strategy = anneal_strategy
        self.anneal_epochs = anneal_epochs
        super().__init__(optimizer, last_epoch)

    def _distance_left(self, step: int) -> float:
        """Returns the share of the way to `swa_lr` that is left after a step."""
        progress = min(max(step / self.anneal_epochs, 0), 1) if self.anneal_epochs else 1
        return _schedules.along_cosine(1, 0, progress) if self._anneal_strategy == "cos" else 1 - progress

    def get_lr(self) -> list[float]:
        # The start is the present rate, which another scheduler may have set since this one was made.
        before = self._distance_left(self._step_count - 2)
        kept = self._distance_left(self._step_count - 1) / before if before else 0
        return [g["swa_lr"] + kept * (g["lr"] - g["swa_lr"]) for g in self.optimizer.param_groups]
