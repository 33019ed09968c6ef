"""Layers, containers, initializers and data loading, beside PyTorch's."""

import collections
import copy
import functools
import inspect
import pickle
import types

import numpy as np
import pytest
import torch

import taper
from layer_calls import gradients, names_for
from oracle import assert_same_in_both, data, to_torch

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# An expression that makes the layer, and the arguments of a call. x() is data, i() indices and m() a mask.
CAUSAL = "nn.Transformer.generate_square_subsequent_mask(5)"
LAYERS = [
    *(
        (f"{name}()", "x(3, 4) * 3")
        for name in """Identity ReLU ReLU6 LeakyReLU PReLU ELU CELU SELU GELU SiLU Mish GLU Sigmoid LogSigmoid
        Tanh Hardtanh Hardsigmoid Hardswish Softplus""".split()
    ),
    *(
        (layer, "x(3, 4) * 1")
        for layer in [
            "ReLU(True)",
            "LeakyReLU(0.2, True)",
            "GELU('tanh')",
            "Softmax(0)",
            "LogSoftmax(dim=1)",
            "PReLU(4)",
            "Linear(4, 2)",
            "Linear(4, 2, bias=False)",
            "BatchNorm1d(4)",
            "LayerNorm(4)",
            "RMSNorm(4)",
            "Unflatten(1, (2, 2))",
        ]
    ),
    *(
        (f"{name}(0.0)", "x(2, 4, 5)")
        for name in ("Dropout", "Dropout1d", "Dropout2d", "Dropout3d", "AlphaDropout")
    ),
    *(
        (layer.replace("#", str(n)), f"x(2, 4, *[6] * {n})")
        for n in (1, 2, 3)
        for layer in [
            "Conv#d(4, 6, 3, 2, 1, groups=2)",
            "Conv#d(4, 2, 2, padding='same', padding_mode='circular')",
            "ConvTranspose#d(4, 2, 3, 2, 1, 1)",
            "BatchNorm#d(4, momentum=None)",
            "InstanceNorm#d(4, affine=True, track_running_stats=True)",
            "MaxPool#d(2)",
            "MaxPool#d(3, 2, 1, return_indices=True)",
            "AvgPool#d(3, 2, 1)",
            "AdaptiveAvgPool#d(4)",
            "AdaptiveMaxPool#d(4)",
        ]
    ),
    *(
        (layer, "x(2, 4, 5, 6)")
        for layer in [
            "Flatten()",
            "PixelShuffle(2)",
            "ZeroPad2d(2)",
            "ReflectionPad2d((1, 2, 0, 3))",
            "ReplicationPad2d(1)",
            "GroupNorm(2, 4)",
            "LayerNorm([5, 6], bias=False)",
            "BatchNorm2d(4, track_running_stats=False)",
            "Conv2d(4, 4, (3, 1), padding=1, padding_mode='reflect')",
            "Upsample(scale_factor=1.5, mode='bilinear')",
            "Sequential(nn.Conv2d(4, 2, 3), nn.ReLU(), nn.Flatten())",
        ]
    ),
    ("Bilinear(4, 3, 2)", "x(5, 4), x(5, 3)"),
    ("Embedding(7, 3, padding_idx=-1)", "i(7, 4, 5)"),
    *(
        (f"{name}(reduction='{how}')", "x(3, 4), x(3, 4).sigmoid().detach()")
        for name in (
            "MSELoss",
            "L1Loss",
            "SmoothL1Loss",
            "HuberLoss",
            "BCEWithLogitsLoss",
            "KLDivLoss",
            "CrossEntropyLoss",
        )
        for how in ("mean", "none")
    ),
    ("KLDivLoss(reduction='batchmean')", "x(3, 4), x(3, 4).sigmoid()"),
    ("BCELoss()", "x(3, 4).sigmoid(), i(2, 3, 4).float()"),
    ("CrossEntropyLoss(torch.arange(4.0), ignore_index=1, label_smoothing=0.1)", "x(9, 4), i(4, 9)"),
    ("NLLLoss(reduction='sum')", "x(9, 4, 2), i(4, 9, 2)"),
    ("MarginRankingLoss(0.5)", "x(9), x(9), i(2, 9) * 2 - 1"),
    ("CosineEmbeddingLoss()", "x(9, 3), x(9, 3), i(2, 9) * 2 - 1"),
    ("TripletMarginLoss()", "x(9, 3), x(9, 3), x(9, 3)"),
    ("AdaptiveLogSoftmaxWithLoss(16, 20, [5, 10])", "x(30, 16), i(20, 30)"),
    ("AdaptiveLogSoftmaxWithLoss(8, 9, [2, 3, 8], 2.0, True)", "x(8), torch.tensor(4)"),
    ("LinearCrossEntropyLoss(4, 5)", "x(9, 4), i(5, 9)"),
    ("LinearCrossEntropyLoss(4, 5, bias=True, weight=torch.arange(5.0), ignore_index=1)", "x(9, 4), i(5, 9)"),
    ("LinearCrossEntropyLoss(4, 5, reduction='none', label_smoothing=0.1)", "x(4), x(5).softmax(0).detach()"),
    ("LinearCrossEntropyLoss(4, 5, options=nn.LinearCrossEntropyOptions())", "x(9, 4), i(5, 9)"),
    ("CosineSimilarity()", "x(9, 3), x(9, 3)"),
    ("RNN(4, 3, 2, 'relu')", "x(5, 2, 4), x(2, 2, 3)"),
    ("GRU(4, 3, bias=False, bidirectional=True)", "x(5, 4)"),
    ("LSTM(4, 3, 2, batch_first=True, bidirectional=True, proj_size=2)", "x(5, 2, 4)"),
    ("LSTM(4, 3)", "x(5, 2, 4), (x(1, 2, 3), x(1, 2, 3))"),
    ("RNNCell(4, 3)", "x(2, 4)"),
    ("GRUCell(4, 3, False)", "x(4), x(3)"),
    ("LSTMCell(4, 3)", "x(2, 4), (x(2, 3), x(2, 3))"),
    ("MultiheadAttention(8, 2)", "*[x(5, 2, 8)] * 3, m(2, 5)"),
    ("MultiheadAttention(8, 2, batch_first=True)", f"*[x(2, 5, 8)] * 3, None, False, {CAUSAL}, True, True"),
    (
        "MultiheadAttention(8, 2, add_bias_kv=True, add_zero_attn=True, kdim=3, vdim=4)",
        "x(5, 8), x(6, 3), x(6, 4), None, True, m(2, 5, 6), False",
    ),
    ("TransformerEncoderLayer(8, 2, 16, 0.0, 'gelu', norm_first=True)", f"x(5, 2, 8), {CAUSAL}"),
    ("TransformerEncoderLayer(8, 2, 16, 0.0, nn.functional.silu, bias=False)", "x(5, 2, 8), None, m(2, 5)"),
    ("TransformerEncoderLayer(8, 2, 16, 0.0, nn.PReLU())", "x(5, 8)"),
    ("TransformerDecoderLayer(8, 2, 16, 0.0)", "x(5, 2, 8), x(3, 2, 8)"),
    ("TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, 0.0), 2)", f"x(5, 2, 8), {CAUSAL}"),
    (
        "TransformerDecoder(nn.TransformerDecoderLayer(8, 2, 16, 0.0), 2, nn.LayerNorm(8))",
        "x(5, 2, 8), x(3, 2, 8)",
    ),
    ("Transformer(8, 2, 1, 2, 16, 0.0, batch_first=True)", f"x(2, 3, 8), x(2, 5, 8), None, {CAUSAL}"),
]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("layer", "arguments"), LAYERS)
def test_layer(layer, arguments, compiled):
    state = {}

    def run(library):
        names, inputs = names_for(library)
        module = copy.deepcopy(eval(f"nn.{layer}", names))
        if library is torch:
            state.update(copy.deepcopy(module.state_dict()))
        module.load_state_dict(state)
        module = pickle.loads(pickle.dumps(module))
        call, results = taper.compile(module) if compiled and library is taper else module, []
        for training in (True, False):
            inputs.clear()
            outputs = call.train(training)(*eval(f"({arguments},)", names))
            results.append((outputs, gradients(library, outputs, [*inputs, *module.parameters()])))
        return results, list(module.state_dict().items()), [name for name, _ in module.named_parameters()]

    assert_same_in_both(run, atol=3e-5)


