"""Data sets, and loaders that go through them in batches. Examples are loaded on the calling thread."""

from __future__ import annotations

import bisect
import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

from ... import _C
from ..._C import Tensor
from ..._creation import as_tensor, tensor
from ...ops import aten
from .distributed import DistributedSampler

__all__ = [
    "ConcatDataset",
    "DataLoader",
    "Dataset",
    "DistributedSampler",
    "IterableDataset",
    "Subset",
    "TensorDataset",
    "default_collate",
    "default_convert",
    "random_split",
]

_T = TypeVar("_T")


class Dataset(Generic[_T]):
    """The base of data sets. Define `__len__` and `__getitem__`, and optionally `__getitems__` for
    a batch.
    """

    def __add__(self, other: Dataset[_T]) -> ConcatDataset:
        return ConcatDataset([self, other])


def _fetch(dataset: Any, indices: Sequence[Any]) -> Any:
    """Returns the examples at `indices`, with one call of `__getitems__` if the data set has that method."""
    fetch_all = getattr(dataset, "__getitems__", None)
    return fetch_all(indices) if fetch_all else [dataset[i] for i in indices]


class IterableDataset(Dataset[_T]):
    """The base of data sets that are streams. Define `__iter__`."""


class TensorDataset(Dataset[tuple[Tensor, ...]]):
    def __init__(self, *tensors: Tensor) -> None:
        if len({len(t) for t in tensors}) != 1:
            raise ValueError(f"the shapes {[t.shape for t in tensors]} must all have the same first size")
        self.tensors = tensors

    def __len__(self) -> int:
        return len(self.tensors[0])

    def __getitem__(self, index: Any) -> tuple[Tensor, ...]:
        return tuple(t[index] for t in self.tensors)


class Subset(Dataset[Any]):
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


class ConcatDataset(Dataset[Any]):
    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = list(datasets)
        self.cumulative_sizes = list(itertools.accumulate(map(len, self.datasets)))

    def __len__(self) -> int:
        return self.cumulative_sizes[-1] if self.datasets else 0

    def __getitem__(self, index: int) -> Any:
        index = range(len(self))[index]  # Checks the bounds, and resolves a negative index.
        part = bisect.bisect_right(self.cumulative_sizes, index)
        start = self.cumulative_sizes[part - 1] if part else 0
        return self.datasets[part][index - start]


def random_split(
    dataset: Any, lengths: Sequence[float], generator: _C.Generator | None = None
) -> list[Subset]:
    """Splits a data set at random. `lengths` holds counts, or fractions that add up to 1."""
    counts = [int(n) for n in lengths]
    if math.isclose(sum(lengths), 1):
        counts = [int(share * len(dataset)) for share in lengths]
        spare = len(dataset) - sum(counts)
        counts = [count + (i < spare) for i, count in enumerate(counts)]
    if sum(counts) != len(dataset):
        raise ValueError(f"the lengths {list(lengths)} do not add up to the dataset's {len(dataset)}")
    order = aten.randperm(len(dataset), generator=generator)
    return [Subset(dataset, part.tolist()) for part in order.split(counts)]


def _same_container(original: Any, parts: Any) -> Any:
    """Puts `parts`, a dict or a list, into the type of `original` if that type accepts them.

    As in PyTorch, a plain tuple becomes a list.
    """
    if isinstance(original, tuple):
        return type(original)(*parts) if hasattr(original, "_fields") else parts
    with contextlib.suppress(TypeError):
        return type(original)(parts)
    return parts


def default_convert(data: Any) -> Any:
    """Makes a tensor of each array of numbers in one example."""
    if hasattr(data, "dtype"):
        holds_objects_or_strings = getattr(data.dtype, "kind", "f") in "OSU"
        return data if holds_objects_or_strings else as_tensor(data)
    if isinstance(data, Mapping):
        return _same_container(data, {key: default_convert(value) for key, value in data.items()})
    if isinstance(data, Sequence) and not isinstance(data, (str, bytes)):
        return _same_container(data, [default_convert(item) for item in data])
    return data


