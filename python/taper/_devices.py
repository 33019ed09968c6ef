"""The functions and classes of `torch.cuda`, written once for taper.cuda, taper.hip and taper.opencl."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, ClassVar

from . import _C, _support
from ._optional import gpu as _gpu
from ._optional import gpu_count

DeviceLike = str | int | None  # A device's name, an index, or None for the current device.


def _device_name(kind: str, device: DeviceLike) -> str:
    """Returns a name such as "cuda:1", and checks that the device is of the given kind."""
    if device is None:
        return kind
    name = f"{kind}:{device}" if isinstance(device, int) else device
    if name.partition(":")[0] != kind:
        raise ValueError(f"expected a device of the type '{kind}', not '{name}'")
    return name


class Stream:
    """A queue of GPU work, which runs in order. Inside a `with` block, the stream is the current stream."""

    _kind: ClassVar[str]

    def __init__(self, device: DeviceLike = None, *, _native: _gpu.Stream | None = None) -> None:
        self._native = _native or _gpu.Stream(_device_name(self._kind, device))
        self._previous_streams: list[_gpu.Stream] = []
        self.device = _support.device(self._native.device)
        self.stream_id = self._native.id

    def query(self) -> bool:
        return self._native.query()

    def synchronize(self) -> None:
        self._native.synchronize()

    def wait_event(self, event: Event) -> None:
        self._native.wait_event(event._native)

    def wait_stream(self, stream: Stream) -> None:
        self.wait_event(stream.record_event())

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def __enter__(self) -> Stream:
        self._previous_streams.append(_gpu.current_stream(self.device))
        _gpu.set_stream(self._native)
        return self

    def __exit__(self, *exception: object) -> None:
        _gpu.set_stream(self._previous_streams.pop())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and (self.device, self.stream_id) == (other.device, other.stream_id)

    def __hash__(self) -> int:
        return hash((self.device, self.stream_id))


class Event:
    """A point in a stream's work. Every event can be timed."""

    _kind: ClassVar[str]

    def __init__(self, enable_timing: bool = False, blocking: bool = False) -> None:
        self._native = _gpu.Event()
        self._last_kind = getattr(self, "_kind", "")

    def _stream(self, stream: Stream | None) -> _gpu.Stream:
        """Returns the given stream, or the current stream of the kind of GPU that the event last used."""
        return stream._native if stream else _gpu.current_stream(self._last_kind)

    def record(self, stream: Stream | None = None) -> None:
        self._native.record(self._stream(stream))
        if stream:
            self._last_kind = stream.device.type

    def wait(self, stream: Stream | None = None) -> None:
        self._stream(stream).wait_event(self._native)

    def query(self) -> bool:
        return self._native.query()

    def synchronize(self) -> None:
        self._native.synchronize()

    def elapsed_time(self, end_event: Event) -> float:
        """Returns the time from this event to `end_event`, in milliseconds."""
        return self._native.elapsed_time(end_event._native)


class DeviceModule:
    """The contents of the module for one kind of GPU. Each public member becomes a member of that module."""

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self.Stream: type[Stream] = type("Stream", (Stream,), {"_kind": kind, "__module__": f"taper.{kind}"})
        self.Event: type[Event] = type("Event", (Event,), {"_kind": kind, "__module__": f"taper.{kind}"})

    def _members(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in dir(self) if not name.startswith("_")}

    def _fake_device(self, device: DeviceLike) -> tuple[Any, str] | None:
        """Inside a FakeTensorMode, returns the mode and the device's full name."""
        modes = _support.thread_state.fake_modes
        index = _support.device(_device_name(self._kind, device)).index
        return (modes[-1], f"{self._kind}:{index or 0}") if modes else None

    def is_available(self) -> bool:
        return self.device_count() > 0

    def device_count(self) -> int:
        return gpu_count(self._kind)

    def current_device(self) -> int:
        return 0 if self._fake_device(None) else _gpu.index_of(self._kind)

    def set_device(self, device: DeviceLike) -> None:
        """Chooses the GPU that a name without an index means, on the calling thread."""
        _gpu.set_device(_device_name(self._kind, device))

    @contextlib.contextmanager
    def device(self, device: DeviceLike) -> Iterator[None]:
        before = self.current_device()
        self.set_device(device)
        try:
            yield
        finally:
            self.set_device(before)

    def get_device_properties(self, device: DeviceLike = None) -> _gpu.DeviceProperties:
        return _gpu.get_device_properties(_device_name(self._kind, device))

    def get_device_name(self, device: DeviceLike = None) -> str:
        return self.get_device_properties(device).name

    def is_bf16_supported(self, including_emulation: bool = True) -> bool:
        """Taper's kernels take bfloat16 on every GPU, and compute with it in float32."""
        return self.is_available()

    def synchronize(self, device: DeviceLike = None) -> None:
        if not self._fake_device(device):
            _gpu.synchronize(_device_name(self._kind, device))

    def default_stream(self, device: DeviceLike = None) -> Any:
        return self.Stream(_native=_gpu.default_stream(_device_name(self._kind, device)))

    def current_stream(self, device: DeviceLike = None) -> Any:
        return self.Stream(_native=_gpu.current_stream(_device_name(self._kind, device)))

    def set_stream(self, stream: Any) -> None:
        _gpu.set_stream(stream._native)

    def stream(self, stream: Any) -> Any:
        return stream or contextlib.nullcontext()

    def memory_allocated(self, device: DeviceLike = None) -> int:
        if fake := self._fake_device(device):
            return fake[0].current_memory().get(fake[1], 0)
        return _gpu.memory_allocated(_device_name(self._kind, device))

    def max_memory_allocated(self, device: DeviceLike = None) -> int:
        if fake := self._fake_device(device):
            return fake[0].peak_memory().get(fake[1], 0)
        return _gpu.max_memory_allocated(_device_name(self._kind, device))

    def memory_reserved(self, device: DeviceLike = None) -> int:
        return _gpu.memory_reserved(_device_name(self._kind, device))

    def reset_peak_memory_stats(self, device: DeviceLike = None) -> None:
        if fake := self._fake_device(device):
            fake[0]._native.reset_peak_memory(fake[1])
        else:
            _gpu.reset_peak_memory_stats(_device_name(self._kind, device))

    def empty_cache(self) -> None:
        if self.is_available():
            _gpu.empty_cache(self._kind)

    def manual_seed(self, seed: int) -> None:
        """Calls `taper.manual_seed`, because random numbers on a GPU come from the one default generator."""
        if self.is_available():
            _C.manual_seed(seed)

    manual_seed_all = manual_seed
