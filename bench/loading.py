"""Taper's DataLoader beside PyTorch's: the time for a pass over a data set, starting the workers included.

python bench/loading.py [--workers N] [--rounds R] [WORKLOAD]...

Each library has a process of its own and one thread, and both must give the same batches. The consumer sums
each batch, so that it touches all of the batch's memory. The figures are medians.
"""

import argparse
import importlib
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np


class Examples:
    def __init__(self, count: int, make: Callable[[int], Any]) -> None:
        self.count = count
        self.make = make

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Any:
        return self.make(index), index


def images(library: Any, count: int, shape: tuple[int, ...]) -> Examples:
    """Converts bytes to normalized floats, as the transforms of a script for images do."""
    pixels = np.random.default_rng(0).integers(0, 256, (16, *shape), dtype=np.uint8)
    return Examples(count, lambda i: library.from_numpy(pixels[i % 16]).float().div(255).sub(0.5))


def tokens(library: Any) -> Examples:
    ids = np.arange(10_000)
    return Examples(8192, lambda i: ids[i : i + 128].copy())


def table(library: Any) -> Any:
    return library.utils.data.TensorDataset(library.ones(32_768, 32), library.arange(32_768))


# Each workload's data set and batch size.
WORKLOADS: dict[str, tuple[Callable[[Any], Any], int]] = {
    "digits": (lambda library: images(library, 8192, (1, 28, 28)), 64),
    "photos": (lambda library: images(library, 1024, (3, 224, 224)), 32),
    "tokens": (tokens, 16),
    "table": (table, 128),
}


def measure(name: str, workloads: list[str], workers: int, rounds: int) -> dict[str, tuple[float, float]]:
    """Returns the milliseconds of a pass and a checksum, for each workload without and with workers."""
    library = importlib.import_module(name)
    library.set_num_threads(1)
    results = {}
    for workload in workloads:
        make, batch_size = WORKLOADS[workload]
        for count in (0, workers):
            loader = library.utils.data.DataLoader(make(library), batch_size, num_workers=count)
            times = []
            for _ in range(rounds):
                start = time.perf_counter()
                checksum = sum(abs(x.sum().item()) + y.sum().item() for x, y in loader)
                times.append(1000 * (time.perf_counter() - start))
            results[f"{workload} | {count}"] = statistics.median(times), checksum
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", default=list(WORKLOADS))
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--library", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.library:
        print(json.dumps(measure(options.library, options.workloads, options.workers, options.rounds)))
        return
    ours, theirs = (
        json.loads(subprocess.check_output([sys.executable, *sys.argv, "--library", name]))
        for name in ("taper", "torch")
    )
    print("| Workload | Workers | Taper, ms | PyTorch, ms | Speed-up |\n| --- | --- | --- | --- | --- |")
    for row, (milliseconds, checksum) in ours.items():
        peer, expected = theirs[row]
        if abs(checksum - expected) > 1e-4 * abs(expected):
            sys.exit(f"the batches of {row} differ: their checksum is {checksum}, and PyTorch's {expected}")
        print(f"| {row} | {milliseconds:.0f} | {peer:.0f} | {peer / milliseconds:.1f} |")


if __name__ == "__main__":
    main()
