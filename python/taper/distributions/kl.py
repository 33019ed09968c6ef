"""The Kullback-Leibler divergence, for each pair of families where it has a closed form."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

from .._C import Tensor
from ..ops import aten
from ._categorical import Categorical, OneHotCategorical
from ._combined import Independent, TransformedDistribution
from ._counts import Bernoulli, Binomial, Geometric, Poisson
from ._location_scale import _LOG_TWO_PI, Cauchy, Gumbel, Laplace, Normal, Uniform
from ._multivariate import LowRankMultivariateNormal, MultivariateNormal
from ._positive import Exponential, Gamma, HalfNormal, Pareto
from ._proportions import Beta, ContinuousBernoulli, Dirichlet
from .distribution import Distribution
from .exp_family import ExponentialFamily
from .utils import _broadcast_shapes, _kernels, _log_beta, _sum_rightmost, euler_constant

__all__ = ["kl_divergence", "register_kl"]

_Rule = Callable[[Any, Any], Tensor]
_KL_REGISTRY: dict[tuple[type, type], _Rule] = {}


def register_kl(type_p: type, type_q: type) -> Callable[[_Rule], _Rule]:
    """A decorator that registers a function of p and q as the divergence for these classes and their
    subclasses.
    """
    for kind in (type_p, type_q):
        if not isinstance(kind, type):
            raise TypeError(f"expected a class of distributions, not {kind!r}")

    def register(rule: _Rule) -> _Rule:
        _KL_REGISTRY[type_p, type_q] = rule
        _rule_for.cache_clear()
        return rule

    return register


@functools.cache
def _rule_for(type_p: type, type_q: type) -> _Rule:
    """Finds the rule for the nearest base classes. If p and q disagree on which is nearest, p decides."""
    bases_p, bases_q = type_p.__mro__, type_q.__mro__
    by_p = [(p, q) for p in bases_p for q in bases_q if (p, q) in _KL_REGISTRY]
    if not by_p:
        raise NotImplementedError(f"no divergence of {type_p.__name__} from {type_q.__name__} is registered")
    by_q = min(by_p, key=lambda pair: bases_q.index(pair[1]))
    if _KL_REGISTRY[by_q] is not _KL_REGISTRY[by_p[0]]:
        pair = f"{by_p[0][0].__name__}, {by_q[1].__name__}"
        message = f"two rules fit equally well. Choose one with register_kl({pair})"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return _KL_REGISTRY[by_p[0]]


def kl_divergence(p: Distribution, q: Distribution) -> Tensor:
    """Returns the mean under p of log(p(x) / q(x)), for each distribution in the broadcast batches."""
    return _rule_for(type(p), type(q))(p, q)  # type: ignore[arg-type]


def _register_all(families_p: tuple[type, ...], families_q: tuple[type, ...], rule: _Rule) -> None:
    _KL_REGISTRY.update({(p, q): rule for p in families_p for q in families_q})


def _within(family: type) -> Callable[[_Rule], _Rule]:
    return register_kl(family, family)


def _infinite_where(condition: Tensor, divergence: Tensor) -> Tensor:
    return aten.where(condition, math.inf, divergence)


# Two distributions of one family.


@_within(Normal)
def _normals(p: Normal, q: Normal) -> Tensor:
    return _kernels.normal_kl(p.loc, p.scale, q.loc, q.scale)


def _outcome(chance_p: Tensor, chance_q: Tensor, log_ratio: Tensor) -> Tensor:
    """Returns the term of one outcome. An outcome that p never has adds nothing, whatever q says."""
    is_absent = chance_p == 0
    term = chance_p * aten.where(is_absent | (chance_q == 0), 0, log_ratio)
    return _infinite_where((chance_q == 0) & ~is_absent, term)


@_within(Categorical)
@_within(OneHotCategorical)
def _categoricals(p: Any, q: Any) -> Tensor:
    return _outcome(p.probs, q.probs, p.logits - q.logits).sum(-1)


@_within(Bernoulli)
def _bernoullis(p: Any, q: Any) -> Tensor:
    success = _outcome(p.probs, q.probs, aten.log_sigmoid(p.logits) - aten.log_sigmoid(q.logits))
    return success + _outcome(
        1 - p.probs, 1 - q.probs, aten.log_sigmoid(-p.logits) - aten.log_sigmoid(-q.logits)
    )


def _one_trial(p: Any, q: Any) -> Tensor:
    return p.probs * (p.logits - q.logits) + (-p.probs).log1p() - (-q.probs).log1p()


@_within(Binomial)
def _binomials(p: Binomial, q: Binomial) -> Tensor:
    if (p.total_count < q.total_count).any():
        raise NotImplementedError("the divergence of a Binomial from one with more trials has no closed form")
    return _infinite_where(p.total_count > q.total_count, p.total_count * _one_trial(p, q))


@_within(Geometric)
def _geometrics(p: Geometric, q: Geometric) -> Tensor:
    return -p.entropy() - (-q.probs).log1p() / p.probs - q.logits


@_within(Poisson)
def _poissons(p: Poisson, q: Poisson) -> Tensor:
    return aten.xlogy(p.rate, p.rate / q.rate) + q.rate - p.rate


@_within(Dirichlet)
def _dirichlets(p: Dirichlet, q: Dirichlet) -> Tensor:
    volumes = q._log_normalizer(q.concentration) - p._log_normalizer(p.concentration)
    return volumes + ((p.concentration - q.concentration) * p._mean_logs()).sum(-1)


@_within(Beta)
def _betas(p: Beta, q: Beta) -> Tensor:
    return _dirichlets(p._dirichlet, q._dirichlet)


@_within(Exponential)
def _exponentials(p: Exponential, q: Exponential) -> Tensor:
    ratio = q.rate / p.rate
    return ratio - 1 - ratio.log()


@_within(Gamma)
def _gammas(p: Gamma, q: Gamma) -> Tensor:
    a, b, ratio = p.concentration, q.concentration, q.rate / p.rate
    return (a - b) * a.digamma() + b.lgamma() - a.lgamma() + a * (ratio - 1) - b * ratio.log()


@_within(Laplace)
def _laplaces(p: Laplace, q: Laplace) -> Tensor:
    gap = (p.loc - q.loc).abs()
    return (gap + p.scale * (-gap / p.scale).exp()) / q.scale - 1 - (p.scale / q.scale).log()


@_within(Cauchy)
def _cauchys(p: Cauchy, q: Cauchy) -> Tensor:
    return (((p.scale - q.scale).square() + (p.loc - q.loc).square()) / (4 * p.scale * q.scale)).log1p()


@_within(HalfNormal)
def _half_normals(p: HalfNormal, q: HalfNormal) -> Tensor:
    return _normals(p.base_dist, q.base_dist)


@_within(Pareto)
def _paretos(p: Pareto, q: Pareto) -> Tensor:
    ratio = q.alpha / p.alpha
    return _infinite_where(p.scale < q.scale, q.alpha * (p.scale / q.scale).log() + ratio - 1 - ratio.log())


def _require_same_events(p: Distribution, q: Distribution) -> None:
    if p.event_shape != q.event_shape:
        raise ValueError(f"the events have the shapes {tuple(p.event_shape)} and {tuple(q.event_shape)}")


def _normal_vectors(p: Any, q: Any) -> Tensor:
    _require_same_events(p, q)
    # The trace of q's precision times p's covariance is the sum of the lengths of the columns of its root.
    root, diagonal = p._root()
    extra_dims = max(len(q.batch_shape) + 2 - root.ndim, 0)
    trace = q._distance(root[(None,) * extra_dims].movedim(-1, 0)).sum(0)
    if diagonal is not None:
        trace = trace + (diagonal * q._precision_diagonal()).sum(-1)
    return (trace + q._distance(p.loc - q.loc) - p.event_shape[0]) / 2 + q._half_log_det() - p._half_log_det()


_NORMAL_VECTORS = (MultivariateNormal, LowRankMultivariateNormal)
_register_all(_NORMAL_VECTORS, _NORMAL_VECTORS, _normal_vectors)


@_within(Independent)
def _independents(p: Independent, q: Independent) -> Tensor:
    if p.reinterpreted_batch_ndims != q.reinterpreted_batch_ndims:
        raise NotImplementedError("two Independent distributions must join as many dimensions")
    return _sum_rightmost(kl_divergence(p.base_dist, q.base_dist), p.reinterpreted_batch_ndims)


@_within(TransformedDistribution)
def _transformed(p: TransformedDistribution, q: TransformedDistribution) -> Tensor:
    if p.transforms != q.transforms or p.event_shape != q.event_shape:
        raise NotImplementedError(
            "two transformed distributions must have equal transforms and shapes of events"
        )
    return kl_divergence(p.base_dist, q.base_dist)


@_within(ExponentialFamily)
def _exponential_families(p: ExponentialFamily, q: ExponentialFamily) -> Tensor:
    if type(p) is not type(q):
        raise NotImplementedError(
            f"no divergence of {type(p).__name__} from {type(q).__name__} is registered"
        )
    return p._mean_exponent(p) - p._mean_exponent(q)


# Any other divergence is the cross-entropy less p's entropy. The log-density of q is linear in a few
# functions of x, so the cross-entropy needs only their means under p.


def _mean_log_between(low: Tensor, high: Tensor) -> Tensor:
    return (aten.xlogy(high, high) - aten.xlogy(low, low)) / (high - low) - 1


def _mean_log(p: Any) -> Tensor:
    if isinstance(p, Uniform):
        return _mean_log_between(p.low, p.high)
    if isinstance(p, Beta):
        return p._dirichlet._mean_logs()[..., 0]
    if isinstance(p, Pareto):
        return p.scale.log() + 1 / p.alpha
    return -euler_constant - p.rate.log()  # An Exponential.


def _log_mean_decay(p: Any, rate: Tensor) -> Tensor:
    """The logarithm of the mean of exp(-rate * x)."""
    if isinstance(p, Uniform):
        span = rate * (p.high - p.low)
        return (-(-span).expm1() / span).log() - rate * p.low
    if isinstance(p, Normal):
        return (rate * p.scale).square() / 2 - rate * p.loc
    if isinstance(p, Gumbel):
        return (1 + rate * p.scale).lgamma() - rate * p.loc
    return -getattr(p, "concentration", 1) * (rate / p.rate).log1p()  # A Gamma or an Exponential.


def _starts_below(p: Any, bound: Any, cross_entropy: Tensor) -> Tensor:
    """Only a Uniform among the families that come here can reach below q's support."""
    return _infinite_where(p.low < bound, cross_entropy) if isinstance(p, Uniform) else cross_entropy


