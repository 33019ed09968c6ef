"""The tokenizer's own behavior: literal text, refusals, hostile input, and its Python interface."""

import concurrent.futures
import json
import pickle
import random

import numpy as np
import pytest
import tokenizers

import taper
from taper.text import DecodeStream, Tokenizer
from tokenizer_cases import PROSE, both, json_of, public_path, random_texts
from tokenizer_parts import byte_level, part, split

WORDS = {"model": part("WordLevel", vocab={"a": 0, "?": 1}, unk_token="?")}


def loaded(name):
    return Tokenizer.from_str(json_of(name)).without_truncation_or_padding()


def added(content, normalized=False):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "special"], False)
    return {"id": 0, "content": content, "normalized": normalized, **flags}


@pytest.mark.parametrize("name", ["smollm2", "bert-cased", "roberta", "llama2", "mistral", "llama3", "gemma"])
def test_literal_text_is_tokenized_as_if_there_were_no_special_tokens(name):
    ours = loaded(name)
    settings = json.loads(json_of(name))
    # The model keeps them, so that the other added tokens keep their ids.
    for token in settings["added_tokens"]:
        settings["model"]["vocab"].setdefault(token["content"], token["id"])
    settings["added_tokens"] = [token for token in settings["added_tokens"] if not token["special"]]
    oracle = tokenizers.Tokenizer.from_str(json.dumps(settings))
    compared = 0
    for text in random_texts(300, tokenizers.Tokenizer.from_str(json_of(name))):
        expected = oracle.encode(text, add_special_tokens=False)
        got = ours.encode_fully(text, add_special_tokens=False, literal=[(0, len(text))])
        assert (got.ids, got.offsets) == (expected.ids, expected.offsets), ascii(text)
        compared += got.ids != ours.encode(text, add_special_tokens=False)
    assert compared > 10


def test_only_the_special_tokens_that_overlap_literal_text_stay_text():
    tokenizer = loaded("smollm2")
    text = "é<|im_start|>a<|im_end|>b<|im_end|>"

    def special(*literal):
        encoding = tokenizer.encode_fully(text, literal=literal)
        assert tokenizer.decode(encoding.ids, skip_special_tokens=False) == text
        return [begin for id, (begin, _) in zip(encoding.ids, encoding.offsets) if tokenizer.is_special(id)]

    assert special() == special((0, 1), (13, 14), (24, 25)) == special((16, 16)) == [1, 14, 25]
    assert special((13, 25)) == special((23, 24)) == [1, 25]
    assert special((0, 2), (34, 35)) == [14]
    with pytest.raises(ValueError, match="in order"):
        special((5, 9), (8, 10))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t5", "a </s> b"),
        ("t5", "a \uff1c/s\uff1e b"),
        ("albert", "a <S> b"),
        ("albert", "a [SEP] b"),
        ("llama2", "a [Sep]"),
    ],
)
def test_neither_the_model_nor_the_normalizer_makes_a_special_token_of_literal_text(name, text):
    tokenizer = loaded(name)

    def special(**options):
        ids = tokenizer.encode_fully(text, add_special_tokens=False, **options).ids
        return [id for id in ids if tokenizer.is_special(id) and tokenizer.id_to_token(id) != "<unk>"]

    assert special()
    assert not special(literal=[(1, len(text))])


def regex(pattern):
    return {"pre_tokenizer": split(pattern)}


def bpe(**settings):
    return {"model": part("BPE", vocab={"a": 0, "aa": 1}, merges=[]) | settings}


