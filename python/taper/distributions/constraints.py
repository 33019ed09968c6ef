"""The sets in which the parameters and the samples of distributions lie."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, overload

from .. import _C
from .._C import Tensor
from ..ops import aten
from .utils import _diagonal, _kernels, _limits_of

__all__ = [
    "Constraint",
    "MixtureSameFamilyConstraint",
    "boolean",
    "cat",
    "corr_cholesky",
    "dependent",
    "dependent_property",
    "greater_than",
    "greater_than_eq",
    "half_open_interval",
    "independent",
    "integer_interval",
    "interval",
    "is_dependent",
    "less_than",
    "lower_cholesky",
    "lower_triangular",
    "multinomial",
    "nonnegative",
    "nonnegative_integer",
    "one_hot",
    "positive",
    "positive_definite",
    "positive_integer",
    "positive_semidefinite",
    "real",
    "real_vector",
    "simplex",
    "square",
    "stack",
    "symmetric",
    "unit_interval",
]

# How far from 1 a sum of probabilities may be, and how far from symmetric a matrix.
_TOLERANCE = 1e-6


def _all_within(value: Tensor, *bounds: Any) -> bool:
    """A meta or a fake tensor has no data that could be outside a set."""
    try:
        return _kernels.all_within(value, *bounds)
    except _C.Error:
        if value.is_meta or _C._is_fake(value):
            return True
        raise


class Constraint:
    """A set of values. `event_dim` is the number of rightmost dimensions that make up one value."""

    is_discrete = False
    event_dim = 0

    def __init_subclass__(cls) -> None:
        # A shortcut of a base class knows nothing of a subclass's own check.
        if "check" in vars(cls) and "_holds" not in vars(cls):
            cls._holds = Constraint._holds  # type: ignore[method-assign]

    def check(self, value: Tensor) -> Tensor:
        """Returns, for each value in the batch, whether it is in the set."""
        raise NotImplementedError(f"{type(self).__name__} has no check")

    def _holds(self, value: Tensor) -> bool:
        """Returns whether all values are in the set. The common sets answer in one pass."""
        return _all_within(self.check(value), 1, 1)

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value}" for name, value in vars(self).items())
        return f"{type(self).__name__.lstrip('_')}({arguments})"


class _Dependent(Constraint):
    """Stands for a set that depends on a distribution's parameters, where only its class is known."""

    def __init__(self, *, is_discrete: Any = NotImplemented, event_dim: Any = NotImplemented) -> None:
        self._known = {"is_discrete": is_discrete, "event_dim": event_dim}

    def _require(self, name: str) -> Any:
        if self._known[name] is NotImplemented:
            raise NotImplementedError(f"{name} depends on the distribution. Ask an instance, not its class")
        return self._known[name]

    is_discrete: Any = property(lambda self: self._require("is_discrete"))
    event_dim: Any = property(lambda self: self._require("event_dim"))

    def __call__(self, **known: Any) -> _Dependent:
        return _Dependent(**self._known | known)

    def check(self, value: Tensor) -> Tensor:
        raise ValueError("the constraint depends on the distribution. Ask an instance, not its class")

    def __repr__(self) -> str:
        return "Dependent()"


class _DependentProperty(property, _Dependent):
    """A property that is a dependent constraint when it is read from the class."""

    def __init__(self, fn: Callable[..., Any] | None = None, **known: Any) -> None:
        property.__init__(self, fn)
        _Dependent.__init__(self, **known)

    def __call__(self, fn: Callable[..., Any]) -> Any:  # type: ignore[override]
        return _DependentProperty(fn, **self._known)


def is_dependent(constraint: Any) -> bool:
    return isinstance(constraint, _Dependent)


def _all_rightmost(mask: Tensor, count: int) -> Tensor:
    return mask.flatten(-count).all(-1) if count else mask


class _IndependentConstraint(Constraint):
    """Makes one value of the last `reinterpreted_batch_ndims` dimensions of another constraint's batch."""

    def __init__(self, base_constraint: Constraint, reinterpreted_batch_ndims: int) -> None:
        if reinterpreted_batch_ndims < 0:
            raise ValueError(f"a number of dimensions cannot be {reinterpreted_batch_ndims}")
        self.base_constraint = base_constraint
        self.reinterpreted_batch_ndims = reinterpreted_batch_ndims

    is_discrete: Any = property(lambda self: self.base_constraint.is_discrete)
    event_dim: Any = property(lambda self: self.base_constraint.event_dim + self.reinterpreted_batch_ndims)

    def check(self, value: Tensor) -> Tensor:
        _require_dims(value, self.event_dim)
        return _all_rightmost(self.base_constraint.check(value), self.reinterpreted_batch_ndims)

    def _holds(self, value: Tensor) -> bool:
        _require_dims(value, self.event_dim)
        return self.base_constraint._holds(value)

    def __repr__(self) -> str:
        return f"IndependentConstraint({self.base_constraint!r}, {self.reinterpreted_batch_ndims})"


