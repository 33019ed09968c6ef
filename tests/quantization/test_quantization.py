"""Quantizing programs, training them so, and running what PyTorch has quantized."""

import math
import re

import numpy as np
import pytest
import torch
import torch.ao.quantization.fx._decomposed  # It registers its operators.
import torchvision
from torch import nn

import taper
from oracle import assert_close_to_largest, command, is_compiled, report, save, to_torch
from quantized_models import SCHEMES, Text, error, text
from taper import _C
from taper.ao.quantization import convert, prepare_qat
from taper.ao.quantization.utils import get_fqn_to_example_inputs

Q = torch.ops.quantized_decomposed


def calls(program):
    return [call.split("::")[1].split()[0] for call in _C._operators_run(program)]


@pytest.mark.parametrize("form", [(False, torch.float32), (True, torch.float32), (False, torch.bfloat16)])
def test_schemes_on_a_text_model(form, tmp_path):
    module, ids, path = text(tmp_path, *form)
    program = taper.load(path)
    before = to_torch(program(ids[0]))
    for scheme, tolerance in SCHEMES.items():
        quantized = taper.quantize(program, scheme, ((x[:, :n],) for x in ids for n in (1, 9)))
        quantized.save(tmp_path / "q.taper")
        plain = taper.load(tmp_path / "q.taper", optimize=False)
        for length in (9, 1, 108):
            pieces = torch.cat(list(ids), 1).split(length, 1)
            x = pieces[0]
            assert 1e-4 < error(quantized(x), module(x)) < tolerance
            # Rounding to bfloat16 moves values to other levels by chance, so this takes all the tokens.
            ours, theirs = (
                torch.cat([to_torch(f(piece)) for piece in pieces], 1) for f in (quantized, plain)
            )
            assert error(ours, theirs) < (1e-5 if "weight" in scheme and form[1] == torch.float32 else 0.02)
            assert torch.equal(*to_torch([quantized(x), taper.load(tmp_path / "q.taper")(x)]))
        layers = [call for call in calls(quantized) if re.search("(?<!batched)_matmul|linear", call)]
        assert (
            layers
            == ["quantized_matmul" if scheme in ("int8-dynamic", "int8-static") else "low_precision_matmul"]
            * 6
        )
        state = quantized.state_dict()
        assert state["block.linear1.weight"].dtype == (taper.uint8 if "int4" in scheme else taper.int8)
        assert [t.dtype for t in state.values() if t.shape == (50, 64)] == [taper.int8]
        assert not any(t.dim() == 2 and t.shape[1] > 4 and t.is_floating_point() for t in state.values())
    assert torch.equal(to_torch(program(ids[0])), before)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_row_does_not_depend_on_a_few_others(scheme, tmp_path):
    """A quantized linear layer gives a row the same bits alone as in a batch of up to six."""
    torch.manual_seed(0)
    module, x = nn.Sequential(nn.Linear(96, 160), nn.SiLU(), nn.Linear(160, 70)), torch.randn(6, 96)
    path = save(tmp_path / "m.pt2", module, x, dynamic_shapes=({0: torch.export.Dim("rows")},))
    quantized = taper.quantize(taper.load(path), scheme, [x])
    alone = torch.cat([to_torch(quantized(row)) for row in x.split(1)])
    for rows in range(2, 7):
        assert torch.equal(to_torch(quantized(x[:rows])), alone[:rows]), rows


def test_bytes_stay_bytes_through_a_residual_network(tmp_path):
    torch.manual_seed(0)
    blocks = [torchvision.models.resnet.BasicBlock(16, 16) for _ in range(3)]
    blocks[1].downsample = nn.Sequential(nn.Conv2d(16, 16, 1), nn.BatchNorm2d(16))
    module = nn.Sequential(
        nn.Conv2d(3, 16, 3, 2, 1), nn.ReLU(), nn.MaxPool2d(3, 2, 1), *blocks, nn.Conv2d(16, 16, 3, groups=16)
    )
    images = torch.randn(8, 2, 3, 20, 20)
    module(images[0])
    program = taper.load(save(tmp_path / "m.pt2", module.eval(), images[0]))
    quantized = taper.quantize(program, "int8-static", list(images))
    checks = calls(quantized).index("quantize_per_tensor")  # That the image is finite.
    assert checks <= 4 and calls(quantized)[checks : checks + 11] == [
        "quantize_per_tensor",
        "quantized_matmul",
        "max_pool",
        *["quantized_matmul"] * 7,
        "packed_convolution",
    ]
    assert error(quantized(images[0]), module(images[0])) < 0.03
    assert calls(taper.quantize(program, "int4-weight")).count("low_precision_matmul") == 7
    quantized.save(tmp_path / "q.taper")
    plan = report("inspect", tmp_path / "q.taper", "--plan")["plan"]
    assert [call["result"].split()[0] for call in plan[checks : checks + 10]] == ["uint8"] * 9 + ["float32"]


