#!/usr/bin/env python3
"""Writes src/text/tokenizer/unicode_tables.cpp, by asking `tokenizers` about every code point.

The parts of `tokenizers` follow different versions of Unicode, and ids are equal only if Taper follows each.
"""

import itertools
import struct
import textwrap
from collections.abc import Iterable
from pathlib import Path

import tokenizers
from tokenizers import Regex, normalizers, pre_tokenizers

TARGET = Path(__file__).parents[1] / "src/text/tokenizer/unicode_tables.cpp"
END = 0x110000
# The other planes hold only unassigned and private code points, which the last few stand for.
CHARACTERS = [
    chr(c)
    for c in itertools.chain(
        range(0xD800), range(0xE000, 0x40001), range(0xE0000, 0xE1000), range(0xEFFFF, 0xF0001)
    )
] + list("\U000ffffe\U00100000\U0010fffe")
CATEGORIES = "Cn Cc Cf Co Lu Ll Lt Lm Lo Mn Mc Me Nd Nl No Pc Pd Ps Pe Pi Pf Po Sm Sc Sk So Zs Zl Zp"
SCRIPTS = (
    "Han Hiragana Katakana Hangul Bopomofo Latin Greek Cyrillic Armenian Georgian Hebrew Arabic Devanagari"
    " Bengali Gurmukhi Gujarati Oriya Tamil Telugu Kannada Malayalam Sinhala Thai Lao Tibetan Myanmar Khmer"
    " Ethiopic Mongolian"
)


def matching(pattern: str) -> set[str]:
    """The characters that one of Oniguruma's classes matches."""
    return set(normalizers.Replace(Regex(f"(?m:(?!{pattern}).)+"), "").normalize_str("".join(CHARACTERS)))


def normalized(normalizer: normalizers.Normalizer, form: str = "{}") -> dict[str, str]:
    return {c: normalizer.normalize_str(form.format(c)) for c in CHARACTERS}


def removed_by(normalizer: normalizers.Normalizer) -> set[str]:
    return {c for c, result in normalized(normalizer).items() if not result}


def cut_into(pre_tokenizer: pre_tokenizers.PreTokenizer, form: str, count: int) -> set[str]:
    return {c for c in CHARACTERS if len(pre_tokenizer.pre_tokenize_str(form.format(c))) == count}


def changed_by_normal_forms() -> set[str]:
    """The characters that decompose, have a combining class, or compose with the character before them."""
    found = {c for c, result in normalized(normalizers.NFKD()).items() if result != c}
    form = "\u0345{}\u0334"  # The highest and the lowest combining class.
    found |= {c for c, result in normalized(normalizers.NFD(), form).items() if result != form.format(c)}
    compose = normalizers.NFC().normalize_str
    decomposed = [(c, parts) for c, parts in normalized(normalizers.NFD()).items() if len(parts) > 1]
    return found | {part for c, parts in decomposed if compose(parts) == c for part in parts[1:]}


def table_replacing(key: str) -> bytes:
    """A table for Precompiled. It replaces a short grapheme cluster that starts with `key` by "b"."""
    units = [0] * (256 * (len(key.encode()) + 2))
    units[0] = 256 << 10
    for depth, byte in enumerate(key.encode(), 1):
        index, children = 256 * depth ^ byte, 256 * (depth + 1)
        units[index] = (index ^ children) << 10 | byte
    units[index] |= 1 << 8
    units[children] = 1 << 31
    return struct.pack(f"<{len(units) + 1}I", 4 * len(units), *units) + b"b\0"


def grapheme_roles() -> dict[str, int]:
    """The values of the enumeration GraphemeRole. What a table replaces shows where clusters end."""

    def replacing(key: str) -> normalizers.Normalizer:
        return normalizers.Precompiled(table_replacing(key))

    def joining(before: str, key: str) -> set[str]:
        results = normalized(replacing(key), f"{before}{key}\u0300")
        return {c for c, result in results.items() if result.endswith("\u0300")}

    consonant, linker, joiner = "\u0915", "\u094d", "\u200d"
    extenders = {c for c, result in normalized(replacing("a"), "a{}").items() if result == "b"}
    roles = [
        set(CHARACTERS) - joining("{}", "\u0301"),
        joining("{}", "a"),
        joining("{}" + linker, consonant),
        joining("{}" + joiner, "©"),
        joining(consonant + "{}", consonant),
        joining(consonant + linker + "{}", consonant),
        joining("©{}" + joiner, "©"),
        extenders,
    ]
    return {c: value for value, found in reversed([*enumerate(roles, 1)]) for c in found}


