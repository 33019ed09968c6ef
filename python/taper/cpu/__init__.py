"""The CPU with the functions of `torch.cuda`, for code that takes any device's module.

An operator on the CPU has finished when it returns, so there is never anything to wait for.
"""

from __future__ import annotations

import contextlib

from . import amp

__all__ = [
    "Event",
    "Stream",
    "StreamContext",
    "amp",
    "current_device",
    "current_stream",
    "device_count",
    "is_available",
    "is_initialized",
    "set_device",
    "stream",
    "synchronize",
]


class Stream:
    def __init__(self, priority: int = -1) -> None:
        self.priority = priority

    def wait_stream(self, stream: Stream) -> None:
        pass

    def wait_event(self, event: Event) -> None:
        pass

    def record_event(self) -> Event:
        return Event()


class Event:
    def query(self) -> bool:
        return True

    def record(self, stream: Stream | None = None) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def wait(self, stream: Stream | None = None) -> None:
        pass


_streams = [Stream()]  # The default stream, and then that of each open block.


class StreamContext(contextlib.AbstractContextManager[None]):
    def __init__(self, stream: Stream | None) -> None:
        self.stream = stream

    def __enter__(self) -> None:
        _streams.append(self.stream or current_stream())

    def __exit__(self, *exception: object) -> None:
        _streams.pop()


def stream(stream: Stream | None) -> StreamContext:
    return StreamContext(stream)


def current_stream(device: object = None) -> Stream:
    return _streams[-1]


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def device_count() -> int:
    return 1


def current_device() -> str:
    return "cpu"


def set_device(device: object) -> None:
    pass


def synchronize(device: object = None) -> None:
    pass
