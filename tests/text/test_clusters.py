"""Text models run in other processes, and examples/embed_corpus.py embeds a corpus on a Dask cluster."""

import multiprocessing
import operator
import pickle
import subprocess
import sys

import numpy as np
import pytest

import embed_corpus
import taper
import text_models

TEXTS = [f"Text {i} is about {'cats and ' * (i % 7)}Zürich." for i in range(40)] + ["", "word " * 300]


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    path = text_models.tiny("llama", tmp_path_factory.mktemp("llama"))
    model = taper.text.load(path, max_length=48, max_batch=2)
    path.unlink()
    return model


ASK = operator.methodcaller("chat", [{"role": "user", "content": "Hello"}], max_new_tokens=8)


def test_a_model_keeps_its_options_and_its_present_weights(chat_model):
    changed = pickle.loads(pickle.dumps(chat_model))
    assert ASK(changed) == ASK(chat_model)
    for weight in changed.program.parameters():
        weight.neg_() if weight.ndim == 1 else weight.mul_(3)
    twin = pickle.loads(pickle.dumps(changed))
    assert (twin.max_length, twin.task, twin.name) == (48, chat_model.task, chat_model.name)
    assert ASK(twin) == ASK(changed) != ASK(chat_model)


def test_a_quantized_model(chat_model):
    quantized = taper.text.Model(taper.quantize(chat_model.program, "int8-dynamic"))
    assert ASK(pickle.loads(pickle.dumps(quantized))) == ASK(quantized)


@pytest.mark.parametrize("method", ["spawn", "forkserver", "fork"])
def test_multiprocessing(chat_model, method):
    expected = ASK(chat_model)
    with multiprocessing.get_context(method).Pool(1) as pool:
        assert pool.apply_async(ASK, (chat_model,)).get(60) == expected


def test_a_forked_child_uses_its_parents_model(chat_model):
    expected = ASK(chat_model)
    context = multiprocessing.get_context("fork")
    answers = context.Queue()
    child = context.Process(target=lambda: answers.put(ASK(chat_model)), daemon=True)
    child.start()
    assert answers.get(timeout=60) == expected
    child.join()


def test_the_example_embeds_a_corpus_on_dask(tmp_path):
    model = text_models.exported("minilm")
    corpus, output = tmp_path / "corpus.txt", tmp_path / "vectors.npy"
    corpus.write_text("\n".join(TEXTS) + "\n", encoding="utf-8-sig", newline="\r\n")
    command = [sys.executable, embed_corpus.__file__, model, corpus, output, "--chunk-size", "4"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr
    assert "42 vectors of 384 numbers. Texts cut to 256 tokens: 1" in run.stdout
    expected, _ = taper.text.load(model).embed(TEXTS, return_usage=True)
    np.testing.assert_allclose(np.load(output), expected.numpy(), atol=1e-5)
