"""Runs the examples in the manual, and compares their output with what the pages show.

    python tests/support/manual_examples.py [--update] [PAGE]...

Each page runs from top to bottom in a new folder, which holds the digit reader as model.pt2 and a link to
examples/. A block's language says how it runs:

    python       In one namespace for the page, and in one process for all pages.
    cpp, c       As the body of a function. All blocks of a language are compiled as one unit.
    sh           By bash.
    console      By bash, for the lines that start with "$ ". The other lines are the expected output.
    text         It does not run. Directly after another block, it is that block's expected output.

In an expected output, "..." stands for any text. A comment on the line before a block changes how it runs:

    <!-- file: NAME -->       The block is written to that file, for a later command to use.
    <!-- numbers vary -->     Any number in the output matches any other.
    <!-- not run: WHY -->     The block is only parsed, or for C and C++ compiled.

--update writes the real output into the pages, wherever it differs.
"""

import argparse
import contextlib
import io
import os
import re
import shutil
import subprocess
import sys
import tempfile
import traceback
from dataclasses import dataclass
from pathlib import Path

import taper

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(taper.__file__).parents[2]
# The code in these pages is a part of Taper's source, or the output of a long run.
NOT_EXAMPLES = re.compile(r"adding-.*|benchmark.*")
BLOCK = re.compile(
    r"(?ms)^(?:<!-- (?P<mark>[^\n]*) -->\n)?```(?P<language>\w*)\n(?P<code>.*?)^```\n"
    r"(?:\n```text\n(?P<output>.*?)^```\n)?"
)
COMMAND = re.compile(r"(?m)^\$ ((?:.*\\\n)*.*\n)")
COMPILERS = {"cpp": ["c++", "-std=c++20"], "c": ["cc", "-std=c11"]}


@dataclass
class Example:
    page: Path
    line: int
    language: str
    mark: str
    code: str
    output: slice | None  # Where the expected output is in the page's text.

    @property
    def name(self):
        """A C identifier that differs for each example."""
        return re.sub(r"\W", "_", f"{self.page.stem}_{self.line}")


def examples_in(page):
    text = page.read_text()
    for block in BLOCK.finditer(text):
        language = block["language"]
        mark = block["mark"] or ""
        assert re.fullmatch(r"|file: \S+|numbers vary|not run: .+", mark), f"{page}: unknown mark {mark!r}"
        start, end = block.span("code")
        line = text.count("\n", 0, start) + 1
        if language == "console":
            commands = list(COMMAND.finditer(text, start, end))
            for command, until in zip(commands, [*(each.start() for each in commands[1:]), end]):
                line = text.count("\n", 0, command.start()) + 1
                output = slice(command.end(), until) if command.end() < until else None
                yield Example(page, line, "sh", mark, command[1], output)
        elif language != "text" or mark:
            output = slice(*block.span("output")) if block["output"] else None
            yield Example(page, line, language, mark, block["code"], output)


def matches(expected, actual, numbers_vary=False):
    def normalized(text):
        if numbers_vary:  # A number's unit and width vary with it.
            text = re.sub(r"(?<![\w.])-?\d[\d,]*(\.\d+)?(e[-+]?\d+)?( ?([mun]?s|[kKMG]i?B|B)\b)?", "0", text)
        return " ".join(text.split())

    pattern = ".*".join(re.escape(part.strip()) for part in normalized(expected).split("..."))
    return re.fullmatch(pattern, normalized(actual)) is not None


def run_command(*arguments, **options):
    """Returns what the command printed on both streams."""
    done = subprocess.run(
        arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=300, **options
    )
    if done.returncode != 0:
        raise RuntimeError(f"exit status {done.returncode}:\n{done.stdout}")
    return done.stdout