REFUSALS = [
    ({"version": "2.0"}, "version is 2.0"),
    ({"model": None}, "has no 'model'"),
    ({"model": part("Neural")}, "the model Neural"),
    ({"normalizer": part("Upper")}, "the normalizer Upper"),
    ({"pre_tokenizer": part("Jieba")}, "the pre_tokenizer Jieba"),
    ({"post_processor": part("Other")}, "the post_processor Other"),
    ({"decoder": part("Other")}, "the decoder Other"),
    (bpe(dropout=0.1), "'dropout' makes the tokens random"),
    (bpe(merges=["a b"]), "the merge of 'a' and 'b'"),
    (bpe(merges=["a"]), "must be two tokens"),
    (bpe(vocab={"a": 0, "b": 0}), "both have the id 0"),
    (bpe(vocab={"a": 1 << 40}), "id must be from 0"),
    (bpe(vocab={"a" * 20_000: 0}), "longer than 16384 bytes"),
    (bpe(vocab={"\udc00": 0}), "not valid UTF-8"),
    ({"model": part("Unigram", vocab=[["a", 0]], unk_id=1)}, "unk_id 1"),
    ({"normalizer": part("Precompiled", precompiled_charsmap="/////w==")}, "cut short"),
    ({"normalizer": part("Sequence", normalizers=[part("NFC")] * 300)}, "more than 256 steps"),
    (
        {"normalizer": part("Lowercase"), "added_tokens": [added("X", True), added("x", True)]},
        "two added tokens",
    ),
    ({"pre_tokenizer": part("Sequence", pretokenizers=[byte_level(False, False)] * 9)}, "at most 4 steps"),
    ({"pre_tokenizer": split("a", "Twice")}, "'behavior' must be one of"),
    ({"decoder": part("Replace", pattern={"String": "a"}, content="a" * 2000)}, "times as long"),
    (regex(r"(a)\1"), r"'\\1' is not supported"),
    (regex(r"\X"), r"'\\X' is not supported"),
    (regex(r"\p{Emoji}"), r"'\\p\{Emoji\}' is not supported"),
    (regex("[[:alpha:]]"), r"'\[:alpha:\]' is not supported"),
    (regex("(?x)a"), r"'\(\?x' is not supported"),
    (regex("(?i)é"), "only for ASCII letters"),
    (regex("(?i)mass"), "'ss', which is also a single letter"),
    (regex("(?<=a+)b"), "lookbehind"),
    (regex("(a"), r"a '\)' is missing"),
    (regex("(" * 1000), "nested more than 64 deep"),
    (regex("|".join(map(chr, range(0x4E00, 0x4F00)))), "more than 128 groups"),
]


@pytest.mark.parametrize(("settings", "message"), REFUSALS, ids=[message for _, message in REFUSALS])
def test_what_cannot_be_reproduced_is_refused_by_name(settings, message):
    with pytest.raises(taper.Error, match=message):
        Tokenizer.from_str(json.dumps(WORDS | settings))


