"""Measurements other than a model's steady speed. Each returns a table, with its heading first."""

import random
import statistics
import subprocess
import sys
import time
import timeit
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import cluster
import hosting
import interfaces
import perplexity
import precision
import profiling
import rounding
import sweep
import taper
import thread_scaling
import training
import workloads
from engines import memory
from prepare import prepare, write_once
from report import Table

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


def cold_start(folder: Path, threads: int) -> Table:
    prepare(folder, "minilm-1x16", [])
    stem = str(folder / "minilm-1x16")
    inputs = [values.tolist() for values in np.load(f"{stem}.inputs.npz").values()]
    runs: dict[str, list[tuple[float, int]]] = {label: [] for label in FIRST_ANSWERS}
    for _ in range(21):
        for label, results in runs.items():
            code = f"stem, inputs, threads = {(stem, inputs, threads)!r}\n{FIRST_ANSWERS[label]}\n{PEAK}"
            start = time.perf_counter()
            with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as process:
                assert process.stdout
                peak = int(process.stdout.readline()) * 1024
                results.append((time.perf_counter() - start, peak))
    rows = [["From process start to MiniLM's first answer", "Time", "Peak memory"]]
    for label, results in runs.items():
        seconds, size = map(statistics.median, zip(*results))
        rows.append([label, f"{seconds * 1e3:.0f} ms", f"{size / 1e6:.0f} MB"])
    return rows


def small_addition(folder: Path, threads: int) -> Table:
    array = np.ones(4, np.float32)
    operands: dict[str, Any] = {"Taper": taper.tensor(array), "NumPy": array, "PyTorch": torch.tensor(array)}
    best = dict.fromkeys(operands, float("inf"))
    for _ in range(9):
        for label, a in operands.items():
            best[label] = min(best[label], timeit.timeit("a + a", globals={"a": a}, number=100_000))
    rows = [[label, f"{seconds * 1e4:.0f} ns"] for label, seconds in best.items()]
    return [["`a + a` on 4 floats, from Python", "Time"], *rows]


def new_lengths(folder: Path, threads: int) -> Table:
    """Each length is called twice, so the first call makes a plan and the second finds it."""
    module, inputs = workloads.build("minilm-8x128")
    path = folder / "minilm-dynamic.pt2"
    write_once(path, lambda file: taper.export.module(module, *inputs, path=file, dynamic=(0, 1)))
    program = taper.load(path)
    taper.set_num_threads(threads)
    program(*np.ones((2, 1, 512), np.int64))
    times: dict[int, list[float]] = {length: [] for length in random.Random(0).sample(range(2, 512), 510)}
    resident = [memory("VmRSS")]
    for length, calls in times.items():
        ids, mask = np.ones((2, 1, length), np.int64)
        calls += timeit.repeat(partial(program, ids, mask), number=1, repeat=2)
        resident.append(memory("VmRSS"))
    rows = [["MiniLM on one text, at 510 lengths in random order", "New length", "Seen length", "Slower by"]]
    for lengths in (range(2, 32), range(32, 128), range(128, 512)):
        new, seen = (statistics.mean(times[length][call] for length in lengths) for call in range(2))
        label = f"{lengths[0]} to {lengths[-1]} tokens"
        rows.append([label, f"{new * 1e3:.2f} ms", f"{seen * 1e3:.2f} ms", f"{new / seen - 1:.1%}"])
    gains = [f"{(resident[end] - resident[end - 170]) / 1e6:.1f} MB" for end in (170, 340, 510)]
    return [*rows, ["Memory gained in each third of the run", *gains]]


SCENARIOS = {
    "training": training.training_steps,
    "memory-budget": training.memory_budget,
    "forces": training.forces,
    "operators": sweep.operators,
    "new-lengths": new_lengths,
    "interfaces": interfaces.interfaces,
    "threads": thread_scaling.scaling,
    "callers": hosting.callers,
    "load-scaling": hosting.load_scaling,
    "cold-start": cold_start,
    "packed-start": precision.packed_start,
    "paired-error": rounding.paired_error,
    "int8": precision.int8,
    "bfloat16": precision.bfloat16,
    "quantized-perplexity": perplexity.quantized_perplexity,
    "profiler": profiling.profiler,
    "profiler-events": profiling.events,
    "monitor": profiling.monitor,
    "data-parallel": cluster.data_parallel,
    "scaling": cluster.scaling,
    "flight": cluster.flight,
    "small-addition": small_addition,
}
