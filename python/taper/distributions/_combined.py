"""The distributions that are made of other distributions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from .._C import Tensor
from ..autograd import no_grad
from . import constraints
from ._categorical import Categorical
from ._transform import ComposeTransform, Transform, _with_event_dims
from .distribution import Distribution, _Shape
from .utils import _broadcast_shapes, _sum_rightmost, lazy_property

if TYPE_CHECKING:
    pass


class Independent(Distribution):
    """Joins the last dimensions of a batch into one event, whose elements are independent."""

    arg_constraints: ClassVar[Any] = {}
    _batched = ("base_dist",)
    _shared = ("reinterpreted_batch_ndims",)

    def __init__(
        self,
        base_distribution: Distribution,
        reinterpreted_batch_ndims: int,
        validate_args: bool | None = None,
    ) -> None:
        batch = base_distribution.batch_shape
        if not 0 <= reinterpreted_batch_ndims <= len(batch):
            raise ValueError(
                f"a batch of shape {tuple(batch)} has no {reinterpreted_batch_ndims} dimensions to join"
            )
        self.base_dist = base_distribution
        self.reinterpreted_batch_ndims = reinterpreted_batch_ndims
        kept = len(batch) - reinterpreted_batch_ndims
        super().__init__(batch[:kept], batch[kept:] + base_distribution.event_shape, validate_args)

    has_rsample = property(lambda self: self.base_dist.has_rsample)
    has_enumerate_support = property(
        lambda self: not self.reinterpreted_batch_ndims and self.base_dist.has_enumerate_support
    )
    support = constraints.dependent_property(
        lambda self: _with_event_dims(self.base_dist.support, len(self.event_shape))
    )

    @property
    def mean(self) -> Tensor:
        return self.base_dist.mean

    @property
    def mode(self) -> Tensor:
        return self.base_dist.mode

    @property
    def variance(self) -> Tensor:
        return self.base_dist.variance

    def sample(self, sample_shape: _Shape = ()) -> Tensor:
        return self.base_dist.sample(sample_shape)

    def rsample(self, sample_shape: _Shape = ()) -> Tensor:
        return self.base_dist.rsample(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        return _sum_rightmost(self.base_dist.log_prob(value), self.reinterpreted_batch_ndims)

    def entropy(self) -> Tensor:
        return _sum_rightmost(self.base_dist.entropy(), self.reinterpreted_batch_ndims)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        if self.reinterpreted_batch_ndims:
            raise self._missing("enumerate_support over several elements")
        return self.base_dist.enumerate_support(expand)

    def __repr__(self) -> str:
        return f"Independent({self.base_dist!r}, {self.reinterpreted_batch_ndims})"


class TransformedDistribution(Distribution):
    """The distribution of a sample of `base_distribution` after each of the transforms in turn."""

    arg_constraints: ClassVar[Any] = {}
    _batched: ClassVar[tuple[str, ...]] = ("base_dist",)
    _shared: ClassVar[tuple[str, ...]] = ("transforms",)
    base_dist: Any
    transforms: Any

    def __init__(
        self,
        base_distribution: Distribution,
        transforms: Transform | Sequence[Transform],
        validate_args: bool | None = None,
    ) -> None:
        parts = [transforms] if isinstance(transforms, Transform) else transforms
        if not isinstance(parts, (list, tuple)) or not all(isinstance(part, Transform) for part in parts):
            raise ValueError(f"expected a Transform or a list of them, not {transforms!r}")
        whole = ComposeTransform(parts)
        base = base_distribution
        base_dims = len(base.event_shape)
        dims_in, dims_out = whole.domain.event_dim, whole.codomain.event_dim
        base_shape = base._extended_shape()
        if len(base_shape) < dims_in:
            raise ValueError(
                f"the transforms need {dims_in} dimensions, but the base has shape {tuple(base_shape)}"
            )
        # The transforms' parameters may broadcast the base, whose copies must then be drawn independently.
        shape = whole.forward_shape(base_shape)
        needed = tuple(whole.inverse_shape(shape))
        if needed != base_shape:
            base = base.expand(needed[: len(needed) - base_dims])
        self.base_dist = Independent(base, dims_in - base_dims) if dims_in > base_dims else base
        self.transforms = list(parts)
        batch_dims = len(shape) - dims_out - max(base_dims - dims_in, 0)
        super().__init__(shape[:batch_dims], shape[batch_dims:], validate_args)

    has_rsample = property(lambda self: self.base_dist.has_rsample)

    @constraints.dependent_property(is_discrete=False)
    def support(self) -> constraints.Constraint:
        if not self.transforms:
            return self.base_dist.support
        return _with_event_dims(self.transforms[-1].codomain, len(self.event_shape))

    def _transformed(self, x: Tensor) -> Tensor:
        for transform in self.transforms:
            x = transform(x)
        return x

    def sample(self, sample_shape: _Shape = ()) -> Tensor:
        with no_grad():
            return self._transformed(self.base_dist.sample(sample_shape))

    def rsample(self, sample_shape: _Shape = ()) -> Tensor:
        return self._transformed(self.base_dist.rsample(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        y = self._checked(value)
        dims = len(self.event_shape)
        stretches = []
        for transform in reversed(self.transforms):
            x = transform.inv(y)
            # The event's dimensions that the transform takes as a batch.
            beyond = dims - transform.codomain.event_dim
            stretches.append(_sum_rightmost(transform.log_abs_det_jacobian(x, y), beyond))
            y, dims = x, beyond + transform.domain.event_dim
        result = _sum_rightmost(self.base_dist.log_prob(y), dims - len(self.base_dist.event_shape))
        for stretch in stretches:
            result = result - stretch
        return result

    def _monotonize_cdf(self, value: Tensor) -> Tensor:
        """Turns a probability into its complement where the transforms together are a falling function."""
        sign = ComposeTransform(self.transforms).sign
        return value if isinstance(sign, int) and sign == 1 else (value - 0.5) * sign + 0.5

    def cdf(self, value: Tensor) -> Tensor:
        for transform in reversed(self.transforms):
            value = transform.inv(value)
        return self._monotonize_cdf(self.base_dist.cdf(value))

    def icdf(self, value: Tensor) -> Tensor:
        return self._transformed(self.base_dist.icdf(self._monotonize_cdf(value)))


class _TransformedFamily(TransformedDistribution):
    """A family with parameters of its own. Its base and its transforms are made from those on first use."""

    has_rsample: Any = True
    _shared: ClassVar[tuple[str, ...]] = ()

    def __init__(self, batch_shape: _Shape, validate_args: bool | None) -> None:
        Distribution.__init__(self, batch_shape, (), validate_args)

    def _base(self) -> Distribution:
        raise NotImplementedError

    def _transforms(self) -> list[Transform]:
        raise NotImplementedError

    @lazy_property
    def base_dist(self) -> Distribution:
        return self._base()

    @lazy_property
    def transforms(self) -> list[Transform]:
        return self._transforms()

    def sample(self, sample_shape: _Shape = ()) -> Tensor:
        return Distribution.sample(self, sample_shape)


class MixtureSameFamily(Distribution):
    """A mixture.

    The last dimension of the components' batch lists them, and a Categorical gives their weights.
    """

    arg_constraints: ClassVar[Any] = {}
    _batched = ("_mixture_distribution", "_component_distribution")

    def __init__(
        self,
        mixture_distribution: Categorical,
        component_distribution: Distribution,
        validate_args: bool | None = None,
    ) -> None:
        weights, components = mixture_distribution, component_distribution
        if not isinstance(weights, Categorical) or not isinstance(components, Distribution):
            raise ValueError(
                "a mixture takes a Categorical of its weights, and a Distribution of its components"
            )
        if components.batch_shape[-1:] != weights.param_shape[-1:]:
            raise ValueError(
                f"there are {weights.param_shape[-1]} weights, but the components have the batch shape "
                f"{tuple(components.batch_shape)}"
            )
        try:
            batch = _broadcast_shapes(weights.batch_shape, components.batch_shape[:-1])
        except RuntimeError as error:
            raise ValueError(f"the weights do not fit the components: {error}") from None
        if batch != components.batch_shape[:-1]:
            components = components.expand((*batch, components.batch_shape[-1]))
        self._mixture_distribution = weights if weights.batch_shape == batch else weights.expand(batch)
        self._component_distribution = components
        super().__init__(batch, components.event_shape, validate_args)

    support = constraints.dependent_property(
        lambda self: constraints.MixtureSameFamilyConstraint(self._component_distribution.support)
    )

    @property
    def mixture_distribution(self) -> Categorical:
        return self._mixture_distribution

    @property
    def component_distribution(self) -> Distribution:
        return self._component_distribution

    def _beside_components(self, value: Tensor) -> Tensor:
        return value.unsqueeze(-1 - len(self.event_shape))

    def _weighted_sum(self, values: Tensor) -> Tensor:
        """Averages something that each component has for each element of an event."""
        weights = self._mixture_distribution.probs
        event_dims = len(self.event_shape)
        return (weights.reshape((*weights.shape, *[1] * event_dims)) * values).sum(-1 - event_dims)

    @property
    def mean(self) -> Tensor:
        return self._weighted_sum(self._component_distribution.mean)

    @property
    def variance(self) -> Tensor:
        offsets = self._component_distribution.mean - self._beside_components(self.mean)
        return self._weighted_sum(self._component_distribution.variance + offsets.square())

    def cdf(self, value: Tensor) -> Tensor:
        return (
            self._component_distribution.cdf(self._beside_components(value))
            * self._mixture_distribution.probs
        ).sum(-1)

    def log_prob(self, value: Tensor) -> Tensor:
        each = self._component_distribution.log_prob(self._beside_components(self._checked(value)))
        return (each + self._mixture_distribution.logits.log_softmax(-1)).logsumexp(-1)

    def sample(self, sample_shape: _Shape = ()) -> Tensor:
        chosen = self._mixture_distribution.sample(sample_shape)
        dim, event = chosen.ndim, self.event_shape
        index = chosen.reshape((*chosen.shape, *[1] * (len(event) + 1))).expand((*chosen.shape, 1, *event))
        return self._component_distribution.sample(sample_shape).gather(dim, index).squeeze(dim)

    def __repr__(self) -> str:
        return f"MixtureSameFamily({self._mixture_distribution!r}, {self._component_distribution!r})"
