"""The kernels that cut their work into blocks, on drawn shapes, beside PyTorch and on several threads."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import taper
from taper import _C
from trial import Net, call, load, ours, same, theirs

pytestmark = pytest.mark.usefixtures("scratch")


def on_any_threads(compute, *arguments, **options):
    """The result on one thread, which every other number of threads must give bit for bit."""
    before, results = taper.get_num_threads(), []
    try:
        for count in (1, 3, 16):
            taper.set_num_threads(count)
            results.append(theirs(compute(*arguments, **options)))
    finally:
        taper.set_num_threads(before)
    for other in results[1:]:
        same(other, results[0], 0, 0)
    return results[0]


def operators_of(program):
    return [name.split("::")[1] for name in _C._operators_run(program)]


def draw_mask(chance, batch, heads, queries, keys):
    distance = torch.arange(keys) - torch.arange(queries)[:, None] - chance.randrange(keys)
    masks = [
        lambda: None,
        lambda: torch.randn(heads, queries, keys),
        lambda: torch.randn(keys, queries).T,
        lambda: torch.randn(batch, 1, 1, keys),
        lambda: torch.rand(batch, 1, queries, keys) < 0.7,
        lambda: torch.arange(keys) < torch.randint(keys + 1, (batch, 1, 1, 1)),
        lambda: distance.abs() < chance.choice([2, 40, 200]),
        lambda: torch.zeros(queries, keys).masked_fill(distance > 0, torch.finfo(torch.float32).min),
        lambda: torch.randn(queries, keys).masked_fill(distance < -20, -math.inf),
    ]
    return chance.choice(masks)()


@pytest.mark.parametrize("queries", [1, 2, 3, 17, 49, 64, 131, 400])
def test_attention(queries):
    for seed in range(30):
        chance = random.Random(f"{queries} {seed}")
        torch.manual_seed(seed)
        batch, key_heads, group = chance.randint(1, 2), chance.randint(1, 2), chance.choice([1, 3])
        keys, features = chance.choice([1, 5, 16, 50, 129, 300, 521]), chance.choice([7, 32, 64, 80])
        q = torch.randn(batch, queries, key_heads * group, features).transpose(1, 2)
        k = torch.randn(batch, keys, key_heads, features).transpose(1, 2)
        v = torch.randn(batch, keys, key_heads, chance.choice([5, 16, 64, 144])).transpose(1, 2)
        mask = draw_mask(chance, batch, key_heads * group, queries, keys)
        options = dict(
            is_causal=mask is None and seed % 2 == 0, scale=chance.choice([None, -0.1]), enable_gqa=True
        )
        given = [None if x is None else ours(x) for x in (q, k, v, mask)]
        got = on_any_threads(taper.nn.functional.scaled_dot_product_attention, *given, **options)
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            same(got, F.scaled_dot_product_attention(q, k, v, mask, **options))


@pytest.mark.parametrize("queries", [1, 70])
@pytest.mark.parametrize("cap", [1.0, 5.0])
def test_capped_scores_are_fused(queries, cap):
    def attend(q, k, v, bias):
        return (torch.tanh(q @ k.mT * 0.3 / cap) * cap + bias).softmax(-1) @ v

    inputs = [torch.randn(2, 3, rows, 32) for rows in (queries, 150, 150)] + [torch.randn(queries, 150)]
    program = load(attend, *inputs)
    same(call(program, *inputs), attend(*inputs))
    assert operators_of(program) == ["attention"]
    mine, other = ours(inputs[0]).requires_grad_(), inputs[0].clone().requires_grad_()
    program(mine, *map(ours, inputs[1:])).square().sum().backward()
    attend(other, *inputs[1:]).square().sum().backward()
    same(theirs(mine.grad), other.grad)


@pytest.mark.parametrize("dims", [1, 2, 3])
def test_depthwise_convolution(dims):
    for seed in range(60):
        chance = random.Random(seed)
        torch.manual_seed(seed)
        channels, taps = chance.choice([3, 16, 72, 128]), chance.choice([2, 3, 3, 5, 7, 9][: 8 - 2 * dims])
        stride, dilation = chance.choice([1, 1, 2, 3]), chance.choice([1, 1, 1, 2])
        padding = chance.choice([0, taps // 2, taps // 2, taps + 1])
        least = max(dilation * (taps - 1) + 1 - 2 * padding, 1)
        x = torch.randn(2, *(least + chance.randrange(36 // dims) for _ in range(dims)), channels).movedim(
            -1, 1
        )
        weight, bias = torch.randn(channels, 1, *[taps] * dims), torch.randn(channels)
        name, options = f"conv{dims}d", (stride, padding, dilation, channels)
        convolve, given = getattr(taper.nn.functional, name), [ours(t) for t in (x, weight, bias)]
        got = on_any_threads(convolve, *given, *options)
        same(got, getattr(F, name)(x, weight, bias, *options), atol=1e-4)


@pytest.mark.parametrize("groups", [1, 64])
@pytest.mark.parametrize("size", [(4, 0), (0, 4)])
def test_an_empty_image_with_padding_gives_the_bias(size, groups):
    bias = torch.randn(64)
    given = [ours(t) for t in (torch.ones(1, 64, *size), torch.ones(64, 64 // groups, 1, 1), bias)]
    got = theirs(taper.nn.functional.conv2d(*given, padding=1, groups=groups))
    same(got, bias[:, None, None].expand(1, 64, size[0] + 2, size[1] + 2))


@pytest.mark.parametrize("dims", [1, 2, 3])
def test_narrow_groups(dims):
    for seed in range(40):
        chance = random.Random(f"{dims} {seed}")
        torch.manual_seed(seed)
        size, groups, taps = (
            chance.choice([2, 4, 8]),
            chance.choice([2, 3, 9, 21]),
            chance.choice([1, 2, 3, 3, 3, 5]),
        )
        options = (
            chance.choice([1, 1, 2]),
            chance.randint(0, taps // 2 + 1),
            chance.choice([1, 1, 1, 2]),
            groups,
        )
        x = torch.randn(2, size * groups, *[9] * (dims - 1), chance.choice([9, 14, 16, 31]))
        x[0, chance.randrange(size * groups), ..., 4] = math.nan  # It must stay in its group.
        weight, bias = torch.randn(size * groups, size, *[taps] * dims), torch.randn(size * groups)
        name = f"conv{dims}d"
        result = on_any_threads(getattr(taper, name), *map(ours, (x, weight, bias)), *options)
        same(result, getattr(torch, name)(x, weight, bias, *options), atol=1e-4)


def inverted_residual(inputs, expanded, taps, stride):
    depthwise = nn.Conv2d(expanded, expanded, taps, stride, taps // 2, groups=expanded)
    return nn.Sequential(nn.Conv2d(inputs, expanded, 1), nn.SiLU(), depthwise, nn.Hardswish())


NETWORKS = {
    "a narrow expansion": (lambda: inverted_residual(16, 72, 3, 2), (2, 16, 45, 37)),
    "a paired expansion": (lambda: inverted_residual(112, 200, 5, 1), (1, 112, 14, 9)),
    "a paired convolution": (lambda: nn.Conv2d(21, 150, 3, 2, 1), (2, 21, 19, 23)),
    "paired groups": (lambda: nn.Conv2d(96, 200, 3, 2, 1, groups=2), (1, 96, 12, 12)),
    "narrow groups": (
        lambda: nn.Sequential(nn.Conv2d(72, 72, 3, 1, 1, groups=18), nn.SiLU()),
        (1, 72, 30, 15),
    ),
    "a stem": (lambda: nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), nn.Hardswish()), (2, 3, 67, 50)),
    "Winograd's method": (lambda: nn.Sequential(nn.Conv2d(64, 130, 3, 1, 1), nn.GELU()), (1, 64, 28, 30)),
    "a wide dilation": (lambda: nn.Sequential(nn.Conv2d(64, 70, 3, 1, 12, 12), nn.Tanh()), (2, 64, 14, 9)),
    "taps that are never inside": (lambda: nn.Conv2d(64, 70, 3, 2, 24, 24), (1, 64, 14, 14)),
    "a recurrent layer": (lambda: Net(lambda self, x: self.cell(x)[0], cell=nn.LSTM(24, 300)), (5, 3, 24)),
    "a mean of many values": (lambda: Net(lambda x: x.mean(0)), (70000, 20)),
    "a transformer": (lambda: nn.TransformerEncoderLayer(192, 3, 400, batch_first=True), (2, 75, 192)),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_gives_one_result_on_any_number_of_threads(name):
    torch.manual_seed(0)
    module, x = NETWORKS[name][0]().eval(), torch.randn(NETWORKS[name][1])
    program = load(module, x)
    same(on_any_threads(program, ours(x)), module(x))


@pytest.mark.parametrize(
    "resample",
    [
        lambda x: F.interpolate(x, scale_factor=2.0),
        lambda x: F.interpolate(x, (13, 20), mode="bilinear"),
        lambda x: F.interpolate(x, (5, 20), mode="bicubic"),
        lambda x: F.max_pool2d(x, 3, 2, 1),
        lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
    ],
)
def test_resampling_writes_into_a_concatenation(resample):
    def join(self, x):
        y = resample(self.first(x))
        return self.last(torch.cat([y, self.side(y)], 1))

    parts = dict(first=nn.Conv2d(4, 84, 1), side=nn.Conv2d(84, 20, 1), last=nn.Conv2d(104, 3, 1))
    module, x = Net(join, **parts), torch.randn(2, 4, 9, 11)
    x[1, 0, 4, 4] = math.nan
    same(call(load(module, x), x), module(x))


@pytest.mark.parametrize(
    ("amounts", "value", "stays"),
    [
        ((1, 1, 2, 2), 0, False),
        ((0, 0), 0, False),
        ((0, 1, 0, 1), 0, True),
        ((1, 1), 2, True),
        ((-1, -1), 0, True),
    ],
)
def test_even_padding_moves_into_the_convolution(amounts, value, stays):
    module = Net(
        lambda self, x: self.conv(F.pad(x, amounts, value=value)), conv=nn.Conv2d(3, 5, 3, 2, (0, 1))
    )
    x = torch.randn(2, 3, 9, 12)
    program = load(module, x)
    same(call(program, x), module(x))
    assert ("constant_pad_nd" in operators_of(program)) == stays


@pytest.mark.parametrize("find", [torch.max, torch.min])
def test_extremes_without_their_indices_need_no_search(find):
    x = torch.randn(3, 4, 50)
    x[0, 1, 2] = math.nan
    program = load(lambda x: find(x, 1).values, x)
    same(call(program, x), find(x, 1).values)
    assert not any(name.startswith("arg") for name in operators_of(program))


def test_a_balanced_weight_is_given_back_bit_for_bit():
    layer, x = nn.Linear(200, 170), torch.randn(5, 200)
    factors = torch.tensor([0.0, -0.0, 1e-30, 1e-12, 1e9, 1e30, math.inf])
    layer.weight.data[: len(factors)] *= factors[:, None]
    layer.weight.data[9, :3] = torch.tensor([1.2e-38, -0.0, 3e4])
    load(layer, x).save("m.taper")
    for program in (load(layer, x), taper.load("m.taper")):
        assert torch.equal(
            theirs(program.state_dict()["weight"]).view(torch.int32), layer.weight.view(torch.int32)
        )


def rounded_like_the_kernels(module):
    """Each layer but a depthwise one rounds its weight and its input to bfloat16."""
    for layer in module.modules():
        if isinstance(layer, nn.Linear) or (
            isinstance(layer, nn.Conv2d) and layer.in_channels > layer.groups
        ):
            layer.weight.data = layer.weight.data.bfloat16().float()
            layer.register_forward_pre_hook(lambda _, inputs: inputs[0].bfloat16().float())
    return module


ROUNDED_NETWORKS = {
    "linear layers": (lambda: nn.Sequential(nn.Linear(40, 130), nn.GELU(), nn.Linear(130, 70)), (67, 40)),
    "an odd width": (lambda: nn.Sequential(nn.Linear(40, 131), nn.ReLU(), nn.Linear(131, 7)), (9, 40)),
    "one row": (lambda: nn.Sequential(nn.Linear(1200, 600), nn.ReLU(), nn.Linear(600, 8)), (1, 1200)),
    "a stem": (
        lambda: nn.Sequential(nn.Conv2d(3, 20, 7, 2, 3), nn.ReLU(), nn.Conv2d(20, 9, 3, 2)),
        (2, 3, 30, 27),
    ),
    "groups": (
        lambda: nn.Sequential(
            nn.Conv2d(8, 30, 1, groups=2), nn.Conv2d(30, 36, 3, 2, 1, groups=3), nn.Conv2d(36, 5, 1)
        ),
        (1, 8, 9, 8),
    ),
    "an expansion": (lambda: inverted_residual(25, 72, 3, 2), (2, 25, 21, 17)),
}


@pytest.mark.parametrize("name", ROUNDED_NETWORKS)
def test_bfloat16_rounds_no_more_than_the_operands_of_matmuls(name):
    torch.manual_seed(0)
    module, x = ROUNDED_NETWORKS[name][0]().eval(), torch.randn(ROUNDED_NETWORKS[name][1])
    program = load(module, x, precision="bfloat16")
    result, exact = on_any_threads(lambda: program(ours(x)).float()), module(x)
    expected = rounded_like_the_kernels(module)(x).bfloat16().float()
    assert (result - exact).norm() < 1.2 * (expected - exact).norm()


def test_a_mask_that_is_written_between_the_scores_and_the_softmax_is_fused():
    def attend(q, k, v):
        scores = q @ k.mT
        mask = q.new_zeros(5, 5)
        mask[:2, 3:] = -100
        return (scores + mask).softmax(-1) @ v

    q, k, v = torch.randn(3, 2, 3, 5, 16)
    program = load(attend, q, k, v)
    same(call(program, q, k, v), attend(q, k, v))
    assert "attention" in operators_of(program)


def test_keys_that_are_written_after_the_scores_are_read_before_that():
    def attend(q, k, v):
        k = k * 2
        scores = q @ k.mT
        k[:, :, 1:3].fill_(0)
        return scores.softmax(-1) @ v + k

    q, k, v = torch.randn(3, 2, 3, 5, 16)
    same(call(load(attend, q, k, v), q, k, v), attend(q, k, v))


@pytest.mark.parametrize(
    ("key_batch", "is_fused"), [((2, 3, 4), True), ((2, 3, 1), True), ((1, 3, 4), False)]
)
def test_attention_over_windows(key_batch, is_fused):
    q, (k, v), bias = torch.randn(2, 3, 4, 6, 16), torch.randn(2, *key_batch, 9, 16), torch.randn(4, 6, 9)
    program = load(F.scaled_dot_product_attention, q, k, v, bias)
    same(call(program, q, k, v, bias), F.scaled_dot_product_attention(q, k, v, bias))
    assert ("attention" in operators_of(program)) == is_fused


def test_padding_by_nothing_is_no_copy_unless_that_shows():
    x = torch.randn(2, 5, 6, 3)
    program = load(lambda x: F.pad(x.mT, (0, 0, 0, 0)).reshape(2, -1).sin(), x)
    same(call(program, x), x.mT.reshape(2, -1).sin())
    assert "constant_pad_nd" not in operators_of(program)
    given = ours(x)
    load(lambda x: F.pad(x, (0, 0)), x)(given).zero_()
    same(theirs(given), x)


def test_copies_of_short_runs():
    for seed in range(200):
        chance = random.Random(seed)
        shape = [chance.choice([1, 2, 3, 40]) for _ in range(3)] + [chance.choice([2, 8, 17, 100])]
        x, order = torch.randn(shape), [*chance.sample(range(3), 3), 3]
        same(on_any_threads(ours(x).permute(order)[..., 1:].contiguous), x.permute(order)[..., 1:], 0, 0)


def test_repeated_heads_are_not_copied_where_sizes_vary():
    def attend(q, k, v):
        k, v = (t[:, :, None, :, :].expand(-1, 2, 3, -1, 16).flatten(1, 2) for t in (k, v))
        return F.scaled_dot_product_attention(q, k, v)

    def inputs(batch, length):
        return torch.randn(batch, 6, length, 16), *torch.randn(2, batch, 2, length, 16)

    program, others = load(attend, *inputs(2, 5), vary=[(0, 2)] * 3), inputs(3, 9)
    same(call(program, *others), attend(*others))
    assert operators_of(program) == ["attention"]
