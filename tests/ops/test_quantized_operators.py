"""PyTorch's quantizing operators against PyTorch, and the narrow kernels against plain products."""

import itertools
import math
import os
import random
import subprocess
import sys

import pytest
import torch
import torch.ao.quantization.fx._decomposed  # It registers its operators.
from torch.nn import functional as F

import taper
from operator_checks import TABLE, overload, taper_operator
from oracle import ISAS, assert_close_to_largest, to_taper, to_torch
from quantized_calls import (
    CALLS,
    Q,
    X,
    f32,
    i8,
    own,
    u8,
)
from taper import _C


@pytest.mark.parametrize("name", CALLS)
def test_operator_of_pytorch(name):
    theirs = overload(getattr(torch.ops, name.partition("::")[0]), name)
    assert TABLE[name][0] == str(theirs._schema)
    for call in CALLS[name]:
        expected = theirs(*call)
        for actual in (taper_operator(name)(*to_taper(call)), _C._call_ref(name, to_taper(call), {})):
            torch.testing.assert_close(to_torch(actual), expected)
        if "fake" in name:
            x, ours = call[0].clone().requires_grad_(), to_taper(call)
            theirs(x, *call[1:]).sum().backward()
            taper_operator(name)(ours[0].requires_grad_(), *ours[1:]).sum().backward()
            assert torch.equal(to_torch(ours[0].grad), x.grad) and not x.grad.all()


def test_pytorch_has_no_other_decomposed_operator():
    names = torch._C._dispatch_get_all_op_names()
    assert {name for name in names if name.startswith("quantized_decomposed::")} <= set(CALLS)


def test_rows_use_their_whole_range_and_stay_non_finite():
    x = torch.cat([X[1:], X[1:2].abs(), torch.zeros(1, 70), X[1:2] * 3e37, X[1:2] * 1e-42])
    q, scale, zero = own("quantize_rows", x)
    assert ((q - zero).double() * scale - x).abs().le(0.501 * scale).all()
    assert (q[:6].amin(1) <= 2).all() and (q[:6].amax(1) >= 254).all()
    for bad in (math.nan, math.inf, -math.inf):
        x[2, 33] = bad
        assert own("fake_quantize_rows", x).isfinite().all(1).tolist() == [i != 2 for i in range(9)]


def test_weights_are_rounded_so_that_their_errors_cancel():
    torch.manual_seed(0)
    w = torch.randn(40, 96) * torch.logspace(-30, 30, 40)[:, None]
    w[0] = 0
    q, scale = own("quantize_weight", w, 8)
    errors = q - w.double() / scale[:, None]
    assert errors.abs().max() < 0.601 and errors.sum(1).abs().median() < 0.5
    assert (q[1:].abs().amax(1) == 127).all()

    nibbles, scale = own("quantize_weight", w, 4)
    levels = torch.stack([nibbles.view(i8) << 4, nibbles.view(i8)], -1).view(40, 3, 32) >> 4
    restored = (levels * scale.float()[..., None]).flatten(1)
    assert torch.equal(own("dequantize_int4", nibbles, scale, f32), restored)
    assert torch.equal(own("fake_quantize_weight", w, 4), restored) and not restored[0].any()
    # The search beats taking each group's extreme value to -8.
    groups = w[1:].double().view(39, 3, 32)
    step = groups.gather(2, groups.abs().argmax(2, keepdim=True)) / -8
    plain = ((groups / step).round().clamp(-8, 7) - groups / step).square().sum()
    assert ((restored[1:].view(39, 3, 32) - groups) / step).square().sum() < 0.95 * plain


def test_uneven_levels_keep_their_meaning_and_lose_less():
    levels = torch.tensor([0, 5, 11, 17, 23, 31, 40, 53, -64, -50, -39, -30, -23, -17, -11, -5])
    torch.manual_seed(0)
    w = torch.randn(400, 96) * torch.logspace(-30, 30, 400)[:, None]
    w[0] = 0
    nibbles, scale = own("quantize_weight", w, 4, True)
    indices = torch.stack([nibbles & 15, nibbles >> 4], -1).view(400, 3, 32).long()
    restored = (levels[indices] * scale.float()[..., None]).flatten(1)
    assert torch.equal(own("dequantize_int4", nibbles, scale, f32, True), restored) and not restored[0].any()
    assert torch.equal(own("fake_quantize_weight", w, 4, True), restored)
    uneven, even = (
        ((t - w)[1:].double() / w[1:].double().norm(dim=1, keepdim=True)).square().sum()
        for t in (restored, own("fake_quantize_weight", w, 4))
    )
    assert uneven < 0.87 * even


