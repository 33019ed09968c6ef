"""taper.export writes the model that it was given, and train() trains that model or refuses."""

import contextlib
import copy
import os
import warnings
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn, randn

import taper
from trial import Net, call, load, python, same, theirs

pytestmark = pytest.mark.usefixtures("scratch")


def exported(module, *example, **options):
    taper.export.module(module, *example, path="m.pt2", **options)
    return taper.load("m.pt2")


def test_a_reranker_keeps_its_token_types():
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    assert python("-m", "taper.export", name, "-o", "m.pt2").returncode == 0
    inputs = transformers.AutoTokenizer.from_pretrained(name)(
        "When do tides turn?", "Tides turn about every six hours.", return_tensors="pt"
    )
    program, model = (
        taper.load("m.pt2"),
        transformers.AutoModelForSequenceClassification.from_pretrained(name),
    )
    same(
        theirs(program(**{key: inputs[key] for key in program.input_names})),
        model(**inputs).logits,
        atol=1e-3,
    )
    same(theirs(program(inputs.input_ids)), model(inputs.input_ids).logits, atol=1e-3)


def test_weights_keep_their_names():
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=50, bos_token_id=0, eos_token_id=0)
    )
    model.save_pretrained("tiny")
    assert python("-m", "taper.export", "tiny", "-o", "m.pt2").returncode == 0
    assert set(model.state_dict()) <= set(taper.load("m.pt2").state_dict())
    ids = torch.randint(50, (1, 5))
    same(call(taper.load("m.pt2"), ids), model.eval()(ids).logits)


def test_each_input_may_have_its_own_dynamic_axes():
    model = Net(lambda tokens, side: tokens.sum(1, keepdim=True) + side @ torch.ones(5, 2))
    program = exported(model, randn(1, 4), randn(1, 5), dynamic=[(0, 1), (0,)])
    tokens, side = randn(3, 9), randn(3, 5)
    same(call(program, tokens, side), model(tokens, side))
    with pytest.raises(taper.Error, match="dimension 1 was fixed at 5"):
        program(tokens, randn(3, 6))
    for dynamic in ([(0, 1)], [0, (0,)]):
        with pytest.raises(TypeError, match="a tuple of axes for each of the 2 inputs"):
            exported(model, tokens, side, dynamic=dynamic)


def test_a_size_of_one_is_checked_where_it_lies_on_different_axes():
    model = Net(lambda a, b: a + b.T if a.shape[0] > 1 else a - b.T)
    program = exported(model, randn(3, 4), randn(4, 3), dynamic=[(0,), (1,)])
    with pytest.raises(taper.Error, match="holds only where"):
        program(randn(1, 4), randn(4, 1))


def test_an_example_that_caps_a_size_is_warned_of():
    model = Net(lambda x: x + 1 if x.shape[0] <= 6 else x)
    with pytest.warns(UserWarning, match="refuses sizes above the example's") as caught:
        exported(model, randn(6, 4))
    assert __file__ in [warning.filename for warning in caught]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "the export refuses sizes")
        exported(model, randn(4, 4))


def test_the_example_itself_is_checked():
    model, x = Net(lambda x: x / x.norm(dim=0) if x.shape[0] > 1 else x), randn(1, 4)
    with pytest.raises(taper.Error, match=r"differs from eager for inputs of shapes \[\(1, 4\)\]"):
        exported(model, x)
    assert os.listdir() == []
    with pytest.raises(taper.Error, match="holds only where"):
        exported(model, randn(3, 4))(x)


@pytest.mark.parametrize(
    "layer",
    [
        "GRU(8, 8, batch_first=True)",
        "LSTM(8, 6, 2, dropout=0.5, bidirectional=True, proj_size=3)",
        "RNN(8, 5, 2)",
    ],
)
def test_a_recurrent_layer_with_a_varying_length(layer):
    model, x = eval(layer, vars(nn)).eval(), randn(5, 9, 8)
    program = exported(model, randn(1, 16, 8), dynamic=(0, 1))
    same(theirs(program(x)[0]), model(x)[0])
    program.train().requires_grad_()(x)[0].sum().backward()


def test_a_no_grad_block_survives_export():
    def f(self, x):
        with torch.no_grad():
            target = self.teacher(x)
        return (self.student(x) - target) ** 2

    program = exported(Net(f, teacher=nn.Linear(4, 4), student=nn.Linear(4, 4)), randn(6, 4)).requires_grad_()
    program(randn(6, 4)).sum().backward()
    assert dict(program.named_parameters())["teacher.bias"].grad is None


