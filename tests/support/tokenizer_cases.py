"""Tokenizers and seeded texts, for comparing Taper with `tokenizers`."""

import functools
import json
import pydoc_data.topics
import random
from pathlib import Path

import tokenizers
from huggingface_hub import hf_hub_download
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors, trainers

import taper.text

PUBLIC = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "gpt2": "openai-community/gpt2",
    "roberta": "FacebookAI/roberta-base",
    "bart": "facebook/bart-large-cnn",
    "whisper": "openai/whisper-tiny",
    "bert-uncased": "google-bert/bert-base-uncased",
    "bert-cased": "google-bert/bert-base-cased",
    "bert-multilingual": "google-bert/bert-base-multilingual-cased",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "mpnet": "sentence-transformers/all-mpnet-base-v2",
    "t5": "google-t5/t5-small",
    "flan-t5": "google/flan-t5-small",
    "xlm-roberta": "FacebookAI/xlm-roberta-base",
    "paraphrase": "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
}
PROSE = "\n".join(text for _, text in sorted(pydoc_data.topics.topics.items()))
# The first and the last code point of some blocks.
BLOCKS = [
    tuple(int(bound, 16) for bound in block.split("-"))
    for block in (
        "0-7f 20-7e 61-7a 30-39 80-ff c0-24f 250-2ff 300-36f 370-3ff 400-52f 530-5ff 600-6ff 700-8ff 900-97f"
        " 980-dff e00-eff f00-109f 10a0-10ff 1100-11ff 1200-137f 1780-18af 1a00-1dff 1e00-1fff 2000-206f"
        " 2070-218f 2190-27bf 2e80-303f 3040-30ff 3100-33ff 4e00-4fff 4e00-9fff a000-abff ac00-d7ff e000-e0ff"
        " f900-fdff fe00-feff ff00-ffff 10000-11fff 16000-16fff 1d400-1d7ff 1e000-1efff 1f1e6-1f1ff"
        " 1f300-1faff 20000-323ff e0000-e01ff e000-10ffff"
    ).split()
]
FRAGMENTS = [
    *(
        " ",
        " ",
        " ",
        " ",
        "  ",
        "     ",
        "\n",
        "\n\n",
        "\r\n",
        "\t",
        " \n ",
        "\xa0",
        "\u3000",
        "\u2028",
        "\x85",
    ),
    *(
        "'s",
        "'S",
        "'ll",
        "'RE",
        "'\u017f",
        "n't",
        " ' ",
        " do not",
        "...",
        "?!",
        "--",
        "_",
        "##",
        "▁",
        "▁▁",
        "Ġ",
    ),
    *(
        "1234567",
        "3.14",
        "½",
        "٣",
        "aaaaaaa",
        "İ",
        "ΟΔΟΣ",
        "ß",
        "ﬁ",
        "ﷺ",
        "™",
        "©",
        "ｶﾞ",
        "\ufeff",
        "\ufffd",
        "\0",
    ),
    *(
        "e\u0301",
        "\u0301",
        "a\u0323\u0302",
        "\u0302\u0323",
        "\u200d",
        "\ufe0f",
        "👨‍👩‍👧",
        "👍🏽",
        "🇩🇪",
        "क्षि",
        "\u0958",
    ),
    *(
        "한국어",
        "\u1112\u1161\u11ab",
        "日本語のテキスト",
        "привет",
        "مرحبا",
        "สวัสดี",
        "\u0600",
        "<0x41>",
        "</w>",
        "<|",
        "<",
    ),
]


def random_text(rng, names=()):
    """A mix of prose, of runs from one block of Unicode, of awkward fragments, and of the tokens `names`."""
    parts = []
    for _ in range(rng.choice([0, 1, 2, 3, 5, 8, 13, 21])):
        kind = rng.random()
        if kind < 0.15:
            start = rng.randrange(len(PROSE))
            parts.append(PROSE[start : start + rng.randrange(60)])
        elif kind < 0.5:
            first, last = rng.choice(BLOCKS)
            parts += [chr(rng.randint(first, last)) for _ in range(rng.choice([1, 1, 2, 4, 9]))]
        elif kind < 0.93 or not names:
            parts.append(rng.choice(FRAGMENTS) * rng.choice([1] * 12 + [2, 3, 40]))
        else:
            name = rng.choice(names)
            parts.append(rng.choice([name, name, f" {name} ", name[:-1], name.upper()]))
    return "".join(parts)


