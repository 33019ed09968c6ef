"""The programs in tests/hipify/programs compile with nvcc, and after translation with hipcc."""

import re
import subprocess
from pathlib import Path

import pytest

from oracle import CUDA, command

PROGRAMS = Path(__file__).with_name("programs")
pytestmark = pytest.mark.unsanitized  # The compilers would inherit the preloaded runtime.
NAMES = sorted(path.stem for path in PROGRAMS.glob("*.cu"))


def compile_with(*words):
    done = subprocess.run([*map(str, words), "-std=c++17"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", NAMES)
def test_nvcc_takes_the_original(name, tmp_path):
    compile_with(CUDA / "bin/nvcc", "-c", PROGRAMS / f"{name}.cu", "-o", tmp_path / "program.o")


@pytest.mark.parametrize(
    ("name", "flags"), [*((name, []) for name in NAMES), ("launches", ["--hip-kernel-execution-syntax"])]
)
def test_hipcc_takes_the_translation(name, flags, tmp_path):
    command("hipify", PROGRAMS, "-o", tmp_path, *flags)
    source = tmp_path / f"{name}.hip"
    assert source.read_text().count("hipLaunchKernelGGL") == (11 if flags else 0)
    assert not re.search(r"#include <(cu|nv)", source.read_text())  # CUDA's headers may be installed too.
    compile_with("hipcc", "--offload-arch=gfx90a", "-O1", source, "-o", tmp_path / "program")
