"""A program whose graph was changed is written as a new .pt2 archive, which PyTorch and Taper both run."""

import collections
import copy
import json
import zipfile

import pytest
import torch
import transformers as hf
from torch import nn

import taper
from cases import CASES, assert_same
from oracle import assert_close_to_largest, save, to_taper, to_torch
from small_configs import small_model

pytestmark = [pytest.mark.usefixtures("scratch"), pytest.mark.filterwarnings("ignore:.*training mode")]

FORMS = [(name, False) for name in CASES] + [
    pytest.param(name, True, marks=pytest.mark.repeat) for name in CASES if name != "constant_mutation"
]


def rewritten(source, target="new.pt2"):
    program = taper.load(source)
    taper._C._forget_archive(program)
    program.save(target)
    with zipfile.ZipFile(target) as archive:
        assert json.loads(archive.read("archive/extra/taper/export.json"))["version"] == 2
    return target


@pytest.mark.parametrize(("name", "decompose"), FORMS)
def test_each_trap_of_the_format(name, decompose):
    module, args, kwargs, dynamic_shapes, further = CASES[name]()
    original = save(
        "old.pt2", module, *args, kwargs=kwargs, dynamic_shapes=dynamic_shapes, decompose=decompose
    )
    path = rewritten(original)
    theirs, ours, eager = torch.export.load(path).module(), taper.load(path), CASES[name]()[0]
    for call in [(args, kwargs), *further]:
        calls = [copy.deepcopy(call), copy.deepcopy(call), to_taper(call)]
        with torch.no_grad():
            expected, *results = (f(*a, **k) for f, (a, k) in zip((eager, theirs, ours), calls))
        for network, result, inputs in zip((theirs, ours), results, calls[1:]):
            assert_same(to_torch((result, inputs)), (expected, calls[0]))
            state = to_torch(network.state_dict())
            assert_same({key: state[key] for key in eager.state_dict()}, dict(eager.state_dict()))
    before = taper.load(original)
    for attribute in ("input_names", "output_names", "training"):
        assert getattr(ours, attribute) == getattr(before, attribute)


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5))
        self.head = nn.Linear(4, 2).requires_grad_(False)

    def forward(self, x, mask=None):
        with torch.no_grad():
            scale = self.body[0](x).abs().mean()
        y = self.body(x if mask is None else x * mask) * scale
        return self.head(y) + (1 if self.training else 0)


def test_both_modes_and_all_that_an_export_adds():
    model, x = Blocks(), torch.randn(6, 4)
    taper.export.module(model, x, path="old.pt2", dynamic=(0,), extra_files={"labels.txt": "a\nb"})
    taper.load("old.pt2").save("old.taper")
    programs = [taper.load(path, trainable=True) for path in ("old.pt2", rewritten("old.taper"))]
    outcomes = []
    for program in programs:
        assert program.extra_files == {"labels.txt": "a\nb"} and not program.training
        taper.manual_seed(0)
        trained = program.train()(to_taper(x[:5]))
        trained.square().sum().backward()
        gradients = {name: p.grad for name, p in program.named_parameters()}
        outcomes.append(to_torch((trained, gradients, program.eval()(to_taper(x)), program.state_dict())))
    assert_same(*outcomes)
    assert outcomes[1][1]["head.weight"] is None

    exported = torch.export.load("new.pt2")
    assert [p.requires_grad for p in exported.parameters()] == [p.requires_grad for p in model.parameters()]
    tree = torch.export.unflatten(exported)
    assert {"body.0", "body.1", "head"} <= {name for name, _ in tree.named_modules()}
    for runnable in (tree, exported.run_decompositions().module()):
        assert_close_to_largest(runnable(x[:3]), model.eval()(x[:3]))


def test_an_export_of_training_mode_still_switches():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5)), torch.randn(6, 4)
    with pytest.warns(UserWarning, match="exported in training mode"):
        program = taper.load(rewritten(save("old.pt2", model, x)))
    assert program.training
    assert_close_to_largest(program.eval()(to_taper(x)), model.eval()(x))


def test_conditions_and_refusals_are_kept():
    class Attend(nn.Module):
        def forward(self, x, y):
            return nn.functional.scaled_dot_product_attention(x, y, y).view(-1, 8)

    x, rows = torch.randn(1, 4, 4), 2 * torch.export.Dim("half", max=8)
    path = rewritten(save("old.pt2", Attend(), x, x, dynamic_shapes=({1: rows}, {1: rows})))
    program = taper.load(path)
    for length, words in ((5, "whole number"), (18, "at most")):
        with pytest.raises(taper.Error, match=words):
            program(*[taper.ones(1, length, 4)] * 2)
    with pytest.raises(taper.Error, match="must be the same tensor"):
        program(taper.ones(1, 4, 4), taper.zeros(1, 4, 4))
    with pytest.raises(taper.Error, match="attention dropout"):
        program.train()
    with pytest.raises((AssertionError, RuntimeError)):
        torch.export.load(path).module()(*[torch.ones(1, 18, 4)] * 2)


Pair = collections.namedtuple("Pair", "low high")


def test_results_keep_their_classes():
    torch.utils._pytree._register_namedtuple(Pair, serialized_type_name="test_graph_writer.Pair")
    x = torch.randn(3)
    path = rewritten(save("old.pt2", lambda x: Pair(x.min(), x.max()), x))
    assert torch.export.load(path).module()(x).high == taper.load(path)(to_taper(x)).high.item() == x.max()

    model, ids = small_model("distilbert", hf.AutoModelForSequenceClassification), torch.arange(10).view(2, 5)
    taper.load(save("old.pt2", model, ids)).save("old.taper")
    assert_close_to_largest(torch.export.load(rewritten("old.taper")).module()(ids).logits, model(ids).logits)


def test_a_program_with_operators_that_pytorch_lacks_is_refused(tmp_path):
    program = taper.load(save("old.pt2", nn.Linear(32, 8), torch.randn(2, 32)))
    with pytest.raises(taper.Error, match=r"was quantized.*Save it as \.taper"):
        taper.quantize(program, "int4-weight").save("new.pt2")
    assert [path.name for path in tmp_path.iterdir()] == ["old.pt2"]
