"""Flight recorder dumps in the form that PyTorch writes for NCCL, for any number of ranks."""

import json
import pickle
from pathlib import Path
from typing import Any

STACK = [
    {"name": "all_reduce", "filename": "/site-packages/torch/distributed/distributed_c10d.py", "line": 2800},
    {"name": "step", "filename": "train.py", "line": 40},
]


class Job:
    def __init__(self, size: int) -> None:
        self.groups = {"0": list(range(size))}
        self.entries: list[list[dict[str, Any]]] = [[] for _ in range(size)]
        self.counts: dict[tuple[int, str, bool], int] = {}
        self.clock = 0

    def call(
        self,
        ranks: Any,
        name: str = "all_reduce",
        size: int = 8,
        group: str = "0",
        state: str = "completed",
        **fields: Any,
    ) -> "Job":
        """`fields` replace those of the entry."""
        self.clock += 1000
        is_p2p = fields.get("is_p2p", name.startswith(("send", "recv")))
        shared = {
            "pg_id": int(group),
            "process_group": (group, "default_pg" if group == "0" else "undefined"),
            "profiling_name": f"nccl:{name}",
            "time_created_ns": self.clock,
            "input_dtypes": ["Float"],
            "output_dtypes": ["Float"],
            "state": state,
            "retired": state == "completed",
            "timeout_ms": 600_000,
            "is_p2p": is_p2p,
            "frames": STACK,
        }
        for rank in ranks:
            self.counts[rank, group, is_p2p] = self.counts.get((rank, group, is_p2p), 0) + 1
            numbers = {
                "record_id": len(self.entries[rank]),
                "collective_seq_id": self.counts.get((rank, group, False), 0),
                "p2p_seq_id": self.counts.get((rank, group, True), 0),
            }
            self.entries[rank].append(
                shared | numbers | {"input_sizes": [[size]], "output_sizes": [[size]]} | fields
            )
        return self

    def write(self, folder: Path, ring: int = 2000, as_json: bool = False) -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        for rank, entries in enumerate(self.entries):
            config = {
                name: {
                    "name": name,
                    "desc": "default_pg" if name == "0" else "undefined",
                    "ranks": str(ranks),
                }
                for name, ranks in self.groups.items()
                if rank in ranks
            }
            dump = {"version": "2.10", "pg_config": config, "entries": entries[-ring:]}
            (folder / f"trace_{rank}").write_bytes(
                json.dumps(dump).encode() if as_json else pickle.dumps(dump, 2)
            )
        return folder
