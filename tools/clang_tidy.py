"""Runs clang-tidy on the units of the build, and remembers the units that were clean.

A unit is checked again only if clang-tidy, its configuration, the unit's flags or any file that the unit
reads has changed. The record is shared by all checkouts, as ccache's is.
"""

import functools
import hashlib
import json
import os
import shlex
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from check_layers import ROOT

# Earlier releases run every check over the system's headers too, which takes most of their time.
CLANG_TIDY = "clang-tidy-22"
APPLY_FIXES = "clang-apply-replacements-22"
# Clang warns inside libstdc++ 12's stable_sort, and rejects a template that RapidJSON 1.1 never uses.
FLAGS = [
    "-fno-caret-diagnostics",
    "-Wcomma",  # For the code that the parser of check_commas.py cannot follow.
    "-Wno-unknown-warning-option",
    "-Wno-ignored-optimization-argument",
    "-Wno-deprecated-declarations",
]
JSON_FLAGS = ["-fdelayed-template-parsing", "-Wno-delayed-template-parsing-in-cxx20"]
RECORD_LIFETIME_SECONDS = 30 * 24 * 3600  # Since the record was last used.


@dataclass
class Unit:
    """A source file that is compiled. A SIMD source has a command for each instruction set."""

    path: str
    commands: list[str] = field(default_factory=list)
    inputs: set[str] = field(default_factory=set)  # Every file that the compiler reads.


def units_of_the_build() -> list[Unit]:
    build = ROOT / "build"
    inputs_of = {}
    for record in subprocess.check_output(["ninja", "-t", "deps"], cwd=build, text=True).split("\n\n"):
        head, *lines = record.strip().split("\n")
        output = build / head.partition(": #deps")[0]
        inputs_of[output] = {os.path.normpath(os.path.join(build, line.strip())) for line in lines}
    units: dict[str, Unit] = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        if any(part in entry["file"] for part in ("/generated/", "/nanobind/", ".f90")):
            continue
        words = shlex.split(entry["command"])
        output = Path(entry["directory"], words[words.index("-o") + 1])
        unit = units.setdefault(entry["file"], Unit(entry["file"]))
        unit.commands.append(entry["command"])
        unit.inputs |= inputs_of.get(output, set())
    return list(units.values())


def units_with(files: Sequence[str]) -> list[Unit]:
    """The units that read any of the files. Most units join several source files."""
    wanted = {str(ROOT / name) for name in files}
    units = [unit for unit in units_of_the_build() if unit.inputs & wanted]
    units += [Unit(str(ROOT / name)) for name in files if name.startswith("bench/") and name.endswith(".cpp")]
    return sorted(units, key=lambda unit: unit.path)


def digest(data: bytes) -> str:
    """A hash that does not depend on where the checkout is."""
    return hashlib.sha256(data.replace(os.fsencode(ROOT), b"<root>")).hexdigest()


@functools.cache
def digest_of_version(path: str, modified_ns: int) -> str:
    return digest(Path(path).read_bytes())


def digest_of_file(path: str) -> str:
    try:
        return digest_of_version(path, os.stat(path).st_mtime_ns)
    except FileNotFoundError:
        return "missing"


def key_of(unit: Unit, command: Sequence[str], version: str) -> str:
    """A hash of everything that decides what clang-tidy finds in the unit."""
    paths = [str(ROOT / ".clang-tidy"), *unit.inputs]
    contents = sorted(f"{path.removeprefix(str(ROOT))} {digest_of_file(path)}" for path in paths)
    return digest(os.fsencode("\n".join([version, *command, *unit.commands, *contents])))


def folder_of_records() -> Path:
    """The folder has an empty file for each clean unit, named by its key. Old records are dropped here."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "taper/clang-tidy")
    folder.mkdir(parents=True, exist_ok=True)
    for record in folder.iterdir():
        if time.time() - record.stat().st_mtime > RECORD_LIFETIME_SECONDS:
            record.unlink(missing_ok=True)
    return folder


def check(files: Sequence[str], fix: bool, passes: Callable[..., bool]) -> bool:
    """`passes` runs a command, and prints its output if it fails."""
    version = subprocess.check_output([CLANG_TIDY, "--version"], text=True)
    records = folder_of_records()

    def is_clean(unit: Unit, fixes: str) -> bool:
        flags = FLAGS + JSON_FLAGS if unit.path.endswith("/json.cpp") else FLAGS
        command = [CLANG_TIDY, "-p", "build", "--quiet", "--config-file=.clang-tidy", unit.path]
        command += [f"--extra-arg={flag}" for flag in flags]
        key = key_of(unit, command, version)
        if not (records / key).exists() and not passes(*command, f"--export-fixes={fixes}/{key}.yaml"):
            return False
        # The inputs of a file outside the build are unknown. Those of any unit may have just been edited.
        if unit.inputs and key == key_of(unit, command, version):
            (records / key).touch()
        return True

    # Units share headers, so their fixes are gathered, and applied once.
    with tempfile.TemporaryDirectory() as fixes, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(lambda unit: is_clean(unit, fixes), units_with(files)))
        if all(results) or not fix:
            return all(results)
        print("clang-tidy: applying its fixes, and checking again")
        return passes(APPLY_FIXES, fixes) and check(files, False, passes)
