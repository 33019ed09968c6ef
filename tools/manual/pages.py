"""What the parts of the reference share: the list of promised names, and how a page is written."""

import ast
import re
import textwrap
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def promised(kind: str) -> list[str]:
    """Returns the promised names of one kind: "c", "c++", "python" or "command"."""
    lines = (ROOT / "tests/python/public_names.txt").read_text().splitlines()
    return [line.removeprefix(f"{kind} ") for line in lines if line.startswith(f"{kind} ")]


@dataclass
class Page:
    """One page of the reference, and the names that it accounts for."""

    path: str  # Within the reference's folder.
    title: str
    blocks: list[str] = field(default_factory=list)  # Markdown, to be separated by blank lines.
    described: set[str] = field(default_factory=set)  # Names that the page describes.
    as_in_pytorch: set[str] = field(default_factory=set)  # Names for which the page refers to PyTorch.

    def add(self, *blocks: str) -> None:
        self.blocks += filter(None, blocks)

    def markdown(self) -> str:
        return "\n\n".join([f"# {escaped(self.title)}", *self.blocks]) + "\n"


def code_block(language: str, lines: list[str]) -> str:
    return "\n".join([f"```{language}", *lines, "```"])


def table(headings: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [headings, ["---"] * len(headings), *rows])


def escaped(text: str) -> str:
    """Keeps Markdown from reading plain text as markup. Text between backticks stays code."""
    parts = text.split("`")
    parts[::2] = [re.sub(r"[\\_*\[\]|]", r"\\\g<0>", part).replace("<", "&lt;") for part in parts[::2]]
    return "`".join(parts)


def is_example(paragraph: str) -> bool:
    """An example is indented, or is several lines of valid Python."""
    if paragraph.startswith("  "):
        return True
    try:
        ast.parse(paragraph)
    except SyntaxError:
        return False
    return "\n" in paragraph


def prose(comment: str, language: str) -> str:
    """Turns a comment or a docstring into Markdown."""
    blocks = []
    for paragraph in filter(str.strip, comment.split("\n\n")):
        if is_example(paragraph):
            blocks.append(code_block(language, [textwrap.dedent(paragraph)]))
        else:
            blocks.append(escaped(" ".join(paragraph.split())))
    return "\n\n".join(blocks)