def _require_dims(value: Tensor, count: int) -> None:
    if value.ndim < count:
        raise ValueError(f"a value needs at least {count} dimensions, but has {value.ndim}")


class MixtureSameFamilyConstraint(Constraint):
    """The values that are in the support of every component of a mixture."""

    def __init__(self, base_constraint: Constraint) -> None:
        self.base_constraint = base_constraint

    is_discrete: Any = property(lambda self: self.base_constraint.is_discrete)
    event_dim: Any = property(lambda self: self.base_constraint.event_dim)

    def check(self, value: Tensor) -> Tensor:
        _require_dims(value, self.event_dim)
        return self.base_constraint.check(value.unsqueeze(-1 - self.event_dim)).all(-1)

    def __repr__(self) -> str:
        return f"MixtureSameFamilyConstraint({self.base_constraint!r})"


class _Range(Constraint):
    """The numbers, or if it is discrete the integers, between two bounds. A bound may be a tensor."""

    lower_bound: Any = -math.inf
    upper_bound: Any = math.inf
    _is_open = (False, False)

    def check(self, value: Tensor) -> Tensor:
        open_low, open_high = self._is_open
        above = value > self.lower_bound if open_low else value >= self.lower_bound
        inside = above & (value < self.upper_bound if open_high else value <= self.upper_bound)
        return inside & (value % 1 == 0) if self.is_discrete and value.dtype.is_floating_point else inside

    def _holds(self, value: Tensor) -> bool:
        low, high = self.lower_bound, self.upper_bound
        if isinstance(low, Tensor) or isinstance(high, Tensor):
            return super()._holds(value)
        open_low, open_high = self._is_open
        return _all_within(value, low, high, open_low, open_high, self.is_discrete)


class _Real(_Range):
    pass


class _Boolean(_Range):
    is_discrete = True
    lower_bound = 0
    upper_bound = 1


class _FromBelow(_Range):
    def __init__(self, lower_bound: Any) -> None:
        self.lower_bound = lower_bound


class _FromAbove(_Range):
    def __init__(self, upper_bound: Any) -> None:
        self.upper_bound = upper_bound


class _Between(_Range):
    def __init__(self, lower_bound: Any, upper_bound: Any) -> None:
        self.lower_bound = lower_bound
        self.upper_bound = upper_bound


class _GreaterThan(_FromBelow):
    _is_open = (True, False)


class _GreaterThanEq(_FromBelow):
    pass


class _IntegerGreaterThan(_FromBelow):
    is_discrete = True


class _LessThan(_FromAbove):
    _is_open = (False, True)


class _Interval(_Between):
    pass


class _HalfOpenInterval(_Between):
    _is_open = (False, True)


class _IntegerInterval(_Between):
    is_discrete = True


class _Simplex(Constraint):
    event_dim = 1

    def check(self, value: Tensor) -> Tensor:
        # Rounding the elements alone may move their sum by an epsilon.
        eps = _limits_of(value.dtype).eps if value.dtype.is_floating_point else 0
        return (value >= 0).all(-1) & ((value.sum(-1) - 1).abs() < max(_TOLERANCE, 2 * eps))


class _OneHot(Constraint):
    is_discrete = True
    event_dim = 1

    def check(self, value: Tensor) -> Tensor:
        return boolean.check(value).all(-1) & (value.sum(-1) == 1)


class _Multinomial(Constraint):
    """Vectors of counts whose sum is at most `upper_bound`."""

    is_discrete = True
    event_dim = 1

    def __init__(self, upper_bound: Any) -> None:
        self.upper_bound = upper_bound

    def check(self, value: Tensor) -> Tensor:
        return (value >= 0).all(-1) & (value.sum(-1) <= self.upper_bound)


class _LowerTriangular(Constraint):
    event_dim = 2

    def check(self, value: Tensor) -> Tensor:
        return _all_rightmost(value == value.tril(), 2)


class _LowerCholesky(Constraint):
    event_dim = 2

    def check(self, value: Tensor) -> Tensor:
        return lower_triangular.check(value) & (_diagonal(value) > 0).all(-1)


