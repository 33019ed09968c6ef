"""The base of the optimizers whose step runs in C++."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

from .. import _C
from .._C import Tensor
from .._creation import tensor
from ..autograd import enable_grad
from .optimizer import Optimizer


def options_among(arguments: dict[str, Any]) -> dict[str, Any]:
    """Returns the defaults of an optimizer's groups, given the `locals()` of its constructor."""
    return {name: value for name, value in arguments.items() if name not in ("self", "params", "__class__")}


def _without_lazy_parameters(group: dict[str, Any]) -> dict[str, Any]:
    """A lazy layer's parameter holds no tensor for C++ until the layer's first call."""
    return group | {"params": [p for p in group["params"] if not hasattr(p, "materialize")]}


class NativeOptimizer(Optimizer):
    """`foreach`, `fused` and `capturable` choose among PyTorch's ways to compute the same step. Taper has one
    way, so the groups only keep them.
    """

    _method: ClassVar[int]
    _has_lazy_parameters = False  # Whether a parameter had no shape yet when its group was added.

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else enable_grad()(closure)()
        for group in self.param_groups:
            ready = _without_lazy_parameters(group) if self._has_lazy_parameters else group
            _C._step_group(self._for_native(ready), self.state, self._method)
        return loss

    def _for_native(self, group: dict[str, Any]) -> dict[str, Any]:
        """Returns the group with its options as C++ names them."""
        return group

    def _check(self, group: dict[str, Any]) -> None:
        if group.get("differentiable"):
            raise NotImplementedError(
                "autograd does not record the step of an optimizer. To differentiate through training, "
                "write the update in tensor operations, and call the model with taper.func.functional_call"
            )
        ready = _without_lazy_parameters(group)
        self._has_lazy_parameters |= len(ready["params"]) < len(group["params"])
        try:
            _C._check_group(self._for_native(ready), self._method)
        except _C.Error as error:
            raise ValueError(error) from None

    def _copy_state_value(self, key: str, value: Any, param: Tensor) -> Any:
        if not (hasattr(value, "__dlpack__") or (key == "step" and value is not None)):
            return super()._copy_state_value(key, value, param)
        own, saved = _C._empty_state(self._method, key, param), tensor(value)
        if saved.shape != own.shape and key != "step":
            raise ValueError(
                f"{key} has shape {tuple(saved.shape)}, but its parameter needs {tuple(own.shape)}"
            )
        return own.copy_(saved.reshape(own.shape))
