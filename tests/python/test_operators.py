"""Every operator against PyTorch, on each row of the table and each kind of sample.

Where PyTorch refuses a sample (mostly for its dtype), Taper may take it or refuse it, but must not
crash. test_python.py has what must be refused.
"""

import os
import random
import subprocess
import sys

import pytest
import torch
import torchvision  # noqa: F401  It registers its operators.
from torch.utils import _pytree as pytree

import taper
from oracle import ISAS, copy_exactly, to_taper, to_torch
from samples import Sampler, samplers
from taper import _C
from training_table import ROWS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TABLE = _C._operator_table()
PACKED = {
    f"taper::{name}"
    for name in """
        pack_weight packed_linear packed_convolution winograd_convolution expanded_depthwise recur
        fused_linear fused_convolution assemble_weight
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
    actual, expected = pytree.tree_leaves(to_torch(actual)), pytree.tree_leaves(expected)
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
        rtol = max(TOLERANCE[want.dtype], TOLERANCE.get(coarsest, 0)) if want.is_floating_point() else 0
        largest = want.double().nan_to_num(0, 0, 0).abs().max().item()
        torch.testing.assert_close(got, want, rtol=rtol, atol=rtol * max(largest, 1) / 10, equal_nan=True)


def tensors_in(value):
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, (torch.Tensor, taper.Tensor))]


def sharing(results, arguments):
    """For each result, which arguments' storage it lies in."""

    def addresses(value):
        return [t.data_ptr() - t.storage_offset() * t.dtype.itemsize for t in tensors_in(value) if t.numel()]

    return [[result == given for given in addresses(arguments)] for result in addresses(results)]


def check_shape_function(name, call, result):
    meta = pytree.tree_map_only(taper.Tensor, lambda t: t.to("meta"), to_taper(call))
    try:
        shapes = taper_operator(name)(*meta[0], **meta[1])
    except taper.Error as error:
        assert "meta tensor has none" in str(error) or "view" in name, error
        return
    describe = lambda t: (t.shape, t.dtype) if isinstance(t, taper.Tensor) else None  # noqa: E731
    assert list(map(describe, pytree.tree_leaves(shapes))) == list(map(describe, pytree.tree_leaves(result)))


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


@pytest.mark.parametrize("name", sorted(ROWS))
def test_operator(name):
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


@pytest.mark.parametrize("name", sorted(name for name in ROWS if TABLE[name][2]))
def test_ref_captured_at_one_shape_and_replayed_at_another(name):
    replayed = 0
    for row in ROWS[name]:
        for dtype in (torch.float32, torch.int64):
            first = ask_pytorch(name, row, Sampler("first", dtype))
            second = ask_pytorch(name, row, Sampler("second", dtype, 5, 7, 9))
            if first and second:
                result = _C._replay_ref(name, *to_taper(first[0]), *to_taper(second[0]))
                if result is not NotImplemented:
                    assert_matches(name, row, result, second[2], dtype)
                    replayed += 1
    assert (replayed == 0) == (name in STAYS_WHOLE)


# Refs that need data, or a size as a count, and so cannot be captured at all.
STAYS_WHOLE = {
    f"aten::{name}"
    for name in """
        _unique2 allclose argwhere bincount embedding_bag.padding_idx equal hann_window hann_window.periodic
        is_nonzero item logspace masked_select narrow.Tensor nonzero_numpy repeat_interleave.self_Tensor
        repeat_interleave.Tensor
        tril_indices triu_indices unique_consecutive where grid_sampler_2d_backward grid_sampler_3d_backward
        masked_scatter_backward sum_to_size
    """.split()
} | {"taper::pad_to", "taper::turn_kernel"}


def test_schemas_are_those_of_aten():
    for name, (schema, _, _) in TABLE.items():
        if (space := name.partition("::")[0]) in ("aten", "torchvision"):
            assert schema == str(overload(getattr(torch.ops, space), name)._schema)


def test_all_core_operators_are_there():
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    core = {name for name in names if torch.Tag.core in overload(torch.ops.aten, name).tags}
    assert len(core) >= 191
    assert core <= set(TABLE)


NO_EPILOGUE = "(x0) {}"
EPILOGUES = {
    "add": "(x0, x1) {x2 = add(x0, x1)}",
    "add gelu": "(x0, x1) {x2 = add(x0, x1); x3 = gelu(x2)}",
    "add clamp": "(x0, x1) {x2 = add(x0, x1); x3 = clamp(x2, p=-1, q=2)}",
}


def pack(weight, groups=1, side=0):
    return taper_operator("taper::pack_weight")([weight], None, groups, side)


def assert_matches_ref(name, *args):
    name = f"taper::{name}"
    actual, expected = to_torch([taper_operator(name)(*args), _C._call_ref(name, args, {})])
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("epilogue", EPILOGUES)
@pytest.mark.parametrize(
    ("shape", "groups"),
    [((70, 600), 1), ((9, 4, 3, 2), 1), ((70, 4, 3, 3), 1), ((6, 2, 3, 3), 2), ((4, 1, 3, 3), 4)],
)
def test_packed_operators_match_their_refs(shape, groups, epilogue):
    taper.manual_seed(0)
    is_linear = len(shape) == 2
    name = "packed_linear" if is_linear else "packed_convolution"
    weight, x = taper.randn(shape), taper.randn((2, 9, 600) if is_linear else (2, 4, 7, 8))
    conv = () if is_linear else (f"stride=[1], padding=[1], dilation=[1], groups={groups}",)
    plain = taper.linear(x, weight) if is_linear else taper.conv2d(x, weight, None, [1], [1], [1], groups)
    packed = pack(weight, groups)
    operator = taper_operator(f"taper::{name}")
    assert operator(x, packed, shape, None, [], NO_EPILOGUE, *conv).allclose(plain, 1e-5, 1e-4)
    after = (taper.randn(shape[0]), [taper.randn(plain.shape)], EPILOGUES[epilogue])
    assert_matches_ref(name, x, packed, shape, *after, *conv)
    unpacked = taper_operator(f"taper::{name}".replace("packed", "fused"))(x, weight, *after, *conv)
    assert unpacked.allclose(operator(x, packed, shape, *after, *conv), 1e-5, 1e-4)
    for side in (2, 4) if shape == (70, 4, 3, 3) else ():
        assert_matches_ref(
            "winograd_convolution", x, pack(weight, side=side), weight, *after, None, [1], side
        )
    if groups == 4:
        expansion = (pack(taper.randn(4, 4, 1, 1)), taper.randn(4), "(x0) {x1 = gelu(x0)}")
        assert_matches_ref("expanded_depthwise", x, packed, shape, *after, *conv, *expansion)


def test_assemble_weight_joins_scales_and_casts():
    assemble = taper_operator("taper::assemble_weight")
    parts, scale = [taper.randn(2, 3, 2), taper.randn(4, 3, 2)], taper.randn(6)
    weight = assemble(parts, scale, taper.float16)
    assert weight.equal((taper.cat(parts) * scale.view(6, 1, 1)).to(taper.float16))
    outline = assemble([part.to("meta") for part in parts], None, taper.float16)
    assert (outline.shape, outline.dtype) == (weight.shape, weight.dtype)
    with pytest.raises(taper.Error, match="cannot be joined"):
        assemble([parts[0], taper.randn(2, 4, 2)], None, taper.float32)


@pytest.mark.parametrize(("cell", "gates"), list(enumerate([4, 3, 1, 1])))
def test_packed_recurrence_matches_its_ref(cell, gates):
    taper.manual_seed(0)
    weight, state = pack(taper.randn(gates * 19, 19) / 5), taper.randn(2, 3, 19)
    assert_matches_ref(
        "recur", taper.randn(5, 3, gates * 19), weight, taper.randn(gates * 19), *state, cell, True
    )


@pytest.mark.parametrize("isa", ISAS[:-1])
def test_operators_on_other_instruction_sets(isa):
    """The rest of this file runs on the best one. These are the operators that reach SIMD kernels."""
    words = "conv linear mm matmul attention softmax norm sum amax amin clamp max packed "
    words += "pow soft exp log sin cos tanh erf gelu sig hard round"
    selection = f"not instruction_sets and not replayed and ({' or '.join(words.split())})"
    environment = os.environ | {"TAPER_ISA": isa, "TAPER_NUM_THREADS": "3"}
    arguments = [sys.executable, "-m", "pytest", __file__, "-k", selection, "-p", "no:cacheprovider"]
    result = subprocess.run(arguments, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-5000:]
