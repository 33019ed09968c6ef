"""Times the steps of optimizers and the calls of distributions beside PyTorch, on small and on large tensors.

    python bench/optim_distributions.py [WORD]...

Each time is the best of several rounds, in which the two libraries take turns. PyTorch's optimizers have
their defaults. A call of a distribution includes making it, with its arguments validated.
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import taper

Call = Callable[[], Any]
# The shapes of the parameters of a small MLP, and of a block of a transformer.
MODELS = {
    "10 thousand": [(64, 32), (64,), (64, 64), (64,), (64, 64), (64,)],
    "3 million": [(1536, 512), (1536,), (512, 512), (512,), (2048, 512), (2048,), (512, 2048), (512,)],
}
OPTIMIZERS = "RMSprop Adagrad Adadelta Adamax NAdam RAdam ASGD Rprop Adafactor Muon".split()


def optimizer_step(name: str, shapes: list[tuple[int, ...]], library: Any) -> Call:
    params = [
        library.randn(shape, requires_grad=True) for shape in shapes if name != "Muon" or len(shape) == 2
    ]
    for param in params:
        param.grad = library.randn(param.shape)
    return getattr(library.optim, name)(params, 1e-6).step


def lbfgs_step(shapes: list[tuple[int, ...]], library: Any) -> Call:
    """Ten iterations on a quadratic, from the same start each time."""
    params = [library.zeros(shape, requires_grad=True) for shape in shapes]
    weights = [library.rand(shape) for shape in shapes]

    def closure() -> Any:
        for param, weight in zip(params, weights):
            param.grad = weight * (param.detach() - 1)
        return sum((param.grad * (param.detach() - 1)).sum() for param in params) / 2

    def step() -> None:
        for param in params:
            param.detach().zero_()
        library.optim.LBFGS(params, max_iter=10, line_search_fn="strong_wolfe").step(closure)

    return step


def average_step(shapes: list[tuple[int, ...]], library: Any) -> Call:
    model = library.nn.ParameterList([library.nn.Parameter(library.randn(shape)) for shape in shapes])
    utils = library.optim.swa_utils
    return partial(
        utils.AveragedModel(model, multi_avg_fn=utils.get_ema_multi_avg_fn()).update_parameters, model
    )


# `x` is real and `p` is positive, and both require grad. `cov` is a covariance for a row of `x`.
CALLS = {
    "Categorical, sample and log_prob": "(d := D.Categorical(logits=x)).log_prob(d.sample())",
    "Categorical, entropy and backward": "D.Categorical(p).entropy().sum().backward()",
    "Bernoulli, sample and log_prob": "(d := D.Bernoulli(logits=x)).log_prob(d.sample())",
    "Normal, sample and log_prob": "(d := D.Normal(x, p)).log_prob(d.sample())",
    "Normal, rsample, log_prob and backward": "(d := D.Normal(x, p)).log_prob(d.rsample()).sum().backward()",
    "Normal, kl_divergence and backward": "D.kl_divergence(D.Normal(x, p), D.Normal(0, 1)).sum().backward()",
    "tanh of Normal, rsample and log_prob": (
        "(d := D.TransformedDistribution(D.Normal(x, p), D.TanhTransform(1))).log_prob(d.rsample())"
    ),
    "Gamma, rsample, log_prob and backward": "(d := D.Gamma(p, 2)).log_prob(d.rsample()).sum().backward()",
    "Beta, rsample, log_prob and backward": "(d := D.Beta(p, 2)).log_prob(d.rsample()).sum().backward()",
    "Dirichlet, rsample and backward": "(D.Dirichlet(p).rsample() * x).sum().backward()",
    "Poisson, sample and log_prob": "(d := D.Poisson(p)).log_prob(d.sample())",
    "Binomial, sample and log_prob": "(d := D.Binomial(20, logits=x)).log_prob(d.sample())",
    "Exponential, rsample": "D.Exponential(p).rsample()",
    "MultivariateNormal, rsample and log_prob": "(d := D.MultivariateNormal(x, cov)).log_prob(d.rsample())",
}


def distribution_call(code: str, rows: int, library: Any) -> Call:
    x = library.randn(rows, 8, requires_grad=True)
    p = (library.rand(rows, 8) * 3 + 0.5).requires_grad_()
    return eval(f"lambda: {code}", {"D": library.distributions, "x": x, "p": p, "cov": library.eye(8) + 0.1})


CASES: dict[str, Callable[[Any], Call]] = {}
for size, shapes in MODELS.items():
    CASES |= {f"{name}, {size} parameters": partial(optimizer_step, name, shapes) for name in OPTIMIZERS}
    CASES[f"LBFGS, {size} parameters"] = partial(lbfgs_step, shapes)
    CASES[f"Moving average, {size} parameters"] = partial(average_step, shapes)
for rows in (1, 16384):
    CASES |= {f"{name}, {rows} x 8": partial(distribution_call, code, rows) for name, code in CALLS.items()}


def seconds(call: Call, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def main() -> None:
    torch.set_num_threads(taper.get_num_threads())
    print("| Call, µs | PyTorch | Taper | Speed-up |\n| --- | ---: | ---: | ---: |")
    for name, make in CASES.items():
        if not all(word in name for word in sys.argv[1:]):
            continue
        calls = [make(torch), make(taper)]
        repeats = max(1, round(0.01 / max(min(seconds(call, 1), seconds(call, 1)) for call in calls)))
        theirs, ours = map(min, zip(*([seconds(call, repeats) for call in calls] for _ in range(5))))
        print(f"| {name} | {theirs * 1e6:.0f} | {ours * 1e6:.1f} | {theirs / ours:.1f} |", flush=True)


if __name__ == "__main__":
    main()
