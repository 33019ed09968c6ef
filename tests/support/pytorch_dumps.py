"""Has PyTorch write flight recorder dumps: `pytorch_dumps.py FOLDER` makes a folder for each case.

A real disagreement makes Gloo end the process. So in the last collective the ranks take turns, and each fails
by its time-out, or by the connection that the one before has closed.
"""

import contextlib
import json
import multiprocessing
import os
import sys
import time
from datetime import timedelta
from pathlib import Path

SIZE = 3
CASES = ["healthy", "missing", "operation", "size", "dtype", "wrapped", "subgroup", "all_to_all", "killed"]


def last_collective(case, rank, pair):
    import torch
    import torch.distributed as dist

    t, is_odd = torch.ones(6), rank == 2
    if case == "subgroup":
        return dist.all_reduce(t, group=pair) if rank == 1 else None
    if case == "all_to_all":
        return dist.all_to_all_single(t, torch.ones(9 if is_odd else 6))
    if is_odd and case == "operation":
        return dist.broadcast(t, 0)
    if not (is_odd and case in ("missing", "wrapped", "killed")):
        return dist.all_reduce({"size": t[:5], "dtype": t.int()}.get(case, t) if is_odd else t)


def run_rank(folder, case, rank, turns):
    import torch
    import torch.distributed as dist

    os.environ |= {"TORCH_FR_BUFFER_SIZE": "8" if case == "wrapped" else "100", "GLOO_SOCKET_IFNAME": "lo"}
    dist.init_process_group("gloo", f"file://{folder}/{case}.store", world_size=SIZE, rank=rank)
    pair = dist.new_group([1, 2]) if case == "subgroup" else None
    t, many = torch.ones(6), [torch.ones(6) for _ in range(SIZE)]
    for _ in range(4):
        dist.all_reduce(t), dist.broadcast(t, 1), dist.all_gather(many, t), dist.reduce(t, 0)
        dist.all_to_all_single(torch.ones(6), torch.ones(3 * rank + 3), [1, 2, 3], [rank + 1] * 3)
        if pair and rank > 0:
            dist.all_reduce(t, group=pair)
    dist.barrier()
    # Gloo's thread retires a call only after its wait has returned. Until then the call looks unfinished.
    recorder = torch._C._distributed_c10d
    while not all(entry["retired"] for entry in json.loads(recorder._dump_fr_trace_json())["entries"]):
        time.sleep(0.01)
    for turn in range(SIZE):
        turns.wait()
        if turn == rank and case != "healthy":
            group = pair if pair and rank > 0 else dist.group.WORLD
            dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.2), group)
            with contextlib.suppress(RuntimeError):
                last_collective(case, rank, pair)
    turns.wait()
    if (case, rank) != ("killed", 2):
        (folder / case / "pickle" / f"trace_{rank}").write_bytes(recorder._dump_fr_trace())
        (folder / case / "json" / f"trace_{rank}.json").write_bytes(recorder._dump_fr_trace_json())


def main(folder):
    import torch.distributed  # noqa: F401

    forks = multiprocessing.get_context("fork")
    for case in CASES:
        for form in ("pickle", "json"):
            (folder / case / form).mkdir(parents=True)
        turns = forks.Barrier(SIZE, timeout=120)
        ranks = [forks.Process(target=run_rank, args=(folder, case, rank, turns)) for rank in range(SIZE)]
        for process in ranks:
            process.start()
        assert [process.join() or process.exitcode for process in ranks] == [0] * SIZE, case


if __name__ == "__main__":
    main(Path(sys.argv[1]))
