"""Parametrizations that keep a weight orthogonal, or normalize it."""

from __future__ import annotations

from typing import Any

from ... import _C
from ..._C import Tensor
from ...ops import aten
from .. import functional as F
from .._checks import ArgumentError, choice
from .._module import Module
from .parametrize import register_parametrization
from .spectral_norm import _checked_iterations, _output_dim, _random_vectors

__all__ = ["orthogonal", "spectral_norm", "weight_norm"]

_WARM_UP_ITERATIONS = 15  # So that the first estimate of a spectral norm is already close.


def _tensor_of(module: Module, name: str) -> Tensor:
    tensor = getattr(module, name, None)
    if not isinstance(tensor, Tensor):
        raise ArgumentError(f"{type(module).__name__} has no parameter or buffer {name!r}")
    return tensor


class _Orthogonal(Module):
    """With trivialization, the result is the orthogonal buffer `base` times what the map gives."""

    def __init__(self, weight: Tensor, orthogonal_map: str, use_trivialization: bool) -> None:
        super().__init__()
        self.shape = weight.shape
        self.orthogonal_map = orthogonal_map
        if use_trivialization:
            self.register_buffer("base", None)

    def _tall(self, matrix: Tensor) -> Tensor:
        """Transposes a matrix, if the weight is wider than it is tall."""
        return matrix.mT if self.shape[-2] < self.shape[-1] else matrix

    def forward(self, X: Tensor) -> Tensor:
        columns = _C._nn.orthonormal_columns(self._tall(X), self.orthogonal_map)
        return self._tall(self.base @ columns if hasattr(self, "base") else columns)

    def right_inverse(self, Q: Tensor) -> Tensor:
        if Q.shape != self.shape:
            raise ArgumentError(f"expected a tensor of shape {list(self.shape)}, not {list(Q.shape)}")
        if hasattr(self, "base"):
            self.base = _C._nn.completed_basis(self._tall(Q))
            # Every map turns this into the first columns of the identity.
            coordinates = aten.zeros_like(Q)
            coordinates.diagonal(0, -2, -1).fill_(-1)
            return coordinates
        if self.orthogonal_map != "householder":
            raise NotImplementedError(
                f"assigning through {self.orthogonal_map} needs use_trivialization=True"
            )
        return self._tall(_C._nn.householder_coordinates(self._tall(Q)))


def orthogonal(
    module: Module,
    name: str = "weight",
    orthogonal_map: str | None = None,
    *,
    use_trivialization: bool = True,
) -> Any:
    weight = _tensor_of(module, name)
    if weight.ndim < 2:
        raise ArgumentError(f"expected a matrix or a batch of matrices, not the shape {list(weight.shape)}")
    if orthogonal_map is None:
        is_square = weight.size(-2) == weight.size(-1)
        orthogonal_map = "matrix_exp" if is_square or weight.is_complex() else "householder"
    choice("orthogonal_map", orthogonal_map, "matrix_exp", "cayley", "householder")
    if orthogonal_map == "householder" and weight.is_complex():
        raise ArgumentError("a complex weight needs the map 'matrix_exp' or 'cayley'")
    return register_parametrization(
        module, name, _Orthogonal(weight, orthogonal_map, use_trivialization), unsafe=True
    )


class _WeightNorm(Module):
    def __init__(self, dim: int | None = 0) -> None:
        super().__init__()
        self.dim = -1 if dim is None else dim

    def forward(self, weight_g: Tensor, weight_v: Tensor) -> Tensor:
        return aten._weight_norm(weight_v, weight_g, self.dim)

    def right_inverse(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        return aten.norm_except_dim(weight, 2, self.dim), weight


class _RenameOldWeightNorm:
    """A hook that lets a state dict from `nn.utils.weight_norm` load into the newer form."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self, module: Module, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        old_keys = [f"{prefix}{self.name}_{part}" for part in "gv"]
        if all(key in state_dict for key in old_keys):
            for i, key in enumerate(old_keys):
                state_dict[f"{prefix}parametrizations.{self.name}.original{i}"] = state_dict.pop(key)


def weight_norm(module: Module, name: str = "weight", dim: int | None = 0) -> Any:
    register_parametrization(module, name, _WeightNorm(dim), unsafe=True)
    module.register_load_state_dict_pre_hook(_RenameOldWeightNorm(name))
    return module


class _SpectralNorm(Module):
    def __init__(self, weight: Tensor, n_power_iterations: int = 1, dim: int = 0, eps: float = 1e-12) -> None:
        super().__init__()
        self.n_power_iterations = _checked_iterations(n_power_iterations)
        self.dim = dim
        self.eps = eps
        if weight.ndim > 1:
            for name, vector in zip(("_u", "_v"), _random_vectors(weight, dim, eps)):
                self.register_buffer(name, vector)
            self._iterate(weight, _WARM_UP_ITERATIONS)

    def _iterate(self, weight: Tensor, count: int) -> None:
        _C._nn.power_iteration(weight, self.dim, self._u, self._v, count, self.eps, False)

    def forward(self, weight: Tensor) -> Tensor:
        if weight.ndim == 1:
            return F.normalize(weight, dim=0, eps=self.eps)
        if self.training:
            self._iterate(weight, self.n_power_iterations)
        return _C._nn.spectrally_normalized(weight, self.dim, self._u, self._v)

    def right_inverse(self, value: Tensor) -> Tensor:
        return value


def spectral_norm(
    module: Module,
    name: str = "weight",
    n_power_iterations: int = 1,
    eps: float = 1e-12,
    dim: int | None = None,
) -> Any:
    norm = _SpectralNorm(_tensor_of(module, name), n_power_iterations, _output_dim(module, dim), eps)
    return register_parametrization(module, name, norm)
