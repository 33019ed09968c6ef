"""Python's `multiprocessing`, with `spawn` and with tensors that processes share.

Every name of the standard module is here too. A tensor in shared memory stays shared however it is sent. Once
this module is imported, so do the tensors that a spawned process is started with. A queue or a pipe copies
any other tensor.
"""

from __future__ import annotations

import contextlib
import multiprocessing as _standard
import multiprocessing.connection
import os
import sys
import tempfile
import traceback
from collections.abc import Callable, Sequence
from multiprocessing import *  # noqa: F403
from multiprocessing.process import BaseProcess
from typing import Any

from . import _processes, _sharing

__all__ = [
    "ProcessContext",
    "ProcessException",
    "ProcessExitedException",
    "ProcessRaisedException",
    "get_all_sharing_strategies",
    "get_sharing_strategy",
    "set_sharing_strategy",
    "spawn",
    "start_processes",
]
__all__ += _standard.__all__

_sharing.always_share_arguments()
_strategy = "file_descriptor"


def get_all_sharing_strategies() -> set[str]:
    return {"file_descriptor", "file_system"}


def get_sharing_strategy() -> str:
    return _strategy


def set_sharing_strategy(new_strategy: str) -> None:
    """Records the name. Both strategies work alike, because a loader's batches hold no files open."""
    global _strategy
    if new_strategy not in get_all_sharing_strategies():
        raise ValueError(f"the strategy must be 'file_descriptor' or 'file_system', not {new_strategy!r}")
    _strategy = new_strategy


class ProcessException(Exception):
    """A process that `spawn` started has failed. `error_index` is its number, and `pid` its process id."""

    def __init__(self, msg: str, error_index: int, error_pid: int) -> None:
        super().__init__(msg, error_index, error_pid)
        self.msg = msg
        self.error_index = error_index
        self.pid = self.error_pid = error_pid

    def __str__(self) -> str:
        return self.msg


class ProcessRaisedException(ProcessException):
    """The process raised an exception, whose traceback is in the message."""


class ProcessExitedException(ProcessException):
    """The process exited with an error code, or a signal killed it."""

    def __init__(
        self, msg: str, error_index: int, error_pid: int, exit_code: int, signal_name: str | None = None
    ) -> None:
        super().__init__(msg, error_index, error_pid)
        self.args += (exit_code, signal_name)
        self.exit_code = exit_code
        self.signal_name = signal_name


def _run(fn: Callable[..., object], index: int, args: Sequence[Any], error_file: str) -> None:
    _processes.end_with_parent()
    try:
        fn(index, *args)
    except KeyboardInterrupt:
        sys.exit(130)  # The parent has the interrupt too, and reports it.
    except Exception:
        # Unlike a pipe, a file takes a long traceback while nobody reads.
        with open(error_file, "w", encoding="utf-8", errors="replace") as file:
            traceback.print_exc(file=file)
        sys.exit(1)


class ProcessContext:
    """The processes that `spawn(..., join=False)` started."""

    def __init__(self, processes: Sequence[BaseProcess], error_files: Sequence[str]) -> None:
        self.processes = list(processes)
        self.error_files = list(error_files)
        self.sentinels = {process.sentinel: index for index, process in enumerate(processes)}
        self._folder: tempfile.TemporaryDirectory[str] | None = None  # Holds the error files.

    def pids(self) -> list[int]:
        return [int(process.pid or 0) for process in self.processes]

    def join(self, timeout: float | None = None, grace_period: float | None = None) -> bool:
        """Waits for one or more processes to end, and returns whether all have.

        If one has failed, the others get `grace_period` seconds and are then stopped, and its failure is
        raised.
        """
        if not self.sentinels:
            return True
        failure = None
        ended = multiprocessing.connection.wait(list(self.sentinels), timeout)
        for index in [index for sentinel, index in self.sentinels.items() if sentinel in ended]:
            process = self.processes[index]
            process.join()
            del self.sentinels[process.sentinel]
            if process.exitcode:
                _processes.stop(self.processes, grace_period or 0)
                self.sentinels.clear()
                failure = self._failure(index, process.exitcode)
                break
        if not self.sentinels and self._folder is not None:
            self._folder.cleanup()
        if failure is not None:
            raise failure
        return not self.sentinels

    def _failure(self, index: int, exit_code: int) -> ProcessException:
        pid = self.pids()[index]
        with contextlib.suppress(FileNotFoundError), open(self.error_files[index], encoding="utf-8") as file:
            return ProcessRaisedException(f"process {index} raised an exception:\n{file.read()}", index, pid)
        message = f"process {index} {_processes.how_it_ended(exit_code)}"
        return ProcessExitedException(message, index, pid, exit_code, _processes.signal_name(exit_code))


def start_processes(
    fn: Callable[..., object],
    args: Sequence[Any] = (),
    nprocs: int = 1,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> ProcessContext | None:
    """Calls `fn(index, *args)` in each of `nprocs` new processes. If one fails, the others are stopped.

    With `join=False`, it returns at once, with a context to wait on.
    """
    context: Any = _standard.get_context(start_method)
    folder = tempfile.TemporaryDirectory(prefix="taper-spawn-")
    error_files = [os.path.join(folder.name, str(index)) for index in range(nprocs)]
    processes = []
    try:
        for index, error_file in enumerate(error_files):
            process = context.Process(target=_run, args=(fn, index, args, error_file), daemon=daemon)
            process.start()
            processes.append(process)
        running = ProcessContext(processes, error_files)
        running._folder = folder
        if not join:
            return running
        while not running.join():
            pass
    except BaseException:
        _processes.stop(processes, 0)
        folder.cleanup()
        raise
    return None


spawn = start_processes
