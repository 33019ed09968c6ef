"""Each normalizer, pre-tokenizer and decoder, alone and in chains, acts as it does in `tokenizers`."""

import json
import random

import pytest
import tokenizers

from tokenizer_cases import BYTE_TOKENS, both, charsmap, fields, json_of, random_texts, streamed
from tokenizer_parts import (
    DECODERS,
    NORMALIZERS,
    PRE_TOKENIZERS,
    REGULAR_EXPRESSIONS,
    TOKENS,
    bert,
    part,
    split,
)


def label(settings):
    return "-".join(str(value) for value in settings.values())


def with_table(settings):
    return charsmap() if settings["type"] == "Precompiled" else settings


def revealing(normalizers=(), pre_tokenizers=()):
    """A tokenizer whose ids spell out its words: each byte is a token, and "</w>" follows each word."""
    vocab = {name: i for i, name in enumerate(BYTE_TOKENS)}
    spelled = {f"{chr(c)}{end}": 0 for c in range(128) for end in ("", "</w>")}
    vocab |= {name: i for i, name in enumerate(spelled, len(vocab))}
    return {
        "normalizer": part("Sequence", normalizers=[with_table(each) for each in normalizers]),
        "pre_tokenizer": part("Sequence", pretokenizers=list(pre_tokenizers)),
        "model": part("BPE", vocab=vocab, merges=[], byte_fallback=True, end_of_word_suffix="</w>"),
    }


def check_words(settings, texts):
    """Compares the words' text, then their offsets, and then the offsets of each character."""
    ours, oracle = both(json.dumps(settings))
    for text, ids, expected in zip(
        texts, ours.encode_batch(texts), oracle.encode_batch_fast(texts), strict=True
    ):
        assert ids == expected.ids, ascii(text)
    for model in (part("WordLevel"), part("BPE", merges=[])):
        ours, oracle = both(json.dumps(settings | {"model": model | {"vocab": {"?": 0}, "unk_token": "?"}}))
        for text in texts:
            assert ours.encode_fully(text).offsets == oracle.encode(text).offsets, ascii(text)


@pytest.mark.parametrize("normalizer", NORMALIZERS, ids=label)
def test_a_normalizer(normalizer):
    check_words(revealing([normalizer]), random_texts(100))


@pytest.mark.parametrize("pre_tokenizer", PRE_TOKENIZERS, ids=label)
def test_a_pre_tokenizer(pre_tokenizer):
    check_words(revealing([], [pre_tokenizer]), random_texts(50))


@pytest.mark.parametrize("pattern", REGULAR_EXPRESSIONS)
def test_a_regular_expression(pattern):
    texts = [
        "THE tHE Kk\u212a \u017f's' AaAA \u2019E aab aaa eee x{ {,} ]a- .-\x1b a\n\nbc\n 1234567 fF0g aΩ\n"
    ]
    check_words(revealing([], [split(pattern)]), texts + random_texts(60))


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.repeat) for seed in range(1, 40))]
)
def test_chains_of_normalizers_and_pre_tokenizers(seed):
    rng = random.Random(seed)
    for _ in range(25):
        steps = rng.sample(NORMALIZERS, rng.randrange(4)), rng.sample(PRE_TOKENIZERS, rng.randrange(4))
        print(steps)
        check_words(revealing(*steps), random_texts(20, seed=rng.random()))


def sweep(settings, form, step):
    """Puts each code point into a form, but those of the empty and the private planes stand alone."""
    ours, oracle = both(json.dumps(settings))
    assigned = [*range(0xD800), *range(0xE000, 0x34000), *range(0xE0000, 0xE1000)]
    texts = [form.format(chr(c)) for c in assigned[::step]]
    texts += [chr(c) for c in [*range(0x34000, 0xE0000), *range(0xE1000, 0x110000)][:: step * step]]
    for start in range(0, len(texts), 500):
        chunk = texts[start : start + 500]
        text = "\n".join(chunk)
        is_equal = ours.encode(text) == oracle.encode_batch_fast([text])[0].ids
        assert is_equal, ascii([each for each in chunk if ours.encode(each) != oracle.encode(each).ids])


