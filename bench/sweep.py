"""Common operators, called one at a time from Python, beside PyTorch.

As a program, it times one library: sweep.py LIBRARY THREADS [PART OF A CALL]...
"""

import importlib
import json
import statistics
import subprocess
import sys
import timeit
from pathlib import Path
from typing import Any

import numpy as np

SIDES = {"small": 16, "large": 1024}
# x and y are square, v is a vector, and an image has 2 * side ** 2 elements.
LINES = """
x + y; x * v; x * 2; x / y; x > y; x.exp(); p.log(); p.sqrt(); x.sin(); x.tanh(); x.sigmoid(); x.erf()
x.abs(); p ** 1.5; x.clamp(-1, 1); x.relu(); F.gelu(x); F.silu(x); F.softplus(x); t.where(mask, x, y)
x.masked_fill(mask, 0); z.add_(y); t.add(x, y, out=z); mask & mask; ids + 1; x.to(t.bfloat16); x.long()
x.clone(); x.t().contiguous(); t.cat([x, y], 1); t.stack([x, y]); x.flip(1); x.tril(); x.repeat(2, 1)
F.pad(x, (1, 1)); t.zeros(x.shape); t.randn(x.shape); t.rand(x.shape); x.view(-1); x[1:, 2]; x.sum()
x.sum(0); x.sum(1); x.mean(1); x.var(1); x.amax(1); x.max(1); x.argmax(1); mask.any(1); mask.sum()
t.linalg.vector_norm(x, dim=1); x.logsumexp(1); x.cumsum(1); x.sort(1); x.topk(5, 1); x.softmax(1)
x.log_softmax(1); F.layer_norm(x, v.shape, v, v); F.batch_norm(image, channels, channels)
F.group_norm(image, 4); F.dropout(x, 0.1); F.cross_entropy(x, rows); F.mse_loss(x, y); x @ y; x @ v
F.linear(x, y, v); image @ image.mT; F.scaled_dot_product_attention(image, image, image)
F.conv2d(image, kernel, padding=1); F.max_pool2d(image, 2); F.avg_pool2d(image, 2)
F.interpolate(image, scale_factor=2, mode='bilinear'); F.embedding(rows, x); x[rows]; x[mask]
x.index_select(1, rows); x.gather(1, ids); mask.nonzero(); x.scatter(1, ids, y); x.scatter_add(1, ids, y)
x.scatter_add(1, few_ids, y); x.index_add(0, rows, y); x.index_add(0, few_rows, y)
v.index_add(0, flat_few_ids, flat)
"""
CALLS = [call for line in LINES.strip().splitlines() for call in line.split("; ")]


def operands(t: Any, side: int) -> dict[str, Any]:
    """The names that the calls use. With `few`, all indices fall on four places."""
    random = np.random.default_rng(0)
    x, y, z = random.standard_normal((3, side, side), np.float32)
    ids = random.integers(side, size=(side, side))
    arrays = {"x": x, "y": y, "z": z, "p": abs(x) + 1, "v": x[0], "mask": y > 0, "flat": y.ravel()}
    arrays |= {
        "ids": ids,
        "rows": ids[0],
        "few_ids": ids % 4,
        "few_rows": ids[0] % 4,
        "flat_few_ids": ids.ravel() % 4,
    }
    arrays["image"] = random.standard_normal((1, 32, side // 4, side // 4), np.float32)
    arrays |= {
        "channels": np.ones(32, np.float32),
        "kernel": random.standard_normal((32, 32, 3, 3), np.float32),
    }
    return {"t": t, "F": t.nn.functional} | {
        name: t.from_numpy(array).clone() for name, array in arrays.items()
    }


def time_calls(library: str, threads: int, parts: list[str]) -> dict[str, dict[str, float]]:
    t = importlib.import_module(library)
    t.set_num_threads(threads)
    times: dict[str, dict[str, float]] = {}
    for size, side in SIDES.items():
        names = operands(t, side)
        for call in [call for call in CALLS if any(part in call for part in parts or [""])]:
            timer = timeit.Timer(call, globals=names)
            count = max(1, round(0.004 / min(timer.repeat(3, 1))))
            times.setdefault(call, {})[size] = statistics.median(timer.repeat(5, count)) / count
    return times


def operators(folder: Path, threads: int, *parts: str) -> list[list[str]]:
    """Each library has a process of its own, so that the other's idle workers do not spin meanwhile."""
    rounds = [
        {
            name: json.loads(subprocess.check_output([sys.executable, __file__, name, str(threads), *parts]))
            for name in ("taper", "torch")
        }
        for _ in range(3)
    ]
    rows, ratios = [], {size: list[float]() for size in SIDES}
    for call in rounds[0]["taper"]:
        rows.append([f"`{call}`"])
        for size in SIDES:
            ours, theirs = (
                statistics.median(r[name][call][size] for r in rounds) for name in ("taper", "torch")
            )
            ratios[size].append(theirs / ours)
            rows[-1] += [f"{ours * 1e6:.1f}" if ours < 1e-4 else f"{ours * 1e6:.0f}", f"{theirs / ours:.2f}"]
    summaries: dict[str, Any] = {"Geometric mean": statistics.geometric_mean, "Worst": min}
    totals = [
        [f"**{label}**", *(cell for size in SIDES for cell in ("", f"{of(ratios[size]):.2f}"))]
        for label, of in summaries.items()
    ]
    heading = [cell for side in SIDES.values() for cell in (f"Side {side}, µs", "Times PyTorch's speed")]
    return [["One call from Python", *heading], *totals, *rows]


if __name__ == "__main__":
    print(json.dumps(time_calls(sys.argv[1], int(sys.argv[2]), sys.argv[3:])))
