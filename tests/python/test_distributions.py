"""The values and gradients of distributions, divergences, transforms and constraints, beside PyTorch's."""

import copy
import importlib
import math
import pickle
import pkgutil

import pytest
import torch

import taper
from distribution_table import FAMILIES, Parameters
from oracle import assert_same_in_both, data, to_taper, to_torch

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
D = taper.distributions


def test_every_name_and_module_is_there():
    assert set(torch.distributions.__all__) <= set(D.__all__)
    for found in pkgutil.iter_modules(torch.distributions.__path__):
        theirs, ours = (
            importlib.import_module(f"{p}.distributions.{found.name}") for p in ("torch", "taper")
        )
        assert getattr(D, found.name) is ours
        assert all(hasattr(ours, name) for name in theirs.__all__), found.name
    tested = {code.partition("(")[0] for code in FAMILIES} | {"Distribution", "ExponentialFamily"}
    for name in torch.distributions.__all__:
        ours, theirs = getattr(D, name), getattr(torch.distributions, name)
        if isinstance(theirs, type) and issubclass(theirs, torch.distributions.Distribution):
            assert name in tested
            assert all(
                issubclass(ours, getattr(D, base.__name__))
                for base in theirs.__mro__
                if hasattr(base, "rsample")
            )


def draws(code, *shape):
    torch.manual_seed(0)
    return Parameters(torch).evaluate(code).sample(shape)


def own_copy(library, value):
    value = value.clone() if library is torch else to_taper(value)
    return value.requires_grad_(value.is_floating_point())


CALLS = """
    log_prob(x) cdf(x) icdf(u) entropy() perplexity().log() mean mode variance stddev enumerate_support()
    enumerate_support(False) probs logits loc scale df rate concentration covariance_matrix precision_matrix
    scale_tril log_cdf(x) log_survival_function(x) support.check(x)
""".split()
# PyTorch's result is wrong here, or approximate. Tests below have these.
NOT_AS_IN_PYTORCH = {("Kumaraswamy", "mode"), ("VonMises", "variance"), ("VonMises", "stddev")}


@pytest.mark.parametrize("expand", [False, True])
@pytest.mark.parametrize("code", FAMILIES)
def test_family(code, expand):
    def made(library):
        parameters = Parameters(library)
        family = parameters.evaluate(code)
        family = family.expand((2, *family.batch_shape)) if expand else family
        return parameters, family

    sample, both = draws(code, 5, 1), {library: made(library) for library in (torch, taper)}

    def result_of(library, call):
        parameters, family = both[library]
        x = own_copy(library, sample)
        u = data(library, *sample.shape).double().sigmoid()
        torch.set_default_dtype(torch.float64)  # A few of PyTorch's families make constants of that dtype.
        try:
            result = eval(f"family.{call}", {"family": family, "x": x, "u": u})
        finally:
            torch.set_default_dtype(torch.float32)
        is_smooth = x.requires_grad and not family.support.is_discrete
        return parameters.with_gradients(result, *([x] if is_smooth else []))

    for call in CALLS:
        try:
            expected = result_of(torch, call)
        except (AttributeError, NotImplementedError):
            continue
        if (code.partition("(")[0], call) not in NOT_AS_IN_PYTORCH:
            # PyTorch's trigamma and its Bessel functions have only the precision of float32.
            options = dict(
                rtol=2e-6, atol=2e-7, equal_nan=True, msg=lambda text, call=call: f"{call}: {text}"
            )
            torch.testing.assert_close(to_torch(result_of(taper, call)), expected, **options)

    def described(family):
        drawn = family.sample((2,))
        assert not drawn.requires_grad and family.support.check(drawn).all()
        if family.has_rsample:
            assert family.rsample().requires_grad
        shapes = (family.batch_shape, family.event_shape, drawn.shape, family.sample().shape)
        facts = (family.has_enumerate_support, family.support.is_discrete, family.support.event_dim)
        return *map(tuple, shapes), str(drawn.dtype).split(".")[-1], *facts, list(family.arg_constraints)

    assert described(both[taper][1]) == described(both[torch][1])
    assert both[taper][1].has_rsample or not both[torch][1].has_rsample