CLASSES = r"\p{Lu}{2}|\p{Ll}{3}|\p{L}|\p{M}{2}|\d{3}|\p{N}|\p{P}{2}|\p{S}{3}|\s|\p{Cf}{2}"
SWEEPS = {
    "NFC": ([part("NFC")], [], "a{0}\u0323{0}{0}"),
    "NFKC": ([part("NFKC")], [], "\u1100{0}\u0301"),
    "NFD": ([part("NFD")], [], "\u0345{}\u0334"),
    "NFD and NFC": ([part("NFD"), part("NFC")], [], "{}"),
    "NFKD": ([part("NFKD")], [], "{}"),
    "Lowercase": ([part("Lowercase")], [], "{}"),
    "StripAccents and Nmt": ([part("StripAccents"), part("Nmt")], [], "{}"),
    "BertNormalizer": ([bert(True, True, True, True)], [], "{}"),
    "Precompiled": (
        [part("Precompiled")],
        [],
        "ª{0} {0}ª\u0301 {0}\u0301 ©\u200d{0}\u0301 {0}\u094d\u0958\u0301 क{0}\u0958\u0301 {0}\u200d™\u0301",
    ),
    "BertPreTokenizer": ([], [part("BertPreTokenizer")], "a{}a"),
    "Whitespace": ([], [part("Whitespace")], "a{}a"),
    "Digits": ([], [part("Digits", individual_digits=True)], "a{}a"),
    "UnicodeScripts": ([], [part("UnicodeScripts")], "a{0}一{0}\u03b1"),
    "categories": ([], [split(CLASSES)], "{0}{0}{0}{0}"),
    "words": ([], [split(r"a\w|b[\w]|c\b|d\p{Han}")], "a{0}.b{0}.c{0}.d{0}."),
}


@pytest.mark.parametrize("step", [61, pytest.param(1, marks=pytest.mark.repeat)])
@pytest.mark.parametrize("name", SWEEPS)
def test_code_points(name, step):
    normalizers, pre_tokenizers, form = SWEEPS[name]
    sweep(revealing(normalizers, pre_tokenizers), form, step)


@pytest.mark.parametrize("length", [1, 2, 3])
def test_chains_of_decoders(length):
    rng = random.Random(length)
    model = part("WordLevel", vocab={name: i for i, name in enumerate(TOKENS)}, unk_token="a")
    chains = (
        [[each] for each in DECODERS] if length == 1 else [rng.sample(DECODERS, length) for _ in range(150)]
    )
    for chain in chains:
        ours, oracle = both(json.dumps({"model": model, "decoder": part("Sequence", decoders=chain)}))
        for _ in range(200 if length == 1 else 15):
            ids = rng.choices(range(len(TOKENS)), k=rng.randrange(1, 8))
            try:
                expected = oracle.decode(ids)
            except BaseException as error:  # It cannot strip the end of an empty token.
                assert type(error).__name__ == "PanicException"
                continue
            assert ours.decode(ids) == streamed(ours, ids) == expected, (chain, [TOKENS[id] for id in ids])


@pytest.mark.parametrize("seed", range(12))
def test_merges_in_any_order_on_words_of_any_length(seed):
    """Words of few, some and many symbols merge by different methods. Ranks need not rise with length."""
    rng = random.Random(seed)
    names, merges = list("abc"), []
    for _ in range(40):
        merges.append([rng.choice(names[: 3 + len(names) // 2]), rng.choice(names[: 3 + len(names) // 2])])
        names = list(dict.fromkeys([*names, "".join(merges[-1])]))
    if seed % 2:
        rng.shuffle(merges)
    vocab = {name: i for i, name in enumerate(names)}
    model = part("BPE", vocab=vocab, merges=merges if seed % 3 else [" ".join(pair) for pair in merges])
    ours, oracle = both(json.dumps({"model": model}))
    for length in (2, 9, 32, 33, 200, 5000):
        text = "".join(rng.choices("abc", [5, 2, 1], k=length))
        expected = oracle.encode(text)
        assert ours.encode(text) == expected.ids
        assert fields(ours.encode_fully(text)) == fields(expected)


@pytest.mark.parametrize("strategy", ["longest_first", "only_first", "only_second"])
@pytest.mark.parametrize("direction", ["left", "right"])
@pytest.mark.parametrize("padding", [{}, {"length": 21}, {"pad_to_multiple_of": 8}])
def test_the_sections_truncation_and_padding(strategy, direction, padding):
    oracle = tokenizers.Tokenizer.from_str(json_of("llama3"))
    oracle.enable_truncation(30, strategy=strategy, direction=direction)
    oracle.enable_padding(direction=direction, pad_id=2, **padding)
    ours, _ = both(oracle.to_str())
    texts, pairs = ["a", "b c", *random_texts(20)], ["d", "e f g", "h i"] * 7 + ["j"]
    if strategy == "only_second":
        texts, pairs = pairs, texts
    assert ours.encode_batch(texts, pairs) == [each.ids for each in oracle.encode_batch([*zip(texts, pairs)])]
    assert ours.encode_batch(texts[:2]) == [each.ids for each in oracle.encode_batch(texts[:2])]
    assert ours.encode("a") == oracle.encode("a").ids