def test_a_table_keeps_its_small_columns(tmp_path):
    torch.manual_seed(0)
    module, ids = Text().eval(), torch.randint(50, (2, 9))
    with torch.no_grad():
        module.table.weight[:, 0] /= 200
        module.turned[:, 0] *= 5000
    program = taper.load(save(tmp_path / "m.pt2", module, ids))
    for scheme in ("int8-weight", "int8-dynamic", "int8-static"):
        assert error(taper.quantize(program, scheme, [ids], exclude=["turned"])(ids), module(ids)) < 0.04


def test_an_input_that_is_written_is_rounded_again(tmp_path):
    class Twice(nn.Linear):
        def forward(self, x):
            y = x * 1
            first = super().forward(y)
            y[:, ::2].mul_(-5)
            return first + super().forward(y)

    module, x = Twice(32, 8), torch.randn(4, 32)
    program = taper.load(save(tmp_path / "m.pt2", module, x))
    for scheme in ("int8-dynamic", "int8-static"):
        assert error(taper.quantize(program, scheme, [(x,)])(x), module(x)) < 0.03


def test_the_histogram_clips_what_is_rare(tmp_path):
    torch.manual_seed(0)
    module, x = nn.Linear(64, 64), torch.distributions.Laplace(0, 1).sample((20_000, 64))
    x[0, 0] = 60
    program = taper.load(save(tmp_path / "m.pt2", module, x))
    clipped, whole = (
        error(taper.quantize(program, "int8-static", [x], observer=o)(x), module(x))
        for o in ("histogram", "min-max")
    )
    assert clipped < 0.8 * whole


