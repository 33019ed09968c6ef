"""What the profiler and the monitor cost."""

import contextlib
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

import taper
from prepare import prepare
from report import Table

EVERYTHING: dict[str, Any] = dict.fromkeys(("record_shapes", "with_flops", "profile_memory"), True)


def profiler(folder: Path, threads: int) -> Table:
    """Each profiled run is paired with a plain one, in alternating order. A profile's first run describes its
    kernels, so that is the run which costs most, and the one that is timed."""
    taper.set_num_threads(threads)
    rows = [
        [
            "A run, with all but Python's calls recorded",
            "Plain",
            "Cost",
            "95% interval",
            "Self times over wall",
        ]
    ]
    for name, pairs in (("minilm-8x128", 400), ("minilm-1x16", 2000), ("resnet50", 400)):
        prepare(folder, name, [])
        program, inputs = (
            taper.load(folder / f"{name}.pt2"),
            list(np.load(folder / f"{name}.inputs.npz").values()),
        )
        program(*inputs)
        times: dict[bool, list[float]] = {False: [], True: []}
        covered = []
        for pair in range(pairs):
            for is_on in (pair % 2 == 0, pair % 2 == 1):
                profile = taper.profiler.profile(**EVERYTHING)
                with profile if is_on else contextlib.nullcontext():
                    start = time.perf_counter()
                    program(*inputs)
                    times[is_on].append(time.perf_counter() - start)
                if is_on and pair % 20 == 0:
                    covered.append(profile.key_averages().self_cpu_time_total / 1e6 / times[True][-1])
        costs = sorted(on / off - 1 for off, on in zip(times[False], times[True]))
        reach = round(0.98 * pairs**0.5)  # Of the ranks around a median.
        low, middle, high = (f"{costs[pairs // 2 + offset]:+.1%}" for offset in (-reach, 0, reach))
        plain = f"{statistics.median(times[False]) * 1e3:.2f} ms"
        rows.append([name, plain, middle, f"{low} to {high}", f"{statistics.median(covered):.1%}"])
    return rows


def events(folder: Path, threads: int) -> Table:
    """The time that recording adds, and then that of stopping and summing, over the events that each
    keeps."""
    calls = 20_000

    def cost(library: Any, work: str, options: dict[str, Any]) -> tuple[float, float]:
        x = library.ones(4)

        def nothing() -> None:
            pass

        def in_range() -> None:
            with library.profiler.record_function("range"):
                pass

        call = {"add": lambda: x + x, "range": in_range, "python": nothing}[work]

        def timed() -> float:
            start = time.perf_counter()
            for _ in range(calls):
                call()
            return time.perf_counter() - start

        plain = timed()
        with library.profiler.profile(**options) as profile:
            recorded = timed()
            start = time.perf_counter()
        rows = profile.key_averages()
        count = max(calls, sum(row.count for row in rows if row.key != "[memory]"))
        return (recorded - plain) / count, (time.perf_counter() - start) / count

    table = [["For each event", "Taper, recording", "PyTorch", "Taper, reading", "PyTorch"]]
    for title, work, options in (
        ("An operator", "add", {}),
        ("With shapes, FLOPs and memory", "add", EVERYTHING),
        ("A range", "range", {}),
        ("A Python call", "python", {"with_stack": True}),
    ):
        rounds = [[cost(library, work, options) for library in (taper, torch)] for _ in range(5)]
        table.append([title, *(f"{t * 1e9:,.0f} ns" for t in np.median(rounds, axis=0).T.flat)])
    return table


def monitor(folder: Path, threads: int) -> Table:
    """At its default intervals, for 15 seconds, with its own start included."""
    script = """
import os, sys, threading, time
block = b"x" * (int(sys.argv[1]) << 20)
for _ in range(int(sys.argv[2]) - 1):
    if os.fork() == 0: break
for _ in range(int(sys.argv[3]) - 1): threading.Thread(target=time.sleep, args=(15,)).start()
time.sleep(15)
"""
    rows = [["`taper monitor` on", "Its share of a core"]]
    for title, load in (
        ("One process of 4 GB and 200 threads", (4000, 1, 200)),
        ("16 processes that share 1 GB", (1000, 16, 1)),
        ("100 small processes", (1, 100, 1)),
    ):
        command = [
            str(Path(taper.__file__).parent / "bin/taper"),
            "monitor",
            "--",
            sys.executable,
            "-c",
            script,
        ]
        lines = subprocess.run([*command, *map(str, load)], capture_output=True, text=True, check=True).stderr
        last = json.loads(lines.splitlines()[-1])
        rows.append([title, f"{last['monitor_cpu_seconds'] / last['elapsed']:.2%}"])
    return rows
