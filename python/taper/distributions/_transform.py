"""`Transform`, the base class, and the transforms that are made of other transforms."""

from __future__ import annotations

import functools
import math
import operator
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .._C import Size, Tensor
from ..ops import aten
from . import constraints
from .utils import _sum_rightmost

_Shape = Sequence[int]


class Transform:
    """A function with an inverse and the determinant of its Jacobian. A subclass defines `_call` and
    `_inverse`.

    With `cache_size=1`, the latest pair of argument and result is kept, so that inverting that result is
    exact.
    """

    bijective: Any = False
    domain: Any
    codomain: Any
    _cache_size = 0
    # The inverse refers to this transform, so the reference to the inverse is weak.
    _weak_inverse: weakref.ref[Transform] | None = None

    def __init__(self, cache_size: int = 0) -> None:
        if cache_size not in (0, 1):
            raise ValueError(f"cache_size must be 0 or 1, not {cache_size}")
        self._cache_size = cache_size
        self._cached_x_y: tuple[Any, Any] = (None, None)
        self._weak_inverse = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_weak_inverse": None}

    @property
    def event_dim(self) -> int:
        if self.domain.event_dim != self.codomain.event_dim:
            raise ValueError("the transform changes the number of dimensions. Ask its domain or its codomain")
        return self.domain.event_dim

    @property
    def inv(self) -> Transform:
        inverse = None if self._weak_inverse is None else self._weak_inverse()
        if inverse is None:
            inverse = self._make_inverse()
            self._weak_inverse = weakref.ref(inverse)
        return inverse

    def _make_inverse(self) -> Transform:
        return _InverseTransform(self)

    if TYPE_CHECKING:  # A subclass may define it as an attribute or as a property.
        sign: Any
    else:

        @property
        def sign(self):
            """1 if the transform of a number rises, and -1 if it falls."""
            raise NotImplementedError(f"{type(self).__name__} has no sign")

    def with_cache(self, cache_size: int = 1) -> Transform:
        if cache_size == self._cache_size:
            return self
        new = object.__new__(type(self))
        vars(new).update(vars(self))
        Transform.__init__(new, cache_size)
        new._cache_parts()
        return new

    def _cache_parts(self) -> None:
        """Gives the transforms inside this one its size of cache."""

    def _key(self) -> tuple[Any, ...] | None:
        """Returns what makes two transforms of this class equal, or None if each equals only itself."""
        return None

    def __eq__(self, other: object) -> bool:
        if self is other:
            return True
        if not isinstance(other, Transform) or type(other) is not type(self):
            return False
        own, others = self._key(), other._key()
        return (
            own is not None
            and others is not None
            and len(own) == len(others)
            and all(map(_is_equal, own, others))
        )

    def __hash__(self) -> int:
        return hash(type(self))

    def __call__(self, x: Tensor) -> Tensor:
        if not self._cache_size:
            return self._call(x)
        if x is not self._cached_x_y[0]:
            self._cached_x_y = (x, self._call(x))
        return self._cached_x_y[1]

    def _inv_call(self, y: Tensor) -> Tensor:
        if not self._cache_size:
            return self._inverse(y)
        if y is not self._cached_x_y[1]:
            self._cached_x_y = (self._inverse(y), y)
        return self._cached_x_y[0]

    def _call(self, x: Tensor) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} has no _call")

    def _inverse(self, y: Tensor) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} has no _inverse")

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} has no log_abs_det_jacobian")

    def forward_shape(self, shape: _Shape) -> _Shape:
        return shape

    def inverse_shape(self, shape: _Shape) -> _Shape:
        return shape

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


def _is_equal(a: Any, b: Any) -> bool:
    same = a == b
    return bool(same.all() if isinstance(same, Tensor) else same)


def _with_event_dims(constraint: constraints.Constraint, count: int) -> constraints.Constraint:
    """Returns the constraint with at least that many dimensions in each value."""
    extra = count - constraint.event_dim
    return constraints.independent(constraint, extra) if extra > 0 else constraint


