"""Times per-sample gradients, Jacobians and Hessians in `taper.func` and in `torch.func`.

    python bench/transforms.py [--threads N] [WORD]...

The same code runs in both libraries, from the same weights, and the results must agree. Each time is the best
of several rounds, in which the two take turns. The words choose the cases whose names have them all.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import taper

Call = Callable[[], Any]
Model = Callable[[Any], tuple[Any, Any]]  # Takes a library, and gives a module and a batch of inputs.
CLASSES = 10


def normal(library: Any, *shape: int) -> Any:
    return library.from_numpy(torch.randn(shape, generator=torch.Generator().manual_seed(0)).numpy()).clone()


def mlp(inputs: int, width: int, batch: int, library: Any, outputs: int = CLASSES) -> tuple[Any, Any]:
    nn = library.nn
    layers = [
        nn.Linear(inputs, width),
        nn.Tanh(),
        nn.Linear(width, width),
        nn.Tanh(),
        nn.Linear(width, outputs),
    ]
    return nn.Sequential(*layers), normal(library, batch, inputs)


def cnn(width: int, side: int, batch: int, library: Any) -> tuple[Any, Any]:
    nn = library.nn
    model = nn.Sequential(
        *(nn.Conv2d(3, width, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(width, 2 * width, 3, padding=1), nn.GroupNorm(4, 2 * width), nn.ReLU(), nn.AvgPool2d(2)),
        *(nn.Flatten(), nn.Linear(2 * width * (side // 4) ** 2, CLASSES)),
    )
    return model, normal(library, batch, 3, side, side)


def transformer(width: int, tokens: int, batch: int, library: Any) -> tuple[Any, Any]:
    nn = library.nn
    blocks = [
        nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, "gelu", batch_first=True) for _ in range(2)
    ]
    model = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(tokens * width, CLASSES))
    return model, normal(library, batch, tokens, width)


def per_sample_gradients(library: Any, model: Any, weights: Any, x: Any) -> Call:
    def loss(weights: Any, sample: Any, label: Any) -> Any:
        scores = library.func.functional_call(model, weights, (sample.unsqueeze(0),))
        return library.nn.functional.cross_entropy(scores, label.unsqueeze(0))

    gradients = library.func.vmap(library.func.grad(loss), in_dims=(None, 0, 0))
    return partial(gradients, weights, x, library.arange(len(x)) % CLASSES)


def by_input(transform: str, library: Any, model: Any, weights: Any, x: Any) -> Call:
    """A Jacobian by the input for each sample, or the Hessian of one number that the model computes."""

    def scores(sample: Any) -> Any:
        result = library.func.functional_call(model, weights, (sample.unsqueeze(0),))[0]
        return result.logsumexp(0) if transform == "hessian" else result

    derivative = getattr(library.func, transform)(scores)
    return partial(library.func.vmap(derivative), x) if len(x) > 1 else partial(derivative, x[0])


def by_weights(library: Any, model: Any, weights: Any, x: Any) -> Call:
    """The Jacobian of a batch's scores by all weights, from which a neural tangent kernel is made."""

    def scores(weights: Any, sample: Any) -> Any:
        return library.func.functional_call(model, weights, (sample.unsqueeze(0),))[0]

    return partial(library.func.vmap(library.func.jacrev(scores), in_dims=(None, 0)), weights, x)


