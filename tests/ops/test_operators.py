"""Every operator against PyTorch, on each row of the table and each kind of sample.

Where PyTorch refuses a sample (mostly for its dtype), Taper may take it or refuse it, but must not
crash. test_python.py has what must be refused.
"""

import os
import subprocess
import sys

import pytest
import torch
import torchvision  # noqa: F401  It registers its operators.

import taper
from operator_checks import (
    TABLE,
    ask_pytorch,
    assert_matches,
    check_operator,
    overload,
    pack,
    taper_operator,
)
from oracle import ISAS, to_taper, to_torch
from samples import Sampler
from taper import _C
from training_table import ROWS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize("name", sorted(ROWS))
def test_operator(name):
    check_operator(name)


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
        _pack_padded_sequence _pad_packed_sequence gru.data lstm.data rnn_relu.data rnn_tanh.data
    """.split()
} | {"taper::all_within", "taper::pad_to", "taper::turn_kernel"}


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


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(("cell", "gates"), list(enumerate([4, 3, 1, 1])))
def test_packed_sequences_match_their_refs(cell, gates, reverse):
    taper.manual_seed(0)
    layout = [40, 40, 17, 3, 1], cell, reverse
    weight, bias = taper.randn(gates * 19, 19) / 5, taper.randn(gates * 19)
    rows, states = taper.randn(101, gates * 19), taper.randn(4, 101, 19)
    assert_matches_ref("recur_ragged", rows, weight, bias, *states[:2, :40], *layout)
    assert_matches_ref("recur_ragged_backward", *states[:2], rows, *states[2:], weight, *layout)


@pytest.mark.repeat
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
