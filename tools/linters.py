"""Runs every linter on the chosen files. tools/lint first installs and builds what they need."""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import check_commas
import check_layers
import lint_rules
from check_layers import ROOT

MOST_ARGUMENT_BYTES = 100_000  # Of one command. Linux allows at least 128 KB.
# Clang 19 warns inside libstdc++ 12's stable_sort, and rejects a template that RapidJSON 1.1 never uses.
TIDY_FLAGS = [
    "-fno-caret-diagnostics",
    "-Wcomma",  # For the code that the parser of check_commas.py cannot follow.
    "-Wno-unknown-warning-option",
    "-Wno-ignored-optimization-argument",
    "-Wno-deprecated-declarations",
]
JSON_FLAGS = ["-fdelayed-template-parsing", "-Wno-delayed-template-parsing-in-cxx20"]


def git_files(*arguments: str) -> list[str]:
    output = subprocess.check_output(["git", *arguments, "-z"], cwd=ROOT)
    return [os.fsdecode(name) for name in output.split(b"\0") if name]


def chosen_files(paths: Sequence[Path], since: str | None) -> list[str]:
    """Relative to the root."""
    names = git_files("diff", "--name-only", "--relative", since) if since else git_files("ls-files")
    names += git_files("ls-files", "--others", "--exclude-standard")
    wanted = [path.resolve() for path in paths] or [ROOT]
    return sorted(
        name for name in names if (ROOT / name).is_file() and any(map((ROOT / name).is_relative_to, wanted))
    )


def batches(files: Sequence[str], most_bytes: int = MOST_ARGUMENT_BYTES) -> Iterator[list[str]]:
    batch, size = list[str](), 0
    for file in files:
        if batch and size + len(os.fsencode(file)) + 1 > most_bytes:
            yield batch
            batch, size = [], 0
        batch.append(file)
        size += len(os.fsencode(file)) + 1
    if batch:
        yield batch


def passes(*command: str, **environment: str) -> bool:
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    if done.returncode != 0:
        print(done.stdout.decode(errors="replace"), end="", flush=True)
    return done.returncode == 0


def all_pass(command: Sequence[str], files: Sequence[str], *suffixes: str) -> bool:
    results = [
        passes(*command, "--", *batch) for batch in batches([f for f in files if f.endswith(suffixes)])
    ]
    return all(results)


def rules(files: Sequence[str], fix: bool) -> bool:
    found = []
    for name in files:
        try:
            text = (ROOT / name).read_bytes().decode()
        except UnicodeDecodeError:
            continue  # A model, or a file of tensors.
        if fix and (fixed := lint_rules.fixed(name, text)) != text:
            (ROOT / name).write_bytes((text := fixed).encode())
        found += lint_rules.violations(name, text) + check_layers.violations(Path(name), text)
        found += check_commas.violations(name, text)
    print(*found, sep="\n", end="\n" if found else "")
    return not found


def ruff_check(files: Sequence[str], fix: bool) -> bool:
    return all_pass(["ruff", "check", *(["--fix"] if fix else [])], files, ".py", ".pyi")


def ruff_format(files: Sequence[str], fix: bool) -> bool:
    return all_pass(["ruff", "format", *([] if fix else ["--check"])], files, ".py", ".pyi", ".md")


def clang_format(files: Sequence[str], fix: bool) -> bool:
    return all_pass(
        ["clang-format-19", *(["-i"] if fix else ["--dry-run", "--Werror"])], files, ".h", ".c", ".cpp"
    )


def mypy(files: Sequence[str], fix: bool) -> bool:
    """A change to one file can break the types of another, so it takes all or none."""
    if not any(name.endswith((".py", ".pyi")) and not name.startswith("tests/") for name in files):
        return True
    scripts = ["--explicit-package-bases", "bench", "examples", "tools"]
    return passes("mypy", "-p", "taper", MYPYPATH="build/python") & passes(
        "mypy", *scripts, MYPYPATH="build/python:bench:examples:tools"
    )


def units_with(files: Sequence[str]) -> list[str]:
    """The units of the build that read any of the files. Most units join several."""
    build, wanted = ROOT / "build", {str(ROOT / name) for name in files}
    reading = set()
    for record in subprocess.check_output(["ninja", "-t", "deps"], cwd=build, text=True).split("\n\n"):
        head, *read = record.strip().split("\n")
        if any(os.path.normpath(build / line.strip()) in wanted for line in read):
            reading.add(build / head.partition(": #deps")[0])
    units = {str(ROOT / name) for name in files if name.startswith("bench/") and name.endswith(".cpp")}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        words = shlex.split(entry["command"])
        is_ours = not any(part in entry["file"] for part in ("/generated/", "/nanobind/", ".f90"))
        if is_ours and Path(entry["directory"], words[words.index("-o") + 1]) in reading:
            units.add(entry["file"])
    return sorted(units)


def clang_tidy(files: Sequence[str], fix: bool) -> bool:
    # Units share headers, so their fixes are gathered, and applied once.
    with tempfile.TemporaryDirectory() as fixes, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:

        def check(index: int, unit: str) -> bool:
            flags = [f"--extra-arg={flag}" for flag in TIDY_FLAGS + JSON_FLAGS * unit.endswith("/json.cpp")]
            options = [
                "-p",
                "build",
                "--quiet",
                "--config-file=.clang-tidy",
                f"--export-fixes={fixes}/{index}.yaml",
            ]
            return passes("clang-tidy-19", *options, *flags, unit)

        units = units_with(files)
        results = list(pool.map(check, range(len(units)), units))
        if all(results) or not fix:
            return all(results)
        print("clang-tidy: applying its fixes, and checking again")
        return passes("clang-apply-replacements-19", fixes) and clang_tidy(files, False)


# Each reads the files as those before it left them. The formatters come after what may add code.
LINTERS: dict[str, Callable[[Sequence[str], bool], bool]] = {
    "rules": rules,
    "ruff": ruff_check,
    "ruff-format": ruff_format,
    "mypy": mypy,
    "clang-tidy": clang_tidy,
    "clang-format": clang_format,
}


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("tools/lint", description="Runs the linters, by default on all files.")
    parser.add_argument("paths", nargs="*", type=Path, help="only these files and folders")
    parser.add_argument(
        "--changed", nargs="?", const="HEAD", metavar="COMMIT", help="only what differs from it"
    )
    parser.add_argument("--fix", action="store_true", help="apply the fixes that the linters offer")
    parser.add_argument("--only", action="append", choices=LINTERS, help="run this linter, and no other")
    options = parser.parse_args(arguments)
    for path in options.paths:
        if not path.exists() or not path.resolve().is_relative_to(ROOT):
            parser.error(f"{path} is not in the project")
    files = chosen_files(options.paths, options.changed)
    failed = [
        name
        for name, run in LINTERS.items()
        if name in (options.only or LINTERS) and not run(files, options.fix)
    ]
    print(f"lint: failed: {', '.join(failed)}" if failed else f"lint: {len(files)} files are clean")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
