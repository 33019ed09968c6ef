"""`Distribution`, the base class: shapes, the checks of parameters and samples, and `expand`."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from .._C import Size, Tensor
from ..autograd import no_grad
from . import constraints
from .utils import broadcast_all, lazy_property

if TYPE_CHECKING:
    from typing_extensions import Self

__all__ = ["Distribution"]

_Shape = Sequence[int]
_NO_DIMS = Size()


class Distribution:
    """A batch of distributions. A draw has the shape `sample_shape + batch_shape + event_shape`.

    A subclass names the sets of its parameters in `arg_constraints`, and that of its samples in `support`.
    """

    has_rsample: Any = False
    has_enumerate_support: Any = False
    _validate_args = __debug__
    # What `expand` carries over: the tensors and distributions whose first dimensions are the batch's, and
    # the attributes that do not depend on the batch. Those that are not set, as lazy ones may not be, are
    # left out.
    _batched: ClassVar[tuple[str, ...]] = ()
    _shared: ClassVar[tuple[str, ...]] = ()

    @staticmethod
    def set_default_validate_args(value: bool) -> None:
        if value not in (True, False):
            raise ValueError(f"the default must be True or False, not {value!r}")
        Distribution._validate_args = value

    def __init__(
        self,
        batch_shape: _Shape = _NO_DIMS,
        event_shape: _Shape = _NO_DIMS,
        validate_args: bool | None = None,
    ) -> None:
        self._batch_shape = batch_shape if type(batch_shape) is Size else Size(batch_shape)
        self._event_shape = event_shape if type(event_shape) is Size else Size(event_shape)
        if validate_args is not None:
            self._validate_args = validate_args
        if self._validate_args:
            self._check_parameters()

    def _check_parameters(self) -> None:
        try:
            wanted = self.arg_constraints
        except NotImplementedError:
            self._warn_unchecked("arg_constraints")
            return
        for name, constraint in wanted.items():
            value = self.__dict__.get(name)
            if value is None:
                if isinstance(getattr(type(self), name, None), lazy_property):
                    continue
                value = getattr(self, name)
            if not isinstance(constraint, constraints._Dependent) and not constraint._holds(value):
                self._refuse(f"the parameter {name}", constraint, value)

    def _warn_unchecked(self, missing: str) -> None:
        message = f"{type(self).__name__} has no `{missing}`. Define it, or pass validate_args=False"
        warnings.warn(message, stacklevel=4)

    def _refuse(self, what: str, constraint: constraints.Constraint, value: Tensor) -> None:
        raise ValueError(
            f"{what} of {type(self).__name__} must satisfy the constraint {constraint!r}, but is\n{value!r}"
        )

    def _validate_sample(self, value: Tensor) -> None:
        if not isinstance(value, Tensor):
            raise ValueError(f"a value must be a tensor, not a {type(value).__name__}")
        shape, event = value.shape, self._event_shape
        if event and shape[-len(event) :] != event:
            raise ValueError(
                f"a value's shape must end in the event's, {tuple(event)}, but is {tuple(shape)}"
            )
        if shape != self._batch_shape or event:
            own = self._batch_shape + event
            if any(a != b and a != 1 and b != 1 for a, b in zip(shape[::-1], own[::-1])):
                raise ValueError(
                    f"a value of shape {tuple(shape)} does not broadcast with the distribution's {tuple(own)}"
                )
        try:
            support = self.support
        except NotImplementedError:
            self._warn_unchecked("support")
            return
        if not support._holds(value):
            self._refuse("a value in the support", support, value)

    def _checked(self, value: Tensor) -> Tensor:
        """Returns the argument of `log_prob` or `cdf`. Where nothing is validated, it may be a number."""
        if self._validate_args:
            self._validate_sample(value)
        return value if isinstance(value, Tensor) else broadcast_all(value)[0]

    def _extended_shape(self, sample_shape: _Shape = _NO_DIMS) -> Size:
        return Size((*sample_shape, *self._batch_shape, *self._event_shape))

    def _get_checked_instance(self, cls: type, _instance: Any = None) -> Any:
        """Returns the object that `cls.expand` fills in."""
        if _instance is not None:
            return _instance
        if type(self).__init__ is not cls.__init__:  # type: ignore[misc]
            raise NotImplementedError(
                f"{type(self).__name__} has its own __init__, so it needs its own expand"
            )
        return object.__new__(type(self))

    def expand(self, batch_shape: _Shape, _instance: Any = None) -> Self:
        """Returns the same distributions in a larger batch. The parameters are views, and not copies."""
        if not self._batched:
            raise NotImplementedError(f"{type(self).__name__} has no expand")
        built_in = next(cls for cls in type(self).__mro__ if cls.__module__.startswith(f"{__package__}."))
        new = self._get_checked_instance(built_in, _instance)
        own = vars(self)
        for name in own.keys() & self._batched:
            part = own[name]
            shape = part.batch_shape if isinstance(part, Distribution) else part.shape
            vars(new)[name] = part.expand((*batch_shape, *shape[len(self._batch_shape) :]))
        vars(new).update((name, own[name]) for name in own.keys() & self._shared)
        Distribution.__init__(new, batch_shape, self._event_shape, False)
        new._validate_args = self._validate_args
        return new

    @property
    def batch_shape(self) -> Size:
        return self._batch_shape

    @property
    def event_shape(self) -> Size:
        return self._event_shape

    def _missing(self, name: str) -> NotImplementedError:
        return NotImplementedError(f"{type(self).__name__} has no {name}")

    if TYPE_CHECKING:  # A subclass may define each of these as an attribute or as a property.
        arg_constraints: ClassVar[Any]
        support: Any
    else:

        @property
        def arg_constraints(self):
            raise self._missing("arg_constraints")

        @property
        def support(self):
            raise self._missing("support")

    @property
    def mean(self) -> Tensor:
        raise self._missing("mean")

    @property
    def mode(self) -> Tensor:
        raise self._missing("mode")

    @property
    def variance(self) -> Tensor:
        raise self._missing("variance")

    @property
    def stddev(self) -> Tensor:
        return self.variance.sqrt()

    def sample(self, sample_shape: _Shape = _NO_DIMS) -> Tensor:
        with no_grad():
            return self.rsample(sample_shape)

    def rsample(self, sample_shape: _Shape = _NO_DIMS) -> Tensor:
        """Draws samples through which gradients reach the parameters."""
        raise self._missing("rsample")

    def sample_n(self, n: int) -> Tensor:
        return self.sample((n,))

    def log_prob(self, value: Tensor) -> Tensor:
        raise self._missing("log_prob")

    def cdf(self, value: Tensor) -> Tensor:
        raise self._missing("cdf")

    def icdf(self, value: Tensor) -> Tensor:
        raise self._missing("icdf")

    def enumerate_support(self, expand: bool = True) -> Tensor:
        """Returns every possible value, along a new first dimension."""
        raise self._missing("enumerate_support")

    def _across_batch(self, values: Tensor, expand: bool) -> Tensor:
        """Gives the result of `enumerate_support` the dimensions of the batch."""
        count = values.shape[0]
        values = values.view((count, *[1] * len(self._batch_shape), *self._event_shape))
        return values.expand(self._extended_shape((count,))) if expand else values

    def entropy(self) -> Tensor:
        raise self._missing("entropy")

    def perplexity(self) -> Tensor:
        return self.entropy().exp()

    def __repr__(self) -> str:
        given = [(name, vars(self)[name]) for name in self.arg_constraints if name in vars(self)]
        shown = (
            f"{name}: {value.item() if value.numel() == 1 and not value.is_meta else value.shape}"
            for name, value in given
        )
        return f"{type(self).__name__}({', '.join(shown)})"
