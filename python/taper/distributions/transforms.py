"""Invertible functions, with which one distribution is made from another."""

from __future__ import annotations

import math
from typing import Any

from .._C import Size, Tensor
from ..ops import aten
from . import constraints
from ._transform import (
    CatTransform,
    ComposeTransform,
    IndependentTransform,
    ReshapeTransform,
    StackTransform,
    Transform,
    _Shape,
    _with_event_dims,
    identity_transform,
)
from ._transform import _InverseTransform as _InverseTransform
from .distribution import Distribution
from .utils import (
    _broadcast_shapes,
    _diagonal,
    _limits_of,
    _softplus,
    _sum_rightmost,
    _triangle_size,
    broadcast_all,
    tril_matrix_to_vec,
    vec_to_tril_matrix,
)

__all__ = [
    "AbsTransform",
    "AffineTransform",
    "CatTransform",
    "ComposeTransform",
    "CorrCholeskyTransform",
    "CumulativeDistributionTransform",
    "ExpTransform",
    "IndependentTransform",
    "LowerCholeskyTransform",
    "PositiveDefiniteTransform",
    "PowerTransform",
    "ReshapeTransform",
    "SigmoidTransform",
    "SoftmaxTransform",
    "SoftplusTransform",
    "StackTransform",
    "StickBreakingTransform",
    "TanhTransform",
    "Transform",
    "identity_transform",
]


class _Fixed(Transform):
    """A transform without parameters, so that all of one class are equal."""

    def _key(self) -> tuple[Any, ...] | None:
        # A subclass with its own constructor may have parameters.
        return () if type(self).__init__ is Transform.__init__ else None


class _Rising(_Fixed):
    """A rising function of any real number."""

    domain = constraints.real
    bijective = True
    sign = 1


def _inside_unit_interval(y: Tensor) -> Tensor:
    limits = _limits_of(y.dtype)
    return y.clamp(limits.tiny, 1 - limits.eps)


def _log_tanh_slope(x: Tensor) -> Tensor:
    """log(1 - tanh(x)^2), which stays finite where the tanh rounds to 1."""
    return 2 * (math.log(2) - x - _softplus(-2 * x))


class ExpTransform(_Rising):
    codomain = constraints.positive

    def _call(self, x: Tensor) -> Tensor:
        return x.exp()

    def _inverse(self, y: Tensor) -> Tensor:
        return y.log()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return x


class SigmoidTransform(_Rising):
    codomain = constraints.unit_interval

    def _call(self, x: Tensor) -> Tensor:
        return _inside_unit_interval(x.sigmoid())

    def _inverse(self, y: Tensor) -> Tensor:
        y = _inside_unit_interval(y)
        return y.log() - (-y).log1p()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return aten.log_sigmoid(x) + aten.log_sigmoid(-x)


