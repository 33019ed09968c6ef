"""Chains of calls that run band by band give the bits that the calls give one by one."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import taper
from oracle import report
from trial import Net, export, ours, same, theirs

pytestmark = pytest.mark.usefixtures("scratch")


@pytest.fixture(autouse=True)
def bands_at_any_size(monkeypatch):
    monkeypatch.setenv("TAPER_BAND_BYTES", "0")


def results_on(threads, program, x):
    program.set_num_threads(threads)
    return [theirs(result.float()) for result in program(ours(x))]


def chained_operators(path, *options):
    plan = report("inspect", path, "--plan", *options)["plan"]
    return [entry["operator"].split("::")[1] for entry in plan if entry["chain"]]


def check_bands(module, x, precision=None, tolerance=1e-4):
    """With 16 threads, no thread has enough of these rows for bands."""
    program = taper.load(export(module.eval(), x.clone()), precision=precision)
    whole = results_on(16, program, x)
    for threads in (1, 2, 3):
        for banded, expected in zip(results_on(threads, program, x), whole, strict=True):
            same(banded, expected, 0, 0)
    for result, expected in zip(whole, module(x.clone()), strict=True):
        same(result, expected, tolerance, tolerance * expected.abs().max().item())


def block(self, x):
    y = x + self.down(F.gelu(self.up(self.norm(x))))
    return (F.rms_norm(y, (96,)),)


@pytest.mark.parametrize(("precision", "tolerance"), [(None, 1e-4), ("bfloat16", 2e-2)])
def test_a_transformers_mlp_is_one_chain(precision, tolerance):
    torch.manual_seed(0)
    module = Net(block, norm=nn.LayerNorm(96), up=nn.Linear(96, 384), down=nn.Linear(384, 96))
    check_bands(module, torch.randn(3, 401, 96), precision, tolerance)
    assert chained_operators("m.pt2") == ["native_layer_norm", "packed_linear", "packed_linear", "rms_norm"]


def test_a_gate_and_pointwise_convolutions_are_one_chain():
    def bottleneck(self, x):
        x = self.stem(x)
        x = x * x.mean((2, 3), keepdim=True).sigmoid()
        return (self.narrow(F.relu(self.widen(x))),)

    parts = dict(stem=nn.Conv2d(3, 64, 3), widen=nn.Conv2d(64, 250, 1), narrow=nn.Conv2d(250, 7, 1))
    check_bands(Net(bottleneck, **parts), torch.randn(1, 3, 40, 39))
    assert chained_operators("m.pt2") == ["fused", "packed_convolution", "packed_convolution"]


class RandomRows(nn.Module):
    """Steps that each read any earlier value. Some mix the rows, and so must end a chain."""

    WIDTH = 256

    def __init__(self, seed):
        super().__init__()
        self.seed = seed
        self.layers = nn.ModuleList(nn.Linear(self.WIDTH, self.WIDTH) for _ in range(8))
        self.joins = nn.Linear(2 * self.WIDTH, self.WIDTH)
        self.splits = nn.Linear(self.WIDTH, 2 * self.WIDTH)

    def forward(self, x):
        chance, values = random.Random(self.seed), [x]
        steps = [
            lambda layer, a, b: layer(a).tanh(),
            lambda layer, a, b: layer(a) + b,
            lambda layer, a, b: F.layer_norm(a + b, (self.WIDTH,)),
            lambda layer, a, b: (a * b).sin() - a.mean(-1, keepdim=True),
            lambda layer, a, b: self.joins(torch.cat([layer(a), b.cos()], -1)),
            lambda layer, a, b: F.glu(self.splits(a)),
            lambda layer, a, b: layer(a).add_(b).relu_(),
            lambda layer, a, b: layer(a) * b[:1, :1].sigmoid(),
            lambda layer, a, b: layer(a) - b[:, :1],
            lambda layer, a, b: layer(a.reshape(-1, 2, self.WIDTH).transpose(0, 1)) + b,
            lambda layer, a, b: torch.cat([layer(a)[:, 1:], b[:, :1]], 1).cos(),
        ]
        for layer in self.layers:
            values.append(chance.choice(steps)(layer, values[-1], chance.choice(values)))
        return values[-1], chance.choice(values[1:-1]) * 2


def test_random_chains():
    chained = 0
    for seed in range(16):
        torch.manual_seed(seed)
        check_bands(RandomRows(seed), torch.randn(2, 467, RandomRows.WIDTH))
        chained += len(chained_operators("m.pt2"))
    assert chained > 60


def test_the_threshold_is_a_number_of_bytes(monkeypatch):
    x = torch.randn(400, 8)
    path = export(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), x)
    assert chained_operators(path)
    monkeypatch.setenv("TAPER_BAND_BYTES", "20000")
    assert not chained_operators(path)
    monkeypatch.setenv("TAPER_BAND_BYTES", "1MB")
    with pytest.raises(taper.Error, match="TAPER_BAND_BYTES is '1MB'"):
        taper.load(export(nn.Linear(8, 8), x[:1]))(ours(x[:1]))
