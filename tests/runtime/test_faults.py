"""Faults that other runtimes shipped, each with the small input that shows it, optimized and interpreted.

Other kinds stand with their subjects: files in test_formats.py, calls in test_program.py, gradients in
test_training.py, and hosts in test_embedding.py.
"""

import math

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import taper
from oracle import ISAS, command, save, to_taper, to_torch


@pytest.fixture(params=["optimized", "interpreted", "decomposed"])
def load(request, tmp_path):
    def export_and_load(module, *args, **options):
        path = save(tmp_path / "m.pt2", module, *args, decompose=request.param == "decomposed", **options)
        return taper.load(path, optimize=request.param != "interpreted")

    return export_and_load


def test_a_constant_of_no_bytes(load):
    nothing, x = torch.ones(2, 0), torch.arange(6.0).view(2, 3)
    assert load(lambda x: torch.cat([nothing, x], 1), x)(x).tolist() == x.tolist()


def test_a_buffer_is_state_and_results_keep_their_values(load):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.count = nn.Buffer(torch.tensor(10), persistent=False)

        def forward(self):
            return self.count.add_(1)

    program = load(Counter())
    first, second = program(), program()
    assert (first.item(), second.item(), load(Counter())().item()) == (11, 12, 11)


def test_mutations_keep_their_order(load):
    def copy_then_double(d, s):
        d.copy_(s)
        return s.mul_(2)

    d, s = taper.zeros(2), taper.tensor([1.0, 2.0])
    load(copy_then_double, torch.zeros(2), torch.ones(2))(d, s)
    assert (d.tolist(), s.tolist()) == ([1, 2], [2, 4])


@pytest.mark.parametrize("by_bool", [True, False])
def test_a_fully_masked_row(load, by_bool):
    def attend(x, mask):
        scores = x @ x.mT + (torch.where(mask, 0, -math.inf) if by_bool else mask)
        return F.scaled_dot_product_attention(x, x, x, mask), scores.softmax(-1) @ x

    x, keep = torch.ones(1, 1, 2, 4), torch.tensor([[False, False], [True, True]])
    mask = keep if by_bool else torch.where(keep, 0, -math.inf)
    fused, plain = to_torch(load(attend, x, mask)(x, mask))
    assert fused[0, 0].tolist() == [[0] * 4, [1] * 4]
    assert plain[0, 0, 0].isnan().all() and plain[0, 0, 1].tolist() == [1] * 4


@pytest.mark.parametrize("scale", [1.2, 1.7, 2.0, 0.7])
def test_nearest_resizing(load, scale):
    def resize(x):
        return F.interpolate(x, scale_factor=scale)

    x = torch.tensor([[[10.0, 20.0, 30.0]]])
    assert load(resize, x)(x).tolist() == resize(x).tolist()


def test_nan_survives_at_every_position(tmp_path):
    """The rows have lengths 1 to 67, each with the NaN at each position."""

    def ways(x):
        fused = F.linear(x[..., None], torch.ones(1, 1)).relu()[..., 0]
        return (
            x.amax(-1),
            x.max(-1).values,
            x.clamp(0, 1),
            torch.maximum(x, -x.new_ones(1)),
            (x + 1).relu(),
            fused,
        )

    inputs = [torch.zeros(n, n).fill_diagonal_(math.nan) for n in range(1, 68)]
    path = save(tmp_path / "m.pt2", lambda *xs: [ways(x) for x in xs], *inputs)
    expected = dict(zip(taper.load(path).output_names, (t for x in inputs for t in ways(x)), strict=True))
    for isa in ISAS:
        command("run", path, "--output", tmp_path / "out.npz", TAPER_ISA=isa)
        torch.testing.assert_close(
            to_torch(taper.load_tensors(tmp_path / "out.npz")), expected, equal_nan=True
        )


@pytest.mark.parametrize(("matrix", "info"), [([[1.0, 2.0], [2.0, 1.0]], 2), ([[math.nan]], 1)])
def test_cholesky_does_not_succeed_falsely(load, matrix, info):
    x = torch.tensor(matrix)
    assert load(lambda x: torch.linalg.cholesky_ex(x).info, x)(x).item() == info
    with pytest.raises(taper.Error, match=r"positive.definite"):
        taper.linalg.cholesky(to_taper(x))


def test_an_index_smaller_than_its_source(load):
    index, source = torch.tensor([0, 0]), torch.tensor([1.0, 2.0, 4.0])
    program = load(lambda index, source: torch.zeros(3).scatter_add(0, index, source), index, source)
    leaf = to_taper(source).requires_grad_()
    result = program(index, leaf)
    result.sum().backward()
    assert (result.tolist(), leaf.grad.tolist()) == ([3, 0, 0], [1, 1, 0])


def test_ranges_and_guards(load):
    limited = ({0: Dim("rows", max=8), 1: Dim("columns", max=8)},)
    with pytest.raises(taper.Error, match=r"shape \[1, 20\].*at most 8"):
        load(lambda x: x + 1, torch.ones(3, 4), dynamic_shapes=limited)(torch.ones(1, 20))
    with pytest.raises(taper.Error, match=r"\[10\]"):
        load(lambda x: x.reshape(4, -1), torch.ones(12), dynamic_shapes=({0: Dim.AUTO},))(torch.ones(10))
