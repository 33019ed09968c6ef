"""Samplers, which give the order in which a loader reads a data set."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Iterator, Sequence, Sized
from typing import Any, Generic, TypeVar

from ... import _C
from ..._creation import as_tensor
from ...ops import aten

__all__ = [
    "BatchSampler",
    "RandomSampler",
    "Sampler",
    "SequentialSampler",
    "SubsetRandomSampler",
    "WeightedRandomSampler",
]

_T = TypeVar("_T")


def _permutation(count: int, generator: _C.Generator | None) -> list[int]:
    return aten.randperm(count, generator=generator, device="cpu").tolist()


def _draw_seed(generator: _C.Generator | None) -> int:
    return aten.randint(0, 2**62, (), generator=generator, device="cpu").item()


def _check_count(name: str, value: Any) -> None:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < 1:
        raise ValueError(f"{name} must be a positive integer, not {value!r}")


def _in_batches(items: Iterator[_T], size: int, drop_last: bool) -> Iterator[list[_T]]:
    while batch := list(itertools.islice(items, size)):
        is_full = len(batch) == size
        if is_full or not drop_last:
            yield batch
        if not is_full:
            return


def _batch_count(count: int, size: int, drop_last: bool) -> int:
    return count // size if drop_last else -(-count // size)


class Sampler(Generic[_T]):
    """The base of samplers. Define `__iter__`, which yields indices, and optionally `__len__`."""

    def __init__(self, data_source: object = None) -> None:
        """Takes a data set, and does not keep it, because subclasses commonly pass theirs on."""

    def __iter__(self) -> Iterator[_T]:
        raise NotImplementedError(f"{type(self).__name__} has no __iter__")


class SequentialSampler(Sampler[int]):
    def __init__(self, data_source: Sized) -> None:
        self.data_source = data_source

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self.data_source)))

    def __len__(self) -> int:
        return len(self.data_source)


class RandomSampler(Sampler[int]):
    """Yields `num_samples` random indices. Without replacement, each round uses every index once."""

    def __init__(
        self,
        data_source: Sized,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: _C.Generator | None = None,
    ) -> None:
        if not isinstance(replacement, bool):
            raise TypeError(f"replacement must be True or False, not {replacement!r}")
        self.data_source = data_source
        self.replacement = replacement
        self.generator = generator
        self._num_samples = num_samples
        if len(data_source) == 0:
            raise ValueError("the data set is empty, so no samples can be drawn from it")
        _check_count("num_samples", self.num_samples)

    @property
    def num_samples(self) -> int:
        return len(self.data_source) if self._num_samples is None else self._num_samples

    def __len__(self) -> int:
        return self.num_samples

    def __iter__(self) -> Iterator[int]:
        count = len(self.data_source)
        if not self.replacement and self.num_samples <= count:
            return itertools.islice(_permutation(count, self.generator), self.num_samples)
        # The samples may be too many to draw at once. With a generator of their own, they do not depend on
        # how far a loader reads ahead, or on what else is drawn meanwhile.
        rounds = self._rounds(count, _C.Generator().manual_seed(_draw_seed(self.generator)))
        return itertools.islice(itertools.chain.from_iterable(rounds), self.num_samples)

    def _rounds(self, count: int, generator: _C.Generator) -> Iterator[list[int]]:
        while count:
            if self.replacement:
                yield aten.randint(0, count, (1024,), generator=generator, device="cpu").tolist()
            else:
                yield _permutation(count, generator)


class SubsetRandomSampler(Sampler[int]):
    def __init__(self, indices: Sequence[int], generator: _C.Generator | None = None) -> None:
        self.indices = indices
        self.generator = generator

    def __iter__(self) -> Iterator[int]:
        return (self.indices[i] for i in _permutation(len(self.indices), self.generator))

    def __len__(self) -> int:
        return len(self.indices)


class WeightedRandomSampler(Sampler[int]):
    """Yields `num_samples` indices, each with a probability in proportion to its weight."""

    def __init__(
        self,
        weights: Sequence[float],
        num_samples: int,
        replacement: bool = True,
        generator: _C.Generator | None = None,
    ) -> None:
        _check_count("num_samples", num_samples)
        if not isinstance(replacement, bool):
            raise ValueError(f"replacement must be True or False, not {replacement!r}")
        self.weights = as_tensor(weights, _C.dtype.float64, "cpu")
        if self.weights.ndim != 1:
            raise ValueError(f"the weights must be a vector, not of shape {tuple(self.weights.shape)}")
        self.num_samples = num_samples
        self.replacement = replacement
        self.generator = generator

    def __iter__(self) -> Iterator[int]:
        drawn = aten.multinomial(self.weights, self.num_samples, self.replacement, generator=self.generator)
        return iter(drawn.tolist())

    def __len__(self) -> int:
        return self.num_samples


class BatchSampler(Sampler[list[int]]):
    """Groups another sampler's indices into lists."""

    def __init__(self, sampler: Any, batch_size: int, drop_last: bool) -> None:
        _check_count("batch_size", batch_size)
        if not isinstance(drop_last, bool):
            raise ValueError(f"drop_last must be True or False, not {drop_last!r}")
        self.sampler = sampler
        self.batch_size = batch_size
        self.drop_last = drop_last

    def __iter__(self) -> Iterator[list[int]]:
        return _in_batches(iter(self.sampler), self.batch_size, self.drop_last)

    def __len__(self) -> int:
        return _batch_count(len(self.sampler), self.batch_size, self.drop_last)