def _in_unit_interval(p: Any, cross_entropy: Tensor) -> Tensor:
    return (
        _infinite_where((p.low < 0) | (p.high > 1), cross_entropy)
        if isinstance(p, Uniform)
        else cross_entropy
    )


def _to_normal(p: Any, q: Normal) -> Tensor:
    return (p.variance + (p.mean - q.loc).square()) / (2 * q.variance) + q.scale.log() + _LOG_TWO_PI / 2


def _to_exponential(p: Any, q: Exponential) -> Tensor:
    return _starts_below(p, 0, q.rate * p.mean - q.rate.log())


def _to_gamma(p: Any, q: Gamma) -> Tensor:
    volume = q.concentration.lgamma() - q.concentration * q.rate.log()
    return _starts_below(p, 0, volume + q.rate * p.mean - (q.concentration - 1) * _mean_log(p))


def _to_gumbel(p: Any, q: Gumbel) -> Tensor:
    return (
        q.scale.log() + (p.mean - q.loc) / q.scale + (_log_mean_decay(p, 1 / q.scale) + q.loc / q.scale).exp()
    )


def _to_uniform(p: Any, q: Uniform) -> Tensor:
    low, high = (p.low, p.high) if isinstance(p, Uniform) else (0, 1)
    return _infinite_where((q.low > low) | (q.high < high), q.entropy())


