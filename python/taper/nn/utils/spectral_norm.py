"""Spectral normalization as a forward pre-hook. `parametrizations.spectral_norm` is the newer form."""

from __future__ import annotations

from typing import Any

from ... import _C
from ..._C import Tensor
from .. import functional as F
from .._checks import ArgumentError
from .._module import Module
from ..parameter import Parameter
from ._recomputed import parameter_to_replace, remove_hook

__all__ = ["SpectralNorm", "remove_spectral_norm", "spectral_norm"]


def _output_dim(module: Module, dim: int | None) -> int:
    """Returns `dim`, or else the dimension of the layer's weight that counts its outputs."""
    if dim is not None:
        return dim
    return 1 if getattr(module, "transposed", False) else 0


def _checked_iterations(count: int) -> int:
    if count <= 0:
        raise ArgumentError(f"n_power_iterations must be positive, not {count}")
    return count


def _random_vectors(weight: Tensor, dim: int, eps: float) -> list[Tensor]:
    """Returns first guesses of the left and the right singular vector."""
    sizes = weight.size(dim), weight.numel() // weight.size(dim)
    return [F.normalize(weight.new_empty(size).normal_(), dim=0, eps=eps) for size in sizes]


class SpectralNorm:
    """The hook. It divides `NAME_orig` by its largest singular value, whose vectors are `NAME_u` and
    `NAME_v`.
    """

    def __init__(
        self, name: str = "weight", n_power_iterations: int = 1, dim: int = 0, eps: float = 1e-12
    ) -> None:
        self.name = name
        self.n_power_iterations = _checked_iterations(n_power_iterations)
        self.dim = dim
        self.eps = eps

    @staticmethod
    def apply(module: Module, name: str, n_power_iterations: int, dim: int, eps: float) -> SpectralNorm:
        hook = SpectralNorm(name, n_power_iterations, dim, eps)
        weight = parameter_to_replace(module, name)
        u, v = _random_vectors(weight, dim, eps)
        delattr(module, name)
        module.register_parameter(f"{name}_orig", weight)
        module.register_buffer(f"{name}_u", u)
        module.register_buffer(f"{name}_v", v)
        # Until the first call, this shares the parameter's memory, so that an initializer can be given it.
        setattr(module, name, weight.detach())
        module.register_forward_pre_hook(hook)
        return hook

    def compute_weight(self, module: Module, do_power_iteration: bool) -> Tensor:
        weight, u, v = (getattr(module, self.name + suffix) for suffix in ("_orig", "_u", "_v"))
        if do_power_iteration:
            _C._nn.power_iteration(weight, self.dim, u, v, self.n_power_iterations, self.eps, True)
        return _C._nn.spectrally_normalized(weight, self.dim, u, v)

    def __call__(self, module: Module, inputs: Any) -> None:
        setattr(module, self.name, self.compute_weight(module, module.training))

    def remove(self, module: Module) -> None:
        weight = Parameter(self.compute_weight(module, False))
        for suffix in ("", "_orig", "_u", "_v"):
            delattr(module, self.name + suffix)
        module.register_parameter(self.name, weight)


def spectral_norm(
    module: Module,
    name: str = "weight",
    n_power_iterations: int = 1,
    eps: float = 1e-12,
    dim: int | None = None,
) -> Any:
    SpectralNorm.apply(module, name, n_power_iterations, _output_dim(module, dim), eps)
    return module


def remove_spectral_norm(module: Module, name: str = "weight") -> Any:
    return remove_hook(module, SpectralNorm, name)
