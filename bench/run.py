"""Times Taper beside its peers, and rewrites the results in docs/benchmark.md and benchmark-tables.md.

docs/benchmark-method.md gives the method.
Naming workloads or scenarios prints only their tables, and leaves the docs alone.
"""

import argparse
import compileall
import datetime
import importlib.metadata
import json
import re
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

import report
import taper
from draw import draw
from measure import Limits, measure_limits, time_engines
from prepare import prepare
from scenarios import SCENARIOS
from workloads import OTHERS, WORKLOADS

ROOT = Path(__file__).resolve().parent.parent
PACKAGE = Path(taper.__file__).parent


def time_models(
    options: argparse.Namespace, names: Iterable[str], engines: list[str], threads: int
) -> list[report.Row]:
    rows = []
    for name in names:
        if options.names and name not in options.names:
            continue
        print(f"{name}, threads: {threads}", file=sys.stderr)
        stem = options.folder / name
        prepare(options.folder, name, [threads] if "aotinductor" in engines else [])
        facts = json.loads(
            subprocess.check_output([PACKAGE / "bin/taper", "inspect", f"{stem}.pt2", "--json"])
        )
        facts |= json.loads(Path(f"{stem}.json").read_text())
        results = time_engines(stem, engines, threads, options.rounds, options.seconds)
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


def write_results(page: Path, text: str) -> None:
    """Replaces what lies between the page's two markers."""
    before, start, rest = page.read_text().partition("<!-- bench/run.py writes from here -->\n")
    after = rest[rest.index("<!-- to here -->") :]
    page.write_text(f"{before}{start}{text}\n{after}")


def parse_options() -> argparse.Namespace:
    known = [*WORKLOADS, *OTHERS, *SCENARIOS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(known))
    parser.add_argument(
        "--draw", type=int, metavar="SEED", help="time only 20 architectures drawn by this seed"
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.3, help="for each engine in each round")
    parser.add_argument("--threads", type=int, default=taper.get_num_threads())
    parser.add_argument("--folder", type=Path, default=ROOT / "build/bench", help="keeps the exported models")
    options = parser.parse_args()
    if unknown := set(options.names) - set(known):
        parser.error(f"unknown names: {', '.join(sorted(unknown))}")
    return options


def main() -> None:
    options = parse_options()
    compileall.compile_dir(PACKAGE, quiet=1)  # As pip has done for the peers.
    folder, threads = options.folder, options.threads
    folder.mkdir(parents=True, exist_ok=True)
    limits = {count: measure_limits(folder, count) for count in (threads, 1)}
    has_wider = "avx512" in subprocess.check_output([PACKAGE / "bin/taper", "config"], text=True)

    engines = list(report.LABELS)
    if options.draw is not None:
        rows = time_models(options, draw(folder, options.draw), ["taper", "onnxruntime", "openvino"], threads)
        table = report.speed_table(f"Draw {options.draw}", rows, limits[threads])
        return print(as_text(describe_machine(limits), [table]))
    workloads = time_models(options, WORKLOADS, engines + ["taper-avx2"] * has_wider, threads)
    others = time_models(options, OTHERS, ["taper", "eager", "onnxruntime"], threads)
    alone = time_models(options, WORKLOADS, engines, 1) if threads > 1 and not options.names else []
    main_rows = {report.threads_of(threads): workloads, "Other architectures": others}
    main_tables = [
        report.speed_table(title, rows, limits[threads]) for title, rows in main_rows.items() if rows
    ]
    tables = [report.speed_table("One thread", alone, limits[1])] if alone else []
    if workloads and has_wider:
        tables.append(report.avx2_table(workloads, measure_limits(folder, threads, avx2=True)))
    if workloads:
        tables.append(report.load_table(workloads))
    tables += [
        run(folder, threads) for name, run in SCENARIOS.items() if name in (options.names or SCENARIOS)
    ]
    machine = describe_machine(limits)
    print(as_text(machine, main_tables + tables))
    if options.names:
        return
    write_results(ROOT / "docs/benchmark.md", as_text(machine, main_tables))
    write_results(ROOT / "docs/benchmark-tables.md", as_text(machine, tables))
    groups = {
        "Workloads, against four peers": workloads,
        "Other architectures, against eager and ONNX Runtime": others,
    }
    report.draw_chart(groups, ROOT / "docs/benchmark.svg")


if __name__ == "__main__":
    main()