def _to_continuous_bernoulli(p: Any, q: ContinuousBernoulli) -> Tensor:
    return _in_unit_interval(p, q._log_normalizer(q.logits) - q.logits * p.mean)


def _uniform_to_beta(p: Uniform, q: Beta) -> Tensor:
    a, b = q.concentration1, q.concentration0
    logs = (a - 1) * _mean_log(p) + (b - 1) * _mean_log_between(1 - p.high, 1 - p.low)
    return _in_unit_interval(p, _log_beta(a, b) - logs)


def _uniform_to_pareto(p: Uniform, q: Pareto) -> Tensor:
    return _starts_below(p, q.scale, (q.alpha + 1) * _mean_log(p) - q.alpha.log() - q.alpha * q.scale.log())


def _normal_to_laplace(p: Normal, q: Laplace) -> Tensor:
    gap = p.loc - q.loc
    z = gap / (p.scale * math.sqrt(2))
    mean_distance = p.scale * math.sqrt(2 / math.pi) * (-z.square()).exp() + gap * z.erf()
    return (2 * q.scale).log() + mean_distance / q.scale


def _bernoulli_to_poisson(p: Bernoulli, q: Poisson) -> Tensor:
    return q.rate - p.probs * q.rate.log()


def _less_entropy(cross_entropy: _Rule, p: Distribution, q: Distribution) -> Tensor:
    return cross_entropy(p, q) - p.entropy()


