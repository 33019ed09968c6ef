"""Training steps and forces, beside eager PyTorch. Each returns a table, with its heading first."""

import math
import sys
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch

import workloads
from forces import energy
from measure import Result, time_engines
from report import Table, milliseconds

# The side of the cube of atoms, and the width of the features.
FORCES = {"forces-small": (4, 64), "forces-large": (8, 128)}


def build(name: str) -> workloads.Workload:
    """A model to train is in training mode, and its last input is the target."""
    torch.manual_seed(0)
    if name in FORCES:
        side, width = FORCES[name]
        return energy.Energy(width), energy.crystal(side)
    base, _, variant = name.removeprefix("train-").partition("+")
    module, inputs = workloads.build(base)
    if variant == "batch-8":
        inputs = (torch.randn(8, *inputs[0].shape[1:]),)
    with torch.no_grad():
        target = torch.randn_like(module(*inputs))
    for part in module.modules():
        if isinstance(part, torch.nn.Dropout) and variant != "dropout":
            part.p = 0
    return module.train(), (*inputs, target)


def prepare(folder: Path, name: str) -> None:
    from prepare import write_once

    workload = cache(partial(build, name))
    write_once(
        folder / f"{name}.inputs.npz", lambda path: np.savez(path, *(t.numpy() for t in workload()[1]))
    )
    if name in FORCES:
        write_once(folder / f"{name}.pt2", lambda path: energy.export(workload()[0], path, False))
        write_once(folder / f"{name}.traced.pt2", lambda path: energy.export(workload()[0], path, True))
    else:
        write_once(
            folder / f"{name}.pt2",
            lambda path: torch.export.save(torch.export.export(workload()[0], workload()[1][:-1]), path),
        )


def compare(folder: Path, name: str, engines: list[str], threads: int) -> dict[str, Result]:
    prepare(folder, name)
    results = time_engines(folder / name, engines, threads, 9, 0.5, "trainers.py")
    answers = [result.facts["answer"] for result in results.values()]
    # The two libraries draw other random numbers.
    if not math.isclose(
        min(answers), max(answers), rel_tol=1e-9 if name in FORCES else 1e-2 if "dropout" in name else 1e-3
    ):
        sys.exit(f"the engines disagree on {name}: {answers}")
    return results


def megabytes(count: float) -> str:
    return f"{count / 1e6:.0f} MB"


def training_steps(folder: Path, threads: int) -> Table:
    rows = [["A step with AdamW, ms", "Taper", "Eager", "Lead", "Taper's memory", "Eager's"]]
    for name in ("mlp", "minilm-8x128", "minilm-8x128+dropout", "resnet50", "resnet50+batch-8"):
        ours, theirs = compare(folder, f"train-{name}", ["taper", "eager"], threads).values()
        times = [milliseconds(ours.time), milliseconds(theirs.time), f"{theirs.time / ours.time:.2f}"]
        rows.append([name.replace("+", ", "), *times, megabytes(ours.memory), megabytes(theirs.memory)])
    return rows


def memory_budget(folder: Path, threads: int) -> Table:
    rows = [["With `memory_budget=0.5`", "Saved activations", "Peak memory", "Step, ms", "Slower by"]]
    for name in ("minilm-8x128", "minilm-8x128+dropout"):
        pair = whole, half = list(compare(folder, f"train-{name}", ["taper", "taper-half"], threads).values())
        cells = [(megabytes(r.facts["saved"]), megabytes(r.memory), milliseconds(r.time)) for r in pair]
        rows.append(
            [name.replace("+", ", "), *map(" to ".join, zip(*cells)), f"{half.time / whole.time - 1:.0%}"]
        )
    return rows


def forces(folder: Path, threads: int) -> Table:
    rows = [
        [
            "Forces in float64, ms",
            "Taper",
            "Eager",
            "Lead",
            "Taper's memory",
            "Gained in the later half",
            "Eager's",
        ]
    ]
    for name, (side, width) in FORCES.items():
        *routes, theirs = compare(folder, name, ["taper", "taper-traced", "eager"], threads).values()
        for route, ours in zip(("energy exported", "traced first"), routes):
            times = [milliseconds(ours.time), milliseconds(theirs.time), f"{theirs.time / ours.time:.2f}"]
            gained = ours.memory - ours.peaks[len(ours.peaks) // 2]
            sizes = [megabytes(ours.memory), f"{gained / 1e6:.1f} MB", megabytes(theirs.memory)]
            rows.append([f"{side**3} atoms, width {width}, {route}", *times, *sizes])
    return rows
