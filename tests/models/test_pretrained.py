"""The examples, on pretrained weights and real inputs, against eager. These download five models."""

import math
import os
import pydoc_data.topics
import re
import statistics
import subprocess
import sys

import pytest
import torch
import transformers as hf
from matplotlib import cbook

import classify
import embed
import finetune
import generate
import taper
import text_models
import train_gpt
from oracle import assert_close_to_largest

SENTENCES = ["A cat sits on the mat.", "A kitten is lying on the rug by the door.", "Stocks fell."]


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def export_by_name(name, path, *options):
    subprocess.run([sys.executable, "-m", "taper.export", name, "-o", path, *options], check=True)
    return taper.load(path)


def test_minilm(tmp_path):
    """tests/text compares this model with sentence-transformers."""
    (tmp_path / "minilm.text.pt2").symlink_to(text_models.exported("minilm"))
    lines = subprocess.check_output([sys.executable, embed.__file__, *SENTENCES], cwd=tmp_path, text=True)
    same, related, unrelated = (float(line.split()[0]) for line in lines.splitlines())
    assert same == 1 > related > 0.4 > unrelated


def prose():
    """Python's reference, as it comes with the interpreter."""
    return " ".join(" ".join(pydoc_data.topics.topics.values()).split())


def test_minilm_in_int8():
    sentences = SENTENCES + re.findall(r"[A-Z][a-z ,]{40,200}\.", prose())[:100]
    model = taper.text.load(text_models.exported("minilm"))
    expected = model.embed(sentences)
    for scheme in ("int8-dynamic", "int8-weight"):
        quantized = taper.text.Model(taper.quantize(model.program, scheme))
        cosines = (quantized.embed(sentences) * expected).sum(1).numpy()
        assert len(cosines) == 103 and 0.99 < cosines.mean() < 1 - 1e-6, scheme


def test_distilgpt2(tmp_path):
    name = "distilbert/distilgpt2"
    program = export_by_name(name, tmp_path / "m.pt2")
    eager = hf.AutoModelForCausalLM.from_pretrained(name)
    tokenizer, text = hf.AutoTokenizer.from_pretrained(name), "The Eiffel Tower is in the city of"
    prompt = tokenizer(text, return_tensors="pt").input_ids
    assert_close_to_largest(program(prompt), eager(prompt).logits)
    assert_close_to_largest(program(prompt[:, :1]), eager(prompt[:, :1]).logits)
    chunks = torch.tensor(tokenizer.encode(prose()[:20_000])[:2048]).view(8, 1, 256)
    losses = [
        statistics.mean(
            torch.nn.functional.cross_entropy(torch.from_dlpack(model(ids))[0, :-1], ids[0, 1:]).item()
            for ids in chunks
        )
        for model in (program, taper.quantize(program, "int8-weight"))
    ]
    assert 0 != losses[1] - losses[0] < math.log(1.01)
    streamed = subprocess.check_output(
        [sys.executable, generate.__file__, text], cwd=tmp_path, env=os.environ | {"MODEL": name}, text=True
    )
    assert streamed.startswith(
        tokenizer.decode(eager.generate(prompt, max_new_tokens=30, do_sample=False)[0])
    )


def test_resnet50(tmp_path):
    program = export_by_name(classify.NAME, tmp_path / "m.pt2")
    photo = cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)
    pixels = classify.pixels(photo)
    eager = hf.AutoModelForImageClassification.from_pretrained(classify.NAME)
    assert_close_to_largest(program(pixels), eager(torch.from_numpy(pixels)).logits)
    assert any("uniform" in label for _, label in classify.classify(program, photo))


def test_fine_tuning(tmp_path):
    for options in ([], ["--lora"]):
        output = subprocess.check_output(
            [sys.executable, finetune.__file__, *options], cwd=tmp_path, text=True
        )
        before, after = map(int, re.findall(r"(\d+)%", output))
        assert before < 70 and after >= 80
    inputs = hf.AutoTokenizer.from_pretrained(finetune.NAME)(
        ["The courier was rude.", "The screen is dim."], padding=True, return_tensors="pt"
    )
    tuned = torch.export.load(tmp_path / "tuned.pt2").module()
    assert tuned(inputs.input_ids, inputs.attention_mask).logits.argmax(1).tolist() == [0, 1]


def test_a_gpt_from_scratch(tmp_path):
    (tmp_path / "text").write_text("".join(f"{n} and {n} are {2 * n}. " for n in range(10)) * 9)
    output = subprocess.check_output(
        [sys.executable, train_gpt.__file__, tmp_path / "text", "--steps", "120"], text=True
    )
    assert float(output.split()[1]) < 0.3 and "7 and 7 are 14." in output


@pytest.mark.parametrize("name", ["timm:resnet10t", "torchvision:squeezenet1_1"])
def test_vision_models_by_name(name, tmp_path):
    program = export_by_name(name, tmp_path / "m.pt2", "--random-weights")
    side = 176 if name.startswith("timm") else 224
    assert program(taper.randn(1, 3, side, side)).shape == (1, 1000)


def test_classifier_from_a_folder(tmp_path):
    config = hf.BertConfig(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=64)
    eager = hf.BertForSequenceClassification(config).eval()
    eager.save_pretrained(tmp_path / "model")
    program = export_by_name(tmp_path / "model", tmp_path / "m.pt2", "--token-types")
    assert program.input_names == ["input_ids", "attention_mask", "token_type_ids"]
    inputs = torch.tensor([[5, 9, 7]]), torch.tensor([[1, 1, 0]]), torch.tensor([[0, 1, 1]])
    assert_close_to_largest(program(*inputs), eager(*inputs).logits)
