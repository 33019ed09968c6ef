"""An optimizer whose state is shared out among ranks."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from .._C import _distributed as _core
from ..autograd import enable_grad
from ..optim import Optimizer
from ._groups import own
from ._objects import gather_object

__all__ = ["ZeroRedundancyOptimizer"]


def _joined(parts: list[dict[str, Any]]) -> dict[str, Any]:
    """The whole state dict, from each rank's part."""
    return parts[0] | {"state": dict(sorted(item for part in parts for item in part["state"].items()))}


class ZeroRedundancyOptimizer(Optimizer):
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
        self.process_group = own(process_group)
        self.optim = optimizer_class(params, **defaults)
        self._whole: dict[str, Any] | None = None
        self._share()

    def _share(self) -> None:
        self.defaults, self.state, self.param_groups = (
            self.optim.defaults,
            self.optim.state,
            self.optim.param_groups,
        )

    def _params(self) -> list[list[Any]]:
        return [group["params"] for group in self.param_groups]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optim.add_param_group(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else enable_grad()(closure)()
        self._whole = None
        _core.sharded_step(self._params(), self.process_group, self.optim.step)
        return loss

    def consolidate_state_dict(self, to: int = 0) -> None:
        """Gathers the whole state on the group's member `to`. Every rank must call it.

        `state_dict()` then works on that member until the next step.
        """
        parts: list[Any] = [None] * self.process_group.size()
        gather_object(self.optim.state_dict(), parts, group=self.process_group, group_dst=to)
        self._whole = _joined(parts) if self.process_group.rank() == to else None

    def state_dict(self) -> dict[str, Any]:
        """Returns the state dict of a plain `optimizer_class`, which any number of ranks can load."""
        if self._whole is None:
            raise RuntimeError(
                "this rank has only a part of the state. Call consolidate_state_dict() on all ranks "
                "first, or save the optimizer with taper.distributed.checkpoint.save()"
            )
        return self._whole

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes the whole state, and keeps this rank's share."""
        places = (place for group in state_dict["param_groups"] for place in group["params"])
        owners = dict(zip(places, _core.owners_of(self._params(), self.process_group.size())))
        kept = {
            place: state
            for place, state in state_dict["state"].items()
            if owners.get(place) == self.process_group.rank()
        }
        self.optim.load_state_dict(state_dict | {"state": kept})
        self._whole = None
        self._share()
