"""`taper.profiler`, with the arguments of PyTorch's older `autograd.profiler`."""

from __future__ import annotations

from typing import Any

from .. import profiler as _profiler
from ..profiler import EventList, ProfilerActivity, record_function

__all__ = ["profile", "record_function"]


class profile(_profiler.profile):
    """Takes the other keywords of `taper.profiler.profile`. Printing it prints the table of its events."""

    def __init__(
        self, enabled: bool = True, *, use_cuda: bool = False, use_device: str | None = None, **options: Any
    ) -> None:
        activities = [ProfilerActivity.CPU]
        if use_cuda or use_device not in (None, "cpu"):
            activities.append(ProfilerActivity.CUDA)
        super().__init__(activities=activities, **options)
        self.enabled = enabled

    def __enter__(self) -> Any:
        return super().__enter__() if self.enabled else None

    def __exit__(self, *exception: object) -> None:
        if self.enabled:
            super().__exit__(*exception)

    @property
    def function_events(self) -> EventList:
        return self.events()

    @property
    def self_cpu_time_total(self) -> float:
        return self.events().self_cpu_time_total

    def table(self, *args: Any, **kwargs: Any) -> str:
        return self.events().table(*args, **kwargs)

    def total_average(self) -> Any:
        return self.events().total_average()

    def __str__(self) -> str:
        return str(self.events())
