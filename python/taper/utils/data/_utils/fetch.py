"""Reads one batch from a data set, in the loader's process or in a worker."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from .... import _C
from ...._creation import tensor
from ..dataset import IterableDataset, Subset, TensorDataset, _fetch
from ..sampler import _in_batches
from .collate import collate_tensor_fn, default_collate, default_collate_fn_map


class EndOfStream(Exception):
    """An IterableDataset has no more batches."""


def _select_rows(dataset: Any, indices: Any) -> list[_C.Tensor] | None:
    """Returns a TensorDataset's batch, with one index_select for each tensor, which is much faster than
    stacking examples. Returns None for other data sets and for unusual indices.
    """
    inner = dataset
    while type(inner) is Subset:
        inner = inner.dataset
    if type(inner) is not TensorDataset or default_collate_fn_map.get(_C.Tensor) is not collate_tensor_fn:
        return None
    while dataset is not inner:
        indices = [dataset.indices[i] for i in indices]
        dataset = dataset.dataset
    if type(indices) is not list or set(map(type, indices)) != {int} or min(indices) < 0:
        return None
    if any(type(t) is not _C.Tensor for t in inner.tensors):
        return None
    rows = tensor(indices, device="cpu")
    return [t.index_select(0, rows.to(t.device)) for t in inner.tensors]


class Fetcher:
    """Makes the batch that a sampler's item asks for. A stream takes no item, and gives its next batch."""

    def __init__(
        self,
        dataset: Any,
        collate_fn: Callable[[Any], Any],
        is_batched: bool,
        batch_size: int | None,
        drop_last: bool,
    ) -> None:
        self.dataset = dataset
        self._collate = collate_fn
        self._is_batched = is_batched
        self._batch_size = batch_size
        self._drop_last = drop_last
        self._stream: Iterator[Any] | None = None

    def start_epoch(self) -> None:
        if isinstance(self.dataset, IterableDataset):
            self._stream = iter(())  # This stays if the data set's __iter__ raises.
            self._stream = iter(self.dataset)
            if self._batch_size is not None:
                self._stream = _in_batches(self._stream, self._batch_size, self._drop_last)

    def fetch(self, key: Any) -> Any:
        try:
            return self._make_batch(key)
        except StopIteration as error:
            raise RuntimeError(
                "the data set or the collate_fn raised StopIteration within a batch"
            ) from error

    def _make_batch(self, key: Any) -> Any:
        if self._stream is not None:
            for examples in self._stream:
                return self._collate(examples)
            raise EndOfStream
        if not self._is_batched:
            return self._collate(self.dataset[key])
        rows = _select_rows(self.dataset, key) if self._collate is default_collate else None
        return rows or self._collate(_fetch(self.dataset, key))
