"""The optimizer keeps what a graph means: its precision marks, aliasing, sizes, roundings and gradients."""

import itertools
import math

import pytest
import torch
from torch import nn, randn, tensor
from torch.nn import functional as F

import taper
from oracle import is_compiled
from taper import _C
from trial import Net, call, check, check_gradient, float32_block, load, ours, same, theirs

pytestmark = pytest.mark.usefixtures("scratch")

# Adding and then subtracting it rounds a float32 to a whole number.
ROUNDER = 12582912.0


def plan_of(program):
    return [name.split("::")[1] for name in _C._operators_run(program)]


def in_float32(function, *arguments):
    with float32_block():
        return function(*arguments)


@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: in_float32(self.layer, x).view(2, 2, 4),
        lambda self, x: (self.layer(x) * 0).float() + in_float32(self.layer, x).sin(),
        lambda self, x: in_float32(lambda: (x * 2).addmm_(x, self.layer.weight)),
        lambda self, x: torch.addmv(x[0], x, self.layer.bias),
        lambda self, x: torch.cdist(x.repeat(8, 1), self.layer.weight.repeat(8, 1)),
    ],
    ids=["view", "repeated outside", "in place", "never cast", "cast to float32"],
)
def test_a_float32_product_is_not_rounded(function):
    model, x = Net(function, layer=nn.Linear(4, 4)), randn(4, 4)
    same(call(load(model, x, precision="bfloat16"), x), model(x))


def test_attention_scores_from_a_float32_block():
    """Only a CPU with bfloat16 products could round them."""

    def function(q, k, v):
        return in_float32(torch.matmul, q, k.mT).softmax(-1) @ v

    inputs = randn(1, 17, 16), randn(1, 4, 16) + 300, randn(1, 4, 16)
    with torch.autocast("cpu"):
        right = function(*inputs)
    same(call(load(function, *inputs, precision="bfloat16"), *inputs), right, atol=0.05)


@pytest.mark.parametrize(
    "gelu",
    [
        lambda x: x * torch.erfc(-x / math.sqrt(2)) / 2,
        lambda x: x * torch.sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)),
    ],
    ids=["erfc", "sigmoid"],
)
def test_a_gelu_spelled_without_cancellation_keeps_its_tail(gelu):
    def function(x):
        return (-gelu(x)).log()

    x = torch.linspace(-9, -1, 33)
    same(call(load(function, x), x), function(x))


def test_merged_reshapes_do_not_alias_the_input():
    x = torch.arange(6.0).view(2, 3)
    for function in (lambda x: x.t().reshape(-1).view(3, 2), lambda x: x.t().reshape(-1).view(3, 2)[1:]):
        given = ours(x)
        result = load(function, x)(given)
        given.zero_()
        same(theirs(result), function(x))


@pytest.mark.parametrize(
    "views",
    [
        lambda y: (y, y.mT.reshape(-1).view(y.mT.shape)),
        lambda y: (y[0], y.flatten()),
        lambda y: (y[0], y.movedim(1, -1).flatten()),
        lambda y: (y[0], y.mT),
    ],
)
def test_results_share_memory_as_in_eager(views):
    model, x = Net(lambda self, x: views(self.layer(x)), layer=nn.Conv2d(2, 3, 1)), randn(2, 2, 4, 5)
    actual, expected = load(model, x)(ours(x)), model(x)
    for results in (actual, expected):
        results[0].detach().zero_()
    same(theirs(actual[1]), expected[1])


@pytest.mark.parametrize("written", [0, 1])
@pytest.mark.parametrize(
    "pair",
    [
        lambda x: ((y := x * 3), y[1:]),
        lambda x: (x.t(), x[1:]),
        lambda x: (x * 3,) * 2,
        lambda x: ((y := x * 3)[:2], y[1:]),
        lambda x: ((y := x * 3)[0], y[:, 1]),
        lambda x: ((y := x * 3)[:1], y[2:]),
    ],
)
def test_a_write_to_one_result_reaches_the_gradient_of_another(pair, written):
    x = randn(3, 2)
    mine, other = ours(x).requires_grad_(), x.clone().requires_grad_()
    for results in (load(pair, x)(mine.clone()), pair(other.clone())):
        results[written].mul_(2)
        results[1 - written].sum().backward()
    assert is_compiled()
    same(theirs(mine.grad), other.grad)


