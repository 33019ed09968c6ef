"""The loader's side of its worker processes: starting them, sending requests, and stopping them."""

from __future__ import annotations

import collections
import contextlib
import multiprocessing
import multiprocessing.connection
import multiprocessing.util
import selectors
import time
from collections.abc import Callable, Iterable
from typing import Any

from .... import _C, _processes, _sharing
from .fetch import Fetcher
from .mailbox import Mailbox
from .worker import Signal, WorkerInfo, run_worker

# How long a worker may take to finish its batch when the loop is left early.
_GRACE_SECONDS = 5
# How often a loader that waits asks whether its workers live. A worker's sentinel usually tells at once, but
# a process that the worker forked can keep the sentinel open.
_POLL_SECONDS = 1


class Worker:
    """One process, with a mailbox for each request that it may have been sent and not answered."""

    def __init__(self, number: int, prefetch_factor: int) -> None:
        self.number = number
        self.process: Any = None
        self.connection, self.far_end = multiprocessing.Pipe()
        self.mailboxes = [Mailbox() for _ in range(prefetch_factor)]
        self.starts_epoch = True
        self._sent = 0
        self._received = 0

    def tell(self, signal: Signal) -> None:
        with contextlib.suppress(ConnectionError):  # The next wait reports a worker that has died.
            self.connection.send_bytes(signal)

    def request(self, key: Any) -> None:
        self.mailboxes[self._sent % len(self.mailboxes)].put(key)
        self._sent += 1
        self.tell(Signal.FIRST_REQUEST if self.starts_epoch else Signal.REQUEST)
        self.starts_epoch = False

    def reply(self) -> tuple[Signal, Mailbox]:
        try:
            signal = Signal(self.connection.recv_bytes())
        except (EOFError, ConnectionError):
            raise self.death() from None
        mailbox = self.mailboxes[self._received % len(self.mailboxes)]
        self._received += 1
        return signal, mailbox

    def death(self) -> _C.Error:
        self.process.join(_GRACE_SECONDS)
        code = self.process.exitcode
        how = "closed its connection" if code is None else _processes.how_it_ended(code)
        return _C.Error(
            f"DataLoader worker {self.number} (pid {self.process.pid}) exited unexpectedly: it {how}. "
            "With num_workers=0, a fault in the data set shows in this process"
        )


def _stop_workers(workers: list[Worker], grace_seconds: float) -> None:
    for worker in workers:
        worker.tell(Signal.STOP)
    started = [worker.process for worker in workers if worker.process is not None]
    try:
        _processes.stop(started, grace_seconds)
    finally:
        while workers:
            worker = workers.pop()
            worker.connection.close()
            worker.far_end.close()
            for mailbox in worker.mailboxes:
                mailbox.discard()


class WorkerPool:
    """A loader's workers. They stop when this object is collected, or when the process exits."""

    def __init__(self) -> None:
        self.workers: list[Worker] = []
        # The worker of each request whose reply has not been taken, oldest first.
        self.pending: collections.deque[Worker] = collections.deque()
        # Unlike weakref.finalize, this does nothing in a forked child, which does not own the workers.
        multiprocessing.util.Finalize(self, _stop_workers, (self.workers, _GRACE_SECONDS), exitpriority=10)

    def start(
        self,
        context: Any,
        count: int,
        prefetch_factor: int,
        base_seed: int,
        fetcher: Fetcher,
        worker_init_fn: Callable[[int], object] | None,
    ) -> None:
        for number in range(count):
            worker = Worker(number, prefetch_factor)
            self.workers.append(worker)
            info = WorkerInfo(number, count, base_seed + number, fetcher.dataset)
            arguments = (info, fetcher, worker_init_fn, worker.far_end, worker.mailboxes)
            process = (context or multiprocessing).Process(target=run_worker, args=arguments, daemon=True)
            with _sharing.sharing_arguments():
                process.start()
            worker.process = process
            worker.far_end.close()

    def stop(self, at_once: bool = False) -> None:
        self.pending.clear()
        _stop_workers(self.workers, 0 if at_once else _GRACE_SECONDS)

    def request(self, worker: Worker, key: Any) -> None:
        worker.request(key)
        self.pending.append(worker)

    def next_reply(self, in_order: bool, timeout: float) -> tuple[Worker, Signal, Mailbox]:
        """Takes the reply to the oldest request, or without `in_order` the first reply that is ready."""
        worker = self._wait([self.pending[0]] if in_order else dict.fromkeys(self.pending), timeout)
        self.pending.remove(worker)
        return worker, *worker.reply()

    def _wait(self, candidates: Iterable[Worker], timeout: float) -> Worker:
        deadline = time.monotonic() + (timeout or float("inf"))
        with selectors.PollSelector() as selector:
            for worker in candidates:
                selector.register(worker.connection, selectors.EVENT_READ, worker)
            for worker in self.workers:
                selector.register(worker.process.sentinel, selectors.EVENT_READ)
            while True:
                events = selector.select(max(0, min(_POLL_SECONDS, deadline - time.monotonic())))
                for key, _ in events:
                    if key.data is not None:
                        return key.data
                ended = {key.fd for key, _ in events}
                for worker in self.workers:
                    if worker.process.sentinel in ended or not worker.process.is_alive():
                        raise worker.death()
                if time.monotonic() >= deadline:
                    raise _C.Error(f"DataLoader timed out: no batch came within {timeout} seconds")
