"""The optimizers whose steps treat a parameter as a matrix."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from .. import _C
from ._native import NativeOptimizer, options_among


class Adafactor(NativeOptimizer):
    """Keeps the average squares of a matrix's rows and columns, in place of one for each element."""

    _method = _C._optimizer_method("adafactor")

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 0.01,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 0.001),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, options_among(locals()))

    def _for_native(self, group: dict[str, Any]) -> dict[str, Any]:
        smallest_denominator, smallest_size = group["eps"]
        return group | {"eps.0": smallest_denominator, "eps.1": smallest_size}


class Muon(NativeOptimizer):
    """Momentum that is made nearly orthogonal before each step. Every parameter must be a matrix."""

    _method = _C._optimizer_method("muon")

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 0.001,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-07,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
    ) -> None:
        super().__init__(params, options_among(locals()))

    def _for_native(self, group: dict[str, Any]) -> dict[str, Any]:
        scaling = group["adjust_lr_fn"]
        if scaling not in (None, "original", "match_rms_adamw"):
            raise ValueError(f"adjust_lr_fn must be None, 'original' or 'match_rms_adamw', not {scaling!r}")
        return group | {"match_rms_adamw": scaling == "match_rms_adamw"}
