"""What the parents and children of `DataLoader` and `multiprocessing.spawn` share: ending, and saying how."""

from __future__ import annotations

import multiprocessing
import multiprocessing.connection
import os
import signal
import threading
import time
from collections.abc import Sequence
from multiprocessing.process import BaseProcess


def end_with_parent() -> None:
    """Starts a thread that ends this process once its parent has ended, as a killed parent stops nothing."""
    parent = multiprocessing.parent_process()
    if parent is None:
        return
    first_parent = os.getppid()

    def watch() -> None:
        # Another forked child of the parent may keep the sentinel open. A new parent tells in that case.
        while not multiprocessing.connection.wait([parent.sentinel], 1) and os.getppid() == first_parent:
            pass
        os._exit(1)

    threading.Thread(target=watch, name="taper-parent-watch", daemon=True).start()


def _join_all(processes: Sequence[BaseProcess], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for process in processes:
        process.join(max(0, deadline - time.monotonic()))


def stop(processes: Sequence[BaseProcess], grace_seconds: float) -> None:
    """Gives the processes time to end by themselves, then sends SIGTERM, and at last SIGKILL."""
    try:
        _join_all(processes, grace_seconds)
        for process in processes:
            process.terminate()
        _join_all(processes, max(grace_seconds, 2))
    finally:  # Ctrl-C only cuts the waiting short.
        for process in processes:
            process.kill()
            process.join()


def signal_name(exit_code: int) -> str | None:
    """Returns the name of the signal that a negative exit code of `multiprocessing` stands for."""
    if exit_code >= 0:
        return None
    return signal.Signals(-exit_code).name if -exit_code in set(signal.Signals) else f"signal {-exit_code}"


def how_it_ended(exit_code: int) -> str:
    name = signal_name(exit_code)
    if name is None:
        return f"exited with code {exit_code}"
    hint = ". The system may have run out of memory" if name == "SIGKILL" else ""
    return f"was killed by {name}{hint}"
