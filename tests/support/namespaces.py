"""Runs every collective with each rank in a network namespace of its own. tools/test namespaces starts it."""

import subprocess
import sys
import tempfile
from pathlib import Path

from jobs import MPIRUN, all_passed, outcomes, scenario


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)


def main(folder):
    (
        ip("link set lo up"),
        ip("link add hub type bridge"),
        ip("address add 10.0.0.254/24 dev hub"),
        ip("link set hub up"),
    )
    for rank in range(4):
        ip(f"netns add host{rank}")
        ip(f"link add port{rank} master hub up type veth peer name wire netns host{rank}")
        for words in (f"address add 10.0.0.{rank + 1}/24 dev wire", "link set wire up", "link set lo up"):
            ip(f"-netns host{rank} {words}")
    # In the place of ssh.
    enter = folder / "enter"
    enter.write_text(
        '#!/bin/sh\nhost=$1\nshift\nexec ip netns exec "$host" unshare --uts sh -c "hostname $host; $*"\n'
    )
    enter.chmod(0o755)

    for size in (2, 3, 4):
        inside = ["sh", "-c", 'exec ip netns exec "host$RANK" "$@"', "sh", *scenario("collectives")]
        variables = [{"RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": "10.0.0.1"} for rank in range(size)]
        all_passed(outcomes(inside, folder, variables), size)
        hosts = ",".join(f"host{rank}" for rank in range(size))
        options = [
            "--host",
            hosts,
            "--mca",
            "plm_rsh_agent",
            enter,
            "--mca",
            "plm_rsh_no_tree_spawn",
            "1",
            "--mca",
            "btl",
            "tcp,self",
        ]
        all_passed(
            outcomes([*MPIRUN, *options, *scenario("collectives")], folder, [{"BACKEND": "mpi"}]), size
        )
        print(f"{size} ranks pass with gloo and with mpi", file=sys.stderr)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