def script_groups() -> dict[str, int]:
    """A number for each script that the pre-tokenizer UnicodeScripts knows. 0 goes with any script."""
    split = pre_tokenizers.UnicodeScripts().pre_tokenize_str
    samples: list[str] = []
    groups: dict[str, int] = {}
    for c in sorted(cut_into(pre_tokenizers.UnicodeScripts(), "{}", 1)):
        same = (sample for sample in reversed(samples) if len(split(sample + c)) == 1)
        sample = next(same, c)
        groups[c] = groups.get(sample, len(samples) + 1)
        samples = [*(other for other in samples if other != sample), sample]
    return groups


def runs(values: dict[str, int]) -> str:
    """Each run of equal values, as "length:value" in hexadecimal. The value of two runs ago is left out."""
    starts = [
        (ord(next(run)), value) for value, run in itertools.groupby(CHARACTERS, lambda c: values.get(c, 0))
    ]
    words = []
    earlier = [0, 1]
    for (start, value), (end, _) in itertools.pairwise([*starts, (END, 0)]):
        words.append(f"{end - start:x}" + ("" if value == earlier[-2] else f":{value:x}"))
        earlier.append(value)
    return " ".join(words)


def members(characters: Iterable[str]) -> str:
    return runs(dict.fromkeys(characters, 1))


def numbered(names: str) -> str:
    return runs({c: i for i, name in enumerate(names.split(), 1) for c in matching(rf"\p{{{name}}}")})


def lowercase_pairs() -> str:
    """The capitals that are newer than Python's Unicode, as "capital:lower". utf8proc may lack them too."""
    new = [(c, lower) for c, lower in normalized(normalizers.Lowercase()).items() if lower != c.lower()]
    return " ".join(f"{ord(c):x}:{ord(lower):x}" for c, lower in new)


def tables() -> dict[str, str]:
    def bert(**options: bool) -> normalizers.Normalizer:
        off = dict.fromkeys(["clean_text", "handle_chinese_chars", "strip_accents", "lowercase"], False)
        return normalizers.BertNormalizer(**off | options)

    word = matching(r"[\p{L}\p{M}\p{Nd}\p{Nl}\p{Pc}]")
    joined = cut_into(pre_tokenizers.Whitespace(), "a{}a", 1)
    return {
        "kCategoryNames": CATEGORIES,
        "kCategories": numbered(CATEGORIES),
        "kScriptNames": SCRIPTS,
        "kScripts": numbered(SCRIPTS),
        "kOtherRegexWordCharacters": members(matching(r"\w") - word),
        "kOtherRegexWordCharactersInClass": members(matching(r"[\w]") - word),
        "kOtherWordCharacters": members(joined - word),
        "kNumeric": members(cut_into(pre_tokenizers.Digits(), "a{}a", 3)),
        "kPunctuation": members(cut_into(pre_tokenizers.Punctuation(), "a{}a", 3)),
        "kBertControls": members(removed_by(bert(clean_text=True))),
        "kNonspacingMarks": members(removed_by(bert(strip_accents=True))),
        "kCombiningMarks": members(removed_by(normalizers.StripAccents())),
        "kChangedByNormalForms": members(changed_by_normal_forms()),
        "kChangedByLowercase": members(c for c, to in normalized(normalizers.Lowercase()).items() if to != c),
        "kNewLowercase": lowercase_pairs(),
        "kGraphemeRoles": runs(grapheme_roles()),
        "kScriptGroups": runs(script_groups()),
    }


def main() -> None:
    lines = [
        f"// Written by tools/unicode_tables.py from tokenizers {tokenizers.__version__}. Do not edit.",
        '#include "text/tokenizer/unicode_tables.h"',
        "",
        "namespace taper::text::tokenization {",
        "",
        "// clang-format off",
    ]
    for name, text in tables().items():
        lines += [f"const std::string_view {name} =", *(f'    "{row} "' for row in textwrap.wrap(text, 102))]
        lines[-1] += ";"
    TARGET.write_text(
        "\n".join([*lines, "// clang-format on", "", "}  // namespace taper::text::tokenization", ""])
    )


if __name__ == "__main__":
    main()
