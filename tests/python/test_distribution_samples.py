"""Samples against SciPy's distributions, and their gradients against the slopes of its quantiles."""

import math

import numpy as np
import pytest
import scipy.special
import scipy.stats as S
import torch

import taper
from distribution_table import FAMILIES, Parameters
from oracle import to_taper, to_torch

D = taper.distributions
COUNT = 20000
# By the bound of Dvoretzky, Kiefer and Wolfowitz, one seed in a million has a larger gap.
LARGEST_GAP = math.sqrt(math.log(2e6) / (2 * COUNT))


def t(value):
    return taper.tensor(value, taper.float64)


LAWS = {
    "Normal(t(1), 2)": S.norm(1, 2),
    "Laplace(t(1), 2)": S.laplace(1, 2),
    "Cauchy(t(1), 2)": S.cauchy(1, 2),
    "Gumbel(t(1), 2)": S.gumbel_r(1, 2),
    "Uniform(t(1), 3)": S.uniform(1, 2),
    "StudentT(t(0.3), 1, 2)": S.t(0.3, 1, 2),
    "StudentT(t(1e6))": S.t(1e6),
    "Exponential(t(4))": S.expon(0, 0.25),
    "Chi2(t(3))": S.chi2(3),
    "InverseGamma(t(3), 2)": S.invgamma(3, 0, 2),
    "FisherSnedecor(t(3), 0.5)": S.f(3, 0.5),
    "LogNormal(t(0), 2)": S.lognorm(2),
    "HalfNormal(t(2))": S.halfnorm(0, 2),
    "HalfCauchy(t(2))": S.halfcauchy(0, 2),
    "Pareto(t(2), 3)": S.pareto(3, 0, 2),
    "Weibull(t(2), 0.5)": S.weibull_min(0.5, 0, 2),
    "Kumaraswamy(t(1), 3)": S.beta(1, 3),
    "ContinuousBernoulli(logits=t(-500))": S.truncexpon(500, 0, 1 / 500),
    "ContinuousBernoulli(t(0.5))": S.uniform(),
    "LogitRelaxedBernoulli(0.5, logits=t(1))": S.logistic(2, 2),
    "Bernoulli(t(0.3))": S.bernoulli(0.3),
    "Geometric(t(1e-9))": S.geom(1e-9, -1),
    "Geometric(t(0.6))": S.geom(0.6, -1),
    "NegativeBinomial(2.5, t(0.7))": S.nbinom(2.5, 0.3),
    "Binomial(10**9, t(1e-8))": S.binom(10**9, 1e-8),
    "Binomial(30, t(0.9))": S.binom(30, 0.9),
    "Poisson(t(1e9))": S.poisson(1e9),
    "Categorical(t([1, 3, 3, 1, 0]))": S.binom(3, 0.5),
    **{f"GeneralizedPareto(t(1), 2, {c})": S.genpareto(c, 1, 2) for c in (-0.5, 0, 2)},
    **{f"Gamma(t({a}), 2)": S.gamma(a, 0, 0.5) for a in (0.02, 0.9, 1, 40, 1e12)},
    **{f"Beta(t({a}), {b})": S.beta(a, b) for a, b in ((0.02, 0.2), (0.5, 3), (1e7, 2))},
    **{f"VonMises(t(0), {k})": S.vonmises(k) for k in (1e-9, 2, 30)},
    "VonMises(t(0), 1e14)": S.norm(0, 1e-7),
}
# A part of a sample of each family of vectors or matrices.
MARGINALS = {
    ("Dirichlet(t([0.1, 2, 3]))", "x[:, 1]"): S.beta(2, 3.1),
    ("Dirichlet(t([1e-6, 3e-6]))", "x[:, 0].round()"): S.bernoulli(0.25),
    ("Multinomial(9, t([1, 2, 1]))", "x[:, 1]"): S.binom(9, 0.5),
    ("Multinomial(10**9, t([1, 2, 1]))", "x[:, 2]"): S.binom(10**9, 0.25),
    ("OneHotCategorical(t([[1, 3], [1, 1]]))", "x[:, 0, 1]"): S.bernoulli(0.75),
    ("RelaxedOneHotCategorical(t(0.5), t([1, 3]))", "x.argmax(1)"): S.bernoulli(0.75),
    ("RelaxedBernoulli(t(0.5), t(0.75))", "x.round()"): S.bernoulli(0.75),
    ("MultivariateNormal(t([1, 2]), t([[2, 1], [1, 5]]))", "x.sum(1)"): S.norm(3, 3),
    ("LowRankMultivariateNormal(t([1, 2]), t([[1], [1]]), t([2, 3]))", "x.sum(1)"): S.norm(3, 3),
    ("Wishart(3.5, t([[2, 1], [1, 5]]))", "x.sum((1, 2))"): S.chi2(3.5, 0, 9),
    ("LKJCholesky(4, t(0.7))", "(x @ x.mT)[:, 3, 2]"): S.beta(1.7, 1.7, -1, 2),
    ("LogisticNormal(t(0), 2)", "x[:, 0].logit()"): S.norm(0, 2),
    ("MixtureSameFamily(Categorical(t([1, 3])), Uniform(t([0, 1]), t([1, 4])))", "x"): S.uniform(0, 4),
}
CASES = {(code, "x"): law for code, law in LAWS.items()} | MARGINALS


