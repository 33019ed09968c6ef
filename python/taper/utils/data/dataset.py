"""The bases of data sets, and the data sets that are made of tensors or of other data sets."""

from __future__ import annotations

import bisect
import itertools
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from ... import _C
from ..._C import Tensor
from .sampler import _permutation

__all__ = [
    "ChainDataset",
    "ConcatDataset",
    "Dataset",
    "IterableDataset",
    "StackDataset",
    "Subset",
    "TensorDataset",
    "random_split",
]

_T = TypeVar("_T")


class Dataset(Generic[_T]):
    """The base of data sets. Define `__len__` and `__getitem__`, and optionally `__getitems__` for
    a batch.
    """

    def __getitem__(self, index: Any) -> _T:
        raise NotImplementedError(f"{type(self).__name__} has no __getitem__")

    def __add__(self, other: Dataset[_T]) -> Dataset[_T]:
        return ConcatDataset([self, other])


def _fetch(dataset: Any, indices: Sequence[Any]) -> Any:
    """Returns the examples at `indices`, with one call of `__getitems__` if the data set has that method."""
    fetch_all = getattr(dataset, "__getitems__", None)
    return fetch_all(indices) if fetch_all else [dataset[i] for i in indices]


class IterableDataset(Dataset[_T], Iterable[_T]):
    """The base of data sets that are streams. Define `__iter__`.

    Each worker of a loader iterates over its own copy, so divide the stream with `get_worker_info()`.
    """

    def __add__(self, other: Dataset[_T]) -> Dataset[_T]:
        return ChainDataset([self, other])


class TensorDataset(Dataset[tuple[Tensor, ...]]):
    def __init__(self, *tensors: Tensor) -> None:
        if len({len(t) for t in tensors}) != 1:
            raise ValueError(f"the shapes {[t.shape for t in tensors]} must all have the same first size")
        self.tensors = tensors

    def __len__(self) -> int:
        return len(self.tensors[0])

    def __getitem__(self, index: Any) -> tuple[Tensor, ...]:
        return tuple(t[index] for t in self.tensors)


class StackDataset(Dataset[_T]):
    """Pairs up data sets of one length. An example is a tuple, or a dict if they are given by name."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if bool(args) == bool(kwargs):
            raise ValueError("give one or more data sets, either all by position or all by name")
        self.datasets: Any = args or kwargs
        lengths = [len(part) for part in self._parts()]
        if len(set(lengths)) > 1:
            raise ValueError(f"the data sets must have one length, not {lengths}")
        self._length = lengths[0]

    def _parts(self) -> Iterable[Any]:
        return self.datasets.values() if isinstance(self.datasets, dict) else self.datasets

    def _example(self, fields: Iterable[Any]) -> Any:
        return dict(zip(self.datasets, fields)) if isinstance(self.datasets, dict) else tuple(fields)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        return self._example([part[index] for part in self._parts()])

    def __getitems__(self, indices: Sequence[Any]) -> list[Any]:
        if type(self).__getitem__ is not StackDataset.__getitem__:
            return [self[i] for i in indices]
        columns = [_fetch(part, indices) for part in self._parts()]
        for column in columns:
            if len(column) != len(indices):
                raise ValueError(f"__getitems__ returned {len(column)} examples for {len(indices)} indices")
        return [self._example(fields) for fields in zip(*columns)]


class Subset(Dataset[_T]):
    def __init__(self, dataset: Any, indices: Sequence[int]) -> None:
        self.dataset = dataset
        self.indices = indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, list):
            return self.dataset[[self.indices[i] for i in index]]
        return self.dataset[self.indices[index]]

    def __getitems__(self, indices: Sequence[int]) -> Any:
        if type(self).__getitem__ is not Subset.__getitem__:
            return [self[i] for i in indices]
        return _fetch(self.dataset, [self.indices[i] for i in indices])


class ConcatDataset(Dataset[_T]):
    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = list(datasets)
        if any(isinstance(part, IterableDataset) for part in self.datasets):
            raise TypeError("an IterableDataset has no indices. Join such data sets with ChainDataset")
        self.cumulative_sizes = self.cumsum(self.datasets)

    @staticmethod
    def cumsum(sequence: Iterable[Any]) -> list[int]:
        return list(itertools.accumulate(map(len, sequence)))

    def __len__(self) -> int:
        return self.cumulative_sizes[-1] if self.datasets else 0

    def __getitem__(self, index: int) -> Any:
        index = range(len(self))[index]  # Checks the bounds, and resolves a negative index.
        part = bisect.bisect_right(self.cumulative_sizes, index)
        start = self.cumulative_sizes[part - 1] if part else 0
        return self.datasets[part][index - start]


class ChainDataset(IterableDataset[Any]):
    """Goes through several streams, one after another."""

    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = datasets

    def _streams(self) -> Iterator[Any]:
        for part in self.datasets:
            if not isinstance(part, IterableDataset):
                raise TypeError(f"a {type(part).__name__} is not an IterableDataset. Use ConcatDataset")
            yield part

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(self._streams())

    def __len__(self) -> int:
        return sum(map(len, self._streams()))


def _counts_of_fractions(fractions: Sequence[float], total: int) -> list[int]:
    """Rounds each share down, and hands out the rest one at a time from the first."""
    counts = [int(share * total) for share in fractions]
    for i in range(total - sum(counts)):
        counts[i % len(counts)] += 1
    if 0 in counts:
        warnings.warn(f"part {counts.index(0)} of the split has no examples", stacklevel=3)
    return counts


def random_split(
    dataset: Any, lengths: Sequence[float], generator: _C.Generator | None = None
) -> list[Subset[Any]]:
    """Splits a data set at random. `lengths` holds counts, or fractions that add up to 1."""
    if any(length < 0 for length in lengths):
        raise ValueError(f"the lengths {list(lengths)} must not be negative")
    if math.isclose(sum(lengths), 1):
        counts = _counts_of_fractions(lengths, len(dataset))
    else:
        counts = [int(length) for length in lengths]
    if sum(counts) != len(dataset):
        raise ValueError(f"the lengths {list(lengths)} do not add up to the dataset's {len(dataset)}")
    order = _permutation(len(dataset), generator)
    ends = itertools.accumulate(counts)
    return [Subset(dataset, order[end - count : end]) for count, end in zip(counts, ends)]
