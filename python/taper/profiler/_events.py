"""The events of a profile, with the attributes that PyTorch gives them. Times are in microseconds."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from typing import NamedTuple

from .. import _C


class DeviceType(enum.Enum):
    CPU = 0
    CUDA = 1


class Interval(NamedTuple):
    """The start and the end of an event, in microseconds."""

    start: float
    end: float

    def elapsed_us(self) -> float:
        return self.end - self.start


class Origin(NamedTuple):
    """A node of an exported model, and the share of an event's time that it bears."""

    op: str
    module: str
    source: str
    share: float


class Allocation(NamedTuple):
    """An allocation, or with negative `bytes` a release.

    `total` is the bytes that are alive afterwards, of those allocated during the profile. `event` is the
    innermost event at the time.
    """

    time: float
    bytes: int
    total: int
    event: FunctionEvent


class FunctionEvent(_C._Event):
    """One event of a profile, or one row of `key_averages()`. Times are in microseconds.

    For backward work, `forward` is the event whose gradient it computes.
    """

    id = -1
    cpu_parent: FunctionEvent | None = None
    forward: FunctionEvent | None = None

    def __init__(self, event: _C._Event) -> None:
        super().__init__(event)
        self.cpu_children: list[FunctionEvent] = []

    @property
    def key(self) -> str:
        return self.name

    @property
    def origins(self) -> list[Origin]:
        return [Origin(*origin) for origin in self._origins()]

    @property
    def time_range(self) -> Interval:
        return Interval(self._start, self._start + self.cpu_time_total + self.self_device_time_total)

    @property
    def cpu_time(self) -> float:
        return self.cpu_time_total / max(self.count, 1)

    @property
    def device_time(self) -> float:
        return self.device_time_total / max(self.count, 1)

    @property
    def device_type(self) -> DeviceType:
        return DeviceType.CUDA if self.kind == "device" else DeviceType.CPU

    @property
    def is_user_annotation(self) -> bool:
        return self.kind == "range"

    @property
    def is_python_function(self) -> bool:
        return self.kind == "python"

    @property
    def share_of_limit(self) -> float | None:
        """The shortest time in which this machine could do the work, divided by the time that the
        work took.
        """
        return self.least_time / self.counted_time if self.least_time > 0 else None

    def __repr__(self) -> str:
        return (
            f"<FunctionEvent {self.name!r} kind={self.kind} count={self.count} "
            f"cpu_time_total={self.cpu_time_total:.3f}us "
            f"self_cpu_time_total={self.self_cpu_time_total:.3f}us>"
        )


def _width_limit(width: int | None) -> int:
    """C++ takes -1 for a column of unlimited width."""
    return -1 if width is None else width


class EventList(list[FunctionEvent]):
    """A list of events, or of the rows that `key_averages()` made from them."""

    def __init__(self, events: Iterable[FunctionEvent] = (), dropped: str = "") -> None:
        super().__init__(events)
        self.dropped = dropped  # A sentence about the events that were dropped, or "" if none were.

    def __str__(self) -> str:
        return self.table()

    @property
    def self_cpu_time_total(self) -> float:
        return sum(event.self_cpu_time_total for event in self)

    def key_averages(
        self,
        group_by_input_shapes: bool = False,
        group_by_stack_n: int = 0,
        group_by_overload_name: bool = False,
    ) -> EventList:
        rows = _C._key_averages(
            self, bool(group_by_input_shapes), group_by_stack_n, bool(group_by_overload_name)
        )
        return EventList(map(FunctionEvent, rows), self.dropped)

    def total_average(self) -> FunctionEvent:
        return FunctionEvent(_C._total_average(self))

    def table(
        self,
        sort_by: str | None = None,
        row_limit: int = 100,
        max_src_column_width: int | None = 75,
        max_name_column_width: int | None = 55,
        max_shapes_column_width: int | None = 80,
        header: str | None = None,
        top_level_events_only: bool = False,
        time_unit: str | None = None,
    ) -> str:
        """Formats the list as a table. `sort_by` names an attribute, such as "self_cpu_time_total"."""
        source = _width_limit(max_src_column_width)
        name = _width_limit(max_name_column_width)
        shapes = _width_limit(max_shapes_column_width)
        top_level = bool(top_level_events_only)
        return _C._table(
            self,
            self.dropped,
            sort_by or "",
            row_limit,
            source,
            name,
            shapes,
            header or "",
            top_level,
            time_unit or "",
        )


def link_events(events: Iterable[_C._Event], dropped: str) -> EventList:
    """Wraps a profile's events, and links each to its parent, its children and its forward event."""
    linked = EventList(map(FunctionEvent, events), dropped)
    for index, event in enumerate(linked):
        event.id = index
        if event._parent >= 0:
            event.cpu_parent = linked[event._parent]
            event.cpu_parent.cpu_children.append(event)
        if event._forward >= 0:
            event.forward = linked[event._forward]
    return linked
