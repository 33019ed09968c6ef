"""Turns timings into the tables and the chart of docs/benchmark.md."""

import statistics
from dataclasses import dataclass
from pathlib import Path

from measure import Limits, Result

Table = list[list[str]]

PEERS = {
    "eager": "Eager",
    "aotinductor": "AOTInductor",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
}
LABELS = {"taper": "Taper", **PEERS}


@dataclass
class Row:
    name: str
    flops: float
    streamed_bytes: float
    results: dict[str, Result]

    @property
    def best_peer(self) -> str:
        return min(PEERS.keys() & self.results.keys(), key=lambda peer: self.results[peer].time)

    @property
    def lead(self) -> float:
        return self.results[self.best_peer].time / self.results["taper"].time

    def share(self, engine: str, limits: Limits) -> str:
        limit = max(self.flops / limits.flops, self.streamed_bytes / limits.bandwidth)
        return "" if self.name == "mlp" else f"{limit / self.results[engine].time:.0%}"


def markdown(table: Table) -> str:
    rule = ["---", *["---:"] * (len(table[0]) - 1)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [table[0], rule, *table[1:]])


def threads_of(count: int) -> str:
    return f"{count} thread{'s' * (count > 1)}"


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.3g}" if seconds < 0.1 else f"{seconds * 1e3:.0f}"


def speed_table(title: str, rows: list[Row], limits: Limits) -> Table:
    engines = [engine for engine in LABELS if any(engine in row.results for row in rows)]
    table = [[f"{title}, ms", *map(LABELS.__getitem__, engines), "Lead", "Share of limit", "Best peer's"]]
    for row in rows:
        times = [milliseconds(row.results[e].time) if e in row.results else "Fails" for e in engines]
        shares = [row.share(engine, limits) for engine in ("taper", row.best_peer)]
        table.append([row.name, *times, f"{row.lead:.2f}", *shares])
    if leads := [row.lead for row in rows if row.name != "mlp"]:
        label = "**Geometric mean**" + ", without mlp" * (len(leads) < len(rows))
        table.append([label, *[""] * len(engines), f"**{statistics.geometric_mean(leads):.2f}**", "", ""])
    return table


def avx2_table(rows: list[Row], limits: Limits) -> Table:
    table = [
        ["Taper with AVX2 forced", "Time, ms", "Against its best instruction set", "Share of AVX2's limit"]
    ]
    for row in rows:
        forced, free = (row.results[engine].time for engine in ("taper-avx2", "taper"))
        table.append(
            [row.name, milliseconds(forced), f"{free / forced:.2f}", row.share("taper-avx2", limits)]
        )
    return table


def load_table(rows: list[Row]) -> Table:
    """Eager has no file to load, so only its memory is given."""
    table = [["Load time and peak memory", *LABELS.values()]]
    for row in rows:
        loads = {
            engine: f"{result.facts['load'] * 1e3:.0f} ms, " for engine, result in row.results.items()
        } | {"eager": ""}
        table.append(
            [row.name, *(f"{loads[engine]}{row.results[engine].memory / 1e6:.0f} MB" for engine in LABELS)]
        )
    return table


def draw_chart(groups: dict[str, list[Row]], path: Path) -> None:
    from matplotlib import pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "taper"})
    heights = [len(rows) for rows in groups.values()]
    figure, charts = plt.subplots(
        len(groups), figsize=(8, 13), sharex=True, height_ratios=heights, layout="constrained"
    )
    for axes, (title, rows) in zip(charts, groups.items()):
        colours = ["#2b6cb0" if row.lead >= 1 else "#c53030" for row in rows]
        bars = axes.barh([row.name for row in rows], [row.lead for row in rows], 0.7, color=colours)
        axes.bar_label(
            bars, [f"{row.lead:.2f} ({PEERS[row.best_peer]})" for row in rows], padding=3, fontsize=8
        )
        axes.axvline(1, color="black", linewidth=1)
        axes.margins(x=0.25, y=0.02)
        axes.invert_yaxis()
        axes.set_title(title, loc="left", fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    charts[-1].set_xlabel("Taper's speed as a multiple of the fastest peer's (right of the line is faster)")
    figure.savefig(
        path, facecolor="white", metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None
    )
