"""Autocast, as a mode and as a program's precision, and models that are stored in 16 bits."""

import threading

import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

import taper
from operator_checks import ask_pytorch, taper_operator
from oracle import (
    assert_close_to_largest,
    assert_same_in_both,
    data,
    is_compiled,
    loss_of,
    save,
    to_taper,
    to_torch,
)
from samples import Sampler
from taper import _C
from training_table import ROWS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def dtypes(result):
    return [t.dtype for t in pytree.tree_leaves(to_torch(result)) if isinstance(t, torch.Tensor)]


def test_each_operator_gives_the_type_that_it_does_in_pytorch():
    wrong, compared = set(), 0
    for name, rows in ROWS.items():
        for row in rows if name.startswith("aten::") and "backward" not in name else ():
            for dtype in () if row.oracle else (torch.float32, torch.bfloat16):
                with torch.autocast("cpu"):
                    answer = ask_pytorch(name, row, Sampler("small", dtype))
                if answer:
                    (args, kwargs), compared = to_taper(answer[0]), compared + 1
                    try:
                        with taper.autocast("cpu"):
                            found = dtypes(taper_operator(name)(*args, **kwargs))
                    except taper.Error as error:
                        found = str(error)
                    if found != dtypes(answer[2]):
                        wrong.add(f"{name} on {dtype}: {found}, not {dtypes(answer[2])}")
    assert not wrong and compared > 2000, "\n".join(sorted(wrong))


def test_blocks_nest_and_keep_to_their_device_and_thread():
    def script(library):
        x, seen = data(library, 4, 4), []

        def note():
            seen.append(f"{(x @ x).dtype} {library.is_autocast_enabled('cpu')}".split(".")[1])

        with library.autocast("cpu"):
            for options in ({"enabled": False}, {"dtype": library.float16}, {}):
                with library.autocast("cpu", **options):
                    note()
            (thread := threading.Thread(target=note)).start(), thread.join()
            with pytest.raises(ZeroDivisionError), library.autocast("cpu", enabled=False):
                divmod(1, 0)
            mixed = [
                library.cat([x, x @ x]),
                x.index_copy(0, library.arange(4), x @ x),
                x.double() @ x.double(),
            ]
            note()
        library.autocast("cuda")(note)()
        library.autocast("cpu")(note)()
        return seen, mixed

    assert_same_in_both(script, rtol=0.02, atol=0.02)
    with pytest.raises(taper.Error, match="bfloat16 or float16"):
        taper.autocast("cpu", taper.float32)


@pytest.mark.parametrize("way", ["plain", "compiled", "checkpointed"])
def test_training_keeps_float32_weights_and_gradients(way):
    def script(library):
        x, w, b = data(library, 6, 8), data(library, 8, 8, seed=1, grad=True), data(library, 8, grad=True)

        def forward(x):
            hidden = library.nn.functional.linear(x, w, b).relu() @ w / 8
            return library.nn.functional.mse_loss(hidden, x), hidden

        if library is taper and way != "plain":
            plain = forward
            forward = (
                taper.compile(plain)
                if way == "compiled"
                else lambda x: taper.utils.checkpoint.checkpoint(plain, x)
            )
        with library.autocast("cpu"):
            loss, hidden = forward(x)
        loss.backward()
        return loss, hidden, w.grad, b.grad

    assert_same_in_both(script, rtol=0.02, atol=0.004)


def test_a_write_keeps_its_gradient():
    def script(library):
        x, rows = data(library, 4, 3, grad=True), data(library, 2, 3, seed=1, grad=True)
        with library.autocast("cpu"):
            y = (x * 2).index_copy_(0, library.arange(2), rows)
        y.square().sum().backward()
        return x.grad, rows.grad

    assert_same_in_both(script)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.filter, self.norm = nn.Conv1d(6, 32, 3, padding=1), nn.BatchNorm1d(32)
        self.block, self.exact = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), nn.Linear(6, 6)
        self.register_buffer("cache", torch.zeros(4, 9, 32))

    def forward(self, x):
        y = self.norm(self.filter(x)).mT
        self.cache.index_copy_(0, torch.arange(2), y[:2].detach().to(self.cache.dtype))
        with torch.autocast("cpu", enabled=False):
            exact = self.exact(x.mT)
        return self.block(y), y.to(x.dtype).softmax(-1), exact


@pytest.mark.parametrize("way", ["precision", "block", "interpreted", "float16"])
def test_programs(way, tmp_path):
    torch.manual_seed(0)
    module, x = Net().eval(), torch.randn(5, 6, 9)
    path = save(tmp_path / "m.pt2", module, x[:3], dynamic_shapes=({0: torch.export.Dim("n", min=3)},))
    is_block, low = way in ("block", "float16"), torch.float16 if way == "float16" else torch.bfloat16
    program = taper.load(path, optimize=way != "interpreted", precision=None if is_block else "bfloat16")
    with torch.autocast("cpu", low):
        expected = module(x)
    for tracked in (False, True):
        with taper.autocast("cpu", to_taper(low), enabled=is_block):
            actual = program.requires_grad_(tracked)(x)
        assert_close_to_largest(actual, expected, 0.03)
        assert_close_to_largest(actual[2], expected[2], 1e-5)
        assert_close_to_largest(dict(program.named_buffers())["cache"], module.cache, 0.02)
    loss_of(taper, actual).backward(), loss_of(torch, expected).backward()
    assert is_compiled() == (way != "interpreted")
    for name in ("filter.weight", "block.linear2.weight"):
        assert_close_to_largest(
            dict(program.named_parameters())[name].grad, module.get_parameter(name).grad, 0.1
        )
    if is_block:
        assert_close_to_largest(program(x), module(x), 1e-5)


@pytest.mark.parametrize(
    ("queries", "keys", "features"), [(17, 1, 16), (50, 67, 32), (601, 601, 80), (33, 35, 6)]
)
def test_attention_may_round(queries, keys, features):
    torch.manual_seed(0)
    q, k, v = (
        torch.randn(2, length, heads, features).transpose(1, 2)
        for length, heads in ((queries, 4), (keys, 2), (keys, 2))
    )
    for mask, causal in (
        (None, False),
        (None, True),
        (torch.arange(keys).expand(2, 4, queries, keys) >= keys // 3, False),
    ):
        actual = taper_operator("taper::attention")(
            *to_taper([q, k, v, mask]), causal, None, True, None, 0.0, True, True
        )
        assert_close_to_largest(
            actual,
            nn.functional.scaled_dot_product_attention(q, k, v, mask, 0, causal, enable_gqa=True),
            0.02,
        )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_weights_stay_at_16_bits(dtype, tmp_path):
    module = (
        nn.Sequential(nn.Conv1d(4, 32, 3), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(10, 70)).eval().to(dtype)
    )
    x = torch.randn(2, 4, 12, dtype=dtype)
    program = taper.load(
        save(tmp_path / "m.pt2", module, x), precision="bfloat16" if dtype == torch.float32 else None
    )
    assert sum("low_precision_matmul" in call for call in _C._operators_run(program)) == 2
    assert_close_to_largest(
        program(x).to(to_taper(dtype)), module(x), 0.002 if dtype == torch.float16 else 0.02
    )
