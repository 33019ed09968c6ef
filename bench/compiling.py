"""Times `taper.compile` beside Taper without it, on code that is hard to compile: physics-informed networks,
which take derivatives of derivatives, and ODE solvers, whose step size changes on every call.

    python bench/compiling.py [NAME]...

Each time is the best of several rounds, in which the two take turns. The rounds follow a warm-up.
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import taper
from taper import nn

Wrap = Callable[[Any], Any]
Call = Callable[[], Any]


def network(inputs: int, width: int, outputs: int) -> Any:
    hidden = [layer for _ in range(2) for layer in (nn.Linear(width, width), nn.Tanh())]
    return nn.Sequential(nn.Linear(inputs, width), nn.Tanh(), *hidden, nn.Linear(width, outputs))


def training_step(model: Any, loss: Call) -> Call:
    optimizer = taper.optim.Adam(model.parameters())

    def step() -> None:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    return step


def pinn(points: int, width: int, whole_loss: bool, wrap: Wrap) -> Call:
    """A training step on Burgers' equation. Either the network or the whole loss is compiled."""
    model = network(2, width, 1)
    forward = model if whole_loss else wrap(model)
    x, t = (taper.rand(points, 1).requires_grad_() for _ in range(2))

    def loss() -> Any:
        u = forward(taper.cat([x, t], 1))
        u_x, u_t = taper.autograd.grad(u.sum(), (x, t), create_graph=True)
        (u_xx,) = taper.autograd.grad(u_x.sum(), x, create_graph=True)
        return (u_t + u * u_x - 0.01 * u_xx).square().mean()

    return training_step(model, wrap(loss) if whole_loss else loss)


def lorenz(y: Any) -> Any:
    a, b, c = y.unbind(-1)
    return taper.stack([10 * (b - a), a * (28 - c) - b, a * b - 8 / 3 * c], -1)


def embedded_step(f: Any, y: Any, h: float) -> tuple[Any, Any]:
    """Bogacki and Shampine's step of order 3, and its error."""
    k1 = f(y)
    k2 = f(y + h / 2 * k1)
    k3 = f(y + 3 * h / 4 * k2)
    new = y + h * (2 / 9 * k1 + 1 / 3 * k2 + 4 / 9 * k3)
    error = h * (-5 / 72 * k1 + 1 / 12 * k2 + 1 / 9 * k3 - 1 / 8 * f(new))
    return new, error.abs().max()


def ode(systems: int, width: int, whole_solve: bool, wrap: Wrap) -> Call:
    """Twenty adaptive steps of Lorenz's system, or with a `width` of a neural ODE, which is then trained.
    Each call has another first step size. Either one step or the whole solver is compiled.
    """
    f = network(3, width, 3) if width else lorenz
    step = embedded_step if whole_solve else wrap(embedded_step)
    start = taper.rand(systems, 3)

    def solve() -> Any:
        y, h = start, 0.01 + 0.01 * taper.rand(()).item()
        for _ in range(20):
            y, error = step(f, y, h)
            h *= min(1.1 + h, max(0.5, 0.9 * (1e-3 / (error.item() + 1e-12)) ** (1 / 3)))
        return y.square().mean()

    solver = wrap(solve) if whole_solve else solve
    return training_step(f, solver) if width else solver


CASES: dict[str, Callable[[Wrap], Call]] = {}
for points, width in ((100, 20), (1000, 32), (10000, 64)):
    for part in ("network", "loss"):
        CASES[f"PINN of width {width} at {points} points, {part} compiled"] = partial(
            pinn, points, width, part == "loss"
        )
for systems, width in ((1, 0), (1000, 0), (100000, 0), (20, 50), (1000, 64)):
    for part in ("step", "solver"):
        kind = f"Neural ODE of width {width}" if width else "Lorenz's ODE"
        CASES[f"{kind}, {systems} at once, {part} compiled"] = partial(ode, systems, width, part == "solver")


def seconds(call: Call, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def main() -> None:
    print("| Job, ms | Not compiled | Compiled | Ratio |\n| --- | ---: | ---: | ---: |")
    for name, make in CASES.items():
        if not all(word in name for word in sys.argv[1:]):
            continue
        calls = []
        for wrap in (lambda function: function, taper.compile):
            taper.manual_seed(0)
            calls.append(make(wrap))
        repeats = max(1, round(0.02 / max(seconds(call, 3) for call in calls)))
        rounds = [[seconds(call, repeats) for call in calls] for _ in range(9)]
        plain, compiled = map(min, zip(*rounds))
        print(f"| {name} | {plain * 1e3:.3g} | {compiled * 1e3:.3g} | {compiled / plain:.2f} |", flush=True)


if __name__ == "__main__":
    main()
