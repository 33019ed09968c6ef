"""Putting the graphs of both modes into one archive. src/formats/pt2/manifest.h describes the result."""

from __future__ import annotations

import json
import tempfile
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import IO, Any

import torch


@dataclass
class ModeRecord:
    """What the checks found out about one mode."""

    guards: list[str] = field(default_factory=list)
    lost_gradients: set[str] = field(default_factory=set)
    reason: str = ""
    refusal: str = ""

    def lose_gradients(self, names: set[str], reason: str) -> None:
        if names - self.lost_gradients:
            self.lost_gradients |= names
            self.reason = self.reason or reason

    def entry(self) -> dict[str, Any]:
        lost = {"names": sorted(self.lost_gradients), "reason": self.reason}
        return {"guards": self.guards, "lost_gradients": lost, "refusal": self.refusal}


@dataclass
class Manifest:
    eval: ModeRecord = field(default_factory=ModeRecord)
    training: ModeRecord = field(default_factory=ModeRecord)
    defaults: dict[str, dict[str, Any]] = field(default_factory=dict)

    def text(self) -> str:
        modes = {"eval": self.eval.entry(), "training": self.training.entry()}
        return json.dumps({"version": 1, "defaults": self.defaults, **modes})


def _is_same_tensor(a: Any, b: Any) -> bool:
    return isinstance(b, torch.Tensor) and (a.data_ptr(), a.shape, a.stride(), a.dtype) == (
        b.data_ptr(),
        b.shape,
        b.stride(),
        b.dtype,
    )


def training_graph(training: Any, main: Any, folder: str) -> str:
    """The JSON of an export in training mode. `main` gains the constants that only that mode has."""
    with tempfile.TemporaryFile(dir=folder) as file:
        torch.export.save(training, file)
        with zipfile.ZipFile(file) as archive:
            endings = ("models/model.json", "serialized_exported_program.json")
            graph = json.loads(archive.read(next(n for n in archive.namelist() if n.endswith(endings))))
    for spec in graph["graph_module"]["signature"]["input_specs"]:
        constant = spec.get("tensor_constant")
        name = constant and constant["tensor_constant_name"]
        if constant and not _is_same_tensor(training.constants[name], main.constants.get(name)):
            constant["tensor_constant_name"] = f"{name}_in_training"
            main.constants[f"{name}_in_training"] = training.constants[name]
    return json.dumps(graph)


def write_draft(
    file: IO[bytes], main: Any, training: str, manifest: Manifest, extra_files: Mapping[str, str]
) -> str:
    """Returns a path to `file`, which has no name, so that a killed export leaves nothing behind."""
    own = {"taper/export.json": manifest.text(), "taper/training.json": training}
    if taken := own.keys() & extra_files.keys():
        raise ValueError(f"the name of the extra file '{taken.pop()}' is Taper's own")
    file.seek(0)
    file.truncate()
    torch.export.save(main, file, extra_files={**extra_files, **own})
    file.flush()
    return f"/dev/fd/{file.fileno()}"
