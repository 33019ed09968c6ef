"""What runs in a loader's worker process."""

from __future__ import annotations

import dataclasses
import enum
import itertools
import signal
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from .... import _C
from .fetch import EndOfStream, Fetcher

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

    from .mailbox import Mailbox


@dataclasses.dataclass(frozen=True)
class WorkerInfo:
    """A worker's number, the number of workers, the worker's seed, and its own copy of the data set."""

    id: int
    num_workers: int
    seed: int
    dataset: Any


_this_worker: WorkerInfo | None = None


def get_worker_info() -> WorkerInfo | None:
    """Returns `id`, `num_workers`, `seed` and `dataset` in a loader's worker, and None elsewhere."""
    return _this_worker


def thread_safe_generator() -> _C.Generator | None:
    """Returns None, which stands for the default generator. A worker is a process, and so has its own."""
    return None


class Signal(bytes, enum.Enum):
    """What a loader and a worker tell each other. All else goes through their mailboxes, which are used in
    turn.

    So few bytes always fit in the socket, and sending never blocks.
    """

    FIRST_REQUEST = b"f"  # A request that also starts an epoch.
    REQUEST = b"r"
    STOP = b"s"
    BATCH = b"b"
    FAILURE = b"x"
    END_OF_STREAM = b"e"


class _Text(str):
    """A KeyError shows its argument's repr, which would put a traceback on one line."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


@dataclasses.dataclass
class Failure:
    """An exception in a worker, in a form that can always be sent."""

    module: str
    name: str
    message: str

    @classmethod
    def of(cls, error: BaseException, worker: int) -> Failure:
        import traceback

        kind = type(error)
        where = f"The {kind.__name__} was raised in DataLoader worker process {worker}."
        trace = "".join(traceback.format_exception(error))
        return cls(kind.__module__, kind.__qualname__, f"{error}\n\n{where}\n{trace}")

    def exception(self) -> Exception:
        """Returns an exception of the same class, or a RuntimeError if a message cannot make one."""
        try:
            kind: Any = sys.modules[self.module]
            for name in self.name.split("."):
                kind = getattr(kind, name)
            return kind(_Text(self.message))
        except Exception:
            return RuntimeError(self.message)


def _seed_libraries(seed: int) -> None:
    """Seeds the generators that a data set may use, or all forked workers would draw alike."""
    import random

    random.seed(seed)
    _C.manual_seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(divmod(seed, 2**32))
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
        torch.manual_seed(seed)


def run_worker(
    info: WorkerInfo,
    fetcher: Fetcher,
    worker_init_fn: Callable[[int], object] | None,
    connection: Connection,
    mailboxes: Sequence[Mailbox],
) -> None:
    """Answers each request in order, until the loader says to stop or has ended."""
    from ...._processes import end_with_parent

    global _this_worker
    _this_worker = info
    # Ctrl-C reaches every process of the terminal, and the loader's process decides what follows. A handler
    # of SIGTERM that was inherited, say to save a checkpoint, is not for a worker either.
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    end_with_parent()
    _C.set_num_threads(1)
    _seed_libraries(info.seed)
    setup_failure = None
    try:
        if worker_init_fn is not None:
            worker_init_fn(info.id)
    except Exception as error:
        setup_failure = Failure.of(error, info.id)

    waiting: list[bytes] = []
    for mailbox in itertools.cycle(mailboxes):
        try:
            while not waiting or connection.poll():
                waiting.append(connection.recv_bytes())
            if Signal.STOP in waiting:
                return
            starts_epoch = waiting.pop(0) == Signal.FIRST_REQUEST
            if setup_failure:
                mailbox.put(setup_failure)
            reply = Signal.FAILURE if setup_failure else _answer(fetcher, mailbox, starts_epoch, info.id)
            connection.send_bytes(reply)
        except (EOFError, ConnectionError):
            return


def _answer(fetcher: Fetcher, mailbox: Mailbox, starts_epoch: bool, worker: int) -> Signal:
    try:
        if starts_epoch:
            fetcher.start_epoch()
        mailbox.put(fetcher.fetch(mailbox.get()))
    except EndOfStream:
        return Signal.END_OF_STREAM
    except Exception as error:
        mailbox.put(Failure.of(error, worker))
        return Signal.FAILURE
    return Signal.BATCH