def test_each_group_of_an_input_has_its_own_scale():
    torch.manual_seed(0)
    x = torch.randn(9, 4, 32) * torch.logspace(-33, 30, 36).view(9, 4, 1)
    x[1, 1], x[2, 2, 0], x[3, 3] = 0, 2.0**-3, torch.linspace(-1.999, 1.999, 32)
    factors = torch.rand(128) + 0.5
    for given in (None, factors):
        scaled = x if given is None else x * factors.view(4, 32)
        step = (2 ** (torch.frexp(scaled.abs().amax(2, keepdim=True)).exponent.double() - 7)).float()
        expected = ((scaled / step).round().clamp(-127, 127) * step).flatten(1)
        call = (x.flatten(1), given)
        assert torch.equal(own("fake_quantize_groups", *call), expected)
        by_ref = to_torch(_C._call_ref("taper::fake_quantize_groups", to_taper(call), {}))
        torch.testing.assert_close(by_ref, expected, rtol=1e-5, atol=0)
    packed = own("pack_words", [torch.ones(3, 128, dtype=i8)], i8, 1)
    in_groups = (None, [], NO_EPILOGUE, conv_params(([], [], [], 1)), None, i8, None, False, None, True)
    for bad in (math.nan, math.inf, -math.inf, 1e38):
        x[2, 1, 3] = bad
        for result in (
            own("fake_quantize_groups", x.flatten(1)),
            own("low_precision_matmul", x.flatten(1), packed, (3, 128), *in_groups),
        ):
            assert result.isnan().any(1).tolist() == [i == 2 for i in range(9)]


@pytest.mark.parametrize(("dtype", "uneven"), [(u8, True), (u8, False), (i8, False)])
def test_matmul_of_input_groups(dtype, uneven):
    torch.manual_seed(0)
    for index, (n, k) in enumerate(itertools.product((3, 64, 80, 200), (32, 96, 928))):
        x, bias, factors = torch.randn(300, k), torch.randn(n), torch.rand(k) if index % 2 else None
        stored, scales = own("quantize_weight", torch.randn(n, k), 4 if dtype == u8 else 8, uneven)
        if dtype == u8:
            weight = own("dequantize_int4", stored, scales, f32, uneven)
            weight_options = (None, dtype, own("pack_words", [scales], torch.bfloat16, 1))
        else:
            weight, weight_options = stored * scales[:, None], (scales, dtype, None)
        packed, residual = own("pack_words", [stored], dtype, 1), torch.randn(300, n)
        epilogue = (NO_EPILOGUE, ADD, ADD_ABS)[index // 2 % 3]
        calls = {
            rows: (
                *(x[-rows:], packed, (n, k), bias, [residual[-rows:]] * (epilogue != NO_EPILOGUE), epilogue),
                *(conv_params(([], [], [], 1)), *weight_options, False, None, True, factors, uneven),
            )
            for rows in (1, 2, 3, 5, 8, 9, 50, 300)
        }
        expected = product(own("fake_quantize_groups", x, factors), weight, None) + bias
        expected = expected + residual * (epilogue != NO_EPILOGUE)
        expected = expected.abs() if epilogue == ADD_ABS else expected
        whole = own("low_precision_matmul", *calls[300])
        for actual in (
            whole,
            to_torch(_C._call_ref("taper::low_precision_matmul", to_taper(calls[300]), {})),
        ):
            assert (actual - expected).abs().max() < 1e-5 * expected.abs().max(), (n, k)
        for rows, call in calls.items():
            assert torch.equal(own("low_precision_matmul", *call), whole[-rows:]), (rows, n, k)


def shapes():
    """Inputs, weights and the options of a convolution, across the sizes at which the kernels change."""
    chance = random.Random(0)
    for rows, n, k in itertools.product((1, 2, 5, 7, 300), (3, 33, 64, 150), (32, 96, 2336)):
        if chance.random() < 0.5:
            yield (rows, k), (n, k), ([], [], [], 1)
    yield (2, 3, 5), (7, 5), ([], [], [], 1)
    yield (2, 3, 9, 8), (20, 3, 3, 3), ([2], [1], [1], 1)
    yield (1, 8, 9, 8), (70, 8, 3, 2), ([1], [2, 0], [2, 1], 1)
    yield (2, 12, 7), (18, 4, 3), ([1], [1], [1], 3)
    yield (2, 20, 4, 4), (4, 10, 1, 1), ([1], [0], [1], 2)
    yield (1, 260, 4, 5, 3), (17, 260, 3, 3, 1), ([1], [1], [1], 1)


def product(x, weight, options):
    if weight.dim() == 2:
        return F.linear(x.double(), weight.double())
    stride, padding, dilation, groups = options
    return torch.convolution(x.double(), weight.double(), None, stride, padding, dilation, False, [0], groups)


def by_channel(values, weight):
    return values.view(-1, *[1] * (weight.dim() - 2))


def conv_params(options):
    return "stride={}, padding={}, dilation={}, groups={}".format(*options)


NO_EPILOGUE = "(x0) {}"
ADD = "(x0, x1) {x2 = add(x0, x1)}"
ADD_ABS = "(x0, x1) {x2 = add(x0, x1); x3 = abs(x2)}"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, i8, u8])
def test_low_precision_matmul(dtype):
    torch.manual_seed(0)
    for index, (x_shape, shape, options) in enumerate(shapes()):
        x, weight, bias = torch.randn(x_shape).bfloat16().float(), torch.randn(shape), torch.randn(shape[0])
        if shape[1] * dtype.itemsize % 4 != 0 or (dtype == u8 and (len(shape) > 2 or shape[1] % 32)):
            continue
        weight.view(-1)[0] = 1e-6  # Subnormal in float16.
        scales, group_scales = torch.rand(shape[0]) if index % 3 else None, None
        stored = weight = (
            (weight * (40 if dtype == i8 else 1)).clamp(-128, 127).to(f32 if dtype == u8 else dtype)
        )
        if dtype == u8:
            stored, each = own("quantize_weight", weight, 4)
            weight, scales = own("dequantize_int4", stored, each, f32), None
            group_scales = own("pack_words", [each], torch.bfloat16, 1)
        packed = own("pack_words", [stored], dtype, options[3])
        assert torch.equal(own("unpack_words", packed, stored.shape, dtype), stored)
        expected = product(x, weight, options) * (1 if scales is None else by_channel(scales, weight))
        expected += by_channel(bias, weight)
        operands, epilogue = [], NO_EPILOGUE
        if index % 2 == 0:
            operands, epilogue = [torch.randn(expected.shape)], ADD_ABS if index % 4 else ADD
        expected = expected + sum(operands)
        call = (
            x,
            packed,
            shape,
            bias,
            operands,
            epilogue,
            conv_params(options),
            scales,
            dtype,
            group_scales,
            index % 5 < 3,
        )
        for actual in (
            own("low_precision_matmul", *call),
            to_torch(_C._call_ref("taper::low_precision_matmul", to_taper(call), {})),
        ):
            want = expected.abs() if epilogue == ADD_ABS else expected
            assert (actual - want).abs().max() < 1e-5 * want.abs().max(), (x_shape, shape)


