"""Times Taper beside its peers, and rewrites the results in docs/benchmark.md and benchmark-tables.md.

docs/benchmark-method.md gives the method.
Naming models or parts prints only their tables. With --write, the tables of the named parts replace
those in the docs.
"""

import argparse
import compileall
import datetime
import importlib.metadata
import json
import re
import subprocess
import sys
from collections.abc import Collection, Iterable
from pathlib import Path

import report
import taper
from draw import REPORTED_SEED, draw
from measure import Limits, measure_limits, time_engines
from prepare import prepare
from scenarios import SCENARIOS
from workloads import OTHERS, WORKLOADS

ROOT = Path(__file__).resolve().parent.parent
PACKAGE = Path(taper.__file__).parent
PARTS = ["main", "one-thread", *SCENARIOS]


def time_models(
    options: argparse.Namespace,
    names: Iterable[str],
    engines: list[str],
    threads: int,
    may_fail: Collection[str] = (),
) -> list[report.Row]:
    rows = []
    for name in names:
        print(f"{name}, threads: {threads}", file=sys.stderr)
        stem = options.folder / name
        prepare(options.folder, name, [threads] if "aotinductor" in engines else [])
        facts = json.loads(
            subprocess.check_output([PACKAGE / "bin/taper", "inspect", f"{stem}.pt2", "--json"])
        )
        facts |= json.loads(Path(f"{stem}.json").read_text())
        results = time_engines(stem, engines, threads, options.rounds, options.seconds, may_fail=may_fail)
        rows.append(report.Row(name, facts["flops"], facts["streamed_bytes"], results))
    return rows


def describe_machine(limits: dict[int, Limits]) -> str:
    cpu = dict(re.findall(r"^([\w ]+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    peers = {"PyTorch": "torch", "ONNX Runtime": "onnxruntime", "OpenVINO": "openvino"}
    versions = ", ".join(f"{label} {importlib.metadata.version(name)}" for label, name in peers.items())
    rates = "; ".join(
        f"{limit.flops / 1e9:.0f} GFLOP/s and {limit.bandwidth / 1e9:.0f} GB/s on {report.threads_of(n)}"
        for n, limit in limits.items()
    )
    return (
        f"{cpu.get('model name')} (family {cpu.get('cpu family')}, model {cpu.get('model')}); {versions};\n"
        f"{datetime.date.today()}. Limits: {rates}."
    )


def as_text(machine: str, tables: list[report.Table]) -> str:
    return "\n\n".join([machine, *map(report.markdown, tables)])


def write_results(page: Path, machine: str, tables: list[report.Table], keeps_others: bool) -> None:
    """Replaces what lies between the page's two markers, or only the tables with the same first heading."""
    before, start, rest = page.read_text().partition("<!-- bench/run.py writes from here -->\n")
    old, end, after = rest.partition("<!-- to here -->")
    old_machine, *old_tables = old.strip().split("\n\n")
    if keeps_others and old_machine.splitlines()[0] != machine.splitlines()[0]:
        sys.exit(f"{page.name} is from another CPU or other peers, so only a whole run can rewrite it")
    texts = [*(old_tables if keeps_others else []), *map(report.markdown, tables)]
    by_heading = {re.split(r"[|(]", text)[1]: text for text in texts}
    page.write_text(before + start + "\n\n".join([machine, *by_heading.values()]) + "\n" + end + after)


def parse_options() -> argparse.Namespace:
    known = [*WORKLOADS, *OTHERS, *PARTS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(known))
    parser.add_argument(
        "--draw", type=int, metavar="SEED", help="time only 20 architectures drawn by this seed"
    )
    parser.add_argument("--write", action="store_true", help="put the tables of the named parts in the docs")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=0.25, help="for each engine in each round")
    parser.add_argument("--threads", type=int, default=taper.get_num_threads())
    parser.add_argument("--folder", type=Path, default=ROOT / "build/bench", help="keeps the exported models")
    options = parser.parse_args()
    if unknown := set(options.names) - set(known):
        parser.error(f"unknown names: {', '.join(sorted(unknown))}")
    if options.write and (options.draw is not None or set(options.names) - set(PARTS)):
        parser.error(f"--write takes only these names: {', '.join(PARTS)}")
    return options


def time_draw(options: argparse.Namespace, seed: int) -> list[report.Row]:
    peers = ["onnxruntime", "openvino"]
    return time_models(
        options, draw(options.folder, seed), ["taper", "eager", *peers], options.threads, may_fail=peers
    )


def main() -> None:
    options = parse_options()
    compileall.compile_dir(PACKAGE, quiet=1)  # As pip has done for the peers.
    folder, threads, names = options.folder, options.threads, options.names or PARTS
    folder.mkdir(parents=True, exist_ok=True)
    limits = {count: measure_limits(folder, count) for count in (threads, 1)}
    machine = describe_machine(limits)
    if options.draw is not None:
        table = report.speed_table(f"Draw {options.draw}", time_draw(options, options.draw), limits[threads])
        return print(as_text(machine, [table]))

    def chosen(models: Iterable[str]) -> list[str]:
        return [name for name in models if name in names or "main" in names]

    def publish(page: str, tables: list[report.Table], keeps_others: bool) -> None:
        print(*map(report.markdown, tables), sep="\n\n", end="\n\n", flush=True)
        if options.write or not options.names:
            write_results(ROOT / "docs" / page, machine, tables, keeps_others)

    print(machine, end="\n\n")
    engines = list(report.LABELS)
    has_wider = "avx512" in subprocess.check_output([PACKAGE / "bin/taper", "config"], text=True)
    workloads = time_models(options, chosen(WORKLOADS), engines + ["taper-avx2"] * has_wider, threads)
    groups = {
        report.threads_of(threads): workloads,
        "Other architectures": time_models(
            options, chosen(OTHERS), [e for e in engines if e != "aotinductor"], threads
        ),
        "Never profiled": time_draw(options, REPORTED_SEED) if "main" in names else [],
    }
    if tables := [report.speed_table(title, rows, limits[threads]) for title, rows in groups.items() if rows]:
        publish("benchmark.md", tables, keeps_others=False)
        if options.write or not options.names:
            report.draw_chart(groups, ROOT / "docs/benchmark.svg")

    tables = []
    if "one-thread" in names and threads > 1:
        tables.append(
            report.speed_table("One thread", time_models(options, WORKLOADS, engines, 1), limits[1])
        )
    if workloads and has_wider:
        tables.append(report.avx2_table(workloads, measure_limits(folder, threads, avx2=True)))
    if workloads:
        tables.append(report.load_table(workloads))
    tables += [run(folder, threads) for name, run in SCENARIOS.items() if name in names]
    publish("benchmark-tables.md", tables, keeps_others=bool(options.names))


if __name__ == "__main__":
    main()
