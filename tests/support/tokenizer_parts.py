"""The settings of each part of a tokenizer.json, for tests and for the fuzzer's seeds."""

from tokenizer_cases import O200K

BEHAVIORS = ["Removed", "Isolated", "MergedWithPrevious", "MergedWithNext", "Contiguous"]


def part(type, **settings):
    return {"type": type, **settings}


def bert(*flags):
    names = ["clean_text", "handle_chinese_chars", "strip_accents", "lowercase"]
    return part("BertNormalizer", **dict(zip(names, flags, strict=True)))


def split(pattern, behavior="Isolated", invert=False):
    return part("Split", pattern={"Regex": pattern}, behavior=behavior, invert=invert)


def byte_level(prefix, regex):
    return part("ByteLevel", add_prefix_space=prefix, trim_offsets=True, use_regex=regex)


NORMALIZERS = [
    *map(
        part, ["NFC", "NFD", "NFKC", "NFKD", "Lowercase", "StripAccents", "Nmt", "ByteLevel", "Precompiled"]
    ),
    bert(True, True, None, True),
    bert(True, False, False, True),
    bert(False, True, True, False),
    part("Strip", strip_left=True, strip_right=False),
    part("Strip", strip_left=True, strip_right=True),
    part("Prepend", prepend="▁>"),
    part("Replace", pattern={"String": "aa"}, content="é"),
    part("Replace", pattern={"Regex": r"\s+|\d"}, content=""),
    part("Replace", pattern={"Regex": r"\p{P}"}, content="<>"),
]
PRE_TOKENIZERS = [
    *map(part, ["BertPreTokenizer", "Whitespace", "WhitespaceSplit", "UnicodeScripts"]),
    *(part("Digits", individual_digits=each) for each in (False, True)),
    *(part("Punctuation", behavior=behavior) for behavior in BEHAVIORS),
    *(split(r"\s|\d+", behavior, invert) for behavior in BEHAVIORS for invert in (False, True)),
    *(split("a*", behavior) for behavior in BEHAVIORS),
    *(byte_level(prefix, regex) for prefix in (False, True) for regex in (False, True)),
    *(
        part("Metaspace", replacement=mark, prepend_scheme=scheme, split=each)
        for scheme in ("always", "first", "never")
        for mark, each in (("▁", True), ("_", False))
    ),
    part("Split", pattern={"String": "."}, behavior="MergedWithNext", invert=False),
    part("CharDelimiterSplit", delimiter="▁"),
    part("FixedLength", length=3),
]
DECODERS = [
    *map(part, ["ByteFallback", "Fuse"]),
    byte_level(True, True),
    *(part("WordPiece", prefix="##", cleanup=each) for each in (False, True)),
    *(part("CTC", pad_token="<pad>", word_delimiter_token="|", cleanup=each) for each in (False, True)),
    *(part("Metaspace", replacement="▁", prepend_scheme=scheme) for scheme in ("first", "never")),
    part("BPEDecoder", suffix="</w>"),
    part("Strip", content=" ", start=2, stop=0),
    part("Strip", content="a", start=0, stop=1),
    part("Replace", pattern={"String": "▁"}, content=" "),
    part("Replace", pattern={"String": "ab"}, content="c"),
    part("Replace", pattern={"Regex": "^ +|b$"}, content=""),
]
REGULAR_EXPRESSIONS = [
    O200K,
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++[\r\n]*+|\s++$|\s",
    r"[\p{Han}]+|[\p{Lu}\p{Lo}&&[^\p{Han}]]*[\p{Ll}\p{M}&&[^\p{Han}]]+",
    " ?[^(\\s|[.,!?…。\uff0c、।\u06d4،])]+",
    r"\d{1,3}(?=(?:\d{3})*\b)",
    r"(?<!\S)\w+|(?<=\d)\W",
    r"[\w-]+\B|[^\W\d]",
    r"^.|.$",
    r"\A.{2}|.{,2}\z|.\Z",
    r"(?m:a.{3})|e.",
    r"t(?i)he|k|[^s]'",
    r"(?i:a(?-i:a)|\u2019e)",
    r"a{2}?b|a{1,2}?|e{2,}|x{|{,}",
    r"(?>\h+)\H|(?<name>\D)\d",
    r"\P{L}\p{^N}|\p{latin}\p{Greek}",
    r"[]a-]|[\x41-\x5a\u00e0-\x{17f}\t]+|\.\-\e",
    r"\b|$",
    r"(?=\p{Lu})",
    "",
]
# Pieces of text that each decoder treats apart.
TOKENS = [
    *(
        "a",
        "b",
        "aa",
        "ba",
        " ",
        "  a",
        "▁",
        "▁a▁",
        "##a",
        "##",
        "a</w>",
        "</w>b",
        "<pad>",
        "|",
        ".",
        "n't",
        " ' ",
    ),
    *(
        "do not",
        "Ġ",
        "Ã",
        "©",
        "æĹ",
        "¥",
        "ð",
        "í",
        "ł",
        "日",
        "<0x41>",
        "<0xE6>",
        "<0x97>",
        "<0xa5>",
        "<0x20>",
        "<0xZZ>",
    ),
]
