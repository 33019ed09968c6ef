"""The reference for the `taper` command, from its own --help."""

import re
import subprocess
from pathlib import Path

import taper

from .pages import Page, code_block


def help_text(*words: str) -> str:
    executable = Path(taper.__file__).parent / "bin/taper"
    text = subprocess.check_output(["taper", *words, "--help"], executable=executable, text=True)
    return text.strip()


def page() -> Page:
    overview = help_text()
    result = Page("command.md", "The taper command", [code_block("text", [overview])])
    for name in re.findall(r"(?m)^  ([a-z]+)  ", overview):
        text = help_text(name)
        result.add(f"## taper {name}", code_block("text", [text]))
        result.described.update(f"{name} {flag}" for flag in re.findall(r"--[a-z][a-z0-9-]*", text))
    return result