@pytest.mark.parametrize(
    "code",
    [
        "Normal(0, 1).log_prob(torch.arange(3))",
        "Normal(torch.zeros(2), 2).log_prob(torch.ones(2).double())",
        "Normal(torch.zeros(2).bfloat16(), 2).log_prob(torch.zeros(2).bfloat16()).dtype.itemsize",
        "Normal(torch.zeros(0, 2), 1).log_prob(torch.ones(2))",
        "Normal(0, 1, validate_args=False).log_prob(0.5)",
        "Normal(0, 1).icdf(torch.tensor([0.0, 0.5, 1.0]))",
        "Bernoulli(torch.tensor([0.0, 0.5, 1.0])).log_prob(torch.tensor([[0.0], [1.0]]))",
        "Bernoulli(torch.tensor([0.0, 0.5, 1.0])).mode",
        "Bernoulli(logits=torch.tensor([-1e4, 1e4])).entropy()",
        "Categorical(logits=torch.tensor([0.0, -inf, 1e4])).entropy()",
        "Categorical(logits=torch.tensor([0.0, -inf, 1.0])).log_prob(torch.tensor([[0.0, 1.0, 2.0]]))",
        "Categorical(torch.tensor([0, 3, 1])).log_prob(torch.arange(3))",
        "Categorical(torch.tensor([0.0, 1.0, 0.0])).sample([4])",
        "Categorical(torch.ones(3, 1)).sample([2])",
        "Binomial(torch.tensor([0, 5]), torch.tensor([[0.0], [1.0]])).sample()",
        "Binomial(10**5, logits=torch.tensor(-3.0).double()).log_prob(torch.tensor(4700.0).double())",
        "Multinomial(4, logits=torch.tensor([0.0, -inf])).log_prob(torch.tensor([[4.0, 0.0], [2.0, 1.0]]))",
        "Multinomial(1000, torch.tensor([0.0, 1.0, 0.0])).sample()",
        "NegativeBinomial(0, 0.5).log_prob(torch.tensor([0.0, 1.0]))",
        "Geometric(1.0).log_prob(torch.tensor([0.0, 1.0]))",
        "Geometric(1.0).sample([2])",
        "Poisson(torch.tensor([0.0, 2.0])).log_prob(torch.tensor([[0.0], [1.0]]))",
        "Gamma(torch.tensor([0.5, 1.0, 2.0]), 3).log_prob(torch.tensor(0.0))",
        "Beta(torch.tensor([0.5, 1.0, 2.0]), 1).log_prob(torch.tensor([[0.0], [1.0]]))",
        "Beta(torch.tensor([0.5, 0.5, 1.0, 2.0]), torch.tensor([0.7, 2.0, 1.0, 0.5])).mode",
        "Uniform(0, 2, validate_args=False).log_prob(torch.tensor([-1.0, 0.0, 2.0]))",
        "HalfNormal(1, validate_args=False).log_prob(torch.tensor([-1.0, 0.0]))",
        "[(d.mean, d.variance) for d in [StudentT(torch.tensor([1.0, 2.0, 3.0]))]]",
        "[(d.mean, d.variance) for d in [Pareto(1, torch.tensor([0.5, 1.5, 3.0]))]]",
        "[(d.mean, d.variance) for d in [InverseGamma(torch.tensor([0.5, 1.5, 3.0]), 1)]]",
        "[(d.mean, d.variance, d.mode) for d in [FisherSnedecor(2, torch.tensor([2.0, 4.0]))]]",
        "[(d.mean, d.variance, d.cdf(d.loc + 1)) for d in [GeneralizedPareto(0, 1, torch.arange(3) / 2)]]",
        "[(d.mean, d.variance, d.cdf(d.probs), d.entropy()) for d in [ContinuousBernoulli(0.5)]]",
        "ExponentialFamily.entropy(Normal(real(3), positive(3)))",
        "ExponentialFamily.entropy(Gamma(positive(3), positive(3)))",
        "ExponentialFamily.entropy(Exponential(positive(3)))",
        "ExponentialFamily.entropy(Bernoulli(unit(3)))",
        "kl_divergence(*(Categorical(torch.tensor(p)) for p in ([[0, 1.0], [1, 1]], [0, 1.0])))",
        "kl_divergence(*(Bernoulli(torch.tensor(p)) for p in ([0, 0.5, 1, 1], [0.0, 0, 0, 1])))",
        "kl_divergence(Binomial(5, 0.5), Binomial(torch.tensor([4, 5]), torch.tensor(0.3)))",
        "kl_divergence(Pareto(1, torch.tensor([0.5, 1.5, 3.0])), Normal(0, 1))",
        "kl_divergence(LogNormal(real(3), 2), LogNormal(real(3), 1))",
        "repr(Normal(0, 1)), repr(Independent(Poisson(2), 0)), repr(constraints.interval(0, 1))",
        "torch.distributions.utils.broadcast_all(1, real(2, 1), real(3))",
        "[torch.distributions.utils.tril_matrix_to_vec(real(2, 4, 4), d) for d in (-2, 0, 1)]",
        "[torch.distributions.utils.vec_to_tril_matrix(real(2, 6), d) for d in (-1, 0)]",
    ],
)
def test_edge(code):
    expected, actual = (Parameters(library).evaluate(code, inf=math.inf) for library in (torch, taper))
    if "repr" in code:
        assert actual == expected
    else:
        torch.testing.assert_close(to_torch(actual), expected, equal_nan=True)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (
            "Normal(0, 0)",
            r"parameter scale of Normal must satisfy the constraint GreaterThan\(lower_bound=0.0",
        ),
        ("Normal(torch.full([5000], nan), 1)", "parameter loc"),
        ("Normal([0], 1)", "not a list"),
        ("Normal(0, 1).log_prob(0.5)", "must be a tensor"),
        ("Normal(real(3), 1).log_prob(real(2))", "does not broadcast"),
        ("Normal(0, 1).expand([2]).log_prob(torch.tensor(nan))", "support"),
        ("Bernoulli()", "either probs or logits"),
        ("Bernoulli(1.5)", "parameter probs"),
        ("Bernoulli(0.5).log_prob(torch.tensor(0.5))", "Boolean"),
        ("Categorical(torch.tensor([-1.0, 2.0]))", "Simplex"),
        ("Categorical(torch.zeros(2))", "Simplex"),
        ("Categorical(logits=torch.full([2], -1e99, dtype=torch.float64).float())", "parameter logits"),
        ("Categorical(torch.ones(2)).log_prob(torch.tensor(2))", "IntegerInterval"),
        ("Categorical(torch.tensor(1.0))", "dimension of classes"),
        ("OneHotCategorical(torch.ones(2)).log_prob(torch.ones(2))", "OneHot"),
        ("Geometric(0.0)", "parameter probs"),
        ("Binomial(2.5, 0.5)", "total_count"),
        ("Uniform(1, 1)", "parameter low"),
        ("Chi2(-1)", "parameter df"),
        ("LogNormal(0, -1)", "parameter scale"),
        ("Dirichlet(positive(3)).log_prob(positive(3))", "Simplex"),
        ("Dirichlet(positive(3)).log_prob(positive(2))", "must end in"),
        ("MultivariateNormal(real(2), -definite(2))", "PositiveDefinite"),
        ("MultivariateNormal(real(2), scale_tril=real(2, 2))", "LowerCholesky"),
        ("MultivariateNormal(real(2))", "exactly one"),
        ("LowRankMultivariateNormal(real(2), real(3, 1), positive(2))", "must end in"),
        ("Wishart(1, definite(3))", "above 2"),
        ("Independent(Normal(0, 1), 1)", "dimensions to join"),
        ("MixtureSameFamily(Categorical(positive(2)), Normal(real(3), 1))", "2 weights"),
        ("TransformedDistribution(Normal(0, 1), StickBreakingTransform())", "need 1 dimensions"),
        ("ExpTransform(cache_size=2)", "0 or 1"),
    ],
)
def test_refusal(code, message):
    with pytest.raises(ValueError):
        Parameters(torch).evaluate(code, nan=math.nan)
    with pytest.raises(ValueError, match=message):
        Parameters(taper).evaluate(code, nan=math.nan)


