"""Sharing a data set's examples among ranks."""

from __future__ import annotations

from collections.abc import Iterator, Sized

from ... import _C

__all__ = ["DistributedSampler"]


class DistributedSampler:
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
        self.num_replicas = _C._distributed.ProcessGroup().size() if num_replicas is None else num_replicas
        self.rank = _C._distributed.ProcessGroup().rank() if rank is None else rank
        if not 0 <= self.rank < self.num_replicas:
            raise ValueError(f"the rank is {self.rank}, but must be from 0 to {self.num_replicas - 1}")
        self.dataset, self.shuffle, self.seed, self.drop_last, self.epoch = (
            dataset,
            shuffle,
            seed,
            drop_last,
            0,
        )

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return (len(self.dataset) + (0 if self.drop_last else self.num_replicas - 1)) // self.num_replicas

    def __iter__(self) -> Iterator[int]:
        options = self.num_replicas, self.rank, bool(self.shuffle), self.seed, bool(self.drop_last)
        return iter(_C._distributed.sample_indices(len(self.dataset), self.epoch, *options).tolist())

    @property
    def num_samples(self) -> int:
        return len(self)

    @property
    def total_size(self) -> int:
        return len(self) * self.num_replicas
