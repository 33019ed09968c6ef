"""Counts the floating-point operations of matmuls, convolutions and attention."""

from __future__ import annotations

from .. import _C


class FlopCounterMode:
    """Counts what this thread runs inside a `with` block, forward or backward, on data or on meta tensors."""

    def __init__(self, *, display: bool = True) -> None:
        self._display = display
        self._counts: dict[str, int] = {}

    def __enter__(self) -> FlopCounterMode:
        _C._start_counting()
        return self

    def __exit__(self, *exception: object) -> None:
        self._counts = {name: round(flops) for name, flops in _C._stop_counting().items()}
        if self._display:
            print(self.get_table())

    def get_total_flops(self) -> int:
        return sum(self._counts.values())

    def get_flop_counts(self) -> dict[str, dict[str, int]]:
        """Returns the count of each operator by its name, under the key "Global"."""
        return {"Global": dict(self._counts)}

    def get_table(self) -> str:
        rows = [*sorted(self._counts.items(), key=lambda row: -row[1]), ("total", self.get_total_flops())]
        width = max(len(name) for name, _ in rows)
        return "\n".join(f"{name:<{width}} {flops:>20,}" for name, flops in rows)