jacrev, jacfwd, hessian = (partial(by_input, name) for name in ("jacrev", "jacfwd", "hessian"))
CASES: dict[str, tuple[Callable[..., Call], Model]] = {
    "Per-sample gradients, MLP of width 32, 16 samples": (per_sample_gradients, partial(mlp, 16, 32, 16)),
    "Per-sample gradients, MLP of width 512, 64 samples": (per_sample_gradients, partial(mlp, 784, 512, 64)),
    "Per-sample gradients, CNN of width 8, 8 samples": (per_sample_gradients, partial(cnn, 8, 16, 8)),
    "Per-sample gradients, CNN of width 32, 64 samples": (per_sample_gradients, partial(cnn, 32, 32, 64)),
    "Per-sample gradients, transformer of width 32, 8 samples": (
        per_sample_gradients,
        partial(transformer, 32, 8, 8),
    ),
    "Per-sample gradients, transformer of width 128, 32 samples": (
        per_sample_gradients,
        partial(transformer, 128, 64, 32),
    ),
    "jacrev, MLP of width 32": (jacrev, partial(mlp, 16, 32, 1)),
    "jacrev, MLP of width 1024 with 1024 outputs": (jacrev, partial(mlp, 1024, 1024, 1, outputs=1024)),
    "jacrev, MLP of width 256, 256 samples": (jacrev, partial(mlp, 64, 256, 256)),
    "jacrev, CNN of width 32": (jacrev, partial(cnn, 32, 32, 1)),
    "jacrev, transformer of width 128": (jacrev, partial(transformer, 128, 64, 1)),
    "jacrev by the weights, MLP of width 128, 16 samples": (by_weights, partial(mlp, 64, 128, 16)),
    "jacrev by the weights, CNN of width 16, 8 samples": (by_weights, partial(cnn, 16, 16, 8)),
    "jacfwd, MLP of width 32": (jacfwd, partial(mlp, 16, 32, 1)),
    "jacfwd, MLP of width 1024": (jacfwd, partial(mlp, 1024, 1024, 1)),
    "jacfwd, CNN of width 8": (jacfwd, partial(cnn, 8, 16, 1)),
    "jacfwd, transformer of width 32": (jacfwd, partial(transformer, 32, 8, 1)),
    "hessian, MLP of width 32": (hessian, partial(mlp, 16, 32, 1)),
    "hessian, MLP of width 512": (hessian, partial(mlp, 512, 512, 1)),
    "hessian, MLP of width 64, 1024 samples": (hessian, partial(mlp, 3, 64, 1024)),
    "hessian, CNN of width 8": (hessian, partial(cnn, 8, 8, 1)),
    "hessian, transformer of width 32": (hessian, partial(transformer, 32, 8, 1)),
}


def calls_of(job: Callable[..., Call], make: Model) -> list[Call]:
    """Returns the job in PyTorch and in Taper, once it has checked that they agree."""
    torch.manual_seed(0)
    theirs, x = make(torch)
    weights = {name: t.detach() for name, t in theirs.named_parameters()}
    ours, y = make(taper)
    copies = {name: taper.from_numpy(t.numpy()).clone() for name, t in weights.items()}
    calls = [job(torch, theirs, weights, x), job(taper, ours, copies, y)]
    expected, actual = (list(r.values()) if isinstance(r, dict) else [r] for r in (call() for call in calls))
    largest = max(t.abs().max() for t in expected)
    for want, got in zip(expected, actual, strict=True):
        if (torch.from_dlpack(got) - want).abs().max() > 1e-3 * largest:
            raise AssertionError("Taper's result differs from PyTorch's")
    return calls


def seconds(call: Call, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    taper.set_num_threads(options.threads)
    print("| Job, ms | `torch.func` | `taper.func` | Speedup |\n| --- | ---: | ---: | ---: |")
    for name, (job, make) in CASES.items():
        if not all(word in name for word in options.words):
            continue
        # PyTorch's fused attention has no rule for vmap or for forward mode on a CPU.
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            calls = calls_of(job, make)
            repeats = max(1, round(0.02 / max(seconds(call, 1) for call in calls)))
            rounds = [[seconds(call, repeats) for call in calls] for _ in range(options.rounds)]
        theirs, ours = map(min, zip(*rounds))
        print(f"| {name} | {theirs * 1e3:.3g} | {ours * 1e3:.3g} | {theirs / ours:.2f} |", flush=True)


if __name__ == "__main__":
    main()
