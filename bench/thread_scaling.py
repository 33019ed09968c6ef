"""How speed grows with the number of threads.

Where the machine has the cores, the threads really run. Otherwise the figure is a model: one core runs the
workers' shares of each kernel in turn. A kernel then takes as long as its slowest share, or as its bytes take
at BANDWIDTH, and a barrier is added. Work outside kernels counts in full.
"""

import bisect
import math
import os
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

import numpy as np

import taper
import training
from engines import Call
from prepare import prepare
from report import Table, milliseconds
from taper import _C
from trainers import training_step

# In bytes a second, for all workers together. That is about five channels of DDR5-6000.
BANDWIDTH = 200e9
COUNTS = (2, 4, 8, 16, 32)
RUNS = 11


def calls(folder: Path) -> Iterator[tuple[str, Call]]:
    def load(name: str) -> tuple[taper.Program, list[taper.Tensor]]:
        inputs = np.load(folder / f"{name}.inputs.npz").values()
        return taper.load(folder / f"{name}.pt2"), [taper.from_numpy(value) for value in inputs]

    def inference(name: str) -> Call:
        prepare(folder, name, [])
        program, inputs = load(name)
        return lambda: program(*inputs)

    for name in ("bert-base-1x128", "minilm-8x128", "resnet50-batch-8"):
        yield name, inference(name)
    training.prepare(folder, "train-minilm-8x128")
    program, inputs = load("train-minilm-8x128")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield "A training step of minilm-8x128", training_step(taper, program.requires_grad_(), inputs)


def bytes_of_jobs(call: Call) -> list[float]:
    """Each job's share of its operator's bytes, as if none of them were in a cache."""
    with taper.profiler.profile(with_flops=True) as profile, taper.profiler.record_function("all"):
        _, jobs = _C._run_in_turn(call)
    origin = next(event.time_range.start for event in profile.events() if event.name == "all")
    kernels = sorted((e for e in profile.events() if e.bytes), key=lambda event: event.time_range.start)
    starts = [event.time_range.start for event in kernels]
    found = []
    for start, shares in jobs:
        middle = origin + (start + sum(shares) / 2) / 1e3
        kernel = kernels[max(bisect.bisect(starts, middle) - 1, 0)]
        found.append(kernel.bytes * min(sum(shares) / 1e3 / kernel.cpu_time_total, 1))
    return found


def time_call(call: Call, threads: int) -> float:
    taper.set_num_threads(threads)
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def measured_times(call: Call, threads: int) -> tuple[float, float]:
    """On one thread and on that many. They take turns, so that a slow spell of the machine falls on both."""
    alone, together = np.median(
        [[time_call(call, count) for count in (1, threads)] for _ in range(RUNS)], axis=0
    )
    return alone, together


def modelled_times(call: Call, workers: int, barrier: float) -> tuple[float, float]:
    """The time on one thread, and the critical path. Each share's time is its median over the runs."""
    taper.set_num_threads(workers)
    _C._run_in_turn(call)
    moved = bytes_of_jobs(call)
    alone, runs = [], []
    for _ in range(RUNS):
        alone.append(time_call(call, 1))
        taper.set_num_threads(workers)
        runs.append(_C._run_in_turn(call))
    path = np.median([total - sum(sum(shares) for _, shares in jobs) for total, jobs in runs]) / 1e9
    for index, job_bytes in enumerate(moved):
        shares = np.median([jobs[index][1] for _, jobs in runs], axis=0) / 1e9
        # The barrier was measured between two threads. It is taken to grow as a tree's depth does.
        path += max(shares.max(), job_bytes / BANDWIDTH) + barrier * math.log2(len(shares))
    return float(np.median(alone)), float(path)


# The model takes each job's bytes from a profile, in which no chain runs in bands.
@patch.dict(os.environ, TAPER_BAND_BYTES=str(2**62))
def scaling(folder: Path, threads: int) -> Table:
    cores = min(threads, len(os.sched_getaffinity(0)))
    barrier = _C._time_barrier() / 1e9
    heads = [f"{count} threads" if count <= cores else f"{count} workers, a model" for count in COUNTS]
    title = f"Times one thread's speed ({barrier * 1e6:.2f} µs a barrier, {BANDWIDTH / 1e9:.0f} GB/s)"
    table = [[title, "One thread, ms", *heads]]
    for name, call in calls(folder):
        call()
        times = [
            measured_times(call, count) if count <= cores else modelled_times(call, count, barrier)
            for count in COUNTS
        ]
        one = float(np.median([alone for alone, _ in times]))
        table.append([name, milliseconds(one), *(f"{alone / together:.1f}" for alone, together in times)])
    taper.set_num_threads(threads)
    return table
