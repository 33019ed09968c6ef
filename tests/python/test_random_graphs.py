"""A random graph must give the same results, inputs and state optimized as interpreted.

SEEDS=1000:5000 tools/test -k random_graph tries more of them.
"""

import os

import pytest
import torch

import taper
from oracle import to_taper, to_torch
from random_graphs import RandomGraph

SEEDS = range(*map(int, os.environ.get("SEEDS", "0:200").split(":")))


def observe(program, inputs):
    """The values that a call leaves, and which results lie in which inputs."""
    inputs = to_taper(inputs)
    results = program(*inputs)
    homes = [t.data_ptr() - t.storage_offset() * t.dtype.itemsize for t in (*inputs, *results)]
    return to_torch([*results, *inputs, program.state_dict()["state"]]), [homes.index(home) for home in homes]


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
            continue
        actual, homes = observe(optimized, inputs)
        for i, (home, expected_home) in enumerate(zip(homes, expected_homes)):
            # A strided input may be copied, and so is each result that depends on weights alone.
            assert home == expected_home or inputs is strided or (home == i and expected_home >= len(inputs))
        for got, want in zip(actual, expected, strict=True):
            scale = max(want.nan_to_num(0, 0, 0).abs().max().item(), 1)
            torch.testing.assert_close(got, want, rtol=0, atol=1e-4 * scale, equal_nan=True)