def default_collate(batch: Sequence[Any]) -> Any:
    """Stacks the tensors, arrays and numbers that stand at the same place in each example."""
    first = batch[0]
    if isinstance(first, (str, bytes)):
        return batch
    if hasattr(first, "dtype"):
        return aten.stack([as_tensor(item) for item in batch])
    if isinstance(first, (int, float)):
        return tensor(list(batch), _C.dtype.float64 if isinstance(first, float) else None)
    if isinstance(first, Mapping):
        return _same_container(first, {key: default_collate([item[key] for item in batch]) for key in first})
    if not isinstance(first, Sequence):
        raise TypeError(f"examples that hold a {type(first).__name__} need a collate_fn")
    return _same_container(first, [default_collate(column) for column in zip(*batch, strict=True)])


def _select_rows(tensors: Iterable[Tensor], indices: Tensor) -> list[Tensor]:
    return [t.index_select(0, indices.to(t.device)) for t in tensors]


class DataLoader(Generic[_T]):
    """Iterates over a data set in batches, on the calling thread.

    `num_workers`, `pin_memory` and `persistent_workers` are accepted and ignored.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = False,
        sampler: Any = None,
        batch_sampler: Any = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        *,
        generator: _C.Generator | None = None,
        persistent_workers: bool = False,
    ) -> None:
        if shuffle and (
            sampler is not None or batch_sampler is not None or isinstance(dataset, IterableDataset)
        ):
            raise ValueError("a sampler or an IterableDataset gives the order, so it cannot be shuffled")
        if batch_sampler is not None and (batch_size != 1 or sampler is not None or drop_last):
            raise ValueError(
                "a batch_sampler gives the batches, so it excludes batch_size, sampler and drop_last"
            )
        if isinstance(dataset, IterableDataset) and (sampler is not None or batch_sampler is not None):
            raise ValueError("an IterableDataset gives its own order, so it cannot have a sampler")
        if batch_size is not None and batch_size < 1:
            raise ValueError(f"the batch size must be positive, not {batch_size}")
        self.dataset = dataset
        self.batch_size = batch_size
        self.shuffle = bool(shuffle)
        self.drop_last = drop_last
        self.sampler = sampler
        self.batch_sampler = batch_sampler
        self.generator = generator
        self.collate_fn = collate_fn or (default_collate if batch_size else default_convert)

    def __len__(self) -> int:
        if self.batch_sampler is not None:
            return len(self.batch_sampler)
        count = len(self.dataset if self.sampler is None else self.sampler)
        size = self.batch_size or 1
        return count // size if self.drop_last else -(-count // size)

    def _chunks(self, items: Iterable[Any]) -> Iterator[list[Any]]:
        """Groups items into lists of the batch size."""
        rest = iter(items)
        size = self.batch_size or 1
        while True:
            chunk = list(itertools.islice(rest, size))
            if not chunk or (self.drop_last and len(chunk) < size):
                return
            yield chunk

    def __iter__(self) -> Iterator[Any]:
        dataset = self.dataset
        index_batches = self.batch_sampler  # It stays None for a data set that gives its own order.
        if index_batches is None and self.sampler is not None:
            index_batches = self._chunks(self.sampler)
        elif index_batches is None and not isinstance(dataset, IterableDataset):
            parts = _C._batch_indices(
                len(dataset), self.batch_size or 1, self.shuffle, self.drop_last, self.generator
            )
            if type(dataset) is TensorDataset and self.collate_fn is default_collate:
                # One index_select for each tensor is much faster than stacking single examples.
                return (_select_rows(dataset.tensors, part) for part in parts)
            index_batches = (part.tolist() for part in parts)

        if index_batches is None:
            items = dataset if self.batch_size is None else self._chunks(dataset)
        elif self.batch_size is None:
            items = (dataset[i] for (i,) in index_batches)
        else:
            items = (_fetch(dataset, indices) for indices in index_batches)
        return map(self.collate_fn, items)
