"""Times Taper beside PyTorch eager and ONNX Runtime, and rewrites the results in docs/benchmark.md.

Naming workloads prints their table and leaves the docs alone. That page gives the method.
"""

import argparse
import compileall
import datetime
import importlib.metadata
import re
import statistics
import subprocess
import sys
import time
import timeit
from pathlib import Path
from typing import Any

import numpy as np
import torch

import taper
from engines import ENGINES
from workloads import WORKLOADS, build

ROOT = Path(__file__).resolve().parent.parent
LABELS = {"taper": "Taper", "eager": "PyTorch eager", "onnxruntime": "ONNX Runtime"}
PEERS = ("eager", "onnxruntime")
Times = dict[str, dict[str, float]]  # Seconds, by workload and engine.

# The shortest program that gets an answer from each. ONNX Runtime always imports NumPy; Taper need not.
FIRST_ANSWERS = {
    "Taper, on lists": """import taper
taper.set_num_threads(threads)
taper.load(stem + ".pt2")(*map(taper.tensor, inputs)).tolist()""",
    "Taper, on NumPy arrays": """import numpy, taper
taper.set_num_threads(threads)
taper.load(stem + ".pt2")(*map(numpy.array, inputs)).numpy()""",
    "ONNX Runtime": """import numpy, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = threads
session = onnxruntime.InferenceSession(stem + ".onnx", options)
session.run(None, {i.name: numpy.array(x) for i, x in zip(session.get_inputs(), inputs)})""",
}
# Of that program alone: getrusage would count the parent's memory at the fork.
PEAK = "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0], flush=True)"


def prepare(folder: Path, name: str) -> None:
    """Writes one workload's archive, ONNX model, inputs and eager answer, unless they are there."""
    if (folder / f"{name}.expected.npy").exists():
        return
    module, inputs = build(name)
    torch.export.save(torch.export.export(module, inputs), folder / f"{name}.pt2")
    try:
        torch.onnx.export(module, inputs, folder / f"{name}.onnx", dynamo=True, verbose=False)
    except torch.onnx.OnnxExporterError:  # The new exporter cannot decompose T5.
        torch.onnx.export(module, inputs, folder / f"{name}.onnx", dynamo=False)
    np.savez(folder / f"{name}.inputs.npz", *(t.numpy() for t in inputs))
    with torch.no_grad():
        np.save(folder / f"{name}.expected.npy", module(*inputs).numpy())


def engine_command(engine: str, options: argparse.Namespace, name: str, seconds: float) -> list[str]:
    parts = [
        sys.executable,
        ROOT / "bench/engines.py",
        engine,
        options.folder,
        name,
        options.threads,
        seconds,
    ]
    return [str(part) for part in parts]


def time_workload(options: argparse.Namespace, name: str) -> dict[str, float]:
    rounds: dict[str, list[float]] = {engine: [] for engine in ENGINES}
    for _ in range(options.rounds):
        for engine, medians in rounds.items():
            medians.append(
                float(subprocess.check_output(engine_command(engine, options, name, options.seconds)))
            )
    return {engine: statistics.median(medians) for engine, medians in rounds.items()}


def cold_start(options: argparse.Namespace) -> list[str]:
    stem = str(options.folder / "minilm-1x16")
    inputs = [values.tolist() for values in np.load(f"{stem}.inputs.npz").values()]
    runs: dict[str, list[tuple[float, int]]] = {label: [] for label in FIRST_ANSWERS}
    for _ in range(21):
        for label, results in runs.items():
            code = (
                f"stem, inputs, threads = {(stem, inputs, options.threads)!r}\n{FIRST_ANSWERS[label]}\n{PEAK}"
            )
            start = time.perf_counter()
            with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as process:
                assert process.stdout
                memory = int(process.stdout.readline()) * 1024
                results.append((time.perf_counter() - start, memory))
    rows = ["| From process start to MiniLM's first answer | Time | Peak memory |", "| --- | ---: | ---: |"]
    for label, results in runs.items():
        seconds, peak = map(statistics.median, zip(*results))
        rows.append(f"| {label} | {seconds * 1e3:.0f} ms | {peak / 1e6:.0f} MB |")
    return rows


