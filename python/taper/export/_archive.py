"""Writes the graphs of eval and training mode into one archive. src/formats/pt2/manifest.h has the format."""

from __future__ import annotations

import json
import os
import tempfile
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import IO, Any

import torch

import taper


@dataclass
class ModeRecord:
    """What the checks found out about the graph of eval mode or of training mode."""

    guards: list[str] = field(default_factory=list)  # Conditions on the inputs' sizes, in PyTorch's syntax.
    lost_gradients: set[str] = field(default_factory=set)  # Parameters and inputs with no reliable gradient.
    reason: str = ""  # Why the first of those gradients was lost.
    refusal: str = ""  # Why the mode cannot be used at all, or "" if it can.

    def lose_gradients(self, names: set[str], reason: str) -> None:
        if names - self.lost_gradients:
            self.lost_gradients |= names
            self.reason = self.reason or reason

    def entry(self) -> dict[str, Any]:
        lost = {"names": sorted(self.lost_gradients), "reason": self.reason}
        return {"guards": self.guards, "lost_gradients": lost, "refusal": self.refusal}


@dataclass
class Manifest:
    """The contents of taper/export.json. `defaults` describes the inputs that a caller may omit."""

    eval: ModeRecord = field(default_factory=ModeRecord)
    training: ModeRecord = field(default_factory=ModeRecord)
    defaults: dict[str, dict[str, Any]] = field(default_factory=dict)

    def text(self) -> str:
        modes = {"eval": self.eval.entry(), "training": self.training.entry()}
        return json.dumps({"version": 1, "defaults": self.defaults, **modes})


def _is_same_tensor(a: Any, b: Any) -> bool:
    if not isinstance(b, torch.Tensor):
        return False
    has_same_layout = a.shape == b.shape and a.stride() == b.stride() and a.dtype == b.dtype
    return has_same_layout and a.data_ptr() == b.data_ptr()


# Stands for the JSON of a training graph that is the same as the graph of eval mode.
SAME_GRAPH = "the same graph"


def _graph_in(archive: zipfile.ZipFile) -> bytes:
    endings = ("models/model.json", "serialized_exported_program.json")
    return archive.read(next(name for name in archive.namelist() if name.endswith(endings)))


def training_graph(training: Any, main: Any, folder: str) -> str:
    """Returns the JSON of the export in training mode. Constants that only that mode has are added to
    `main`.
    """
    with tempfile.TemporaryFile(dir=folder) as file:
        torch.export.save(training, file)
        with zipfile.ZipFile(file) as archive:
            graph = json.loads(_graph_in(archive))
    for spec in graph["graph_module"]["signature"]["input_specs"]:
        constant = spec.get("tensor_constant")
        if not constant:
            continue
        name = constant["tensor_constant_name"]
        if not _is_same_tensor(training.constants[name], main.constants.get(name)):
            constant["tensor_constant_name"] = f"{name}_in_training"
            main.constants[f"{name}_in_training"] = training.constants[name]
    return json.dumps(graph)


def write_draft(
    file: IO[bytes], main: Any, training: str, manifest: Manifest, extra_files: Mapping[str, str]
) -> str:
    """Writes the archive that the checks will load, and returns a path to it.

    `file` has no name in any folder, so that an export that is killed leaves nothing behind.
    """
    taper_files = {"taper/export.json": manifest.text(), "taper/training.json": training}
    taken = taper_files.keys() & extra_files.keys()
    if taken:
        raise ValueError(f"the name of the extra file '{taken.pop()}' is Taper's own")
    if training == SAME_GRAPH:
        del taper_files["taper/training.json"]
    file.seek(0)
    file.truncate()
    torch.export.save(main, file, extra_files={**extra_files, **taper_files})
    if training == SAME_GRAPH:  # Copying the JSON takes much less time than making it again.
        with zipfile.ZipFile(file, "a") as archive:
            beside = next(name for name in archive.namelist() if name.endswith("taper/export.json"))
            archive.writestr(beside.removesuffix("export.json") + "training.json", _graph_in(archive))
    file.flush()
    return f"/dev/fd/{file.fileno()}"


def finish(draft: str, path: str | os.PathLike[str], manifest: Manifest) -> None:
    """Copies the checked draft to its path, as a .taper file if the name says so."""
    if not os.fspath(path).endswith(".taper"):
        taper._C._finish_export(draft, path, manifest.text())
        return
    with tempfile.TemporaryDirectory(dir=os.path.dirname(os.path.realpath(path))) as folder:
        archive = os.path.join(folder, "model.pt2")
        taper._C._finish_export(draft, archive, manifest.text())
        taper.load(archive, mmap=True).save(path)
