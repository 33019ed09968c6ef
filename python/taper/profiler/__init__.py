"""Measuring where time and memory go, with the interface of `torch.profiler`.

with taper.profiler.profile(with_flops=True) as profile:
    model(x)
print(profile.key_averages().table(sort_by="self_cpu_time_total"))
"""

from __future__ import annotations

import collections
import contextlib
import enum
import json
import os
import socket
import sys
import time
import warnings
from collections.abc import Callable, Iterable

from .. import _C, _optional
from . import _events
from ._events import Allocation, DeviceType, EventList, FunctionEvent, Interval, Origin

__all__ = [
    "Allocation",
    "DeviceType",
    "EventList",
    "FunctionEvent",
    "Interval",
    "Origin",
    "ProfilerAction",
    "ProfilerActivity",
    "profile",
    "record_function",
    "schedule",
    "supported_activities",
    "tensorboard_trace_handler",
]


class ProfilerActivity(enum.Enum):
    CPU = 0
    XPU = 1
    CUDA = 2


class ProfilerAction(enum.Enum):
    NONE = 0
    WARMUP = 1
    RECORD = 2
    RECORD_AND_SAVE = 3


def supported_activities() -> set[ProfilerActivity]:
    """Returns what can be recorded. `CUDA` stands for any GPU, and work on a GPU is always recorded."""
    has_gpu = any(_optional.gpu_count(kind) for kind in ("cuda", "hip", "opencl"))
    return {ProfilerActivity.CPU, ProfilerActivity.CUDA} if has_gpu else {ProfilerActivity.CPU}


def schedule(
    *, wait: int, warmup: int, active: int, repeat: int = 0, skip_first: int = 0, skip_first_wait: int = 0
) -> Callable[[int], ProfilerAction]:
    """Returns a schedule that records only some steps of a long run.

    After `skip_first` steps, it runs cycles of `wait` idle steps, `warmup` discarded steps and `active`
    recorded steps. It stops after `repeat` cycles, or never if `repeat` is 0.
    """
    action_of = _C._schedule(wait, warmup, active, repeat, skip_first, bool(skip_first_wait))
    return lambda step: ProfilerAction(action_of(step))


def tensorboard_trace_handler(
    dir_name: str | os.PathLike[str], worker_name: str | None = None, use_gzip: bool = False
) -> Callable[[profile], None]:
    """Returns an `on_trace_ready` function that writes each cycle's trace into a folder."""

    def write(ready: profile) -> None:
        os.makedirs(dir_name, exist_ok=True)
        worker = worker_name or f"{socket.gethostname()}_{os.getpid()}"
        name = f"{worker}.{time.time_ns()}.pt.trace.json{'.gz' if use_gzip else ''}"
        ready.export_chrome_trace(os.path.join(dir_name, name))

    return write


class record_function(_C._Range, contextlib.ContextDecorator):
    """Names a `with` block, or each call of the function that it decorates."""

    def __init__(self, name: str, args: str | None = None) -> None:
        super().__init__(name)
        self.args = args

    def _recreate_cm(self) -> record_function:
        """Gives each call of a decorated function its own range, since several threads may be in it at
        once.
        """
        return record_function(self.name, self.args)


