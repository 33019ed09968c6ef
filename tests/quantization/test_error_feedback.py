"""Four bits that are chosen on calibration data, and inputs that are rounded in groups."""

import pytest
import torch
from torch import nn

import taper
from oracle import save, to_torch
from quantized_models import error
from taper import _C

WIDTH = 64


class Gated(nn.Module):
    """Residual blocks with layers that share their input, each after a transposed weight."""

    def __init__(self):
        super().__init__()
        self.gates, self.ups = (nn.ModuleList(nn.Linear(WIDTH, 96) for _ in range(2)) for _ in range(2))
        self.downs = nn.ModuleList(nn.Linear(96, WIDTH) for _ in range(2))
        self.turns = nn.ParameterList(torch.randn(WIDTH, WIDTH) / 8 for _ in range(2))

    def forward(self, x):
        for turn, gate, up, down in zip(self.turns, self.gates, self.ups, self.downs):
            x = x @ turn
            x = x + down(nn.functional.silu(gate(x)) * up(x))
        return x


def correlated(calls, rows=64):
    mixing = torch.randn(WIDTH, WIDTH, generator=torch.Generator().manual_seed(1))
    return torch.randn(calls, rows, WIDTH) @ (mixing * torch.logspace(-0.5, -2.5, WIDTH)[:, None])


@pytest.fixture(scope="module")
def gated(tmp_path_factory):
    torch.manual_seed(0)
    module = Gated().eval()
    return module, taper.load(save(tmp_path_factory.mktemp("gated") / "m.pt2", module, correlated(1)[0]))


@pytest.mark.parametrize("scheme", ["int4-weight", "int4-dynamic"])
def test_calibration_lowers_the_error_on_other_inputs(scheme, gated, tmp_path):
    module, program = gated
    torch.manual_seed(2)
    x, *calibration = correlated(17)
    alone, calibrated = taper.quantize(program, scheme), taper.quantize(program, scheme, calibration)
    assert error(calibrated(x), module(x)) < 0.6 * error(alone(x), module(x))
    # Inputs unlike the calibration's, and a calibration of a single call, still give sound results.
    unlike = torch.randn(64, WIDTH) / 4
    assert error(calibrated(unlike), module(unlike)) < 0.3
    assert error(taper.quantize(program, scheme, calibration[:1])(x), module(x)) < error(alone(x), module(x))
    calibrated.save(tmp_path / "q.taper")
    assert torch.equal(*to_torch([calibrated(x), taper.load(tmp_path / "q.taper")(x)]))
    assert error(taper.load(tmp_path / "q.taper", optimize=False)(x), calibrated(x)) < 2e-3
    assert torch.equal(*to_torch([calibrated(x), taper.quantize(program, scheme, calibration)(x)]))


def test_a_weight_with_several_uses_is_rounded_by_itself(tmp_path):
    torch.manual_seed(0)
    layer, calibration = nn.Linear(WIDTH, WIDTH), correlated(4)
    program = taper.load(save(tmp_path / "m.pt2", nn.Sequential(layer, nn.Tanh(), layer), calibration[0]))
    results = [taper.quantize(program, "int4-dynamic", data)(calibration[0]) for data in (calibration, None)]
    assert torch.equal(*to_torch(results))


@pytest.mark.parametrize("value", [0.0, float("nan"), float("inf"), 1e30])
def test_useless_calibration_does_no_harm(value, gated):
    program = gated[1]
    x = correlated(1)[0]
    useless = torch.full_like(x, value)
    useless[0, 0] = -value
    results = [taper.quantize(program, "int4-dynamic", data)(x) for data in ([useless], None)]
    assert error(*results) < 0.3 and to_torch(results[0]).isfinite().all()


def test_int8_rounds_inputs_with_outliers_in_groups(tmp_path):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(1024, 64), nn.Tanh(), nn.Linear(64, 8)).eval()
    module[0].weight.data[:, 7] = 0
    x = torch.randn(16, 1024)
    x[:, 7] = 300
    program = taper.load(save(tmp_path / "m.pt2", module, x))
    by_rows, by_groups = (taper.quantize(program, "int8-dynamic", data) for data in (None, [x]))
    assert error(by_groups(x), module(x)) < 0.6 * error(by_rows(x), module(x))
    matmuls = [name for name in _C._operators_run(by_groups) if "matmul" in name]
    assert ["low_precision" in name for name in matmuls] == [True, False]
