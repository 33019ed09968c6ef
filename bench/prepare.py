"""Writes what each engine loads. Each file is made once and kept: AOTInductor takes minutes a model."""

import json
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch._inductor.config
from torch import nn

from engines import expose_sleef
from workloads import build


def write_once(path: Path, write: Callable[[Path], Any]) -> None:
    if not path.exists():
        partial = path.with_name(f"partial-{path.name}")
        write(partial)
        partial.rename(path)


def streamed_bytes(module: nn.Module) -> int:
    """The weights that a call reads whole: an embedding table counts only if it is also a head."""
    layers = [layer for layer in module.modules() if not isinstance(layer, nn.Embedding)]
    return sum(weight.nbytes for weight in {p for layer in layers for p in layer.parameters(recurse=False)})


def prepare(folder: Path, name: str, compiled_for: list[int]) -> None:
    """`compiled_for` lists thread counts, since AOTInductor tunes and blocks for one."""
    workload = cache(lambda: build(name))

    def onnx(path: Path) -> None:
        try:
            torch.onnx.export(*workload(), path, dynamo=True, external_data=False, verbose=False)
        except torch.onnx.OnnxExporterError:  # The new exporter cannot decompose T5.
            torch.onnx.export(*workload(), path, dynamo=False)

    def compiled(path: Path) -> None:
        expose_sleef()
        torch._inductor.config.cpp.vec_isa_ok = (
            True  # Its own check lacks Sleef, and settles for scalar code.
        )
        options = {"freezing": True, "max_autotune": True}
        program = torch.export.export(*workload())
        torch._inductor.aoti_compile_and_package(program, package_path=str(path), inductor_configs=options)

    files: dict[str, Callable[[Path], Any]] = {
        "pt2": lambda path: torch.export.save(torch.export.export(*workload()), path),
        "onnx": onnx,
        "inputs.npz": lambda path: np.savez(path, *(t.numpy() for t in workload()[1])),
        "expected.npy": lambda path: np.save(path, workload()[0](*workload()[1]).detach().numpy()),
        "json": lambda path: path.write_text(json.dumps({"streamed_bytes": streamed_bytes(workload()[0])})),
    }
    for suffix, write in files.items():
        write_once(folder / f"{name}.{suffix}", write)
    threads_before = torch.get_num_threads()
    for threads in compiled_for:
        torch.set_num_threads(threads)
        with torch.no_grad():
            write_once(folder / f"{name}.aoti-{threads}.pt2", compiled)
    torch.set_num_threads(threads_before)
