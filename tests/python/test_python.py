"""The Python module: exchange with other libraries, indexing, errors, random numbers and export."""

import gc
import math
import operator
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import taper
from oracle import assert_close_to_largest, to_taper, to_torch

aten = taper.ops.aten


@pytest.mark.parametrize(
    "dtype", ["?", "u1", "i1", "i2", "i4", "i8", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"]
)
def test_numpy_shares_memory_and_strides(dtype):
    array = np.zeros((4, 6), dtype)[1:, ::2].T
    tensor = taper.from_numpy(array)
    assert tensor.stride() == (2, 6)
    tensor[0, 1] = 1
    for back in (tensor.numpy(), np.from_dlpack(tensor), np.asarray(tensor)):
        assert (back.dtype, back.strides, back.ctypes.data, back[0, 1]) == (
            array.dtype,
            array.strides,
            array.ctypes.data,
            1,
        )


def test_dlpack_with_pytorch_and_lifetimes():
    source = torch.arange(6).view(2, 3).bfloat16().T
    tensor = taper.from_dlpack(source)
    assert (tensor.dtype, tensor.data_ptr(), tensor.stride()) == (taper.bfloat16, source.data_ptr(), (1, 3))
    back, array = torch.from_dlpack(tensor), (tensor.float() + 1).numpy()
    del source, tensor
    gc.collect()
    taper.zeros(3, 2)
    assert back.tolist() == [[0, 3], [1, 4], [2, 5]] == (array - 1).tolist()


def test_what_cannot_be_shared():
    with pytest.raises(taper.Error, match="negative strides"):
        taper.from_numpy(np.arange(3)[::-1])
    with pytest.raises(TypeError, match="not a NumPy array"):
        taper.from_numpy([1])
    with pytest.raises(TypeError, match="no bfloat16"):
        taper.ones(1).bfloat16().numpy()
    frozen = taper.from_numpy(np.broadcast_to(np.float32(1), 1))
    assert not frozen.numpy().flags.writeable
    with pytest.raises(taper.Error, match="read-only"):
        frozen.add_(1)


S = np.s_
KEYS = [
    1,
    S[-1, 2],
    S[:, None, 1::2],
    S[..., 0],
    S[[2, 0]],
    S[:, [0, 1], [1, 2]],
    S[[1], :, [2]],
    S[None, ..., [[0], [1]]],
    True,
    S[[True, False, True], 1:],
]


@pytest.mark.parametrize("key", KEYS, ids=str)
def test_indexing_follows_pytorch(key):
    theirs = torch.arange(60).view(3, 4, 5)
    ours = to_taper(theirs)
    assert torch.equal(to_torch(ours[key]), theirs[key])
    ours[key], theirs[key] = -1, -1
    assert torch.equal(to_torch(ours), theirs)


@pytest.mark.parametrize(
    "name",
    [
        "add",
        "sub",
        "mul",
        "truediv",
        "floordiv",
        "mod",
        "pow",
        "and_",
        "or_",
        "xor",
        "lt",
        "le",
        "eq",
        "ne",
        "gt",
        "ge",
    ],
)
def test_python_operators(name):
    function, a, b = getattr(operator, name), torch.tensor([7, -3, 2]), torch.tensor([2, 5, 2])
    for left, right in ((a, b), (a, 2), (3, b)):
        torch.testing.assert_close(to_torch(function(*to_taper((left, right)))), function(left, right))


@pytest.mark.parametrize(
    "data", [2, 0.1, True, [], [[], []], [[1, 2.5]], (True, 2), [2**62], [1j], [np.int64(3)]], ids=str
)
def test_tensors_from_python_data(data):
    ours, theirs = taper.tensor(data), torch.tensor(data)
    assert (to_torch(ours).dtype, ours.shape, repr(ours.tolist())) == (
        theirs.dtype,
        theirs.shape,
        repr(theirs.tolist()),
    )


def test_calling_operators():
    x = taper.tensor([[1.0, -2.0]])
    assert aten.add.Tensor(x, x, alpha=2).tolist() == [[3, -6]] == taper.add(x, other=x, alpha=2).tolist()
    assert aten.relu.default(np.float32([-1, 1])).tolist() == [0, 1]
    assert x.view(2, 1).shape == (2, 1) and x.sum(1, keepdim=True).shape == (1, 1) and x.var(1).item() == 4.5
    assert x.mul_(2) is x and float(x.max()) == 2 and f"{x.min():.1f}" == "-4.0"
    assert x.to("cpu") is x and x.to(taper.int8).dtype is taper.int8 and repr(x.dtype) == "taper.float32"
    assert not hasattr(aten, "no_such_operator") and not hasattr(aten.add, "NoSuchOverload")


def x(*shape):
    return taper.ones(shape)


def indices(*values):
    return taper.tensor(list(values))


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: taper.tensor([[1], [1, 2]]), ValueError, "differ in length"),
        (lambda: x(2) + x(3), taper.Error, r"add.Tensor: shapes \[2\] and \[3\] do not broadcast"),
        (lambda: x(2).add_(x(2, 2)), taper.Error, r"result has shape \[2, 2\]"),
        (lambda: indices(1).div_(2), taper.Error, "float32, which cannot be written to a tensor of int64"),
        (lambda: x(1).expand(3).zero_(), taper.Error, "expanded tensor"),
        (lambda: indices(1) // 0, taper.Error, "division by zero"),
        (lambda: x(2, 3).view(4), taper.Error, r"shape \[4\] does not fit the 6 elements"),
        (lambda: x(2, 3).t().view(6), taper.Error, "Use reshape"),
        (lambda: x(4).as_strided([3], [2]), taper.Error, "needs 20 bytes, but its storage has 16"),
        (lambda: x(2).sum(1), IndexError, "dimension 1 is out of range: expected -1 to 0"),
        (lambda: x(2, 2).sum([0, -2]), taper.Error, "appears twice"),
        (lambda: x(0).max(0), IndexError, "empty"),
        (lambda: x(2)[2], IndexError, "index 2 is out of range"),
        (lambda: x(2)[[0, -3]], IndexError, "index -3 is out of range"),
        (lambda: x(2)[[True]], IndexError, "mask of shape"),
        (lambda: x(2).gather(0, indices(2)), IndexError, "index 2"),
        (lambda: x(2).scatter(0, indices(-1), 0), IndexError, "index -1"),
        (lambda: x(2, 2).gather(0, indices([0, 0, 0])), taper.Error, "larger than the input"),
        (lambda: x(2).masked_scatter(x(2) > 0, x(1)), IndexError, "out of range"),
        (lambda: x(2).topk(3), taper.Error, "cannot take 3 of the 2 values"),
        (lambda: x(2, 2) @ x(2, 2).double(), taper.Error, "one dtype, but have float32 and float64"),
        (lambda: taper.conv2d(x(1, 3, 5, 5), x(2, 4, 3, 3)), taper.Error, "does not match a weight"),
        (lambda: taper.conv2d(x(1, 1, 2, 2), x(1, 1, 3, 3)), taper.Error, "does not fit"),
        (lambda: taper.max_pool2d(x(1, 4, 4), 2, 0), taper.Error, "the stride must be from 1"),
        (lambda: taper.cat([x(1, 2), x(1, 3)]), taper.Error, "cannot be joined"),
        (lambda: taper.einsum("ij,jk->il", [x(1, 1), x(1, 1)]), taper.Error, "unknown label"),
        (
            lambda: taper.linalg_cholesky(taper.tensor([[1.0, 2.0], [2.0, 1.0]])),
            taper.Error,
            "minor of order 2",
        ),
        (lambda: taper.linalg_cholesky(taper.tensor([[math.nan]])), taper.Error, "minor of order 1"),
        (lambda: taper.full([1], 300, dtype=taper.int8), taper.Error, "300 does not fit in int8"),
        (lambda: taper.zeros(-1), taper.Error, "negative size"),
        (lambda: taper.zeros(2**40, 2**40), taper.Error, "too large"),
        (lambda: taper.zeros(2**50), taper.Error, "out of memory"),
        (lambda: taper.zeros(1, device="cuda"), taper.Error, "device 'cuda' is not available"),
        (lambda: aten.add.Tensor(x(1)), TypeError, "argument 'other' is missing in aten::add.Tensor"),
        (lambda: aten.relu.default("a"), TypeError, "argument 'self' cannot be a string"),
        (lambda: x(1).sum(dims=0), TypeError, "no overload takes"),
        (lambda: x(1) + object(), TypeError, "unsupported operand"),
    ],
)
def test_bad_arguments(call, kind, message):
    with pytest.raises(kind, match=message):
        call()