@pytest.fixture
def fragile(tmp_path, monkeypatch):
    """A huge column of one layer, on an input of 0, leaves no precision for its other columns."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    inner = nn.Sequential(nn.Linear(32, 32), nn.ReLU())
    module = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), inner, nn.Linear(32, 4))
    with torch.no_grad():
        module[0].bias[0], inner[0].weight[:, 0] = -99, 30
    x = torch.randn(50, 32)
    save("m.pt2", module, x[:4])
    np.save("rows.npy", x.numpy()), np.savez("stacked.npz", input=x[:48].view(12, 4, 32).numpy())
    return module, x[:4]


def test_modules_are_left_out_by_name_or_by_error(fragile):
    (module, x), program = fragile, taper.load("m.pt2")
    assert error(taper.quantize(program, "int8-weight")(x), module(x)) > 0.05
    for options in ({"exclude": ["2"]}, {"exclude": "2.0"}, {"max_error": 0.02}):
        quantized = taper.quantize(program, "int8-weight", **options)
        assert error(quantized(x), module(x)) < 0.02
        assert [n for n, t in quantized.state_dict().items() if t.dtype == taper.int8] == [
            "0.weight",
            "3.weight",
        ]
    assert error(taper.quantize(program, "int4-weight", max_error=0)(x), module(x)) < 1e-6


def test_the_command_says_what_it_cost(fragile):
    module, x = fragile
    facts = report("quantize", "m.pt2", "q.taper", "--scheme", "int8-weight")
    assert facts["error"] == pytest.approx(error(taper.load("q.taper")(x), module(x)), 1e-3)
    assert facts["sensitive_layers"][0]["layer"] == "2.0" and facts["layers"] == 3
    assert facts["output_bytes"] < facts["input_bytes"] and facts["speedup"] > 0
    for file, samples in (("rows.npy", 13), ("stacked.npz", 12)):
        options = f"--scheme int8-static --calibration {file} --max-error 0.04".split()
        facts = report("quantize", "m.pt2", "q.taper", *options)
        assert (facts["samples"], facts["kept_in_float"]) == (samples, ["2.0"]) and 0 < facts["error"] <= 0.04
    assert "sensitive layers" in command("quantize", "m.pt2", "q.taper", "--scheme", "int4-weight").stdout


def test_refusals(fragile):
    x, program = fragile[1], taper.load("m.pt2")
    quantized = taper.quantize(program, "int8-weight")
    for attempt, message in [
        (lambda: taper.quantize(program, "int3"), "no scheme 'int3', only: int8-dynamic"),
        (lambda: taper.quantize(program, "int8-static"), "needs calibration"),
        (lambda: prepare_qat(program, "int4-dynamic"), "int4-dynamic has no quantization-aware training"),
        (
            lambda: taper.quantize(program, "int8-static", [x[:2]]),
            "calibration sample 0: input 'input' has shape",
        ),
        (
            lambda: taper.quantize(program, "int8-static", [x * math.inf]),
            "0: linear: the input is not finite",
        ),
        (lambda: taper.quantize(program, "int8-weight", exclude=["2.7"]), "no module '2.7'"),
        (lambda: taper.quantize(program, "int8-weight", observer="mean"), "'histogram' or 'min-max'"),
        (lambda: taper.quantize(program, "int8-weight", max_error=math.nan), "max_error"),
        (lambda: taper.quantize(quantized, "int8-weight"), "quantized already"),
        (lambda: convert(program), "prepare_qat"),
        (lambda: quantized.save("q.pt2"), "Save it as .taper"),
    ]:
        with pytest.raises(taper.Error, match=message):
            attempt()
    assert (
        "must end in .taper"
        in command("quantize", "m.pt2", "q.pt2", "--scheme", "int8-weight", status=1).stderr
    )
    command("quantize", "m.pt2", "q.taper", "--scheme", "int3", status=2)


@pytest.mark.parametrize("scheme", [scheme for scheme in SCHEMES if scheme != "int4-dynamic"])
def test_training_wins_back_what_rounding_loses(scheme, fragile):
    (module, _), program = fragile, taper.load("m.pt2")
    if "int4" in scheme:  # Which would have no level left for the other columns.
        module[2][0].weight.data[:, 0] = 1
        program.load_state_dict(module.state_dict())
    batches = torch.randn(30, 4, 32)
    prepared = prepare_qat(program, scheme, batches).requires_grad_()

    def loss(model):
        return sum(error(model(x), module(x)) ** 2 for x in batches)

    # Training rounds four bits without error feedback, as quantizing does without data.
    before = loss(taper.quantize(program, scheme, None if "int4" in scheme else batches))
    assert loss(prepared) == pytest.approx(before, 0.02)
    optimizer = taper.optim.Adam(prepared.parameters(), 2e-3)
    for x in [*batches] * 10:
        optimizer.zero_grad()
        (prepared(x) - taper.from_dlpack(module(x).detach())).square().sum().backward()
        optimizer.step()
    assert is_compiled()
    prepared.save("resumed.taper")
    assert loss(convert(taper.load("resumed.taper"))) == pytest.approx(loss(prepared), 0.02)
    assert loss(convert(prepared)) < 0.7 * before
    assert loss(program) < 1e-10


def test_each_submodule_has_its_example_inputs(fragile):
    module, x = fragile
    eager = taper.nn.Sequential(taper.nn.ReLU(), taper.nn.Sequential(taper.nn.Tanh(), taper.nn.ReLU()))
    found = to_torch(get_fqn_to_example_inputs(eager, (taper.from_dlpack(x),)))
    torch.testing.assert_close(
        found, {"": (x,), "0": (x,), "1": (x.relu(),), "1.0": (x.relu(),), "1.1": (x.relu().tanh(),)}
    )
    expected = torch.ao.quantization.utils.get_fqn_to_example_inputs(module, (x,))
    torch.testing.assert_close(to_torch(get_fqn_to_example_inputs(taper.load("m.pt2"), (x,))), expected)


class Exported(nn.Module):
    """What PyTorch's convert_pt2e makes of a convolution and a linear layer."""

    def __init__(self, dtype, kind):
        super().__init__()
        self.low, self.dtype, self.kind = torch.iinfo(dtype).min, dtype, kind
        for name, shape in (("filter", (8, 3, 3, 3)), ("matrix", (20, 36))):
            self.register_buffer(name, torch.randint(-127, 128, shape, dtype=torch.int8))
        self.register_buffer("scales", torch.rand(8) / 500)
        self.register_buffer("bias", torch.randint(-999, 999, (20,), dtype=torch.int32))

    def rounded(self, x, kind="static"):
        limits = (self.low, self.low + 255, self.dtype)
        if kind == "token":
            by = Q.choose_qparams_per_token_asymmetric(x, torch.int8)
            return Q.dequantize_per_token(Q.quantize_per_token(x, *by, *limits), *by, *limits, torch.float32)
        by = (
            Q.choose_qparams.tensor(x, *limits[:2], 1e-7, self.dtype)
            if kind == "dynamic"
            else (0.031, self.low + 99)
        )
        return Q.dequantize_per_tensor(Q.quantize_per_tensor(x, *by, *limits), *by, *limits)

    def forward(self, x):
        zeros = torch.zeros(8, dtype=torch.int64)
        weight = Q.dequantize_per_channel(self.filter, self.scales, zeros, 0, -127, 127, torch.int8)
        x = self.rounded(torch.conv2d(self.rounded(x), weight, padding=1).relu())
        weight = Q.dequantize_per_tensor(self.matrix, 0.002, 0, -127, 127, torch.int8)
        bias = Q.dequantize_per_tensor(self.bias, 1e-4, 0, -(2**31), 2**31 - 1, torch.int32)
        return nn.functional.linear(self.rounded(x.flatten(2), self.kind), weight, bias)


@pytest.mark.parametrize("decompose", [False, True])
@pytest.mark.parametrize(
    ("dtype", "kind"),
    [
        (torch.int8, "static"),
        (torch.uint8, "static"),
        (torch.int8, "dynamic"),
        (torch.uint8, "dynamic"),
        (torch.int8, "token"),
    ],
)
def test_exports_that_pytorch_quantized(dtype, kind, decompose, tmp_path):
    torch.manual_seed(0)
    module, x = Exported(dtype, kind), torch.randn(5, 3, 6, 6)
    path = save(
        tmp_path / "m.pt2",
        module,
        x[:2],
        dynamic_shapes=({0: torch.export.Dim("batch")},),
        decompose=decompose,
    )
    for optimize in (False, True):
        program = taper.load(path, optimize=optimize)
        assert_close_to_largest(program(x), module(x), 5e-3)  # A value on the edge may take the next level.
    assert calls(program).count("quantized_matmul") == 2
