"""Programs on shapes alone, and counting their operations."""

import pytest
import torch
from torch.utils import flop_counter

import taper
from oracle import data, save, to_taper


def network(library):
    nn = library.nn
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, stride=2), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(2), nn.Linear(16, 5)
    )


def flops(library, work):
    counter = flop_counter if library is torch else taper.utils.flop_counter
    with counter.FlopCounterMode(display=False) as mode:
        work()
    return mode.get_total_flops()


@pytest.mark.parametrize("optimize", [True, False])
def test_a_program_runs_on_shapes_and_keeps_its_state(optimize, tmp_path):
    model, x = network(torch), data(torch, 2, 3, 9, 9)
    path = save(tmp_path / "m.pt2", model, x, dynamic_shapes=[{0: torch.export.Dim.AUTO}])
    program = taper.load(path, optimize=optimize).train()
    before = {name: t.tolist() for name, t in program.state_dict().items()}
    result = program(taper.empty(10**10, 3, 9, 9, device="meta"))
    assert (result.shape, result.dtype, result.is_meta) == ((10**10, 8, 5), taper.float32, True)
    assert before == {name: t.tolist() for name, t in program.state_dict().items()}
    with pytest.raises(taper.Error, match="dimension 1"):
        program(taper.empty(2, 4, 9, 9, device="meta"))

    program.requires_grad_()
    expected = flops(torch, lambda: model(x).sum().backward())
    assert flops(taper, lambda: program(to_taper(x).to("meta")).sum().backward()) == expected
    assert all(p.grad is None for p in program.parameters())
    assert flops(taper, lambda: program(to_taper(x)).sum().backward()) == expected


class NamesDevices(torch.nn.Module):
    """Names its input's device in a move, a copy and a factory, as transformers' models do."""

    def forward(self, x):
        positions = torch.arange(x.shape[1], device=x.device).to(x.device)
        return x.to(x.device, torch.float64) + positions + x.to(device=x.device, copy=True)


@pytest.mark.parametrize("decompose", [False, True])
def test_a_program_that_names_a_device_runs_on_shapes(decompose, tmp_path):
    exported = torch.export.export(NamesDevices(), (data(torch, 2, 3),))
    torch.export.save(exported.run_decompositions() if decompose else exported, tmp_path / "m.pt2")
    result = taper.load(tmp_path / "m.pt2")(taper.empty(2, 3, device="meta"))
    assert (result.shape, result.dtype, result.is_meta) == ((2, 3), taper.float64, True)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda F: F.linear, [(2, 5, 7), (3, 7), (3,)]),
        (lambda F: lambda a, b: a @ b, [(4, 5, 7), (4, 7, 3)]),
        (lambda F: lambda x, w: F.conv2d(x, w, stride=2), [(2, 4, 9, 9), (6, 4, 3, 3)]),
        (lambda F: F.conv_transpose1d, [(2, 4, 9), (4, 6, 3)]),
    ],
)
def test_flops_are_pytorchs_forward_and_backward(function, shapes, device):
    def count(library):
        inputs = [data(library, *shape).to(device).requires_grad_() for shape in shapes]
        run = function(library.nn.functional)
        return flops(library, lambda: run(*inputs)), flops(library, lambda: run(*inputs).sum().backward())

    assert count(taper) == count(torch) > (0, 0)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_flops_of_attention(device):
    """Backward, it makes the scores again: five products beside the two of the forward pass."""
    q, k = (data(taper, 2, 3, length, 8).to(device).requires_grad_() for length in (5, 7))
    product, attend = 2 * 2 * 3 * 5 * 7 * 8, taper.nn.functional.scaled_dot_product_attention
    assert flops(taper, lambda: attend(q, k, k)) == 2 * product
    assert flops(taper, lambda: attend(q, k, k).sum().backward()) == 7 * product


def test_what_needs_data_says_so():
    x = taper.empty(3, device="meta")
    for function in (x.nonzero, x.tolist, x.unique, x.sum().item, lambda: x[x > 0], lambda: x.to("cpu")):
        with pytest.raises(taper.Error, match="meta"):
            function()
