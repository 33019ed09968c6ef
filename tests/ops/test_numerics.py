"""What op_db's small samples do not reach: LAPACK's sizes, long transforms, threads and distributions."""

import os
import subprocess
import sys

import numpy as np
import pytest
import scipy.special
import scipy.stats
import torch

import taper
from oracle import assert_same_in_both, data, to_taper


def test_beta_is_scipys():
    points = [1e-9, 0.3, 1, 2.5, 40, 170.5, 900, 1e7, -0.5, -2.25, -7.5]
    a, b = np.meshgrid(points, np.array(points) * 1.03)
    actual = taper.special.beta(taper.tensor(a), taper.tensor(b)).numpy()
    np.testing.assert_allclose(actual, scipy.special.beta(a, b), rtol=1e-7)
    assert taper.special.beta(taper.tensor([2, 3]), taper.tensor(4)).tolist() == pytest.approx(
        [1 / 20, 1 / 60]
    )


@pytest.mark.parametrize("name", ["j0", "j1", "y0", "y1"])
def test_bessel_functions_are_scipys(name):
    x = np.linspace(0.01, 30, 500)
    actual = getattr(taper.special, f"bessel_{name}")(taper.tensor(x)).numpy()
    np.testing.assert_allclose(actual, getattr(scipy.special, name)(x), rtol=1e-12, atol=1e-13)


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex128"])
@pytest.mark.parametrize("n", [31, 32, 97])
def test_linear_algebra_on_larger_matrices(n, dtype):
    def script(t):
        la, m = t.linalg, data(t, 2, n, n).to(getattr(t, dtype))
        m = m + 1j * data(t, 2, n, n, seed=1) if m.is_complex() else m
        a, b = m / n**0.5 + 3 * t.eye(n), m[..., :5]
        positive = a @ a.mH
        lower, (u, s, vh), (w, v) = la.cholesky(positive), la.svd(b, False), la.eigh(positive)
        return [
            (lower, la.cholesky(positive, upper=True), t.cholesky_solve(b, lower), t.cholesky_inverse(lower)),
            (la.solve(a, b), la.inv(a), la.slogdet(a), la.lu(a), la.qr(b), la.pinv(b), la.lstsq(b, a)[0]),
            (s, u * s[:, None] @ vh, w, v * w[:, None] @ v.mH, la.eigvals(a).abs().sort()[0]),
            (
                la.solve_triangular(lower, b, upper=False),
                la.solve_triangular(a, b.mT, upper=True, left=False),
            ),
            (la.matrix_exp(m / n), la.matrix_norm(a, 2), la.matrix_rank(b @ b.mH)),
        ]

    assert_same_in_both(
        script, rtol=1e-4 if dtype == "float32" else 1e-9, atol=1e-4 if dtype == "float32" else 1e-10
    )


@pytest.mark.parametrize("n", [3, 40])
def test_cholesky_says_where_a_matrix_is_not_positive_definite(n):
    m = taper.eye(n).repeat(2, 1, 1)
    m[1, 2, 2] = -1
    assert taper.linalg.cholesky_ex(m)[1].tolist() == [0, 3]
    with pytest.raises(taper.Error, match=r"positive.definite"):
        taper.linalg.cholesky(m)
    for dtype in (taper.float16, taper.bfloat16):
        factor = taper.linalg.cholesky(4 * m[0].to(dtype))
        assert factor.dtype == dtype and factor.equal(2 * m[0].to(dtype))


@pytest.mark.parametrize("name", ["svdvals", "eigvals", "eigvalsh", "pinv"])
def test_lapack_never_gets_a_nan(name):
    with pytest.raises(taper.Error, match="an infinity or a NaN"):
        getattr(taper.linalg, name)(taper.full((40, 40), float("nan")))


def test_without_lapack_the_error_names_the_package():
    script = "import taper as t; print(t.linalg.cholesky(t.eye(40)).sum().item()); t.linalg.svd(t.eye(2))"
    environment = os.environ | {"TAPER_LAPACK": "missing.so"}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert result.stdout == "40.0\n" and "missing.so cannot be opened. Install libopenblas0" in result.stderr


