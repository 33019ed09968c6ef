"""Times engines beside each other, and measures what the machine can do."""

import json
import signal
import statistics
import subprocess
import sys
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent


@dataclass
class Limits:
    flops: float
    bandwidth: float
    median_bandwidth: float


def measure_limits(folder: Path, threads: int, avx2: bool = False) -> Limits:
    flags = ["-O2", "-std=c++20", "-march=native", "-ffp-contract=fast", *(["-mno-avx512f"] if avx2 else [])]
    subprocess.run(["c++", *flags, "-pthread", HERE / "limits.cpp", "-o", folder / "limits"], check=True)
    return Limits(**json.loads(subprocess.check_output([folder / "limits", str(threads)])))


@dataclass
class Result:
    facts: dict[str, float]  # The engine's first answer.
    peaks: list[float] = field(default_factory=list)
    rounds: list[float] = field(default_factory=list)
    latencies: list[float] = field(default_factory=list)

    @property
    def memory(self) -> float:
        return self.peaks[-1]

    @property
    def time(self) -> float:
        return statistics.median(self.rounds)


def time_engines(
    stem: Path,
    engines: list[str],
    threads: int,
    rounds: int,
    seconds: float,
    script: str = "engines.py",
    may_fail: Collection[str] = (),
) -> dict[str, Result]:
    """The engines take short turns, so that a slow spell of the machine falls on all of them. Each is
    stopped between its turns, or its idle workers would spin. An engine in `may_fail` that cannot load the
    model, or answers wrongly, is left out of the results."""

    def answer(engine: str) -> dict[str, Any]:
        process = processes[engine]
        assert process.stdout
        line = process.stdout.readline()
        if not line:
            raise ChildProcessError(f"{engine} failed on {stem.name}")
        process.send_signal(signal.SIGSTOP)
        return dict(json.loads(line))

    processes: dict[str, subprocess.Popen[str]] = {}
    results = {}
    with ExitStack() as stack:
        for engine in engines:
            command = [sys.executable, str(HERE / script), engine, str(stem), str(threads)]
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            processes[engine] = stack.enter_context(process)
            stack.callback(process.kill)
            try:
                results[engine] = Result(answer(engine))
            except ChildProcessError:
                if engine not in may_fail:
                    raise
                del processes[engine]
        for turn in range(rounds + 1):
            for engine, process in processes.items():
                process.send_signal(signal.SIGCONT)
                print(seconds, file=process.stdin, flush=True)
                measured = answer(engine)
                results[engine].peaks.append(measured["memory"])
                if turn > 0:  # The first warms up.
                    results[engine].rounds.append(measured["time"])
                    results[engine].latencies += measured.get("latencies", [])
    return results
