"""The distributions of a positive number."""

from __future__ import annotations

import math
from typing import Any, ClassVar

from .._C import Tensor, _is_transforming
from ..ops import aten
from . import constraints
from ._combined import _TransformedFamily
from ._location_scale import Cauchy, Normal
from .distribution import Distribution, _Shape
from .exp_family import ExponentialFamily
from .transforms import AbsTransform, AffineTransform, ExpTransform, PowerTransform, Transform
from .utils import _kernels, _limits_of, _log_beta, broadcast_all, euler_constant


def _positive(*names: str) -> dict[str, constraints.Constraint]:
    return dict.fromkeys(names, constraints.positive)


def _above_zero(sample: Tensor) -> Tensor:
    """Raises a sample that has underflowed to the smallest normal number. Its gradient stays as it is."""
    plain = sample.detach()
    raised = plain.clamp(min=_limits_of(sample.dtype).tiny)
    has_gradient = sample.requires_grad or _is_transforming()
    return raised + (sample - plain).nan_to_num() if has_gradient else raised


class Exponential(ExponentialFamily):
    arg_constraints: ClassVar[Any] = _positive("rate")
    support = constraints.nonnegative
    has_rsample = True
    _batched = ("rate",)
    _mean_carrier_measure = 0

    def __init__(self, rate: Any, validate_args: bool | None = None) -> None:
        (self.rate,) = broadcast_all(rate)
        super().__init__(self.rate.shape, (), validate_args)

    @property
    def mean(self) -> Tensor:
        return 1 / self.rate

    @property
    def mode(self) -> Tensor:
        return aten.zeros_like(self.rate)

    @property
    def stddev(self) -> Tensor:
        return self.mean

    @property
    def variance(self) -> Tensor:
        return self.mean.square()

    def rsample(self, sample_shape: _Shape = ()) -> Tensor:
        return self.rate.new_empty(self._extended_shape(sample_shape)).exponential_() / self.rate

    def log_prob(self, value: Tensor) -> Tensor:
        return self.rate.log() - self.rate * self._checked(value)

    def cdf(self, value: Tensor) -> Tensor:
        return -(-self.rate * self._checked(value)).expm1()

    def icdf(self, value: Tensor) -> Tensor:
        return -(-value).log1p() / self.rate

    def entropy(self) -> Tensor:
        return 1 - self.rate.log()

    @property
    def _natural_params(self) -> tuple[Tensor, ...]:
        return (-self.rate,)

    def _log_normalizer(self, *natural_params: Tensor) -> Tensor:
        return -(-natural_params[0]).log()


class Gamma(ExponentialFamily):
    arg_constraints: ClassVar[Any] = _positive("concentration", "rate")
    support = constraints.nonnegative
    has_rsample = True
    _batched = ("concentration", "rate")
    _mean_carrier_measure = 0

    def __init__(self, concentration: Any, rate: Any, validate_args: bool | None = None) -> None:
        self.concentration, self.rate = broadcast_all(concentration, rate)
        super().__init__(self.rate.shape, (), validate_args)

    @property
    def mean(self) -> Tensor:
        return self.concentration / self.rate

    @property
    def mode(self) -> Tensor:
        return (self.concentration - 1).clamp(min=0) / self.rate

    @property
    def variance(self) -> Tensor:
        return self.mean / self.rate

    def rsample(self, sample_shape: _Shape = ()) -> Tensor:
        return _above_zero(
            aten._standard_gamma(self.concentration.expand(self._extended_shape(sample_shape))) / self.rate
        )

    def log_prob(self, value: Tensor) -> Tensor:
        if isinstance(value, (int, float)):
            value = self.rate.new_full((), value)
        return _kernels.gamma_log_prob(self._checked(value), self.concentration, self.rate)

    def cdf(self, value: Tensor) -> Tensor:
        return self.concentration.igamma(self.rate * self._checked(value))

    def entropy(self) -> Tensor:
        shape = self.concentration
        return shape + shape.lgamma() + (1 - shape) * shape.digamma() - self.rate.log()

    @property
    def _natural_params(self) -> tuple[Tensor, ...]:
        return (self.concentration - 1, -self.rate)

    def _log_normalizer(self, *natural_params: Tensor) -> Tensor:
        power, slope = natural_params
        return (power + 1).lgamma() - (power + 1) * (-slope).log()


