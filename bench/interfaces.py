"""The workloads through each of Taper's interfaces, and from an export with dynamic shapes.

interfaces.py INTERFACE STEM THREADS    runs one of them, and answers as engines.py does
"""

import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

from engines import checked_call, serve

HERE = Path(__file__).resolve().parent
LABELS = {"c++": "C++", "c": "C", "command": "`taper bench`", "taper:dynamic": "Dynamic shapes"}
# The axes of an image that vary. For the models that are not listed, only the batch does.
DYNAMIC_AXES: dict[str, tuple[int, ...]] = {"resnet50": (0, 2, 3), "mobilenet-v3": (0, 2, 3)}


def build_folder() -> Path:
    import taper

    return Path(taper.__file__).parents[2]


def export_small(name: str, path: Path) -> None:
    """Exports from an example of 8 tokens, or of an image 64 pixels on a side."""
    import taper
    from workloads import build

    module, inputs = build(name)
    if inputs[0].is_floating_point():
        axes = DYNAMIC_AXES.get(name, (0,))
        inputs = tuple(x[..., :64, :64].contiguous() if len(axes) > 1 else x for x in inputs)
    else:
        axes, inputs = (0, 1), tuple(x[:1, :8].contiguous() for x in inputs)
    taper.export.module(module, *inputs, path=path, dynamic=axes)


def interfaces(folder: Path, threads: int) -> list[list[str]]:
    from functools import partial

    from measure import time_engines
    from prepare import prepare, write_once
    from report import milliseconds
    from workloads import WORKLOADS

    build = build_folder()
    flags = [
        "-O2",
        "-std=c++20",
        f"-I{HERE.parent}/include",
        f"-I{build}/generated",
        f"-Wl,-rpath,{build}/src",
    ]
    subprocess.run(
        ["c++", *flags, HERE / "interfaces.cpp", build / "src/libtaper.so", "-o", folder / "interfaces"],
        check=True,
    )
    table = [["Speed as a multiple of that from Python", "Python, ms", *LABELS.values()]]
    ratios: dict[str, list[float]] = {}
    for name in WORKLOADS:
        prepare(folder, name, [])
        write_once(folder / f"{name}.dynamic.pt2", partial(export_small, name))
        python, *others = time_engines(
            folder / name, ["taper", *LABELS], threads, 9, 0.15, "interfaces.py"
        ).values()
        ratios[name] = [statistics.median(a / b for a, b in zip(python.rounds, o.rounds)) for o in others]
        table.append([name, milliseconds(python.time), *(f"{ratio:.2f}" for ratio in ratios[name])])
    del ratios["mlp"]
    means = [f"**{statistics.geometric_mean(column):.2f}**" for column in zip(*ratios.values())]
    return [*table, ["**Geometric mean**, without mlp", "", *means]]


def serve_by_command(stem: str, threads: str) -> None:
    """Each turn is a new process."""
    command = [f"{build_folder()}/bin/taper", "bench", f"{stem}.pt2", "--threads", threads, "--json"]
    print("{}", flush=True)
    for line in sys.stdin:
        report = json.loads(subprocess.check_output([*command, "--seconds", line.strip()]))
        print(json.dumps({"time": report["p50_ms"] / 1e3, "memory": 0}), flush=True)


if __name__ == "__main__":
    interface, stem, threads = sys.argv[1:]
    if interface in ("c++", "c"):
        os.execv(Path(stem).with_name("interfaces"), ["interfaces", interface, stem, threads])
    elif interface == "command":
        serve_by_command(stem, threads)
    else:
        serve(checked_call(interface, stem, int(threads)))
