"""Runs one engine in a process of its own, since the idle workers of another would spin beside it.

    engines.py ENGINE FOLDER WORKLOAD THREADS SECONDS

FOLDER holds what run.py prepared. Prints the median seconds of a call.
"""

import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

TOLERANCE = 1e-4


def open_taper(stem: str, inputs: list[Any], threads: int) -> Callable[[], Any]:
    import taper

    taper.set_num_threads(threads)
    program = taper.load(f"{stem}.pt2")
    return lambda: program(*inputs).numpy()


def open_onnxruntime(stem: str, inputs: list[Any], threads: int) -> Callable[[], Any]:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    session = ort.InferenceSession(f"{stem}.onnx", options, providers=["CPUExecutionProvider"])
    feeds = {item.name: value for item, value in zip(session.get_inputs(), inputs)}
    return lambda: session.run(None, feeds)[0]


def open_eager(stem: str, inputs: list[Any], threads: int) -> Callable[[], Any]:
    import torch

    from workloads import build

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    module, _ = build(stem.rpartition("/")[2])
    tensors = [torch.from_numpy(value) for value in inputs]
    return lambda: module(*tensors).numpy()


ENGINES = {"taper": open_taper, "eager": open_eager, "onnxruntime": open_onnxruntime}


def main() -> None:
    engine, folder, workload, threads, seconds = sys.argv[1:]
    stem = f"{folder}/{workload}"
    call = ENGINES[engine](stem, list(np.load(f"{stem}.inputs.npz").values()), int(threads))
    answer = call()
    expected = np.load(f"{stem}.expected.npy")
    error = np.abs(answer - expected).max() / np.abs(expected).max()
    if not error < TOLERANCE:
        sys.exit(f"{engine} is wrong on {workload}: its error is {error:.2g} of the largest value")
    times: list[float] = []
    for budget in (float(seconds) / 4, float(seconds)):  # The first round warms up.
        times.clear()
        end = time.perf_counter() + budget
        while len(times) < 3 or time.perf_counter() < end:
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
    print(np.median(times))


if __name__ == "__main__":
    main()
