"""SGD, and the other optimizers beside Adam that treat each element by itself."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from .. import _C
from ._native import NativeOptimizer, options_among


class SGD(NativeOptimizer):
    """Stochastic gradient descent, with optional momentum."""

    _method = _C._optimizer_method("sgd")

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 0.001,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        super().__init__(params, options_among(locals()))


class ASGD(NativeOptimizer):
    """Stochastic gradient descent that keeps an average of the parameters, as its state "ax"."""

    _method = _C._optimizer_method("asgd")

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 0.01,
        lambd: float = 0.0001,
        alpha: float = 0.75,
        t0: float = 1000000.0,
        weight_decay: float = 0,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
    ) -> None:
        super().__init__(params, options_among(locals()))


class RMSprop(NativeOptimizer):
    """Divides the gradient by the root of a moving average of its square."""

    _method = _C._optimizer_method("rmsprop")

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 0.01,
        alpha: float = 0.99,
        eps: float = 1e-08,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(params, options_among(locals()))


class Adagrad(NativeOptimizer):
    """Divides the gradient by the root of the sum of its squares so far."""

    _method = _C._optimizer_method("adagrad")

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 0.01,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        super().__init__(params, options_among(locals()))

    def share_memory(self) -> None:
        """Creates the sums in shared memory, so that processes that train together add to the same ones."""
        for group in self.param_groups:
            start = group["initial_accumulator_value"]
            for param in group["params"]:
                state = self.state[param]
                if "sum" not in state:
                    state["step"] = _C._empty_state(self._method, "step", param).zero_()
                    state["sum"] = _C._empty_state(self._method, "sum", param).fill_(
                        complex(start, start) if param.is_complex() else start
                    )
                state["sum"].share_memory_()


class Adadelta(NativeOptimizer):
    """Scales the gradient by the size of recent steps over the size of recent gradients."""

    _method = _C._optimizer_method("adadelta")

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-06,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(params, options_among(locals()))


class Rprop(NativeOptimizer):
    """Moves each element by a step of its own, which grows while the gradient keeps its sign."""

    _method = _C._optimizer_method("rprop")

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 0.01,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-06, 50),
        *,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(params, options_among(locals()))
