"""The distributions of a count: of successes among trials, or of events in an interval."""

from __future__ import annotations

import math
from typing import Any, ClassVar

from .._C import Size, Tensor
from ..ops import aten
from . import constraints
from .distribution import Distribution, _Shape
from .exp_family import ExponentialFamily
from .utils import (
    _kernels,
    _limits_of,
    _softplus,
    broadcast_all,
    lazy_property,
    logits_to_probs,
    probs_to_logits,
)

_TRIAL_CONSTRAINTS = {"probs": constraints.unit_interval, "logits": constraints.real}


def _require_one_of(probs: Any, logits: Any) -> Any:
    if (probs is None) == (logits is None):
        raise ValueError("pass either probs or logits, but not both")
    return logits if probs is None else probs


def _binary_cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    if target.shape != logits.shape:
        logits, target = broadcast_all(logits, target)
    if not target.dtype.is_floating_point:
        target = target.to(logits.dtype)
    return aten.binary_cross_entropy_with_logits(logits, target, None, None, 0)


class _OfTrials(Distribution):
    """The base of the distributions that take the chance of a success as `probs`, or its log-odds as
    `logits`.
    """

    arg_constraints: ClassVar[Any] = _TRIAL_CONSTRAINTS
    _batched: ClassVar[tuple[str, ...]] = ("probs", "logits", "_param", "total_count")
    total_count: Tensor

    def __init__(
        self,
        probs: Any = None,
        logits: Any = None,
        validate_args: bool | None = None,
        total_count: Any = None,
    ) -> None:
        given = _require_one_of(probs, logits)
        if total_count is not None:
            given, count = broadcast_all(given, total_count)
            self.total_count = count.to(given.dtype)
        elif not isinstance(given, Tensor):
            (given,) = broadcast_all(given)
        self._param = vars(self)["probs" if logits is None else "logits"] = given
        super().__init__(given.shape, (), validate_args)

    @lazy_property
    def logits(self) -> Tensor:
        return probs_to_logits(self.probs, is_binary=True)

    @lazy_property
    def probs(self) -> Tensor:
        return logits_to_probs(self.logits, is_binary=True)

    @property
    def param_shape(self) -> Size:
        return self._param.shape

    def _up_to(self, highest: int, expand: bool) -> Tensor:
        return self._across_batch(
            aten.arange(highest + 1, dtype=self._param.dtype, device=self._param.device), expand
        )


class Bernoulli(_OfTrials, ExponentialFamily):
    support = constraints.boolean
    has_enumerate_support = True
    _mean_carrier_measure = 0

    def __init__(self, probs: Any = None, logits: Any = None, validate_args: bool | None = None) -> None:
        super().__init__(probs, logits, validate_args)

    @property
    def mean(self) -> Tensor:
        return self.probs

    @property
    def mode(self) -> Tensor:
        """NaN where both values are equally likely."""
        return (self.probs > 0.5).to(self.probs.dtype).masked_fill(self.probs == 0.5, math.nan)

    @property
    def variance(self) -> Tensor:
        return self.probs * (1 - self.probs)

    def sample(self, sample_shape: _Shape = ()) -> Tensor:
        probs = self.probs.detach()
        return aten.bernoulli(probs.expand(self._extended_shape(sample_shape)) if sample_shape else probs)

    def log_prob(self, value: Tensor) -> Tensor:
        return -_binary_cross_entropy(self.logits, self._checked(value))

    def entropy(self) -> Tensor:
        return _binary_cross_entropy(self.logits, self.probs)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return self._up_to(1, expand)

    @property
    def _natural_params(self) -> tuple[Tensor, ...]:
        return (self.logits,)

    def _log_normalizer(self, *natural_params: Tensor) -> Tensor:
        return _softplus(*natural_params)


class Binomial(_OfTrials):
    arg_constraints: ClassVar[Any] = {"total_count": constraints.nonnegative_integer, **_TRIAL_CONSTRAINTS}
    has_enumerate_support = True

    def __init__(
        self, total_count: Any = 1, probs: Any = None, logits: Any = None, validate_args: bool | None = None
    ) -> None:
        super().__init__(probs, logits, validate_args, total_count)

    @constraints.dependent_property(is_discrete=True, event_dim=0)
    def support(self) -> constraints.Constraint:
        return constraints.integer_interval(0, self.total_count)

    @property
    def mean(self) -> Tensor:
        return self.total_count * self.probs

    @property
    def mode(self) -> Tensor:
        return ((self.total_count + 1) * self.probs).floor().minimum(self.total_count)

    @property
    def variance(self) -> Tensor:
        return self.mean * (1 - self.probs)

    def sample(self, sample_shape: _Shape = ()) -> Tensor:
        return aten.binomial(self.total_count.expand(self._extended_shape(sample_shape)), self.probs)

    def log_prob(self, value: Tensor) -> Tensor:
        return _kernels.binomial_log_prob(self._checked(value), self.total_count, self.logits)

    def entropy(self) -> Tensor:
        counts = self._up_to(int(self.total_count.max()), False)
        is_possible = counts <= self.total_count
        log_probs = _kernels.binomial_log_prob(counts * is_possible, self.total_count, self.logits)
        return _kernels.categorical_entropy(
            (log_probs.exp() * is_possible).movedim(0, -1), log_probs.movedim(0, -1)
        )

    def enumerate_support(self, expand: bool = True) -> Tensor:
        highest = int(self.total_count.max())
        if self.total_count.min() != highest:
            raise self._missing("enumerate_support where total_count differs within the batch")
        return self._up_to(highest, expand)


