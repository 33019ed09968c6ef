"""Weight normalization as a forward pre-hook. `parametrizations.weight_norm` is the newer form."""

from __future__ import annotations

from typing import Any

from ..._C import Tensor
from ...ops import aten
from .._module import Module
from ..parameter import Parameter
from ._recomputed import parameter_to_replace, remove_hook

__all__ = ["WeightNorm", "remove_weight_norm", "weight_norm"]


class WeightNorm:
    """The hook. It computes the weight from its magnitudes `NAME_g` and its directions `NAME_v`."""

    def __init__(self, name: str, dim: int | None) -> None:
        self.name = name
        self.dim = -1 if dim is None else dim

    @staticmethod
    def apply(module: Module, name: str, dim: int | None) -> WeightNorm:
        hook = WeightNorm(name, dim)
        weight = parameter_to_replace(module, name).detach()
        magnitudes = aten.norm_except_dim(weight, 2, hook.dim)
        delattr(module, name)
        module.register_parameter(f"{name}_g", Parameter(magnitudes))
        module.register_parameter(f"{name}_v", Parameter(weight))
        hook(module, ())
        module.register_forward_pre_hook(hook)
        return hook

    def compute_weight(self, module: Module) -> Tensor:
        return aten._weight_norm(
            getattr(module, f"{self.name}_v"), getattr(module, f"{self.name}_g"), self.dim
        )

    def __call__(self, module: Module, inputs: Any) -> None:
        setattr(module, self.name, self.compute_weight(module))

    def remove(self, module: Module) -> None:
        weight = Parameter(self.compute_weight(module))
        for suffix in ("", "_g", "_v"):
            delattr(module, self.name + suffix)
        module.register_parameter(self.name, weight)


def weight_norm(module: Module, name: str = "weight", dim: int | None = 0) -> Any:
    WeightNorm.apply(module, name, dim)
    return module


def remove_weight_norm(module: Module, name: str = "weight") -> Any:
    return remove_hook(module, WeightNorm, name)
