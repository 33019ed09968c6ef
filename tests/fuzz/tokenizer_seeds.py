"""The seeds of the tokenizer's fuzzer: small files with every part, each followed by a 0 and a text."""

import base64
import json
import random

from unicode_tables import table_replacing

from tokenizer_cases import random_text
from tokenizer_parts import (
    DECODERS,
    NORMALIZERS,
    PRE_TOKENIZERS,
    REGULAR_EXPRESSIONS,
    TOKENS,
    byte_level,
    part,
    split,
)

VOCAB = {name: i for i, name in enumerate([*TOKENS, "##b", "aaa", "<s>"])}
MERGES = [["a", "a"], ["b", "a"], ["aa", "a"]]
MODELS = [
    part(
        "BPE",
        vocab=VOCAB,
        merges=MERGES,
        unk_token=".",
        fuse_unk=True,
        byte_fallback=True,
        ignore_merges=False,
    ),
    part(
        "BPE",
        vocab=VOCAB,
        merges=["a ##a"],
        continuing_subword_prefix="##",
        end_of_word_suffix="</w>",
        dropout=0,
    ),
    part("WordPiece", vocab=VOCAB, unk_token=".", continuing_subword_prefix="##", max_input_chars_per_word=9),
    part("WordLevel", vocab=VOCAB, unk_token="."),
    part("Unigram", vocab=[[name, -i / 7] for name, i in VOCAB.items()], unk_id=1, byte_fallback=True),
]
TEMPLATE = [{"SpecialToken": {"id": "s", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
POST_PROCESSORS = [
    byte_level(True, True),
    part("RobertaProcessing", cls=["a", 0], sep=["b", 1], trim_offsets=True, add_prefix_space=False),
    part(
        "TemplateProcessing",
        single=TEMPLATE,
        pair=[*TEMPLATE, {"Sequence": {"id": "B", "type_id": 1}}],
        special_tokens={"s": {"ids": [2]}},
    ),
]


def tokenizer_seeds():
    rng = random.Random(0)
    table = part("Precompiled", precompiled_charsmap=base64.b64encode(table_replacing("a")).decode())
    normalizers = [table if each["type"] == "Precompiled" else each for each in NORMALIZERS]
    names = ["<s>", " x", "Aé"]
    for pre_tokenizer in [*PRE_TOKENIZERS, *map(split, REGULAR_EXPRESSIONS)]:
        flags = ["single_word", "lstrip", "rstrip", "normalized", "special"]
        settings = {
            "truncation": {"max_length": 20, "strategy": "LongestFirst", "direction": "Right"},
            "padding": {"strategy": {"Fixed": 9}, "pad_id": 0, "pad_to_multiple_of": 2},
            "added_tokens": [
                {"content": name} | {flag: rng.random() < 0.4 for flag in flags} for name in names
            ],
            "normalizer": part("Sequence", normalizers=rng.sample(normalizers, 2)),
            "pre_tokenizer": part("Sequence", pretokenizers=[pre_tokenizer, rng.choice(PRE_TOKENIZERS)]),
            "model": rng.choice(MODELS),
            "post_processor": rng.choice(POST_PROCESSORS),
            "decoder": part("Sequence", decoders=rng.sample(DECODERS, 3)),
        }
        text = f"{random_text(rng, names)[:100]} aaba <s> {'a' * 40}"
        yield f"{json.dumps(settings, ensure_ascii=False, separators=(',', ':'))}\0{text}".encode()