class Geometric(_OfTrials):
    """The number of failures before the first success."""

    support = constraints.nonnegative_integer

    def __init__(self, probs: Any = None, logits: Any = None, validate_args: bool | None = None) -> None:
        super().__init__(probs, logits, validate_args)
        if self._validate_args and probs is not None and not constraints.positive._holds(self.probs):
            self._refuse("the parameter probs", constraints.positive, self.probs)

    @property
    def mean(self) -> Tensor:
        return 1 / self.probs - 1

    @property
    def mode(self) -> Tensor:
        return aten.zeros_like(self.probs)

    @property
    def variance(self) -> Tensor:
        return self.mean / self.probs

    def sample(self, sample_shape: _Shape = ()) -> Tensor:
        probs = self.probs.detach()
        waits = probs.new_empty(self._extended_shape(sample_shape)).exponential_()
        return (waits / -(-probs).log1p()).floor()

    def log_prob(self, value: Tensor) -> Tensor:
        failures = self._checked(value)
        # With no failure, it does not matter that a failure may be impossible.
        probs = aten.where((failures == 0) & (self.probs == 1), 0, self.probs)
        return failures * (-probs).log1p() + self.probs.log()

    def entropy(self) -> Tensor:
        return _binary_cross_entropy(self.logits, self.probs) / self.probs


class NegativeBinomial(_OfTrials):
    """The number of successes before `total_count` failures."""

    arg_constraints: ClassVar[Any] = {
        "total_count": constraints.greater_than_eq(0),
        "probs": constraints.half_open_interval(0.0, 1.0),
        "logits": constraints.real,
    }
    support = constraints.nonnegative_integer

    def __init__(
        self, total_count: Any, probs: Any = None, logits: Any = None, validate_args: bool | None = None
    ) -> None:
        super().__init__(probs, logits, validate_args, total_count)

    @property
    def mean(self) -> Tensor:
        return self.total_count * self.logits.exp()

    @property
    def mode(self) -> Tensor:
        return ((self.total_count - 1) * self.logits.exp()).floor().clamp(min=0)

    @property
    def variance(self) -> Tensor:
        return self.mean / (-self.logits).sigmoid()

    def sample(self, sample_shape: _Shape = ()) -> Tensor:
        """A Poisson count whose rate is drawn from a gamma distribution."""
        shapes = self.total_count.detach().clamp(min=_limits_of(self._param.dtype).tiny)
        rates = aten._standard_gamma(shapes.expand(self._extended_shape(sample_shape)))
        return aten.poisson(rates * self.logits.detach().exp())

    def log_prob(self, value: Tensor) -> Tensor:
        return _kernels.negative_binomial_log_prob(self._checked(value), self.total_count, self.logits)


class Poisson(ExponentialFamily):
    arg_constraints: ClassVar[Any] = {"rate": constraints.nonnegative}
    support = constraints.nonnegative_integer
    _batched = ("rate",)

    def __init__(self, rate: Any, validate_args: bool | None = None) -> None:
        (self.rate,) = broadcast_all(rate)
        super().__init__(self.rate.shape, (), validate_args)

    @property
    def mean(self) -> Tensor:
        return self.rate

    @property
    def mode(self) -> Tensor:
        return self.rate.floor()

    @property
    def variance(self) -> Tensor:
        return self.rate

    def sample(self, sample_shape: _Shape = ()) -> Tensor:
        return aten.poisson(self.rate.detach().expand(self._extended_shape(sample_shape)))

    def log_prob(self, value: Tensor) -> Tensor:
        return _kernels.poisson_log_prob(self._checked(value), self.rate)

    @property
    def _natural_params(self) -> tuple[Tensor, ...]:
        return (self.rate.log(),)

    def _log_normalizer(self, *natural_params: Tensor) -> Tensor:
        return natural_params[0].exp()