def test_a_custom_backward_is_kept_or_its_gradient_refused():
    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x * 1)
        backward = staticmethod(lambda context, grad: -grad)

    program, x = exported(Net(lambda x: Reverse.apply(x * 2)), randn(2, 3)), taper.ones(2, 3)
    assert program(x).tolist() == [[2] * 3] * 2
    with pytest.raises(taper.Error, match=r"passes through Reverse.*approximate_training"):
        program(x.requires_grad_())

    # What comes after it still trains.
    program = exported(
        Net(
            lambda self, x: self.head(Reverse.apply(self.body(x))), body=nn.Linear(3, 3), head=nn.Linear(3, 1)
        ),
        randn(2, 3),
    )
    bias = dict(program.named_parameters())["head.bias"].requires_grad_()
    program(taper.ones(2, 3)).sum().backward()
    assert bias.grad.tolist() == [2]


class FrozenNorm(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        self[0].eval()
        return self


@pytest.mark.parametrize("name", ["frozen norm", "cumulative norm"])
def test_train_is_the_modules_own(name):
    model = FrozenNorm(nn.BatchNorm1d(4)) if name == "frozen norm" else nn.BatchNorm1d(4, momentum=None)
    x = randn(16, 4) * 3 + 1
    program = exported(copy.deepcopy(model), x)
    model.train(), program.train()
    same(call(program, x), model(x))
    for key, buffer in model.named_buffers():
        same(theirs(program.state_dict()[key]), buffer)


def attention():
    return Net(lambda self, x: self.layer(x, x, x)[0], layer=nn.MultiheadAttention(8, 2, dropout=0.5))


def test_attention_drops_out_in_training():
    program, x = exported(attention(), randn(5, 2, 8)).train(), randn(5, 2, 8)
    assert not call(program, x).equal(call(program, x))


def test_a_plain_export_does_not_train_without_its_attention_dropout():
    program, x = load(attention(), randn(5, 2, 8)), randn(5, 2, 8)
    with pytest.raises(taper.Error, match=r"attention dropout.*taper.export.*approximate_training"):
        program.train()
    assert not program.training and load(attention(), x, approximate_training=True).train().training


def test_noise_is_no_sign_of_training_mode():
    model = Net(lambda self, x: (self.drop(x), x + torch.randn_like(x)), drop=nn.Dropout(0.5))
    program, x = load(model, randn(8, 16)), randn(8, 16)
    same(theirs(program.eval()(x)[0]), x)
    assert (program.train()(x)[0].numpy() == 0).any()


def test_assigning_a_head_is_not_ignored():
    program = exported(Net(lambda self, x: self.fc(x), fc=nn.Linear(4, 1000)), randn(2, 4))
    program.fc = taper.nn.Linear(4, 5)
    assert program(taper.ones(2, 4)).allclose(program.fc(taper.ones(2, 4))) and program.fc.out_features == 5
    program.note = "anything else may be attached"


def test_code_under_self_training_survives_every_way_of_saving():
    def f(self, x):
        y = self.layer(x)
        if not self.training:
            return y + torch.tensor([1.0, 2.0])
        self.count += 1
        return {"y": y * torch.tensor([3.0, 5.0]), "auxiliary": y.sum()}

    model, x = Net(f, layer=nn.Linear(2, 2), count=torch.zeros(())), randn(3, 2)
    program = exported(model, x, extra_files={"note": "mine"})
    assert model.training and model.count == 0 and program.extra_files == {"note": "mine"}
    assert str(Path(__file__).parent).encode() not in Path("m.pt2").read_bytes()
    program.save("m.taper"), taper.load("m.taper").save("back.pt2")
    same(torch.export.load("back.pt2").module()(x), model.eval()(x))
    for loaded in (program, taper.load("m.taper"), taper.load("back.pt2")):
        same(call(loaded, x), model.eval()(x))
        same(theirs(loaded.train()(x)["y"]), model.train()(x)["y"])
        assert loaded.output_names == ["y", "auxiliary"] and loaded.state_dict()["count"].item() == 1


def test_a_random_model_trains_as_eager_does():
    from torchvision.ops import StochasticDepth

    def f(self, x):
        return x + self.depth(self.block(x)) + self.channels(x) * torch.randn_like(x)

    block = nn.TransformerEncoderLayer(8, 2, 16, 0.3, batch_first=True)
    model, x = (
        Net(f, block=block, depth=StochasticDepth(0.5, "row"), channels=nn.Dropout1d(inplace=False)),
        randn(4, 5, 8),
    )
    program = exported(model, x, dynamic=(0, 1)).requires_grad_()
    program.train()(x).sum().backward(), program.eval()(x).sum().backward()
    assert all(p.grad is not None for p in program.parameters())


def hooked(x):
    y = x * 2
    if y.requires_grad and not torch.compiler.is_exporting():
        y.register_hook(lambda grad: grad * 1.1)
    return y.sin()


def inference_block(x):
    with torch.inference_mode():
        y = x.sin()
    return x + y


@pytest.mark.parametrize("function", [hooked, inference_block])
def test_a_gradient_that_the_graph_does_not_reproduce_is_refused(function):
    x = randn(2, 3)
    program = exported(Net(function), x)
    same(call(program, x), function(x))
    with pytest.raises(taper.Error, match="differs from eager's"):
        program(taper.ones(2, 3).requires_grad_())


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (
            lambda self, x: x + 1 if not self.training or x.sum() > 0 else x,
            "does not export in training mode",
        ),
        (
            lambda self, x: x + (self.training and torch.compiler.is_exporting()),
            "output 0 of the export differs",
        ),
        (
            lambda self, x: [self.n.add_(int(self.training and not torch.compiler.is_exporting())), x + 1][1],
            "'n' differs",
        ),
    ],
)
def test_a_training_mode_that_cannot_be_reproduced_is_refused(function, message):
    model, x = Net(function, n=torch.zeros(())), randn(2, 3)
    exported(model, x).save("m.taper")
    for program in map(taper.load, ("m.pt2", "m.taper")):
        same(call(program, x), model.eval()(x))
        with pytest.raises(taper.Error, match=message):
            program.train()