@pytest.mark.parametrize(
    "other_view",
    [
        lambda y: y[1].expand(4, 2),
        lambda y: y[1:].flatten().unfold(0, 3, 1),
        lambda y: torch.view_as_complex(y[1:]),
    ],
)
def test_a_write_to_a_result_reaches_one_that_repeats_or_pairs_its_elements(other_view):
    def pair(x):
        y = x * 3
        return y[:2], other_view(y)

    x = randn(3, 2)
    mine, other = ours(x).requires_grad_(), x.clone().requires_grad_()
    for first, second in (load(pair, x)(mine), pair(other)):
        first.mul_(2)
        (first.sum() + second.abs().square().sum()).backward()
    assert is_compiled()
    same(theirs(mine.grad), other.grad)


def test_two_calls_of_a_custom_operator_both_run():
    def define(library):
        counter = itertools.count()
        name, schema = "tests::add_count", "(Tensor x) -> Tensor"
        add_count = library.library.custom_op(name, mutates_args=(), schema=schema)(
            lambda x: x + next(counter)
        )
        add_count.register_fake(library.empty_like)
        return add_count

    add_count, x = define(torch), torch.zeros(2)
    define(taper)
    same(call(load(lambda x: add_count(x) - add_count(x), x), x), x - 1)


def regrouped_attention(*inputs):
    q, k, v = (t.flatten(0, 1).unflatten(0, (-1, 2)) for t in inputs)
    return (q @ k.mT).softmax(-1) @ v


def swapped(t):
    return t.flatten(0, 1).unflatten(0, (t.shape[1], t.shape[0]))


def test_sizes_that_agree_only_in_the_example():
    def make(n):
        return [randn(2, n, 3, 4) for _ in range(3)]

    inputs = make(3)
    same(call(load(regrouped_attention, *make(2), vary=[[1]] * 3), *inputs), regrouped_attention(*inputs))


def rotate_regrouped(x, cos, sin):
    pairs = torch.stack([-x[..., 1::2], x[..., ::2]], -1)
    return swapped(x) * swapped(cos) + swapped(pairs).flatten(-2) * swapped(sin)


def attend_across(q, k, v):
    """The scores' rows are dealt out anew among the batch."""
    q, k, v = q[:, :, 0], k[0, :, 0], v[0, :, 0]
    scores = q @ k.mT.expand(q.shape[0], -1, -1)
    return swapped(scores).softmax(-1) @ v.expand(q.shape[1], -1, -1)


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, v: (swapped(q) @ swapped(k).mT).softmax(-1) @ swapped(v),
        lambda q, k, v: swapped((q @ k.mT).softmax(-1)) @ swapped(v),
        rotate_regrouped,
        attend_across,
    ],
)
def test_two_sizes_that_vary_are_not_confused(function):
    program = load(function, *[randn(3, 3, 3, 4) for _ in range(3)], vary=[[0, 1]] * 3)
    inputs = [randn(2, 5, 3, 4) for _ in range(3)]
    same(call(program, *inputs), function(*inputs))


@pytest.mark.parametrize("decompose", [False, True])
def test_attention_is_still_found_where_sizes_vary(decompose):
    def function(x, mask):
        q, k, v = (t.view(*x.shape[:2], -1, 4).transpose(1, 2) for t in x.chunk(3, -1))
        spelled = (q @ k.mT / 2 + mask[:, None, None]).softmax(-1) @ v
        return F.scaled_dot_product_attention(spelled, k, v)

    sizes = dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
    exported = torch.export.export(
        Net(function), (randn(2, 2, 24), randn(2, 2)), dynamic_shapes=((sizes, sizes),)
    )
    torch.export.save(exported.run_decompositions() if decompose else exported, "m.pt2")
    program, inputs = taper.load("m.pt2"), (randn(3, 5, 24), randn(3, 5))
    assert plan_of(program).count("attention") == 2
    same(call(program, *inputs), function(*inputs))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * (x.sigmoid() + (-2 * (x - 12) ** 2).exp()),
        lambda x: x * (x + 4096 - 4096).sigmoid(),
        lambda x: x * x.clamp(-30, 1e38).sigmoid(),
        lambda x: x * 1e-45 * x.sigmoid() * 1e38,
    ],
)
def test_a_function_that_is_nearly_silu(function):
    check(function, torch.linspace(-40, 40, 801), rtol=2e-6, atol=0)


@pytest.mark.parametrize("gate", [lambda x: (x + 3).clamp(0, 6) / 6, F.hardsigmoid])
def test_a_spelled_hardswish_keeps_its_gradient_at_the_corners(gate):
    check_gradient(lambda x: x * gate(x), tensor([-3.0, 3.0]))