CPP_KINDS = taper._C._cpp_layers.signatures
CPP_LAYERS = [row for row in LAYERS if row[0].split("(")[0] in CPP_KINDS and "nn." not in row[0]]
CPP = types.SimpleNamespace(
    **{kind: functools.partial(taper._C._cpp_layers.build, kind) for kind in CPP_KINDS}
)


@pytest.mark.parametrize(("layer", "arguments"), CPP_LAYERS)
def test_the_layer_of_cpp(layer, arguments):
    def seeded(nn):
        taper.manual_seed(0)
        return eval(f"nn.{layer}", {"nn": nn, "torch": taper})

    def listed(module):
        return [(name, t.tolist()) for name, t in module.state_dict().items()]

    def run(library):
        names, inputs = names_for(library)
        module, results = seeded(CPP), []
        if library is torch:
            state, module = to_torch(module.state_dict()), eval(f"nn.{layer}", names)
            module.load_state_dict(state)
        for training in (True, False):
            inputs.clear()
            outputs = module.train(training)(*eval(f"({arguments},)", names))
            results.append((outputs, gradients(library, outputs, [*inputs, *module.parameters()])))
        return results, list(module.state_dict().items())

    assert listed(seeded(CPP)) == listed(seeded(taper.nn))
    assert_same_in_both(run, atol=3e-5)