def random_texts(count, oracle=None, seed=0):
    added = oracle.get_added_tokens_decoder() if oracle else {}
    names = [token.content for _, token in sorted(added.items())]
    rng = random.Random(seed)
    return [random_text(rng, names) for _ in range(count)]


def public_path(name):
    try:
        return Path(hf_hub_download(PUBLIC[name], "tokenizer.json", local_files_only=True))
    except OSError:
        return Path(hf_hub_download(PUBLIC[name], "tokenizer.json"))


@functools.cache
def charsmap():
    """SentencePiece's usual table of replacements, as the settings of a normalizer."""
    return json.loads(public_path("t5").read_text())["normalizer"]


CONTRACTIONS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA3 = CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + SPACES
LEAD, UPPER, LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
O200K = (
    f"{LEAD}{UPPER}*{LOWER}+{CONTRACTIONS}?|{LEAD}{UPPER}+{LOWER}*{CONTRACTIONS}?"
    + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|"
    + SPACES
)
DEEPSEEK = [
    r"\p{N}{1,3}",
    "[一-龥぀-ゟ\u30a0-ヿ]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    + r"| ?[\p{P}\p{S}]+[\r\n]*|"
    + SPACES,
]
DEEPSEEK_CODER = ["[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", r"\s+$", "[一-龥ࠀ-一가-퟿]+"]
CLIP = r"'s|'t|'re|'ve|'m|'ll|'d|[\p{L}]+|[\p{N}]|[^\s\p{L}\p{N}]+"
BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
SPECIAL = ["<unk>", "<s>", "</s>"]


@functools.cache
def corpus():
    return PROSE[:40_000].split("\n\n") + random_texts(400, seed=1)


def train(model, trainer, **parts):
    tokenizer = tokenizers.Tokenizer(model)
    for name, part in parts.items():
        setattr(tokenizer, name, part)
    tokenizer.train_from_iterator(corpus(), trainer)
    return tokenizer


def train_bpe(options, alphabet=(), limit=300, **parts):
    affixes = {key: value for key, value in options.items() if key.endswith("fix")}
    trainer = trainers.BpeTrainer(
        vocab_size=1500,
        special_tokens=SPECIAL,
        initial_alphabet=list(alphabet),
        limit_alphabet=limit,
        show_progress=False,
        **affixes,
    )
    return train(models.BPE(**options), trainer, **parts)


def with_byte_tokens(tokenizer):
    settings = json.loads(tokenizer.to_str())
    vocab = settings["model"]["vocab"]
    if isinstance(vocab, list):
        vocab += [[name, 0.0] for name in BYTE_TOKENS]
    else:
        for name in BYTE_TOKENS:
            vocab.setdefault(name, len(vocab))
    settings["model"]["byte_fallback"] = True
    return tokenizers.Tokenizer.from_str(json.dumps(settings))


def template():
    return processors.TemplateProcessing("<s> $A", "<s> $A </s> <s>:1 $B:1", [("<s>", 1), ("</s>", 2)])


def byte_level(patterns, options=None, **parts):
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return train_bpe(
        options or {},
        pre_tokenizers.ByteLevel.alphabet(),
        pre_tokenizer=pre_tokenizers.Sequence([*steps, last]),
        decoder=decoders.ByteLevel(),
        post_processor=processors.Sequence([processors.ByteLevel(trim_offsets=False), template()]),
        **parts,
    )


def sentence_piece(normalizer, pre_tokenizer, strip):
    tokenizer = train_bpe({"unk_token": "<unk>", "fuse_unk": True}, pre_tokenizer=pre_tokenizers.Metaspace())
    tokenizer.normalizer, tokenizer.pre_tokenizer, tokenizer.post_processor = (
        normalizer,
        pre_tokenizer,
        template(),
    )
    steps = [
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", strip, 0),
    ]
    tokenizer.decoder = decoders.Sequence(steps)
    return with_byte_tokens(tokenizer)


def clip():
    steps = [pre_tokenizers.Split(Regex(CLIP), "removed", invert=True), pre_tokenizers.ByteLevel(False)]
    return train_bpe(
        {"unk_token": "<unk>", "end_of_word_suffix": "</w>"},
        normalizer=normalizers.Sequence(
            [normalizers.NFC(), normalizers.Replace(Regex(r"\s+"), " "), normalizers.Lowercase()]
        ),
        pre_tokenizer=pre_tokenizers.Sequence(steps),
        post_processor=processors.RobertaProcessing(("</s>", 2), ("<s>", 1), add_prefix_space=False),
        decoder=decoders.ByteLevel(),
    )


