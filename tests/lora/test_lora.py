"""Adapters over float and quantized layers, against PEFT."""

import functools
import json
import re
import warnings
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

import taper
import text_models
from adapted_models import build, export, logits_of, randomize, token_ids, trained_parameters, with_peft
from oracle import assert_close_to_largest, command, save, to_taper, to_torch

pytestmark = [pytest.mark.usefixtures("scratch"), pytest.mark.filterwarnings("ignore::UserWarning:peft")]

TARGETS = {
    "llama": ["q_proj", "v_proj", "down_proj"],
    "gpt2": ["c_attn", "c_proj"],
    "mixed": ["embed", "conv", "attention", "fc", "head"],
}
EXPORTS = [("llama", False), ("gpt2", False), ("gpt2", True), ("mixed", False), ("mixed", True)]
SCHEMES = ["int8-weight", "int8-dynamic", "int8-static", "int4-weight", "int4-dynamic"]
IDS = token_ids()


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Gives the eager model of a kind, and the path of its archive."""

    @functools.cache
    def make(kind, decompose=False):
        model = build(kind)
        return model, export(model, tmp_path_factory.mktemp(kind) / "model.pt2", decompose)

    return make


def load(path, **options):
    return taper.load(path, approximate_training=True, **options)


def quantized(path, scheme):
    return taper.quantize(load(path), scheme, [to_taper(token_ids(4, 32, seed)) for seed in range(2)])


def opened_in_peft(model, folder):
    """PEFT only warns of a tensor that the folder lacks."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(missing|[Uu]nexpected).*")
        return peft.PeftModel.from_pretrained(model, folder).eval()


def distance(a, b):
    return ((a - b).norm() / b.norm()).item()