@pytest.mark.parametrize(
    "scores",
    [
        lambda q, k: (q / 16) @ k.mT,
        lambda q, k: q @ (k.mT * 0.0625),
        lambda q, k: (q * 1e-19) @ (k * 1e-19).mT * 1e-30 * 1e-30 * 1e30 * 1e30,
    ],
)
def test_scales_stay_on_their_side_of_the_scores(scores):
    keys = torch.full((1, 2, 4), 1e19) * tensor([[1.0], [0.9]])
    check(lambda q, k, v: scores(q, k).softmax(-1) @ v, torch.full((1, 2, 4), 1e19), keys, randn(1, 2, 4))


def test_a_position_bias_and_a_mask_are_one_bias():
    def function(self, q, k, v, mask):
        positions = torch.arange(q.shape[-2])
        bias = self.table((positions - positions[:, None]).abs().clamp(max=3)).permute(2, 0, 1)
        return (q @ k.mT + bias + mask).softmax(-1) @ v

    model = Net(function, table=nn.Embedding(4, 2))
    program = load(model, *randn(3, 2, 5, 4), randn(5), vary=[[1], [1], [1], [0]])
    inputs = (*randn(3, 2, 7, 4), (randn(7) > 0.5) * -1e9)
    assert "attention" in plan_of(program)
    same(call(program, *inputs), model(*inputs))


def test_two_large_biases_round_the_scores():
    large = torch.full((3,), ROUNDER)
    inputs = (*randn(3, 1, 3, 4), large, -large)
    check(lambda q, k, v, up, down: (q @ k.mT + up + down).softmax(-1) @ v, *inputs)


@pytest.mark.parametrize(
    "is_hidden", [lambda s: s.isneginf().sum(-1, True) == 2, lambda s: (s < -3.1e38).all(-1, True)]
)
def test_a_guard_that_is_nearly_that_of_a_safe_softmax(is_hidden):
    def function(q, k, v, bias):
        scores = q @ k.mT + bias
        return scores.softmax(-1).masked_fill(is_hidden(scores), 0) @ v

    bias = tensor([[0, -math.inf, -math.inf], [-3.2e38] * 3, [0.0] * 3])
    check(function, *randn(3, 1, 3, 4), bias)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(
    "follow",
    [
        lambda y: y + ROUNDER + -ROUNDER,
        lambda y: (y + ROUNDER) * 0.3 - ROUNDER * 0.3,
        lambda y: F.batch_norm(y, torch.full((30,), -ROUNDER), torch.ones(30), eps=1e-30) - ROUNDER,
    ],
)
def test_rounding_by_a_large_shift(follow, bias):
    check(Net(lambda self, x: follow(self.layer(x)), layer=nn.Linear(4, 30, bias)), randn(2, 4) * 5)


def test_rounding_by_a_shift_in_16_bits():
    model = Net(lambda self, x: self.layer(x) + 384 - 384, layer=nn.Linear(4, 30).bfloat16())
    check(model, randn(2, 4).bfloat16() * 5)


@pytest.mark.parametrize(
    ("x", "weight", "scale"), [(-100, 123, 100), (100, -100, 1e-10), (-66, 100, 1e10), (100, 0, 1e10)]
)
def test_a_scale_that_would_overflow_or_underflow_in_the_weight(x, weight, scale):
    """`x` and `weight` are binary exponents, so that the first row's terms cancel exactly."""
    rows = tensor([[1.0, -1.0], [1e-5, 2e-5]]) * 2.0**weight
    check(Net(lambda self, x: F.linear(x, self.rows) * scale, rows=rows), torch.full((3, 2), 2.0**x), atol=0)


def test_a_batch_norm_is_still_folded():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()).eval()
    model[1].running_mean.normal_()
    assert plan_of(load(model, randn(1, 3, 3, 3))) == ["packed_convolution clamp"]


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("part", [lambda y: y, lambda y: y[1:]])
def test_a_write_through_detach_keeps_the_history(part, optimize):
    def function(x):
        y = x * 3
        part(y.detach()).clamp_(-1, 1)
        return y * y + x

    x = tensor([0.1, 2.0, -0.2])
    mine, other = ours(x).requires_grad_(), x.clone().requires_grad_()
    actual, expected = load(function, x, optimize=optimize)(mine), function(other)
    assert is_compiled() == optimize
    actual.sum().backward()
    expected.sum().backward()
    same(theirs(actual), expected)
    same(theirs(mine.grad), other.grad)
