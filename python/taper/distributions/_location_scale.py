"""The distributions of a real number that have a location and a scale."""

from __future__ import annotations

import math
from typing import Any, ClassVar

from .._C import Tensor
from ..ops import aten
from . import constraints
from ._combined import _TransformedFamily
from .distribution import Distribution, _Shape
from .exp_family import ExponentialFamily
from .transforms import AffineTransform, ExpTransform, Transform
from .utils import _kernels, _limits_of, _log_beta, broadcast_all, euler_constant

_LOCATION_AND_SCALE = {"loc": constraints.real, "scale": constraints.positive}
_LOG_TWO_PI = math.log(2 * math.pi)


def _open_uniform(like: Tensor, shape: _Shape) -> Tensor:
    """Draws numbers between 0 and 1 that are neither."""
    limits = _limits_of(like.dtype)
    return like.new_empty(shape).uniform_().clamp(limits.eps / 4, 1 - limits.eps / 2)


class _LocationScale(Distribution):
    arg_constraints: ClassVar[Any] = _LOCATION_AND_SCALE
    support: Any = constraints.real
    has_rsample: Any = True
    _batched: ClassVar[tuple[str, ...]] = ("loc", "scale")

    def __init__(self, loc: Any, scale: Any, validate_args: bool | None = None) -> None:
        self.loc, self.scale = broadcast_all(loc, scale)
        Distribution.__init__(self, self.loc.shape, (), validate_args)

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def mode(self) -> Tensor:
        return self.loc

    def _standardized(self, value: Tensor) -> Tensor:
        return (self._checked(value) - self.loc) / self.scale

    def rsample(self, sample_shape: _Shape = ()) -> Tensor:
        return self.icdf(_open_uniform(self.loc, self._extended_shape(sample_shape)))