N = 100_000


@pytest.mark.parametrize(
    ("draw", "mean", "variance"),
    [
        (lambda: taper.rand(N), 0.5, 1 / 12),
        (lambda: taper.randn(N), 0, 1),
        (lambda: x(N).normal_(2, 3), 2, 9),
        (lambda: x(N).exponential_(2), 0.5, 0.25),
        (lambda: taper.tensor([3.0, 0, 1]).multinomial(N, True), 0.5, 0.75),
        (lambda: taper.tensor([3.0, 0, 1]).expand(N, 3).multinomial(1), 0.5, 0.75),
        (lambda: taper.randint(-2, 3, [N]), 0, 2),
        (lambda: (x(N) * 0.2).bernoulli(), 0.2, 0.16),
        (lambda: taper.dropout(x(N), 0.75, True), 1, 3),
        (lambda: taper.feature_dropout(x(N, 1, 2), 0.5, True)[:, 0, 1], 1, 1),
        (lambda: taper.alpha_dropout(taper.randn(N), 0.3, True), 0, 1),
    ],
)
def test_distributions(draw, mean, variance):
    taper.manual_seed(0)
    values = draw().double().numpy()
    assert values.mean() == pytest.approx(mean, abs=5 * math.sqrt(variance / N))
    assert values.var() == pytest.approx(variance, rel=0.05)