class SoftplusTransform(_Rising):
    codomain = constraints.positive

    def _call(self, x: Tensor) -> Tensor:
        return _softplus(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return y + (-(-y).expm1()).log()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return aten.log_sigmoid(x)


class TanhTransform(_Rising):
    """The inverse is infinite where a result has rounded to 1 or -1. `cache_size=1` avoids that."""

    codomain = constraints.interval(-1.0, 1.0)

    def _call(self, x: Tensor) -> Tensor:
        return x.tanh()

    def _inverse(self, y: Tensor) -> Tensor:
        return y.atanh()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return _log_tanh_slope(x)


class AbsTransform(_Fixed):
    domain = constraints.real
    codomain = constraints.positive

    def _call(self, x: Tensor) -> Tensor:
        return x.abs()

    def _inverse(self, y: Tensor) -> Tensor:
        return y


class _WithParameters(Transform):
    """A function of each element, whose parameters broadcast with its argument. `_key` lists them."""

    bijective = True

    def forward_shape(self, shape: _Shape) -> _Shape:
        return _broadcast_shapes(shape, *(getattr(value, "shape", ()) for value in self._key() or ()))

    def inverse_shape(self, shape: _Shape) -> _Shape:
        return self.forward_shape(shape)


class PowerTransform(_WithParameters):
    domain = constraints.positive
    codomain = constraints.positive
    sign = property(lambda self: self.exponent.sign())

    def __init__(self, exponent: Any, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        (self.exponent,) = broadcast_all(exponent)

    def _key(self) -> tuple[Any, ...]:
        return (self.exponent,)

    def _call(self, x: Tensor) -> Tensor:
        return x**self.exponent

    def _inverse(self, y: Tensor) -> Tensor:
        return y ** (1 / self.exponent)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return (self.exponent * y / x).abs().log()


class AffineTransform(_WithParameters):
    """Computes loc + scale * x. The last `event_dim` dimensions make up one event."""

    def __init__(self, loc: Any, scale: Any, event_dim: int = 0, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.loc = loc
        self.scale = scale
        self._event_dim = event_dim

    def _key(self) -> tuple[Any, ...]:
        return (self.loc, self.scale, self._event_dim)

    domain = codomain = constraints.dependent_property(
        lambda self: _with_event_dims(constraints.real, self._event_dim), is_discrete=False
    )

    @property
    def sign(self) -> Any:
        return (
            self.scale.sign() if isinstance(self.scale, Tensor) else int(self.scale > 0) - int(self.scale < 0)
        )

    def _call(self, x: Tensor) -> Tensor:
        return x * self.scale + self.loc

    def _inverse(self, y: Tensor) -> Tensor:
        return (y - self.loc) / self.scale

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        scale = self.scale if isinstance(self.scale, Tensor) else x.new_full((), self.scale)
        return _sum_rightmost(
            scale.abs().log().expand(_broadcast_shapes(x.shape, scale.shape)), self._event_dim
        )


def _with_last(shape: _Shape, change: int) -> Size:
    if not shape:
        raise ValueError("the transform takes vectors, but the shape has no dimensions")
    return Size((*shape[:-1], shape[-1] + change))


class SoftmaxTransform(_Fixed):
    domain = constraints.real_vector
    codomain = constraints.simplex

    def _call(self, x: Tensor) -> Tensor:
        return x.softmax(-1)

    def _inverse(self, y: Tensor) -> Tensor:
        return y.log()

    def forward_shape(self, shape: _Shape) -> _Shape:
        return _with_last(shape, 0)

    def inverse_shape(self, shape: _Shape) -> _Shape:
        return _with_last(shape, 0)


def _padded(x: Tensor, before: int, after: int, value: float) -> Tensor:
    return aten.constant_pad_nd(x, [before, after], value)


def _left_before(shares: Tensor) -> Tensor:
    """For shares that sum to 1, returns 1 less those before each.

    The value is summed from the end, which is accurate when little is left.
    """
    before = _padded(shares[..., :-1].cumsum(-1), 1, 0, 0)
    return shares.detach().flip(-1).cumsum(-1).flip(-1) - (before - before.detach())


class StickBreakingTransform(_Fixed):
    """Each element gives the share of what is left of a stick that the next piece takes.

    Zeros break it evenly.
    """

    domain = constraints.real_vector
    codomain = constraints.simplex
    bijective = True

    @staticmethod
    def _log_pieces_left(x: Tensor) -> Tensor:
        return aten.arange(x.shape[-1], 0, -1, dtype=x.dtype, device=x.device).log()

    def _call(self, x: Tensor) -> Tensor:
        odds = x - self._log_pieces_left(x)
        left = _inside_unit_interval((-odds).sigmoid()).cumprod(-1)
        return _padded(_inside_unit_interval(odds.sigmoid()), 0, 1, 1) * _padded(left, 1, 0, 1)

    def _inverse(self, y: Tensor) -> Tensor:
        pieces = y[..., :-1]
        left = _left_before(y)[..., 1:].clamp(min=_limits_of(y.dtype).tiny)
        return pieces.log() - left.log() + self._log_pieces_left(pieces)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        # The Jacobian is triangular, and each piece moves by itself times the share that it leaves.
        return (y[..., :-1].log() + aten.log_sigmoid(self._log_pieces_left(x) - x)).sum(-1)

    def forward_shape(self, shape: _Shape) -> _Shape:
        return _with_last(shape, 1)

    def inverse_shape(self, shape: _Shape) -> _Shape:
        return _with_last(shape, -1)


class CorrCholeskyTransform(_Fixed):
    """Makes the Cholesky factor of a correlation matrix.

    The tanh of each element is a partial correlation.
    """

    domain = constraints.real_vector
    codomain = constraints.corr_cholesky
    bijective = True

    def _call(self, x: Tensor) -> Tensor:
        eps = _limits_of(x.dtype).eps
        partial = vec_to_tril_matrix(x.tanh().clamp(eps - 1, 1 - eps), -1)
        # Each row has length 1. An element takes its share of the length that those before it have left.
        left = _padded((1 - partial.square()).sqrt().cumprod(-1)[..., :-1], 1, 0, 1)
        return (partial + aten.eye(partial.shape[-1], dtype=x.dtype, device=x.device)) * left

    @staticmethod
    def _lengths_left(y: Tensor) -> Tensor:
        return tril_matrix_to_vec(_left_before(y.square()), -1).sqrt()

    def _inverse(self, y: Tensor) -> Tensor:
        return (tril_matrix_to_vec(y, -1) / self._lengths_left(y)).atanh()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return (self._lengths_left(y).log() + _log_tanh_slope(x)).sum(-1)

    def forward_shape(self, shape: _Shape) -> _Shape:
        size = _triangle_size(_with_last(shape, 0)[-1], -1)
        return Size((*shape[:-1], size, size))

    def inverse_shape(self, shape: _Shape) -> _Shape:
        if len(shape) < 2 or shape[-1] != shape[-2]:
            raise ValueError(f"the shape must end in a square, but is {tuple(shape)}")
        return Size((*shape[:-2], shape[-1] * (shape[-1] - 1) // 2))


class LowerCholeskyTransform(_Fixed):
    """Keeps a matrix's lower triangle, and takes the exponential of its diagonal."""

    domain = constraints.independent(constraints.real, 2)
    codomain: Any = constraints.lower_cholesky

    def _call(self, x: Tensor) -> Tensor:
        return x.tril(-1) + _diagonal(x).exp().diag_embed()

    def _inverse(self, y: Tensor) -> Tensor:
        return y.tril(-1) + _diagonal(y).log().diag_embed()


class PositiveDefiniteTransform(_Fixed):
    domain = constraints.independent(constraints.real, 2)
    codomain = constraints.positive_definite

    def _call(self, x: Tensor) -> Tensor:
        factor = LowerCholeskyTransform()(x)
        return factor @ factor.mT

    def _inverse(self, y: Tensor) -> Tensor:
        return LowerCholeskyTransform().inv(aten.linalg_cholesky(y))


class CumulativeDistributionTransform(Transform):
    codomain = constraints.unit_interval
    domain = property(lambda self: self.distribution.support)
    bijective = True
    sign = 1

    def __init__(self, distribution: Distribution, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.distribution = distribution

    def _call(self, x: Tensor) -> Tensor:
        return self.distribution.cdf(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return self.distribution.icdf(y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return self.distribution.log_prob(x)
