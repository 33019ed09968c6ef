"""The distributions of a number between 0 and 1, and of a vector of proportions that sum to 1."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, ClassVar

from .._C import Tensor
from ..ops import aten
from . import constraints
from ._categorical import _OverClasses
from ._combined import TransformedDistribution, _TransformedFamily
from ._counts import _OfTrials
from ._location_scale import Normal, Uniform, _open_uniform
from ._positive import _positive
from .distribution import Distribution, _Shape
from .exp_family import ExponentialFamily
from .transforms import (
    AffineTransform,
    ExpTransform,
    PowerTransform,
    SigmoidTransform,
    StickBreakingTransform,
    Transform,
)
from .utils import _kernels, _limits_of, _log_beta, broadcast_all, clamp_probs, euler_constant


class Dirichlet(ExponentialFamily):
    arg_constraints: ClassVar[Any] = {"concentration": constraints.independent(constraints.positive, 1)}
    support = constraints.simplex
    has_rsample = True
    _batched = ("concentration",)
    _mean_carrier_measure = 0

    def __init__(self, concentration: Tensor, validate_args: bool | None = None) -> None:
        if concentration.ndim == 0:
            raise ValueError("the concentration must have a dimension of components")
        self.concentration = concentration
        super().__init__(concentration.shape[:-1], concentration.shape[-1:], validate_args)

    @property
    def mean(self) -> Tensor:
        return self.concentration / self.concentration.sum(-1, True)

    @property
    def mode(self) -> Tensor:
        """If every concentration is below 1, every corner is a mode, and this is the first."""
        excess = (self.concentration - 1).clamp(min=0)
        corner = aten.arange(excess.shape[-1], device=excess.device) == 0
        excess = excess + ((self.concentration < 1).all(-1, True) & corner)
        return excess / excess.sum(-1, True)

    @property
    def variance(self) -> Tensor:
        total = self.concentration.sum(-1, True)
        return self.mean * (total - self.concentration) / (total * (total + 1))

    def rsample(self, sample_shape: _Shape = ()) -> Tensor:
        return aten._sample_dirichlet(self.concentration.expand(self._extended_shape(sample_shape)))

    def log_prob(self, value: Tensor) -> Tensor:
        return _kernels.dirichlet_log_prob(self._checked(value), self.concentration)

    def _mean_logs(self) -> Tensor:
        return self.concentration.digamma() - self.concentration.sum(-1, True).digamma()

    def entropy(self) -> Tensor:
        return self._log_normalizer(self.concentration) - ((self.concentration - 1) * self._mean_logs()).sum(
            -1
        )

    @property
    def _natural_params(self) -> tuple[Tensor, ...]:
        return (self.concentration,)

    def _log_normalizer(self, *natural_params: Tensor) -> Tensor:
        (concentration,) = natural_params
        return concentration.lgamma().sum(-1) - concentration.sum(-1).lgamma()


class Beta(ExponentialFamily):
    arg_constraints: ClassVar[Any] = _positive("concentration1", "concentration0")
    support = constraints.unit_interval
    has_rsample = True
    _batched = ("concentration1", "concentration0")

    def __init__(self, concentration1: Any, concentration0: Any, validate_args: bool | None = None) -> None:
        self.concentration1, self.concentration0 = broadcast_all(concentration1, concentration0)
        super().__init__(self.concentration1.shape, (), validate_args)

    @property
    def _dirichlet(self) -> Dirichlet:
        """The distribution of the pair of x and 1 - x."""
        return Dirichlet(aten.stack([self.concentration1, self.concentration0], -1), validate_args=False)

    @property
    def mean(self) -> Tensor:
        return self.concentration1 / (self.concentration1 + self.concentration0)

    @property
    def mode(self) -> Tensor:
        return self._dirichlet.mode[..., 0]

    @property
    def variance(self) -> Tensor:
        total = self.concentration1 + self.concentration0
        return self.mean * self.concentration0 / (total * (total + 1))

    def rsample(self, sample_shape: _Shape = ()) -> Tensor:
        return self._dirichlet.rsample(sample_shape).select(-1, 0)

    def log_prob(self, value: Tensor) -> Tensor:
        return _kernels.beta_log_prob(self._checked(value), self.concentration1, self.concentration0)

    def entropy(self) -> Tensor:
        return self._dirichlet.entropy()

    @property
    def _natural_params(self) -> tuple[Tensor, ...]:
        return (self.concentration1, self.concentration0)

    def _log_normalizer(self, *natural_params: Tensor) -> Tensor:
        return _log_beta(*natural_params)


class Kumaraswamy(_TransformedFamily):
    """With a = concentration1 and b = concentration0, the distribution function is 1 - (1 - x^a)^b."""

    arg_constraints: ClassVar[Any] = Beta.arg_constraints
    support = constraints.unit_interval
    _batched = ("concentration1", "concentration0")

    def __init__(self, concentration1: Any, concentration0: Any, validate_args: bool | None = None) -> None:
        self.concentration1, self.concentration0 = broadcast_all(concentration1, concentration0)
        super().__init__(self.concentration1.shape, validate_args)

    def _base(self) -> Distribution:
        return Uniform(aten.zeros_like(self.concentration0), 1, validate_args=False)

    def _transforms(self) -> list[Transform]:
        return [
            PowerTransform(1 / self.concentration0),
            AffineTransform(1.0, -1.0),
            PowerTransform(1 / self.concentration1),
        ]

    def _moment(self, order: int) -> Tensor:
        return self.concentration0 * _log_beta(1 + order / self.concentration1, self.concentration0).exp()

    @property
    def mean(self) -> Tensor:
        return self._moment(1)

    @property
    def mode(self) -> Tensor:
        """NaN where the density has no peak inside the interval."""
        a, b = self.concentration1, self.concentration0
        return (((a - 1) / (a * b - 1)) ** (1 / a)).masked_fill((a < 1) | (b < 1), math.nan)

    @property
    def variance(self) -> Tensor:
        return self._moment(2) - self.mean.square()

    def rsample(self, sample_shape: _Shape = ()) -> Tensor:
        return self.icdf(_open_uniform(self.concentration0, self._extended_shape(sample_shape)))

    def log_prob(self, value: Tensor) -> Tensor:
        a, b, value = self.concentration1, self.concentration0, self._checked(value)
        return (a * b).log() + aten.xlogy(a - 1, value) + aten.special_xlog1py(b - 1, -(value**a))

    def cdf(self, value: Tensor) -> Tensor:
        return -(self.concentration0 * (-(self._checked(value) ** self.concentration1)).log1p()).expm1()

    def icdf(self, value: Tensor) -> Tensor:
        return (-((-value).log1p() / self.concentration0).expm1()) ** (1 / self.concentration1)

    def entropy(self) -> Tensor:
        a, b = self.concentration1, self.concentration0
        return 1 - 1 / b + (1 - 1 / a) * ((b + 1).digamma() + euler_constant) - (a * b).log()


# The series of log(sinh(t / 2) / (t / 2)) in t^2, t^4 and so on. The coefficient of t^n is B(n) / (n * n!),
# with the Bernoulli numbers B. It is accurate to float64 below _SERIES_LIMIT.
_SERIES = (
    1 / 24,
    -1 / 2880,
    1 / 181440,
    -1 / 9676800,
    1 / 479001600,
    -691 / 15692092416000,
    1 / 1046139494400,
)
_SERIES_LIMIT = 0.5


def _log_sinh_ratio(t: Tensor, order: int) -> Tensor:
    """Returns log(sinh(t / 2) / (t / 2)), or its first or second derivative."""
    is_small = t.abs() < _SERIES_LIMIT
    near, far = t.masked_fill(~is_small, 0), t.masked_fill(is_small, 1)
    square = near.square()
    series = aten.zeros_like(t)
    for k in reversed(range(len(_SERIES))):
        series = series * square + _SERIES[k] * math.perm(2 * k + 2, order)
    size = far.abs()
    rest = -(-size).expm1()
    if order == 0:
        return aten.where(is_small, series * square, size / 2 + (rest / size).log())
    if order == 1:
        return aten.where(is_small, series * near, far.sign() * (1 / rest - 0.5 - 1 / size))
    return aten.where(is_small, series, 1 / size.square() - (-size).exp() / rest.square())


class ContinuousBernoulli(_OfTrials, ExponentialFamily):
    """A density in proportion to exp(logits * x), from 0 to 1.

    `lims` is the range of `probs` in which PyTorch approximates. Taper's results are accurate on both sides
    of any such range, so they do not depend on it.
    """

    support = constraints.unit_interval
    has_rsample = True
    _shared = ("_lims",)
    _mean_carrier_measure = 0

    def __init__(
        self,
        probs: Any = None,
        logits: Any = None,
        lims: Sequence[float] = (0.499, 0.501),
        validate_args: bool | None = None,
    ) -> None:
        self._lims = lims
        super().__init__(probs, logits, validate_args)
        if probs is not None:
            self._param = self.probs = clamp_probs(self.probs)

    @property
    def mean(self) -> Tensor:
        return _log_sinh_ratio(self.logits, 1) + 0.5

    @property
    def variance(self) -> Tensor:
        return _log_sinh_ratio(self.logits, 2)

    def rsample(self, sample_shape: _Shape = ()) -> Tensor:
        return self.icdf(_open_uniform(self._param, self._extended_shape(sample_shape)))

    def log_prob(self, value: Tensor) -> Tensor:
        return self.logits * (self._checked(value) - 0.5) - _log_sinh_ratio(self.logits, 0)

    def _falling(self) -> tuple[Tensor, Tensor]:
        """Returns where the density is so flat that a series serves, and elsewhere -|logits|."""
        is_flat = self.logits.abs() < _limits_of(self._param.dtype).eps ** 0.25
        return is_flat, -self.logits.masked_fill(is_flat, 1).abs()

    def cdf(self, value: Tensor) -> Tensor:
        x, t = self._checked(value).clamp(0, 1), self.logits
        is_flat, slope = self._falling()
        exact = (slope * x).expm1() / slope.expm1() * (t.clamp(min=0) * (x - 1)).exp()
        return aten.where(is_flat, x + t * x * (x - 1) * (0.5 + t * (2 * x - 1) / 12), exact)

    def icdf(self, value: Tensor) -> Tensor:
        u, t = value, self.logits
        is_flat, slope = self._falling()
        # A rising density is the mirror image of a falling one.
        mirrored = (aten.where(t > 0, 1 - u, u) * slope.expm1()).log1p() / slope
        exact = aten.where(t > 0, 1 - mirrored, mirrored).clamp(0, 1)
        return aten.where(is_flat, u + t * u * (1 - u) * (0.5 + t * (1 - 2 * u) / 6), exact)

    def entropy(self) -> Tensor:
        return _log_sinh_ratio(self.logits, 0) - self.logits * _log_sinh_ratio(self.logits, 1)

    @property
    def _natural_params(self) -> tuple[Tensor, ...]:
        return (self.logits,)

    def _log_normalizer(self, *natural_params: Tensor) -> Tensor:
        return _log_sinh_ratio(natural_params[0], 0) + natural_params[0] / 2


class LogisticNormal(TransformedDistribution):
    """Proportions that are broken from a stick by normal variables.

    There is one more of them than of those.
    """

    arg_constraints: ClassVar[Any] = Normal.arg_constraints
    support = constraints.simplex
    has_rsample: Any = True
    loc = property(lambda self: self.base_dist.base_dist.loc)
    scale = property(lambda self: self.base_dist.base_dist.scale)

    def __init__(self, loc: Any, scale: Any, validate_args: bool | None = None) -> None:
        base = Normal(loc, scale, validate_args)
        super().__init__(base.expand(base.batch_shape or (1,)), StickBreakingTransform(), validate_args)


class LogitRelaxedBernoulli(_OfTrials):
    """The log-odds of a RelaxedBernoulli, which has a logistic distribution."""

    support = constraints.real
    has_rsample = True
    _shared = ("temperature",)

    def __init__(
        self, temperature: Any, probs: Any = None, logits: Any = None, validate_args: bool | None = None
    ) -> None:
        self.temperature = temperature
        super().__init__(probs, logits, validate_args)

    def rsample(self, sample_shape: _Shape = ()) -> Tensor:
        noise = _open_uniform(self._param, self._extended_shape(sample_shape)).logit()
        return (self.logits + noise) / self.temperature

    def log_prob(self, value: Tensor) -> Tensor:
        noise = self._checked(value) * self.temperature - self.logits
        return aten.log_sigmoid(noise) + aten.log_sigmoid(-noise) + _log_of(self.temperature)


def _log_of(temperature: Any) -> Any:
    return temperature.log() if isinstance(temperature, Tensor) else math.log(temperature)


class ExpRelaxedCategorical(_OverClasses):
    """The logarithm of a RelaxedOneHotCategorical."""

    support = constraints.real_vector
    has_rsample = True
    _shared = ("temperature",)

    def __init__(
        self,
        temperature: Any,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self.temperature = temperature
        super().__init__(probs, logits, validate_args)

    def rsample(self, sample_shape: _Shape = ()) -> Tensor:
        gumbels = -(-_open_uniform(self._param, self._extended_shape(sample_shape)).log()).log()
        return ((self.logits + gumbels) / self.temperature).log_softmax(-1)

    def log_prob(self, value: Tensor) -> Tensor:
        classes = self.event_shape[0]
        scores = (self.logits - self._checked(value) * self.temperature).log_softmax(-1)
        return scores.sum(-1) + math.lgamma(classes) + (classes - 1) * _log_of(self.temperature)


class _Relaxed(TransformedDistribution):
    has_rsample: Any = True
    temperature = property(lambda self: self.base_dist.temperature)
    probs = property(lambda self: self.base_dist.probs)
    logits = property(lambda self: self.base_dist.logits)

    def _check_parameters(self) -> None:
        """The base has checked them."""


class RelaxedBernoulli(_Relaxed):
    """A number between 0 and 1 that nears a Bernoulli sample as the temperature falls to 0."""

    arg_constraints: ClassVar[Any] = _OfTrials.arg_constraints
    support = constraints.unit_interval

    def __init__(
        self, temperature: Any, probs: Any = None, logits: Any = None, validate_args: bool | None = None
    ) -> None:
        base = LogitRelaxedBernoulli(temperature, probs, logits, validate_args)
        super().__init__(base, SigmoidTransform(), validate_args)


class RelaxedOneHotCategorical(_Relaxed):
    """The Gumbel-softmax: proportions that near a one-hot sample as the temperature falls to 0."""

    arg_constraints: ClassVar[Any] = _OverClasses.arg_constraints
    support = constraints.simplex

    def __init__(
        self,
        temperature: Any,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        base = ExpRelaxedCategorical(temperature, probs, logits, validate_args)
        super().__init__(base, ExpTransform(), validate_args)
