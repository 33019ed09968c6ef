"""Trains the digit reader that the repository ships, and writes digits.pt2 beside this script.

The data is made here: each digit is a few pen strokes, bent, turned and drawn at random widths on a
16 by 16 grid. Training takes under a minute on two cores.
"""

from pathlib import Path

import torch
from torch import Tensor, nn

SIDE = 16
# Ways to write each digit, as lines through points "xy" of a 10 by 10 grid whose y runs downwards.
STROKES = [
    ["40 21 14 16 28 49 68 76 74 61 40"],
    ["50 59", "22 50 59", "22 50 59;29 89"],
    ["12 30 60 72 64 19 89", "10 70 74 14 19 79"],
    ["11 40 71 63 44 75 77 49 18", "10 70 79 19;34 74"],
    ["69 60 16 86", "20 15 85;60 69"],
    ["80 20 14 54 76 68 49 18", "70 10 14 74 79 19"],
    ["70 41 14 17 39 69 77 65 34 16", "70 10 19 79 74 14"],
    ["10 80 39", "10 80 39;35 75"],
    ["44 22 30 60 72 44 17 39 69 87 44", "10 70 79 19 10;14 74"],
    ["73 55 25 13 21 50 71 75 58 29", "74 14 10 70 79 19"],
]


def draw(digit: int, count: int, way: str) -> tuple[Tensor, Tensor]:
    pixels = torch.cartesian_prod(torch.arange(SIDE), torch.arange(SIDE)).flip(1).float()
    warp = torch.eye(2) * (0.9 + 0.6 * torch.rand(count, 1, 2)) + 0.15 * torch.randn(count, 2, 2)
    middle = SIDE / 2 - 0.5 + torch.randn(count, 1, 2)
    distance = torch.full((count, SIDE * SIDE), float(SIDE))
    for line in way.split(";"):
        points = torch.tensor([[float(x), float(y)] for x, y in map(tuple, line.split())])
        points = (points - 4.5 + 0.35 * torch.randn(count, *points.shape)) @ warp + middle
        start, along = points[:, :-1, None], points.diff(dim=1)[:, :, None]
        share = (((pixels - start) * along).sum(-1) / along.square().sum(-1)).clamp(0, 1)
        distance = distance.minimum((pixels - start - share[..., None] * along).norm(dim=-1).amin(1))
    ink = distance < 0.55 + 0.9 * torch.rand(count, 1)
    return ink.float().view(count, 1, SIDE, SIDE), torch.full((count,), digit)


def dataset(each: int) -> tuple[Tensor, Tensor]:
    parts = [draw(digit, each // len(ways), way) for digit, ways in enumerate(STROKES) for way in ways]
    return torch.cat([images for images, _ in parts]), torch.cat([labels for _, labels in parts])


def stage(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]


def main() -> None:
    torch.manual_seed(0)
    model = nn.Sequential(*stage(1, 12), *stage(12, 24), nn.Flatten(), nn.Linear(24 * 4 * 4, 10))
    images, labels = dataset(3000)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(3):
        for batch in torch.randperm(len(labels)).split(128):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
    model.eval()
    images, labels = dataset(300)
    print(f"accuracy on fresh drawings: {(model(images).argmax(1) == labels).float().mean():.1%}")

    exported = torch.export.export(model, (images[[0, -1]],), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    for node in exported.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds the paths of the machine that exports.
    torch.export.save(exported, Path(__file__).with_name("digits.pt2"))


if __name__ == "__main__":
    main()
