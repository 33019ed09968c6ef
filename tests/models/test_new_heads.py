"""Pretrained models get a new head, and train for 50 steps as in PyTorch. These download two models."""

import copy
import functools

import pytest
import timm
import torch
import transformers as hf

import taper
import taper.export
from oracle import assert_close_to_largest, is_compiled, to_taper

STEPS = 50
CLASSES = 3


def losses_of(lib, model, batches, logits_of, lr):
    optimizer = lib.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=lr, momentum=0.9)
    losses = []
    for step in range(STEPS):
        *inputs, labels = batches[step % len(batches)]
        optimizer.zero_grad()
        loss = lib.nn.functional.cross_entropy(logits_of(model(*inputs)), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses)


def assert_trains_alike(eager, path, change, batches, logits_of, lr, tolerance, saved):
    program = taper.load(path, trainable=True)
    change(torch, eager)
    change(taper, program)
    program.load_state_dict(to_taper(eager.state_dict()))
    actual = losses_of(taper, program, to_taper(batches), logits_of, lr)
    assert is_compiled()
    expected = losses_of(torch, eager, batches, logits_of, lr)
    torch.testing.assert_close(actual[:5], expected[:5], rtol=0, atol=1e-5)
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)
    assert expected[-len(batches) :].mean() < expected[: len(batches)].mean() / 2

    program.eval().save(saved)
    inputs = [t[:3] for t in batches[0][:-1]]
    with torch.no_grad():
        tuned = logits_of(torch.export.load(saved).module()(*inputs))
    assert_close_to_largest(logits_of(program(*to_taper(inputs))), tuned)


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    path = tmp_path_factory.mktemp("resnet") / "m.pt2"
    taper.export.module(model, torch.randn(2, 3, 64, 64), path=path)
    return model, path


def new_resnet_head(lib, model, freezes_norms, dtype):
    model.fc = lib.nn.Linear(model.fc.in_features, CLASSES)
    model.to(getattr(lib, dtype)).train()
    for module in model.modules():
        if freezes_norms and isinstance(module, lib.nn.BatchNorm2d):
            module.eval().requires_grad_(False)


# In float32, rounding flips a ReLU now and then, and the runs drift apart. PyTorch's own losses move by 1e-3
# when its weights change in their last bit. So float64 is what shows that the steps are the same.
@pytest.mark.parametrize(
    ("freezes_norms", "dtype", "tolerance"),
    [
        (True, "float32", 1e-2),
        pytest.param(True, "float64", 1e-6, marks=pytest.mark.repeat),
        pytest.param(False, "float64", 1e-6, marks=pytest.mark.repeat),
    ],
)
def test_resnet(resnet, tmp_path, freezes_norms, dtype, tolerance):
    torch.manual_seed(0)
    images = [torch.randn(4, 3, 64, 64).to(getattr(torch, dtype)) for _ in range(2)]
    batches = [(batch, torch.arange(4) % CLASSES) for batch in images]
    change = functools.partial(new_resnet_head, freezes_norms=freezes_norms, dtype=dtype)
    model, path = resnet
    saved = tmp_path / "m.pt2"
    assert_trains_alike(copy.deepcopy(model), path, change, batches, lambda y: y, 1e-3, tolerance, saved)


def new_distilbert_head(lib, model):
    model.classifier = lib.nn.Linear(model.classifier.in_features, CLASSES)
    model.distilbert.requires_grad_(False)
    model.distilbert.transformer.layer[-1].requires_grad_()
    # The two libraries draw other random numbers, so each module that drops values is put in eval mode.
    model.train()
    for module in model.modules():
        if isinstance(module, lib.nn.Dropout) or type(module).__name__.endswith("Attention"):
            module.eval()


@pytest.mark.repeat
def test_distilbert(tmp_path):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    eager = hf.AutoModelForSequenceClassification.from_pretrained(name).eval()
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    texts = [
        ["It rained.", "Stocks fell today.", "A late goal!"],
        ["Snow is due by noon.", "Rates rose.", "We won."],
    ]
    encoded = [tokenizer(batch, padding=True, return_tensors="pt") for batch in texts]
    batches = [(batch.input_ids, batch.attention_mask, torch.arange(CLASSES)) for batch in encoded]
    taper.export.module(eager, *batches[0][:2], path=tmp_path / "m.pt2", dynamic=(0, 1))
    torch.manual_seed(0)
    assert_trains_alike(
        eager,
        tmp_path / "m.pt2",
        new_distilbert_head,
        batches,
        lambda y: y["logits"],
        3e-3,
        1e-5,
        tmp_path / "n.pt2",
    )