class Chi2(Gamma):
    arg_constraints: ClassVar[Any] = _positive("df")

    def __init__(self, df: Any, validate_args: bool | None = None) -> None:
        super().__init__(df * 0.5, 0.5, validate_args)

    @property
    def df(self) -> Tensor:
        return self.concentration * 2


class InverseGamma(_TransformedFamily):
    arg_constraints: ClassVar[Any] = _positive("concentration", "rate")
    support = constraints.positive
    _batched = ("concentration", "rate")

    def __init__(self, concentration: Any, rate: Any, validate_args: bool | None = None) -> None:
        self.concentration, self.rate = broadcast_all(concentration, rate)
        super().__init__(self.rate.shape, validate_args)

    def _base(self) -> Distribution:
        return Gamma(self.concentration, self.rate, validate_args=False)

    def _transforms(self) -> list[Transform]:
        return [PowerTransform(self.rate.new_full((), -1))]

    @property
    def mean(self) -> Tensor:
        return (self.rate / (self.concentration - 1)).masked_fill(self.concentration <= 1, math.inf)

    @property
    def mode(self) -> Tensor:
        return self.rate / (self.concentration + 1)

    @property
    def variance(self) -> Tensor:
        shape = self.concentration
        return ((self.rate / (shape - 1)).square() / (shape - 2)).masked_fill(shape <= 2, math.inf)

    def entropy(self) -> Tensor:
        shape = self.concentration
        return shape + shape.lgamma() - (1 + shape) * shape.digamma() + self.rate.log()


class FisherSnedecor(Distribution):
    """The F distribution: the ratio of two chi-squared variables, each divided by its degrees of freedom."""

    arg_constraints: ClassVar[Any] = _positive("df1", "df2")
    support = constraints.positive
    has_rsample = True
    _batched = ("df1", "df2")

    def __init__(self, df1: Any, df2: Any, validate_args: bool | None = None) -> None:
        self.df1, self.df2 = broadcast_all(df1, df2)
        super().__init__(self.df1.shape, (), validate_args)

    @property
    def mean(self) -> Tensor:
        df2 = self.df2.masked_fill(self.df2 <= 2, math.nan)
        return df2 / (df2 - 2)

    @property
    def mode(self) -> Tensor:
        return ((1 - 2 / self.df1) * self.df2 / (self.df2 + 2)).masked_fill(self.df1 <= 2, math.nan)

    @property
    def variance(self) -> Tensor:
        df2 = self.df2.masked_fill(self.df2 <= 4, math.nan)
        return 2 * (df2 / (df2 - 2)).square() * (self.df1 + df2 - 2) / (self.df1 * (df2 - 4))

    def rsample(self, sample_shape: _Shape = ()) -> Tensor:
        above, below = (Gamma(df / 2, df / 2, False).rsample(sample_shape) for df in (self.df1, self.df2))
        return _above_zero(above / below)

    def log_prob(self, value: Tensor) -> Tensor:
        value = self._checked(value)
        a, b, ratio = self.df1 / 2, self.df2 / 2, self.df1 / self.df2
        return a * ratio.log() + (a - 1) * value.log() - (a + b) * (ratio * value).log1p() - _log_beta(a, b)


class LogNormal(_TransformedFamily):
    arg_constraints: ClassVar[Any] = Normal.arg_constraints
    support = constraints.positive
    _batched = ("loc", "scale")

    def __init__(self, loc: Any, scale: Any, validate_args: bool | None = None) -> None:
        self.loc, self.scale = broadcast_all(loc, scale)
        super().__init__(self.loc.shape, validate_args)

    def _base(self) -> Distribution:
        return Normal(self.loc, self.scale, validate_args=False)

    def _transforms(self) -> list[Transform]:
        return [ExpTransform()]

    @property
    def mean(self) -> Tensor:
        return (self.loc + self.scale.square() / 2).exp()

    @property
    def mode(self) -> Tensor:
        return (self.loc - self.scale.square()).exp()

    @property
    def variance(self) -> Tensor:
        return self.scale.square().expm1() * self.mean.square()

    def entropy(self) -> Tensor:
        return self.base_dist.entropy() + self.loc


