"""Low precision: int8 beside ONNX Runtime's, bfloat16 beside OpenVINO's, and the start of a packed file."""

import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnxruntime import quantization as ort

import taper
from measure import time_engines
from prepare import prepare, write_once
from report import Table, milliseconds
from workloads import WORKLOADS

COMMAND = Path(taper.__file__).parent / "bin/taper"
ENCODERS = ("minilm-1x16", "minilm-8x128", "bert-base-1x128", "vit-base", "whisper-tiny-encoder")


class Feeds(ort.CalibrationDataReader):
    def __init__(self, name: str, images: list[Any]) -> None:
        self.feeds = iter({name: image} for image in images)

    def get_next(self) -> dict[str, Any] | None:
        return next(self.feeds, None)


def quantize_both(stem: Path) -> list[str]:
    """Returns the engines. ONNX Runtime gets each of its forms, with a scale for each output channel."""
    (x, *_), clean = np.load(f"{stem}.inputs.npz").values(), Path(f"{stem}.clean.onnx")
    is_static = stem.name not in ENCODERS
    images = list(np.random.default_rng(0).standard_normal((16, *x.shape), np.float32)) if is_static else []

    def without_shapes(path: Path) -> None:
        """The exporter's recorded shapes contradict those that the quantizer infers."""
        model = onnx.load(f"{stem}.onnx")
        del model.graph.value_info[:]
        onnx.save(model, path)
        ort.quant_pre_process(path, path, skip_symbolic_shape=True)

    def peer(form: str, path: Path) -> None:
        if not is_static:
            return ort.quantize_dynamic(clean, path, per_channel=True)
        feeds = Feeds(onnx.load(clean).graph.input[0].name, images)
        options = {"per_channel": True, "activation_type": ort.QuantType.QUInt8}
        ort.quantize_static(clean, path, feeds, ort.QuantFormat[form], **options)

    write_once(clean, without_shapes)
    forms = ["QDQ", "QOperator"] if is_static else ["dynamic"]
    for form in forms:
        write_once(Path(f"{stem}.{form}.onnx"), lambda path, form=form: peer(form, path))  # type: ignore[misc]
    scheme = "int8-static" if is_static else "int8-dynamic"
    taper.quantize(taper.load(f"{stem}.pt2", optimize=False), scheme, images).save(f"{stem}.int8.taper")
    return ["taper", "taper:int8", *(f"onnxruntime:{form}" for form in forms)]


def int8(folder: Path, threads: int) -> Table:
    rows = [
        ["int8", "Taper in float32", "Taper", "ONNX Runtime", "Speed-up", "Taper's error", "ONNX Runtime's"]
    ]
    for name in (*ENCODERS, "resnet50", "mobilenet-v3"):
        prepare(folder, name, [])
        plain, ours, *peers = time_engines(
            folder / name, quantize_both(folder / name), threads, 7, 0.3
        ).values()
        peer = min(result.time for result in peers)
        times = [f"{seconds * 1e3:.2f} ms" for seconds in (plain.time, ours.time, peer)]
        errors = [
            f"{error:.2%}" for error in (ours.facts["error"], min(result.facts["error"] for result in peers))
        ]
        rows.append(
            [
                f"{name}, {'dynamic' if name in ENCODERS else 'static'}",
                *times,
                f"{peer / ours.time:.2f}",
                *errors,
            ]
        )
    return rows


def bfloat16(folder: Path, threads: int) -> Table:
    """OpenVINO has its default precision, which is bfloat16 on a CPU with those instructions."""
    rows = [
        [
            '`precision="bfloat16"`, ms',
            "Taper in float32",
            "Taper",
            "OpenVINO",
            "Lead",
            "Taper's error",
            "OpenVINO's",
        ]
    ]
    for name in WORKLOADS:
        prepare(folder, name, [])
        engines = ["taper", "taper:bfloat16", "openvino:default"]
        plain, ours, peer = time_engines(folder / name, engines, threads, 11, 0.2).values()
        times = [milliseconds(result.time) for result in (plain, ours, peer)]
        errors = [f"{result.facts['error']:.2%}" for result in (ours, peer)]
        rows.append([name, *times, f"{peer.time / ours.time:.2f}", *errors])
    return rows


# It prints how long the session and its first answer took.
PEER = """import sys, time, numpy, onnxruntime
inputs, start = list(numpy.load(sys.argv[1] + ".inputs.npz").values()), time.perf_counter()
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = int(sys.argv[2])
session = onnxruntime.InferenceSession(sys.argv[1] + ".onnx", options)
session.run(None, {i.name: x for i, x in zip(session.get_inputs(), inputs)})
print(time.perf_counter() - start, flush=True)"""


def packed_start(folder: Path, threads: int) -> Table:
    prepare(folder, "minilm-1x16", [])
    stem = folder / "minilm-1x16"
    subprocess.run([COMMAND, "convert", f"{stem}.pt2", f"{stem}.taper"], check=True, capture_output=True)
    commands: dict[str, list[Any]] = {
        f"`taper run` on `.{kind}`": [COMMAND, "run", f"{stem}.{kind}", "--threads", str(threads)]
        for kind in ("taper", "pt2")
    }
    commands["`taper run --mmap` on `.taper`"] = [*commands["`taper run` on `.taper`"], "--mmap"]
    peer, inside = "ONNX Runtime, from Python", "ONNX Runtime, without Python's start and imports"
    commands[peer] = [sys.executable, "-c", PEER, stem, str(threads)]
    times: dict[str, list[float]] = {label: [] for label in (*commands, inside)}
    for _ in range(21):
        for label, command in commands.items():
            start = time.perf_counter()
            with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
                assert process.stdout
                line = process.stdout.readline()
                times[label].append(time.perf_counter() - start)
                process.stdout.read()
            assert process.returncode == 0
        times[inside].append(float(line))
    rows = [[label, f"{statistics.median(values) * 1e3:.1f} ms"] for label, values in times.items()]
    return [["From process start to a packed MiniLM's first answer", "Time"], *rows]
