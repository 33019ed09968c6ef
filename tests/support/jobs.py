"""Starting the scenarios of ranks.py as jobs."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

RANKS = Path(__file__).with_name("ranks.py")
# CI runs as root, on fewer cores than ranks.
MPIRUN = [
    "mpirun.openmpi",
    "--allow-run-as-root",
    "--oversubscribe",
    "--bind-to",
    "none",
    "--mca",
    "mpi_yield_when_idle",
    "1",
]


def scenario(name, *arguments):
    return [sys.executable, str(RANKS), name, *map(str, arguments)]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def by_variables(size, ranks=None):
    common = {"WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    return [common | {"RANK": rank} for rank in ranks or range(size)]


@contextlib.contextmanager
def started(command, folder, environments):
    """A process for each environment. Those that are left at the end are killed."""
    with contextlib.ExitStack() as stack:
        processes = []
        for own in environments:
            variables = os.environ | {name: str(value) for name, value in own.items()}
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            processes.append(
                stack.enter_context(subprocess.Popen(command, cwd=folder, env=variables, **pipes))
            )
            stack.callback(processes[-1].kill)
        yield processes


def outcome(process):
    output = process.communicate(timeout=240)[0]
    return process.returncode, output


def outcomes(command, folder, environments):
    with started(command, folder, environments) as processes:
        return [outcome(process) for process in processes]


def job(command, folder, size, backend="gloo"):
    """The outcome of each rank, or that of mpirun."""
    if backend == "gloo":
        return outcomes(command, folder, by_variables(size))
    if backend == "ucc":
        return outcomes(command, folder, [own | {"BACKEND": backend} for own in by_variables(size)])
    return outcomes([*MPIRUN, "-n", str(size), *command], folder, [{"BACKEND": backend}])


def all_passed(results, size):
    output = "".join(text for _, text in results)
    assert [status for status, _ in results] == [0] * len(results), output
    assert output.count("passed;") == size, output
    return output