def _always_infinite(p: Distribution, q: Distribution) -> Tensor:
    return p.variance.detach().new_full(_broadcast_shapes(p.batch_shape, q.batch_shape), math.inf)


# Each row has the family of q, its cross-entropy, and the families of p for which that is written.
_CROSS_ENTROPIES: list[tuple[type, _Rule, tuple[type, ...]]] = [
    (Normal, _to_normal, (Beta, ContinuousBernoulli, Exponential, Gamma, Gumbel, Laplace, Pareto, Uniform)),
    (Exponential, _to_exponential, (Beta, ContinuousBernoulli, Gamma, Pareto, Uniform)),
    (Gamma, _to_gamma, (Beta, Exponential, Pareto, Uniform)),
    (Gumbel, _to_gumbel, (Exponential, Gamma, Gumbel, Normal, Uniform)),
    (Uniform, _to_uniform, (Beta, ContinuousBernoulli, Uniform)),
    (ContinuousBernoulli, _to_continuous_bernoulli, (Beta, ContinuousBernoulli, Uniform)),
    (Beta, _uniform_to_beta, (Uniform,)),
    (Pareto, _uniform_to_pareto, (Uniform,)),
    (Laplace, _normal_to_laplace, (Normal,)),
    (Poisson, _bernoulli_to_poisson, (Bernoulli,)),
]
for _family_q, _cross_entropy, _families_p in _CROSS_ENTROPIES:
    _register_all(_families_p, (_family_q,), functools.partial(_less_entropy, _cross_entropy))

# In these pairs, p always has mass where q has none.
_ON_THE_LINE = (Gumbel, Laplace, Normal)
_register_all(
    (*_ON_THE_LINE, Exponential, Gamma, Pareto), (Beta, ContinuousBernoulli, Uniform), _always_infinite
)
_register_all((*_ON_THE_LINE, Exponential, Gamma, Beta, ContinuousBernoulli), (Pareto,), _always_infinite)
_register_all(_ON_THE_LINE, (Exponential, Gamma), _always_infinite)
_register_all((Poisson,), (Bernoulli, Binomial), _always_infinite)