def test_randperm_and_the_range_of_rand():
    order = taper.randperm(100).tolist()
    assert sorted(order) == list(range(100)) != order
    assert taper.rand(N, dtype=taper.bfloat16).max().item() < 1


def test_importing_needs_no_other_library():
    code = "import sys, taper, taper.export; taper.tensor([[1, 2]]).tolist()\n"
    code += "sys.exit(bool({'torch', 'numpy'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_export_mends_training_mode_and_a_batch_of_one(tmp_path):
    class Net(nn.Sequential):
        def forward(self, a, b):
            return super().forward(a - 2 * b)

    module, example = Net(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout()), torch.randn(1, 3)
    taper.export.module(module, example, example, path=tmp_path / "m.pt2")
    assert module.training and module[1].num_batches_tracked == 0
    for rows in (1, 7):
        a, b = torch.randn(2, rows, 3)
        assert_close_to_largest(taper.load(tmp_path / "m.pt2")(a, b), module.eval()(a, b))


def test_export_refuses_an_archive_that_is_right_only_at_its_example(tmp_path):
    class Baked(nn.Module):
        def forward(self, x):
            return x * (2 if torch.compiler.is_exporting() else x.shape[0])

    (tmp_path / "m.pt2").write_text("old")
    with pytest.raises(taper.Error, match=r"differs from eager for inputs of shapes \[\(3, 2\)\]"):
        taper.export.module(Baked(), torch.ones(2, 2), path=tmp_path / "m.pt2")
    assert os.listdir(tmp_path) == ["m.pt2"] and (tmp_path / "m.pt2").read_text() == "old"
