"""The export command finds a model's task, stores what the task needs, and refuses what Taper cannot do."""

import json
import os
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf

import taper
import taper.text
from oracle import assert_close_to_largest
from taper.export import _named, _tasks
from taper.export.__main__ import main
from taper.export._options import Options
from text_models import export, save_tiny, tiny_tokenizer

pytestmark = pytest.mark.usefixtures("scratch")

TEXTS = ["The tide turns.", "A longer text, with a comma in it."]


def manifest_of(path):
    return json.loads(taper.load(path).extra_files["taper/text.json"])


def write_json(path, value):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(json.dumps(value))


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs the command in this process, and returns its status and all that it printed."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["export", *arguments])
        return main(), "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(
    "kind, architecture, labels, num_labels, task",
    [
        ("bert", "BertModel", 2, None, "embedding"),
        ("bert", "BertForMaskedLM", 2, None, "embedding"),
        ("bert", "BertForMaskedLM", 2, 3, "text-classification"),
        ("bert", "BertForSequenceClassification", 2, None, "text-classification"),
        ("bert", "BertForSequenceClassification", 1, None, "reranking"),
        ("bert", "BertForTokenClassification", 9, 3, "token-classification"),
        ("bert", "BertForQuestionAnswering", 2, None, "tensors"),
        ("llama", "LlamaForCausalLM", 2, None, "text-generation"),
        ("gpt2", "GPT2LMHeadModel", 2, None, "text-generation"),
        ("t5", "T5ForConditionalGeneration", 2, None, "text2text-generation"),
        ("t5", "T5EncoderModel", 2, None, "embedding"),
        ("whisper", "WhisperForConditionalGeneration", 2, None, "speech-to-text"),
        ("wav2vec2", "Wav2Vec2ForCTC", 2, None, "ctc"),
        ("yolos", "YolosForObjectDetection", 2, None, "object-detection"),
        ("vit", "ViTModel", 2, None, "tensors"),
        ("vit", "ViTForImageClassification", 2, 3, "tensors"),
    ],
)
def test_the_task_follows_from_the_model(kind, architecture, labels, num_labels, task):
    config = hf.AutoConfig.for_model(kind, architectures=[architecture], num_labels=labels)
    assert _tasks.task_of(config, num_labels) == task


def test_a_new_head_trains_from_a_taper_file(command):
    encoder = save_tiny("bert", "encoder", "embedding", num_hidden_layers=1)
    status, output = command(os.path.abspath("encoder"), "-o", "m.taper", "--num-labels", "3")
    assert status == 0 and "the task is text-classification, and the execution is packed" in output
    assert sorted(os.listdir()) == ["encoder", "m.taper"] and Path("m.taper").read_bytes()[:2] != b"PK"
    model = taper.text.load("m.taper")
    assert model.name == "encoder" and len(model.classify(TEXTS[0], top_k=None)) == 3
    weights = model.program.state_dict()
    assert_close_to_largest(weights["bert.pooler.dense.weight"], encoder.pooler.dense.weight.detach())
    program, ids = model.program.train().requires_grad_(), taper.tensor([[1, 40, 41, 2]])
    assert not program(ids).equal(program(ids)), "training mode has dropout"
    program(ids).sum().backward()
    assert all(parameter.grad is not None for parameter in program.parameters())


def test_a_new_head_takes_the_place_of_a_regression():
    settings = {"num_labels": 1, "problem_type": "regression", "n_layers": 1, "sinusoidal_pos_embds": True}
    old = save_tiny("distilbert", "model", "text-classification", **settings)
    export("model", "m.pt2", num_labels=3)
    model = taper.text.load("m.pt2", trainable=True)
    assert sum(label["score"] for label in model.classify(TEXTS[0], top_k=None)) == pytest.approx(1)
    parameters = dict(model.program.named_parameters())
    assert parameters["classifier.weight"].shape == (3, 64)
    assert_close_to_largest(parameters["pre_classifier.weight"], old.pre_classifier.weight.detach())
    reloaded = hf.AutoModelForSequenceClassification.from_pretrained("model")
    assert {name: p.requires_grad for name, p in parameters.items()} == {
        name: p.requires_grad for name, p in reloaded.named_parameters()
    }


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")
@pytest.mark.parametrize(
    ("name", "head"),
    [("squeezenet1_1", "classifier.1"), pytest.param("googlenet", "fc", marks=pytest.mark.repeat)],
)
def test_torchvision_keeps_all_of_a_pretrained_model_but_the_head(name, head, monkeypatch):
    from torchvision import models

    checkpoint = models.get_model(name).state_dict()
    monkeypatch.setattr(models.WeightsEnum, "get_state_dict", lambda *_, **__: checkpoint)
    model, images = _named._torchvision(name, Options(num_labels=3))
    pretrained = models.get_model(name, weights="DEFAULT").eval()
    pretrained.set_submodule(head, model.get_submodule(head))
    images = images[:, :, :64, :64]
    assert model.eval()(images).shape == (2, 3) and torch.equal(model(images), pretrained(images))


