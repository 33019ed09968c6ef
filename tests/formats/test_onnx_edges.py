"""ONNX models at zeros, infinities, NaN, overflow and tails, and with quantized layers."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import taper
from onnx_runner import open_checked, run
from trial import Net, call, call_onnx, large_quotients, load, ours, same

pytestmark = pytest.mark.usefixtures("scratch")

SIZES = [0, 1e-30, 1e-5, 0.011, 0.3, 1, 1.4, 1.6, 2, 4, 8, 9, 20, 1000, 2.0**31, 3e20, 3e38, math.inf]
FLOATS = torch.tensor([*SIZES, *(-float(size) for size in SIZES), math.nan])
INTEGERS = torch.tensor([0, 1, -1, 2, 3, -3, 7, 39, 62, 63, 64, 65, 2**53 + 1, -(2**62) - 1, 2**63 - 1])


def named(names):
    return {name: getattr(torch, name, None) or getattr(F, name) for name in names.split()}


def compare(functions, *inputs, rtol=2e-5, atol=0):
    """One model holds all the functions, since exporting takes the time."""

    def model(*x):
        return [function(*x) for function in functions.values()]

    load(model, *inputs, optimize=False).save("m.onnx")
    results = run(open_checked("m.onnx"), *inputs).values()
    failures = []
    for name, got, right in zip(functions, results, model(*inputs), strict=True):
        agrees = torch.isclose(got, right, rtol, atol, True) if right.is_floating_point() else got == right
        if not agrees.all():
            place = tuple(agrees.logical_not().nonzero()[0].tolist())
            failures.append(f"{name} at {place}: {got[place].item()} for {right[place].item()}")
    assert not failures, "\n".join(failures)


def test_functions_of_one_float():
    exact = "erfc expm1 log1p log2 log10 rsqrt sigmoid sign trunc frac round relu relu6 leaky_relu isinf"
    functions = named(exact) | {
        "ndtr": lambda x: torch.special.erfc(x * -(0.5**0.5)) / 2,
        "whole logarithms": lambda x: x.log2().floor() + x.log10().floor(),
        "sign of trunc": lambda x: 1 / x.trunc(),
    }
    compare(functions, FLOATS, atol=1e-37)


def test_functions_of_two_floats():
    functions = named("floor_divide hypot atan2 maximum minimum fmax logaddexp") | {
        "trunc": lambda x, y: x.div(y, rounding_mode="trunc"),
        "copysign": lambda x, y: x.copysign(y.nan_to_num(1)),
    }
    x, y = torch.cartesian_prod(FLOATS, FLOATS).t().contiguous()
    compare(functions, x, y, atol=1e-37)
    # PyTorch's own remainders are NaN where the quotient overflows.
    fits = (x / y).isfinite() | (y == 0)
    compare(named("remainder fmod"), x[fits], y[fits])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_floor_division_of_large_quotients(dtype):
    compare(named("floor_divide"), *large_quotients(dtype), rtol=0)


def test_functions_of_two_integers():
    x, y = torch.cartesian_prod(INTEGERS, INTEGERS).t().contiguous()
    compare(named("bitwise_left_shift bitwise_right_shift pow") | {"square": lambda x, _: x**2}, x, y)
    compare(named("floor_divide remainder fmod"), x[y != 0], y[y != 0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_number_is_rounded_for_a_comparison_in_16_bits(dtype):
    functions = {
        "eq": lambda x: x.to(dtype) == 0.7,
        "lt": lambda x: x.to(dtype) < 0.7,
        "gt": lambda x: x.to(dtype) > 0.7,
        "remainder": lambda x: (x.to(dtype) % 0.7).float(),
    }
    compare(functions, torch.tensor([0.7, 0.3]).to(dtype).float())


def test_nan_and_infinities_in_reductions_and_windows():
    x = torch.randn(2, 3, 7, 7)
    x[0, 0, 2, 3], x[0, 1, 0, 0], x[0, 2, 5, 5], x[1, 0] = math.nan, math.nan, math.inf, -math.inf
    functions = {
        "amax": lambda x: x.amax(3),
        "amin": lambda x: x.amin((2, 3)),
        "max": lambda x: x.max(),
        "argmax": lambda x: x.argmax(2),
        "argmin": lambda x: x.argmin(3, True),
        "argmax of all": lambda x: x.argmax(),
        "sort": lambda x: x.sort(2)[0],
        "topk": lambda x: x.topk(2)[0],
        "median": lambda x: x.median(3)[0],
        "scatter max": lambda x: x[..., :2].scatter_reduce(3, torch.ones_like(x).long(), x, "amax"),
        "scatter min": lambda x: x[..., :2].scatter_reduce(3, torch.zeros_like(x).long(), x, "amin"),
        "softmax": lambda x: x.softmax(3),
        "logsumexp": lambda x: x.logsumexp(3),
        "mean of nothing": lambda x: x[:, :0].mean(1),
        "max_pool": lambda x: F.max_pool2d(x, 3, 2, 1),
        "max_pool_places": lambda x: F.max_pool2d(x, 2, return_indices=True)[1],
        "adaptive_max_pool": lambda x: F.adaptive_max_pool2d(x, 3),
        "adaptive_avg_pool": lambda x: F.adaptive_avg_pool2d(x, 3),
        "antialias": lambda x: F.interpolate(x, 4, mode="bilinear", antialias=True),
    }
    compare(functions, x, atol=1e-6)


def test_norms_of_values_with_a_large_mean():
    functions = {
        "layer_norm": lambda x: F.layer_norm(x, [64]),
        "group_norm": lambda x: F.group_norm(x, 2),
        "var": lambda x: x.var(2),
    }
    compare(functions, torch.randn(2, 4, 64) + 3000, atol=5e-3)


def quantized(model, x, scheme="int8-static"):
    return taper.quantize(load(model, x), scheme, calibration=[(ours(x),)])


@pytest.mark.parametrize("size", [0, 1e-12])
@pytest.mark.parametrize("kind", ["linear", "batched", "added", "convolution"])
def test_a_bias_beside_a_tiny_row_is_kept(kind, size):
    layer = nn.Conv1d(8, 4, 1) if kind == "convolution" else nn.Linear(8, 4)
    layer.weight.data[0] *= size
    layer.bias.data[0] = 1
    first = Net(lambda self, x: x @ self.a.weight.t() + self.a.bias, a=layer) if kind == "added" else layer
    model = nn.Sequential(first, nn.ReLU(), nn.Linear(8 if kind == "convolution" else 4, 4))
    x = torch.randn((6, 8) if kind in ("linear", "added") else (6, 8, 8))
    small = quantized(model, x)
    same(call_onnx(small, x), call(small, x), atol=0.02)


def test_a_bias_beside_a_tiny_input_is_kept():
    x = torch.randn(6, 8) * 1e-9
    small = quantized(nn.Sequential(nn.Linear(8, 4), nn.ReLU(), nn.Linear(4, 4)), x)
    same(call_onnx(small, x), call(small, x), atol=0.02)


def test_sums_of_the_largest_bytes_do_not_saturate():
    model, x = nn.Sequential(nn.Linear(64, 8), nn.ReLU(), nn.Linear(8, 8)), torch.rand(4, 64) / 10 + 0.9
    model[0].weight.data.fill_(0.1)
    small = quantized(model, x)
    same(call_onnx(small, x), call(small, x), atol=0.05)


@pytest.mark.parametrize("shape", [(2, 8), (4, 8), (1, 3, 8)])
def test_each_row_keeps_its_dynamic_scale(shape):
    x = torch.randn(shape) * torch.arange(1.0, shape[-2] + 1)[:, None]
    small = quantized(
        Net(lambda self, x: x @ self.w, w=nn.Parameter(torch.randn(8, 4) / 4)), x, "int8-dynamic"
    )
    same(call_onnx(small, x), call(small, x), atol=0.1)
