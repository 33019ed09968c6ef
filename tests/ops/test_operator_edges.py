"""Operators at the edges of their domains: limits in 16 bits, norms of too little, and narrow reductions."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import taper
from trial import check_gradient, large_quotients, load, ours, python, same, theirs

pytestmark = pytest.mark.usefixtures("scratch")

# Each takes ATen's operators, values around a limit, and the limit.
AT_A_LIMIT = {
    "hardtanh": lambda aten, x, limit: aten.hardtanh(x, -limit, limit),
    "clamp": lambda aten, x, limit: aten.clamp(x, -limit, limit),
    "threshold": lambda aten, x, limit: aten.threshold(x, limit, 5),
    "hardshrink": lambda aten, x, limit: aten.hardshrink(x, limit),
    "softshrink": lambda aten, x, limit: aten.softshrink(x, limit),
    "softplus": lambda aten, x, limit: aten.softplus(x, 1, limit),
    "logit": lambda aten, x, limit: aten.logit(x / 2, limit / 2),
    "logit near 1": lambda aten, x, limit: aten.logit(1 - x / 2, limit / 2),
    "fmod": lambda aten, x, limit: aten.fmod(x, limit),
    "remainder": lambda aten, x, limit: aten.remainder(x, limit),
    "floor_divide": lambda aten, x, limit: aten.floor_divide(x.detach(), limit),
    "le": lambda aten, x, limit: aten.le(x, limit),
    "isin": lambda aten, x, limit: aten.isin(limit, x.detach()),
    "isin a few": lambda aten, x, limit: aten.isin(limit, x.detach()[:9]),
    "bucketize": lambda aten, x, limit: aten.bucketize(limit, x.detach().sort()[0]),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("name", AT_A_LIMIT)
def test_a_limit_is_rounded_as_in_pytorch(name, dtype):
    for limit in (0.1, 0.3, 0.7, 0.9):
        middle = torch.tensor([limit], dtype=dtype)
        near = torch.cat([middle, middle.nextafter(middle * 2), middle.nextafter(middle * 0)])
        x = torch.cat([near, -near]).repeat(32)
        mine, other = ours(x).requires_grad_(), x.requires_grad_()
        got = AT_A_LIMIT[name](taper.ops.aten, mine, limit)
        right = AT_A_LIMIT[name](torch.ops.aten, other, limit)
        same(theirs(got), right, rtol=0.03)
        if right.requires_grad:
            got.sum().backward(), right.sum().backward()
            same(theirs(mine.grad), other.grad, rtol=0.03)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_floor_division_of_large_quotients(dtype):
    a, b = large_quotients(dtype)
    assert torch.equal(theirs(ours(a) // ours(b)), a // b)


def test_a_limit_is_rounded_so_in_a_compiled_gradient():
    x = torch.tensor([0.7, 0.3]).bfloat16()
    check_gradient(lambda x: F.hardtanh(x, -0.7, 0.7) + F.threshold(x, 0.3, 5) + x % 0.7, x)


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize(
    ("norm", "example", "single"),
    [
        (nn.BatchNorm1d(3), (4, 3), (1, 3)),
        (nn.InstanceNorm1d(3, track_running_stats=True), (2, 3, 4), (2, 3, 1)),
    ],
)
def test_one_value_for_each_channel_does_not_ruin_the_statistics(norm, example, single, optimize):
    varying = [d for d in range(len(example)) if example[d] != single[d]]
    program = load(norm, torch.randn(example), vary=[varying], optimize=optimize).train()
    with pytest.raises(taper.Error, match="more than one value for each channel"):
        program(torch.randn(single))
    state = program.state_dict()
    assert (state["running_mean"].tolist(), state["running_var"].tolist()) == ([0, 0, 0], [1, 1, 1])
    assert program(torch.randn(example)).isfinite().all()


def test_one_value_is_refused_without_running_statistics_too():
    program = load(nn.BatchNorm1d(3, track_running_stats=False), torch.randn(4, 3), vary=[[0]])
    with pytest.raises(taper.Error, match="more than one value for each channel"):
        program(torch.randn(1, 3))


def test_cosine_similarity_of_vectors_shorter_than_eps():
    x, y = torch.randn(2, 5, 7) * torch.tensor([[0.0], [1e-4], [1e-2], [1.0], [1e3]])
    mine, other = ours(x).requires_grad_(), x.requires_grad_()
    got = taper.nn.functional.cosine_similarity(mine, ours(y), eps=0.1)
    right = F.cosine_similarity(other, y, eps=0.1)
    same(theirs(got), right)
    got.sum().backward(), right.sum().backward()
    same(theirs(mine.grad), other.grad)


def test_a_constant_row_is_normalized_to_zero():
    x = torch.tensor([[12345.678], [-3.3e7], [0.1]]).expand(3, 777).contiguous()
    same(theirs(taper.ops.aten.layer_norm(ours(x), [777])), F.layer_norm(x, [777]))


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int16, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(150_001,), (3, 9000), (700, 257), (2, 5000, 3)])
def test_narrow_reductions_across_their_blocks(shape, dtype):
    x = (torch.randn(shape) * 9).abs().to(dtype)
    if dtype.is_floating_point:
        x.view(-1)[-9] = math.nan
    names = ["sum", "amax", "amin", "any", "all", "count_nonzero"]
    for name in names + ([] if dtype == torch.bool else ["argmax", "argmin"]):
        for dim in range(len(shape)):
            for view in (lambda t: t, lambda t: t.transpose(0, -1), lambda t: t[..., ::2]):
                got = getattr(view(ours(x)), name)(dim)
                same(theirs(got), getattr(view(x), name)(dim), rtol=0.01)


def test_narrow_reductions_take_no_copy():
    done = python(
        "-c",
        """import taper
peak = lambda: int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])
tensors = [taper.ones(2000, 10_000, dtype=dtype) for dtype in (taper.uint8, taper.bool, taper.bfloat16)]
before = peak()
for x in tensors:
    x.amax(), x.amin(0), x.argmax(), x.argmin(0), x.max(1), x.sum(), x.sum(0), x.prod(1)
tensors[0].any(), tensors[0].all(), tensors[1].all(), tensors[1].count_nonzero(), tensors[2].mean()
print((peak() - before) / 1024)""",
    )
    assert float(done.stdout) < 10, done.stderr
