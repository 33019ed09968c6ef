"""Forces and their derivatives in float64, by both routes of export."""

import pytest
import torch

import taper
from forces import energy
from oracle import assert_close_to_largest, to_taper


def derivatives(library, model, positions, *rest):
    """The energy, the forces, and the gradients of a loss on those."""
    result = model(positions.requires_grad_(), *rest)
    if not isinstance(result, tuple):
        result = result, -library.autograd.grad(result, positions, create_graph=True)[0]
    return result, library.autograd.grad(result[1].square().sum(), positions)


@pytest.mark.parametrize("with_forces", [False, True])
def test_at_any_number_of_edges(with_forces, tmp_path):
    torch.manual_seed(0)
    model = energy.Energy(20, 2)
    energy.export(model, tmp_path / "m.pt2", with_forces)
    for optimize in (False, True):
        program = taper.load(tmp_path / "m.pt2", optimize=optimize)
        for side in (2, 4, 4, 3):
            inputs = energy.crystal(side)
            actual = derivatives(taper, program, *to_taper(inputs))
            assert_close_to_largest(actual, derivatives(torch, model, *inputs), 1e-11)
            assert (taper._C._latest_saved_bytes() >= 0) == optimize


def test_training_on_forces(tmp_path):
    torch.manual_seed(0)
    model, inputs = energy.Energy(20, 2), energy.crystal(3)
    energy.export(model, tmp_path / "m.pt2", False)

    def gradients(library, model, positions, *rest):
        total = model(positions.requires_grad_(), *rest)
        (slope,) = library.autograd.grad(total, positions, create_graph=True)
        return library.autograd.grad(total + slope.square().sum(), list(model.parameters()))

    program = taper.load(tmp_path / "m.pt2").requires_grad_()
    assert_close_to_largest(
        gradients(taper, program, *to_taper(inputs)), gradients(torch, model, *inputs), 1e-11
    )
