"""A random graph must give the same results, inputs and state interpreted, optimized and as ONNX.

SEEDS=1000:5000 tools/test -k random_graph tries more of them.
"""

import os

import onnx
import pytest
import torch

import taper
from onnx_runner import open_checked, run, with_reference_arithmetic
from oracle import to_taper, to_torch
from random_graphs import RandomGraph

SEEDS = range(*map(int, os.environ.get("SEEDS", "0:200").split(":")))


def observe(program, inputs):
    """The values that a call leaves, and which results lie in which inputs."""
    inputs = to_taper(inputs)
    results = program(*inputs)
    homes = [t.data_ptr() - t.storage_offset() * t.dtype.itemsize for t in (*inputs, *results)]
    return to_torch([*results, *inputs, program.state_dict()["state"]]), [homes.index(home) for home in homes]


def assert_near(actual, expected):
    for got, want in zip(actual, expected, strict=True):
        scale = max(want.nan_to_num(0, 0, 0).abs().max().item(), 1)
        torch.testing.assert_close(got, want, rtol=0, atol=1e-4 * scale, equal_nan=True)


def check_onnx(program, calls, path):
    """On finite inputs, as ONNX leaves open what becomes of NaN."""
    program.save(path)
    session = open_checked(path)
    if any(
        a.name == "to" and a.i == onnx.TensorProto.FLOAT16
        for node in onnx.load(path).graph.node
        for a in node.attribute
    ):
        session = with_reference_arithmetic(session, path)  # ONNX Runtime drops a cast to float16 and back.
    for inputs in calls:
        inputs = [t.nan_to_num(0, 1, -1) if t.is_floating_point() else t for t in inputs]
        program.reset()
        results = run(session, *inputs)
        first = dict(zip(program.input_names, inputs)) | {"state": to_torch(program.state_dict()["state"])}
        written = [results.pop(f"{name}.next", value) for name, value in first.items()]
        assert_near([*results.values(), *written], observe(program, inputs)[0])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", SEEDS)
def test_random_graph(seed, tmp_path):
    graph = RandomGraph(seed)
    varying = ({0: torch.export.Dim.AUTO},) * 2 + (None,) if seed % 3 == 0 else None
    with torch.no_grad():
        exported = torch.export.export(graph.eval(), tuple(graph.inputs()), dynamic_shapes=varying)
    torch.export.save(exported.run_decompositions() if seed % 4 == 0 else exported, tmp_path / "m.pt2")
    optimized, interpreted = (taper.load(tmp_path / "m.pt2", optimize=flag) for flag in (True, False))
    strided = [t.mT.contiguous().mT if t.dim() > 1 else t for t in graph.inputs()]
    calls = [graph.inputs(), graph.inputs(), strided, graph.inputs(rows=4), graph.inputs()]
    for number, inputs in enumerate(calls):
        try:
            expected, expected_homes = observe(interpreted, inputs)
        except (taper.Error, IndexError):
            assert number == 3  # The graph may not take that size.
            optimized.reset(), interpreted.reset()
            calls[3] = calls[0]
            continue
        actual, homes = observe(optimized, inputs)
        for i, (home, expected_home) in enumerate(zip(homes, expected_homes)):
            # A strided input may be copied, and so is each result that depends on weights alone.
            assert home == expected_home or inputs is strided or (home == i and expected_home >= len(inputs))
        assert_near(actual, expected)
    interpreted.reset()
    check_onnx(interpreted, calls[2:4], tmp_path / "m.onnx")
