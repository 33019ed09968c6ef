"""The limited-memory BFGS method."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from .. import _C
from .._C import Tensor
from ._native import NativeOptimizer, options_among
from .optimizer import Optimizer


class LBFGS(NativeOptimizer):
    """Takes one group of parameters. A step runs up to `max_iter` iterations, and needs a closure."""

    _method = _C._optimizer_method("lbfgs")

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-07,
        tolerance_change: float = 1e-09,
        history_size: int = 100,
        line_search_fn: str | None = None,
    ) -> None:
        if max_eval is None:
            max_eval = max_iter * 5 // 4
        super().__init__(params, options_among(locals()))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.param_groups:
            raise ValueError("LBFGS treats all parameters as one vector, so it takes only one group")
        super().add_param_group(param_group)

    def _for_native(self, group: dict[str, Any]) -> dict[str, Any]:
        search = group["line_search_fn"]
        if search not in (None, "strong_wolfe"):
            raise ValueError(f"line_search_fn must be None or 'strong_wolfe', not {search!r}")
        return group | {"strong_wolfe": search is not None}

    def _copy_state_value(self, key: str, value: Any, param: Tensor) -> Any:
        """The state belongs to all the parameters together, so it does not have the shape of one."""
        is_real_view = param.is_complex() and hasattr(value, "__dlpack__")
        return Optimizer._copy_state_value(self, key, value, param.real if is_real_view else param)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """`closure` clears the gradients, computes them anew, and returns the loss.

        The first loss is returned.
        """
        if closure is None:
            raise TypeError("LBFGS evaluates the loss several times in a step, so its step() needs a closure")
        losses: list[Any] = []

        def evaluate() -> float:
            loss = closure()
            if loss is None:
                raise TypeError("the closure of LBFGS must return the loss")
            if not losses:
                losses.append(loss)
            return float(loss)

        (group,) = self.param_groups
        _C._step_lbfgs(self._for_native(group), self.state[group["params"][0]], evaluate)
        return losses[0]