@pytest.mark.parametrize(("code", "part"), CASES)
def test_samples_have_their_distribution(code, part):
    taper.manual_seed(0)
    x = Parameters(taper).evaluate(code, t=t).sample([COUNT])
    values, counts = np.unique(eval(part, {"x": x}).numpy(), return_counts=True)
    assert abs(counts.cumsum() / COUNT - CASES[code, part].cdf(values)).max() < LARGEST_GAP


@pytest.mark.parametrize("code", [code for code in FAMILIES if "Straight" not in code])
def test_the_gradient_of_rsample_is_that_of_the_distribution(code):
    """The score function gives the gradient of a mean too, from `log_prob` alone, if the support is fixed."""
    parameters = Parameters(taper)
    family = parameters.evaluate(code)
    if not family.has_rsample or taper.distributions.constraints.is_dependent(
        vars(type(family)).get("support")
    ):
        assert family.sample([0]).shape == (0, *family.batch_shape, *family.event_shape)
        return
    taper.manual_seed(0)
    differences = []
    for _ in range(12):
        x = family.rsample([150])
        values = x.atan().square().reshape(150, *family.batch_shape, -1).sum(-1)
        scores = (values - values.mean(0)).detach() * family.log_prob(x.detach()) * (150 / 149)
        grads = taper.autograd.grad((values - scores).mean(0).sum(), parameters.leaves, retain_graph=True)
        differences.append(taper.cat([grad.flatten() for grad in grads]))
    differences = taper.stack(differences)
    assert (differences.mean(0).abs() <= 7 * differences.std(0) / math.sqrt(12) + 1e-9).all()


QUANTILES = np.array([1e-9, 1e-3, 0.2, 0.5, 0.8, 0.999, 1 - 1e-7])


def slope_of(quantile, at):
    step = 1e-5 * min(at, at**0.75)
    return (quantile(at + step) - quantile(at - step)) / (2 * step)


@pytest.mark.parametrize(("dtype", "rtol"), [(taper.float64, 1e-5), (taper.float32, 1e-4)])
@pytest.mark.parametrize("shape", [0.25, 1, 3, 7.5, 100, 2000, 1e5, 1e9])
def test_the_slope_of_a_gamma_sample(shape, dtype, rtol):
    levels = QUANTILES[1:-1] if shape > 1e6 else QUANTILES
    x = taper.tensor(scipy.special.gammaincinv(shape, levels), dtype)
    actual = taper.ops.aten._standard_gamma_grad(taper.full_like(x, shape), x)
    expected = slope_of(lambda a: scipy.special.gammaincinv(a, levels), shape)
    np.testing.assert_allclose(actual.numpy(), expected, rtol=rtol)