# Some of PyTorch's rules cannot broadcast.
EXAMPLES = {code.partition("(")[0]: code.replace("(2, 3)", "(3)") for code in reversed(FAMILIES)} | {
    "ExponentialFamily": "Wishart(positive() + 5, definite(3))",
    "TransformedDistribution": "TransformedDistribution(Normal(real(3), unit(3)), ExpTransform())",
    "Pareto": "Pareto(unit(3) / 4, positive(3) + 2)",
    "Uniform": "Uniform(unit(3) / 4 + 0.25, unit(3) / 4 + 0.6)",
}
PAIRS = sorted((p.__name__, q.__name__) for p, q in torch.distributions.kl._KL_REGISTRY)


def divergence(library, p, q):
    parameters = Parameters(library)
    wide = "Uniform(-positive(3), positive(3) + 1)"
    pair = parameters.evaluate(EXAMPLES[p]), parameters.evaluate(wide if q == "Uniform" else EXAMPLES[q])
    return parameters, pair, library.distributions.kl_divergence(*pair)


@pytest.mark.parametrize(("p", "q"), [pair for pair in PAIRS if pair[0] != "ExponentialFamily"])
def test_divergence(p, q):
    def run(library):
        parameters, _, result = divergence(library, p, q)
        # Where the result is always infinite, PyTorch gives it only p's shape.
        return parameters.with_gradients(result) if result.isfinite().any() else result.unique()

    assert_same_in_both(run, rtol=2e-6, atol=2e-7)