def test_every_layer_of_cpp_has_a_row_and_the_defaults_of_pytorch():
    built_of_layers = {"Sequential", "TransformerEncoder", "TransformerDecoder"}
    assert {layer.split("(")[0] for layer, _ in CPP_LAYERS} == set(CPP_KINDS) - built_of_layers
    for kind, signature in CPP_KINDS.items():
        theirs = inspect.signature(getattr(torch.nn, kind)).parameters
        for name, _, default in (word.partition("=") for word in signature.split()):
            if default and name in theirs and name != "activation":
                assert str(theirs[name].default) == default or theirs[name].default == float(default), kind


def defaults_of(function):
    """A default that is a function is compared by its name."""
    parameters = inspect.signature(function).parameters.values()
    return [(p.name, getattr(p.default, "__name__", p.default)) for p in parameters]


@pytest.mark.parametrize("name", [name for name in dir(taper.nn) if name[0].isupper() and name != "RNNBase"])
def test_a_layer_has_the_arguments_of_pytorch(name):
    for method in (
        ("__new__",) if issubclass(getattr(taper.nn, name), taper.Tensor) else ("__init__", "forward")
    ):
        ours, theirs = (defaults_of(getattr(getattr(t.nn, name), method, id)) for t in (taper, torch))
        if not {"args", "kwargs"} & {key for key, _ in ours + theirs}:
            assert ours == [item for item in theirs if item[0] not in ("min_value", "max_value")], method


def test_a_function_has_the_arguments_of_pytorch():
    for name, ours in vars(taper.nn.functional).items():
        theirs = getattr(torch.nn.functional, name, None)
        if name[0] != "_" and inspect.isfunction(ours) and inspect.isfunction(theirs):
            wanted = [item for item in defaults_of(theirs) if item[0] not in ("args", "kwargs")]
            for got, want in zip(defaults_of(ours), wanted):
                assert got == want or (got[0], want[1]) == (want[0], "_empty"), name
            assert len(defaults_of(ours)) >= len(wanted), name


@pytest.mark.parametrize(
    "layer",
    [
        "Linear(300, 200)",
        "Conv2d(30, 200, 3)",
        "ConvTranspose1d(300, 200, 3)",
        "Embedding(99, 99, 5)",
        "Bilinear(20, 9, 300)",
        "LSTM(50, 100)",
        "BatchNorm1d(3)",
        "PReLU()",
        "Transformer(200, 2, 1, 1, 300)",
    ],
)
def test_initial_values(layer):
    def run(library):
        library.manual_seed(0)
        values = [t.float() for t in eval(f"library.nn.{layer}").state_dict().values()]
        return [t.square().mean().sqrt() for t in values]

    assert_same_in_both(run, rtol=0.15)