@pytest.mark.parametrize("dtype", [u8, i8])
def test_quantized_matmul(dtype):
    torch.manual_seed(0)
    for index, (x_shape, shape, options) in enumerate(shapes()):
        low = torch.iinfo(dtype).min
        x, weight = (
            torch.randint(low, low + 256, x_shape, dtype=dtype),
            torch.randint(-128, 128, shape, dtype=i8),
        )
        each = (*x_shape[:-1], 1) if len(shape) == 2 and index % 2 else ()
        x_scale, x_zero = torch.rand(each) / 50 + 0.01, torch.randint(low, low + 256, each, dtype=torch.int32)
        scales, bias = torch.rand(shape[0]) / 50, torch.randn(shape[0])
        expected = product((x - x_zero.double()) * x_scale, weight, options) * by_channel(scales, weight)
        expected += by_channel(bias, weight)
        residual = torch.randint(256, expected.shape, dtype=u8) if index % 3 == 0 else None
        operands, epilogue = [], NO_EPILOGUE
        if index % 5 < 3:
            operands, epilogue = [torch.randn(expected.shape)], ADD_ABS if index % 2 else ADD
        expected = expected + sum(operands) + (0 if residual is None else (residual - 7.0) / 4)
        expected = expected.abs() if epilogue == ADD_ABS else expected
        step = expected.abs().max().item() / 200
        packed, sums = (
            own("pack_words", [weight], i8, options[3]),
            weight.flatten(1).sum(1, dtype=torch.int32),
        )
        call = (
            x,
            packed,
            shape,
            bias,
            operands,
            epilogue,
            conv_params(options),
            scales,
            sums,
            x_scale,
            x_zero,
            residual,
            "scale=0.25, zero_point=7, quant_min=0, quant_max=255",
        )
        for run in (own, lambda name, *args: to_torch(_C._call_ref(f"taper::{name}", to_taper(args), {}))):
            assert (run("quantized_matmul", *call) - expected).abs().max() < 2e-3 * step, (x_shape, shape)
            levels = run(
                "quantized_matmul", *call, f"scale={step}, zero_point=100, quant_min=3, quant_max=250"
            )
            assert (levels - (expected / step + 100).clamp(3, 250)).abs().max() < 0.502, (x_shape, shape)