def test_bad_calls():
    tokenizer = loaded("llama3")
    for error, message, call in [
        (taper.Error, "lone surrogate", lambda: tokenizer.encode("a\ud800")),
        (taper.Error, "lone surrogate", lambda: tokenizer.encode_batch(["a"], ["\udc80"])),
        (TypeError, "must be a str, not bytes", lambda: tokenizer.encode(b"a")),
        (TypeError, "must be a str, not NoneType", lambda: tokenizer.encode(None)),
        (TypeError, "a list of texts", lambda: tokenizer.encode_batch("abc")),
        (taper.Error, "2 texts, but 1 second", lambda: tokenizer.encode_batch(["a", "b"], ["c"])),
        (ValueError, "no second texts", lambda: tokenizer.encode_batch(["a"], [])),
        (taper.Error, "special tokens alone are 3", lambda: tokenizer.encode_fully("a", "b", max_length=2)),
        (ValueError, "must be positive", lambda: tokenizer.encode_fully("a", max_length=0)),
        (taper.Error, "must not be negative", lambda: tokenizer.decode([-100])),
        (TypeError, "from_file", lambda: Tokenizer("tokenizer.json")),
        (taper.Error, "JSON is broken", lambda: Tokenizer.from_str("{")),
        (
            taper.Error,
            "unknown token",
            lambda: Tokenizer.from_str(json.dumps(bpe(unk_token="?"))).encode("b"),
        ),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_a_file_with_a_byte_order_mark_and_crlf(tmp_path):
    path = tmp_path / "tökenizer.json"
    text = json.dumps(json.loads(json_of("qwen")), indent=1)
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert Tokenizer.from_file(path).encode(PROSE[:500]) == loaded("qwen").encode(PROSE[:500])
    path.write_text("[]")
    with pytest.raises(taper.Error, match=r"tökenizer\.json: .* must be an object"):
        Tokenizer.from_file(path)


HOSTILE = ["a", "A", " ", "\n", " \n", "1", ".", "\u0301\u0323", "日", "<|im_<|en<mas", "<mask> ", "ab'"]


@pytest.mark.parametrize("size", [1 << 18, pytest.param(1 << 22, marks=pytest.mark.repeat)])
@pytest.mark.parametrize(
    "name", ["smollm2", "bert-uncased", "flan-t5", "llama2", "qwen", "gpt-oss", "deepseek-coder"]
)
def test_long_runs_of_one_thing(name, size):
    """In quadratic time this would not end."""
    ours, oracle = both(json_of(name))
    for unit in HOSTILE:
        short = unit * (5000 // len(unit)) + "x"
        expected = oracle.encode(short).ids
        assert ours.encode(short) == expected, ascii(unit)
        assert ours.encode(unit * (size // len(unit.encode())) + "x")[0] == expected[0], ascii(unit)


@pytest.mark.parametrize(
    ("pattern", "text"),
    [(r"(a|aa)+$", "a" * 80 + "!"), (r"\d{1,3}(?=(?:\d{3})*\b)", "1" * 300_000)],
    ids=["2^n", "n^2"],
)
def test_an_expression_that_backtracks_without_end_is_stopped(pattern, text):
    with pytest.raises(taper.Error, match="backtracks too much"):
        Tokenizer.from_str(json.dumps(WORDS | regex(pattern))).encode(text)


def test_a_long_match_of_a_group_gets_the_stack_that_it_needs():
    assert Tokenizer.from_str(json.dumps(WORDS | regex("(?:ab|c)+"))).encode("abc" * 200_000 + "a") == [1, 0]


def test_normalizers_cannot_multiply_a_text():
    doubling = part("Replace", pattern={"String": "a"}, content="aa")
    tokenizer = Tokenizer.from_str(
        json.dumps(WORDS | {"normalizer": part("Sequence", normalizers=[doubling] * 64)})
    )
    with pytest.raises(taper.Error, match="makes the text longer"):
        tokenizer.encode("a")


def test_long_work_can_be_cancelled():
    tokenizer = loaded("llama3")
    with pytest.raises(taper.Error, match="cancel"), taper.cancel_when(lambda: True):
        tokenizer.encode(PROSE * 40)


def test_pickling_keeps_whether_it_pads():
    tokenizer = Tokenizer.from_file(public_path("minilm"))
    for each, length in [(tokenizer, 128), (tokenizer.without_truncation_or_padding(), 3)]:
        ids = pickle.loads(pickle.dumps(each)).encode("hello")
        assert ids == each.encode("hello")
        assert len(ids) == length


def test_ids_may_be_in_any_sequence():
    tokenizer = loaded("llama3")
    ids = tokenizer.encode("any sequence")
    for form in (tuple, iter, np.array, taper.tensor, lambda ids: [*np.array(ids)]):
        assert tokenizer.decode(form(ids)) == "any sequence"
    assert (tokenizer.decode([]), tokenizer.encode_batch([])) == ("", [])


@pytest.mark.parametrize(
    ("name", "pieces"),
    [("smollm2", ["a", "", "", "", "\U0010fffd", "b"]), ("llama2", ["a", "", "", "", "", "\U0010fffdb"])],
)
def test_a_stream_holds_back_only_unfinished_characters(name, pieces):
    tokenizer = loaded(name)
    ids = tokenizer.encode("a\U0010fffdb", add_special_tokens=False)
    stream = DecodeStream(tokenizer)
    assert [stream.step(id) for id in ids] == pieces
    assert stream.finish() == ""
    # A character that the context starts belongs to the text that ends it.
    stream = DecodeStream(tokenizer, context=ids[:3])
    assert "".join(map(stream.step, ids[3:])) == "\U0010fffdb"


def test_threads_share_a_tokenizer():
    ours, oracle = both(json_of("qwen"))
    rng = random.Random(0)
    texts = [PROSE[start : start + 5000] for start in rng.sample(range(100_000), 32)]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert [*pool.map(ours.encode, texts)] == [each.ids for each in oracle.encode_batch_fast(texts)]
