"""Winograd's method keeps its bound on the error, and leaves to the plain method what it must."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from operator_checks import pack, taper_operator
from trial import Net, call, check, load, ours, same, theirs

pytestmark = pytest.mark.usefixtures("scratch")


def winograd(x, weight, side, padding=1, plain_weight=None):
    """The plain method reads `plain_weight`, so another one shows where that was used."""
    plain = ours(weight if plain_weight is None else plain_weight)
    convolve = taper_operator("taper::winograd_convolution")
    return theirs(
        convolve(ours(x), pack(ours(weight), side=side), plain, scale=None, padding=[padding], side=side)
    )


def draw_values(kind, shape):
    """The last three kinds line up with a filter of their own kind, which rounds the most."""
    squares = (-1.0) ** (torch.arange(shape[2])[:, None] + torch.arange(shape[3]))
    return {
        "normal": lambda: torch.randn(shape),
        "rectified": lambda: torch.randn(shape).relu(),
        "heavy tails": lambda: torch.randn(shape) ** 5,
        "positive": lambda: torch.rand(shape) + 1,
        "checkered": lambda: (torch.rand(shape) + 1) * squares,
        "constant": lambda: torch.rand(shape[0], 1, 1, 1).add(0.5).expand(shape).clone(),
    }[kind]()


def draw_contrast(chance, height, width):
    """A factor for each pixel."""
    ratio = 10 ** chance.choice([0, 0.5, 1, 1.5, 2, 4, 9])
    return chance.choice(
        [
            ratio ** (torch.rand(height, width) < 0.05).float(),
            ratio ** (torch.rand(height, 1) < 0.3).float(),
            ratio ** (torch.arange(width) > chance.randrange(width)).float(),
            ratio ** torch.rand(height, width),
            (torch.rand(height, width) < 0.3).float(),
        ]
    ) * 10.0 ** chance.choice([0, 0, 0, -25, -15, 12, 20])


@pytest.mark.parametrize("side", [2, 4])
@pytest.mark.parametrize("kind", ["normal", "rectified", "heavy tails", "positive", "checkered", "constant"])
def test_the_error_is_bounded_by_the_window_and_the_filter(kind, side):
    for seed in range(40):
        chance = random.Random(seed)
        torch.manual_seed(seed)
        # Longer sums of equal terms pass the bound in the plain method too.
        channels = chance.choice([9, 20, 32, 64] + ([] if kind == "constant" else [128, 515]))
        height, width = chance.randint(3, 14), chance.choice([3, 7, 13, 70])
        padding = chance.randrange(3)
        x = draw_values(kind, (2, channels, height, width)) * draw_contrast(chance, height, width)
        weight = draw_values(kind, (chance.choice([5, 19]), channels, 3, 3))
        error = winograd(x, weight, side, padding) - F.conv2d(x.double(), weight.double(), padding=padding)
        windows = F.conv2d(x.double().square().sum(1, True), torch.ones(1, 1, 3, 3).double(), padding=padding)
        bound = 1e-5 * windows.sqrt() * weight.double().flatten(1).norm(dim=1)[:, None, None]
        assert (error.abs() <= bound).all(), f"seed {seed}: {(error.abs() / bound).nan_to_num().max()}"


@pytest.mark.parametrize("side", [2, 4])
@pytest.mark.parametrize("channels", [64, 512])
def test_ordinary_activations_keep_the_fast_method(channels, side):
    x, weight = torch.randn(2, channels, 14, 14).relu(), torch.randn(8, channels, 3, 3)
    x[1] = 0
    assert winograd(x, weight, side, plain_weight=weight * math.nan).isfinite().all()


@pytest.mark.parametrize("side", [2, 4])
@pytest.mark.parametrize("where", [(0, 3, 5, 6), (0, 3, slice(0, None, 2)), (0, slice(None), 5, 6)])
@pytest.mark.parametrize("size", [1e5, 1e30])
def test_an_outlier_under_a_tap_of_zero_leaves_no_trace(size, where, side):
    x, weight = torch.randn(1, 48, 12, 12), torch.zeros(4, 48, 3, 3)
    x[where], weight[:, :, 0, 1] = size, torch.rand(4, 48)
    same(winograd(x, weight, side), F.conv2d(x.double(), weight.double(), padding=1).float(), 1e-5, 1e-4)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("finish", [torch.relu, torch.tanh])
def test_the_plain_method_applies_the_norm_and_the_epilogue(finish, layout):
    block = nn.Sequential(nn.Conv2d(40, 40, 3, padding=1), nn.BatchNorm2d(40)).to(memory_format=layout)
    block(torch.randn(2, 40, 8, 8) * 3)
    model, x = Net(lambda self, x: finish(self.block(x) + x), block=block).eval(), torch.randn(2, 40, 21, 21)
    x[0, 1:] = 0  # Which leaves each window a few values.
    x[1, 7, 3, 3], x[1, 2, 15, 9] = math.nan, -math.inf
    check(model, x)


def test_an_infinite_weight_gives_infinities():
    x, weight = torch.rand(1, 32, 8, 8) + 1, torch.randn(4, 32, 3, 3)
    weight[2, 5, 1, 1] = math.inf
    same(winograd(x, weight, 4), F.conv2d(x, weight, padding=1), atol=1e-3)


def test_a_window_of_zeros_sums_to_zero():
    mask = torch.ones(1, 32, 12, 12)
    mask[..., 1:7, 1:7] = 0
    check(Net(lambda self, x: F.conv2d(x, self.k, padding=1) == 0, k=torch.ones(32, 32, 3, 3)), mask)


def test_a_huge_pixel_reaches_only_its_own_windows():
    x = torch.randn(1, 32, 12, 12)
    x[0, 0, 5, 5] = -1e9
    check(nn.Conv2d(32, 32, 3, padding=1), x, rtol=1e-3, atol=1e-3)


def test_a_filter_of_subnormal_weights_is_kept():
    layer, x = nn.Linear(8, 2, bias=False), torch.full((7, 8), 1e37)
    layer.weight.data[0] = 1e-39
    same(call(load(layer, x), x)[:, 0], layer(x)[:, 0])