def packed_forms(weight):
    """Yields the weight's values in each stored form, with the arguments that stand for them."""
    yield weight, own("pack_weight", [weight]), (None, torch.float32)
    try:
        balanced = own("pack_weight", [weight], None, 1, 0, True)
    except taper.Error as error:
        assert "cannot be balanced on this CPU" in str(error)
    else:
        yield weight, balanced, (None, torch.float32)
    for dtype in (torch.bfloat16, torch.float16):
        yield weight.to(dtype).float(), own("pack_words", [weight], dtype, 1), (None, dtype)
    values, scales = own("quantize_weight", weight, 8)
    yield values * scales[:, None], own("pack_words", [values], torch.int8, 1), (scales, torch.int8)
    for uneven in (False, True) if weight.shape[1] % 32 == 0 else ():
        values, scales = own("quantize_weight", weight, 4, uneven)
        rest = (None, torch.uint8, own("pack_words", [scales], torch.bfloat16, 1), uneven)
        floats = own("dequantize_int4", values, scales, torch.float32, uneven)
        yield floats, own("pack_words", [values], torch.uint8, 1), rest


# The sizes give partial panels on both sides, the paired kernel, several blocks of rows, and several slabs.
@pytest.mark.parametrize(
    "sizes", [(1, 1, 4), (3, 70, 96), (7, 130, 20), (100, 200, 160), (270, 98, 204), (97, 4200, 96)]
)
def test_transposed_packed_linear(sizes):
    rows, outputs, inputs = sizes
    torch.manual_seed(0)
    x, bias, other = torch.randn(rows, outputs), torch.randn(inputs), torch.randn(rows, inputs)
    epilogues = {
        "(x0) {}": lambda y: y,
        "(x0, x1) {x2 = add(x0, x1)}": lambda y: y + other,
        "(x0, x1) {x2 = mul(x0, x1)}": lambda y: y * other,
    }
    for weight, packed, rest in packed_forms(torch.randn(outputs, inputs) * torch.rand(outputs, 1)):
        for epilogue, apply in epilogues.items():
            call = (x, packed, weight.shape, bias, [other] * ("x1" in epilogue), epilogue, *rest)
            expected = apply(x.double() @ weight.double() + bias).float()
            assert_close_to_largest(own("transposed_packed_linear", *call), expected, 1e-5)
        ref = _C._call_ref("taper::transposed_packed_linear", to_taper(call), {})
        assert_close_to_largest(ref, expected, 1e-5)
        halves = own(
            "transposed_packed_linear", x.bfloat16(), packed, weight.shape, None, [], "(x0) {}", *rest
        )
        assert_close_to_largest(halves, (x.bfloat16().float() @ weight).bfloat16(), 1e-2)
        with pytest.raises(taper.Error, match="packed weight"):
            own("transposed_packed_linear", x, packed[:, :, 1:].contiguous(), *call[2:])


def test_select_packed_rows():
    torch.manual_seed(0)
    index = torch.tensor([149, 0, 64, 64, 7])
    for _, packed, (_, dtype, *_) in packed_forms(torch.randn(150, 68)):
        expected = own("unpack_words", packed, (150, 68), dtype)[index]
        assert torch.equal(own("select_packed_rows", packed, (150, 68), dtype, index), expected)
        for outside in (-1, 150):
            with pytest.raises(IndexError, match="out of range"):
                own("select_packed_rows", packed, (150, 68), dtype, torch.tensor([outside]))


@pytest.mark.parametrize("isa", ISAS[:-1])
def test_on_other_instruction_sets(isa):
    arguments = [sys.executable, "-m", "pytest", __file__, "-k", "not other", "-p", "no:cacheprovider"]
    environment = os.environ | {"TAPER_ISA": isa, "TAPER_NUM_THREADS": "3"}
    result = subprocess.run(arguments, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-5000:]


def test_the_namespace():
    assert (
        taper.ops.quantized_decomposed.dequantize_per_tensor(
            to_taper(Q[0, :1]), 2.0, -1, -128, 127, taper.int8
        )
        == 4
    )
