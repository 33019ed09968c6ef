"""Gathers the manual's pages in one folder, and has MkDocs turn them into a site that needs no network.

The folder mirrors the checkout, so links between pages work unchanged. A link to a source file or to an
example's folder leads to a page that shows the source.
"""

import json
import posixpath
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from . import command, headers, operators, python_package
from .pages import ROOT, Page, escaped

REFERENCE = "docs/reference"
LANGUAGES = {".py": "python", ".h": "cpp", ".cpp": "cpp", ".c": "c", ".f90": "fortran"}
STYLE = """
.wy-nav-content { max-width: 64em; }
.wy-table-responsive table td, .rst-content table code { white-space: normal; }
.codehilite { margin-bottom: 1em; }
"""
# A code block, which must stay as it is, or the target of a link to a file of the checkout.
CODE_OR_LINK = re.compile(r"(?ms)^```.*?^```|`[^`\n]*`|(?<=\]\()(?P<target>(?!\w+:)[^)#\s]+)")


def reference() -> dict[str, list[Page]]:
    """Returns the pages of the reference, by the section that they belong to."""
    return {
        "C": headers.c_pages(),
        "C++": headers.cpp_pages(),
        "Python": python_package.pages(),
        "Operators": [operators.page()],
        "The command": [command.page()],
    }


def source_page(name: str) -> str:
    """Returns a page that shows a file, or the source files of a folder."""
    path = ROOT / name
    files = sorted(file for file in path.iterdir() if file.suffix in LANGUAGES) if path.is_dir() else [path]
    blocks = [f"# {escaped(name)}"]
    for file in files:
        if path.is_dir():
            blocks.append(f"## {escaped(file.name)}")
        blocks.append(f"````{LANGUAGES.get(file.suffix, 'text')}\n{file.read_text()}````")
    return "\n\n".join(blocks) + "\n"


def write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def copy_page(name: str, folder: Path) -> None:
    """Copies a page, and what it links to. A link to a missing file stays, for MkDocs to report."""

    def follow(match: re.Match[str]) -> str:
        target = match["target"]
        linked = posixpath.normpath(posixpath.join(posixpath.dirname(name), target or ""))
        if not target or target.endswith(".md") or not (ROOT / linked).exists():
            return match[0]
        if target.endswith((".png", ".svg")):
            shutil.copy(ROOT / linked, folder / linked)
            return target
        write(folder / f"{linked}.md", source_page(linked))
        return f"{target.rstrip('/')}.md"

    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    write(folder / name, CODE_OR_LINK.sub(follow, (ROOT / name).read_text()))


def navigation() -> list[Any]:
    """Returns the site's menu, which is the README's tables of pages. Each table's heading is a section."""
    sections: list[Any] = [{"Taper": "README.md"}]
    for heading, rows in re.findall(
        r"(?m)^\| (.*?) \|.*\n\| ---.*\n((?:\|.*\n)+)", (ROOT / "README.md").read_text()
    ):
        if pages := re.findall(r"(?m)^\| \[(.*?)\]\((\S*\.md)\)", rows):
            sections.append({heading: [{title: path} for title, path in pages]})
    return sections


def write_reference(sections: dict[str, list[Page]], folder: Path) -> None:
    """Writes the generated pages, and lists them at the end of the page that introduces the reference."""
    contents = []
    for section, pages in sections.items():
        for page in pages:
            write(folder / REFERENCE / page.path, page.markdown())
        links = [f"[{escaped(page.title)}](reference/{page.path})" for page in pages]
        contents.append(f"\n## {section}\n\n{', '.join(links)}\n")
    with (folder / f"{REFERENCE}.md").open("a") as introduction:
        introduction.writelines(contents)


def build(sections: dict[str, list[Page]], output: Path) -> bool:
    """Writes the Markdown to `output`/pages and the site to `output`/site. It fails on a broken link."""
    folder = output / "pages"
    shutil.rmtree(folder, ignore_errors=True)
    for name in ["README.md", "CHANGELOG.md", *(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]:
        copy_page(name, folder)
    write_reference(sections, folder)
    colours = [sys.executable, "-m", "pygments", "-S", "default", "-f", "html", "-a", ".codehilite"]
    write(folder / "style.css", subprocess.check_output(colours, text=True) + STYLE)
    settings = {
        "site_name": "Taper",
        "docs_dir": "pages",
        "nav": navigation(),
        "use_directory_urls": False,  # The links then work without a web server.
        "theme": {"name": "readthedocs", "highlightjs": False},  # highlight.js would come from the network.
        "extra_css": ["style.css"],
        "markdown_extensions": [{"codehilite": {"guess_lang": False}}],
        "validation": {"anchors": "warn", "unrecognized_links": "warn", "omitted_files": "ignore"},
    }
    write(output / "mkdocs.yml", json.dumps(settings, indent=2))  # JSON is YAML too.
    done = subprocess.run([sys.executable, "-m", "mkdocs", "build", "--strict"], cwd=output)
    return done.returncode == 0
