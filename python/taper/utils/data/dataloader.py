"""`DataLoader`, and the iterators that it makes for each pass over a data set."""

from __future__ import annotations

import itertools
import os
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from ... import _C
from ._utils.collate import default_collate, default_convert
from ._utils.fetch import EndOfStream, Fetcher
from ._utils.worker import Signal, get_worker_info
from .datapipes import IterDataPipe
from .dataset import IterableDataset
from .sampler import BatchSampler, RandomSampler, SequentialSampler, _batch_count, _check_count, _draw_seed

if TYPE_CHECKING:
    from ._utils.pool import Worker

__all__ = ["DataLoader", "default_collate", "default_convert", "get_worker_info"]

_T = TypeVar("_T")
# The batch sampler was made from these, so assigning to one would have no effect.
_FIXED = ("batch_sampler", "batch_size", "dataset", "drop_last", "persistent_workers", "sampler")


def _check_order(dataset: Any, shuffle: bool | None, sampler: Any, batch_sampler: Any) -> None:
    has_sampler = sampler is not None or batch_sampler is not None
    if shuffle and (has_sampler or isinstance(dataset, IterableDataset)):
        raise ValueError("a sampler or an IterableDataset gives the order, so it cannot be shuffled")
    if isinstance(dataset, IterableDataset) and has_sampler:
        raise ValueError("an IterableDataset gives its own order, so it cannot have a sampler")


def _check_workers(num_workers: int, timeout: float, **options_of_workers: bool) -> None:
    for name, value in (("num_workers", num_workers), ("timeout", timeout)):
        if value < 0:
            raise ValueError(f"{name} must not be negative, but is {value}")
    for name, is_given in options_of_workers.items():
        if is_given and num_workers == 0:
            raise ValueError(f"{name} is for worker processes. Leave it out, or set num_workers above 0")


def _context_of(given: Any) -> Any:
    if given is None:
        return None
    import multiprocessing

    context = multiprocessing.get_context(given) if isinstance(given, str) else given
    if not isinstance(context, multiprocessing.context.BaseContext):
        raise TypeError(f"multiprocessing_context must be a context or a start method's name, not {given!r}")
    return context


class _StreamKeys:
    """Stands in for the sampler of an IterableDataset, which is asked for batches until it has no more."""

    def __init__(self, dataset: Any, batch_size: int, drop_last: bool) -> None:
        self._dataset = dataset
        self._batch_size = batch_size
        self._drop_last = drop_last

    def __iter__(self) -> Iterator[None]:
        return itertools.repeat(None)

    def __len__(self) -> int:
        return _batch_count(len(self._dataset), self._batch_size, self._drop_last)