@pytest.mark.parametrize(
    "call",
    [
        "uniform_(t, -1, 3)",
        "normal_(t, 1, 2)",
        "trunc_normal_(t, 0, 2, -1, 3)",
        "trunc_normal_(t, 0, 1, 2, 9)",
        "trunc_normal_(t, std=0.02)",
        "xavier_uniform_(t, 2)",
        "xavier_normal_(t)",
        "kaiming_uniform_(t, a=2)",
        "kaiming_normal_(t, mode='fan_out', nonlinearity='relu')",
        "orthogonal_(t, 2)",
        "constant_(t, 3)",
        "ones_(t)",
        "zeros_(t)",
        "eye_(t[0].detach())",
        "dirac_(t, 3)",
        "sparse_(t.flatten(1).detach(), 0.3, 2)",
    ],
)
def test_initializers(call):
    def run(library):
        library.manual_seed(0)
        t = eval(f"init.{call}", {"init": library.nn.init, "t": library.zeros(90, 70, 9, requires_grad=True)})
        size = t.square().mean().sqrt() + 1e-9
        return size.log(), t.mean() / size, (t**4).mean() / size**4 / 3

    assert_same_in_both(run, rtol=0.02, atol=0.02)


def test_orthogonal_rows():
    t = taper.nn.init.orthogonal_(taper.empty(5, 9))
    assert (t @ t.T).allclose(taper.eye(5), atol=1e-6)


@pytest.mark.parametrize(
    "call",
    [
        "relu(x(3, 4) * 1, True)",
        "leaky_relu(x(3, 4), 0.3)",
        "hardtanh(x(3, 4), max_val=0.5)",
        "gelu(x(3, 4), approximate='tanh')",
        "softmax(x(3, 4), dim=-1)",
        "log_softmax(x(3, 4), 0)",
        "normalize(x(3, 4), 1, 0)",
        "dropout(x(3, 4), training=False)",
        "linear(x(3, 4), x(2, 4))",
        "conv2d(x(1, 2, 5, 5), x(3, 2, 3, 3), padding='same')",
        "pad(x(3, 4), (1, 2), value=3)",
        "max_pool2d(x(2, 5, 5), 2)",
        "max_pool1d(x(2, 5), 2, return_indices=True)",
        "avg_pool2d(x(2, 5, 5), 2, padding=1)",
        "adaptive_avg_pool2d(x(2, 5, 5), 1)",
        "adaptive_max_pool2d(x(2, 5, 5), 2)",
        "embedding(i(4, 9), x(4, 2), -1)",
        "layer_norm(x(3, 4), (4,), eps=0.1)",
        "batch_norm(x(3, 4), None, None, x(4), training=True)",
        "instance_norm(x(3, 4, 5))",
        "interpolate(x(1, 2, 4, 5), scale_factor=2)",
        "interpolate(x(1, 2, 4, 5), (3, 7), mode='bicubic', antialias=True)",
        "interpolate(x(1, 2, 7), scale_factor=0.5, mode='area')",
        "interpolate(x(1, 2, 7), 9, mode='nearest-exact')",
        "grid_sample(x(1, 2, 4, 5), F.affine_grid(x(1, 2, 3), [1, 2, 3, 3]), padding_mode='border')",
        "max_pool1d_with_indices(x(2, 5), 2)",
        "max_pool2d_with_indices(x(2, 5, 5), 2, 1, 0, 1, False, False)",
        "max_pool3d_with_indices(x(2, 4, 4, 4), 2, return_indices=True)",
        "adaptive_max_pool1d_with_indices(x(2, 5), 2)",
        "adaptive_max_pool2d_with_indices(x(2, 5, 5), (2, None))",
        "adaptive_max_pool3d_with_indices(x(2, 3, 3, 3), 2)",
        "fractional_max_pool2d_with_indices(x(1, 2, 5, 5), 2, 3, _random_samples=torch.ones(1, 2, 2) / 3)",
        "fractional_max_pool3d_with_indices(x(1, 1, 5, 5, 5), 2, 3, _random_samples=torch.ones(1, 1, 3) / 3)",
        "native_channel_shuffle(x(1, 4, 3).detach(), 2), x(1) * 1",
        "conv_tbc(x(5, 2, 3), x(2, 3, 4), x(4), 1)",
        "grouped_mm(x(8, 4), x(2, 4, 8), offs=torch.tensor([4, 8], dtype=torch.int32))",
        "fold(F.unfold(x(1, 2, 4, 5), 2), (4, 5), 2)",
        "scaled_dot_product_attention(x(1, 2, 4, 8), x(1, 2, 4, 8), x(1, 2, 4, 8), is_causal=True)",
        "cross_entropy(x(9, 4), i(4, 9), ignore_index=0, reduction='sum')",
        "nll_loss(x(9, 4), i(4, 9))",
        "mse_loss(input=x(3), target=x(3))",
        "binary_cross_entropy_with_logits(x(3), x(3).sigmoid(), pos_weight=torch.ones(3) * 2)",
        "smooth_l1_loss(x(9), x(9), beta=0.5)",
        "kl_div(x(3, 4), x(3, 4), reduction='batchmean', log_target=True)",
        "triplet_margin_loss(x(3, 4), x(3, 4), x(3, 4), 2.0)",
    ],
)
def test_functional(call):
    def run(library):
        names, inputs = names_for(library)
        outputs = eval(f"F.{call}", names)
        return outputs, gradients(library, outputs, inputs)

    assert_same_in_both(run)