def test_the_divergence_within_an_exponential_family():
    """PyTorch's rule sums Wishart's terms over the wrong dimensions, so the oracle is the mean of samples."""
    taper.manual_seed(0)
    _, (p, q), result = divergence(taper, "ExponentialFamily", "ExponentialFamily")
    x = p.sample([4000])
    ratios = p.log_prob(x) - q.log_prob(x)
    assert abs(result - ratios.mean()) < 4 * ratios.std() / math.sqrt(len(x))
    for name in ("Beta", "Dirichlet", "Gamma", "Normal", "Poisson", "ContinuousBernoulli"):
        parameters, pair, result = divergence(taper, name, name)
        general = D.kl._KL_REGISTRY[D.ExponentialFamily, D.ExponentialFamily](*pair)
        torch.testing.assert_close(*to_torch([parameters.with_gradients(r) for r in (general, result)]))


def test_subclasses_and_registered_divergences():
    def run(torch):
        d = torch.distributions

        class Plain(d.Normal):
            pass

        class Shifted(d.Normal):
            def __init__(self, loc):
                super().__init__(loc + 1, 1.0)

        class Expandable(Shifted):
            def expand(self, batch_shape, _instance=None):
                return super().expand(batch_shape, self._get_checked_instance(Expandable, _instance))

        class Own(d.Distribution):
            arg_constraints = {"rate": d.constraints.positive}  # noqa: RUF012

            def __init__(self, rate):
                self.rate = rate
                super().__init__(rate.shape)

        def refusal(call):
            with pytest.raises((NotImplementedError, ValueError)) as caught:
                call()
            return caught.type.__name__

        d.register_kl(Shifted, d.Normal)(lambda p, q: p.loc * 7)
        return [
            type(Plain(0, 1).expand([2])).__name__,
            Expandable(1.0).expand([2]).mean,
            d.kl_divergence(Expandable(1.0), Plain(0, 1)),
            d.kl_divergence(Plain(0, 1), Shifted(1.0)),
            refusal(lambda: Shifted(1.0).expand([2])),
            refusal(lambda: Own(torch.zeros(1))),
            refusal(lambda: Own(torch.ones(1)).sample()),
            refusal(lambda: d.kl_divergence(Plain(0, 1), d.Cauchy(0, 1))),
            d.constraints.is_dependent(d.Uniform.support),
            d.Categorical.support.is_discrete,
        ]

    assert_same_in_both(run)