@pytest.mark.parametrize(
    ("a", "b"), [(0.1, 0.9), (1, 1), (2, 5), (30, 0.8), (0.5, 1e4), (3e4, 5e4), (2e6, 3e6)]
)
def test_the_slope_of_a_beta_sample(a, b):
    x = scipy.special.betaincinv(a, b, QUANTILES[1:-1])
    actual = taper.ops.aten._dirichlet_grad(t(x), t(a), t(a + b)).numpy() * (1 - x)
    expected = slope_of(lambda a: scipy.special.betaincinv(a, b, QUANTILES[1:-1]), a)
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_the_slopes_are_those_that_pytorch_approximates():
    torch.manual_seed(0)
    alpha = torch.rand(200, 3, dtype=torch.float64) * 9 + 0.3
    x, total = torch._sample_dirichlet(alpha), alpha.sum(-1, True).expand(-1, 3)
    for name, arguments in (
        ("_dirichlet_grad", (x, alpha, total)),
        ("_standard_gamma_grad", (alpha, x * total)),
    ):
        actual = getattr(taper.ops.aten, name)(*to_taper(arguments))
        torch.testing.assert_close(to_torch(actual), getattr(torch, name)(*arguments), rtol=5e-3, atol=0)


@pytest.mark.parametrize("dtype", [taper.float32, taper.float64])
@pytest.mark.parametrize("size", [1e-15, 1e-3, 1e15])
def test_extreme_concentrations_give_finite_samples_and_gradients(size, dtype):
    taper.manual_seed(0)
    a = taper.full([50, 2], size, dtype=dtype, requires_grad=True)
    for family in (D.Gamma(a, 3), D.Beta(a, a), D.Beta(a, 2), D.Dirichlet(a)):
        x = family.rsample()
        assert (x > 0).all() and family.log_prob(x).isfinite().all()
        assert taper.autograd.grad(x.square().sum(), a)[0].isfinite().all()


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("Kumaraswamy(t(2), 3).mode", math.sqrt(0.2)),
        ("VonMises(t(0), 1e4).variance", 1 - scipy.special.i1e(1e4) / scipy.special.i0e(1e4)),
        ("VonMises(t(0), 2).variance", 1 - scipy.special.i1e(2) / scipy.special.i0e(2)),
        ("Normal(t(0), 1e-200).log_prob(t(0))", S.norm(0, 1e-200).logpdf(0)),
        ("Normal(t(0), 1).cdf(t(-20))", S.norm.cdf(-20)),
        ("Normal(t(0), 1).icdf(t(1e-80))", S.norm.ppf(1e-80)),
        ("ContinuousBernoulli(logits=t(-500)).entropy()", S.truncexpon(500, 0, 1 / 500).entropy()),
        ("ContinuousBernoulli(logits=t(-0.49)).variance", S.truncexpon(0.49, 0, 1 / 0.49).var()),
        ("Binomial(t([3, 9]), t(0.3)).entropy()[0]", S.binom(3, 0.3).entropy()),
        (
            "kl_divergence(ContinuousBernoulli(logits=t(-2)), Uniform(t(0), 1))",
            -S.truncexpon(2, 0, 0.5).entropy(),
        ),
        ("kl_divergence(Uniform(t(0), 1), Beta(t(2), 2))", 2 - math.log(6)),
        ("kl_divergence(Uniform(t(0), 1), ContinuousBernoulli(logits=t(2)))", math.log(math.sinh(1))),
    ],
)
def test_values_that_pytorch_lacks_or_loses(code, expected):
    assert Parameters(taper).evaluate(code, t=t).item() == pytest.approx(expected, rel=1e-9, abs=0)