def model_of(torch):
    nn = torch.nn

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.ones(4))
            self.register_buffer("seen", torch.zeros(1))
            self.register_buffer("cache", torch.ones(1), persistent=False)
            self.parts = nn.ModuleDict(
                {"embed": nn.Embedding(5, 4), "blocks": nn.ModuleList([nn.Linear(4, 4)])}
            )
            self.parts.blocks.append(nn.TransformerEncoderLayer(4, 2, 8, 0.0))
            self.extra = nn.ParameterList([torch.ones(4), nn.Parameter(torch.ones(4), False)])
            self.named = nn.ParameterDict({"b": torch.ones(1), "a": torch.ones(1)})
            self.head = nn.Sequential(collections.OrderedDict(norm=nn.BatchNorm1d(4), out=nn.Linear(4, 5)))
            self.head.out.weight = self.parts["embed"].weight

        def forward(self, ids):
            self.seen += 1
            x = self.parts.embed(ids) * self.scale + sum(self.extra) * self.named["a"]
            for block in self.parts.blocks:
                x = block(x)
            return self.head[1](self.head[:1](x))

    net = Net()
    for i, parameter in enumerate(net.parameters()):
        parameter.data = data(torch, *parameter.shape, seed=i)
    return net


def test_structure_of_a_module():
    def run(torch):
        net = model_of(torch)
        names = [
            [name for name, _ in items]
            for items in (
                net.named_parameters(),
                net.named_buffers(),
                net.named_modules(),
                net.state_dict().items(),
            )
        ]
        partial = net.load_state_dict({"scale": torch.zeros(4), "other": torch.ones(1)}, strict=False)
        twin, kinds = copy.deepcopy(net).double().eval(), []
        net.apply(
            lambda module: kinds.append(type(module).__name__.removeprefix("NonDynamicallyQuantizable"))
        )
        del net.parts.blocks[0]
        ids = {id(p) for p in net.parameters()}
        same = twin.head.out.weight is twin.parts.embed.weight, id(net.get_parameter("head.out.bias")) in ids
        return (
            names,
            tuple(partial),
            kinds,
            same,
            list(net.state_dict()),
            twin(torch.tensor([1, 2, 4])),
            twin.head.norm.training,
        )

    assert_same_in_both(run)


def test_layers_see_what_a_script_changes():
    def run(torch):
        net, seen = model_of(torch), []
        layer = net.parts.blocks[1]
        layer.linear1 = torch.nn.Sequential(layer.linear1, torch.nn.Tanh())
        layer.norm1.eps = 0.5
        layer.linear2.bias = None
        weight = net.parts.blocks[0].weight
        del net.parts.blocks[0].weight
        net.parts.blocks[0].weight = weight * 2
        layer.norm2.register_forward_hook(lambda module, inputs, output: seen.append(output) or output * 2)
        layer.register_forward_pre_hook(lambda module, inputs: inputs[0] + 1)
        layer.register_forward_hook(lambda *_: 1 / 0).remove()
        net(torch.tensor([1, 2, 4])).square().mean().backward()
        return seen, weight.grad

    assert_same_in_both(run, atol=1e-4)