def test_a_plain_archive_refuses_what_else_eval_mode_hides():
    with pytest.raises(taper.Error, match="cumulative average"):
        load(nn.BatchNorm1d(4, momentum=None), randn(3, 4)).train()
    for layer, lost in (nn.Dropout(), True), (nn.ReLU(), False):
        exported = torch.export.export(nn.Sequential(nn.Linear(2, 2), layer).eval(), (randn(3, 2),))
        torch.export.save(exported.run_decompositions(), "m.pt2")
        with pytest.raises(taper.Error, match="no trace of dropout") if lost else contextlib.nullcontext():
            taper.load("m.pt2").train()


@pytest.mark.parametrize("through_helper", [False, True])
def test_a_plain_archive_refuses_a_custom_backward_that_its_tracebacks_show(through_helper):
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x.view_as(x)

    def reverse(x):
        return Reverse.apply(x)

    class Adversary(nn.Sequential):
        def forward(self, x):
            if through_helper:
                return self[1](reverse(self[0](x)))
            features = Reverse.apply(self[0](x))
            return self[1](features)

    program = load(Adversary(nn.Linear(2, 2), nn.Linear(2, 2)), randn(3, 2))
    dict(program.named_parameters())["1.bias"].requires_grad_()
    assert program(taper.ones(3, 2)).requires_grad
    with pytest.raises(taper.Error, match=r"gradient of '0\.weight'.*autograd\.Function"):
        program.requires_grad_()(taper.ones(3, 2))


@pytest.mark.parametrize("strict", [False, True])
def test_a_modules_forward_is_not_taken_for_a_custom_backward(strict):
    class Doubled(nn.Linear):
        def forward(self, x):
            return super().forward(x) * 2

    class Tripled(Doubled):
        def forward(self, x):
            return super().forward(x) * 1.5

    torch.export.save(
        torch.export.export(nn.Sequential(Tripled(2, 1)), (randn(3, 2),), strict=strict), "m.pt2"
    )
    program = taper.load("m.pt2").requires_grad_()
    program(taper.ones(3, 2)).sum().backward()
    assert dict(program.named_parameters())["0.bias"].grad.item() == 9


@pytest.mark.parametrize("make", [load, exported])
def test_a_file_saved_in_training_mode_warns_at_load(make):
    program = make(nn.Sequential(nn.Linear(2, 2), nn.Dropout()), randn(3, 2))
    program.train().save("m.taper")
    with pytest.warns(UserWarning, match=r"saved in training mode.*\.eval\(\)"):
        program = taper.load("m.taper")
    program.eval().save("m.taper")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert not taper.load("m.taper").training


def test_quantizing_keeps_both_modes():
    def f(self, x):
        return self.last(self.first(x).relu()) * (3 if self.training else 1)

    model, x = Net(f, first=nn.Linear(32, 32), last=nn.Linear(32, 4)), randn(16, 32)
    program = exported(model, x)
    prepared = taper.ao.quantization.prepare_qat(program, "int8-static", calibration=[(x,)])
    for small in (prepared, taper.ao.quantization.convert(prepared), taper.quantize(program, "int4-weight")):
        small.save("q.taper")
        small = taper.load("q.taper")
        same(call(small.train(), x), 3 * call(small.eval(), x), atol=1e-4)
