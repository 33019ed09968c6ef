"""Normal vectors, and the distributions of their covariance and correlation matrices."""

from __future__ import annotations

import math
import warnings
from typing import Any, ClassVar

from .._C import Tensor
from ..ops import aten
from . import constraints
from ._location_scale import _LOG_TWO_PI
from .distribution import Distribution, _Shape
from .exp_family import ExponentialFamily
from .utils import _broadcast_shapes, _diagonal, _identity_like, broadcast_all, lazy_property

_MATRIX_CONSTRAINTS = {
    "covariance_matrix": constraints.positive_definite,
    "precision_matrix": constraints.positive_definite,
    "scale_tril": constraints.lower_cholesky,
}


def _solve_lower(factor: Tensor, right: Tensor) -> Tensor:
    return aten.linalg_solve_triangular(factor, right, upper=False)


def _half_log_det(factor: Tensor) -> Tensor:
    """Half the log-determinant of the matrix that has this Cholesky factor."""
    return _diagonal(factor).log().sum(-1)


def _squared_norm(matrices: Tensor) -> Tensor:
    return matrices.square().sum((-2, -1))


def _on_columns(function: Any, matrices: Tensor, vectors: Tensor) -> Tensor:
    """Returns function(matrix, vector) for each vector.

    The vectors that share a matrix become the columns of one operand, so that no matrix is repeated.
    """
    batch = _broadcast_shapes(matrices.shape[:-2], vectors.shape[:-1])
    own = (1,) * (len(batch) + 2 - matrices.ndim) + matrices.shape[:-2]
    shared = [dim for dim, size in enumerate(own) if size == 1]
    kept = [size for size in own if size != 1]
    last = list(range(-len(shared), 0))
    arranged = vectors.expand((*batch, vectors.shape[-1])).movedim(shared, last)
    counts = [batch[dim] for dim in shared]
    columns = arranged.reshape((*kept, vectors.shape[-1], math.prod(counts)))
    result = function(matrices.reshape((*kept, *matrices.shape[-2:])), columns)
    return result.reshape((*result.shape[:-1], *counts)).movedim(last, shared)


def _mahalanobis(factor: Tensor, offsets: Tensor) -> Tensor:
    """The squared length of each offset, under the covariance that has this Cholesky factor."""
    return _on_columns(_solve_lower, factor, offsets).square().sum(-1)


class _WithCovariance(Distribution):
    """Keeps a covariance as its Cholesky factor, without the batch's dimensions that it does not vary
    along.
    """

    _unbroadcasted_scale_tril: Any

    def _take_matrix(self, other_batch: _Shape, *matrices: Tensor | None) -> tuple[str, Tensor, _Shape]:
        """Sets the one of the three matrices that is given.

        Returns its name, itself, and the batch's shape.
        """
        given = [(name, matrix) for name, matrix in zip(_MATRIX_CONSTRAINTS, matrices) if matrix is not None]
        if len(given) != 1:
            raise ValueError("pass exactly one of covariance_matrix, precision_matrix and scale_tril")
        ((name, matrix),) = given
        if matrix.ndim < 2:
            raise ValueError(f"{name} must be a matrix, but has shape {tuple(matrix.shape)}")
        batch = _broadcast_shapes(other_batch, matrix.shape[:-2])
        vars(self)[name] = matrix.expand((*batch, *matrix.shape[-2:]))
        return name, matrix, batch

    def _factor(self, name: str, matrix: Tensor) -> None:
        if name == "precision_matrix":
            # With its rows and columns reversed, the precision's factor is the inverse transpose of the
            # covariance's.
            inverse = aten.linalg_cholesky(matrix.flip(-2, -1)).flip(-2, -1).mT
            matrix = _solve_lower(inverse, _identity_like(matrix))
        self._unbroadcasted_scale_tril = (
            aten.linalg_cholesky(matrix) if name == "covariance_matrix" else matrix
        )

    def _for_batch(self, matrix: Tensor) -> Tensor:
        return matrix.expand((*self._batch_shape, *matrix.shape[-2:]))

    @lazy_property
    def scale_tril(self) -> Tensor:
        return self._for_batch(self._unbroadcasted_scale_tril)

    @lazy_property
    def covariance_matrix(self) -> Tensor:
        return self._for_batch(self._unbroadcasted_scale_tril @ self._unbroadcasted_scale_tril.mT)

    @lazy_property
    def precision_matrix(self) -> Tensor:
        return self._for_batch(aten.cholesky_inverse(self._unbroadcasted_scale_tril))


