"""`trainable=True` makes parameters require grad as the file records."""

import pytest
import torch
from torch import nn

import taper
from oracle import assert_close_to_largest, save, to_taper

pytestmark = pytest.mark.usefixtures("scratch")


def partly_frozen():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)).eval()
    model[0].weight.requires_grad_(False)
    model[1].requires_grad_(False)
    model.steps = nn.Parameter(torch.tensor(3), requires_grad=False)
    return model


def flags(model):
    return {name: parameter.requires_grad for name, parameter in model.named_parameters()}


def save_under_no_grad(path, model, x):
    with torch.no_grad():
        save(path, model, x)


@pytest.mark.parametrize(
    "write",
    [
        save,
        save_under_no_grad,
        lambda path, model, x: save(path, model, x, decompose=True),
        lambda path, model, x: taper.export.module(model, x, path=path),
    ],
    ids=["plain", "no_grad", "decomposed", "taper.export"],
)
def test_frozen_parameters_stay_frozen(write):
    model, x = partly_frozen(), torch.randn(3, 4)
    write("m.pt2", model, x)
    assert not any(flags(taper.load("m.pt2")).values())
    taper.load("m.pt2").save("m.taper")
    taper.load("m.taper").save("again.pt2")
    model(x).square().sum().backward()
    for path in ("m.pt2", "m.taper", "again.pt2"):
        program = taper.load(path, trainable=True)
        assert flags(program) == flags(model)
        program(to_taper(x)).square().sum().backward()
        for (_, ours), theirs in zip(
            sorted(program.named_parameters()), dict(sorted(model.named_parameters())).values()
        ):
            assert (ours.grad is None) == (theirs.grad is None)
            if theirs.grad is not None:
                assert_close_to_largest(ours.grad, theirs.grad)
    assert flags(taper.load("m.pt2", trainable=True, device="meta")) == flags(model)


@pytest.mark.parametrize("path", ["tuned.pt2", "tuned.taper"])
def test_saving_records_what_is_being_trained(path):
    program = taper.load(save("m.pt2", partly_frozen(), torch.randn(3, 4)))
    for name, parameter in program.named_parameters():
        parameter.requires_grad_(name.startswith("1."))
    program.save(path)
    assert flags(taper.load(path, trainable=True)) == flags(program)
    if path.endswith("pt2"):
        assert flags(torch.export.load(path)) == flags(program)


def test_a_checkpoint_cannot_be_trainable():
    taper.save({"x": taper.ones(2)}, "state.pt")
    with pytest.raises(taper.Error, match="is for a model"):
        taper.load("state.pt", trainable=True)