TRANSFORMS = [
    "ExpTransform()",
    "ExpTransform().inv.inv.with_cache()",
    "SigmoidTransform()",
    "SoftplusTransform()",
    "TanhTransform(cache_size=1)",
    "AbsTransform()",
    "AffineTransform(real(2, 1, 1), -positive(3), 1)",
    "AffineTransform(1, -2).inv",
    "ComposeTransform([ExpTransform(), PowerTransform(positive(3))])",
    "ComposeTransform([AffineTransform(0, 2), StickBreakingTransform(), ExpTransform().inv], cache_size=1)",
    "identity_transform",
    "SoftmaxTransform()",
    "StickBreakingTransform()",
    "CorrCholeskyTransform()",
    "LowerCholeskyTransform()",
    "PositiveDefiniteTransform()",
    "IndependentTransform(TanhTransform(), 2)",
    "ReshapeTransform([3, 3], [9])",
    "CumulativeDistributionTransform(Normal(real(3), 2))",
    "CatTransform([ExpTransform(), SigmoidTransform()], -1, [1, 2])",
    "CatTransform([AffineTransform(0, 2, 1), AffineTransform(1, 3, 1)], 0, [2, 1])",
    "StackTransform([ExpTransform(), SigmoidTransform(), TanhTransform()], 0)",
    *(
        f"{registry}(constraints.{constraint})"
        for registry in ("biject_to", "transform_to")
        for constraint in """real real_vector positive nonnegative less_than(real(3)) unit_interval simplex
        half_open_interval(-1,positive(3)) corr_cholesky independent(constraints.greater_than(2),2)
        cat([constraints.real,constraints.positive],-1,[2,1]) stack([constraints.positive]*3,1)""".split()
    ),
    *(
        f"transform_to(constraints.{name})"
        for name in ("lower_cholesky", "positive_definite", "positive_semidefinite")
    ),
]


@pytest.mark.parametrize("code", TRANSFORMS)
def test_transform(code):
    def run(library):
        parameters = Parameters(library)
        t = parameters.evaluate(code)
        x = parameters.real(*t.inverse_shape(t.forward_shape((3, 3))))
        y = t(x)
        results = [y, t.inv(y + 0)]
        if t.bijective:
            results += [t.log_abs_det_jacobian(x, y), t.inv.log_abs_det_jacobian(y, x)]
        try:
            sign = (y * 0 + t.sign).detach()
        except NotImplementedError:
            sign = None
        facts = (t.domain.event_dim, t.codomain.event_dim, t.bijective, t.inv.inv is t, t.inv is t.inv)
        shapes = (list(t.forward_shape(x.shape)), list(t.inverse_shape(y.shape)))
        return [parameters.with_gradients(r) for r in results], sign, facts, shapes, t.codomain.check(y)

    assert_same_in_both(run, rtol=1e-7, atol=1e-7)


def test_a_transform_of_ones_own_and_a_straight_through_sample():
    def run(torch):
        d = torch.distributions

        class Cube(d.Transform):
            domain = codomain = d.constraints.real
            bijective, sign = True, 1

            def _call(self, x):
                return x**3

            def _inverse(self, y):
                return y.sign() * y.abs() ** (1 / 3)

            def log_abs_det_jacobian(self, x, y):
                return (3 * x * x).log()

        cubed, x = d.TransformedDistribution(d.Normal(1, 2), Cube(cache_size=1)), data(torch, 3, grad=True)
        (d.OneHotCategoricalStraightThrough(logits=x).rsample() * x.detach()).sum().backward()
        return cubed.log_prob(x), cubed.cdf(x), cubed.icdf(x.sigmoid()), x.grad

    assert_same_in_both(run)


