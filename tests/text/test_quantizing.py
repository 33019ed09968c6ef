"""Quantizing text models on text: each task, each source of text, and the command's report."""

import json
import pydoc_data.topics

import pytest

import taper
import taper.text
from oracle import command
from text_models import exported, tiny

PROSE = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
WIDE = {"hidden_size": 64, "intermediate_size": 128}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny("llama", tmp_path_factory.mktemp("llama"), **WIDE)


def report(path, folder, *options):
    return json.loads(command("quantize", path, folder / "q.taper", "--json", "--scheme", *options).stdout)


def test_a_decoder_writes_its_own_text(llama, tmp_path):
    facts = report(llama, tmp_path, "int4-dynamic")
    assert (facts["calibration"], facts["evaluation"]) == ("the model's own text", "built-in passage")
    assert 1000 < facts["calibration_tokens"] <= 2048 and abs(facts["perplexity_gain"]) < 0.05
    model, saved = taper.text.load(llama), taper.text.load(tmp_path / "q.taper")
    again = taper.quantize(model, "int4-dynamic")
    assert again.generate("a", max_new_tokens=8) == saved.generate("a", max_new_tokens=8)
    measure, *perplexities, _ = taper.text.compare(model, again)
    assert measure == "perplexity"
    assert perplexities == pytest.approx([facts["float_perplexity"], facts["perplexity"]])
    for tokens, is_calibrated in ((None, True), (0, False)):
        program = taper.quantize(model.program, "int4-weight", calibration_tokens=tokens)
        assert (
            any(name.endswith("down_proj.weight_balance") for name in program.state_dict()) == is_calibrated
        )


def test_the_users_text_is_read_as_it_was_saved(llama, tmp_path):
    text = PROSE[:24_000].replace(". ", ".\n")
    results = []
    for saved in (text, "\ufeff" + text.replace("\n", "\r\n")):
        (tmp_path / "text.txt").write_bytes(saved.encode())
        options = ["--calibration", tmp_path / "text.txt", "--calibration-tokens", 600]
        results.append(report(llama, tmp_path, "int4-dynamic", *options))
    assert results[0] == results[1] and 400 < results[0]["calibration_tokens"] <= 600
    assert (results[0]["calibration"], results[0]["evaluation"]) == ("given text", "held-out text")


def test_refusals(llama, tmp_path):
    (tmp_path / "wide.txt").write_bytes("some text".encode("utf-16"))
    (tmp_path / "short.txt").write_text("a")
    for options, message in [
        (["--calibration", tmp_path / "wide.txt"], "not UTF-8"),
        (["--calibration", tmp_path / "missing.txt"], "missing.txt"),
        (["--evaluation", tmp_path / "short.txt"], "needs at least 4"),
        (["--calibration", tmp_path / "short.txt", "--calibration", "x.npy"], "cannot go with"),
    ]:
        done = command("quantize", llama, tmp_path / "q.taper", "--scheme", "int8-weight", *options, status=1)
        assert message in done.stderr
    model = taper.text.load(llama)
    for options, message in [
        ({"calibration": [""]}, "text is empty"),
        ({"calibration": "some text", "calibration_tokens": 0}, "would go unused"),
        ({"calibration_tokens": -1}, "must be from 0"),
    ]:
        with pytest.raises(taper.Error, match=message):
            taper.quantize(model, "int4-dynamic", **options)
    with pytest.raises(taper.Error, match="reads no text"):
        taper.quantize(taper.text.load(exported("whisper-tiny")), "int4-dynamic", ["some text"])


@pytest.mark.parametrize(
    ("kind", "task", "settings"),
    [
        ("bert", "reranking", WIDE),
        ("t5", "text2text-generation", {"d_model": 64, "d_ff": 128}),
        ("bloom", "text-generation", {"hidden_size": 64}),  # It runs stepwise.
    ],
)
def test_other_tasks(kind, task, settings, tmp_path):
    model = taper.text.load(tiny(kind, tmp_path, task, **settings))
    alone, calibrated = (
        taper.text.compare(
            model, taper.quantize(model, "int4-dynamic", calibration_tokens=tokens), PROSE[:200]
        )
        for tokens in (0, 256)
    )
    assert calibrated.quantized != alone.quantized
    if task == "text-generation":
        assert calibrated.measure == "perplexity"
        assert calibrated.quantized == pytest.approx(calibrated.original, rel=0.25)
    else:
        # A random T5 loses a third without calibration, as nothing scales its attention.
        assert calibrated.measure == "error" and calibrated.quantized < max(alone.quantized, 0.25)


def test_a_pretrained_embedder_gains_from_the_built_in_text():
    model = taper.text.load(exported("minilm"))
    alone, calibrated = (
        taper.text.compare(model, taper.quantize(model, "int4-dynamic", calibration_tokens=tokens))
        for tokens in (0, None)
    )
    assert calibrated.measure == "cosine" and 1 - calibrated.quantized < min(
        0.01, 0.6 * (1 - alone.quantized)
    )


@pytest.mark.repeat
def test_smollm2_at_four_bits(tmp_path):
    model = taper.text.load(exported("smollm2"))
    taper.quantize(model, "int4-dynamic").program.save(tmp_path / "q.taper")
    tokenizer = model.program.extra_files["tokenizer.json"]
    assert (tmp_path / "q.taper").stat().st_size - len(tokenizer) <= 92e6
    result = taper.text.compare(model, taper.text.load(tmp_path / "q.taper"), PROSE[:30_000])
    assert result.quantized <= 1.05 * result.original


def test_a_model_that_reads_one_token_in_a_call_is_not_calibrated(tmp_path):
    model = taper.text.load(tiny("mamba", tmp_path, hidden_size=64))
    comparison = taper.text.compare(model, taper.quantize(model, "int4-dynamic"), PROSE[:200])
    assert comparison.original != comparison.quantized == pytest.approx(comparison.original, rel=0.25)
    with pytest.raises(taper.Error, match="reads one token in a call"):
        taper.quantize(model, "int4-dynamic", [PROSE[:200]])
