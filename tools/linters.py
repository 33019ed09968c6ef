"""Runs every linter on the chosen files. tools/lint first installs and builds what they need."""

import argparse
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import check_commas
import check_layers
import clang_tidy
import lint_rules
from check_layers import ROOT

MOST_ARGUMENT_BYTES = 100_000  # Of one command. Linux allows at least 128 KB.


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


def tidy(files: Sequence[str], fix: bool) -> bool:
    return clang_tidy.check(files, fix, passes)


# With --fix they run in this order, so the formatters come after the linters that may add code.
LINTERS: dict[str, Callable[[Sequence[str], bool], bool]] = {
    "rules": rules,
    "ruff": ruff_check,
    "ruff-format": ruff_format,
    "mypy": mypy,
    "clang-tidy": tidy,
    "clang-format": clang_format,
}


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("tools/lint", description="Runs the linters, by default on all files.")
    parser.add_argument("paths", nargs="*", type=Path, help="only these files and folders")
    parser.add_argument(
        "--changed", nargs="?", const="HEAD", metavar="COMMIT", help="only what differs from it"
    )
    parser.add_argument("--fix", action="store_true", help="apply the fixes that the linters offer")
    parser.add_argument(
        "--only", action="append", choices=LINTERS, help="run only these linters; may be repeated"
    )
    options = parser.parse_args(arguments)
    for path in options.paths:
        if not path.exists() or not path.resolve().is_relative_to(ROOT):
            parser.error(f"{path} is not in the project")
    files = chosen_files(options.paths, options.changed)
    names = [name for name in LINTERS if name in (options.only or LINTERS)]
    # Linters that only read the files run side by side.
    with ThreadPoolExecutor(1 if options.fix else len(names)) as pool:
        results = list(pool.map(lambda name: LINTERS[name](files, options.fix), names))
    failed = [name for name, has_passed in zip(names, results) if not has_passed]
    print(f"lint: failed: {', '.join(failed)}" if failed else f"lint: {len(files)} files are clean")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