class _NormalVector(_WithCovariance):
    support = constraints.real_vector
    has_rsample = True
    loc: Tensor

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def mode(self) -> Tensor:
        return self.loc

    def _half_log_det(self) -> Tensor:
        raise NotImplementedError

    def _distance(self, offsets: Tensor) -> Tensor:
        """The squared Mahalanobis length of each offset."""
        raise NotImplementedError

    def _root(self) -> tuple[Tensor, Tensor | None]:
        """Returns W and d, for a covariance W W^T + diag(d). There may be no d."""
        raise NotImplementedError

    def _precision_diagonal(self) -> Tensor:
        raise NotImplementedError

    def log_prob(self, value: Tensor) -> Tensor:
        distance = self._distance(self._checked(value) - self.loc)
        return (distance + self.event_shape[0] * _LOG_TWO_PI) / -2 - self._half_log_det()

    def entropy(self) -> Tensor:
        return (self._half_log_det() + self.event_shape[0] * (1 + _LOG_TWO_PI) / 2).expand(self.batch_shape)

    @property
    def variance(self) -> Tensor:
        root, diagonal = self._root()
        squares = root.square().sum(-1)
        return (squares if diagonal is None else squares + diagonal).expand(self._extended_shape())

    def rsample(self, sample_shape: _Shape = ()) -> Tensor:
        root, diagonal = self._root()
        shape = self._extended_shape(sample_shape)
        sample = self.loc + _on_columns(
            aten.matmul, root, self.loc.new_empty((*shape[:-1], root.shape[-1])).normal_()
        )
        return sample if diagonal is None else sample + diagonal.sqrt() * self.loc.new_empty(shape).normal_()


def _require_vector(loc: Tensor) -> None:
    if loc.ndim == 0:
        raise ValueError("loc must be a vector, or a batch of them")