def test_functional_call():
    def run(torch):
        net, delta = model_of(torch).double(), data(torch, 5, 4, seed=9, grad=True)
        given = {"parts.embed.weight": net.parts.embed.weight + delta, "seen": torch.zeros(1)}
        out = torch.func.functional_call(net, given, torch.tensor([1, 2, 4]))
        out.square().mean().backward()
        return out, delta.grad, given["seen"], net.seen, net.head.out.weight.is_leaf

    assert_same_in_both(run)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        ("nn.Linear(3)", TypeError, "missing.*'out_features'"),
        ("nn.Linear(3, 4, size=2)", TypeError, "unexpected.*'size'"),
        ("nn.Linear(-3, 4)", taper.Error, "negative"),
        ("nn.Linear(3, 4)(x(2, 5))", taper.Error, r"\[2, 5\]"),
        ("nn.Linear(3, 4)(None)", TypeError, r"takes \(None"),
        ("nn.Conv2d(3, 4, 3, groups=2)", taper.Error, "cannot form 2 groups"),
        ("nn.Dropout(2)", taper.Error, "from 0 to 1"),
        ("nn.BatchNorm1d(3)(x(1, 3))", taper.Error, "more than one value"),
        ("nn.MultiheadAttention(8, 3)", taper.Error, "among 3 heads"),
        ("nn.LSTM(4, 3)(x(5, 2, 4), [x(1, 2, 3)])", taper.Error, "lstm"),
        ("nn.MSELoss(reduction='all')(x(1), x(1))", taper.Error, "'none', 'mean' or 'sum'"),
        ("nn.CrossEntropyLoss()(x(1, 3), torch.tensor([3]))", IndexError, "3"),
        ("setattr(nn.Linear(3, 4), 'weight', x(4, 3))", TypeError, "must be a Parameter"),
        ("nn.Linear(3, 4).load_state_dict({'weight': x(3, 4)})", taper.Error, "shape.*'bias' is missing"),
        ("nn.Linear(3, 4).to(torch.int64)", TypeError, "cannot be converted"),
        ("nn.Module()(x(1))", NotImplementedError, "no forward"),
        (
            "torch.func.functional_call(nn.ReLU(), {'w': x(1)}, x(1))",
            taper.Error,
            "no parameter or buffer 'w'",
        ),
    ],
)
def test_refusals(call, kind, message):
    with pytest.raises(kind, match=message):
        eval(call, names_for(taper)[0])


def test_what_scripts_ask_besides():
    def run(torch):
        torch.cuda.manual_seed_all(0)
        floats = [
            torch.finfo(getattr(torch, name)) for name in "half bfloat16 float double complex64".split()
        ]
        integers = [torch.iinfo(getattr(torch, name)) for name in "uint8 int8 int32 int64".split()]
        return (
            [repr((f.bits, f.eps, f.max, f.min, f.tiny, f.resolution, f.dtype)) for f in floats],
            [repr((i.bits, i.max, i.min)) for i in integers],
            torch.meshgrid(torch.arange(2), torch.arange(3), indexing="xy"),
            torch.is_floating_point(torch.arange(2)),
        )

    assert_same_in_both(run)


def test_data_loader():
    def run(torch):
        tools, pair = torch.utils.data, collections.namedtuple("pair", "a b")
        tensors = tools.TensorDataset(data(torch, 7, 2), torch.arange(7))
        records = [{"x": np.float32([i, 1]), "name": str(i), "more": pair(i, i / 2)} for i in range(5)]
        stream = type("Stream", (tools.IterableDataset,), {"__iter__": lambda _: iter(range(5))})()
        loaders = [
            tools.DataLoader(tensors, 3),
            tools.DataLoader(tools.Subset(tensors, [6, 1, 2]), 2, drop_last=True),
            tools.DataLoader(records, 2, sampler=[4, 0, 1]),
            tools.DataLoader(records, batch_sampler=[[1], [2, 3]], collate_fn=len),
            tools.DataLoader(tensors, None),
        ]
        splits = [len(part) for part in tools.random_split(tensors, [0.5, 0.3, 0.2])]
        return [(len(loader), list(loader)) for loader in loaders], list(tools.DataLoader(stream, 2)), splits

    assert_same_in_both(run)


def test_each_pass_has_another_order_which_the_generator_gives():
    def passes():
        loader = taper.utils.data.DataLoader(range(50), 8, True, generator=taper.Generator().manual_seed(1))
        return [taper.cat(list(loader)).tolist() for _ in range(2)]

    first, second = passes()
    assert sorted(first) == sorted(second) == list(range(50)) != first != second and passes() == [
        first,
        second,
    ]
