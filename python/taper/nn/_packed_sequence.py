"""`PackedSequence`, which the recurrent layers take and `utils.rnn` makes."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .._C import Tensor
from ._checks import ArgumentError

if TYPE_CHECKING:
    from typing_extensions import Self


def invert_permutation(permutation: Tensor | None) -> Tensor | None:
    return None if permutation is None else permutation.argsort()


def _like_tensors(method: str) -> Callable[..., Any]:
    """Returns a method that calls the data's method of that name. The indices follow the data to
    its device.
    """

    def convert(self: PackedSequence, *args: Any, **kwargs: Any) -> PackedSequence:
        data = getattr(self.data, method)(*args, **kwargs)
        if data is self.data:
            return self
        indices = (None if t is None else t.to(data.device) for t in self[2:])
        return type(self)(data, self.batch_sizes, *indices)

    convert.__name__ = method
    return convert


_Fields = collections.namedtuple("_Fields", ["data", "batch_sizes", "sorted_indices", "unsorted_indices"])


class PackedSequence(_Fields):
    """Sequences that are sorted from the longest to the shortest, and stored step by step.

    `batch_sizes` has the number of sequences at each step, and stays on the CPU.
    """

    __slots__ = ()
    __module__ = "taper.nn.utils.rnn"

    def __new__(
        cls,
        data: Any,
        batch_sizes: Tensor | None = None,
        sorted_indices: Tensor | None = None,
        unsorted_indices: Tensor | None = None,
    ) -> Self:
        if batch_sizes is None:
            if not isinstance(data, (tuple, list)) or len(data) != 2:
                raise ArgumentError("a PackedSequence needs batch_sizes. Make one with pack_padded_sequence")
            data, batch_sizes = data
        if unsorted_indices is None:
            unsorted_indices = invert_permutation(sorted_indices)
        return super().__new__(cls, data, batch_sizes, sorted_indices, unsorted_indices)

    @property
    def is_cuda(self) -> bool:
        return self.data.is_cuda

    def is_pinned(self) -> bool:
        return self.data.is_pinned()

    to = _like_tensors("to")
    cpu = _like_tensors("cpu")
    cuda = _like_tensors("cuda")
    pin_memory = _like_tensors("pin_memory")
    byte = _like_tensors("byte")
    char = _like_tensors("char")
    short = _like_tensors("short")
    int = _like_tensors("int")
    long = _like_tensors("long")
    half = _like_tensors("half")
    float = _like_tensors("float")
    double = _like_tensors("double")
