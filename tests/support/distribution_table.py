"""An example of each family of distributions, as code that runs in both libraries."""

import importlib

from oracle import data


class Parameters:
    """Makes float64 parameters that require grad, and remembers them. Both libraries get the same values."""

    def __init__(self, library, change=lambda leaf: leaf):
        self.library, self.change, self.leaves = library, change, []

    def leaf(self, value):
        self.leaves.append(value.detach().requires_grad_())
        return self.change(self.leaves[-1])

    def normal(self, shape):
        return data(self.library, *shape, seed=len(self.leaves)).double()

    def real(self, *shape):
        return self.leaf(self.normal(shape))

    def positive(self, *shape):
        return self.leaf(self.normal(shape).exp() + 0.2)

    def unit(self, *shape):
        return self.leaf(self.normal(shape).sigmoid())

    def tril(self, *shape):
        return self.real(*shape, shape[-1]).tril(-1) + self.positive(*shape).diag_embed()

    def definite(self, *shape):
        factor = self.tril(*shape)
        return factor @ factor.mT

    def evaluate(self, code, **names):
        package = self.library.distributions
        for module in ("relaxed_bernoulli", "relaxed_categorical", "transforms"):
            names |= vars(importlib.import_module(f"{package.__name__}.{module}"))
        names |= {name: getattr(package, name) for name in (*package.__all__, "constraints")}
        makers = {name: getattr(self, name) for name in ("real", "positive", "unit", "tril", "definite")}
        return eval(code, names | makers | {"torch": self.library})

    def with_gradients(self, result, *others):
        """Returns the result, and the gradients of a weighted sum of its finite elements."""
        leaves = [*self.leaves, *others]
        grads = [None] * len(leaves)
        if result.requires_grad and result.isfinite().all():
            total = (result * data(self.library, *result.shape).double()).sum()
            grads = self.library.autograd.grad(total, leaves, retain_graph=True, allow_unused=True)
        return result, [leaf * 0 if grad is None else grad for leaf, grad in zip(leaves, grads)]


FAMILIES = [
    "Bernoulli(unit(2, 3))",
    "Bernoulli(logits=real(3))",
    "Beta(positive(2, 3), positive(3))",
    "Binomial(7, unit(2, 3))",
    "Binomial(torch.tensor([7, 7, 7]), logits=real(2, 1))",
    "Categorical(positive(2, 3, 4))",
    "Categorical(logits=real(4))",
    "Cauchy(real(2, 3), positive(3))",
    "Chi2(positive(3))",
    "ContinuousBernoulli(unit(2, 3))",
    "ContinuousBernoulli(logits=real(3) * 3)",
    "Dirichlet(positive(2, 3, 4))",
    "Exponential(positive(2, 3))",
    "FisherSnedecor(positive(2, 3) + 2, positive(3) + 4)",
    "Gamma(positive(2, 3), positive(3))",
    "GeneralizedPareto(real(2, 3), positive(3), unit(3) - 0.6)",
    "Geometric(unit(2, 3))",
    "Geometric(logits=real(3))",
    "Gumbel(real(2, 3), positive(3))",
    "HalfCauchy(positive(3))",
    "HalfNormal(positive(2, 3))",
    "Independent(Normal(real(3, 2, 4), positive(4)), 2)",
    "Independent(Bernoulli(unit(3)), 0)",
    "InverseGamma(positive(2, 3) + 2, positive(3))",
    "Kumaraswamy(positive(2, 3), positive(3))",
    "LKJCholesky(4, positive(3))",
    "Laplace(real(2, 3), positive(3))",
    "LogNormal(real(2, 3), positive(3))",
    "LogisticNormal(real(3, 4), unit(4))",
    "LowRankMultivariateNormal(real(2, 3, 4), real(3, 4, 2), positive(4))",
    "MixtureSameFamily(Categorical(positive(3, 4)), Normal(real(3, 4), positive(4)))",
    "MixtureSameFamily(Categorical(logits=real(4)), MultivariateNormal(real(4, 2), definite(4, 2)))",
    "Multinomial(6, positive(3, 4))",
    "Multinomial(100, logits=real(4))",
    "MultivariateNormal(real(2, 3, 4), definite(4))",
    "MultivariateNormal(real(2, 3, 4), precision_matrix=definite(2, 1, 4))",
    "MultivariateNormal(real(4), scale_tril=tril(3, 4))",
    "NegativeBinomial(positive(2, 3), unit(3))",
    "NegativeBinomial(4, logits=real(3))",
    "Normal(real(2, 3), positive(3))",
    "Normal(real(), 2)",
    "OneHotCategorical(positive(3, 4))",
    "OneHotCategoricalStraightThrough(logits=real(3, 4))",
    "Pareto(positive(2, 3), positive(3) + 2)",
    "Poisson(positive(2, 3))",
    "RelaxedBernoulli(positive() + 1, unit(2, 3))",
    "LogitRelaxedBernoulli(positive(), logits=real(3))",
    "RelaxedOneHotCategorical(positive() + 1, positive(3, 4))",
    "ExpRelaxedCategorical(positive(), logits=real(3, 4))",
    "StudentT(positive(2, 3) + 2, real(3), positive(3))",
    "TransformedDistribution(Normal(real(3), unit(3)), [TanhTransform(), AffineTransform(real(2, 1), -2)])",
    "TransformedDistribution(Gamma(positive(3, 4), 1), [ExpTransform().inv, ReshapeTransform([4], [2, 2])])",
    "Uniform(-positive(2, 3), positive(3))",
    "VonMises(real(2, 3), positive(3))",
    "Weibull(positive(2, 3), positive(3) + 1)",
    "Wishart(positive(3) + 5, definite(3, 3))",
    "Wishart(6.5, precision_matrix=definite(3))",
]
