"""Whole tokenizers give the ids, the offsets and the text that `tokenizers` gives."""

import functools
import random

import pytest

from tokenizer_cases import PROSE, PUBLIC, TRAINED, both, fields, json_of, random_texts, streamed

# The second of the two largest vocabularies adds only time.
NAMES = [
    pytest.param(name, marks=[pytest.mark.repeat] * (name == "paraphrase")) for name in [*PUBLIC, *TRAINED]
]


@functools.lru_cache(1)
def loaded(name):
    ours, oracle = both(json_of(name))
    oracle.no_truncation()
    oracle.no_padding()
    return ours.without_truncation_or_padding(), oracle


@pytest.fixture(scope="module", params=NAMES)
def pair_of_tokenizers(request):
    return loaded(request.param)


def check_ids(ours, oracle, texts):
    for text, ids, expected in zip(
        texts, ours.encode_batch(texts), oracle.encode_batch_fast(texts), strict=True
    ):
        assert ids == expected.ids, ascii(text)


def check_offsets_and_text(ours, oracle, texts):
    for i, text in enumerate(texts):
        pair, special = texts[i - 1] if i % 4 == 0 else None, i % 3 > 0
        expected = oracle.encode(text, pair, add_special_tokens=special)
        assert fields(ours.encode_fully(text, pair, special)) == fields(expected), ascii((text, pair))
        assert ours.encode(text, pair, special) == expected.ids, ascii((text, pair))
        if expected.ids:  # Some of the oracle's decoders fail on no tokens.
            assert ours.decode(expected.ids, False) == oracle.decode(expected.ids, False), ascii(text)


def test_ids(pair_of_tokenizers):
    check_ids(*pair_of_tokenizers, [*random_texts(500, pair_of_tokenizers[1]), PROSE[:10_000]])


def test_offsets_pairs_and_text(pair_of_tokenizers):
    check_offsets_and_text(*pair_of_tokenizers, random_texts(200, pair_of_tokenizers[1], seed=2))


@pytest.mark.repeat
def test_100_000_texts(pair_of_tokenizers):
    texts = random_texts(100_000, pair_of_tokenizers[1], seed=3)
    check_ids(*pair_of_tokenizers, texts)
    check_offsets_and_text(*pair_of_tokenizers, texts[:5_000])


def test_any_ids_decode_alike_at_once_and_in_a_stream(pair_of_tokenizers):
    ours, oracle = pair_of_tokenizers
    size, rng = oracle.get_vocab_size(), random.Random(0)
    for i in range(150):
        # The first and the last ids are bytes, special tokens, and ids without a token.
        ranges = [range(size), range(min(size, 300)), range(max(size - 270, 0), size + 3)]
        ids = [rng.choice(rng.choice(ranges)) for _ in range(rng.randrange(12))] + [min(size - 10, 500)]
        expected = oracle.decode(ids, i % 2 == 0)
        assert ours.decode(ids, i % 2 == 0) == streamed(ours, ids, i % 2 == 0) == expected, ids


def test_a_stream_leaves_out_the_text_of_its_context(pair_of_tokenizers):
    ours, oracle = pair_of_tokenizers
    ids = ours.encode("A prompt, in two\nlines. And an answer\n")
    for cut in range(1, len(ids)):
        assert ours.decode(ids[:cut]) + streamed(ours, ids[cut:], context=ids[:cut]) == oracle.decode(ids)


def test_the_vocabulary(pair_of_tokenizers):
    ours, oracle = pair_of_tokenizers
    size = oracle.get_vocab_size()
    added = oracle.get_added_tokens_decoder()
    assert ours.get_vocab_size() == size
    for id in [*range(0, size, 97), *added]:
        name = oracle.id_to_token(id)
        assert (ours.id_to_token(id), ours.token_to_id(name)) == (name, oracle.token_to_id(name))
        assert ours.is_special(id) == (id in added and added[id].special)
    assert ours.id_to_token(size) is ours.id_to_token(-1) is ours.token_to_id("no such token") is None


def test_truncation(pair_of_tokenizers):
    ours, oracle = pair_of_tokenizers
    texts, rng = random_texts(60, oracle, seed=4), random.Random(0)
    for i, text in enumerate(texts):
        pair, length, left = texts[i - 1] if i % 3 else None, rng.randrange(5, 40), i % 2 == 0
        oracle.enable_truncation(length, direction="left" if left else "right")
        expected = oracle.encode(text, pair)
        oracle.no_truncation()
        got = ours.encode_fully(text, pair, max_length=length, truncate_left=left)
        assert fields(got) == fields(expected), ascii((text, pair, length, left))
        assert got.truncated == len(oracle.encode(text, pair).ids) - len(got.ids)


@pytest.mark.parametrize("name", ["minilm", "mpnet", pytest.param("paraphrase", marks=pytest.mark.repeat)])
def test_a_file_that_truncates_and_pads(name):
    ours, oracle = both(json_of(name))
    texts = [*random_texts(50, oracle), PROSE[:5000]]
    check_ids(ours, oracle, texts)
    assert [ours.encode(text) for text in texts] == [oracle.encode(text).ids for text in texts]
    assert len(ours.encode_fully(texts[-1]).ids) > len(ours.encode(texts[-1])) == 128
