"""Taper inside another program: the C and Fortran examples, symbols, unloading, forks and cancelling."""

import re
import subprocess
import sys
import threading

import pytest
import torch
from check_layers import ROOT
from torch.nn import functional as F

import taper
from forces import energy
from oracle import EXAMPLES, LIBRARY, assert_close_to_largest, save

DIGITS = ROOT / "examples/digits"


def output_of(*arguments):
    return subprocess.check_output(list(map(str, arguments)), text=True, timeout=300)


def python(script, *arguments):
    return output_of(sys.executable, "-c", script, *arguments).split()


@pytest.mark.unsanitized
def test_the_c_example_trains_as_pytorch_does(tmp_path):
    text = output_of(
        EXAMPLES / "teach_digit", DIGITS / "digits.pt2", DIGITS / "three.txt", 8, tmp_path / "m.pt2"
    )
    assert text.startswith("Input 'input': -1 1 16 16\nOutput 'linear': -1 10\nBefore: 3\n")
    assert text.endswith("After: 8\n")
    lines = (DIGITS / "three.txt").read_text().splitlines()
    image = torch.tensor([[c == "#" for c in line.ljust(16)] for line in lines]).float().expand(2, 1, 16, 16)
    module, losses = torch.export.load(DIGITS / "digits.pt2").module(), []
    optimizer = torch.optim.Adam(module.parameters(), 0.002)
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(F.cross_entropy(module(image), torch.tensor([8, 8])))
        losses[-1].backward()
        optimizer.step()
    assert [float(x) for x in re.findall("Loss: (.*)", text)] == pytest.approx(
        [x.item() for x in losses], 1e-4, 1e-6
    )
    assert torch.export.load(tmp_path / "m.pt2").module()(image).argmax(1).tolist() == [8, 8]


@pytest.mark.unsanitized
def test_the_fortran_example_gives_pytorchs_forces(tmp_path):
    torch.manual_seed(0)
    model, turns = energy.Energy(8, 1), torch.arange(1, 11, dtype=torch.float64)
    energy.export(model, tmp_path / "m.pt2", with_forces=False)
    positions = torch.stack([turns.cos(), turns.sin(), turns / 4], 1).requires_grad_()
    edges = (torch.cdist(positions, positions) < energy.CUTOFF).fill_diagonal_(False).nonzero().T
    total = model(positions, turns.long() % 4, edges)
    rows = [
        list(map(float, line.split()[1:]))
        for line in output_of(EXAMPLES / "helix", tmp_path / "m.pt2").splitlines()
    ]
    actual = [torch.tensor(values, dtype=torch.float64) for values in (rows[0][0], rows[1:])]
    assert_close_to_largest(actual, [total, -torch.autograd.grad(total, positions)[0]], 1e-11)
    failed = subprocess.run([EXAMPLES / "helix", "none.pt2"], capture_output=True, text=True)
    assert failed.returncode == 1 and failed.stderr.startswith("none.pt2: cannot open the file")


def test_the_c_header_is_strict_c(tmp_path):
    flags = ["-fsyntax-only", "-Wall", "-Wextra", "-Wstrict-prototypes", "-pedantic", "-Werror"]
    output_of("gcc", "-std=c89", *flags, "-x", "c", ROOT / "include/taper/c_api.h")


@pytest.mark.unsanitized
def test_only_tapers_own_symbols_are_exported():
    def symbols(which):
        return [line.split()[-1] for line in output_of("nm", "-D", which, LIBRARY).splitlines()]

    own = r"taper_\w+@@TAPER_C_\d+|_Z(N|NK|T[ISVHW]N)5taper\w+@@TAPER_CXX_[\d.]+|TAPER_C[\w.]+"
    assert [name for name in symbols("--defined-only") if not re.fullmatch(own, name)] == []
    declared = set(
        re.findall(
            r"(taper_\w+)\((?!\))[^;]*\);",
            re.sub(r"(?s)/\*.*?\*/", "", (ROOT / "include/taper/c_api.h").read_text()),
        )
    )
    assert declared == {name.split("@")[0] for name in symbols("--defined-only") if name.startswith("taper_")}
    assert [
        name for name in symbols("--undefined-only") if re.match(r"_ZNK?\d+(fmt|hwy|rapidjson|boost)", name)
    ] == []


def test_the_library_may_be_closed_while_its_workers_run():
    script = """
import _ctypes, ctypes as c, sys, time
for _ in range(3):
    library, program = c.CDLL(sys.argv[1]), c.c_void_p()
    library.taper_set_num_threads(4)
    size = (c.c_int64 * 1)(1 << 22)
    argument, result = (c.c_int64 * 4)(4, c.addressof(size), 1, 0), c.c_void_p()
    print(library.taper_call(b"aten::ones", argument, c.c_size_t(1), c.byref(result), c.c_size_t(1)))
    library.taper_tensor_free(result)
    _ctypes.dlclose(library._handle)
    time.sleep(0.01)
"""
    assert python(script, LIBRARY) == ["0"] * 3


def test_a_forked_child_follows_its_own_affinity_mask():
    script = """
import os, taper
x = taper.rand(500, 500)
expected = x @ x
if os.fork() == 0:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    print(taper.allclose(x @ x, expected), taper.get_num_threads(), flush=True)
    os._exit(0)
print(os.wait()[1])
"""
    assert python(script) == ["True", "1", "0"]


@pytest.fixture(scope="module")
def counting(tmp_path_factory):
    """Counts to its input, which takes for ever if that is large."""

    def count(limit):
        return torch.while_loop(lambda i: i < limit, lambda i: (i + 1,), (torch.tensor(0),))[0]

    return save(tmp_path_factory.mktemp("loop") / "m.pt2", count, torch.tensor(1))


FOR_EVER = taper.tensor(2**62)


@pytest.mark.parametrize(
    "work",
    [
        "program(taper.tensor(2**62))",
        "taper.conv2d(taper.ones(1, 8, 2000, 2000), taper.ones(8, 8, 400, 400))",
    ],
)
def test_ctrl_c(counting, work):
    script = f"""
import os, signal, sys, threading, taper
signal.signal(signal.SIGINT, signal.default_int_handler)
program = taper.load(sys.argv[1])
threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
try:
    {work}
except KeyboardInterrupt:
    print(program(taper.tensor(3)).item())
"""
    assert python(script, counting) == ["3"]


def test_cancelling_from_another_thread(counting):
    program, stop = taper.load(counting), threading.Event()
    threading.Timer(0.05, stop.set).start()
    with taper.cancel_when(stop.is_set):
        with pytest.raises(taper.CancelledError):
            program(FOR_EVER)
        with pytest.raises(taper.CancelledError):
            taper.load(counting)
    with taper.cancel_when(lambda: 1 / 0), pytest.raises(ZeroDivisionError):
        program(FOR_EVER)
    assert program(taper.tensor(3)).item() == 3


def test_threads_of_a_program(counting):
    program = taper.load(counting, threads=3)
    clone = program.clone()
    program.set_num_threads(0)
    assert (program.get_num_threads(), clone.get_num_threads()) == (taper.get_num_threads(), 3)
