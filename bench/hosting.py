"""Measurements of Taper inside a server: many callers at once, and large files."""

import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import taper
from measure import time_engines
from prepare import prepare, write_once
from report import Table


def callers(folder: Path, threads: int) -> Table:
    """ONNX Runtime runs with one thread to a call, and with all. Each column has the better of the two."""
    rows = [
        [
            f"{threads} callers at once",
            "Taper, calls a second",
            "ONNX Runtime",
            "Taper, 99th percentile",
            "ONNX Runtime",
        ]
    ]
    for name in ("mlp", "minilm-1x16", "minilm-8x128", "distilgpt2-1x64", "mobilenet-v3", "resnet50"):
        prepare(folder, name, [])
        engines = [f"taper/{threads}", "onnxruntime/1", f"onnxruntime/{threads}"]
        results = time_engines(folder / name, engines, threads, 16, 1, "callers.py").values()
        rates = [1 / result.time for result in results]
        tails = [float(np.percentile(result.latencies, 99)) * 1e3 for result in results]
        rows.append(
            [
                name,
                *(f"{r:.1f}" for r in (rates[0], max(rates[1:]))),
                *(f"{t:.2f} ms" for t in (tails[0], min(tails[1:]))),
            ]
        )
    return rows


class Residual(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x).relu()


class Pointwise(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return (x * 0.5 + 1).tanh()


class Writes(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        x[:, 1:].mul_(0.5)
        return x


# Each with the number that makes about a thousand nodes.
LAYERS: dict[str, tuple[Callable[[], nn.Module], int]] = {
    "Residual layers": (lambda: Residual(8, 8), 330),
    "Pointwise steps": (Pointwise, 330),
    "Writes through views": (Writes, 500),
    "Transformer layers": (lambda: nn.TransformerEncoderLayer(8, 2, 8), 25),
}


def load_scaling(folder: Path, threads: int) -> Table:
    x = torch.ones(1, 4, 8)

    def export(layer: Callable[[], nn.Module], count: int, path: Path) -> None:
        torch.export.save(
            torch.export.export(nn.Sequential(*(layer() for _ in range(count))).eval(), (x,)), path
        )

    def save(count: int, path: Path) -> None:
        taper.save_tensors({f"layers.{i}.weight": taper.ones(4) for i in range(count)}, path)

    def row(
        label: str, suffix: str, write: Callable[[int, Path], None], count: int, load: Callable[[Path], Any]
    ) -> list[str]:
        times = []
        for size in (count, 10 * count):
            write_once(path := folder / f"scaling-{label[:5].lower()}-{size}.{suffix}", partial(write, size))
            times.append(min(timeit.repeat(partial(load, path), number=1, repeat=5)))
        return [label, *(f"{t * 1e3:.0f} ms" for t in times), f"{times[1] / times[0]:.1f}"]

    rows = [
        [
            "Loading 1,000 nodes and calling once, or loading 10,000 tensors",
            "Time",
            "At ten times that",
            "Ratio",
        ]
    ]
    for label, (layer, count) in LAYERS.items():
        rows.append(row(label, "pt2", partial(export, layer), count, lambda path: taper.load(path)(x)))
    return rows + [
        row(f".{kind}", kind, save, 10_000, taper.load_tensors) for kind in ("safetensors", "pt", "npz")
    ]