@pytest.mark.parametrize(("kind", "decompose"), EXPORTS)
def test_training_follows_peft(exported, kind, decompose):
    model, path = exported(kind, decompose)
    targets = [target for target in TARGETS[kind] if target != "attention"]  # It has the next test.
    theirs = with_peft(model, target_modules=targets, r=4, lora_alpha=6)
    theirs.save_pretrained("adapters")
    ours = taper.lora.load(load(path), "adapters", trainable=True)
    assert len(trained_parameters(ours)) == sum(p.requires_grad for p in theirs.parameters())
    losses = []
    for library, network, convert in ((torch, theirs, lambda t: t), (taper, ours, to_taper)):
        optimizer = library.optim.AdamW([p for p in network.parameters() if p.requires_grad], lr=3e-3)
        for step in range(8):
            ids = convert(token_ids(2 + step % 2, 9, seed=step % 2))
            optimizer.zero_grad()
            loss = library.nn.functional.cross_entropy(
                network(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten()
            )
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    assert losses[8:] == pytest.approx(losses[:8], rel=1e-4) and losses[6] < losses[0]


def test_multihead_attention_has_the_gradients_of_its_formula(exported):
    """PEFT's own gradients pass through out_proj's weight without the update, so they are no oracle here."""
    model, path = exported("mixed")
    program = randomize(taper.lora.add(load(path), ["attention"], rank=4, alpha=6))
    ours = trained_parameters(program)
    theirs = {name: t.requires_grad_() for name, t in to_torch(ours).items()}
    weights = {
        name: model.get_parameter(name).detach()
        + 1.5 * theirs[f"{layer}.lora_B.weight"] @ theirs[f"{layer}.lora_A.weight"]
        for name, layer in [
            ("attention.in_proj_weight", "attention"),
            ("attention.out_proj.weight", "attention.out_proj"),
        ]
    }
    torch.func.functional_call(build("mixed"), weights, (IDS,)).logsumexp(-1).sum().backward()
    program(to_taper(IDS)).logsumexp(-1).sum().backward()
    assert len(ours) == 4
    for name, parameter in ours.items():
        assert_close_to_largest(parameter.grad, theirs[name].grad)


@pytest.mark.parametrize(
    "version", [None, "0.9.0", "0.21.0.dev0", "0.21.1", "0.21.1.dev0@abc", "0.22.0", "1.0"]
)
def test_adapters_of_attention_from_each_release_of_peft(exported, tmp_path, version):
    model, path = exported("mixed")
    with_peft(model, target_modules=["attention"]).save_pretrained(tmp_path)
    file = tmp_path / "adapter_config.json"
    config = json.loads(file.read_text()) | {"peft_version": version}
    file.write_text(json.dumps({key: value for key, value in config.items() if value is not None}))
    expected = opened_in_peft(build("mixed"), tmp_path)(IDS)
    assert_close_to_largest(logits_of(taper.lora.load(load(path), tmp_path), IDS), expected)


@pytest.mark.parametrize(("kind", "decompose"), EXPORTS)
def test_peft_opens_our_adapters_and_merging_keeps_the_results(exported, kind, decompose):
    model, path = exported(kind, decompose)
    program = load(path)
    base, names = program.clone(), list(program.state_dict())
    assert taper.lora.add(program, TARGETS[kind], rank=3, alpha=5) is program
    assert all("lora_" in name for name in trained_parameters(program))
    assert_close_to_largest(logits_of(program, IDS), model(IDS))
    taper.lora.save(randomize(program), "adapters")
    expected = opened_in_peft(build(kind), "adapters")(IDS)
    assert distance(expected, model(IDS)) > 0.05
    assert_close_to_largest(logits_of(program, IDS), expected)

    assert taper.lora.merge(program) is program
    assert list(program.state_dict()) == names and not trained_parameters(program)
    assert_close_to_largest(logits_of(program, IDS), expected)
    assert_close_to_largest(logits_of(base, IDS), model(IDS))
    # The merged weights are stored as the module stores its own, and the tie is undone.
    untied = build(kind)
    untied.load_state_dict(to_torch(program.state_dict()), assign=True)
    assert_close_to_largest(untied(IDS), expected)


def test_new_adapters_are_drawn_as_peft_draws_them(exported):
    path = exported("mixed")[1]
    theirs = peft.get_peft_model(build("mixed"), peft.LoraConfig(target_modules=TARGETS["mixed"], r=16))
    drawn = {
        name.removeprefix("base_model.model.").replace(".base_layer", ""): tensor
        for name, tensor in peft.get_peft_model_state_dict(theirs).items()
    }
    taper.manual_seed(0)
    ours = to_torch(trained_parameters(taper.lora.add(load(path), TARGETS["mixed"], rank=16)))
    assert ours.keys() == drawn.keys()
    for name, tensor in ours.items():
        assert tensor.shape == drawn[name].shape
        assert tensor.std().item() == pytest.approx(drawn[name].std().item(), rel=0.15), name


@pytest.mark.parametrize(
    "settings",
    [
        {"use_rslora": True},
        {
            "rank_pattern": {"v_proj": 2, r"layers\.1.*q_proj": 5},
            "alpha_pattern": {"^model.layers.0.mlp.down_proj": 3},
        },
        {"target_modules": r".*\.1\.self_attn\.[qk]_proj"},
        {"layers_to_transform": [0], "lora_dropout": 0.5},
        {"modules_to_save": ["lm_head", "input_layernorm"]},
        {"target_modules": ["lm_head"], "init_lora_weights": "gaussian"},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_settings_survive_both_directions(exported, settings):
    model, path = exported("llama")
    theirs = with_peft(model, **{"target_modules": TARGETS["llama"], "r": 4} | settings)
    theirs.save_pretrained("theirs")
    program = taper.lora.load(load(path), "theirs", trainable=True)
    assert_close_to_largest(logits_of(program, IDS), theirs(IDS))
    taper.lora.save(program, "ours")
    assert_close_to_largest(opened_in_peft(build("llama"), "ours")(IDS), theirs(IDS))
    assert_close_to_largest(logits_of(taper.lora.merge(program), IDS), theirs(IDS))


@pytest.mark.parametrize(
    ("calls", "target_modules"),
    [
        ([(["block.fc"], {})], ["block.fc"]),
        ([(["out_proj"], {})], ["attention"]),
        ([(["conv"], {"rank": 2, "use_rslora": True}), (["fc"], {"alpha": 3})], ["conv", "fc"]),
        ([("all-linear", {})], ["attention", "fc"]),
    ],
)
def test_the_saved_targets_choose_the_adapted_layers(exported, calls, target_modules):
    program = load(exported("mixed")[1])
    for targets, options in calls:
        taper.lora.add(program, targets, **options)
    taper.lora.save(randomize(program), "adapters")
    with open("adapters/adapter_config.json") as file:
        assert json.load(file)["target_modules"] == target_modules
    assert_close_to_largest(logits_of(program, IDS), opened_in_peft(build("mixed"), "adapters")(IDS))


def test_patterns_match_as_in_python(exported, tmp_path):
    base = load(exported("llama")[1])
    taper.lora.save(taper.lora.add(base.clone(), "all-linear"), tmp_path)
    file = tmp_path / "adapter_config.json"
    config = json.loads(file.read_text())
    patterns = r"""q_proj proj ^q_proj ^model.*q_proj$ 0\.mlp\..* \d+\.\w+\.[qk]_proj [^a-p]_proj
        (?:up|down)_proj self_attn.(q|v)_proj|gate_proj
        u?p+_pr.*?j layers\.[1-9]\d*\..+ [\w-]+?n_proj (a|)(o*)*_proj q_proj$x"""
    for pattern in patterns.split():
        file.write_text(json.dumps(config | {"alpha_pattern": {pattern: 3}}))
        program = taper.lora.load(base.clone(), tmp_path)
        layers = json.loads(program.extra_files["taper/lora.json"])["layers"]
        matches = {name: bool(re.match(rf"(.*\.)?({pattern})$", name)) for name in layers}
        assert {name: layer["alpha"] == 3 for name, layer in layers.items()} == matches, pattern


def test_a_target_that_only_a_regular_expression_can_name(exported):
    theirs = with_peft(exported("mixed")[0], target_modules="fc", bias="all")
    theirs.save_pretrained("theirs")
    taper.lora.save(taper.lora.load(load(exported("mixed")[1]), "theirs", trainable=True), "ours")
    assert_close_to_largest(opened_in_peft(build("mixed"), "ours")(IDS), theirs(IDS))


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("kind", ["gpt2", "mixed"])
def test_quantized_layers(exported, kind, scheme):
    model, path = exported(kind)
    quantized(path, scheme).save("base.taper")
    program = load("base.taper")
    before = logits_of(program, IDS)
    theirs = with_peft(model, target_modules=TARGETS[kind])
    theirs.save_pretrained("adapters")
    taper.lora.load(program, "adapters", trainable=True)
    adapted = logits_of(program, IDS)
    rounding, effect = distance(before, model(IDS)), distance(model(IDS), theirs(IDS))
    assert distance(adapted, theirs(IDS)) < 3 * rounding and 2 * rounding < effect

    # With every adapted layer in floats, its weight is the one that the integers stand for plus the update.
    exact = taper.lora.merge(program.clone(), dequantize=True)
    assert distance(logits_of(exact, IDS), theirs(IDS)) < 3 * rounding
    if scheme.endswith("weight"):
        assert_close_to_largest(logits_of(exact, IDS), adapted)
    merged = taper.lora.merge(program.clone())
    assert distance(logits_of(merged, IDS), adapted) < effect / 8
    assert not any(t.is_floating_point() and t.dim() > 1 for t in merged.parameters())
    merged.save("merged.taper")
    assert_close_to_largest(logits_of(load("merged.taper"), IDS), logits_of(merged, IDS))

    # Rounding passes gradients straight through, so they are near those of the float model.
    program(to_taper(IDS)).logsumexp(-1).sum().backward()
    theirs(IDS).logsumexp(-1).sum().backward()
    gradients = [
        sorted(p.grad.norm().item() for p in network.parameters() if p.requires_grad)
        for network in (program, theirs)
    ]
    assert gradients[0] == pytest.approx(gradients[1], rel=0.5)
    assert torch.equal(logits_of(taper.lora.remove(program), IDS), before)


@pytest.mark.parametrize("scheme", ["int8-static", "int4-dynamic"])
def test_quantizing_leaves_the_adapters_as_they_are(exported, scheme):
    program = randomize(taper.lora.add(load(exported("mixed")[1]), TARGETS["mixed"]), std=0.05)
    smaller = taper.quantize(program, scheme, [to_taper(token_ids(4, 32))])
    for name, parameter in trained_parameters(program).items():
        assert smaller.state_dict()[name].equal(parameter)
    expected = logits_of(smaller, IDS)
    assert distance(logits_of(taper.lora.merge(smaller), IDS), expected) < 0.05


def test_a_saved_head_replaces_a_quantized_one(exported):
    model, path = exported("llama")
    theirs = with_peft(model, target_modules=["q_proj"], modules_to_save=["lm_head"])
    theirs.save_pretrained("adapters")
    program = taper.lora.load(quantized(path, "int8-weight"), "adapters", trainable=True)
    assert "lm_head.weight" in trained_parameters(program)
    assert distance(logits_of(program, IDS), theirs(IDS)) < 0.03


@pytest.mark.parametrize("file", ["tuned.taper", "tuned.pt2"])
def test_a_saved_program_keeps_its_adapters(exported, file):
    program = taper.lora.add(
        load(exported("mixed")[1]), TARGETS["mixed"], alpha=3, dropout=0.5, use_rslora=True
    )
    randomize(program).save(file)
    expected = logits_of(program, IDS)
    if file.endswith("pt2"):
        assert_close_to_largest(torch.export.load(file).module()(IDS), expected)
    again = load(file, trainable=True)
    assert trained_parameters(again).keys() == trained_parameters(program).keys()
    assert distance(logits_of(again.train(), IDS), expected) > 0.01
    taper.lora.save(again.eval(), "adapters")
    with open("adapters/adapter_config.json") as config:
        assert json.load(config).items() >= {"lora_alpha": 3, "lora_dropout": 0.5, "use_rslora": True}.items()
    assert_close_to_largest(logits_of(taper.lora.merge(again), IDS), expected)


def test_dropout_drops_the_adapters_input_in_training():
    layers = nn.Sequential(nn.Linear(1000, 1000, bias=False))
    nn.init.zeros_(layers[0].weight)
    taper.export.module(layers, torch.ones(2, 1000), path="m.pt2")
    program = taper.lora.add(taper.load("m.pt2"), ["0"], rank=1000, alpha=1000, dropout=0.25)
    with taper.no_grad():
        for parameter in trained_parameters(program).values():
            parameter.copy_(taper.eye(1000))
    ones = taper.ones(2, 1000)
    assert program(ones).equal(ones)
    taper.manual_seed(0)
    dropped = program.train()(ones)
    assert dropped.unique().tolist() == pytest.approx([0, 4 / 3])
    assert (dropped == 0).float().mean().item() == pytest.approx(0.25, abs=0.04)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
@pytest.mark.parametrize("dims", [2, 3])
def test_convolutions_of_other_ranks_and_dtypes(dims, dtype):
    convolution = getattr(nn, f"Conv{dims}d")
    model = nn.Sequential(
        convolution(3, 4, 3, stride=2, padding=1, padding_mode="reflect"), convolution(4, 2, 2)
    )
    x = torch.randn(2, 3, *[7] * dims, dtype=dtype)
    theirs = with_peft(model.to(dtype), target_modules=["0", "1"])
    theirs.save_pretrained("adapters")
    program = taper.lora.load(taper.load(save("m.pt2", model, x)), "adapters", trainable=True)
    dtypes = {p.dtype for p in to_torch(trained_parameters(program)).values()}
    assert dtypes == {p.dtype for p in theirs.parameters() if p.requires_grad}
    tolerance = 3e-2 if dtype == torch.bfloat16 else 1e-12
    assert_close_to_largest(logits_of(program, x), theirs(x), tolerance)
    assert_close_to_largest(logits_of(taper.lora.merge(program), x), theirs(x), tolerance)


def test_loading_into_the_same_adapters_keeps_the_parameters(exported):
    program = randomize(taper.lora.add(load(exported("mixed")[1]), ["fc"]))
    held, expected = trained_parameters(program), logits_of(program, IDS)
    taper.lora.save(program, "adapters")
    taper.lora.load(randomize(program, std=1), "adapters", trainable=True)
    assert torch.equal(logits_of(program, IDS), expected)
    assert all(parameter is held[name] for name, parameter in trained_parameters(program).items())
    with pytest.raises(taper.Error, match="other adapters than the folder"):
        taper.lora.load(taper.lora.add(program, ["conv"]), "adapters")


def test_adapters_are_parts_of_the_tree_of_modules(exported):
    program = randomize(taper.lora.add(load(exported("llama")[1]), ["q_proj"], dropout=0.5))
    layer = program.get_submodule("model.layers.0.self_attn.q_proj")
    assert [name for name, _ in layer.named_children()] == ["lora_dropout", "lora_A", "lora_B"]
    layer.lora_B.weight = taper.nn.Parameter(layer.lora_B.weight.detach() * 3)
    program.lm_head = taper.nn.Linear(64, 5)
    expected, target = logits_of(program, IDS), IDS % 5
    loss = taper.lora.with_cross_entropy(program)(to_taper(IDS), target=to_taper(target))
    assert_close_to_largest(loss, F.cross_entropy(expected.flatten(0, 1), target.flatten()))

    layer = program.get_submodule("model.layers.0.self_attn.q_proj")
    layer.lora_A.weight = taper.nn.Parameter(layer.lora_A.weight.detach() * 2)
    expected = logits_of(program, IDS)
    assert_close_to_largest(logits_of(taper.lora.merge(program), IDS), expected)
    assert not any("lora" in name for name, _ in [*program.named_modules(), *program.named_parameters()])


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.norm = nn.LayerNorm(4)
        self.grouped = nn.Conv1d(4, 4, 1, groups=2)
        self.cross = nn.MultiheadAttention(4, 1)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
        self.branch = nn.Linear(4, 4)

    def forward(self, x):
        y = self.grouped(self.norm(self.fc(x)))
        y = self.normed(self.cross(x, y, y)[0])
        return torch.cond(y.sum() > 0, self.branch, torch.neg, (y,))


def test_refusals_change_nothing():
    x = torch.randn(4, 4)
    program = taper.load(save("m.pt2", Odd().eval(), x))
    add = functools.partial(taper.lora.add, program)
    for call, words in [
        (lambda: add(["fc", "q_proj"]), "no module's name ends in 'q_proj'.*end in: fc, normed, out_proj"),
        (lambda: add(["c"]), "no module's name ends in 'c'"),
        (lambda: add([]), "no targets"),
        (lambda: add(["norm"]), "'norm' cannot take an adapter: it is not a linear layer"),
        (lambda: add(["branch"]), "'branch' cannot take an adapter.*control flow"),
        (lambda: add(["grouped"]), "in groups"),
        (lambda: add(["cross"]), "parts of its weight"),
        (lambda: add(["fc"], rank=0), "rank must be positive"),
        (lambda: add(["fc"], alpha=float("nan")), "alpha must be finite"),
        (lambda: add(["fc"], dropout=1.5), "between 0 and 1"),
        (lambda: taper.lora.merge(program), "has no adapters"),
        (lambda: taper.lora.save(program, "none"), "has no adapters"),
        (lambda: taper.lora.load(program, "none"), "not a folder with an adapter_config.json"),
    ]:
        with pytest.raises(taper.Error, match=words):
            call()
    assert not any("lora" in name for name in program.state_dict())
    with pytest.raises(TypeError, match="need a program"):
        taper.lora.add(taper.nn.Linear(2, 2), ["fc"])
    expected = logits_of(randomize(add(["normed"])), x)
    with pytest.raises(taper.Error, match="has an adapter already"):
        add(["normed"])
    with pytest.raises(taper.Error, match="computes or writes it"):
        taper.lora.merge(program)
    assert torch.equal(logits_of(program, x), expected)


DOWN = "base_model.model.fc.lora_A.weight"


@pytest.mark.parametrize(
    ("settings", "tensors", "words"),
    [
        ({"use_dora": True}, {}, "'use_dora' is not supported"),
        ({"lora_bias": True}, {}, "'lora_bias' is not supported"),
        ({"a_later_variant": {"size": 2}}, {}, "'a_later_variant' is not supported"),
        ({"peft_type": "IA3"}, {}, "peft_type is IA3"),
        ({"init_lora_weights": "pissa"}, {}, "init_lora_weights is 'pissa'"),
        ({"r": 2**60}, {}, "gives it rank"),
        ({"rank_pattern": {"(": 1}}, {}, "not a regular expression"),
        ({"rank_pattern": {"((.*)*)*(.*)*x": 1}, "r": 3}, {}, "gives it rank 3"),
        ({"rank_pattern": {"f{1}c": 1}}, {}, "not a regular expression"),
        ({"alpha_pattern": {"(?!x)fc": 1}}, {}, "not a regular expression"),
        ({"alpha_pattern": {"(" * 10**5: 1}}, {}, "nested too deeply"),
        ({}, {DOWN: torch.zeros(8, 5)}, "trained on another model"),
        ({}, {DOWN: None}, "lacks 'fc.lora_A.weight'"),
        ({}, {DOWN.replace("fc", "other"): torch.zeros(8, 32)}, "'other' cannot take an adapter"),
        (
            {},
            {"base_model.model.score.weight": torch.zeros(2)},
            "'score.weight', which the model does not have",
        ),
        ({}, {"base_model.model.head.bias": torch.zeros(2)}, "--num-labels"),
        ({}, {"fc.weight": torch.zeros(2)}, "does not start with"),
    ],
)
def test_folders_that_are_refused(exported, tmp_path, settings, tensors, words):
    program = load(exported("mixed")[1])
    taper.lora.save(taper.lora.add(program.clone(), ["fc"]), tmp_path)
    config, file = tmp_path / "adapter_config.json", tmp_path / "adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    changed = safetensors.torch.load(file.read_bytes()) | tensors
    safetensors.torch.save_file({name: t for name, t in changed.items() if t is not None}, file)
    with pytest.raises(taper.Error, match=words):
        taper.lora.load(program, tmp_path)


@pytest.mark.parametrize(
    ("kind", "decompose", "targets"),
    [
        ("llama", False, ["q_proj"]),
        ("gpt2", True, ["c_attn"]),
        ("mixed", True, ["fc"]),
        ("mixed", False, ["head"]),
    ],
)
def test_cross_entropy_inside_the_program(exported, kind, decompose, targets):
    model, path = exported(kind, decompose)
    theirs = with_peft(model, target_modules=targets)
    theirs.save_pretrained("adapters")
    program = taper.lora.load(load(path), "adapters", trainable=True)
    target = token_ids(seed=1).index_fill(1, torch.tensor([0, 3]), -1)
    expected = F.cross_entropy(theirs(IDS).flatten(0, 1), target.flatten(), ignore_index=-1)
    with_loss = taper.lora.with_cross_entropy(program, ignore_index=-1)
    loss = with_loss(to_taper(IDS), target=to_taper(target))
    assert_close_to_largest(loss, expected)
    with_loss.save("loss.taper")
    is_chunked = "linear_cross_entropy" in command("inspect", "loss.taper", "--graph").stdout
    assert is_chunked == (targets != ["head"])
    assert_close_to_largest(load("loss.taper")(to_taper(IDS), target=to_taper(target)), expected)
    loss.backward()
    expected.backward()
    gradients = {
        name.removeprefix("base_model.model.").replace(".default", ""): p.grad
        for name, p in theirs.named_parameters()
    }
    for name, parameter in trained_parameters(program).items():
        assert_close_to_largest(parameter.grad, gradients[name])
    with pytest.raises(taper.Error, match="input 'target' has shape"):
        with_loss(to_taper(IDS), target=to_taper(target.T))
    assert_close_to_largest(logits_of(program, IDS), theirs(IDS))


def sums(numbers):
    return "".join(f"{n} and {n} are {2 * n}. " for n in numbers)


def test_a_tuned_4_bit_model_predicts_new_text_better_and_generates_with_its_adapters(tmp_path):
    eager = text_models.save_tiny("llama", tmp_path)
    text_models.export(tmp_path, "model.pt2", inference_only=False)
    taper.quantize(taper.text.load("model.pt2"), "int4-dynamic", calibration_tokens=0).program.save(
        "model.taper"
    )
    model = taper.text.load("model.taper")
    unseen = sums(range(41, 99, 2))
    before, untuned = model.perplexity(unseen, context=32), model.generate("4 and", max_new_tokens=8)

    taper.manual_seed(0)
    assert taper.lora.add(model, "all-linear") is model
    with_loss = taper.lora.with_cross_entropy(model).train()
    optimizer = taper.optim.AdamW(trained_parameters(model.program).values(), lr=1e-2)
    ids = taper.tensor(model.tokenizer.encode(sums(range(0, 100, 2)))[: 16 * 33]).view(16, 33)
    for _ in range(30):
        optimizer.zero_grad()
        with_loss(ids[:, :-1], target=ids[:, 1:]).backward()
        optimizer.step()
    after = model.perplexity(unseen, context=32)
    assert after < before / 4

    prompt = model.tokenizer.encode("4 and")
    for _ in range(8):
        prompt.append(model.program(taper.tensor([prompt]))[0, -1].argmax().item())
    tuned = model.generate("4 and", max_new_tokens=8)
    assert "4 and" + tuned == model.tokenizer.decode(prompt) and tuned != untuned
    taper.lora.save(model, "adapters")
    assert type(opened_in_peft(eager, "adapters")) is peft.PeftModelForCausalLM
    assert taper.lora.merge(model).perplexity(unseen, context=32) == pytest.approx(after, rel=0.05)


def test_a_program_that_an_earlier_release_saved_with_adapters():
    """It is nn.Linear(2, 2) of ones with a bias of zeros, and an adapter of rank 1, alpha 3 and ones."""
    path = Path(__file__).parent.parent / "data" / "adapters-1" / "model.pt2"
    program, x = taper.load(path, trainable=True), taper.ones(5, 2)
    assert list(trained_parameters(program)) == ["0.lora_A.weight", "0.lora_B.weight"]
    assert program(x).tolist() == torch.export.load(path).module()(torch.ones(5, 2)).tolist() == [[8, 8]] * 5
    assert taper.lora.merge(program).state_dict()["0.weight"].tolist() == [[4, 4], [4, 4]]


@pytest.mark.repeat
def test_4_bit_smollm2_learns_from_some_pages_of_the_manual_what_holds_for_another():
    pages = Path(__file__).parents[2] / "docs"
    model = taper.text.load(text_models.exported("smollm2"), approximate_training=True)
    model = taper.quantize(model, "int4-dynamic", calibration_tokens=0)
    unseen = (pages / "embedding.md").read_text()[:5000]
    before = model.perplexity(unseen, context=256)
    taper.manual_seed(0)
    with_loss = taper.lora.with_cross_entropy(taper.lora.add(model, ["q_proj", "v_proj"]))
    optimizer = taper.optim.AdamW(trained_parameters(model.program).values(), lr=1e-3)
    text = "".join(
        (pages / f"{name}.md").read_text() for name in ("running", "exporting", "files", "modules")
    )
    for ids in taper.tensor(model.tokenizer.encode(text)).unfold(0, 257, 256)[:20, None]:
        optimizer.zero_grad()
        with_loss(ids[:, :-1], target=ids[:, 1:]).backward()
        optimizer.step()
    after = model.perplexity(unseen, context=256)
    assert after < 0.95 * before
    assert taper.lora.merge(model).perplexity(unseen, context=256) == pytest.approx(after, rel=0.02)