class MultivariateNormal(_NormalVector):
    arg_constraints: ClassVar[Any] = {"loc": constraints.real_vector, **_MATRIX_CONSTRAINTS}
    _batched = ("loc", *_MATRIX_CONSTRAINTS)
    _shared = ("_unbroadcasted_scale_tril",)

    def __init__(
        self,
        loc: Tensor,
        covariance_matrix: Tensor | None = None,
        precision_matrix: Tensor | None = None,
        scale_tril: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        _require_vector(loc)
        name, matrix, batch = self._take_matrix(
            loc.shape[:-1], covariance_matrix, precision_matrix, scale_tril
        )
        if loc.shape[-1] not in (1, matrix.shape[-1]):
            raise ValueError(f"loc has {loc.shape[-1]} elements, but {name} has shape {tuple(matrix.shape)}")
        self.loc = loc.expand((*batch, matrix.shape[-1]))
        # Until the matrix has been checked, it is not repeated for the batch.
        expanded, vars(self)[name] = vars(self)[name], matrix
        super().__init__(batch, matrix.shape[-1:], validate_args)
        vars(self)[name] = expanded
        self._factor(name, matrix)

    def _half_log_det(self) -> Tensor:
        return _half_log_det(self._unbroadcasted_scale_tril)

    def _distance(self, offsets: Tensor) -> Tensor:
        return _mahalanobis(self._unbroadcasted_scale_tril, offsets)

    def _root(self) -> tuple[Tensor, Tensor | None]:
        return self._unbroadcasted_scale_tril, None

    def _precision_diagonal(self) -> Tensor:
        factor = self._unbroadcasted_scale_tril
        return _solve_lower(factor, _identity_like(factor)).square().sum(-2)


class LowRankMultivariateNormal(_NormalVector):
    """The covariance is W W^T + D, for W = cov_factor and D = diag(cov_diag).

    By Woodbury's identity, only the small matrix I + W^T D^-1 W is factored.
    """

    arg_constraints: ClassVar[Any] = {
        "loc": constraints.real_vector,
        "cov_factor": constraints.independent(constraints.real, 2),
        "cov_diag": constraints.independent(constraints.positive, 1),
    }
    _batched = ("loc", "cov_factor", "cov_diag")
    _shared = ("_unbroadcasted_cov_factor", "_unbroadcasted_cov_diag", "_capacitance_tril")

    def __init__(
        self, loc: Tensor, cov_factor: Tensor, cov_diag: Tensor, validate_args: bool | None = None
    ) -> None:
        _require_vector(loc)
        event = loc.shape[-1:]
        shapes = [tuple(t.shape) for t in (loc, cov_factor, cov_diag)]
        if cov_factor.shape[-2:-1] != event or cov_diag.shape[-1:] != event:
            raise ValueError(f"the shapes must end in (n), (n, rank) and (n), but are {shapes}")
        try:
            batch = _broadcast_shapes(loc.shape[:-1], cov_factor.shape[:-2], cov_diag.shape[:-1])
        except RuntimeError:
            raise ValueError(f"the batches of the shapes {shapes} cannot be broadcast together") from None
        self.loc = loc.expand((*batch, *event))
        self.cov_factor = cov_factor.expand((*batch, *cov_factor.shape[-2:]))
        self.cov_diag = cov_diag.expand((*batch, *event))
        super().__init__(batch, event, validate_args)
        self._unbroadcasted_cov_factor = cov_factor
        self._unbroadcasted_cov_diag = cov_diag
        self._capacitance_tril = aten.linalg_cholesky(
            self._scaled_factor() @ cov_factor + _identity_like(cov_factor)
        )

    def _scaled_factor(self) -> Tensor:
        """W^T D^-1."""
        return self._unbroadcasted_cov_factor.mT / self._unbroadcasted_cov_diag.unsqueeze(-2)

    def _correction(self) -> Tensor:
        """The C for which the precision is D^-1 - C^T C."""
        return _solve_lower(self._capacitance_tril, self._scaled_factor())

    def _covariance(self) -> Tensor:
        factor = self._unbroadcasted_cov_factor
        return factor @ factor.mT + self._unbroadcasted_cov_diag.diag_embed()

    @lazy_property
    def _unbroadcasted_scale_tril(self) -> Tensor:
        return aten.linalg_cholesky(self._covariance())

    @lazy_property
    def covariance_matrix(self) -> Tensor:
        return self._for_batch(self._covariance())

    @lazy_property
    def precision_matrix(self) -> Tensor:
        correction = self._correction()
        return self._for_batch((1 / self._unbroadcasted_cov_diag).diag_embed() - correction.mT @ correction)

    def _half_log_det(self) -> Tensor:
        return _half_log_det(self._capacitance_tril) + self._unbroadcasted_cov_diag.log().sum(-1) / 2

    def _distance(self, offsets: Tensor) -> Tensor:
        explained = _mahalanobis(
            self._capacitance_tril, _on_columns(aten.matmul, self._scaled_factor(), offsets)
        )
        return (offsets.square() / self._unbroadcasted_cov_diag).sum(-1) - explained

    def _root(self) -> tuple[Tensor, Tensor | None]:
        return self._unbroadcasted_cov_factor, self._unbroadcasted_cov_diag

    def _precision_diagonal(self) -> Tensor:
        return 1 / self._unbroadcasted_cov_diag - self._correction().square().sum(-2)


def _steps_down(start: Tensor, count: int) -> Tensor:
    """Returns start, start - 1/2, start - 1 and so on, along a new last dimension."""
    return start.unsqueeze(-1) - aten.arange(count, dtype=start.dtype, device=start.device) / 2


def _log_matrix_gamma(x: Tensor, size: int) -> Tensor:
    return _steps_down(x, size).lgamma().sum(-1) + size * (size - 1) / 4 * math.log(math.pi)


class Wishart(_WithCovariance, ExponentialFamily):
    """The sum of the outer products of `df` normal vectors that have the given covariance."""

    support = constraints.positive_definite
    has_rsample = True
    _batched = ("df", *_MATRIX_CONSTRAINTS)
    _shared = ("_unbroadcasted_scale_tril",)
    _mean_carrier_measure = 0

    def __init__(
        self,
        df: Any,
        covariance_matrix: Tensor | None = None,
        precision_matrix: Tensor | None = None,
        scale_tril: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        name, matrix, batch = self._take_matrix(
            getattr(df, "shape", ()), covariance_matrix, precision_matrix, scale_tril
        )
        self.df = (df.to(matrix.dtype) if isinstance(df, Tensor) else matrix.new_full((), df)).expand(batch)
        size = matrix.shape[-1]
        if not constraints.greater_than(size - 1)._holds(self.df):
            raise ValueError(f"for a matrix of size {size}, df must be above {size - 1}, but is {df}")
        super().__init__(batch, matrix.shape[-2:], validate_args)
        self._factor(name, matrix)

    @property
    def arg_constraints(self) -> dict[str, constraints.Constraint]:
        return {**_MATRIX_CONSTRAINTS, "df": constraints.greater_than(self.event_shape[-1] - 1)}

    @property
    def mean(self) -> Tensor:
        return self.df[..., None, None] * self.covariance_matrix

    @property
    def mode(self) -> Tensor:
        excess = self.df - self.event_shape[-1] - 1
        return excess.masked_fill(excess <= 0, math.nan)[..., None, None] * self.covariance_matrix

    @property
    def variance(self) -> Tensor:
        diagonal = _diagonal(self.covariance_matrix)
        products = diagonal.unsqueeze(-1) * diagonal.unsqueeze(-2)
        return self.df[..., None, None] * (self.covariance_matrix.square() + products)

    def _draw(self, shape: _Shape) -> Tensor:
        """Bartlett's decomposition: a triangular factor with normal elements below a diagonal of chi
        variables.
        """
        squares = aten._standard_gamma(_steps_down(self.df / 2, shape[-1]).expand(shape[:-1])) * 2
        factor = self._unbroadcasted_scale_tril @ (
            squares.sqrt().diag_embed() + squares.new_empty(shape).normal_().tril(-1)
        )
        return factor @ factor.mT

    def rsample(self, sample_shape: _Shape = (), max_try_correction: int | None = None) -> Tensor:
        """A sample that rounding has made singular is drawn again, by default up to 10 times."""
        shape = self._extended_shape(sample_shape)
        sample = self._draw(shape)
        for _ in range(10 if max_try_correction is None else max_try_correction):
            if self.support._holds(sample):
                return sample
            sample = aten.where(self.support.check(sample)[..., None, None], sample, self._draw(shape))
        if not self.support._holds(sample):
            warnings.warn("a sample of Wishart is singular. Use float64, or a larger df", stacklevel=2)
        return sample

    def _log_volume(self) -> Tensor:
        size = self.event_shape[-1]
        spread = size * math.log(2) / 2 + _half_log_det(self._unbroadcasted_scale_tril)
        return self.df * spread + _log_matrix_gamma(self.df / 2, size)

    def log_prob(self, value: Tensor) -> Tensor:
        value = self._checked(value)
        trace = (aten.cholesky_inverse(self._unbroadcasted_scale_tril) * value).sum((-2, -1))
        power = self.df - self.event_shape[-1] - 1
        return (power * aten.linalg_slogdet(value)[1] - trace) / 2 - self._log_volume()

    def entropy(self) -> Tensor:
        size = self.event_shape[-1]
        mean_log_det = (
            _steps_down(self.df / 2, size).digamma().sum(-1)
            + size * math.log(2)
            + 2 * _half_log_det(self._unbroadcasted_scale_tril)
        )
        return self._log_volume() + (self.df * size - (self.df - size - 1) * mean_log_det) / 2

    @property
    def _natural_params(self) -> tuple[Tensor, ...]:
        return (self.precision_matrix / -2, (self.df - self.event_shape[-1] - 1) / 2)

    def _log_normalizer(self, *natural_params: Tensor) -> Tensor:
        slope, power = natural_params
        half_df = power + (slope.shape[-1] + 1) / 2
        return _log_matrix_gamma(half_df, slope.shape[-1]) - half_df * aten.linalg_slogdet(-slope)[1]


class LKJCholesky(Distribution):
    """The Cholesky factor of a correlation matrix M whose density is in proportion to det(M)^(concentration -
    1).

    The rows are independent. Row i is a unit vector whose diagonal element has a square that is Beta(b, i /
    2), with b = concentration + (dim - 1 - i) / 2.
    """

    arg_constraints: ClassVar[Any] = {"concentration": constraints.positive}
    support = constraints.corr_cholesky
    _batched = ("concentration",)
    _shared = ("dim",)

    def __init__(self, dim: int, concentration: Any = 1.0, validate_args: bool | None = None) -> None:
        if dim < 2:
            raise ValueError(f"a correlation matrix needs a size of at least 2, not {dim}")
        self.dim = dim
        (self.concentration,) = broadcast_all(concentration)
        super().__init__(self.concentration.shape, (dim, dim), validate_args)

    def _row_shapes(self) -> Tensor:
        return _steps_down(self.concentration + (self.dim - 1) / 2, self.dim)

    def sample(self, sample_shape: _Shape = ()) -> Tensor:
        shape = self._extended_shape(sample_shape)
        squares = aten._standard_gamma(self._row_shapes().detach().expand(shape[:-1])) * 2
        rows = squares.sqrt().diag_embed() + squares.new_empty(shape).normal_().tril(-1)
        return rows / rows.square().sum(-1, True).sqrt()

    def log_prob(self, value: Tensor) -> Tensor:
        shapes = self._row_shapes()[..., 1:]
        half_rows = aten.arange(1, self.dim, dtype=shapes.dtype, device=shapes.device) / 2
        log_volumes = half_rows * math.log(math.pi) + shapes.lgamma() - (shapes + half_rows).lgamma()
        return (2 * (shapes - 1) * _diagonal(self._checked(value))[..., 1:].log() - log_volumes).sum(-1)
