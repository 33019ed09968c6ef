"""Static executables that hold a model, and only the operators that it needs."""

import json
import os
import shutil
import subprocess

import numpy as np
import pytest
import torch
from check_layers import ROOT

import architectures
from extension import snake
from oracle import BUILD, assert_close_to_largest, command, save

pytestmark = pytest.mark.unsanitized

PROJECT = """
cmake_minimum_required(VERSION 3.22)
project(embedding CXX)
find_package(taper REQUIRED)
taper_add_executable(packed MODEL "a model é.taper")
taper_add_executable(plugged MODEL snake.pt2 SOURCES snake.cpp MAIN)
taper_add_executable(own MODEL first.pt2 SOURCES own.cpp)
"""
OWN = """
#include <taper/embedded.h>
#include <taper/taper.h>
#include <cstdio>
int main(int argc, char** argv) try {
  const taper::Program model = argc > 1 ? taper::load(argv[1]) : taper::load_embedded();
  std::printf("%g\\n", model({taper::ones({2})})[0].cumsum(0)[1].item<float>());
} catch (const taper::Error& error) {
  return std::puts(error.what()), 1;
}
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedding")
    module, inputs = architectures.build("transformers/roberta")
    command("convert", save(folder / "m.pt2", module, *inputs), folder / "a model é.taper")
    torch.save((inputs, module(*inputs).detach()), folder / "call.pt")
    save(folder / "snake.pt2", snake.Model(), torch.ones(2, 1))
    save(folder / "first.pt2", lambda x: x.square() * 3, torch.ones(2))
    save(folder / "other.pt2", lambda x: x.lgamma() + x.cumprod(0) * 3, torch.ones(2))
    command("convert", folder / "first.pt2", folder / "first.taper")
    shutil.copy(ROOT / "examples/extension/snake.cpp", folder)
    (folder / "CMakeLists.txt").write_text(PROJECT)
    (folder / "own.cpp").write_text(OWN)
    for arguments in (
        ["--install", BUILD, "--prefix", "prefix"],
        ["-B", "build", "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={folder}/prefix"],
        ["--build", "build"],
    ):
        output = subprocess.check_output(
            ["cmake", *arguments], cwd=folder, stderr=subprocess.STDOUT, text=True
        )
        assert "warning" not in output.lower(), output
    return folder


def run(*arguments, status=0):
    done = subprocess.run(arguments, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def test_a_packed_model_runs_in_an_empty_root(built, tmp_path):
    inputs, expected = torch.load(built / "call.pt")
    shutil.copy(built / "build/packed", tmp_path)
    for i, x in enumerate(inputs):
        np.save(tmp_path / f"{i}.npy", x)
    enter = ["unshare", *([] if os.geteuid() == 0 else ["--map-root-user"]), f"--root={tmp_path}", "--wd=/"]
    run(*enter, "/packed", "-i", "0.npy", "--input", "1.npy", "-o", "out.npy", "--threads", "2")
    assert_close_to_largest(torch.from_numpy(np.load(tmp_path / "out.npy")), expected)
    assert "takes 2 inputs" in run(*enter, "/packed", "-i", "0.npy", status=1)
    for wrong in (["--threads", "0"], ["--unknown"], ["stray"]):
        run(built / "build/packed", *wrong, status=2)


def test_it_holds_its_own_operators(built):
    (output,) = json.loads(run(built / "build/plugged", "--json"))["outputs"]
    assert output["shape"] == [2, 1]


def test_the_selection_follows_refs_and_sources_and_refuses_other_models(built):
    own = built / "build/own"
    assert run(own) == run(own, built / "first.pt2") == run(own, built / "first.taper") == "6\n"
    message = run(own, built / "other.pt2", status=1)
    assert "selective build" in message
    assert message.endswith(": aten::add.Tensor, aten::cumprod, aten::lgamma\n")
    code = own.read_bytes()
    assert b"aten::square(" in code and b"aten::cumsum(" in code and b"aten::linalg_qr(" not in code
