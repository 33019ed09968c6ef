"""Draws among several classes: as an index, as a one-hot vector, or as counts."""

from __future__ import annotations

import math
from typing import Any, ClassVar

from .._C import Size, Tensor
from ..ops import aten
from . import constraints
from ._counts import Binomial, _require_one_of
from .distribution import Distribution, _Shape
from .utils import _kernels, lazy_property, logits_to_probs, probs_to_logits

_CLASS_CONSTRAINTS = {"probs": constraints.simplex, "logits": constraints.real_vector}


class Categorical(Distribution):
    """An index into the last dimension of `probs` or `logits`, which need not be normalized."""

    arg_constraints: ClassVar[Any] = _CLASS_CONSTRAINTS
    has_enumerate_support = True
    _batched = ("probs", "logits", "_param")
    _shared = ("_num_events",)

    def __init__(
        self, probs: Tensor | None = None, logits: Tensor | None = None, validate_args: bool | None = None
    ) -> None:
        given = _require_one_of(probs, logits)
        if not isinstance(given, Tensor) or given.ndim == 0:
            raise ValueError("the probabilities or logits must be a tensor with a dimension of classes")
        if logits is None:
            self._param = self.probs = given / given.sum(-1, True)
        else:
            self._param = self.logits = (given if given.dtype.is_floating_point else given * 1.0).log_softmax(
                -1
            )
        shape = given.shape
        self._num_events = shape[-1]
        super().__init__(shape[:-1], (), validate_args)

    def _check_parameters(self) -> None:
        if self.arg_constraints is not _CLASS_CONSTRAINTS or "probs" not in vars(self):
            super()._check_parameters()
        # The probabilities have just been normalized, so their sums need no check.
        elif not constraints.nonnegative._holds(self.probs):
            self._refuse("the parameter probs", constraints.simplex, self.probs)

    @constraints.dependent_property(is_discrete=True, event_dim=0)
    def support(self) -> constraints.Constraint:
        return constraints.integer_interval(0, self._num_events - 1)

    @lazy_property
    def logits(self) -> Tensor:
        return probs_to_logits(self.probs)

    @lazy_property
    def probs(self) -> Tensor:
        return logits_to_probs(self.logits)

    @property
    def param_shape(self) -> Size:
        return self._param.shape

    @property
    def mean(self) -> Tensor:
        """NaN, because classes have no order."""
        return self._param.new_full(self.batch_shape, math.nan)

    @property
    def variance(self) -> Tensor:
        return self.mean

    @property
    def mode(self) -> Tensor:
        return self._param.argmax(-1)

    def sample(self, sample_shape: _Shape = ()) -> Tensor:
        count = math.prod(sample_shape)
        shape = (*sample_shape, *self._batch_shape)
        if count == 0:
            return self.mode.expand(shape).clone()
        drawn = aten.multinomial(self.probs.detach().reshape(-1, self._num_events), count, True)
        return (drawn if count == 1 else drawn.t()).reshape(shape)

    def log_prob(self, value: Tensor) -> Tensor:
        return _kernels.categorical_log_prob(self._checked(value), self.logits)

    def entropy(self) -> Tensor:
        return _kernels.categorical_entropy(self.probs, self.logits)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return self._across_batch(aten.arange(self._num_events, device=self._param.device), expand)


class _OverClasses(Distribution):
    """The base of the distributions of a vector with an element for each class of a Categorical."""

    arg_constraints: ClassVar[Any] = _CLASS_CONSTRAINTS
    _batched: ClassVar[tuple[str, ...]] = ("_categorical",)

    def __init__(
        self, probs: Tensor | None = None, logits: Tensor | None = None, validate_args: bool | None = None
    ) -> None:
        self._categorical = Categorical(probs, logits, validate_args)
        super().__init__(self._categorical.batch_shape, self.param_shape[-1:], validate_args)

    def _check_parameters(self) -> None:
        # The Categorical has checked its own.
        if self.arg_constraints is not _CLASS_CONSTRAINTS:
            super()._check_parameters()

    @property
    def _param(self) -> Tensor:
        return self._categorical._param

    @property
    def probs(self) -> Tensor:
        return self._categorical.probs

    @property
    def logits(self) -> Tensor:
        return self._categorical.logits

    @property
    def param_shape(self) -> Size:
        return self._categorical.param_shape


