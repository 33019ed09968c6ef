"""The installed library from outside the checkout, and the project's own tools."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from check_layers import ROOT, violations

import public_names
import taper.text
from forces import energy
from front_ends import tiny_model
from oracle import BUILD


def run(*arguments, **environment):
    return subprocess.check_output(list(map(str, arguments)), text=True, env=os.environ | environment)


@pytest.mark.unsanitized
def test_a_project_outside_uses_the_installed_library(tmp_path):
    prefix, project = tmp_path / "prefix", shutil.copytree(ROOT / "examples", tmp_path / "project")
    run("cmake", "--install", BUILD, "--prefix", prefix)
    run("cmake", "-S", project, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={prefix}", "-G", "Ninja")
    run(
        "cmake",
        "--build",
        tmp_path / "build",
        "--target",
        "read_digit",
        "forces",
        "teach_digit",
        "helix",
        "fit_together",
        "ask",
    )
    model, drawing = project / "digits/digits.pt2", project / "digits/three.txt"
    assert "This is a 3 (" in run(tmp_path / "build/read_digit", model, drawing)
    assert "shape=[2, 10]" in run(prefix / "bin/taper", "run", model)
    assert "epoch 1" in run(
        tmp_path / "build/fit_together", tmp_path / "checkpoint", 1, RANK="0", WORLD_SIZE="1"
    )

    for with_forces in (False, True):
        torch.manual_seed(0)
        energy.export(energy.Energy(8, 1), tmp_path / "m.pt2", with_forces)
        lines = run(tmp_path / "build/forces", tmp_path / "m.pt2").splitlines()
        start, end, _, trace, asymmetry = (float(line.split(": ")[1]) for line in lines)
        assert end < start and asymmetry < 1e-12 * abs(trace)

    folder = next(prefix.rglob("taper.pc")).parent
    flags = run("pkg-config", "--cflags", "--libs", "taper", PKG_CONFIG_PATH=str(folder)).split()
    run("g++", "-std=c++20", project / "digits/read_digit.cpp", *flags, "-o", tmp_path / "plain")
    assert "This is a 3 (" in run(tmp_path / "plain", model, drawing, LD_LIBRARY_PATH=str(folder.parent))

    talker = tiny_model("talker")
    answer = taper.text.load(talker).chat([{"role": "user", "content": "Hello"}], max_new_tokens=100)
    flags = run("pkg-config", "--cflags", "--libs", "taper-text", PKG_CONFIG_PATH=str(folder)).split()
    run(
        "g++",
        "-std=c++20",
        project / "chat/ask.cpp",
        *flags,
        f"-Wl,-rpath,{folder.parent}",
        "-o",
        tmp_path / "ask",
    )
    for program in (tmp_path / "build/ask", tmp_path / "ask"):
        assert subprocess.check_output([program, talker, "Hello"]).decode() == answer + "\n"
    assert (
        json.loads(run(prefix / "bin/taper", "chat", talker, "Hello", "-n", 100, "--json"))["text"] == answer
    )

    run("strip", folder.parent / "libtaper.so")
    assert (folder.parent / "libtaper.so").stat().st_size < 15e6


def test_public_names_are_those_on_the_list():
    present, listed = public_names.present(), public_names.listed()
    assert sorted(listed - present) == [], "a promised name must keep working"
    assert sorted(present - listed) == [], (
        "run `PYTHONPATH=build/python python tests/support/public_names.py`, or add these to NOT_PROMISED"
    )


@pytest.mark.parametrize(
    ("path", "header", "allowed"),
    [
        ("src/ops/a.cpp", '"backends/cpu/kernels/matmul/gemm.h"', True),
        ("src/backends/cpu/kernels/a.cpp", "<taper/dtype.h>", True),
        ("src/backends/cpu/kernels/a.cpp", "<taper/tensor.h>", False),
        ("src/backends/cpu/kernels/a.cpp", '"core/fused/fused_program.h"', True),
        ("src/core/fused/a.cpp", '"core/tensor.h"', False),
        ("src/compiler/passes/a.cpp", '"backends/cpu/kernels/kernels.h"', False),
        ("src/core/a.cpp", '"graph/graph.h"', False),
        ("src/core/a.cpp", '"../graph/graph.h"', False),
        ("python/src/a.cpp", '"ops/support/support.h"', False),
        ("src/ops/a.cpp", "<immintrin.h>", False),
        ("include/taper/tensor.h", '"base/check.h"', False),
    ],
)
def test_the_check_of_the_layers(path, header, allowed):
    assert bool(violations(Path(path), f"#include {header}\n")) != allowed
