"""Runs the suite, or a part of it. The whole suite on the CPU also writes the tables of docs/coverage.md."""

import argparse
import collections
import fnmatch
import sys

import torch
from tqdm import tqdm

import taper

from . import modules
from . import names as documented_names
from .running import in_processes, write_section
from .suite import COLUMNS, ENTRIES, known_failures, run, surprise


def outcomes(names, options):
    """Each entry has a process of its own, so that a crash is one failure."""

    def fallbacks():
        return collections.Counter(taper.gpu.get_statistics().fallbacks if options.device != "cpu" else {})

    def work(name):
        for column in options.column:
            before = fallbacks()
            yield run(name, column, options.device, options.sample), sorted(fallbacks() - before)

    for name, found, status in in_processes(work, names):
        for i, column in enumerate(options.column):
            crash = f"the process ended with {status}\n    tools/conformance {name} --column {column}"
            yield name, column, *(found[i] if i < len(found) else (crash, []))


def tables(results):
    version = torch.__version__.partition("+")[0]
    lines = [
        f"With PyTorch {version}, of whose entries {len(ENTRIES)} support the CPU and are not sparse.",
        "",
    ]
    lines += ["| Column | Entries | Pass | Share |", "| --- | ---: | ---: | ---: |"]
    for column in COLUMNS:
        found = [outcome for (_, c), outcome in results.items() if c == column and outcome is not None]
        if found:
            lines.append(
                f"| {column} | {len(found)} | {found.count('')} | {found.count('') / len(found):.1%} |"
            )
    groups = collections.defaultdict(lambda: collections.defaultdict(list))
    for (name, column), reason in known_failures().items():
        groups[reason][name].append(column)
    failures = ["", "### Known failures", "", "| Reason | Entries and columns |", "| --- | --- |"]
    for reason, entries in groups.items():
        listed = ", ".join(f"`{name}` ({', '.join(columns)})" for name, columns in entries.items())
        failures.append(f"| {reason} | {listed} |")
    return lines, failures


def check_modules(patterns):
    names = [name for name in modules.MODULES if any(fnmatch.fnmatchcase(name, p) for p in patterns)]
    counts = [modules.check(name) for name in tqdm(names, disable=None)]
    print(f"{sum(counts)} samples of {len(counts)} layers agree.")


def main():
    parser = argparse.ArgumentParser(prog="tools/conformance", description=__doc__)
    parser.add_argument("entries", nargs="*", help="names of entries, which may hold * and ?")
    parser.add_argument("--column", nargs="+", choices=COLUMNS, default=COLUMNS)
    parser.add_argument("--sample", type=int)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--modules", action="store_true", help="take the entries of module_db instead")
    parser.add_argument("--names", action="store_true", help="write the table of documented names instead")
    options = parser.parse_args()
    if options.names:
        return write_section("tools/conformance --names", documented_names.section())
    if options.modules:
        return check_modules(options.entries or ["*"])
    names = [name for name in ENTRIES if any(fnmatch.fnmatchcase(name, p) for p in options.entries or "*")]
    if not names:
        parser.error("no entry has such a name")
    results, surprises, helped = {}, 0, {}
    for name, column, outcome, fallbacks in tqdm(
        outcomes(names, options), total=len(names) * len(options.column), disable=None
    ):
        results[name, column] = outcome
        if fallbacks and outcome == "":
            helped[name, column] = fallbacks
        if message := surprise(name, column, outcome) if options.sample is None else outcome:
            tqdm.write(message)
            surprises += 1
    shares, failures = tables(results)
    print("\n".join(shares[2:]))
    if helped:
        print(f"{len(helped)} of those passes need the CPU, for:", *sorted(set().union(*helped.values())))
    if vars(options) == vars(parser.parse_args([])) and not surprises:
        write_section("tools/conformance", shares + failures)
    sys.exit(1 if surprises else 0)


main()
