"""Runs one engine in a process of its own, since the idle workers of another would spin beside it.

    engines.py ENGINE STEM THREADS

STEM names the files that prepare.py wrote. An ENGINE such as taper:int8 takes that form of the model, whose
error is reported and not judged. This loads the model, checks its answer and prints the load
time. Then each line of input is a number of seconds to run for, and is answered with the median time of
a call and the peak memory.
"""

import ctypes
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

TOLERANCE = 1e-4
Call = Callable[[], Any]
# Each of these imports its engine and returns what loads the model, so that only the load is timed.
Loader = Callable[[], Call]


def taper_loader(stem: str, inputs: list[Any], threads: int) -> Loader:
    import taper

    def load() -> Call:
        if stem.endswith(".bfloat16"):
            program = taper.load(f"{stem.removesuffix('.bfloat16')}.pt2", precision="bfloat16")
            return lambda: program(*inputs)
        program = taper.load(f"{stem}.taper" if stem.endswith(".int8") else f"{stem}.pt2")
        return lambda: program(*inputs).numpy()

    taper.set_num_threads(threads)
    return load


def taper_avx2_loader(stem: str, inputs: list[Any], threads: int) -> Loader:
    os.environ["TAPER_ISA"] = "avx2"
    return taper_loader(stem, inputs, threads)


def eager_loader(stem: str, inputs: list[Any], threads: int) -> Loader:
    import torch

    from workloads import build

    def load() -> Call:
        module, _ = build(Path(stem).name)
        tensors = [torch.from_numpy(value) for value in inputs]
        return lambda: module(*tensors).numpy()

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    return load


def expose_sleef() -> None:
    """Conda's PyTorch keeps this library apart, where Inductor's SIMD code cannot find it."""
    for path in Path(sys.prefix).glob("lib/libsleef.so"):
        ctypes.CDLL(path, ctypes.RTLD_GLOBAL)


def aotinductor_loader(stem: str, inputs: list[Any], threads: int) -> Loader:
    import torch

    expose_sleef()

    def load() -> Call:
        # The C++ runner itself, which spares the Python wrapper's flattening of arguments.
        runner = torch._C._aoti.AOTIModelPackageLoader(f"{stem}.aoti-{threads}.pt2", "model", True, 1, -1)
        tensors = [torch.from_numpy(value) for value in inputs]
        return lambda: runner.run(tensors)[0].numpy()

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    return load


def onnxruntime_loader(stem: str, inputs: list[Any], threads: int) -> Loader:
    import onnxruntime as ort

    def load() -> Call:
        session = ort.InferenceSession(f"{stem}.onnx", options, providers=["CPUExecutionProvider"])
        feeds = {item.name: value for item, value in zip(session.get_inputs(), inputs)}
        return lambda: session.run(None, feeds)[0]

    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    return load


def openvino_loader(stem: str, inputs: list[Any], threads: int) -> Loader:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # Or importing it reports usage.
    import openvino as ov

    def load() -> Call:
        model = f"{stem.removesuffix('.default')}.onnx"
        request = ov.Core().compile_model(model, "CPU", options).create_infer_request()
        return lambda: request.infer(inputs, share_inputs=True, share_outputs=True)[0]

    options = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    if not stem.endswith(".default"):  # By default it takes bfloat16 on a CPU that has the instructions.
        options["INFERENCE_PRECISION_HINT"] = "f32"
    return load


ENGINES = {
    "taper": taper_loader,
    "taper-avx2": taper_avx2_loader,
    "eager": eager_loader,
    "aotinductor": aotinductor_loader,
    "onnxruntime": onnxruntime_loader,
    "openvino": openvino_loader,
}


def memory(field: str) -> int:
    """Of this process alone: getrusage would count the parent's memory at the fork."""
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024


def median_time(call: Call, seconds: float) -> float:
    times: list[float] = []
    call()  # Another engine has had the caches.
    end = time.perf_counter() + seconds
    while len(times) < 2 or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return float(np.median(times))


def serve(call: Call, uncounted: int = 0) -> None:
    for line in sys.stdin:
        print(
            json.dumps({"time": median_time(call, float(line)), "memory": memory("VmHWM") - uncounted}),
            flush=True,
        )


def checked_call(engine: str, stem: str, threads: int) -> Call:
    name, _, form = engine.partition(":")
    load = ENGINES[name](
        f"{stem}.{form}" if form else stem, list(np.load(f"{stem}.inputs.npz").values()), threads
    )
    start = time.perf_counter()
    call = load()
    load_time = time.perf_counter() - start
    expected = np.load(f"{stem}.expected.npy")
    difference = (call().float().numpy() if form == "bfloat16" else call()) - expected
    error = np.abs(difference).max() / np.abs(expected).max()
    noise = Path(f"{stem}.noise")  # Only a drawn model has this file.
    tolerance = max(TOLERANCE, 10 * float(noise.read_text())) if noise.exists() else TOLERANCE
    if form in ("", "dynamic") and not error < tolerance:
        sys.exit(f"{engine} is wrong on {Path(stem).name}: its error is {error:.2g} of the largest value")
    relative = float(np.linalg.norm(difference) / np.linalg.norm(expected))
    print(json.dumps({"load": load_time, "error": relative}), flush=True)
    return call


if __name__ == "__main__":
    serve(checked_call(sys.argv[1], sys.argv[2], int(sys.argv[3])))
