"""C++ operators that are compiled on demand, and plug-ins."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from check_layers import ROOT

import taper
from extension import snake
from oracle import LIBRARY, command, data, save, to_taper, to_torch
from taper.utils import cpp_extension

pytestmark = pytest.mark.unsanitized

PLUGIN = """
#include <taper/extension.h>
#include "amount.h"
taper::Tensor add(const taper::Tensor& x) { return x + AMOUNT + EXTRA; }
extern "C" void taper_define_operators() { taper::library::define("plugged::add", add); }
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TAPER_EXTENSIONS_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_the_example_runs_and_trains(tmp_path, capsys):
    snake.main(str(tmp_path / "trained.pt2"))
    built, *steps = capsys.readouterr().out.splitlines()
    assert float(steps[-1].split()[-1]) < float(steps[0].split()[-1]) / 100

    module, x = snake.Model(), data(torch, 5, 1)
    path = save(tmp_path / "m.pt2", module, x)
    hidden, a = module.first(x), module.frequency
    expected = module.last(hidden + (a * hidden).sin() ** 2 / a)
    program = taper.load(path).requires_grad_()
    grads = taper.autograd.grad(program(x).sum(), list(program.parameters()))
    torch.testing.assert_close(
        to_torch(grads), torch.autograd.grad(expected.sum(), list(module.parameters()))
    )

    assert "example::snake" in command("run", path, status=1).stderr
    command("run", path, "--plugin", built.partition(": ")[2], "-o", tmp_path / "out.npy")
    torch.testing.assert_close(
        to_torch(taper.load_tensors(tmp_path / "out.npy")["tensor"]), expected.detach()
    )
    message = command(
        "convert", path, tmp_path / "m.onnx", "--plugin", built.partition(": ")[2], status=1
    ).stderr
    assert "cannot be expressed in ONNX: example::snake" in message


def test_functions_become_operators_with_gradients():
    source = """
        using namespace taper;
        Tensor blend(Tensor x, const std::optional<Tensor>& y, double by) { return y ? x * by + *y : x * by; }
        TensorList halves(Tensor x, int64_t d, bool swap) { return (swap ? x.flip(d) : x).chunk(2, d); }
    """
    module = cpp_extension.load_inline("inline", source, functions=["blend", "halves"])
    x = to_taper(torch.arange(4.0)).requires_grad_()
    assert module.blend(x, None, 2).tolist() == [0, 2, 4, 6]
    assert [t.tolist() for t in module.halves(x, 0, True)] == [[3, 2], [1, 0]]
    assert taper.autograd.grad(module.blend(x, x, 0.5).sum(), x)[0].tolist() == [1.5] * 4
    with pytest.raises(TypeError):
        module.blend(x)


def test_it_is_built_again_only_for_other_content_or_flags(tmp_path):
    folder = tmp_path / "it's $read-only: é; true"
    folder.mkdir()
    (folder / "a b.cpp").write_text(PLUGIN)
    (folder / "amount.h").write_text("#define AMOUNT 1")
    folder.chmod(0o555)

    def load(extra):
        module = cpp_extension.load("plugged", [folder / "a b.cpp"], [f"-DEXTRA={extra} -O0"])
        return module.add(taper.zeros(())).item(), (Path(module.__file__).parent / "0.o").stat().st_mtime_ns

    first = load(10)
    os.utime(folder / "a b.cpp", (1, 1))
    assert first[0] == 11 and load(10) == first
    assert load(20)[0] == 21 and load(10) == first
    (folder / "amount.h").write_text("#define AMOUNT 2")
    assert load(10)[0] == taper.ops.plugged.add(taper.zeros(())).item() == 12
    assert sorted(path.name for path in folder.iterdir()) == ["a b.cpp", "amount.h"]


def test_processes_that_build_at_once_compile_once(tmp_path, monkeypatch):
    compiler = tmp_path / "counting"
    compiler.write_text(f'#!/bin/sh\necho run >> "{tmp_path}/runs"\nexec c++ "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    script = f"""if True:
        import taper.utils.cpp_extension
        module = taper.utils.cpp_extension.load("snake", {str(ROOT / "examples/extension/snake.cpp")!r})
        assert module.snake(taper.zeros(1, 1), taper.ones(1)).item() == 0"""
    processes = [subprocess.Popen([sys.executable, "-c", script]) for _ in range(3)]
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert (tmp_path / "runs").read_text().count("run") == 2  # One compilation, and one link.


def test_the_compilers_errors_arrive_whole(tmp_path):
    source = "\n".join(f"int f{i}() {{ return unknown_{i}; }}" for i in range(150))
    with pytest.raises(taper.Error) as caught:
        cpp_extension.load_inline("broken", source)
    assert all(f"cpp_sources:{i + 1}:" in str(caught.value) for i in range(150))
    (tmp_path / "a.c").write_text("int absent(void); int f(void) { return absent(); }")
    with pytest.raises(taper.Error, match=r"undefined reference to .absent"):
        cpp_extension.load("unlinked", tmp_path / "a.c")


@pytest.mark.parametrize(
    ("name", "source", "error", "message"),
    [
        ("../up", "a.cpp", ValueError, "identifier"),
        ("cuda", "a.cu", ValueError, "must end in"),
        ("absent", "absent.cpp", FileNotFoundError, "absent.cpp"),
    ],
)
def test_what_cannot_be_built(name, source, error, message):
    with pytest.raises(error, match=message):
        cpp_extension.load(name, source)


def test_what_is_no_plugin(tmp_path):
    with pytest.raises(taper.Error, match="this is no plug-in"):
        taper.ops.load_library(LIBRARY)
    assert "cannot load the plug-in" in command("ops", "--plugin", "libm.so.6", status=1).stderr