@pytest.mark.parametrize("n", [400, 1009, 2 * 3 * 211, 65537])
def test_long_transforms_and_those_of_prime_length(n):
    def script(t):
        x = data(t, 2, n).double()
        return t.fft.rfft(x), t.fft.irfft(x, n), t.fft.ifft(x + 1j * x.flip(0), norm="ortho")

    assert_same_in_both(script, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64", "int16"])
@pytest.mark.parametrize("places", [3, 301])
def test_indexing_and_ordering_on_threads(places, dtype):
    def script(t):
        x = (data(t, 301, 301) * 9).round().to(getattr(t, dtype))
        index = (data(t, 301, 301, seed=1) * 1e4).long() % places
        rows, mask = index[0], x > 2
        return [
            [(x.gather(d, index), x.scatter(d, index, x.T), x.scatter_add(d, index, x)) for d in (0, 1)],
            [(x.index_add(d, rows, x.T), x.index_select(d, rows.int()), x.flip(d)) for d in (0, 1)],
            (x.scatter_reduce(0, index, x.T, "amax"), x[0].index_add(0, index.flatten(), x.flatten())),
            (x[rows - 2], x[:, rows], x[rows, index], x[mask], x.T[mask], mask.view(7, 43, 301).nonzero()),
            (x.sort(stable=True), x.sort(dim=0, descending=True, stable=True), x.topk(4)[0], x.topk(99)[0]),
            (x.argmax(1), x.argmin(), x.repeat(3, 1).sum(), x.repeat(3, 1).max(), x.tril(-9), x.T.triu(5)),
            (mask.sum(), mask.sum(1), (x > 24).any(1), (x < 24).all(1), ~mask, mask == 2, x.bfloat16()),
            [
                f(mask, x < 5)
                for f in (t.eq, t.lt, t.gt, t.maximum, t.bitwise_and, t.bitwise_xor, t.logical_or)
            ],
        ]

    assert_same_in_both(script, rtol=0, atol=0)


def test_an_index_out_of_range_on_another_thread():
    x, index = taper.zeros(400, 400), taper.zeros(400, 400, dtype=taper.int64)
    index[-1, -1] = 400
    for function in (lambda: x.gather(1, index), lambda: x.scatter_add(1, index, x), lambda: x[0][index]):
        with pytest.raises(IndexError, match="index 400 is out of range"):
            function()


@pytest.mark.parametrize(
    "shapes", [[(8, 12), (3, 12, 4)], [(4, 8), (8, 12)], [(3, 4, 12), (12, 8)], [(3, 4, 8), (3, 8, 12)]]
)
def test_grouped_products(shapes):
    def product(t, a, b, ends=(4, 4, 8)):
        return t.ops.aten._grouped_mm(a, b, t.tensor(ends).int() if min(a.ndim, b.ndim) == 2 else None)

    assert_same_in_both(lambda t: product(t, *(data(t, *shape) for shape in shapes)))
    inputs = [data(taper, *shape).double().requires_grad_() for shape in shapes]
    for check in (taper.autograd.gradcheck, taper.autograd.gradgradcheck):
        assert check(lambda a, b: product(taper, a, b), inputs)
    for ends in [(4, 3, 8), (4, 4, 9), (-1, 4, 8)] * (min(map(len, shapes)) == 2):
        with pytest.raises(taper.Error, match="must lie between"):
            product(taper, *inputs, ends)


def test_powers_at_their_edges():
    def script(t):
        edges = t.tensor(
            [0.0, -0.0, 1, -1, 2, -2, 3, 0.5, 1e-42, 1e30, float("inf"), -float("inf"), float("nan")]
        )
        x = data(t, 999).abs() * 30
        return (
            edges[:, None] ** edges,
            x**1.7,
            x ** data(t, 999, seed=1),
            [(t.ones(64) * base) ** 5 for base in (3, 0.5)],
        )

    assert_same_in_both(
        lambda t: [x.nan_to_num(7) for x in script(t)[:3]] + script(t)[3], rtol=2.4e-7, atol=0
    )


def test_rounding_to_bfloat16_at_its_edges():
    bits = (
        torch.arange(2**16, dtype=torch.int32)[:, None] << 16
        | torch.tensor([0, 0x7FFF, 0x8000, 0xFFFF]).int()
    )
    x = bits.view(torch.float32)
    actual = torch.from_dlpack(to_taper(x).bfloat16())
    torch.testing.assert_close(actual, x.bfloat16(), rtol=0, atol=0, equal_nan=True)


S = scipy.stats
DISTRIBUTIONS = {
    "uniform": (lambda x: x.uniform_(-1, 3), S.uniform(-1, 4)),
    "normal": (lambda x: x.normal_(1, 2), S.norm(1, 2)),
    "exponential": (lambda x: x.exponential_(4), S.expon(scale=0.25)),
    "cauchy": (lambda x: x.cauchy_(1, 2), S.cauchy(1, 2)),
    "log_normal": (lambda x: x.log_normal_(0, 0.5), S.lognorm(0.5)),
    "geometric": (lambda x: x.geometric_(0.2), S.geom(0.2)),
    "dirichlet": (
        lambda x: taper.ops.aten._sample_dirichlet(taper.stack([x + 2, x + 0.5], 1))[:, 0],
        S.beta(2, 0.5),
    ),
    **{f"gamma-{a}": (lambda x, a=a: taper.ops.aten._standard_gamma(x + a), S.gamma(a)) for a in (0.3, 7)},
    **{f"poisson-{r}": (lambda x, r=r: taper.poisson(x + r), S.poisson(r)) for r in (2, 50, 1e6)},
    **{f"binomial-{n}": (lambda x, n=n: taper.binomial(x + n, x + 0.7), S.binom(n, 0.7)) for n in (5, 3000)},
}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_distribution(name):
    """By the bound of Dvoretzky, Kiefer and Wolfowitz, one seed in a million would fail."""
    draw, law = DISTRIBUTIONS[name]
    taper.manual_seed(0)
    values = np.sort(draw(taper.zeros(50000, dtype=taper.float64)).numpy())
    assert abs(np.searchsorted(values, values, "right") / len(values) - law.cdf(values)).max() < 0.0121


def test_the_slope_of_a_gamma_draw_is_that_of_its_quantile():
    """PyTorch's is a fit, which is good to four digits."""
    shape, share = np.meshgrid([0.1, 0.9, 4, 300], [1e-3, 0.4, 0.999])
    draw, slope = (
        S.gamma.ppf(share, shape),
        (S.gamma.ppf(share, shape + 1e-6) - S.gamma.ppf(share, shape - 1e-6)) / 2e-6,
    )
    actual = taper.ops.aten._standard_gamma_grad(taper.tensor(shape), taper.tensor(draw))
    np.testing.assert_allclose(actual.numpy(), slope, rtol=1e-6)


def test_draws_do_not_depend_on_how_they_are_cut():
    for draw in (taper.rand, taper.randn):
        taper.manual_seed(0)
        whole = draw(2000)
        taper.manual_seed(0)
        assert whole.equal(taper.cat([draw(n) for n in (1, 155, 700, 1144)]))
