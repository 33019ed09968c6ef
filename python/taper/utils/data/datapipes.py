"""Data sets that are built by chaining steps, as in `pipe.shuffle().map(decode).batch(8)`."""

from __future__ import annotations

import functools
import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from ._utils.collate import default_collate
from ._utils.worker import get_worker_info
from .dataset import ConcatDataset, Dataset, IterableDataset, StackDataset, Subset
from .sampler import _batch_count, _check_count, _draw_seed, _in_batches

__all__ = ["IterDataPipe", "MapDataPipe", "functional_datapipe"]

_T = TypeVar("_T")


class IterDataPipe(IterableDataset[_T]):
    """A stream that a subclass gives in `__iter__`.

    `map`, `collate`, `filter`, `batch`, `unbatch`, `concat` and `zip` each return a further stream.
    """

    def map(self, fn: Callable[[Any], Any]) -> IterDataPipe[Any]:
        return _Step(functools.partial(map, fn), [self], _only)

    def collate(self, collate_fn: Callable[[Any], Any] = default_collate) -> IterDataPipe[Any]:
        return self.map(collate_fn)

    def filter(self, filter_fn: Callable[[Any], object]) -> IterDataPipe[_T]:
        return _Step(functools.partial(filter, filter_fn), [self])

    def batch(self, batch_size: int, drop_last: bool = False) -> IterDataPipe[list[_T]]:
        _check_count("batch_size", batch_size)
        options: dict[str, Any] = {"size": batch_size, "drop_last": drop_last}
        length = functools.partial(_batch_count, **options)
        return _Step(functools.partial(_in_batches, **options), [self], length)

    def unbatch(self) -> IterDataPipe[Any]:
        return _Step(itertools.chain.from_iterable, [self])

    def concat(self, *datapipes: IterDataPipe[Any]) -> IterDataPipe[Any]:
        return _Step(itertools.chain, [self, *datapipes], _total)

    def zip(self, *datapipes: IterDataPipe[Any]) -> IterDataPipe[tuple[Any, ...]]:
        return _Step(zip, [self, *datapipes], _shortest)

    def shuffle(self, *, buffer_size: int = 10000) -> IterDataPipe[_T]:
        """Shuffles within a buffer. All workers of a loader get the same order, so shard after this step."""
        _check_count("buffer_size", buffer_size)
        return _Step(_Shuffle(buffer_size), [self], _only)

    def sharding_filter(self) -> IterDataPipe[_T]:
        """In a loader's worker, keeps only that worker's share of the items."""
        return _Step(_own_share, [self])

    def _set_shuffle(self, shuffle: bool) -> None:
        """Turns the shuffling steps that lead to this one on or off, as a loader's `shuffle` asks."""
        for member in vars(self).values():
            for part in member if isinstance(member, (list, tuple)) else [member]:
                if isinstance(part, IterDataPipe):
                    part._set_shuffle(shuffle)
                elif isinstance(part, _Shuffle):
                    part.is_enabled = shuffle


def _only(length: int) -> int:
    return length


def _total(*lengths: int) -> int:
    return sum(lengths)


def _shortest(*lengths: int) -> int:
    return min(lengths)


def _own_share(items: Iterator[_T]) -> Iterator[_T]:
    worker = get_worker_info()
    return items if worker is None else itertools.islice(items, worker.id, None, worker.num_workers)


class _Step(IterDataPipe[Any]):
    """Applies a function to its sources' iterators. `length` derives its length from theirs."""

    def __init__(
        self,
        function: Callable[..., Iterable[Any]],
        sources: Sequence[Any],
        length: Callable[..., int] | None = None,
    ) -> None:
        self._function = function
        self._sources = sources
        self._length = length

    def __iter__(self) -> Iterator[Any]:
        return iter(self._function(*map(iter, self._sources)))

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("the length of this data pipe is not known before it is read")
        return self._length(*map(len, self._sources))


class _Shuffle:
    def __init__(self, buffer_size: int) -> None:
        self.is_enabled = True
        self._buffer_size = buffer_size
        self._passes = 0

    def __call__(self, items: Iterator[_T]) -> Iterator[_T]:
        if not self.is_enabled:
            yield from items
            return
        worker = get_worker_info()
        self._passes += 1
        draws = random.Random(f"{worker.seed - worker.id} {self._passes}" if worker else _draw_seed(None))
        buffer = list(itertools.islice(items, self._buffer_size))
        for item in items:
            place = draws.randrange(len(buffer))
            yield buffer[place]
            buffer[place] = item
        draws.shuffle(buffer)
        yield from buffer


class MapDataPipe(Dataset[_T]):
    """A data set that a subclass gives in `__len__` and `__getitem__`.

    `map`, `batch`, `concat` and `zip` each return a further data set.
    """

    def map(self, fn: Callable[[Any], Any]) -> MapDataPipe[Any]:
        return _Mapped(self, fn)

    def batch(self, batch_size: int, drop_last: bool = False) -> MapDataPipe[list[_T]]:
        _check_count("batch_size", batch_size)
        return _Batched(self, batch_size, drop_last)

    def concat(self, *datapipes: MapDataPipe[Any]) -> MapDataPipe[Any]:
        return _Mapped(ConcatDataset([self, *datapipes]))

    def zip(self, *datapipes: MapDataPipe[Any]) -> MapDataPipe[tuple[Any, ...]]:
        parts: list[Any] = [self, *datapipes]
        return _Mapped(StackDataset(*(Subset(part, range(min(map(len, parts)))) for part in parts)))

    def shuffle(self) -> IterDataPipe[_T]:
        """Returns a stream of all the examples, in a new order on each pass."""
        whole: Any = self
        indices = _Step(_Shuffle(max(1, len(whole))), [range(len(whole))], _only)
        return indices.map(self.__getitem__)


class _Mapped(MapDataPipe[Any]):
    def __init__(self, source: Any, function: Callable[[Any], Any] | None = None) -> None:
        self._source = source
        self._function = function

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, index: Any) -> Any:
        example = self._source[index]
        return example if self._function is None else self._function(example)


class _Batched(MapDataPipe[Any]):
    def __init__(self, source: Any, size: int, drop_last: bool) -> None:
        self._source = source
        self._size = size
        self._drop_last = drop_last

    def __len__(self) -> int:
        return _batch_count(len(self._source), self._size, self._drop_last)

    def __getitem__(self, index: int) -> list[Any]:
        start = range(len(self))[index] * self._size
        return [self._source[i] for i in range(start, min(start + self._size, len(self._source)))]


def functional_datapipe(name: str) -> Callable[[type], type]:
    """Decorates a data pipe's class, whose first argument is its source, and makes it a method."""

    def register(kind: type) -> type:
        base = IterDataPipe if issubclass(kind, IterDataPipe) else MapDataPipe
        if not issubclass(kind, base):
            raise TypeError(f"{kind.__name__} is neither an IterDataPipe nor a MapDataPipe")
        if hasattr(base, name):
            raise ValueError(f"{base.__name__} already has a method {name!r}")
        make: Any = kind
        setattr(base, name, lambda self, *args, **kwargs: make(self, *args, **kwargs))
        return kind

    return register