def compile_examples(examples, language, prefix):
    """Builds one program, which runs the example that its argument names."""
    examples = [each for each in examples if each.language == language and not each.mark.startswith("file")]
    if not examples:
        return
    is_include = re.compile(r"(?m)^#include.*")
    lines = ["#include <string.h>", *(line for each in examples for line in is_include.findall(each.code))]
    for each in examples:
        body = is_include.sub("", each.code)
        lines += [f"static void {each.name}(void) {{", f'#line {each.line} "{each.page}"', body, "}"]
    lines.append("int main(int argc, char** argv) {")
    lines += [f'  if (strcmp(argv[1], "{each.name}") == 0) {each.name}();' for each in examples]
    source = prefix / f"examples.{language}"
    source.write_text("\n".join([*lines, "}\n"]))
    libraries = next(prefix.rglob("libtaper.so")).parent
    flags = [f"-I{prefix}/include", f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-ltaper_text", "-ltaper"]
    run_command(*COMPILERS[language], source, *flags, "-o", prefix / language)


def check_syntax(example):
    if example.language == "python":
        compile(example.code, example.page.name, "exec")
    elif example.language == "sh":
        run_command("bash", "-n", input=example.code)
    elif example.language == "cmake":
        Path("syntax.cmake").write_text(f"function(example)\n{example.code}endfunction()\n")
        run_command("cmake", "-P", "syntax.cmake")
    else:
        assert example.language in COMPILERS, f"a block of {example.language!r} cannot be checked"


def run(example, namespace, prefix):
    """Returns the example's output, or None if the example does not run."""
    if example.mark.startswith("file: "):
        path = Path(example.mark.removeprefix("file: "))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(example.code)
        return None
    if example.mark.startswith("not run: "):
        check_syntax(example)
        return None
    if example.language == "python":
        # The blank lines make a traceback give the page's own line numbers.
        code = compile("\n" * (example.line - 1) + example.code, str(example.page), "exec")
        with contextlib.redirect_stdout(io.StringIO()) as output:
            exec(code, namespace)
        return output.getvalue()
    if example.language == "sh":
        return run_command("bash", "-euo", "pipefail", "-c", example.code)
    assert example.language in COMPILERS, f"a block of {example.language!r} needs a mark"
    return run_command(prefix / example.language, example.name)


def run_page(page, examples, prefix, update):
    """Returns a message for each failure. An example that raises an error ends its page."""
    text = page.read_text()
    namespace = {"__name__": "__main__"}
    failures = []
    corrections = []
    for example in examples:
        where = f"{page}:{example.line}"
        try:
            actual = run(example, namespace, prefix)
        except Exception:
            failures.append(f"{where}: {traceback.format_exc()}")
            break
        if actual is None or example.output is None:
            continue
        if not matches(text[example.output], actual, example.mark == "numbers vary"):
            corrections.append((example.output, re.sub(r"(?m) +$", "", actual)))
            failures.append(f"{where}: the page shows\n{text[example.output]}but the output is\n{actual}")
    if update:
        for place, actual in reversed(corrections):
            text = text[: place.start] + actual + text[place.stop :]
        page.write_text(text)
    return failures


def run_pages(pages, folder, update=False):
    prefix = folder / "prefix"
    run_command("cmake", "--install", BUILD, "--prefix", prefix)
    os.environ["PATH"] = f"{prefix}/bin:{Path(sys.executable).parent}:{os.environ['PATH']}"
    os.environ["CMAKE_PREFIX_PATH"] = str(prefix)
    os.environ["TAPER_EXTENSIONS_DIR"] = str(folder / "extensions")
    examples = {page: list(examples_in(page)) for page in pages}
    for language in COMPILERS:
        compile_examples([each for page in pages for each in examples[page]], language, prefix)
    failures = []
    for page in pages:
        (folder / page.stem).mkdir()
        os.chdir(folder / page.stem)
        shutil.copy(ROOT / "examples/digits/digits.pt2", "model.pt2")
        Path("examples").symlink_to(ROOT / "examples")
        failures += run_page(page, examples[page], prefix, update)
    return failures


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pages", nargs="*", type=Path, metavar="PAGE")
    parser.add_argument("--update", action="store_true")
    arguments = parser.parse_args()
    manual = [page for page in sorted(ROOT.glob("docs/*.md")) if not NOT_EXAMPLES.fullmatch(page.stem)]
    pages = [page.resolve() for page in arguments.pages] or [ROOT / "README.md", *manual]
    with tempfile.TemporaryDirectory() as folder:
        failures = run_pages(pages, Path(folder), arguments.update)
    print(*failures, sep="\n")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
