"""A message-passing energy model in float64, with random weights, exported by both routes.

python energy.py
forces energy.pt2
forces energy_and_forces.pt2
"""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx

CUTOFF, BASIS = 2.0, 32


class Interaction(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.filter = nn.Sequential(nn.Linear(BASIS, width), nn.SiLU(), nn.Linear(width, width))
        self.send = nn.Linear(width, width, bias=False)
        self.update = nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))

    def forward(self, features: Tensor, basis: Tensor, fade: Tensor, edges: Tensor) -> Tensor:
        messages = self.send(features)[edges[0]] * self.filter(basis) * fade
        return features + self.update(torch.zeros_like(features).index_add(0, edges[1], messages))


class Energy(nn.Module):
    """Takes positions [atoms, 3], species [atoms] and edges [2, edges]."""

    def __init__(self, width: int = 64, depth: int = 3) -> None:
        super().__init__()
        self.embedding = nn.Embedding(10, width)
        self.register_buffer("centers", torch.linspace(0, CUTOFF, BASIS))
        self.interactions = nn.ModuleList(Interaction(width) for _ in range(depth))
        self.head = nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, 1))
        self.double()

    def forward(self, positions: Tensor, species: Tensor, edges: Tensor) -> Tensor:
        distances = (positions[edges[0]] - positions[edges[1]]).norm(dim=1, keepdim=True)
        basis = torch.exp(-10 * (distances - self.centers) ** 2)
        fade = 0.5 * (torch.cos(distances * (math.pi / CUTOFF)) + 1)
        features = self.embedding(species)
        for interaction in self.interactions:
            features = interaction(features, basis, fade, edges)
        return self.head(features).sum()


def crystal(side: int) -> tuple[Tensor, Tensor, Tensor]:
    """A shaken cube of atoms, with an edge between any two within the cutoff."""
    steps = torch.arange(side, dtype=torch.float64)
    positions = torch.cartesian_prod(steps, steps, steps) + 0.1 * torch.randn(side**3, 3)
    edges = (torch.cdist(positions, positions) < CUTOFF).fill_diagonal_(False).nonzero().T.contiguous()
    return positions, torch.randint(10, (side**3,)), edges


def export(model: nn.Module, path: Path, with_forces: bool) -> None:
    """A forward that calls autograd.grad does not export. Either leave the gradient to Taper, or trace it
    into plain operators first."""

    def energy_and_forces(positions: Tensor, species: Tensor, edges: Tensor) -> tuple[Tensor, Tensor]:
        energy = model(positions, species, edges)
        return energy, -torch.autograd.grad(energy, positions, create_graph=True)[0]

    example = crystal(3)  # Its sizes must all differ, or the trace takes equal ones for one size.
    example[0].requires_grad_()
    # The trace detaches what the gradient saved, which would make the derivatives of the forces wrong.
    attached = {torch.ops.aten.detach.default: lambda x: x}
    trace: Any = make_fx(energy_and_forces, attached, tracing_mode="symbolic", _allow_non_fake_inputs=True)
    atoms, edges = {0: torch.export.Dim("atoms")}, {1: torch.export.Dim("edges")}
    module = trace(*example) if with_forces else model
    torch.export.save(torch.export.export(module, example, dynamic_shapes=(atoms, atoms, edges)), path)


if __name__ == "__main__":
    torch.manual_seed(0)
    energy = Energy()
    export(energy, Path("energy.pt2"), with_forces=False)
    export(energy, Path("energy_and_forces.pt2"), with_forces=True)
