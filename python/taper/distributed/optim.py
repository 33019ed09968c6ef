"""An optimizer whose state is sharded across the ranks."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from .._optional import distributed as _core
from ..autograd import enable_grad
from ..optim import Optimizer
from ._groups import require_group
from ._objects import gather_object
from .algorithms import Join, Joinable, JoinHook

__all__ = ["ZeroRedundancyOptimizer"]


def _merge_state_dicts(parts: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns the whole state dict, given each rank's part of it."""
    entries = [entry for part in parts for entry in part["state"].items()]
    return parts[0] | {"state": dict(sorted(entries))}


class _StepHook(JoinHook):
    """A rank without data still owns a share of the parameters, and must go on updating that share."""

    def __init__(self, optimizer: ZeroRedundancyOptimizer) -> None:
        self._optimizer = optimizer

    def main_hook(self) -> None:
        self._optimizer.step()


class ZeroRedundancyOptimizer(Optimizer, Joinable):
    """An optimizer whose state is divided among the ranks.

    Each rank keeps the state of a share of the parameters, updates that share, and sends the new values to
    the other ranks. `optimizer_class` must treat each parameter by itself, and skip one that has no
    gradient.
    """

    def __init__(
        self,
        params: Iterable[Any],
        optimizer_class: Callable[..., Optimizer],
        process_group: Any = None,
        **defaults: Any,
    ) -> None:
        self.process_group = require_group(process_group)
        self.optim = optimizer_class(params, **defaults)
        self._consolidated: dict[str, Any] | None = None
        self._mirror_inner_optimizer()

    def _mirror_inner_optimizer(self) -> None:
        self.defaults = self.optim.defaults
        self.state = self.optim.state
        self.param_groups = self.optim.param_groups

    def _params(self) -> list[list[Any]]:
        return [group["params"] for group in self.param_groups]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optim.add_param_group(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else enable_grad()(closure)()
        self._consolidated = None
        Join.notify_join_context(self)
        _core.sharded_step(self._params(), self.process_group, self.optim.step)
        return loss

    def join_hook(self, **kwargs: Any) -> JoinHook:
        return _StepHook(self)

    @property
    def join_device(self) -> Any:
        return "cpu"

    @property
    def join_process_group(self) -> Any:
        return self.process_group

    def consolidate_state_dict(self, to: int = 0) -> None:
        """Gathers the whole state on the group's member `to`. Every rank must call it.

        `state_dict()` then works on that member until the next step.
        """
        parts: list[Any] = [None] * self.process_group.size()
        gather_object(self.optim.state_dict(), parts, group=self.process_group, group_dst=to)
        self._consolidated = _merge_state_dicts(parts) if self.process_group.rank() == to else None

    def state_dict(self) -> dict[str, Any]:
        """Returns the state dict of a plain `optimizer_class`, which any number of ranks can load."""
        if self._consolidated is None:
            raise RuntimeError(
                "this rank has only a part of the state. Call consolidate_state_dict() on all ranks "
                "first, or save the optimizer with taper.distributed.checkpoint.save()"
            )
        return self._consolidated

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes the whole state, and keeps this rank's share."""
        indices = (index for group in state_dict["param_groups"] for index in group["params"])
        owners = dict(zip(indices, _core.owners_of(self._params(), self.process_group.size())))
        kept = {
            index: state
            for index, state in state_dict["state"].items()
            if owners.get(index) == self.process_group.rank()
        }
        self.optim.load_state_dict(state_dict | {"state": kept})
        self._consolidated = None
        self._mirror_inner_optimizer()
