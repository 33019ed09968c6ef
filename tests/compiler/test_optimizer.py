"""What the optimizer finds and fuses, judged by the calls of the plan and by eager's answer."""

import itertools
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import taper
from oracle import assert_close_to_largest, report, save
from taper import _C


@pytest.fixture(params=["default", "decomposed"])
def calls(request, tmp_path):
    """Checks a module or function against eager, and returns its plan's calls without their namespaces."""

    def plan(module, *shapes):
        torch.manual_seed(0)
        inputs = [torch.randn(s) if isinstance(s, tuple) else s for s in shapes]
        program = taper.load(
            save(tmp_path / "m.pt2", module, *inputs, decompose=request.param == "decomposed")
        )
        with torch.no_grad():
            assert_close_to_largest(program(*[t.clone() for t in inputs]), module(*inputs), 1e-5)
        return [call.split("::")[1] for call in _C._operators_run(program)]

    return plan


class Net(nn.ModuleList):
    def __init__(self, function, *layers):
        super().__init__(layers)
        self.function = function
        self.eval()

    def forward(self, *inputs):
        return self.function(*self, *inputs)


@pytest.mark.parametrize(
    ("spelling", "step"),
    [
        (lambda x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2))), "gelu"),
        (lambda x: 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))), "gelu_tanh"),
        (lambda x: 0.5 * x * (1 + torch.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x))), "gelu_tanh"),
        (lambda x: x * 0.5 * (1.0 + torch.tanh(0.79788456 * x * (1 + 0.044715 * x * x))), "gelu_tanh"),
        (lambda x: 0.5 * x * (1.0 + torch.erf(x * 0.70710678)), "gelu"),
        (lambda x: x * torch.erfc(-x / math.sqrt(2)) / 2, "neg div erfc mul div"),
        (lambda x: x * torch.sigmoid(x), "silu"),
        (lambda x: x / (1 + torch.exp(-x)), "silu"),
        (lambda x: x * F.relu6(x + 3) / 6, "hardswish"),
        (lambda x: x.mul(F.relu6(x + 3.0).div_(6.0)), "hardswish"),
        (lambda x: x * F.hardsigmoid(x), "hardswish"),
        (lambda x: x * (x + 3).clamp(0, 5) / 6, "add clamp mul div"),
        (lambda x: x * torch.sigmoid(x + 4 - 4), "add add sigmoid mul"),
        (lambda x: x * torch.sigmoid(1.702 * x), "mul sigmoid mul"),
        (lambda x: x * torch.sigmoid(1.0001 * x), "mul sigmoid mul"),
    ],
)
def test_activations_are_known_by_their_structure(calls, spelling, step):
    assert calls(Net(lambda layer, x: spelling(layer(x)), nn.Linear(9, 20)), (3, 9)) == [
        f"packed_linear {step}"
    ]


def centered(x):
    return x - x.mean(-1, True)


@pytest.mark.parametrize(
    ("spelling", "norm"),
    [
        (lambda x, w, b: w * (x * torch.rsqrt(x.pow(2).mean(-1, True) + 1e-6)), "rms_norm"),
        (lambda x, w, b: x / (1e-6 + (x * x).sum(-1, True) / 24).sqrt() * w, "rms_norm"),
        (
            lambda x, w, b: w * (centered(x) / (centered(x).square().mean(-1, True) + 1e-5).sqrt()) + b,
            "native_layer_norm",
        ),
        (
            lambda x, w, b: (x - x.mean(-1, True)) * (x.var(-1, False, True) + 1e-5).rsqrt() * w + b,
            "native_layer_norm",
        ),
    ],
)
def test_norms(calls, spelling, norm):
    assert calls(spelling, (2, 5, 24), (24,), (24,)) == [norm]


LOWER = torch.ones(70, 70, dtype=torch.bool).tril()


@pytest.mark.parametrize(
    "spelling",
    [
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, LOWER.T),
        lambda q, k, v: (q @ k.mT / 4).softmax(-1) @ v,
        lambda q, k, v: ((q * 0.3) @ k.transpose(2, 3) + LOWER * 2.0).softmax(3) @ v,
        lambda q, k, v: (q @ k.mT).masked_fill(~LOWER, -math.inf).softmax(-1) @ v,
        lambda q, k, v: torch.where(LOWER, q @ k.mT * 0.2, -3.0).softmax(-1) @ v,
        lambda q, k, v: torch.einsum("bhij,bhjd->bhid", torch.einsum("bhid,bhjd->bhij", q, k).softmax(-1), v),
        lambda q, k, v: (q.flatten(0, 1).bmm(k.flatten(0, 1).mT)).softmax(-1).bmm(v.flatten(0, 1)),
    ],
)
def test_attention(calls, spelling):
    plan = calls(spelling, *[(2, 3, 70, 16)] * 3)
    # A scale that the model puts on the queries or keys stays there.
    first, *rest = itertools.dropwhile(lambda call: call == "fused mul", plan)
    assert first == "attention" and rest in ([], ["copy_"], ["clone"])  # To give the exported strides.


def test_query_key_and_value_are_one_product_and_heads_are_strides(calls):
    def block(q, k, v, out, x):
        heads = [layer(x).unflatten(-1, (4, 16)).transpose(1, 2) for layer in (q, k, v)]
        return x + out(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))

    module = Net(block, *(nn.Linear(64, 64) for _ in range(4)))
    plan = calls(module, (2, 9, 64))
    if plan[1] == "fused mul":  # Decomposing puts the scale in front of the product.
        del plan[1]
    assert plan == ["packed_linear", "attention", "packed_linear add"]