def test_the_equality_and_the_cache_of_transforms():
    def run(torch):
        d = torch.distributions
        made = [
            lambda: d.ExpTransform(),
            lambda: d.ExpTransform().inv,
            lambda: d.AffineTransform(0, 2),
            lambda: d.AffineTransform(torch.ones(2), torch.ones(2)),
            lambda: d.PowerTransform(2),
            lambda: d.ComposeTransform([d.TanhTransform(), d.ExpTransform()]),
        ]
        x, cached = torch.tensor([50.0]), d.TanhTransform(cache_size=1)
        return [a() == b() for a in made for b in made], cached.inv(cached(x)) is x

    assert_same_in_both(run)


@pytest.mark.parametrize(
    "code",
    """boolean one_hot nonnegative_integer positive_integer integer_interval(-1,1) real real_vector positive
    nonnegative greater_than(real(2)) greater_than_eq(1) less_than(1) multinomial(1) unit_interval simplex
    half_open_interval(0,1) lower_triangular lower_cholesky corr_cholesky square symmetric positive_definite
    positive_semidefinite independent(constraints.positive,2)
    MixtureSameFamilyConstraint(constraints.positive)""".split(),
)
def test_constraint(code):
    matrices = [[[1, 0], [0, 1]], [[1, 0], [0.6, 0.8]], [[2, 1], [1, 2]], [[0, 0], [0, 1]], [[1, 2], [2, -1]]]
    matrices += [[[0.5, 0.5], [0.5, math.nan]], [[1, 0.5], [0, math.inf]]]

    def run(library):
        constraint = Parameters(library).evaluate(f"constraints.{code}")
        results = [constraint.check(library.tensor(matrix) * 1.0) for matrix in matrices]
        if library is taper:
            assert [constraint._holds(taper.tensor(m) * 1.0) for m in matrices] == [
                bool(r.all()) for r in results
            ]
        return results, constraint.is_discrete, constraint.event_dim

    assert_same_in_both(run)


@pytest.mark.parametrize("code", FAMILIES)
def test_a_family_pickles_and_runs_without_data(code):
    family = Parameters(taper, change=taper.Tensor.detach).evaluate(code)
    x = family.sample()
    for other in (pickle.loads(pickle.dumps(family)), copy.deepcopy(family)):
        assert other.log_prob(x).equal(family.log_prob(x))
    if "torch." not in code:
        outline = Parameters(taper, change=lambda t: t.to("meta")).evaluate(code)
        assert outline.log_prob(outline.sample()).shape == family.batch_shape
    assert type(family).__name__ in repr(family)


@pytest.mark.parametrize(
    "code",
    [
        "Normal(p, p).log_prob(x) + kl_divergence(Normal(p, p), Normal(x, 1))",
        "Categorical(logits=p).log_prob(x.argmax()) + Categorical(p).entropy()",
        "Gamma(p, 2).log_prob(x) + Beta(p, 2).log_prob(x) + Uniform(-p, p).log_prob(x)",
        "Bernoulli(logits=p).log_prob(x.round()) + Poisson(p).log_prob(x.round())",
        "MultivariateNormal(p, scale_tril=p.diag_embed()).log_prob(x)",
    ],
)
def test_under_function_transforms(code):
    def run(torch):
        x, batch = data(torch, 3).sigmoid(), data(torch, 4, 3, seed=1).exp() + 1

        def f(p):
            return eval(code, vars(torch.distributions), {"p": p, "x": x}).sum()

        return torch.func.vmap(torch.func.grad(f))(batch), torch.func.hessian(f)(batch[0])

    assert_same_in_both(run)


def test_validation_under_vmap_sees_every_example():
    with pytest.raises(ValueError, match="parameter scale"):
        taper.func.vmap(lambda scale: D.Normal(0, scale).mean)(taper.tensor([1.0, -1.0]))
