"""Embedding, reranking and classifying, against sentence-transformers and transformers."""

import json
import pydoc_data.topics
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers as hf
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import taper
import text_models
from oracle import assert_close_to_largest

PARAGRAPHS = [" ".join(part.split()) for part in pydoc_data.topics.topics["types"].split("\n\n")]
TEXTS = [
    "A cat sits on the mat.",
    "",
    "Crème brûlée 中文 🙂 [SEP]",
    " ".join(PARAGRAPHS[:30]),
    *PARAGRAPHS[:40],
]
SHORT = ["The rain in Spain", "é🙂", "Another, rather LONGER sentence than the first one is.", "a"]
pytestmark = pytest.mark.filterwarnings("ignore:texts of over")


@pytest.fixture(scope="module")
def minilm():
    return taper.text.load(text_models.exported("minilm"))


def test_minilm_equals_sentence_transformers(minilm):
    oracle = SentenceTransformer(text_models.PRETRAINED["minilm"], device="cpu")
    assert_close_to_largest(minilm.embed(TEXTS), oracle.encode(TEXTS, convert_to_tensor=True))


def test_a_vector_depends_on_neither_order_nor_company(minilm):
    order = random.Random(0).sample(range(len(TEXTS)), len(TEXTS))
    vectors = torch.from_dlpack(minilm.embed(TEXTS))
    assert_close_to_largest(minilm.embed([TEXTS[i] for i in order]), vectors[order], 1e-5)
    with ThreadPoolExecutor(4) as pool:
        assert_close_to_largest(taper.stack(list(pool.map(minilm.embed, TEXTS[:12]))), vectors[:12], 1e-5)


def test_the_caller_can_tell_that_a_text_was_cut(minilm):
    lengths = [len(minilm.tokenizer.encode(text)) for text in TEXTS[:4]]
    assert lengths[3] > minilm.max_length == 256
    _, usage = minilm.embed(TEXTS[:4], return_usage=True)
    assert usage == [(min(length, 256), max(length - 256, 0)) for length in lengths]
    with pytest.warns(UserWarning, match="texts of over 256 tokens were cut"):
        minilm.embed(TEXTS[:4])


