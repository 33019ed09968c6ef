"""Divides a data set's examples among the ranks of a job."""

from __future__ import annotations

from collections.abc import Iterator, Sized
from typing import Any, TypeVar

from ..._optional import distributed as _core
from .sampler import Sampler

__all__ = ["DistributedSampler"]

_T = TypeVar("_T")


class DistributedSampler(Sampler[_T]):
    """Yields this rank's share of each epoch. Call `set_epoch` before each, or all epochs have one order.

    Each rank gets `num_samples` of `total_size` examples. To make the count even, the first examples are
    repeated, or with `drop_last` the last are left out.
    """

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        self.num_replicas = _core.ProcessGroup().size() if num_replicas is None else num_replicas
        self.rank = _core.ProcessGroup().rank() if rank is None else rank
        if not 0 <= self.rank < self.num_replicas:
            raise ValueError(f"the rank is {self.rank}, but must be from 0 to {self.num_replicas - 1}")
        self.dataset = dataset
        self.shuffle = shuffle
        self.seed = seed
        self.drop_last = drop_last
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        padding = 0 if self.drop_last else self.num_replicas - 1
        return (len(self.dataset) + padding) // self.num_replicas

    def __iter__(self) -> Iterator[Any]:
        indices = _core.sample_indices(
            len(self.dataset),
            self.epoch,
            self.num_replicas,
            self.rank,
            bool(self.shuffle),
            self.seed,
            bool(self.drop_last),
        )
        return iter(indices.tolist())

    @property
    def num_samples(self) -> int:
        return len(self)

    @property
    def total_size(self) -> int:
        return len(self) * self.num_replicas
