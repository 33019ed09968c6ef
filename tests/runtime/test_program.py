"""Calling a program: input checks, state, weights that change, and what the optimizer does."""

import collections
import os
import re
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import taper
from oracle import assert_close_to_largest, save, to_torch
from taper import _C


def ones(*shape):
    return np.ones(shape, np.float32)


@pytest.fixture
def load(tmp_path):
    def export_and_load(module, *args, **options):
        return taper.load(save(tmp_path / f"m{len(os.listdir(tmp_path))}.pt2", module, *args, **options))

    return export_and_load


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.count = nn.Buffer(torch.tensor(10), persistent=False)

    def forward(self):
        self.count += 1
        return self.count


@pytest.mark.parametrize(
    ("args", "kwargs", "kind", "message"),
    [
        ((ones(1, 3),), {}, taper.Error, r"input 'input' has shape \[1, 3\], but dimension 1 was fixed at 8"),
        (
            (ones(2, 8),),
            {},
            taper.Error,
            "dimension 0 was fixed at 1 on export. Name it in .*`dynamic_shapes` with an example size of 2",
        ),
        ((ones(8),), {}, taper.Error, "exported for 2 dimensions"),
        ((np.ones((1, 8)),), {}, taper.Error, "has dtype float64, but the model was exported for float32"),
        ((None,), {}, TypeError, "must be a tensor, not None"),
        (("text",), {}, TypeError, "must be a tensor, not a string"),
        ((object(),), {}, TypeError, "input 'input': .*object"),
        ((np.array([["a"]]),), {}, TypeError, "dtype <U1"),
        ((), {}, TypeError, "argument 'input' is missing"),
        ((ones(1, 8),) * 2, {}, TypeError, "takes 1 positional arguments, but was given 2"),
        ((ones(1, 8),), {"mask": 1}, TypeError, "argument 'mask' is unexpected"),
    ],
)
def test_bad_input_is_refused_and_the_next_call_works(load, args, kwargs, kind, message):
    program = load(nn.Linear(8, 2), torch.ones(1, 8))
    with pytest.raises(kind, match=r"m0\.pt2: .*" + message):
        program(*args, **kwargs)
    assert program(input=ones(1, 8)).shape == (1, 2)


def test_ranges_equalities_and_guards(load):
    rows, columns = Dim("rows", min=3, max=8), Dim("columns", max=8)
    program = load(
        lambda a, b: a + b,
        torch.ones(4, 5),
        torch.ones(5),
        dynamic_shapes=({0: rows, 1: columns}, {0: columns}),
    )
    assert program(ones(8, 1), ones(1)).shape == (8, 1)
    for a, b, message in [
        (ones(3, 20), ones(20), r"input 'a' has shape \[3, 20\], but the export needs s\d+ to be at most 8"),
        (ones(2, 4), ones(4), "at least 3"),
        (ones(4, 4), ones(1), r"input 'b' has shape \[1\], .* must be 4 as input 'a' has shape \[4, 4\]"),
    ]:
        with pytest.raises(taper.Error, match=message):
            program(a, b)

    program = load(lambda x: x.reshape(4, -1), torch.ones(12), dynamic_shapes=({0: Dim.AUTO},))
    assert program(ones(20)).shape == (4, 5)
    with pytest.raises(taper.Error, match=r"has shape \[10\]"):
        program(ones(10))

    program = load(lambda x: x[::2], torch.ones(6), dynamic_shapes=({0: 2 * Dim("half", max=8)},))
    with pytest.raises(taper.Error, match=r"must be 2 \* s\d+ for some whole number"):
        program(ones(7))


@pytest.mark.parametrize("strict", [False, True])
def test_a_traced_branch_is_guarded_however_its_input_is_passed(load, strict):
    def branch(x):
        return x + 1 if x.shape[0] % 3 == 0 or x.shape[0] == 22 else x - 1

    class Starred(nn.Module):
        def forward(self, *inputs):
            return branch(inputs[1])

    class Nested(nn.Module):
        def forward(self, first, batch):
            return branch(batch["rows"][0])

    vary = {0: Dim.AUTO}
    for module, wrap, shapes in [
        (Starred(), lambda x: x, ((None, vary),)),
        (Nested(), lambda x: {"rows": [x]}, (None, {"rows": [vary]})),
    ]:
        program = load(module, torch.ones(1), wrap(torch.ones(4)), dynamic_shapes=shapes, strict=strict)
        assert program(ones(1), wrap(ones(5))).tolist() == [0] * 5
        for size in (6, 22):
            with pytest.raises(taper.Error, match="the export holds only where"):
                program(ones(1), wrap(ones(size)))


