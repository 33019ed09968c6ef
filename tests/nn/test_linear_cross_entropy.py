"""linear_cross_entropy against PyTorch's, with and without chunks."""

import warnings

import pytest
import torch

import taper
from oracle import assert_close_to_largest, memory_limit, save, to_taper, to_torch
from taper import _C

ROWS, FEATURES, CLASSES = 9, 16, 1300
generator = torch.Generator().manual_seed(0)
X, W, B = (
    torch.randn(shape, generator=generator) for shape in [(ROWS, FEATURES), (CLASSES, FEATURES), CLASSES]
)
TARGET = torch.tensor([0, 511, 512, 1023, 1024, 1299, 7, 7, 600])
CLASS_WEIGHTS = torch.rand(CLASSES, generator=generator)

CALLS = {
    "plain": (X, W, None, TARGET, {}),
    "ignored": (X, W, B, TARGET, {"ignore_index": 7}),
    "padded": (X, W, B, TARGET.where(TARGET != 7, -100), {"reduction": "none"}),
    "weighted": (X, W, B, TARGET, {"weight": CLASS_WEIGHTS, "ignore_index": 7}),
    "summed": (X, W, None, TARGET, {"weight": CLASS_WEIGHTS, "reduction": "sum"}),
    "one row": (X[0], W, B, TARGET[3], {"reduction": "none"}),
    "float64": (X.double(), W.double(), B.double(), TARGET, {}),
    "bfloat16": (X.bfloat16() / 4, W.bfloat16(), None, TARGET, {}),
    "smoothed": (X, W, B, TARGET, {"label_smoothing": 0.1}),
    "probabilities": (X, W, B, (X @ W.T / 4).softmax(1), {}),
    "several targets": (X, W.view(650, 2, -1), B.view(650, 2), TARGET[:, None].expand(-1, 2) // 2, {}),
}
OPTIONS = [
    None,
    {},
    {"batch_chunk_size": 5},
    {"chunking_method": None},
    {"chunking_method": "aspect_ratio:4"},
]


def loss_and_gradients(library, convert, call, options, wrap=lambda function: function):
    x, weight, bias, target, keywords = convert(call)
    leaves = [t.clone().requires_grad_() for t in (x, weight, bias) if t is not None]
    settings = None if options is None else library.nn.LinearCrossEntropyOptions(**options)

    def loss_of(x, weight, bias=None):
        function = library.nn.functional.linear_cross_entropy
        return function(x, weight, target, linear_bias=bias, options=settings, **keywords)

    with warnings.catch_warnings(record=True, action="always") as caught:
        loss = wrap(loss_of)(*leaves)
    return [loss.detach(), *library.autograd.grad(loss.square().sum(), leaves)], len(caught)


@pytest.mark.parametrize("name", CALLS)
def test_losses_gradients_and_warnings(name):
    tolerance = {"bfloat16": 0.05, "float64": 1e-12}.get(name, 1e-5)
    for options in OPTIONS:
        expected, warned = loss_and_gradients(torch, lambda call: call, CALLS[name], options)
        for wrap in (lambda function: function, taper.compile):
            actual, we_warned = loss_and_gradients(taper, to_taper, CALLS[name], options, wrap)
            assert_close_to_largest(actual, expected, tolerance)
            assert we_warned == warned


@pytest.mark.parametrize(
    "settings",
    [
        {"batch_chunk_size": 0},
        {"chunking_method": "aspect_ratio:0"},
        {"chunking_method": "rows"},
        {"acc_policy": "fast"},
        {"batch_chunk_size": 3, "chunking_method": "aspect_ratio"},
    ],
)
def test_bad_options_are_refused(settings):
    for library, convert in ((torch, lambda call: call), (taper, to_taper)):
        with pytest.raises(ValueError, match=next(iter(settings))):
            loss_and_gradients(library, convert, CALLS["plain"], settings)


def test_bad_arguments_are_refused():
    options = taper.nn.LinearCrossEntropyOptions()
    for arguments, keywords, message in [
        ((X, W, TARGET + 1), {}, "out of range"),
        ((X, W, TARGET - 1), {}, "out of range"),
        ((X, W, TARGET[:3]), {}, "target for each row"),
        ((X[None], W, TARGET[None]), {}, "expected an input"),
        ((X, W.char(), TARGET), {}, "with_cross_entropy"),
        ((X, W, TARGET), {"linear_bias": B[:3]}, "bias must have"),
        ((X, W, TARGET), {"weight": B[:3]}, "weight for each"),
        ((X, W, X @ W.T), {"ignore_index": 3}, "ignore_index"),
    ]:
        with pytest.raises(taper.Error, match=message):
            taper.nn.functional.linear_cross_entropy(
                *to_taper(arguments), **to_taper(keywords), options=options
            )


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_an_export_with_chunks_trains(reduction, tmp_path):
    torch.manual_seed(0)
    options = torch.nn.LinearCrossEntropyOptions(allow_retain_graph=True, batch_chunk_size=2)
    module = torch.nn.LinearCrossEntropyLoss(
        FEATURES, CLASSES, bias=True, reduction=reduction, options=options
    )
    path = save(tmp_path / "loss.pt2", module, X, TARGET)
    program = taper.load(path).requires_grad_()
    for model, convert in ((module, lambda t: t), (program, to_taper)):
        model(convert(X), convert(TARGET)).sum().backward()
    assert_close_to_largest([p.grad for p in program.parameters()], [p.grad for p in module.parameters()])


def test_pytorch_s_operator_returns_its_gradients():
    call = (X, W, TARGET, B, None, "mean", 7, 0.0, 2, "compact", torch.float32, True, True, True, True)
    loss_and_gradients(torch, lambda call: call, CALLS["plain"], {})  # This has PyTorch define the operator.
    expected = torch.ops.torch_nn._linear_cross_entropy_batch_chunked(*call)
    assert_close_to_largest(
        _C.functions["torch_nn::_linear_cross_entropy_batch_chunked"](*to_taper(call)), expected
    )


@pytest.mark.unsanitized
def test_the_logits_never_exist_at_once():
    x, weight = taper.randn(256, 8, requires_grad=True), taper.randn(40000, 8)
    options = taper.nn.LinearCrossEntropyOptions(batch_chunk_size=8)
    with memory_limit(_C._held_memory() + 256 * 40000 * 4 // 2):
        taper.nn.functional.linear_cross_entropy(x, weight, taper.arange(256), options=options).backward()
        with pytest.raises(taper.Error, match="out of memory"):
            taper.nn.functional.linear_cross_entropy(x, weight, taper.arange(256))
    assert to_torch(x.grad).abs().min() > 0
