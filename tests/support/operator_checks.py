"""Calling an operator in both libraries on a row of the operator table, and comparing the results."""

import os
import random

import pytest
import torch
import torchvision  # noqa: F401  It registers its operators.

import taper
from oracle import copy_exactly, to_taper, to_torch
from samples import samplers
from taper import _C
from training_table import ROWS
from trees import tree_leaves, tree_map_only

TABLE = _C._operator_table()
PACKED = {
    f"taper::{name}"
    for name in """
        pack_weight packed_linear packed_convolution winograd_convolution expanded_depthwise recur
        recur_ragged recur_ragged_backward fused_linear fused_convolution assemble_weight
    """.split()
}
REFUSALS = (taper.Error, IndexError, TypeError)
# Relative to each value, and a tenth of this relative to the largest, which covers sums that cancel.
TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1.6e-1}

# PyTorch's running mean turns an infinity into NaN or not, by its position. So in these results, which
# are means, the two count alike.
NAN_OR_INFINITY = {
    (f"aten::{name}", 1)
    for name in (
        "native_layer_norm",
        "native_group_norm",
        "var_mean.dim",
        "std_mean.dim",
        "var_mean.correction",
        "std_mean.correction",
    )
}
# So they do where an infinity meets a zero of the cubic kernel, which rounds to 0 or to 1e-8.
NAN_OR_INFINITY |= {("aten::_upsample_bicubic2d_aa", 0), ("aten::_upsample_bicubic2d_aa.vec", 0)}
# What PyTorch takes and Taper must refuse: there is no complex32, and no gradient of integers.
NOT_SUPPORTED = {
    ("aten::complex", torch.float16),
    ("aten::view_as_complex", torch.float16),
    ("aten::avg_pool2d_backward", torch.int64),
}


def overload(root, name):
    packet, _, variant = name.split("::")[1].partition(".")
    return getattr(getattr(root, packet), variant or "default")


def taper_operator(name):
    packet, _, variant = name.partition(".")
    return getattr(_C.functions[packet], variant or "default")


def build(row, sampler):
    sampler.random.manual_seed(0)
    arguments = row.arguments(sampler)
    return (arguments[:-1], arguments[-1]) if isinstance(arguments[-1], dict) else (arguments, {})


def ask_pytorch(name, row, sampler):
    """The arguments, their state after the call and the result, or None if PyTorch refuses."""
    try:
        with torch.backends.mkldnn.flags(enabled=False):  # Whose gelu(inf) is NaN, unlike PyTorch's own.
            call = build(row, sampler)
            after = copy_exactly(call)
            return call, after, (row.oracle or overload(torch.ops.aten, name))(*after[0], **after[1])
    except (RuntimeError, IndexError, TypeError, ValueError, ZeroDivisionError):
        return None


def assert_matches(name, row, actual, expected, coarsest):
    actual, expected = tree_leaves(to_torch(actual)), tree_leaves(expected)
    assert len(actual) == len(expected)
    for i, (got, want) in enumerate(zip(actual, expected)):
        if (name, i) in NAN_OR_INFINITY:
            got, want = (t.where(t.isfinite(), torch.nan) for t in (got, want))
        if not isinstance(want, torch.Tensor):
            assert type(got) is type(want) and (got == want or (got != got and want != want)), (
                f"{got} != {want}"
            )
            continue
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        if not row.values or want.numel() == 0:
            continue
        if want.is_complex():
            got, want = torch.view_as_real(got), torch.view_as_real(want.resolve_conj())
        if torch.equal(got, want):  # This is the usual case, and assert_close is slow.
            continue
        rtol = max(TOLERANCE[want.dtype], TOLERANCE.get(coarsest, 0)) if want.is_floating_point() else 0
        largest = want.double().nan_to_num(0, 0, 0).abs().max().item()
        torch.testing.assert_close(got, want, rtol=rtol, atol=rtol * max(largest, 1) / 10, equal_nan=True)


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, (torch.Tensor, taper.Tensor))]


def sharing(results, arguments):
    """For each result, which arguments' storage it lies in."""

    def addresses(value):
        return [t.data_ptr() - t.storage_offset() * t.dtype.itemsize for t in tensors_in(value) if t.numel()]

    return [[result == given for given in addresses(arguments)] for result in addresses(results)]


def check_shape_function(name, call, result):
    meta = tree_map_only(taper.Tensor, lambda t: t.to("meta"), to_taper(call))
    try:
        shapes = taper_operator(name)(*meta[0], **meta[1])
    except taper.Error as error:
        assert "meta tensor has none" in str(error) or "view" in name, error
        return
    describe = lambda t: (t.shape, t.dtype) if isinstance(t, taper.Tensor) else None  # noqa: E731
    assert list(map(describe, tree_leaves(shapes))) == list(map(describe, tree_leaves(result)))


def check_sample(name, row, sampler):
    """True if PyTorch takes the sample."""
    answer = ask_pytorch(name, row, sampler)
    if answer is None:
        try:
            args, kwargs = to_taper(build(row, sampler))
            taper_operator(name)(*args, **kwargs)
        except (*REFUSALS, RuntimeError, ValueError):
            pass
        return False
    call, after, expected = answer
    ours = to_taper(call)
    if (name, sampler.dtype) in NOT_SUPPORTED:
        with pytest.raises(taper.Error, match="expected"):
            taper_operator(name)(*ours[0], **ours[1])
        return True
    result = taper_operator(name)(*ours[0], **ours[1])
    assert_matches(name, row, result, expected, sampler.dtype)
    assert_matches("", row, tensors_in(ours), tensors_in(after), sampler.dtype)
    assert sharing(result, ours) == sharing(expected, after), "aliasing differs"
    check_shape_function(name, call, result)
    ours, first_weight = to_taper(call), random.Random(name + sampler.name).choice([1, 99])
    if (compiled := _C._run_compiled(name, *ours, first_weight)) is not NotImplemented:
        assert_matches(name, row, (compiled, tensors_in(ours)), (expected, tensors_in(after)), sampler.dtype)
    _, has_kernel, has_ref = TABLE[name]
    if has_kernel and has_ref:
        assert_matches(name, row, _C._call_ref(name, *to_taper(call)), expected, sampler.dtype)
    return True


def check_operator(name):
    """Checks every row of the operator on every kind of sample."""
    failures, accepted = [], 0
    for index, row in enumerate(ROWS[name]):
        for sampler in samplers():
            sample = f"{index}-{sampler.name}"
            if os.environ.get("SAMPLE", sample) != sample:
                continue
            try:
                accepted += check_sample(name, row, sampler)
            except (AssertionError, *REFUSALS) as error:
                repeat = f"SAMPLE={sample} tools/test -k 'test_operator[{name}]'"
                failures.append(f"{repeat}\n    {' '.join(str(error).split())[:300]}")
    assert not failures, "\n".join(failures)
    assert accepted, "PyTorch takes none of the samples"


def pack(weight, groups=1, side=0):
    return taper_operator("taper::pack_weight")([weight], None, groups, side)
