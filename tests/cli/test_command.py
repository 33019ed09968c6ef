"""The `taper` command."""

import os
import subprocess

import numpy as np
import pytest
import torch
from torch import nn

import taper
from oracle import COMMAND, command, report, save


class Net(nn.Linear):
    def forward(self, a, b):
        return super().forward(a - b), a.log()


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = Net(3, 2)
    nn.init.ones_(module.weight), nn.init.zeros_(module.bias)
    rows = {0: torch.export.Dim("rows", max=8)}
    save("m.pt2", module, torch.zeros(4, 3), torch.ones(4, 3), dynamic_shapes=(rows, rows))
    np.save("five.npy", np.full((1, 3), 5, np.float32))
    np.save("two.npy", np.full((1, 3), 2, np.float32))
    return "m.pt2"


def test_run_on_the_sample_inputs(model):
    assert "linear:\ntensor([[-3, -3]," in command("run", model).stdout
    first, second = report("run", model)["outputs"]
    assert (first["name"], first["shape"], second["values"][0][0]) == ("linear", [4, 2], "-Infinity")


def test_run_on_files_by_position_and_by_name(model):
    np.savez("both.npz", b=np.load("two.npy"), a=np.load("five.npy"))
    taper.save_tensors({"a": np.load("five.npy")}, "a.safetensors")
    for files in (["five.npy", "two.npy"], ["both.npz"], ["two.npy", "a.safetensors"]):
        command("run", *(word for file in files for word in ("--input", file)), model, "--output", "out.npz")
        assert np.load("out.npz")["linear"].tolist() == [[9, 9]]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("run m.pt2 --input five.npy", 1, "takes 2 inputs (a, b), but was given 1"),
        ("run m.pt2 --input none.npy", 1, "none.npy: cannot open the file"),
        ("run m.pt2 --output out.npy", 1, "holds one tensor, not 2"),
        ("run m.pt2 --output out.txt", 1, "must end in"),
        ("inspect five.npy", 1, "five.npy: this is not a .pt2 archive"),
        ("run", 2, "MODEL"),
        ("run m.pt2 --threads 0", 2, "threads"),
        ("dance", 2, "subcommand"),
    ],
)
def test_refusals(model, arguments, status, message):
    result = command(*arguments.split(), status=status)
    assert message in result.stderr and not result.stdout


def test_inspect(model):
    facts = report("inspect", model)
    assert [(i["name"], i["dtype"], i["shape"]) for i in facts["inputs"]] == [
        (n, "float32", [None, 3]) for n in "ab"
    ]
    assert (facts["parameters"], facts["flops"], facts["weight_bytes"], facts["missing_operators"]) == (
        8,
        48,
        32,
        [],
    )
    assert facts["shape_limits"][0].endswith("<= 8") and facts["activation_bytes"] == 80
    assert "linear: float32 [?, 2]" in command("inspect", model).stdout


GRAPH = """\
graph(%weight: float32[2, 3], %bias: float32[2], %a: float32[4?, 3], %b: float32[4?, 3]):
  %0: float32[4?, 3] = aten.sub.Tensor(%a, %b)
  %1: float32[4?, 2] = aten.linear(%0, %weight, bias=%bias)
  %2: float32[4?, 3] = aten.log(%a)
  return %1, %2
"""


@pytest.mark.parametrize("path", ["m.pt2", "m.taper"])
def test_inspect_prints_the_graph_and_the_passes(model, path):
    command("convert", model, "m.taper")
    assert command("inspect", path, "--graph").stdout == GRAPH
    facts = report("inspect", path, "--graph", "--passes", "--plan")
    assert facts["graph"] == GRAPH and facts["plan"] == report("inspect", path, "--plan")["plan"]

    names = [entry["name"] for entry in facts["passes"]]
    graphs = [entry["graph"] for entry in facts["passes"]]
    assert (names[0], names[-1]) == ("choose_layouts", "pack_weights") and "decompose" not in names
    assert "%0: float32[4?, 3] = aten.sub.Tensor(%a, %b)" in graphs[0] and " pinned = " in graphs[0]
    assert "const float32[2, 3] @weight" in graphs[0] and "@weight" not in graphs[-1]
    sections = [f"# After {name}\n{graph}" for name, graph in zip(names, graphs, strict=True)]
    assert command("inspect", path, "--passes").stdout == "\n".join(sections)
    assert command("inspect", path, "--plan", "--graph").stdout.endswith("\n\n" + GRAPH)


def test_inspect_shows_the_passes_of_the_chosen_precision(model):
    passes = report("inspect", model, "--passes", "--precision", "bfloat16")["passes"]
    assert passes[0]["name"] == "apply_autocast" and "[autocast=bfloat16]" in passes[0]["graph"]


def test_missing_operators_and_training_mode(tmp_path):
    path = save(tmp_path / "m.pt2", lambda x: torch._neg_view(nn.functional.dropout(x)), torch.ones(2))
    facts = report("inspect", path)
    assert facts["missing_operators"] == ["aten::_neg_view"] and "training mode" in facts["warnings"][0]
    assert command("ops", path).stdout == "aten::_neg_view (missing)\naten::dropout\n"
    assert "aten::_neg_view" in command("run", path, status=1).stderr
    assert "warning" in command("run", save(tmp_path / "d.pt2", nn.Dropout(), torch.ones(2))).stderr
    assert "aten::add.Tensor" in report("ops")["operators"]


def test_bench(model):
    facts = report("bench", model, "--runs", 20, "--threads", 1)
    assert (facts["runs"], facts["threads"]) == (20, 1)
    assert facts["min_ms"] <= facts["p50_ms"] <= facts["p99_ms"]
    assert facts["flops_per_second"] * facts["p50_ms"] / 1e3 == pytest.approx(48, rel=1e-3)


def test_bench_leaves_out_the_memory_of_the_process_that_started_it(model):
    held = np.ones(400_000_000, np.uint8)
    assert 1e6 < report("bench", model, "--runs", 2)["peak_memory_bytes"] < held.nbytes


def test_config_follows_the_environment():
    facts = report("config", TAPER_ISA="baseline", TAPER_NUM_THREADS="3")
    assert (facts["instruction_set"], facts["threads"], facts["version"]) == (
        "baseline",
        3,
        taper.__version__,
    )
    assert "this machine has only: baseline" in command("config", status=1, TAPER_ISA="mmx").stderr
    assert "TAPER_NUM_THREADS is 'many'" in command("config", status=1, TAPER_NUM_THREADS="many").stderr
    pinned = ["taskset", "-c", str(min(os.sched_getaffinity(0))), COMMAND, "config", "--json"]
    assert '"threads": 1,' in subprocess.check_output(pinned, text=True, env={"PATH": os.defpath})


def test_the_plan_shows_what_is_fused_and_what_is_interpreted(tmp_path):
    path = save(tmp_path / "m.pt2", lambda x: (x * 2).tanh().nonzero(), torch.ones(4))
    fused, interpreted = report("inspect", path, "--plan")["plan"][:2]
    assert (fused["fused"], fused["result"], fused["planned"]) == ("mul tanh", "float32 [4]", True)
    assert (interpreted["operator"], interpreted["planned"]) == ("aten::nonzero", False)
    assert "aten::nonzero, interpreted" in command("inspect", path, "--plan").stdout
