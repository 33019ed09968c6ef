"""Draws architectures from the survey's pool by a seed, and exports them for each engine."""

import multiprocessing
import os
import random
import signal
import sys
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch

import pool
from prepare import prepare, write_once
from workloads import build

MOST_SECONDS = 240
# The draw that the manual reports. After profiling its models, add them to profiled.txt and take a new seed.
REPORTED_SEED = 5


def write_rounding_noise(folder: Path, name: str, path: Path) -> None:
    """How far eager's answer moves when each weight moves by one rounding. Some deep networks with random
    weights magnify that past the benchmark's tolerance, in every engine."""
    module, inputs = build(name)
    with torch.no_grad():
        for weight in module.parameters():
            weight.mul_(1 + torch.randn_like(weight) * 2**-23)
        moved = module(*inputs).numpy()
    expected = np.load(folder / f"{name}.expected.npy")
    path.write_text(str(np.abs(moved - expected).max() / np.abs(expected).max()))


def can_export(folder: Path, name: str) -> bool:
    """Whether PyTorch can build and run the model, and export it in both formats. Taper is not asked."""

    def give_up(*_: object) -> None:
        raise KeyboardInterrupt  # The exporters catch any Exception.

    refusal = folder / f"{name}.refused"
    if refusal.exists():
        return False
    warnings.simplefilter("ignore")
    for stream in (1, 2):  # An export that fails prints its whole graph.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    torch.set_num_threads(1)
    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(MOST_SECONDS)
    try:
        prepare(folder, name, [])
        if not 0 < np.abs(np.load(folder / f"{name}.expected.npy")).max() < np.inf:
            raise ValueError("the result is zero or not finite")
        write_once(folder / f"{name}.noise", partial(write_rounding_noise, folder, name))
    except (Exception, KeyboardInterrupt) as error:
        refusal.write_text(repr(error)[:1000])
    finally:
        signal.alarm(0)
    return not refusal.exists()


def draw(folder: Path, seed: int, count: int = 20) -> list[str]:
    """The first `count` that export, of the pool in the seed's order, without those in profiled.txt."""
    names = [name.replace("/", "-") for name in pool.chosen()]
    random.Random(seed).shuffle(names)
    profiled = Path(__file__).with_name("profiled.txt").read_text().splitlines()
    names = [name for name in names if name not in profiled]
    os.environ["HF_HUB_OFFLINE"] = "1"
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["draw", "onnxscript"])
    drawn: list[str] = []
    with context.Pool(maxtasksperchild=1) as processes:
        for name, exports in zip(names, processes.imap(partial(can_export, folder), names)):
            if exports:
                drawn.append(name)
                print(f"drew {name}", file=sys.stderr)
            if len(drawn) == count:
                break
    return drawn