class Normal(_LocationScale, ExponentialFamily):
    _mean_carrier_measure = 0

    @property
    def stddev(self) -> Tensor:
        return self.scale

    @property
    def variance(self) -> Tensor:
        return self.scale.square()

    def _draw(self, loc: Tensor, scale: Tensor, sample_shape: _Shape) -> Tensor:
        return aten.addcmul(loc, scale, loc.new_empty((*sample_shape, *self._batch_shape)).normal_())

    def sample(self, sample_shape: _Shape = ()) -> Tensor:
        return self._draw(self.loc.detach(), self.scale.detach(), sample_shape)

    def rsample(self, sample_shape: _Shape = ()) -> Tensor:
        return self._draw(self.loc, self.scale, sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        return _kernels.normal_log_prob(self._checked(value), self.loc, self.scale)

    def cdf(self, value: Tensor) -> Tensor:
        return (self._standardized(value) * -math.sqrt(0.5)).erfc() / 2

    def icdf(self, value: Tensor) -> Tensor:
        return self.loc + self.scale * aten.special_ndtri(value)

    def entropy(self) -> Tensor:
        return self.scale.log() + (1 + _LOG_TWO_PI) / 2

    @property
    def _natural_params(self) -> tuple[Tensor, ...]:
        return (self.loc / self.variance, -0.5 / self.variance)

    def _log_normalizer(self, *natural_params: Tensor) -> Tensor:
        linear, quadratic = natural_params
        return (-math.pi / quadratic).log() / 2 - linear.square() / (4 * quadratic)


class Laplace(_LocationScale):
    @property
    def stddev(self) -> Tensor:
        return self.scale * math.sqrt(2)

    @property
    def variance(self) -> Tensor:
        return self.scale.square() * 2

    def log_prob(self, value: Tensor) -> Tensor:
        return _kernels.laplace_log_prob(self._checked(value), self.loc, self.scale)

    def cdf(self, value: Tensor) -> Tensor:
        z = self._standardized(value)
        tail = aten.where(z < 0, z, -z).exp() / 2
        return aten.where(z < 0, tail, 1 - tail)

    def icdf(self, value: Tensor) -> Tensor:
        is_low = value < 0.5
        log_tail = (aten.where(is_low, value, 1 - value) * 2).log()
        return self.loc + self.scale * aten.where(is_low, log_tail, -log_tail)

    def entropy(self) -> Tensor:
        return (self.scale * 2).log() + 1


class Cauchy(_LocationScale):
    @property
    def mean(self) -> Tensor:
        return aten.full_like(self.loc, math.nan)

    @property
    def variance(self) -> Tensor:
        return aten.full_like(self.loc, math.inf)

    def log_prob(self, value: Tensor) -> Tensor:
        return _kernels.cauchy_log_prob(self._checked(value), self.loc, self.scale)

    def cdf(self, value: Tensor) -> Tensor:
        return self._standardized(value).atan() / math.pi + 0.5

    def icdf(self, value: Tensor) -> Tensor:
        return self.loc + self.scale * ((value - 0.5) * math.pi).tan()

    def entropy(self) -> Tensor:
        return (self.scale * (4 * math.pi)).log()


class StudentT(_LocationScale):
    arg_constraints: ClassVar[Any] = {"df": constraints.positive, **_LOCATION_AND_SCALE}
    _batched = ("df", "loc", "scale")

    def __init__(self, df: Any, loc: Any = 0.0, scale: Any = 1.0, validate_args: bool | None = None) -> None:
        self.df, loc, scale = broadcast_all(df, loc, scale)
        super().__init__(loc, scale, validate_args)

    @property
    def mean(self) -> Tensor:
        return self.loc.masked_fill(self.df <= 1, math.nan)

    @property
    def variance(self) -> Tensor:
        df = self.df.masked_fill(self.df <= 2, 3)
        finite = self.scale.square() * df / (df - 2)
        return finite.masked_fill(self.df <= 2, math.inf).masked_fill(self.df <= 1, math.nan)

    def rsample(self, sample_shape: _Shape = ()) -> Tensor:
        shape = self._extended_shape(sample_shape)
        half = self.df / 2
        precision = aten._standard_gamma(half.expand(shape)) / half
        return self.loc + self.scale * self.df.new_empty(shape).normal_() * precision.rsqrt()

    def log_prob(self, value: Tensor) -> Tensor:
        return _kernels.student_t_log_prob(self._checked(value), self.df, self.loc, self.scale)

    def entropy(self) -> Tensor:
        half = self.df / 2
        spread = (self.scale * self.df.sqrt()).log() + _log_beta(half, half.new_full((), 0.5))
        return spread + (half + 0.5) * ((half + 0.5).digamma() - half.digamma())


class Gumbel(_LocationScale, _TransformedFamily):
    def _base(self) -> Distribution:
        limits = _limits_of(self.loc.dtype)
        return Uniform(aten.full_like(self.loc, limits.tiny), 1 - limits.eps, validate_args=False)

    def _transforms(self) -> list[Transform]:
        log = ExpTransform().inv
        return [log, AffineTransform(0, -1), log, AffineTransform(self.loc, -self.scale)]

    @property
    def mean(self) -> Tensor:
        return self.loc + self.scale * euler_constant

    @property
    def stddev(self) -> Tensor:
        return self.scale * (math.pi / math.sqrt(6))

    @property
    def variance(self) -> Tensor:
        return self.stddev.square()

    def log_prob(self, value: Tensor) -> Tensor:
        fall = -self._standardized(value)
        return fall - fall.exp() - self.scale.log()

    def cdf(self, value: Tensor) -> Tensor:
        return (-(-self._standardized(value)).exp()).exp()

    def icdf(self, value: Tensor) -> Tensor:
        return self.loc - self.scale * (-value.log()).log()

    def entropy(self) -> Tensor:
        return self.scale.log() + (1 + euler_constant)


class GeneralizedPareto(_LocationScale):
    """The tail beyond `loc`. It is exponential for a concentration of 0, and bounded for a negative one."""

    arg_constraints: ClassVar[Any] = {**_LOCATION_AND_SCALE, "concentration": constraints.real}
    _batched = ("loc", "scale", "concentration")

    def __init__(self, loc: Any, scale: Any, concentration: Any, validate_args: bool | None = None) -> None:
        loc, scale, self.concentration = broadcast_all(loc, scale, concentration)
        super().__init__(loc, scale, validate_args)

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> constraints.Constraint:
        end = self.loc - self.scale / self.concentration
        return constraints.interval(self.loc, end.masked_fill(self.concentration >= 0, math.inf))

    def _where_below(self, limit: float, moment: Any) -> Tensor:
        """Returns moment(concentration), and NaN where the tail is too heavy for it."""
        is_heavy = self.concentration >= limit
        return moment(self.concentration.masked_fill(is_heavy, 0)).masked_fill(is_heavy, math.nan)

    @property
    def mean(self) -> Tensor:
        return self._where_below(1, lambda c: self.loc + self.scale / (1 - c))

    @property
    def variance(self) -> Tensor:
        return self._where_below(0.5, lambda c: (self.scale / (1 - c)).square() / (1 - 2 * c))

    def _bent(self, function: Any, x: Tensor, curvature: float) -> Tensor:
        """Returns function(c * x) / c, for log1p or expm1.

        At c = 0 that is x, with a slope of curvature * x^2.
        """
        is_flat = self.concentration == 0
        c = self.concentration.masked_fill(is_flat, 1)
        finite = x.masked_fill(x.isinf(), 0)
        return aten.where(
            is_flat,
            x + self.concentration * finite * finite * curvature,
            function(c * x.masked_fill(is_flat, 0)) / c,
        )

    def log_survival_function(self, value: Tensor) -> Tensor:
        return -self._bent(aten.log1p, self._standardized(value), -0.5)

    def log_prob(self, value: Tensor) -> Tensor:
        return (1 + self.concentration) * self.log_survival_function(value) - self.scale.log()

    def cdf(self, value: Tensor) -> Tensor:
        return -self.log_survival_function(value).expm1()

    def log_cdf(self, value: Tensor) -> Tensor:
        return self.cdf(value).log()

    def icdf(self, value: Tensor) -> Tensor:
        exponential, _ = broadcast_all(-(-value).log1p(), self.concentration)
        return self.loc + self.scale * self._bent(aten.expm1, exponential, 0.5)

    def entropy(self) -> Tensor:
        return self.scale.log() + self.concentration + 1


class Uniform(Distribution):
    has_rsample = True
    _batched = ("low", "high")

    def __init__(self, low: Any, high: Any, validate_args: bool | None = None) -> None:
        self.low, self.high = broadcast_all(low, high)
        super().__init__(self.low.shape, (), validate_args)

    @property
    def arg_constraints(self) -> dict[str, constraints.Constraint]:
        return {"low": constraints.less_than(self.high), "high": constraints.greater_than(self.low)}

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> constraints.Constraint:
        return constraints.interval(self.low, self.high)

    @property
    def mean(self) -> Tensor:
        return (self.low + self.high) / 2

    @property
    def mode(self) -> Tensor:
        return self.high * math.nan

    @property
    def stddev(self) -> Tensor:
        return (self.high - self.low) / math.sqrt(12)

    @property
    def variance(self) -> Tensor:
        return (self.high - self.low).square() / 12

    def rsample(self, sample_shape: _Shape = ()) -> Tensor:
        return self.icdf(self.low.new_empty(self._extended_shape(sample_shape)).uniform_())

    def log_prob(self, value: Tensor) -> Tensor:
        value = self._checked(value)
        return aten.where((value >= self.low) & (value < self.high), -self.entropy(), -math.inf)

    def cdf(self, value: Tensor) -> Tensor:
        return ((self._checked(value) - self.low) / (self.high - self.low)).clamp(0, 1)

    def icdf(self, value: Tensor) -> Tensor:
        return self.low + value * (self.high - self.low)

    def entropy(self) -> Tensor:
        return (self.high - self.low).log()


class VonMises(Distribution):
    """An angle. Samples lie from -pi to pi, and `mean` and `variance` are the circular ones."""

    arg_constraints: ClassVar[Any] = {"loc": constraints.real, "concentration": constraints.positive}
    support = constraints.real
    _batched = ("loc", "concentration")

    def __init__(self, loc: Any, concentration: Any, validate_args: bool | None = None) -> None:
        self.loc, self.concentration = broadcast_all(loc, concentration)
        super().__init__(self.loc.shape, (), validate_args)

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def mode(self) -> Tensor:
        return self.loc

    @property
    def variance(self) -> Tensor:
        return 1 - aten.special_i1e(self.concentration) / aten.special_i0e(self.concentration)

    def sample(self, sample_shape: _Shape = ()) -> Tensor:
        angles = self.loc.detach() + _kernels.sample_von_mises(
            self.concentration.expand(self._extended_shape(sample_shape))
        )
        return angles - (angles / (2 * math.pi)).round() * (2 * math.pi)

    def log_prob(self, value: Tensor) -> Tensor:
        # cos(x) - 1 is -2 sin(x / 2)^2, which keeps its digits near the peak.
        drop = ((self._checked(value) - self.loc) / 2).sin().square() * 2
        return -self.concentration * drop - aten.special_i0e(self.concentration).log() - _LOG_TWO_PI