@pytest.mark.parametrize("dropout", [0.0, pytest.param(0.5, marks=pytest.mark.repeat)])
def test_a_decoder_trains_as_its_model_does(dropout):
    model = save_tiny("llama", "model", num_hidden_layers=1, attention_dropout=dropout)
    assert export("model", "m.pt2", inference_only=False).notes == []
    program, ids = taper.load("m.pt2").train().requires_grad_(), torch.tensor([[5, 9, 40, 7]])
    assert program(ids).equal(program(ids)) == (dropout == 0)
    program.train(dropout == 0)(ids).square().sum().backward()
    model(ids).logits.square().sum().backward()
    gradients = {name: parameter.grad for name, parameter in program.named_parameters()}
    for name, parameter in model.named_parameters():
        assert_close_to_largest(gradients[name], parameter.grad)
    assert os.getcwd().encode() not in Path("m.pt2").read_bytes()


def test_sentence_transformers_modules():
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    save_tiny("bert", "encoder", "embedding", num_hidden_layers=1)
    parts = [
        modules.Transformer("encoder", max_seq_length=20),
        modules.Pooling(64, ("cls", "weightedmean"), include_prompt=False),
        modules.Dense(128, 24),
        modules.Dense(24, 8, bias=False, activation_function=None),
        modules.Normalize(),
    ]
    prompts = {"query": "Ask: ", "document": "Read: "}
    oracle = SentenceTransformer(modules=parts, prompts=prompts, default_prompt_name="query", device="cpu")
    oracle.save("model", create_model_card=False)
    export("model", "m.pt2")
    model = taper.text.load("m.pt2")
    assert model.max_length == 20
    for prompt_name in (None, "document"):
        expected = oracle.encode(TEXTS, prompt_name=prompt_name, convert_to_tensor=True)
        assert_close_to_largest(model.embed(TEXTS, prompt_name=prompt_name, return_usage=True)[0], expected)
    with pytest.raises(taper.Error, match="--inference-only"):
        model.program.train()


def with_modules(*kinds):
    modules = [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in kinds]
    write_json("model/modules.json", modules)


def with_a_template(template):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template
    tokenizer.save_pretrained("model")


def with_a_python_tokenizer():
    os.remove("model/tokenizer.json")
    hf.ByT5Tokenizer().save_pretrained("model")


def with_a_residual():
    with_modules(("Transformer", ""), ("Pooling", "1"), ("Dense", "2"))
    write_json("model/2/config.json", {"use_residual": True})


@pytest.mark.parametrize(
    "spoil, options, message",
    [
        (lambda: with_modules(("Transformer", ""), ("LSTM", "1")), [], "module LSTM at position 1"),
        (lambda: write_json("model/modules.json", [{"type": 1}]), [], "each with a type and a path"),
        (with_a_residual, [], "setting use_residual"),
        (with_a_python_tokenizer, [], "cannot reproduce ByT5Tokenizer"),
        (lambda: with_a_template("{{ messages[0].content | urlize }}"), [], "urlize"),
        (lambda: None, ["-o", "missing/m.pt2"], "a file in a folder that exists"),
        (lambda: None, ["--task", "ctc"], "no gpt2 model for the task ctc"),
        (lambda: None, ["--task", "reranking"], "a reranker has one label"),
        (lambda: None, ["--task", "embedding", "--num-labels", "3"], "--num-labels does not apply"),
    ],
)
def test_what_cannot_be_reproduced_is_refused_by_name(command, spoil, options, message):
    save_tiny("gpt2", "model")
    spoil()
    status, output = command("model", "-o", "m.pt2", *options)
    assert status == 1 and message in output and os.listdir() == ["model"]


def test_a_second_template_for_tools_is_kept():
    save_tiny("gpt2", "model", n_layer=1)
    with_a_template({"default": "{{ messages[0].content }}\n", "tool_use": "\n{{ tools | tojson }}\n"})
    export("model", "m.pt2")
    model, oracle = taper.text.load("m.pt2"), hf.AutoTokenizer.from_pretrained("model")
    messages = [{"role": "user", "content": "Hello"}]
    for tools in (None, [{"name": "add"}]):
        expected = oracle.apply_chat_template(messages, tools=tools, tokenize=False)
        assert model.apply_chat_template(messages, tools=tools) == expected


def test_a_detector_takes_images_of_any_size():
    backbone = hf.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1], layer_type="basic", out_features=["stage2"]
    )
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
    config = hf.DetrConfig(backbone_config=backbone, d_model=32, num_queries=5, num_labels=2, **sizes)
    config.id2label = {0: "cat", 1: "dog"}
    model = hf.DetrForObjectDetection(config).eval()
    model.save_pretrained("model")
    hf.DetrImageProcessor().save_pretrained("model")
    assert export("model", "m.pt2").notes == []
    manifest = manifest_of("m.pt2")
    assert manifest["labels"] == ["cat", "dog"] and manifest["image"]["size"]["shortest_edge"] == 800
    images = torch.randn(1, 3, 70, 101)
    with torch.no_grad():
        expected = model(images)
    assert_close_to_largest(taper.load("m.pt2")(images), (expected.logits, expected.pred_boxes))
