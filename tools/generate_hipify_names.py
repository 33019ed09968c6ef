"""Turns the lists in src/hipify/names into a hash table of constant data. docs/hipify.md has their form.

Usage: generate_hipify_names.py OUTPUT LIST...
"""

import itertools
import json
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

SLOTS = 1 << 15
ADVICE = "Rewrite this use, or keep it for CUDA alone under #ifndef __HIP_PLATFORM_AMD__."


@dataclass
class Name:
    library: str
    hip: str = ""
    roc: str = ""
    advice: str = ""  # Only a name that gets a warning has some.
    begins_longer: bool = False  # As `thrust` begins `thrust::cuda`.


def expanded(item: str) -> list[str]:
    """Braces hold alternatives, as in a shell."""
    parts = re.split(r"\{(.*?)\}", item)
    choices = [part.split(",") if i % 2 else [part] for i, part in enumerate(parts)]
    return ["".join(chosen) for chosen in itertools.product(*choices)]


def filled(pattern: str, stem: str) -> str:
    if "^" in pattern:
        return pattern.replace("^", "".join(word.capitalize() for word in stem.split("_")))
    if "~" in pattern:
        return pattern.replace("~", re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", stem).lower())
    return pattern.replace("*", stem)


def pairs(source: str, target: str, items: Iterable[str]) -> Iterator[tuple[str, str]]:
    for item in items:
        stems, _, own = item.partition("=")
        for stem, pattern in itertools.product(expanded(stems), expanded(source)):
            yield pattern.replace("*", stem), re.sub("[*^~]", own, target) if own else filled(target, stem)


def read_names(paths: Iterable[Path]) -> dict[str, Name]:
    names: dict[str, Name] = {}
    for path in paths:
        library, is_roc = "", False
        for block in re.split(r"\n(?=\S)", re.sub(r"(?m)^#.*\n", "", path.read_text()).strip()):
            head, _, body = block.partition("\n")
            if heading := re.fullmatch(r"\[(.+?)(, roc)?\]", head):
                library, is_roc = heading[1], bool(heading[2])
                continue
            rule = re.fullmatch(r"(\S+)(?: -> (\S+))?( !.*)?", head)
            if not rule or not library or ("*" in rule[1]) != bool(body.split()):
                raise SystemExit(f"{path}: cannot read the rule '{head}'")
            for cuda, target in pairs(rule[1], rule[2] or "", body.split() or [""]):
                name = names.setdefault(cuda, Name(library))
                if name.roc if is_roc else name.hip or name.advice:
                    raise SystemExit(f"{path}: {cuda} is listed twice")
                if is_roc:
                    name.roc = target
                else:
                    name.hip, name.advice = target, (rule[3][3:] or ADVICE) if rule[3] else ""
    for cuda, name in list(names.items()):
        if "::" in cuda:
            names.setdefault(cuda.partition("::")[0], Name(name.library)).begins_longer = True
    return names


def hashed(text: str) -> int:
    """FNV-1a, as in src/hipify/names/table.cpp."""
    value = 2166136261
    for byte in text.encode():
        value = (value ^ byte) * 16777619 & 0xFFFFFFFF
    return value


def table(names: dict[str, Name]) -> str:
    """It holds offsets and no pointers, so the loader has nothing to relocate."""
    assert 2 * len(names) < SLOTS, "the table needs more slots"
    offsets, size = dict[str, int](), 0
    rows, slots, starts = [], [0] * SLOTS, [0] * 1024
    for cuda, name in names.items():
        texts = (cuda, name.hip, name.roc, name.library, name.advice)
        for text in texts:
            if text not in offsets:
                offsets[text], size = size, size + len(text.encode()) + 1
        rows.append(
            f"{{{', '.join(str(offsets[text]) for text in texts)}, {str(name.begins_longer).lower()}}}"
        )
        slot = hashed(cuda) % SLOTS
        while slots[slot]:
            slot = (slot + 1) % SLOTS
        slots[slot] = len(rows)
        bit = int.from_bytes(cuda.encode()[:4], "little") * 2654435761 >> 16 & 0xFFFF
        starts[bit // 64] |= 1 << bit % 64
    strings = "\n".join(json.dumps(text)[:-1] + '\\0"' for text in offsets)
    return (
        f"constexpr char kStrings[] =\n{strings};\n"
        f"constexpr Row kRows[] = {{{', '.join(rows)}}};\n"
        f"constexpr uint16_t kSlots[] = {{{', '.join(map(str, slots))}}};\n"
        f"constexpr uint64_t kStarts[] = {{{', '.join(map(hex, starts))}}};\n"
    )


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(table(read_names(map(Path, sys.argv[2:]))))