def test_a_gated_layer_is_three_products(calls):
    module = Net(
        lambda a, b, c, x: c(F.silu(a(x)) * b(x)), nn.Linear(8, 40), nn.Linear(8, 40), nn.Linear(40, 8)
    )
    assert calls(module, (5, 8)) == ["packed_linear", "packed_linear silu mul", "packed_linear"]


@pytest.mark.parametrize(
    "turn",
    [
        lambda x: torch.cat([-x[..., 8:], x[..., :8]], -1),
        lambda x: torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2),
    ],
)
def test_rotary_embedding_copies_nothing(calls, turn):
    plan = calls(lambda x, cos, sin: x * cos + turn(x) * sin, (2, 3, 5, 16), (5, 16), (5, 16))
    assert [call.split()[0] for call in plan] == ["fused", "fused", "cat"]


def test_pointwise_steps_and_a_row_reduction_are_one_pass(calls):
    def function(x, y):
        z = (x * y + 1).tanh()
        return (z - z.amax(-1, True)).exp()

    assert calls(function, (7, 33), (33,)) == ["fused mul add tanh row_max add exp"]


def test_what_depends_on_shapes_alone_is_not_run(tmp_path):
    def function(x):
        positions = torch.arange(x.shape[0])
        return x + (positions[:, None] >= positions).sum(1).float().sqrt()

    program = taper.load(
        save(tmp_path / "m.pt2", function, torch.ones(4), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    )
    assert _C._operators_run(program) == ["taper::fused add"]
    for length in (3, 9, 3):
        assert_close_to_largest(program(torch.ones(length)), function(torch.ones(length)))


def test_writes_through_views_are_fused_and_done_in_place(calls):
    def function(x):
        y = x.exp()
        y.t().mul_(2).add_(1)
        y[1].zero_()
        return y.sin()

    plan = calls(function, (4, 6))
    assert {"fused mul", "fused add"} <= set(plan) and "clone" not in plan


@pytest.mark.parametrize(("side", "padding"), [(9, 1), (30, 0), (33, 2)])
def test_winograd_keeps_infinities_where_they_belong(calls, tmp_path, side, padding):
    module = Net(lambda layer, x: layer(x).tanh(), nn.Conv2d(72, 80, 3, padding=padding))
    assert calls(module, (2, 72, side, side))[0] == "winograd_convolution tanh"
    x = torch.randn(2, 72, side, side)
    x[1, 5, 4, 4] = math.inf
    assert_close_to_largest(taper.load(tmp_path / "m.pt2")(x), module(x))


@pytest.mark.parametrize(
    ("kernel", "stride", "side"), [(3, 1, 14), (3, 2, 57), (5, 1, 6), (5, 2, 30), (7, 1, 9), (4, 3, 23)]
)
def test_an_inverted_residual_block_is_two_calls(calls, kernel, stride, side):
    depthwise = nn.Conv2d(75, 75, kernel, stride, kernel // 2, groups=75)
    module = nn.Sequential(nn.Conv2d(6, 75, 1), nn.SiLU(), depthwise, nn.ReLU6(), nn.Conv2d(75, 5, 1)).eval()
    assert calls(module, (2, 6, side, side + 1))[:2] == [
        "expanded_depthwise silu clamp",
        "packed_convolution",
    ]


@pytest.mark.parametrize("batch", [1, 25])
@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_recurrent_layer_is_one_call_for_each_direction(tmp_path, layer, batch):
    module, x = layer(7, 37, 2, bidirectional=True).eval(), torch.randn(9, batch, 7)
    program = taper.load(save(tmp_path / "m.pt2", module, x))
    assert _C._operators_run(program).count("taper::recur") == 4
    assert_close_to_largest(program(x), module(x), 1e-5)


@pytest.mark.parametrize("decompose", [False, True])
def test_a_cache_is_updated_in_place(tmp_path, decompose):
    class Cached(nn.Module):
        def __init__(self):
            super().__init__()
            self.cache = nn.Buffer(torch.zeros(1, 2, 50, 16))

        def forward(self, x, position):
            self.cache.index_copy_(2, position, x)
            mask = torch.arange(50) <= position[:, None]
            return F.scaled_dot_product_attention(x, self.cache, self.cache, mask)

    x = torch.randn(3, 1, 2, 1, 16)
    module, path = Cached(), save(tmp_path / "m.pt2", Cached(), x[0], torch.tensor([0]), decompose=decompose)
    program = taper.load(path)
    for i, step in enumerate(x):
        assert_close_to_largest(program(step, torch.tensor([i])), module(step, torch.tensor([i])))
    whole = [
        call["operator"] for call in report("inspect", path, "--plan")["plan"] if "50, 16]" in call["result"]
    ]
    assert len(whole) == 1 and whole[0].endswith("_"), whole


def test_a_write_through_a_view_of_a_cast_survives_strided_inputs(tmp_path):
    def function(x):
        y = x.double()
        y.expand_as(x).view(-1)[4].fill_(3)
        return y

    x = torch.randn(3, 5)
    assert_close_to_largest(
        taper.load(save(tmp_path / "m.pt2", function, x))(x.T.contiguous().T), function(x)
    )
