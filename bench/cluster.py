"""Training on two ranks beside PyTorch's DDP, a model of more, and reading flight recorders beside
torchfrtrace."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np

import taper
import taper.distributed as dist
import training
from report import Table, milliseconds
from simulated_dumps import Job

# What the model assumes of a network: the seconds from one machine to another, and to send or take one
# message.
LATENCY, OVERHEAD = 50e-6, 10e-6


def data_parallel(folder: Path, threads: int) -> Table:
    """The ranks share the threads, and each has the whole batch."""
    engines = ["taper-ddp", "eager-ddp", "eager-ddp-views"]
    rows = [["A step on each of two ranks, ms", "Taper", "PyTorch's DDP", "Lead"]]
    for name in ("mlp", "minilm-8x128", "resnet50"):
        results = training.compare(folder, f"train-{name}", engines, max(threads // 2, 1))
        ours, *theirs = (result.time for result in results.values())
        rows.append([name, milliseconds(ours), milliseconds(min(theirs)), f"{min(theirs) / ours:.2f}"])
    return rows


def measure_step(stem: Path) -> tuple[float, float, list[tuple[float, int]]]:
    """In a job of one: when the backward pass and the step end, and when each bucket is full, with its
    bytes."""
    *inputs, target = map(taper.from_numpy, np.load(f"{stem}.inputs.npz").values())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = taper.nn.parallel.DistributedDataParallel(taper.load(f"{stem}.pt2").requires_grad_())
    optimizer = taper.optim.AdamW(model.parameters(), lr=1e-5)
    steps = []
    for _ in range(9):
        start = time.time()
        optimizer.zero_grad()
        taper.nn.functional.mse_loss(model(*inputs), target).backward()
        middle = time.time()
        optimizer.step()
        steps.append((start, middle, time.time()))
    start, middle, end = sorted(steps[2:], key=lambda step: step[2] - step[0])[3]
    entries = json.loads(Path(dist.dump_flight_recorder()).read_text())["entries"]
    buckets = [
        (each["time_created_ns"] / 1e9 - start, each["input_sizes"][0][0] * 4)
        for each in entries
        if "bucket" in each["detail"]
    ]
    return middle - start, end - start, [bucket for bucket in buckets if 0 < bucket[0] < end - start]


def scaling(folder: Path, threads: int) -> Table:
    taper.set_num_threads(threads)
    links, counts = (1, 10, 100), (2, 8, 64)
    rows = [
        [
            "**A model**: each machine's speed on 2, 8 and 64",
            "Step",
            "Gradients",
            *(f"{link} Gb/s" for link in links),
        ]
    ]
    for name in ("minilm-8x128", "resnet50+batch-8"):
        training.prepare(folder, f"train-{name}")
        os.environ["TAPER_FLIGHT_DIR"] = str(folder / "flight")
        dist.init_process_group("gloo", rank=0, world_size=1)
        backward_end, step, buckets = measure_step(folder / f"train-{name}")
        dist.destroy_process_group()
        cells = []
        for link in links:
            shares = []
            for count in counts:
                free = 0.0
                for full, size in buckets:
                    greeting = LATENCY + 2 * (count - 1) * OVERHEAD
                    free = (
                        max(free, full)
                        + greeting
                        + 2 * (count - 1) * (LATENCY + size / count / (link * 1e9 / 8))
                    )
                shares.append(f"{step / (step + max(free - backward_end, 0)):.0%}")
            cells.append(", ".join(shares))
        total = f"{sum(size for _, size in buckets) / 1e6:.0f} MB in {len(buckets)} buckets"
        rows.append([name.replace("+", ", "), f"{step * 1e3:.0f} ms", total, *cells])
    return rows


def flight(folder: Path, threads: int) -> Table:
    """Rank 700 has not made the last call. Both commands are timed whole, with the files in the page
    cache."""
    rows = [["Dumps of 1,024 simulated ranks", "`taper flight`", "`torchfrtrace`", "Lead"]]
    for count in (100, 2000):
        job = Job(1024)
        for i in range(count - 1):
            job.call(range(1024), ("all_reduce", "broadcast")[i % 5 == 0], 1000 * (1 + i % 7))
        job.call(set(range(1024)) - {700}, state="started")
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            job.write(Path(scratch))
            del job
            times = []
            for command, answer, runs in (
                ([str(Path(taper.__file__).parent / "bin/taper"), "flight"], "Rank 700 never called", 3),
                ([str(Path(sys.executable).with_name("torchfrtrace"))], "missing ranks: {700}", 1),
            ):
                seconds = []
                for _ in range(runs):
                    start = time.perf_counter()
                    result = subprocess.run([*command, scratch], capture_output=True, text=True, check=True)
                    seconds.append(time.perf_counter() - start)
                if answer not in result.stdout + result.stderr:
                    sys.exit(f"{command[0]} did not find the rank: {result.stdout}{result.stderr}")
                times.append(statistics.median(seconds))
        rows.append(
            [
                f"{count:,} collectives each",
                *(f"{each:.2f} s" for each in times),
                f"{times[1] / times[0]:.0f}",
            ]
        )
    return rows