class _Folded(_TransformedFamily):
    """The size of a variable that is symmetric around 0."""

    arg_constraints: ClassVar[Any] = _positive("scale")
    support = constraints.nonnegative
    _batched = ("scale",)

    def __init__(self, scale: Any, validate_args: bool | None = None) -> None:
        (self.scale,) = broadcast_all(scale)
        super().__init__(self.scale.shape, validate_args)

    def _transforms(self) -> list[Transform]:
        return [AbsTransform()]

    @property
    def mode(self) -> Tensor:
        return aten.zeros_like(self.scale)

    def log_prob(self, value: Tensor) -> Tensor:
        value = self._checked(value)
        return aten.where(value >= 0, self.base_dist.log_prob(value) + math.log(2), -math.inf)

    def entropy(self) -> Tensor:
        return self.base_dist.entropy() - math.log(2)


class HalfNormal(_Folded):
    def _base(self) -> Distribution:
        return Normal(0, self.scale, validate_args=False)

    @property
    def mean(self) -> Tensor:
        return self.scale * math.sqrt(2 / math.pi)

    @property
    def variance(self) -> Tensor:
        return self.scale.square() * (1 - 2 / math.pi)

    def cdf(self, value: Tensor) -> Tensor:
        return (self._checked(value) / (self.scale * math.sqrt(2))).erf()

    def icdf(self, value: Tensor) -> Tensor:
        return self.scale * math.sqrt(2) * value.erfinv()


class HalfCauchy(_Folded):
    def _base(self) -> Distribution:
        return Cauchy(0, self.scale, validate_args=False)

    @property
    def mean(self) -> Tensor:
        return aten.full_like(self.scale, math.inf)

    @property
    def variance(self) -> Tensor:
        return self.mean

    def cdf(self, value: Tensor) -> Tensor:
        return (self._checked(value) / self.scale).atan() * (2 / math.pi)

    def icdf(self, value: Tensor) -> Tensor:
        return self.scale * (value * (math.pi / 2)).tan()


class Pareto(_TransformedFamily):
    arg_constraints: ClassVar[Any] = _positive("alpha", "scale")
    _batched = ("scale", "alpha")

    def __init__(self, scale: Any, alpha: Any, validate_args: bool | None = None) -> None:
        self.scale, self.alpha = broadcast_all(scale, alpha)
        super().__init__(self.scale.shape, validate_args)

    def _base(self) -> Distribution:
        return Exponential(self.alpha, validate_args=False)

    def _transforms(self) -> list[Transform]:
        return [ExpTransform(), AffineTransform(0, self.scale)]

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> constraints.Constraint:
        return constraints.greater_than_eq(self.scale)

    @property
    def mean(self) -> Tensor:
        alpha = self.alpha.clamp(min=1)
        return self.scale * alpha / (alpha - 1)

    @property
    def mode(self) -> Tensor:
        return self.scale

    @property
    def variance(self) -> Tensor:
        alpha = self.alpha.clamp(min=2)
        return (self.scale / (alpha - 1)).square() * alpha / (alpha - 2)

    def entropy(self) -> Tensor:
        return (self.scale / self.alpha).log() + 1 / self.alpha + 1


class Weibull(_TransformedFamily):
    arg_constraints: ClassVar[Any] = _positive("scale", "concentration")
    support = constraints.positive
    _batched = ("scale", "concentration", "concentration_reciprocal")

    def __init__(self, scale: Any, concentration: Any, validate_args: bool | None = None) -> None:
        self.scale, self.concentration = broadcast_all(scale, concentration)
        self.concentration_reciprocal = 1 / self.concentration
        super().__init__(self.scale.shape, validate_args)

    def _base(self) -> Distribution:
        return Exponential(aten.ones_like(self.scale), validate_args=False)

    def _transforms(self) -> list[Transform]:
        return [PowerTransform(self.concentration_reciprocal), AffineTransform(0, self.scale)]

    def _unit_moment(self, order: int) -> Tensor:
        return (1 + order * self.concentration_reciprocal).lgamma().exp()

    @property
    def mean(self) -> Tensor:
        return self.scale * self._unit_moment(1)

    @property
    def mode(self) -> Tensor:
        return self.scale * (1 - self.concentration_reciprocal) ** self.concentration_reciprocal

    @property
    def variance(self) -> Tensor:
        return self.scale.square() * (self._unit_moment(2) - self._unit_moment(1).square())

    def log_prob(self, value: Tensor) -> Tensor:
        log_ratio = (self._checked(value) / self.scale).log()
        power = self.concentration * log_ratio
        return (self.concentration / self.scale).log() + power - log_ratio - power.exp()

    def entropy(self) -> Tensor:
        inverse = self.concentration_reciprocal
        return euler_constant * (1 - inverse) + (self.scale * inverse).log() + 1