class DataLoader(Generic[_T]):
    """Iterates over a data set in batches, which `num_workers` processes prepare ahead.

    `pin_memory` has no effect, because Taper has no pinned memory.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Any = None,
        batch_sampler: Any = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], object] | None = None,
        multiprocessing_context: Any = None,
        generator: _C.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
    ) -> None:
        if isinstance(dataset, IterDataPipe) and shuffle is not None:
            dataset._set_shuffle(shuffle)
            shuffle = None
        _check_order(dataset, shuffle, sampler, batch_sampler)
        _check_workers(
            num_workers,
            timeout,
            prefetch_factor=prefetch_factor is not None,
            persistent_workers=persistent_workers,
            multiprocessing_context=multiprocessing_context is not None,
        )
        if prefetch_factor is not None:
            _check_count("prefetch_factor", prefetch_factor)
        if batch_sampler is not None:
            if batch_size != 1 or sampler is not None or drop_last:
                raise ValueError(
                    "a batch_sampler gives the batches, so it excludes batch_size, sampler and drop_last"
                )
            batch_size = None
        elif batch_size is not None:
            _check_count("batch_size", batch_size)
        elif drop_last:
            raise ValueError("with batch_size=None there are no batches, so drop_last has no meaning")

        if not isinstance(dataset, IterableDataset):
            if sampler is None:
                sampler = (
                    RandomSampler(dataset, generator=generator) if shuffle else SequentialSampler(dataset)
                )
            if batch_size is not None:
                batch_sampler = BatchSampler(sampler, batch_size, bool(drop_last))
        is_batched = batch_size is not None or batch_sampler is not None
        self.dataset = dataset
        self.batch_size = batch_size
        self.drop_last = drop_last
        self.sampler = sampler
        self.batch_sampler = batch_sampler
        self.generator = generator
        self.collate_fn = collate_fn or (default_collate if is_batched else default_convert)
        self.num_workers = num_workers
        self.prefetch_factor = prefetch_factor or (2 if num_workers else None)
        self.persistent_workers = persistent_workers
        self.timeout = timeout
        self.worker_init_fn = worker_init_fn
        self.multiprocessing_context = _context_of(multiprocessing_context)
        self.in_order = in_order
        self.pin_memory = pin_memory
        self.pin_memory_device = pin_memory_device
        self._iterator: _WorkerIterator | None = None  # Holds the persistent workers.

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED and "_iterator" in vars(self):
            raise ValueError(f"a DataLoader's {name} cannot be changed. Make a new DataLoader")
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_iterator": None}

    def __len__(self) -> int:
        return len(self._keys())

    def _keys(self) -> Any:
        """Returns an iterable of what each batch is fetched by: a list of indices, one index, or nothing."""
        if isinstance(self.dataset, IterableDataset):
            return _StreamKeys(self.dataset, self.batch_size or 1, self.drop_last)
        return self.sampler if self.batch_sampler is None else self.batch_sampler

    def _fetcher(self) -> Fetcher:
        is_batched = self.batch_size is not None or self.batch_sampler is not None
        return Fetcher(self.dataset, self.collate_fn, is_batched, self.batch_size, self.drop_last)

    def __iter__(self) -> Iterator[Any]:
        keys = iter(self._keys())
        # The seed is drawn even if no worker needs it, so that num_workers changes no other random number.
        base_seed = _draw_seed(self.generator)
        if self.num_workers == 0:
            if self.timeout:
                warnings.warn("timeout has no effect, because the DataLoader has no workers", stacklevel=2)
            return _Iterator(self, keys)
        iterator = self._iterator
        if (
            iterator is None or iterator.pid != os.getpid()
        ):  # A forked child does not own its parent's workers.
            iterator = _WorkerIterator(self)
        iterator.start_epoch(self, keys, base_seed)
        if self.persistent_workers:
            self._iterator = iterator
        return iterator


class _BaseIterator(Iterator[Any]):
    def __init__(self, loader: DataLoader[Any]) -> None:
        # A loader holds its persistent iterator. If that kept the loader too, the workers would outlive both
        # until the next garbage collection.
        self._all_keys = loader._keys()

    def __len__(self) -> int:
        return len(self._all_keys)

    def __bool__(self) -> bool:
        return True


class _Iterator(_BaseIterator):
    """Makes each batch when it is asked for."""

    def __init__(self, loader: DataLoader[Any], keys: Iterator[Any]) -> None:
        super().__init__(loader)
        self._keys = keys
        self._fetcher = loader._fetcher()
        self._fetcher.start_epoch()

    def __next__(self) -> Any:
        try:
            return self._fetcher.fetch(next(self._keys))
        except EndOfStream:
            raise StopIteration from None


class _WorkerIterator(_BaseIterator):
    """Deals requests to the workers in turn, and sends a worker the next one whenever it takes a reply."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        from ._utils.pool import WorkerPool

        super().__init__(loader)
        self.pid = os.getpid()
        self._pool = WorkerPool()
        self._in_order = loader.in_order
        self._timeout = loader.timeout
        self._is_persistent = loader.persistent_workers
        self._keys: Iterator[Any] = iter(())
        self._stopped_by: str | None = None

    def start_epoch(self, loader: DataLoader[Any], keys: Iterator[Any], base_seed: int) -> None:
        pool = self._pool
        self._keys = keys
        self._stopped_by = None
        try:
            while pool.pending:  # The last epoch was left early.
                pool.next_reply(False, self._timeout)
            if not pool.workers:
                pool.start(
                    _context_of(loader.multiprocessing_context),
                    loader.num_workers,
                    loader.prefetch_factor or 2,
                    base_seed,
                    loader._fetcher(),
                    loader.worker_init_fn,
                )
            for worker in pool.workers:
                worker.starts_epoch = True
            for worker in pool.workers * len(pool.workers[0].mailboxes):
                self._request_next(worker)
        except BaseException as error:
            self._abandon(error)
            raise

    def _request_next(self, worker: Worker) -> None:
        for key in itertools.islice(self._keys, 1):
            self._pool.request(worker, key)

    def _abandon(self, error: BaseException) -> None:
        """Stops the workers, since an exception such as Ctrl-C may have come in the middle of an exchange."""
        self._stopped_by = type(error).__name__
        self._pool.stop(at_once=True)

    def __next__(self) -> Any:
        if self._stopped_by:
            raise _C.Error(f"a {self._stopped_by} stopped this pass over the DataLoader. Call iter() again")
        while self._pool.pending:
            try:
                worker, signal, mailbox = self._pool.next_reply(self._in_order, self._timeout)
                if signal is Signal.END_OF_STREAM:
                    continue
                contents = mailbox.get()
                self._request_next(worker)
            except BaseException as error:
                self._abandon(error)
                raise
            if signal is Signal.FAILURE:
                raise contents.exception()
            return contents
        if not self._is_persistent:
            self._pool.stop()
        raise StopIteration
