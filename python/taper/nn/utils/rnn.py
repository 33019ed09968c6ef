"""Batches of sequences of unequal length, which RNN, GRU and LSTM take without their padding."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ... import _C
from ..._C import Tensor
from ..._creation import as_tensor
from ...ops import aten
from .._packed_sequence import PackedSequence, invert_permutation

__all__ = [
    "PackedSequence",
    "invert_permutation",
    "pack_padded_sequence",
    "pack_sequence",
    "pad_packed_sequence",
    "pad_sequence",
    "unpack_sequence",
    "unpad_sequence",
]


def pack_padded_sequence(
    input: Tensor, lengths: Tensor | Sequence[int], batch_first: bool = False, enforce_sorted: bool = True
) -> PackedSequence:
    counts = as_tensor(lengths, device="cpu")
    return PackedSequence(
        *_C._nn.pack_padded_sequence(input, counts, bool(batch_first), bool(enforce_sorted))
    )


def pack_sequence(sequences: Iterable[Tensor], enforce_sorted: bool = True) -> PackedSequence:
    return PackedSequence(*_C._nn.pack_sequence(list(sequences), bool(enforce_sorted)))


def pad_packed_sequence(
    sequence: PackedSequence,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> tuple[Tensor, Tensor]:
    length = None if total_length is None else int(total_length)
    return _C._nn.pad_packed_sequence(tuple(sequence), bool(batch_first), float(padding_value), length)


def pad_sequence(
    sequences: Iterable[Tensor],
    batch_first: bool = False,
    padding_value: float = 0.0,
    padding_side: str = "right",
) -> Tensor:
    return aten.pad_sequence(list(sequences), bool(batch_first), float(padding_value), padding_side)


def unpad_sequence(padded_sequences: Tensor, lengths: Tensor, batch_first: bool = False) -> list[Tensor]:
    sequences = padded_sequences.unbind(0 if batch_first else 1)
    return [sequence[: int(length)].clone() for sequence, length in zip(sequences, lengths, strict=True)]


def unpack_sequence(packed_sequences: PackedSequence) -> list[Tensor]:
    return unpad_sequence(*pad_packed_sequence(packed_sequences))