def test_keywords_constants_and_nesting(load):
    program = load(lambda *, a, b: a - b, kwargs={"a": torch.tensor(1.0), "b": torch.tensor(0.0)})
    assert program(b=np.float32(2), a=np.float32(5)).item() == 3
    program = load(lambda x, k: x["v"] * k, {"v": torch.ones(2)}, 3)
    assert program({"v": ones(2)}, 3).tolist() == [3, 3]
    assert program.input_names == ["x_v"]
    with pytest.raises(taper.Error, match="input 'k' is 4, but it was fixed at 3"):
        program({"v": ones(2)}, 4)
    with pytest.raises(TypeError, match="argument 'x' has no key 'v'"):
        program({"w": ones(2)}, 3)
    with pytest.raises(TypeError, match=r"exported with a dict of 1 items \('v'\), where it now has a list"):
        program([ones(2)], 3)


Pair = collections.namedtuple("Pair", ["low", "high"])
torch.utils._pytree._register_namedtuple(Pair, serialized_type_name="tests.Pair")


def test_output_classes(load):
    from transformers.modeling_outputs import BaseModelOutput

    assert load(lambda x: Pair(x - 1, x + 1), torch.ones(1))(ones(1)).high.item() == 2
    result = load(lambda x: BaseModelOutput(x + 1, attentions=(x * 3,)), torch.ones(1))(ones(1))
    assert list(result) == ["last_hidden_state", "attentions"] and result["attentions"][0].item() == 3


@pytest.mark.parametrize("index", [7, -1, 2**40])
def test_an_index_out_of_range_names_the_module(load, index):
    program = load(nn.Sequential(collections.OrderedDict(words=nn.Embedding(7, 2))), torch.tensor([0]))
    with pytest.raises(
        IndexError, match=f"words: embedding: index {index} is out of range for dimension 0 of size 7"
    ):
        program(np.array([index]))
    assert program(np.array([6])).shape == (1, 2)


def test_state_belongs_to_one_program(tmp_path):
    path = save(tmp_path / "m.pt2", Counter())
    program = taper.load(path)
    first, second = program(), program()
    assert (first.item(), second.item(), taper.load(path)().item()) == (11, 12, 11)
    twin = program.clone()
    assert (twin().item(), twin().item(), program().item()) == (13, 14, 13)
    program.reset()
    assert (program().item(), twin().item()) == (11, 15)


def test_calls_to_a_program_with_state_take_turns(load):
    program, seen = load(Counter()), []
    threads = [
        threading.Thread(target=lambda: seen.extend(program().item() for _ in range(500))) for _ in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(seen) == list(range(11, 2011))


@pytest.mark.parametrize("decompose", [False, True])
def test_mutations_keep_their_order_and_reach_strided_inputs(load, decompose):
    def step(d, s):
        d.copy_(s)
        s.view(-1).mul_(2)
        return d + 0

    program = load(step, torch.zeros(2, 2), torch.ones(2, 2), decompose=decompose)
    d, s = np.zeros((2, 2), np.float32), np.array([[1, 3], [2, 4]], np.float32).T
    program(d, s)
    assert (d.tolist(), s.tolist()) == ([[1, 2], [3, 4]], [[2, 4], [6, 8]])
    d.flags.writeable = False
    with pytest.raises(taper.Error, match="read-only"):
        program(d, s)


def test_inputs_of_any_layout(load):
    module = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Flatten(2))
    x = torch.randn(1, 2, 4, 5)
    program, array = load(module, x), x.numpy()
    for same in (np.asfortranarray(array), array[..., ::-1].copy()[..., ::-1], array.astype(">f4"), x):
        assert_close_to_largest(program(same), module(x))
        assert program(same).is_contiguous()