class _CorrCholesky(Constraint):
    """The Cholesky factors of correlation matrices, whose rows have length 1."""

    event_dim = 2

    def check(self, value: Tensor) -> Tensor:
        tolerance = 10 * value.shape[-1] * _limits_of(value.dtype).eps
        lengths = value.detach().square().sum(-1).sqrt()
        return lower_cholesky.check(value) & ((lengths - 1).abs() <= tolerance).all(-1)


class _Square(Constraint):
    event_dim = 2

    def check(self, value: Tensor) -> Tensor:
        return aten.full(value.shape[:-2], value.shape[-2] == value.shape[-1], device=value.device)


class _Symmetric(_Square):
    def check(self, value: Tensor) -> Tensor:
        if value.shape[-2] != value.shape[-1]:
            return super().check(value)
        value = value.detach()
        is_symmetric = _all_rightmost(value.isclose(value.mT, atol=_TOLERANCE), 2)
        return self._narrowed(is_symmetric, value)

    def _narrowed(self, is_symmetric: Tensor, value: Tensor) -> Tensor:
        """A subclass adds its own condition."""
        return is_symmetric


class _PositiveSemidefinite(_Symmetric):
    def _narrowed(self, is_symmetric: Tensor, value: Tensor) -> Tensor:
        # The factorization needs finite values.
        finite = value.nan_to_num(0.0, 0.0, 0.0)
        return is_symmetric & (aten.linalg_eigvalsh(finite) >= 0).all(-1)


class _PositiveDefinite(_Symmetric):
    def _narrowed(self, is_symmetric: Tensor, value: Tensor) -> Tensor:
        return is_symmetric & (aten.linalg_cholesky_ex(value)[1] == 0)


class _Joined(Constraint):
    """A constraint of its own for each part of a value along a dimension."""

    def __init__(self, cseq: Sequence[Constraint], dim: int = 0) -> None:
        self.cseq = list(cseq)
        self.dim = dim

    is_discrete: Any = property(lambda self: any(part.is_discrete for part in self.cseq))
    event_dim: Any = property(lambda self: max(part.event_dim for part in self.cseq))


class _Cat(_Joined):
    def __init__(
        self, cseq: Sequence[Constraint], dim: int = 0, lengths: Sequence[int] | None = None
    ) -> None:
        super().__init__(cseq, dim)
        self.lengths = [1] * len(self.cseq) if lengths is None else list(lengths)
        if len(self.lengths) != len(self.cseq):
            raise ValueError(f"there are {len(self.lengths)} lengths for {len(self.cseq)} constraints")

    def check(self, value: Tensor) -> Tensor:
        pieces = value.split(self.lengths, self.dim)
        return aten.cat([part.check(piece) for part, piece in zip(self.cseq, pieces)], self.dim)


class _Stack(_Joined):
    @property
    def event_dim(self) -> int:  # type: ignore[override]
        inner = max(part.event_dim for part in self.cseq)
        return inner + (self.dim + inner < 0)

    def check(self, value: Tensor) -> Tensor:
        pieces = zip(self.cseq, value.unbind(self.dim), strict=True)
        return aten.stack([part.check(piece) for part, piece in pieces], self.dim)


if TYPE_CHECKING:

    @overload
    def dependent_property(fn: Callable[..., Any], **known: Any) -> Any: ...
    @overload
    def dependent_property(**known: Any) -> Callable[[Callable[..., Any]], Any]: ...
    def dependent_property(fn: Any = None, **known: Any) -> Any: ...
else:
    dependent_property = _DependentProperty

dependent = _Dependent()
independent = _IndependentConstraint
boolean = _Boolean()
one_hot = _OneHot()
nonnegative_integer = _IntegerGreaterThan(0)
positive_integer = _IntegerGreaterThan(1)
integer_interval = _IntegerInterval
real = _Real()
real_vector = independent(real, 1)
positive = _GreaterThan(0.0)
nonnegative = _GreaterThanEq(0.0)
greater_than = _GreaterThan
greater_than_eq = _GreaterThanEq
less_than = _LessThan
multinomial = _Multinomial
unit_interval = _Interval(0.0, 1.0)
interval = _Interval
half_open_interval = _HalfOpenInterval
simplex = _Simplex()
lower_triangular = _LowerTriangular()
lower_cholesky = _LowerCholesky()
corr_cholesky = _CorrCholesky()
square = _Square()
symmetric = _Symmetric()
positive_semidefinite = _PositiveSemidefinite()
positive_definite = _PositiveDefinite()
cat = _Cat
stack = _Stack