def albert():
    """A Unigram, which is quicker to cut from T5's than to train."""
    vocab = json.loads(public_path("t5").read_text())["model"]["vocab"]
    tokenizer = tokenizers.Tokenizer(
        models.Unigram([(name, 0.0) for name in SPECIAL] + [*map(tuple, vocab[3:2000])], 0)
    )
    steps = [
        normalizers.Replace("``", '"'),
        normalizers.NFKD(),
        normalizers.StripAccents(),
        normalizers.Lowercase(),
    ]
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Strip(left=False)])
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.add_special_tokens(SPECIAL)
    return with_byte_tokens(tokenizer)


def letters():
    """The vocabulary of a CTC model."""
    names = [*SPECIAL, "<pad>", "|", *"abcdefghijklmnopqrstuvwxyz'.,"]
    tokenizer = tokenizers.Tokenizer(models.WordLevel({name: i for i, name in enumerate(names)}, "<unk>"))
    tokenizer.normalizer = normalizers.Replace(" ", "|")
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Split("", "isolated"), decoders.CTC()
    tokenizer.add_special_tokens(SPECIAL)
    return tokenizer


SPACES_TO_MARKS = normalizers.Replace(" ", "▁")
# Small tokenizers with the pipelines of well-known models.
TRAINED = {
    "llama2": lambda: sentence_piece(
        normalizers.Sequence([normalizers.Prepend("▁"), SPACES_TO_MARKS]), None, 1
    ),
    "mistral": lambda: sentence_piece(None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False), 1),
    "gemma": lambda: sentence_piece(SPACES_TO_MARKS, pre_tokenizers.Split(" ", "merged_with_previous"), 0),
    "llama3": lambda: byte_level([LLAMA3], {"ignore_merges": True}),
    "qwen": lambda: byte_level([LLAMA3.replace("{1,3}", "")], normalizer=normalizers.NFC()),
    "gpt-oss": lambda: byte_level([O200K]),
    "deepseek": lambda: byte_level(DEEPSEEK),
    "deepseek-coder": lambda: byte_level(DEEPSEEK_CODER),
    "clip": clip,
    "openai-gpt": lambda: train_bpe(
        {"unk_token": "<unk>", "end_of_word_suffix": "</w>"},
        normalizer=normalizers.BertNormalizer(),
        pre_tokenizer=pre_tokenizers.BertPreTokenizer(),
        post_processor=processors.BertProcessing(("</s>", 2), ("<s>", 1)),
        decoder=decoders.BPEDecoder(),
    ),
    "prefixed": lambda: train_bpe(
        {"unk_token": "<unk>", "continuing_subword_prefix": "##", "fuse_unk": True},
        normalizer=normalizers.NFKC(),
        pre_tokenizer=pre_tokenizers.Whitespace(),
        decoder=decoders.WordPiece(),
    ),
    "no-unknown": lambda: train_bpe({}, limit=80),
    "albert": albert,
    "letters": letters,
}
ADDED = [
    AddedToken("<mask>", lstrip=True, normalized=False, special=True),
    AddedToken("<|end|>", rstrip=True, normalized=False, special=True),
    AddedToken("<|end|>!", normalized=False),
    AddedToken("[Sep]", normalized=True, special=True),
    AddedToken("the", single_word=True),
    AddedToken("Héllo wörld", lstrip=True, rstrip=True),
    AddedToken("\n\n", normalized=False),
]


@functools.cache
def json_of(name):
    if name in PUBLIC:
        return public_path(name).read_text()
    tokenizer = TRAINED[name]()
    tokenizer.add_tokens(ADDED)
    return tokenizer.to_str()


def both(text):
    """Taper's tokenizer and the oracle, from the text of one tokenizer.json."""
    return taper.text.Tokenizer.from_str(text), tokenizers.Tokenizer.from_str(text)


def fields(encoding):
    return encoding.ids, encoding.offsets, encoding.type_ids, encoding.special_tokens_mask


def streamed(tokenizer, ids, skip_special_tokens=True, context=()):
    stream = taper.text.DecodeStream(tokenizer, skip_special_tokens, context)
    return "".join(map(stream.step, ids)) + stream.finish()