class _InverseTransform(Transform):
    def __init__(self, transform: Transform) -> None:
        super().__init__(transform._cache_size)
        self._inv = transform

    domain = constraints.dependent_property(lambda self: self._inv.codomain, is_discrete=False)
    codomain = constraints.dependent_property(lambda self: self._inv.domain, is_discrete=False)
    bijective = property(lambda self: self._inv.bijective)
    sign = property(lambda self: self._inv.sign)

    @property
    def inv(self) -> Transform:
        return self._inv

    def _cache_parts(self) -> None:
        self._inv = self._inv.with_cache(self._cache_size)

    def _key(self) -> tuple[Any, ...]:
        return (self._inv,)

    def __call__(self, x: Tensor) -> Tensor:
        return self._inv._inv_call(x)

    def _inv_call(self, y: Tensor) -> Tensor:
        return self._inv(y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return -self._inv.log_abs_det_jacobian(y, x)

    def forward_shape(self, shape: _Shape) -> _Shape:
        return self._inv.inverse_shape(shape)

    def inverse_shape(self, shape: _Shape) -> _Shape:
        return self._inv.forward_shape(shape)

    def __repr__(self) -> str:
        return f"_InverseTransform({self._inv!r})"


class ComposeTransform(Transform):
    """Applies its parts in turn."""

    def __init__(self, parts: Sequence[Transform], cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.parts = list(parts)
        self._inverse_of: ComposeTransform | None = None
        if cache_size:
            self._cache_parts()

    def _cache_parts(self) -> None:
        self.parts = [part.with_cache(self._cache_size) for part in self.parts]
        self._inverse_of = None

    def _key(self) -> tuple[Any, ...]:
        return tuple(self.parts)

    def _event_dims(self) -> list[int]:
        """Returns the dimensions of an event before each part, and after the last: the fewest that suit
        all.
        """
        dims = [0]
        for part in self.parts:
            lacking = max(part.domain.event_dim - dims[-1], 0)
            dims = [count + lacking for count in dims]
            dims.append(dims[-1] - part.domain.event_dim + part.codomain.event_dim)
        return dims

    @constraints.dependent_property(is_discrete=False)
    def domain(self) -> constraints.Constraint:
        return (
            _with_event_dims(self.parts[0].domain, self._event_dims()[0]) if self.parts else constraints.real
        )

    @constraints.dependent_property(is_discrete=False)
    def codomain(self) -> constraints.Constraint:
        return (
            _with_event_dims(self.parts[-1].codomain, self._event_dims()[-1])
            if self.parts
            else constraints.real
        )

    bijective = property(lambda self: all(part.bijective for part in self.parts))
    sign = property(lambda self: math.prod(part.sign for part in self.parts))

    def _make_inverse(self) -> Transform:
        if self._inverse_of is not None:
            return self._inverse_of
        inverse = ComposeTransform([part.inv for part in reversed(self.parts)])
        inverse._inverse_of = self
        return inverse

    def __call__(self, x: Tensor) -> Tensor:
        for part in self.parts:
            x = part(x)
        return x

    def _inv_call(self, y: Tensor) -> Tensor:
        return self.inv(y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        if not self.parts:
            return aten.zeros_like(x)
        terms = []
        for i, (part, dims) in enumerate(zip(self.parts, self._event_dims())):
            after = y if i == len(self.parts) - 1 else part(x)
            terms.append(_sum_rightmost(part.log_abs_det_jacobian(x, after), dims - part.domain.event_dim))
            x = after
        return functools.reduce(operator.add, terms)

    def forward_shape(self, shape: _Shape) -> _Shape:
        for part in self.parts:
            shape = part.forward_shape(shape)
        return shape

    def inverse_shape(self, shape: _Shape) -> _Shape:
        return self.inv.forward_shape(shape)

    def __repr__(self) -> str:
        return "ComposeTransform(\n    " + ",\n    ".join(map(repr, self.parts)) + "\n)"


identity_transform = ComposeTransform([])


class IndependentTransform(Transform):
    """Treats more of the rightmost dimensions as one event, and sums the Jacobian's log over them."""

    def __init__(
        self, base_transform: Transform, reinterpreted_batch_ndims: int, cache_size: int = 0
    ) -> None:
        super().__init__(cache_size)
        self.base_transform = base_transform
        self.reinterpreted_batch_ndims = reinterpreted_batch_ndims
        self._cache_parts()

    def _cache_parts(self) -> None:
        self.base_transform = self.base_transform.with_cache(self._cache_size)

    def _key(self) -> tuple[Any, ...]:
        return (self.base_transform, self.reinterpreted_batch_ndims)

    @constraints.dependent_property(is_discrete=False)
    def domain(self) -> constraints.Constraint:
        return constraints.independent(self.base_transform.domain, self.reinterpreted_batch_ndims)

    @constraints.dependent_property(is_discrete=False)
    def codomain(self) -> constraints.Constraint:
        return constraints.independent(self.base_transform.codomain, self.reinterpreted_batch_ndims)

    bijective = property(lambda self: self.base_transform.bijective)
    sign = property(lambda self: self.base_transform.sign)

    def _call(self, x: Tensor) -> Tensor:
        constraints._require_dims(x, self.domain.event_dim)
        return self.base_transform(x)

    def _inverse(self, y: Tensor) -> Tensor:
        constraints._require_dims(y, self.codomain.event_dim)
        return self.base_transform.inv(y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return _sum_rightmost(self.base_transform.log_abs_det_jacobian(x, y), self.reinterpreted_batch_ndims)

    def forward_shape(self, shape: _Shape) -> _Shape:
        return self.base_transform.forward_shape(shape)

    def inverse_shape(self, shape: _Shape) -> _Shape:
        return self.base_transform.inverse_shape(shape)

    def __repr__(self) -> str:
        return f"IndependentTransform({self.base_transform!r}, {self.reinterpreted_batch_ndims})"


def _replace_end(shape: _Shape, old: Size, new: Size) -> Size:
    kept = len(shape) - len(old)
    if kept < 0 or tuple(shape[kept:]) != old:
        raise ValueError(f"the shape must end in {tuple(old)}, but is {tuple(shape)}")
    return Size((*shape[:kept], *new))


class ReshapeTransform(Transform):
    bijective = True

    def __init__(self, in_shape: _Shape, out_shape: _Shape, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.in_shape = Size(in_shape)
        self.out_shape = Size(out_shape)
        if self.in_shape.numel() != self.out_shape.numel():
            raise ValueError(
                f"the shapes {tuple(in_shape)} and {tuple(out_shape)} differ in their numbers of elements"
            )

    def _key(self) -> tuple[Any, ...]:
        return (self.in_shape, self.out_shape)

    domain = constraints.dependent_property(
        lambda self: constraints.independent(constraints.real, len(self.in_shape))
    )
    codomain = constraints.dependent_property(
        lambda self: constraints.independent(constraints.real, len(self.out_shape))
    )

    def _call(self, x: Tensor) -> Tensor:
        return x.reshape(self.forward_shape(x.shape))

    def _inverse(self, y: Tensor) -> Tensor:
        return y.reshape(self.inverse_shape(y.shape))

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return x.new_zeros(_replace_end(x.shape, self.in_shape, Size()))

    def forward_shape(self, shape: _Shape) -> _Shape:
        return _replace_end(shape, self.in_shape, self.out_shape)

    def inverse_shape(self, shape: _Shape) -> _Shape:
        return _replace_end(shape, self.out_shape, self.in_shape)


class _JoinedTransform(Transform):
    """Applies a transform of its own to each part of a tensor along a dimension."""

    def __init__(self, tseq: Sequence[Transform], dim: int = 0, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.transforms = list(tseq)
        self.dim = dim
        if cache_size:
            self._cache_parts()

    def _cache_parts(self) -> None:
        self.transforms = [part.with_cache(self._cache_size) for part in self.transforms]

    bijective = property(lambda self: all(part.bijective for part in self.transforms))

    def _split(self, whole: Tensor) -> Sequence[Tensor]:
        raise NotImplementedError

    def _join(self, pieces: list[Tensor]) -> Tensor:
        raise NotImplementedError

    def _call(self, x: Tensor) -> Tensor:
        return self._join([part(piece) for part, piece in zip(self.transforms, self._split(x), strict=True)])

    def _inverse(self, y: Tensor) -> Tensor:
        return self._join(
            [part.inv(piece) for part, piece in zip(self.transforms, self._split(y), strict=True)]
        )

    def _jacobians(self, x: Tensor, y: Tensor) -> list[Tensor]:
        pieces = zip(self.transforms, self._split(x), self._split(y), strict=True)
        return [part.log_abs_det_jacobian(before, after) for part, before, after in pieces]


class CatTransform(_JoinedTransform):
    def __init__(
        self,
        tseq: Sequence[Transform],
        dim: int = 0,
        lengths: Sequence[int] | None = None,
        cache_size: int = 0,
    ) -> None:
        super().__init__(tseq, dim, cache_size)
        self.lengths = [1] * len(self.transforms) if lengths is None else list(lengths)
        if len(self.lengths) != len(self.transforms):
            raise ValueError(f"there are {len(self.lengths)} lengths for {len(self.transforms)} transforms")
        self.length = sum(self.lengths)

    @property
    def event_dim(self) -> int:
        return max(part.event_dim for part in self.transforms)

    @constraints.dependent_property
    def domain(self) -> constraints.Constraint:
        return constraints.cat([part.domain for part in self.transforms], self.dim, self.lengths)

    @constraints.dependent_property
    def codomain(self) -> constraints.Constraint:
        return constraints.cat([part.codomain for part in self.transforms], self.dim, self.lengths)

    def _split(self, whole: Tensor) -> Sequence[Tensor]:
        return whole.split(self.lengths, self.dim)

    def _join(self, pieces: list[Tensor]) -> Tensor:
        return aten.cat(pieces, self.dim)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        dims = self.event_dim
        terms = [
            _sum_rightmost(term, dims - part.event_dim)
            for part, term in zip(self.transforms, self._jacobians(x, y))
        ]
        dim = self.dim % x.ndim
        is_within_event = dim >= x.ndim - dims
        return functools.reduce(operator.add, terms) if is_within_event else aten.cat(terms, dim)


class StackTransform(_JoinedTransform):
    @constraints.dependent_property
    def domain(self) -> constraints.Constraint:
        return constraints.stack([part.domain for part in self.transforms], self.dim)

    @constraints.dependent_property
    def codomain(self) -> constraints.Constraint:
        return constraints.stack([part.codomain for part in self.transforms], self.dim)

    def _split(self, whole: Tensor) -> Sequence[Tensor]:
        return whole.unbind(self.dim)

    def _join(self, pieces: list[Tensor]) -> Tensor:
        return aten.stack(pieces, self.dim)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return self._join(self._jacobians(x, y))