def test_no_texts_and_bad_ones(minilm):
    assert minilm.embed([]).shape == (0, 384)
    assert minilm.embed(text for text in ["a", "b"]).shape == (2, 384)
    for call, error, message in [
        (lambda: minilm.embed(["a", None]), TypeError, "item 1 of texts must be a str"),
        (lambda: minilm.embed(b"a"), TypeError, "must be a str or a list"),
        (lambda: minilm.embed(["\ud800"]), taper.Error, "item 0 of texts is not valid Unicode"),
        (lambda: minilm.embed("a", prompt_name="nothing"), taper.Error, "no prompt named 'nothing'"),
        (lambda: minilm.rerank("a", ["b"]), taper.Error, "a model for embedding cannot rerank"),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.parametrize(
    ("kind", "modes", "include_prompt"),
    [
        ("bert", ("cls",), True),
        ("mpnet", ("max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken", "cls"), False),
    ],
)
def test_pooling_prompts_and_dense_layers(tmp_path, kind, modes, include_prompt):
    text_models.save_tiny(kind, tmp_path / "bare", "embedding")
    network = modules.Transformer(str(tmp_path / "bare"), max_seq_length=32, do_lower_case=True)
    pooling = modules.Pooling(64, pooling_mode=modes, include_prompt=include_prompt)
    oracle = SentenceTransformer(
        modules=[network, pooling, modules.Dense(64 * len(modes), 24), modules.Normalize()],
        prompts={"query": "ask: ", "document": "tell me: "},
        default_prompt_name="document",
        device="cpu",
    )
    oracle.save(str(tmp_path / "whole"), create_model_card=False)
    # Older releases saved the tokenizer as it was, and the lower case only as a setting.
    shutil.copy(tmp_path / "bare/tokenizer.json", tmp_path / "whole")
    settings = tmp_path / "whole/sentence_bert_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"do_lower_case": True}))
    text_models.export(tmp_path / "whole", tmp_path / "m.pt2")
    model = taper.text.load(tmp_path / "m.pt2")
    for name in (None, "query"):
        expected = oracle.encode(SHORT, prompt_name=name, convert_to_tensor=True)
        assert_close_to_largest(model.embed(SHORT, prompt_name=name), expected)


def test_reranker_equals_sentence_transformers():
    oracle = CrossEncoder(text_models.PRETRAINED["reranker"], device="cpu", activation_fn=torch.nn.Identity())
    query, passages = "What is a dictionary?", TEXTS[:1] + TEXTS[2:12]
    expected = oracle.predict([(query, passage) for passage in passages], convert_to_tensor=True)
    assert_close_to_largest(
        taper.text.load(text_models.exported("reranker")).rerank(query, passages), expected
    )


def assert_same_labels(actual, expected, key="label"):
    assert [label["label"] for label in actual] == [label[key] for label in expected] != []
    assert [label["score"] for label in actual] == pytest.approx(
        [label["score"] for label in expected], abs=1e-5
    )


@pytest.mark.parametrize("kind", ["roberta", "gpt2"])
def test_texts_are_classified_as_the_pipeline_does(tmp_path, kind):
    model = taper.text.load(
        text_models.tiny(kind, tmp_path, "text-classification", num_labels=3, pad_token_id=0)
    )
    oracle = hf.pipeline("text-classification", str(tmp_path), device="cpu")
    assert_same_labels(model.classify(SHORT), oracle(SHORT))
    assert_same_labels(model.classify(SHORT[0], top_k=None), oracle(SHORT[0], top_k=None))
    pairs = [{"text": first, "text_pair": second} for first, second in zip(SHORT, reversed(SHORT))]
    assert_same_labels(model.classify(SHORT, reversed(SHORT)), oracle(pairs))


def test_tokens_are_classified_as_the_pipeline_does(tmp_path):
    labels = dict(enumerate(["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]))
    model = taper.text.load(text_models.tiny("bert", tmp_path, "token-classification", id2label=labels))
    oracle = hf.pipeline("token-classification", str(tmp_path), device="cpu")
    text = "Ünter den Linden, 中 said Ada"
    for strategy, key in (("none", "entity"), ("simple", "entity_group")):
        actual, expected = (
            model.classify(text, aggregation_strategy=strategy),
            oracle(text, aggregation_strategy=strategy),
        )
        assert_same_labels(actual, expected, key)
        assert [(each["start"], each["end"], each["word"]) for each in actual] == [
            (each["start"], each["end"], text[each["start"] : each["end"]]) for each in expected
        ]


def test_answers_follow_the_weights_in_any_mode(tmp_path):
    eager = text_models.save_tiny("bert", tmp_path, "embedding")
    text_models.export(tmp_path, tmp_path / "m.pt2", inference_only=False)
    model = taper.text.load(tmp_path / "m.pt2")
    ids = torch.tensor([model.tokenizer.encode(SHORT[0])])

    def check():
        with torch.no_grad():
            assert_close_to_largest(model.embed(SHORT[0]), eager(ids)[0][0].mean(0))

    def scale(name):
        with torch.no_grad(), taper.no_grad():
            eager.get_parameter(name).mul_(3)
            dict(model.program.named_parameters())[name].mul_(3)

    check()
    scale("encoder.layer.0.output.dense.weight")
    check()
    model.program.requires_grad_().train()
    check()
    scale("embeddings.position_embeddings.weight")
    check()
    model = taper.text.Model(taper.load(tmp_path / "m.pt2", optimize=False))
    model.program.load_state_dict(eager.state_dict())
    check()


def test_settings_of_version_1_keep_their_meaning(tmp_path):
    class Table(torch.nn.Module):
        def forward(self, input_ids):
            return torch.stack([input_ids, 2 * input_ids], -1).float()

    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1, "c": 2}, "a"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    settings = (Path(__file__).parents[1] / "data/text-1.json").read_text()

    def load(manifest):
        files = {"taper/text.json": manifest, "tokenizer.json": tokenizer.to_str()}
        ids = torch.ones(2, 5, dtype=torch.long)
        taper.export.module(Table(), ids, path=tmp_path / "m.pt2", dynamic=(0, 1), extra_files=files)
        return taper.text.load(tmp_path / "m.pt2")

    model = load(settings)
    assert model.embed(["c c a b c", "b"]).tolist() == [[1, 6], [1, 8]]
    assert model.embed("b", prompt_name="query").tolist() == [1.5, 8]
    with pytest.raises(taper.Error, match="text 1: it has no tokens"):
        model.embed(["a", ""])
    with pytest.raises(taper.Error, match="it has version 2, and this release of Taper reads version 1"):
        load(settings.replace('"version": 1', '"version": 2'))