class OneHotCategorical(_OverClasses):
    support = constraints.one_hot
    has_enumerate_support = True

    def _one_hot(self, indices: Tensor) -> Tensor:
        return self._param.new_zeros((*indices.shape, *self.event_shape)).scatter(
            -1, indices.unsqueeze(-1), 1
        )

    @property
    def mean(self) -> Tensor:
        return self.probs

    @property
    def mode(self) -> Tensor:
        return self._one_hot(self._categorical.mode)

    @property
    def variance(self) -> Tensor:
        return self.probs * (1 - self.probs)

    def sample(self, sample_shape: _Shape = ()) -> Tensor:
        return self._one_hot(self._categorical.sample(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        return _kernels.categorical_log_prob(self._checked(value).max(-1)[1], self.logits)

    def entropy(self) -> Tensor:
        return self._categorical.entropy()

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return self._across_batch(
            self._one_hot(aten.arange(self.event_shape[0], device=self._param.device)), expand
        )


class OneHotCategoricalStraightThrough(OneHotCategorical):
    """The gradient of a sample goes to the probabilities unchanged."""

    has_rsample = True

    def rsample(self, sample_shape: _Shape = ()) -> Tensor:
        return self.sample(sample_shape) + (self.probs - self.probs.detach())


class Multinomial(_OverClasses):
    """How often each class occurs in `total_count` draws.

    `log_prob` takes counts of any smaller total too.
    """

    _shared = ("total_count",)

    def __init__(
        self,
        total_count: int = 1,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        if not isinstance(total_count, int):
            raise NotImplementedError("total_count must be one int for the whole batch")
        if total_count < 0:
            raise ValueError(f"total_count must not be negative, but is {total_count}")
        self.total_count = total_count
        super().__init__(probs, logits, validate_args)

    @constraints.dependent_property(is_discrete=True, event_dim=1)
    def support(self) -> constraints.Constraint:
        return constraints.multinomial(self.total_count)

    @property
    def mean(self) -> Tensor:
        return self.probs * self.total_count

    @property
    def variance(self) -> Tensor:
        return self.mean * (1 - self.probs)

    def sample(self, sample_shape: _Shape = ()) -> Tensor:
        probs = self.probs.detach()
        if self.total_count <= 16 * self.event_shape[0]:
            draws = self._categorical.sample((self.total_count, *sample_shape)).movedim(0, -1)
            return probs.new_zeros(self._extended_shape(sample_shape)).scatter_add(
                -1, draws, probs.new_ones(draws.shape)
            )
        # For many draws, each class in turn takes a binomial share of those that are left.
        shares = (probs / probs.flip(-1).cumsum(-1).flip(-1)).nan_to_num(0.0).clamp(max=1).double()
        left = shares.new_full((*sample_shape, *self.batch_shape), self.total_count)
        counts = []
        for share in shares.unbind(-1):
            counts.append(aten.binomial(left, share))
            left = left - counts[-1]
        return aten.stack(counts, -1).to(probs.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        counts = self._checked(value).to(self.logits.dtype)
        logits = aten.where((counts == 0) & self.logits.isinf(), 0, self.logits)
        return (counts.sum(-1) + 1).lgamma() + (counts * logits - (counts + 1).lgamma()).sum(-1)

    def entropy(self) -> Tensor:
        # The mean of each log(count!) is a sum over the binomial distribution of that count.
        each = Binomial(self.total_count, self.probs, validate_args=False)
        counts = each.enumerate_support(False)
        log_factorials = (each.log_prob(counts).exp() * (counts + 1).lgamma()).sum((0, -1))
        return (
            self.total_count * self._categorical.entropy()
            - math.lgamma(self.total_count + 1)
            + log_factorials
        )