def small_addition() -> list[str]:
    array = np.ones(4, np.float32)
    operands: dict[str, Any] = {"Taper": taper.tensor(array), "NumPy": array, "PyTorch": torch.tensor(array)}
    best = dict.fromkeys(operands, float("inf"))
    for _ in range(9):
        for label, a in operands.items():
            best[label] = min(best[label], timeit.timeit("a + a", globals={"a": a}, number=100_000))
    return [
        "| `a + a` on 4 floats, from Python | Time |",
        "| --- | ---: |",
        *(f"| {label} | {seconds * 1e4:.0f} ns |" for label, seconds in best.items()),
    ]


def table(times: Times) -> list[str]:
    rows = [
        "| Workload | Taper, ms | Eager, ms | ONNX Runtime, ms | Eager / Taper | ONNX Runtime / Taper |",
        "| --- |" + " ---: |" * 5,
    ]
    for name, row in times.items():
        cells = [f"{row[engine] * 1e3:.3g}" for engine in LABELS] + [
            f"{row[peer] / row['taper']:.2f}" for peer in PEERS
        ]
        rows.append(f"| {name} | {' | '.join(cells)} |")
    means = [statistics.geometric_mean(row[peer] / row["taper"] for row in times.values()) for peer in PEERS]
    return [*rows, f"| **Geometric mean** | | | | **{means[0]:.2f}** | **{means[1]:.2f}** |"]


def draw_chart(times: Times, path: Path) -> None:
    from matplotlib import pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "taper"})
    figure, axes = plt.subplots(figsize=(8, 5.5), layout="constrained")
    for shift, peer, colour in zip((-0.2, 0.2), PEERS, ("#d9822b", "#2b6cb0")):
        speeds = [row[peer] / row["taper"] for row in times.values()]
        axes.bar_label(
            axes.barh(np.arange(len(times)) + shift, speeds, 0.4, color=colour, label=LABELS[peer]),
            fmt="%.2f",
            padding=3,
            fontsize=8,
        )
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(times)), list(times))
    axes.invert_yaxis()
    axes.set_xlabel("Taper's speed as a multiple of each peer's (right of the line is faster)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)


def describe_machine(threads: int) -> str:
    cpu = dict(re.findall(r"^([\w ]+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    versions = {name: importlib.metadata.version(name) for name in ("torch", "onnxruntime")}
    return (
        f"{cpu.get('model name')} (family {cpu.get('cpu family')}, model {cpu.get('model')}), "
        f"{threads} threads; PyTorch {versions['torch']}, ONNX Runtime {versions['onnxruntime']}; "
        f"{datetime.date.today()}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.5, help="for each engine in each round")
    parser.add_argument("--threads", type=int, default=taper.get_num_threads())
    parser.add_argument("--folder", type=Path, default=ROOT / "build/bench", help="keeps the exported models")
    options = parser.parse_args()
    if unknown := set(options.names) - set(WORKLOADS):
        parser.error(f"unknown workloads: {', '.join(sorted(unknown))}")
    compileall.compile_dir(Path(taper.__file__).parent, quiet=1)  # As pip has done for the peers.
    options.folder.mkdir(parents=True, exist_ok=True)

    times = {}
    for name in options.names or WORKLOADS:
        print(name, file=sys.stderr)
        prepare(options.folder, name)
        times[name] = time_workload(options, name)
    lines = [describe_machine(options.threads), "", *table(times)]
    if "minilm-1x16" in times:
        lines += ["", *cold_start(options), "", *small_addition()]
    print("\n".join(lines))
    if options.names:
        return
    page = ROOT / "docs/benchmark.md"
    before, start, rest = page.read_text().partition("<!-- bench/run.py writes from here -->\n")
    page.write_text(before + start + "\n".join(lines) + "\n" + rest[rest.index("<!-- to here -->") :])
    draw_chart(times, ROOT / "docs/benchmark.svg")


if __name__ == "__main__":
    main()
