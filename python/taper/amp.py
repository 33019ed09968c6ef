"""Training in mixed precision: `autocast`, `GradScaler`, and decorators for custom autograd functions."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from . import _C
from ._autocast import DEVICE_TYPES, autocast, get_autocast_dtype, is_autocast_enabled
from ._C import Tensor
from ._optional import gpu_count
from .ops import aten

__all__ = ["GradScaler", "autocast", "custom_bwd", "custom_fwd", "is_autocast_available"]


def is_autocast_available(device_type: str) -> bool:
    return device_type in DEVICE_TYPES


@dataclasses.dataclass
class _Unscaled:
    """What has happened to one optimizer since the last `update`."""

    is_finite: bool
    has_gradients: bool
    has_stepped: bool = False


def _check_factors(growth_factor: float, backoff_factor: float) -> None:
    if not growth_factor > 1:
        raise ValueError(f"growth_factor must be above 1, not {growth_factor}")
    if not 0 < backoff_factor < 1:
        raise ValueError(f"backoff_factor must be between 0 and 1, not {backoff_factor}")


def _as_float32(value: float) -> Tensor:
    return aten.full((), value, dtype=_C.dtype.float32, device="cpu")


class GradScaler:
    """Multiplies the loss, so that small float16 gradients do not round to zero.

    Call `scale(loss).backward()`, `step(optimizer)` and `update()`. A step whose gradients overflowed is
    skipped, and the scale shrinks. As in PyTorch, a scaler for a kind of GPU that is absent is disabled.
    """

    def __init__(
        self,
        device: str = "cuda",
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        kind = str(device).partition(":")[0]
        if enabled and kind != "cpu" and not (is_autocast_available(kind) and gpu_count(kind)):
            warnings.warn(
                f"there is no {kind} device, so the GradScaler is disabled. GradScaler('cpu') needs none",
                stacklevel=2,
            )
            enabled = False
        if enabled:
            _check_factors(growth_factor, backoff_factor)
        self._enabled = enabled
        # A tensor, so that a compiled step does not depend on the scale's value.
        self._scale = _as_float32(init_scale)
        self._growth_factor = growth_factor
        self._backoff_factor = backoff_factor
        self._growth_interval = growth_interval
        self._growth_tracker = 0
        self._has_scaled = False
        self._optimizers: dict[int, _Unscaled] = {}

    def scale(self, outputs: Any) -> Any:
        if not self._enabled:
            return outputs
        self._has_scaled = True
        if isinstance(outputs, Tensor):
            return outputs * self._scale.to(outputs.device)
        if not isinstance(outputs, Iterable) or isinstance(outputs, str):
            raise ValueError(f"scale takes a tensor or several, not a {type(outputs).__name__}")
        scaled = map(self.scale, outputs)
        return type(outputs)(scaled) if isinstance(outputs, (list, tuple)) else scaled

    def unscale_(self, optimizer: Any) -> None:
        """Divides the optimizer's gradients by the scale, so that they can be clipped before `step`."""
        if not self._enabled:
            return
        if not self._has_scaled:
            raise _C.Error("the gradients are not scaled. Call scaler.scale(loss).backward() first")
        if id(optimizer) in self._optimizers:
            raise _C.Error(
                "unscale_() or step() has already unscaled this optimizer's gradients. Call update()"
            )
        parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        if any(gradient.dtype is _C.dtype.float16 for gradient in gradients):
            raise ValueError(
                "float16 gradients would round to zero when unscaled. Keep the parameters in float32, and "
                "run the model under autocast"
            )
        is_finite = _C._unscale_gradients(gradients, self.get_scale())
        self._optimizers[id(optimizer)] = _Unscaled(is_finite, bool(gradients))

    def step(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._enabled:
            return optimizer.step(*args, **kwargs)
        if "closure" in kwargs or any(map(callable, args)):
            raise _C.Error("a closure's gradients would not be unscaled, so a GradScaler takes no closure")
        if id(optimizer) not in self._optimizers:
            self.unscale_(optimizer)
        state = self._optimizers[id(optimizer)]
        if state.has_stepped:
            raise _C.Error("step() has already been called for this optimizer. Call update() first")
        if not state.has_gradients:
            raise _C.Error("none of the optimizer's parameters has a gradient. Call backward() first")
        state.has_stepped = True
        return optimizer.step(*args, **kwargs) if state.is_finite else None

    def update(self, new_scale: float | Tensor | None = None) -> None:
        if not self._enabled:
            return
        if new_scale is None:
            if not self._optimizers:
                raise _C.Error("no gradients were checked for overflow. Call step(optimizer) before update()")
            new_scale, self._growth_tracker = _C._update_loss_scale(
                not all(state.is_finite for state in self._optimizers.values()),
                self.get_scale(),
                self._growth_factor,
                self._backoff_factor,
                self._growth_interval,
                self._growth_tracker,
            )
        self._scale = _as_float32(float(new_scale))
        self._optimizers.clear()

    def is_enabled(self) -> bool:
        return self._enabled

    def get_scale(self) -> float:
        return float(self._scale) if self._enabled else 1.0

    def get_growth_factor(self) -> float:
        return self._growth_factor

    def set_growth_factor(self, new_factor: float) -> None:
        self._growth_factor = new_factor

    def get_backoff_factor(self) -> float:
        return self._backoff_factor

    def set_backoff_factor(self, new_factor: float) -> None:
        self._backoff_factor = new_factor

    def get_growth_interval(self) -> int:
        return self._growth_interval

    def set_growth_interval(self, new_interval: int) -> None:
        self._growth_interval = new_interval

    def state_dict(self) -> dict[str, Any]:
        if not self._enabled:
            return {}
        return {
            "scale": self.get_scale(),
            "growth_factor": self._growth_factor,
            "backoff_factor": self._backoff_factor,
            "growth_interval": self._growth_interval,
            "_growth_tracker": self._growth_tracker,
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if not self._enabled:
            return
        missing = sorted(self.state_dict().keys() - state_dict.keys())
        if missing:
            raise _C.Error(
                f"the state lacks {', '.join(missing)}. A disabled GradScaler saves an empty state"
            )
        self._scale = _as_float32(float(state_dict["scale"]))
        self._growth_factor = state_dict["growth_factor"]
        self._backoff_factor = state_dict["backoff_factor"]
        self._growth_interval = state_dict["growth_interval"]
        self._growth_tracker = state_dict["_growth_tracker"]


def _cast(value: Any, device_type: str, dtype: _C.dtype) -> Any:
    """Casts the tensors that autocast would, in nested lists, tuples and dicts."""
    if isinstance(value, Tensor):
        is_eligible = value.is_floating_point() and value.dtype is not _C.dtype.float64
        return value.to(dtype) if is_eligible and value.device.type == device_type else value
    if isinstance(value, dict):
        return {key: _cast(item, device_type, dtype) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_cast(item, device_type, dtype) for item in value)
    return value


def custom_fwd(
    fwd: Callable[..., Any] | None = None, *, device_type: str, cast_inputs: _C.dtype | None = None
) -> Any:
    """Decorates the `forward` of an `autograd.Function`, and records the autocast state for `custom_bwd`.

    With `cast_inputs`, under autocast the inputs are cast to that dtype, and `forward` runs without autocast.
    """
    if fwd is None:
        return functools.partial(custom_fwd, device_type=device_type, cast_inputs=cast_inputs)

    @functools.wraps(fwd)
    def forward(ctx: Any, *args: Any, **kwargs: Any) -> Any:
        is_enabled = is_autocast_enabled(device_type)
        ctx._autocast_state = get_autocast_dtype(device_type), is_enabled and cast_inputs is None
        if cast_inputs is None or not is_enabled:
            return fwd(ctx, *args, **kwargs)
        args, kwargs = _cast((args, kwargs), device_type, cast_inputs)
        with autocast(device_type, enabled=False):
            return fwd(ctx, *args, **kwargs)

    return forward


def custom_bwd(bwd: Callable[..., Any] | None = None, *, device_type: str) -> Any:
    """Decorates the `backward` of an `autograd.Function`, which then runs with its `forward`'s autocast."""
    if bwd is None:
        return functools.partial(custom_bwd, device_type=device_type)

    @functools.wraps(bwd)
    def backward(ctx: Any, *args: Any, **kwargs: Any) -> Any:
        with autocast(device_type, *ctx._autocast_state):
            return bwd(ctx, *args, **kwargs)

    return backward