class profile:
    """Records every thread's work in a `with` block, or between start() and stop().

    `with_stack` also records the Python calls of the thread that starts it. `with_flops` counts FLOPs and
    bytes, and measures the machine's limits when the results are first read. A program's kernels always know
    their modules, whatever `with_modules` is. Events after the first `max_events` are counted and dropped.
    """

    def __init__(
        self,
        *,
        activities: Iterable[ProfilerActivity] | None = None,
        schedule: Callable[[int], ProfilerAction] | None = None,
        on_trace_ready: Callable[[profile], object] | None = None,
        record_shapes: bool = False,
        profile_memory: bool = False,
        with_stack: bool = False,
        with_flops: bool = False,
        with_modules: bool = False,
        acc_events: bool = False,
        max_events: int = 1_000_000,
    ) -> None:
        self.activities = set(activities or {ProfilerActivity.CPU})
        if not all(isinstance(activity, ProfilerActivity) for activity in self.activities):
            raise TypeError(f"activities must be of taper.profiler.ProfilerActivity, not {self.activities}")
        other_activities = self.activities - {ProfilerActivity.CPU}
        if other_activities:  # supported_activities() opens the GPU drivers, so it is called only if needed.
            missing = sorted(activity.name for activity in other_activities - supported_activities())
            if missing:
                warnings.warn(f"there is no {' or '.join(missing)} to profile, only the CPU", stacklevel=2)
        self.schedule = schedule
        self.on_trace_ready = on_trace_ready
        self.step_num = 0
        self.current_action = self._action_of(0)
        self._session = _C._ProfileSession(
            bool(record_shapes),
            bool(profile_memory),
            bool(with_stack),
            bool(with_flops),
            bool(acc_events),
            max_events,
        )
        self._with_stack = with_stack
        self._tracer: object = None
        self._events: EventList | None = None

    def __enter__(self) -> profile:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def start(self) -> None:
        self._session.begin_step(self.current_action.value, self.step_num if self.schedule else None)
        self._sync_with_session()

    def step(self) -> None:
        """Ends a step of the schedule, and begins the next."""
        action = self._action_of(self.step_num + 1)
        is_ready = self._session.end_step(action.value)
        self.step_num = self.step_num + 1
        self.current_action = action
        if is_ready:
            self._end_cycle()
        self.start()

    def stop(self) -> None:
        if self._session.is_started and self._session.end_step(ProfilerAction.NONE.value):
            self._end_cycle()

    def toggle_collection_dynamic(self, enable: bool, activities: Iterable[ProfilerActivity]) -> None:
        """Pauses or resumes recording. A range that is open at a pause ends there."""
        if ProfilerActivity.CPU in activities:
            self._session.collect(bool(enable))
            self._sync_with_session()

    def events(self) -> EventList:
        if self._events is None:
            self._events = _events.link_events(self._session.events(), self._session.dropped())
        return self._events

    def key_averages(
        self,
        group_by_input_shape: bool = False,
        group_by_stack_n: int = 0,
        group_by_overload_name: bool = False,
    ) -> EventList:
        rows = self._session.key_averages(
            bool(group_by_input_shape), group_by_stack_n, bool(group_by_overload_name)
        )
        return EventList(map(FunctionEvent, rows), self._session.dropped())

    def allocations(self) -> list[Allocation]:
        """Returns the allocations and releases in the order of time. It needs `profile_memory`."""
        events = self.events()
        return [
            Allocation(at, size, total, events[event])
            for at, size, total, event in self._session.allocations()
        ]

    def dropped_events(self) -> dict[str, int]:
        """Returns how many events of each kind were dropped because the profile was full."""
        return self._session.dropped_events()

    def add_metadata(self, key: str, value: str) -> None:
        """Adds a string to the top level of the trace."""
        self.add_metadata_json(key, json.dumps(value))

    def add_metadata_json(self, key: str, value: str) -> None:
        self._session.add_metadata(key, value)

    def preset_metadata_json(self, key: str, value: str) -> None:
        self.add_metadata_json(key, value)

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes the latest cycle as a trace for Perfetto. A path that ends in .gz is compressed."""
        self._session.export_trace(path)

    def export_html(self, path: str | os.PathLike[str]) -> None:
        """Writes the profile as one web page that needs no other file."""
        self._session.export_page(path)

    def export_stacks(self, path: str | os.PathLike[str], metric: str = "self_cpu_time_total") -> None:
        """Writes a line for each stack, in the format of flamegraph.pl. It needs `with_stack`."""
        if metric not in ("self_cpu_time_total", "self_device_time_total"):
            raise ValueError(f"metric must be self_cpu_time_total or self_device_time_total, not {metric!r}")
        totals: dict[str, float] = collections.defaultdict(float)
        separators = str.maketrans(" ;\t\r\n", "_____")
        for row in self.key_averages(group_by_stack_n=sys.maxsize):
            if row.stack:
                frames = (frame.translate(separators) for frame in (*reversed(row.stack), row.name))
                totals[";".join(frames)] += getattr(row, metric)
        lines = "".join(f"{stack} {round(total)}\n" for stack, total in totals.items() if total >= 0.5)
        _C._write_file_atomically(path, lines.encode(errors="backslashreplace"))

    def _action_of(self, step: int) -> ProfilerAction:
        action = self.schedule(step) if self.schedule else ProfilerAction.RECORD
        if not isinstance(action, ProfilerAction):
            raise TypeError(f"a schedule must return a taper.profiler.ProfilerAction, not {action!r}")
        return action

    def _sync_with_session(self) -> None:
        """Starts or stops the tracing of Python calls, to match whether the session is recording.

        A thread has only one profiling hook, so calls are not traced if another profiler has that hook.
        """
        if self._session.is_recording:
            self._events = None
        if self._tracer and not self._session.is_recording:
            if sys.getprofile() is self._tracer:
                sys.setprofile(None)
            self._tracer = None
        elif self._with_stack and self._session.is_recording and not self._tracer:
            if sys.getprofile() is None or isinstance(sys.getprofile(), _C._CallTracer):
                self._tracer = _C._trace_calls(os.path.dirname(__file__) + os.sep)
            else:
                warnings.warn(
                    "another profiler traces this thread, so Python's calls are left out", stacklevel=3
                )

    def _end_cycle(self) -> None:
        self._sync_with_session()
        if self.on_trace_ready:
            self.on_trace_ready(self)
