"""Functions of matrices that are sequences of operators: chains of products, and partial decompositions.

The decompositions only multiply by their matrix, so the matrix may be sparse.
"""

from __future__ import annotations

from collections.abc import Callable

from . import _C
from ._C import Tensor
from ._limits import finfo
from ._settings import warn_once
from .ops import aten

__all__ = ["chain_matmul", "lobpcg", "pca_lowrank", "svd_lowrank"]

_Product = Callable[[Tensor], Tensor]


def chain_matmul(*matrices: Tensor, out: Tensor | None = None) -> Tensor:
    warn_once("chain_matmul is deprecated. Use linalg.multi_dot")
    if not matrices or any(matrix.ndim != 2 for matrix in matrices):
        raise _C.Error(f"expected one matrix or more, not shapes {[list(m.shape) for m in matrices]}")
    if len(matrices) == 1:
        return matrices[0].clone() if out is None else out.resize_as_(matrices[0]).copy_(matrices[0])
    return aten.linalg_multi_dot(matrices, out=out)


def _orthonormal(columns: Tensor) -> Tensor:
    return aten.linalg_qr(columns).Q


def _randomized_svd(
    A: Tensor, times: _Product, adjoint_times: _Product, rank: int, iterations: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Subspace iteration, after Halko, Martinsson and Tropp. The products are with a matrix shaped as `A`."""
    if rank < 0 or iterations < 0:
        raise ValueError(f"q and niter cannot be negative, but are {rank} and {iterations}")
    basis = _orthonormal(times(aten.randn(A.shape[-1], rank, dtype=A.dtype, device=A.device)))
    for _ in range(iterations):
        basis = _orthonormal(times(_orthonormal(adjoint_times(basis))))
    V, S, small = aten.linalg_svd(adjoint_times(basis), False)
    return basis @ small.mH, S, V


def _adjoint(A: Tensor) -> Tensor:
    return A.mH if A.layout is _C.layout.strided else A.t().conj()


def svd_lowrank(
    A: Tensor, q: int | None = 6, niter: int | None = 2, M: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns U, S and V for the `q` largest singular values of `A - M`, approximately."""
    adjoint = _adjoint(A)
    shift = None if M is None else M.expand(A.shape)
    return _randomized_svd(
        A,
        lambda X: A @ X if shift is None else A @ X - shift @ X,
        lambda X: adjoint @ X if shift is None else adjoint @ X - shift.mH @ X,
        6 if q is None else q,
        2 if niter is None else niter,
    )


def pca_lowrank(
    A: Tensor, q: int | None = None, center: bool = True, niter: int = 2
) -> tuple[Tensor, Tensor, Tensor]:
    """Like `svd_lowrank`, after subtracting each column's mean."""
    rows, columns = A.shape[-2:]
    if q is None:
        q = min(6, rows, columns)
    if q > min(rows, columns):
        raise ValueError(f"a matrix of {rows} by {columns} has no {q} principal components")
    if not center:
        return svd_lowrank(A, q, niter)
    if A.layout is _C.layout.strided:
        return svd_lowrank(A - A.mean(-2, keepdim=True), q, niter)
    # Subtracting the means would fill a sparse matrix, so the products subtract them.
    adjoint = _adjoint(A)

    def centered(X: Tensor) -> Tensor:
        return X - X.mean(-2, keepdim=True)

    return _randomized_svd(A, lambda X: centered(A @ X), lambda X: adjoint @ centered(X), q, niter)


def _ritz_pairs(A: Tensor, B: Tensor | None, basis: Tensor, largest: bool) -> tuple[Tensor, Tensor]:
    """Solves the eigenproblem within an orthonormal basis. The wanted end of the spectrum comes first."""
    if B is not None:
        factor = aten.linalg_cholesky(basis.mT @ (B @ basis))
        basis = aten.linalg_solve_triangular(factor.mT, basis, upper=True, left=False)
    values, vectors = aten.linalg_eigh(basis.mT @ (A @ basis))
    return (values.flip(-1), basis @ vectors.flip(-1)) if largest else (values, basis @ vectors)


def lobpcg(
    A: Tensor,
    k: int | None = None,
    B: Tensor | None = None,
    X: Tensor | None = None,
    n: int | None = None,
    iK: Tensor | None = None,
    niter: int | None = None,
    tol: float | None = None,
    largest: bool | None = None,
    method: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the `k` largest or smallest eigenvalues of `A x = value B x`, and their vectors.

    Each step of Knyazev's method searches the span of the present vectors, their residuals and the last
    vectors. The basis is always orthogonalized, whichever `method` is named. There is no gradient.
    """
    if method not in (None, "ortho", "basic"):
        raise ValueError(f"the method must be 'ortho' or 'basic', not {method!r}")
    if _C.is_grad_enabled() and any(part is not None and part.requires_grad for part in (A, B)):
        raise _C.Error("lobpcg has no gradient. Detach the matrices, or use linalg.eigh")
    if k is None:
        k = 1 if X is None else X.shape[-1]
    width = X.shape[-1] if X is not None else n or k
    size = A.shape[-1]
    if A.shape[-2] != size or not 0 < k <= width <= size // 3:
        raise ValueError(
            f"{k} of {width} vectors need a square matrix of three times as many rows, not {A.shape}"
        )
    if X is None:
        X = aten.randn(*A.shape[:-1], width, dtype=A.dtype, device=A.device)
    tolerance = finfo(A.dtype).eps ** 0.5 if tol is None else tol
    steps_left = 1000 if niter is None else niter  # A negative count never reaches 0.
    basis = _orthonormal(X)
    scale = aten.linalg_matrix_norm(A @ basis)[..., None] / width**0.5
    while True:
        values, vectors = _ritz_pairs(A, B, basis, largest is not False)
        values, vectors = values[..., :width], vectors[..., :width]
        residuals = A @ vectors - (vectors if B is None else B @ vectors) * values[..., None, :]
        errors = residuals.norm(dim=-2) / (vectors.norm(dim=-2) * (scale + values.abs()))
        if steps_left == 0 or (errors[..., :k] < tolerance).all():
            return values[..., :k], vectors[..., :k]
        directions = [vectors, residuals if iK is None else iK @ residuals, basis[..., :width]]
        basis = _orthonormal(aten.cat(directions, -1))
        steps_left -= 1