def test_packed_and_folded_weights_are_never_stale(load):
    module, x = nn.Sequential(nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3)).eval(), torch.randn(1, 2, 4, 4)
    program = load(module, x)
    program.state_dict()["1.running_mean"].add_(1)
    module[1].running_mean += 1
    assert_close_to_largest(program(x), module(x))

    lent = program.state_dict()["0.weight"].numpy()
    for _ in range(2):
        lent *= 2
        module[0].weight.data *= 2
        assert_close_to_largest(program(x), module(x))
    del lent
    assert _C._operators_run(program)[0] == "taper::packed_convolution"

    nn.init.normal_(module[0].weight)
    with pytest.raises(
        taper.Error, match=r"'0\.bias' must hold data of shape \[3\], not \[4\]; '1\.weight' is missing"
    ):
        program.load_state_dict({"0.weight": module[0].weight.data, "0.bias": ones(4)})
    program.load_state_dict(module.state_dict())
    assert_close_to_largest(program(x), module(x))


def test_a_result_never_shares_memory_with_the_program(load):
    class Net(nn.Linear):
        def forward(self):
            return self.weight.t(), self.bias * 2

    module = Net(2, 2)
    program = load(module)
    for result in program():
        result.zero_()
    assert_close_to_largest(program(), module())


def test_tied_weights_are_one_parameter(load):
    module = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    module[1].weight = module[0].weight
    program = load(module, torch.ones(2))
    assert len(list(program.parameters())) == 1
    next(program.parameters()).fill_(3)
    assert [t.sum().item() for t in program.state_dict().values()] == [12, 12]
    assert program(ones(2)).tolist() == [36, 36]


@pytest.mark.parametrize("decompose", [False, True])
def test_a_residual_block_becomes_two_packed_convolutions(load, decompose):
    from torchvision.models.resnet import BasicBlock

    module, x = BasicBlock(4, 4), torch.randn(2, 4, 6, 6)
    module(x)
    program = load(module.eval(), x, decompose=decompose)
    convolutions = ["taper::packed_convolution clamp", "taper::packed_convolution add clamp"]
    assert _C._operators_run(program) == [*convolutions, "aten::empty_strided", "aten::copy_"]
    assert_close_to_largest(program(x), module(x))


def test_constants_fold_and_a_write_blocks_fusion(load):
    class Net(nn.Linear):
        def forward(self, x):
            x = x.clone()
            y = nn.functional.linear(x, self.weight.t().exp(), self.bias)
            x.add_(1)[0].zero_()
            return nn.functional.gelu(y + x)

    module, x = Net(3, 3), torch.randn(2, 3)
    program = load(module, x)
    assert "aten::exp" not in _C._operators_run(program)
    assert_close_to_largest(program(x), module(x))


def test_subnormal_weights_give_the_same_result(load):
    module, x = nn.Conv2d(8, 8, 3), torch.randn(1, 8, 6, 6)
    module.weight.data[:, ::2] = 1e-41
    assert_close_to_largest(load(module, x)(x), module(x), 1e-6)


def test_training_mode_is_warned_of(load):
    with pytest.warns(UserWarning, match=r"training mode.*\.eval\(\)"):
        program = load(nn.Dropout(0.5), torch.ones(1000))
    assert set(program(ones(1000)).tolist()) == {0, 2}
    assert not torch.equal(*to_torch([program(ones(1000)), program(ones(1000))]))


def test_all_missing_operators_are_named(load):
    @torch.library.custom_op("tests::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    twice.register_fake(torch.empty_like)
    with pytest.raises(
        taper.Error, match="needs 2 operators that Taper does not have: aten::_neg_view, tests::twice"
    ):
        load(lambda x: torch.cond(x.sum() > 0, twice, lambda x: torch._neg_view(x) + 1, (x,)), torch.ones(2))


@pytest.mark.unsanitized
def test_memory_is_flat_over_new_lengths(load):
    def resident():
        return int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024

    module = nn.Sequential(nn.Linear(16, 256), nn.LayerNorm(256), nn.Linear(256, 4))
    program, x = load(module, torch.ones(3, 16), dynamic_shapes=({0: Dim.DYNAMIC},)), ones(4000, 16)
    for length in range(1, 4000, 2):
        program(x[:length])
    before = resident()
    for length in range(2, 4000, 2):
        program(x[:length])
    assert resident() - before < 16 << 20


def test_the_gil_is_released_during_a_run(load):
    """The loop ends only when another Python thread writes to its input."""

    def wait(flag):
        return torch.while_loop(
            lambda i: (flag.sum() == 0) & (i < 10**8), lambda i: (i + 1,), (torch.tensor(0),)
        )[0]

    program, flag = load(wait, torch.ones(1)), np.zeros(1, np.float32)
    threading.Timer(0.05, flag.fill, [1]).start()
    assert program(flag).item() < 10**8
