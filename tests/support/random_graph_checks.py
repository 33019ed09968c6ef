"""Comparing one call of a random graph with eager PyTorch's."""

import torch

from oracle import to_taper, to_torch
from random_graphs import home_of
from rounding_noise import spread_of


def assert_agree(actual, compute, expected, graph, what):
    """`expected` came from compute(). An element may miss it only by what rounding is seen to do there."""
    spreads = None
    for i, (got, want) in enumerate(zip(actual, expected, strict=True)):
        assert (got.shape, got.dtype) == (want.shape, want.dtype), f"{what}: tensor {i}"
        allowed = (3e-2 if graph.has_autocast else 1e-4) * max(want.nan_to_num(0, 0, 0).abs().max().item(), 1)
        wrong = ~torch.isclose(got, want, 0, allowed, equal_nan=True)
        if wrong.any():
            spreads = spreads or spread_of(compute, expected)
            wrong &= ~(spreads[i].isinf() | ((got - want).abs() <= allowed + 4 * spreads[i]))
        assert not wrong.any(), (
            f"{what}: tensor {i} has {got[wrong][:4].tolist()} for {want[wrong][:4].tolist()},"
            f" in {wrong.sum()} of {wrong.numel()} elements"
        )


def first_homes(homes):
    return [homes.index(home) for home in homes]


def observe(program, inputs):
    """The values that a call leaves, and for each input and result the first that shares its memory."""
    inputs = to_taper(inputs)
    results = program(*inputs)
    homes = [t.data_ptr() - t.storage_offset() * t.dtype.itemsize for t in (*inputs, *results)]
    return to_torch([*results, *inputs, program.state_dict()["state"]]), first_homes(homes)


def observe_eager(graph, inputs, state):
    """The same, with None for a result that lies in the state, of which a program returns a copy."""
    inputs, state = [t.clone(memory_format=torch.contiguous_format) for t in inputs], state.clone()
    results = graph.run(*inputs, state)
    homes = [home_of(t) for t in (*inputs, *results)]
    firsts = [None if home == home_of(state) else first for home, first in zip(homes, first_homes(homes))]
    return [*results, *inputs, state], firsts


def check_call(graph, inputs, state, actual, what):
    """Compares what observe() gave with eager, and returns eager's homes."""
    expected, homes = observe_eager(graph, inputs, state)
    assert_agree(actual, lambda: observe_eager(graph, inputs, state)[0], expected, graph, what)
    return homes
