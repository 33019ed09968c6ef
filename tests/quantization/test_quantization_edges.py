"""Quantization rounds only what it was asked to, trusts no dummy sample, and hides no NaN."""

import json
import math

import numpy as np
import pytest
import torch
from torch import nn

import taper
from trial import Net, call, command, export, load, ours, same, theirs

pytestmark = pytest.mark.usefixtures("scratch")


def static(model, *inputs, **options):
    return taper.quantize(load(model, *inputs), "int8-static", [tuple(map(ours, inputs))], **options)


@pytest.mark.parametrize("exclude", [["side"], []])
def test_a_sum_beside_a_convolution_is_not_rounded(exclude):
    side = Net(lambda self, x: (x + 1e-6).log() * self.gain, gain=nn.Parameter(torch.ones(2)))
    model = Net(lambda self, x: (self.conv(x), self.side(x)), conv=nn.Conv2d(1, 1, 1), side=side)
    x = torch.tensor([[[[1.0, 0.001]]]])
    same(theirs(static(model, x, exclude=exclude)(ours(x))[1]), side(x))


@pytest.mark.parametrize("has_shortcut", [False, True])
def test_a_skip_connection_in_an_excluded_module_is_not_rounded(has_shortcut):
    main, shortcut = nn.Conv2d(1, 1, 1, bias=False), nn.Conv2d(1, 1, 1)
    main.weight.data.zero_(), shortcut.weight.data.fill_(1), shortcut.bias.data.fill_(1000)
    model = Net(
        lambda self, x: self.join(self.main(x), self.shortcut(x) if has_shortcut else x),
        main=main,
        shortcut=shortcut,
        join=Net(torch.add),
    )
    x = torch.tensor([[[[1.0, 0.001]]]])
    same(call(static(model, x, exclude=["join"]), x), model(x), rtol=1e-5)


def two_layers():
    return nn.Sequential(nn.Linear(64, 128, bias=False), nn.ReLU(), nn.Linear(128, 10, bias=False))


@pytest.mark.parametrize("value", [0.0, 1.0, float("nan")])
def test_no_error_is_promised_from_a_dummy_example(value):
    dummy = torch.full((16, 64), value)
    path = export(two_layers(), dummy)
    done = command("quantize", path, "q.taper", "--scheme", "int4-weight", "--max-error", 0.01)
    assert done.returncode == 1 and "calibration" in done.stderr
    for scheme, options in (("int8-static", {}), ("int4-weight", {"max_error": 0.01})):
        with pytest.raises(taper.Error, match="calibration data repeats one value"):
            taper.quantize(taper.load(path), scheme, [(dummy,)], **options)
    done = command("quantize", path, "q.taper", "--scheme", "int4-weight", "--json")
    assert done.returncode == 0 and '"error"' not in done.stdout and "--calibration" in done.stderr


def test_no_error_is_promised_from_samples_whose_results_are_all_nan():
    x = torch.randn(16, 64)
    path = export(two_layers(), x)
    x[:, 0] = float("nan")
    np.save("x.npy", x.numpy())
    done = command("quantize", path, "q.taper", "--scheme", "int8-weight", "--calibration", "x.npy")
    assert done.returncode == 1 and "no finite result" in done.stderr


def test_the_layers_of_one_module_have_distinct_names():
    model = nn.Sequential(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)).eval()
    path = export(model, torch.randn(2, 5, 16))
    done = command("quantize", path, "q.taper", "--scheme", "int8-weight", "--json")
    assert {entry["layer"] for entry in json.loads(done.stdout)["sensitive_layers"]} == {
        "0.self_attn.in_proj_weight",
        "0.self_attn.out_proj.weight",
        "0.linear1",
        "0.linear2",
    }


def test_a_layer_that_calibration_gives_only_zeros_stays_in_float():
    model = Net(lambda self, state, x: self.a(x) + self.b(state), a=nn.Linear(8, 8), b=nn.Linear(8, 8))
    x, state = torch.randn(2, 4, 8)
    small = static(model, state * 0, x)
    assert [name for name, t in small.state_dict().items() if t.dtype == taper.int8] == ["a.weight"]
    same(call(small, state, x), model(state, x), atol=0.05)


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize(("first", "value"), [(torch.relu, math.nan), (torch.abs, math.inf), (torch.log, -1)])
def test_static_bytes_refuse_what_is_not_finite(first, value, optimize):
    x = torch.rand(4, 64) + 1
    static(nn.Sequential(Net(first), two_layers()), x).save("q.taper")
    small = taper.load("q.taper", optimize=optimize)
    assert call(small, x).isfinite().all()
    x[2, 5] = value
    with pytest.raises(taper.Error, match="NaN or an infinity"):
        call(small, x)
