"""The base of the exponential families, whose entropy and divergence follow from one function."""

from __future__ import annotations

from typing import Any

from .._C import Tensor
from .._transforms import grad
from .distribution import Distribution
from .utils import _sum_rightmost

__all__ = ["ExponentialFamily"]


class ExponentialFamily(Distribution):
    """A density exp(dot(eta, t(x)) - A(eta) + k(x)).

    A subclass gives eta as `_natural_params`, A as `_log_normalizer`, and the mean of k(x) as
    `_mean_carrier_measure`. The gradient of A is the mean of t(x).
    """

    @property
    def _natural_params(self) -> tuple[Tensor, ...]:
        raise self._missing("_natural_params")

    def _log_normalizer(self, *natural_params: Any) -> Tensor:
        raise self._missing("_log_normalizer")

    @property
    def _mean_carrier_measure(self) -> Any:
        raise self._missing("_mean_carrier_measure")

    def _mean_statistics(self) -> tuple[Tensor, ...]:
        return tuple(grad(lambda natural: self._log_normalizer(*natural).sum())(self._natural_params))

    def _mean_exponent(self, other: ExponentialFamily) -> Tensor:
        """Returns the mean, under this distribution, of the log-density of `other` less k(x)."""
        natural = other._natural_params
        total = -other._log_normalizer(*natural)
        for eta, mean in zip(natural, self._mean_statistics(), strict=True):
            total = total + _sum_rightmost(eta * mean, mean.ndim - len(self.batch_shape))
        return total

    def entropy(self) -> Tensor:
        return -self._mean_carrier_measure - self._mean_exponent(self)
