"""Sample calls of PyTorch's quantizing operators, and the names of Taper's own."""

import math

import torch
import torch.ao.quantization.fx._decomposed

from operator_checks import taper_operator
from oracle import to_taper, to_torch

i8, u8, f32 = torch.int8, torch.uint8, torch.float32
X = torch.randn(6, 70, generator=torch.Generator().manual_seed(0)) * 3
X[0, :4] = torch.tensor([0.125, 0.375, -0.125, 1e4])  # Ties at a scale of 0.25, and far out of range.
Q = (X * 9).clamp(-128, 127).to(i8)
SCALE, ZERO, LIMITS = torch.tensor([0.25]), torch.tensor([3]), (torch.tensor(-100), torch.tensor(90))
SCALES, ZEROS = torch.linspace(0.02, 0.3, 6), torch.arange(-3, 3, dtype=torch.int32)
GROUPS = (torch.linspace(0.02, 0.3, 30).view(6, 5), torch.arange(30).view(6, 5) % 3)
CALLS = {
    "quantize_per_tensor": [
        (x, 0.25, zero, low, high, dtype)
        for x in (X, X.t(), X[:, ::2], X.bfloat16(), X[:0])
        for zero, low, high, dtype in (
            (-3, -128, 127, i8),
            (131, 0, 255, u8),
            (1, 0, 15, u8),
            (0, -999, 999, torch.int32),
        )
    ],
    "quantize_per_tensor.tensor": [(X, SCALE.double(), ZERO, -128, 127, i8)],
    "quantize_per_tensor.tensor2": [(X, SCALE, ZERO, *LIMITS, i8)],
    "quantize_per_channel": [
        (X, SCALES, ZEROS, 0, -127, 127, i8),
        (X.t(), SCALES.double(), ZEROS + 9, 1, 0, 255, u8),
    ],
    "quantize_per_token": [(X, SCALES[:, None], ZEROS[:, None], -128, 127, i8)],
    "quantize_per_channel_group": [(X, *GROUPS, -8, 7, i8, 14)],
    "dequantize_per_tensor": [
        (q, 0.3, 5, 0, 100, q.dtype)
        for q in (Q, Q.t(), Q.to(u8), Q.to(u8)[1:, ::3], Q.int(), Q.short(), Q[:0])
    ],
    "dequantize_per_tensor.tensor": [(Q, SCALE.double(), ZERO, -128, 127, i8)],
    "dequantize_per_tensor.tensor2": [(Q, SCALE, ZERO, *LIMITS, i8)],
    "dequantize_per_channel": [
        (Q, SCALES, None, 0, -127, 127, i8),
        (Q.t(), SCALES.double(), ZEROS, 1, -128, 127, i8),
    ],
    "dequantize_per_token": [
        (Q, SCALES[:, None], ZEROS[:, None], -128, 127, i8, d) for d in (f32, torch.bfloat16)
    ],
    "dequantize_per_channel_group": [(Q, GROUPS[0], z, -128, 127, i8, 14, f32) for z in (GROUPS[1], None)],
    **{
        f"choose_qparams{kind}.tensor": [
            (x, *limits, 1e-7, dtype)
            for x in (X[1:], X.abs(), X * 0)
            for limits, dtype in (((-128, 127), i8), ((0, 255), u8))
        ]
        for kind in ("", "_symmetric")
    },
    "choose_qparams_per_token": [(X, i8), (X * 0, i8)],
    "choose_qparams_per_token_asymmetric": [(X, i8), (X.abs(), i8), (X * 0, i8)],
    "_choose_qparams_per_token_asymmetric_impl": [(X, i8)],
    "convert_element_type.no_fuse": [(X, torch.float16)],
    "fake_quant_per_channel": [(X, SCALES, ZEROS, 0, -128, 127)],
}
CALLS = {f"quantized_decomposed::{name}": calls for name, calls in CALLS.items()}
ODD = torch.tensor([math.nan, math.inf, -math.inf, 0.3])
CALLS |= {
    "aten::fake_quantize_per_tensor_affine": [
        (x, 0.25, 3, *limits)
        for x in (X, X.t(), X.double(), ODD)
        for limits in ((0, 255), (-8, 7), (-999, 999))
    ],
    "aten::fake_quantize_per_tensor_affine.tensor_qparams": [(X, SCALE, ZERO.int(), -8, 7)],
    "aten::fake_quantize_per_channel_affine": [
        (X, SCALES, ZEROS, 0, -8, 7),
        (X.t(), SCALES, ZEROS, 1, -128, 127),
    ],
}
OWN = {
    f"taper::{name}"
    for name in """
        pack_words unpack_words low_precision_matmul quantized_matmul quantize_rows quantize_weight
        dequantize_bytes
        dequantize_int4 fake_quantize_rows fake_quantize_groups fake_quantize_weight
        transposed_packed_linear select_packed_rows
    """.split()
}


def own(name, *args):
    return to_torch(taper_operator(f"taper::{name}")(*to_taper(args)))
