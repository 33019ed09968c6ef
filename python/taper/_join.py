"""Training on ranks that have unequal amounts of data.

The public names are in `distributed.algorithms`. They are defined here so that `nn` need not import
`distributed`.
"""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import Any

from ._creation import tensor


class JoinHook:
    """What a rank does for one `Joinable` once it has run out of data."""

    # False if the latest `main_hook` met a call without a reduction, as under `no_sync`. No optimizer steps
    # after such a call, so the later hooks are skipped.
    _ends_step = True

    def main_hook(self) -> None:
        """Runs once for each step of the other ranks, and takes part in that step's collectives."""

    def post_hook(self, is_last_joiner: bool) -> None:
        """Runs when all ranks have finished. `is_last_joiner` says whether none finished after this one."""

    def _enter(self) -> None:
        """Runs when the block starts."""

    def _leave(self) -> None:
        """Runs when the block ends, even by an error."""


class Joinable(abc.ABC):
    """An object that runs collectives in each step. It must call `Join.notify_join_context` before them."""

    _join: Join | None = None  # The block that this object is the first member of.

    @abc.abstractmethod
    def join_hook(self, **kwargs: Any) -> JoinHook:
        """Returns the object's hook, given the keyword arguments of `Join`."""

    @property
    @abc.abstractmethod
    def join_device(self) -> Any:
        """The device of the tensor in which the ranks count each other."""

    @property
    @abc.abstractmethod
    def join_process_group(self) -> Any:
        """The group of the object's collectives."""


class Join:
    """A block in which the ranks may run unequally many steps.

    At the block's end, a rank goes on taking part in the collectives of `joinables`, in their order, until
    all ranks have come that far. With `throw_on_early_termination`, every rank instead raises a
    `RuntimeError` when the first runs out of data.
    """

    def __init__(
        self,
        joinables: Sequence[Joinable],
        enable: bool = True,
        throw_on_early_termination: bool = False,
        **kwargs: Any,
    ) -> None:
        if not joinables:
            raise ValueError("a join needs at least one model or optimizer")
        self._first = joinables[0]
        self._group = self._first.join_process_group
        if any(each.join_process_group.name() != self._group.name() for each in joinables):
            raise ValueError("all members of a join must have the same process group")
        self._hooks = [each.join_hook(**kwargs) for each in joinables] if enable else []
        self._throws = throw_on_early_termination

    def __enter__(self) -> None:
        for hook in self._hooks:
            hook._enter()
        if self._hooks:
            self._first._join = self

    def __exit__(self, error_type: Any, error: Any, traceback: Any) -> None:
        self._first._join = None
        try:
            if self._hooks and error_type is None:
                self._shadow_the_others()
        finally:
            for hook in self._hooks:
                hook._leave()

    def _shadow_the_others(self) -> None:
        is_last = True
        while self._count_ranks_with_data(has_data=False):
            is_last = False
            for hook in self._hooks:
                hook.main_hook()
                if not hook._ends_step:
                    break
        for hook in self._hooks:
            hook.post_hook(is_last)

    def _count_ranks_with_data(self, has_data: bool) -> int:
        from .distributed import all_reduce

        total = tensor([int(has_data)], device=self._first.join_device)
        all_reduce(total, group=self._group)
        count, size = int(total), self._group.size()
        if self._throws and 0 < count < size:
            raise RuntimeError(f"{size - count} of the {size} ranks ran out of data before the others")
        return count

    @staticmethod
    def notify_join_context(joinable: Joinable) -> None:
        """Tells the other ranks that this one has data for another step. Outside a join it does nothing."""
        if joinable._join is not None:
            joinable._join._count_ranks_with_data(has_data=True)
