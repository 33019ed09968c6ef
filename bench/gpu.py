"""Times the workloads on a GPU beside PyTorch, which for OpenCL runs on the CPU. See docs/gpu.md."""

import argparse
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import report
import taper
from engines import TOLERANCE, expose_sleef, median_time
from workloads import WORKLOADS, build

Call = Callable[[], Any]


def waited_for(call: Call, synchronize: Callable[[], None]) -> Call:
    def whole() -> Any:
        result = call()
        synchronize()
        return result

    return whole


def time_workload(name: str, options: argparse.Namespace, peer: str) -> dict[str, float]:
    module, inputs = build(name)
    expected = module(*inputs)
    with tempfile.TemporaryDirectory() as folder:
        torch.export.save(torch.export.export(module, inputs), path := Path(folder, "model.pt2"))
        program = taper.load(path, device=options.device)
    ours, theirs = [taper.tensor(t, device=options.device) for t in inputs], [t.to(peer) for t in inputs]
    forms = {"Eager": module.to(peer)}
    if options.compile:
        forms["torch.compile"] = torch.compile(module, mode="reduce-overhead")
    calls = {"Taper": waited_for(lambda: program(*ours), getattr(taper, options.device).synchronize)}
    for label, form in forms.items():
        calls[label] = waited_for(lambda form=form: form(*theirs), getattr(torch, peer).synchronize)  # type: ignore[misc]
    for label, call in calls.items():
        for _ in range(6):  # Past compiling and capturing, so that the answer is a replay's.
            answer = torch.from_dlpack(call().cpu())
        if not (error := (answer - expected).abs().max() / expected.abs().max()) < TOLERANCE:
            sys.exit(f"{label} is wrong on {name}: its error is {error:.2g} of the largest value")
    rounds = [[median_time(call, options.seconds) for call in calls.values()] for _ in range(options.rounds)]
    return dict(zip(calls, map(statistics.median, zip(*rounds))))


def print_times(rows: dict[str, dict[str, float]], device: str, peer: str) -> None:
    table = [["Time, ms", *next(iter(rows.values())), "Lead"]]
    for name, times in rows.items():
        ours, *peers = times.values()
        table.append([name, *map(report.milliseconds, times.values()), f"{min(peers) / ours:.2f}"])
    where = torch.cuda.get_device_name() if peer == "cuda" else "the CPU"
    own = getattr(taper, device).get_device_name()
    print(f"Taper on {own}; PyTorch {torch.__version__} on {where}.\n")
    print(report.markdown(table))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cuda", "hip", "opencl"])
    parser.add_argument(
        "names", nargs="*", metavar="NAME", default=list(WORKLOADS), help=", ".join(WORKLOADS)
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.3, help="for each engine in each round")
    parser.add_argument("--compile", action="store_true", help="also time torch.compile")
    options = parser.parse_args()
    peer = "cpu" if options.device == "opencl" else "cuda"  # PyTorch calls AMD's GPUs that too.
    if peer == "cuda" and not torch.cuda.is_available():
        sys.exit(
            f"PyTorch {torch.__version__} sees no GPU. Name an environment whose PyTorch does in TAPER_ORACLE"
        )
    expose_sleef()
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False
    taper.gpu.settings.allow_fallback = False
    rows = {}
    try:
        for name in options.names:
            rows[name] = time_workload(name, options, peer)
    finally:  # A run that is interrupted still gives the times that it has.
        if rows:
            print_times(rows, options.device, peer)


if __name__ == "__main__":
    main()
