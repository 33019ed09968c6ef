"""Exports a model with an operator of its own, builds that operator for Taper, and trains the model there.

python snake.py model.pt2
"""

import sys
import time
from pathlib import Path

import torch

import taper
from taper.utils import cpp_extension

torch.library.define("example::snake", "(Tensor x, Tensor a) -> Tensor")
torch.library.impl("example::snake", "CompositeExplicitAutograd", lambda x, a: x + (a * x).sin() ** 2 / a)


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.last = torch.nn.Linear(1, 32), torch.nn.Linear(32, 1)
        self.frequency = torch.nn.Parameter(torch.full([32], 2.0))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.last(torch.ops.example.snake(self.first(x), self.frequency))


def main(path: str) -> None:
    torch.manual_seed(0)
    exported = torch.export.export(Model(), (torch.zeros(2, 1),), dynamic_shapes=[{0: torch.export.Dim.AUTO}])
    torch.export.save(exported, path)

    start = time.perf_counter()
    plugin = cpp_extension.load("snake", Path(__file__).with_suffix(".cpp"))
    print(f"built in {time.perf_counter() - start:.1f} s: {plugin.__file__}")

    model = taper.load(path).requires_grad_()
    optimizer = taper.optim.Adam(model.parameters(), lr=0.01)
    x = taper.linspace(-3, 3, 200).unsqueeze(1)
    for step in range(301):
        optimizer.zero_grad()
        loss = taper.nn.functional.mse_loss(model(x), (3 * x).sin())
        loss.backward()
        optimizer.step()
        if step % 100 == 0:
            print(f"step {step}: loss {loss.item():.5f}")
    model.save(path)


if __name__ == "__main__":
    main(*sys.argv[1:])
