"""Attention whose scores and mask are functions of their positions.

All the scores are computed and held, as in PyTorch without `torch.compile`. A `BlockMask` saves no work.
"""

from __future__ import annotations

import functools
import inspect
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ... import _C, func
from ..._C import Tensor
from ...ops import aten
from .._checks import ArgumentError, check_rank, repeated

__all__ = [
    "AuxOutput",
    "AuxRequest",
    "BlockMask",
    "and_masks",
    "create_block_mask",
    "create_mask",
    "flex_attention",
    "noop_mask",
    "or_masks",
]

_Mod = Callable[..., Tensor]


class AuxRequest(NamedTuple):
    lse: bool = False
    max_scores: bool = False


class AuxOutput(NamedTuple):
    lse: Tensor | None = None
    max_scores: Tensor | None = None


def noop_mask(batch: Tensor, head: Tensor, token_q: Tensor, token_kv: Tensor) -> Tensor:
    return batch.new_ones((), dtype=_C.dtype.bool)


def and_masks(*mask_mods: _Mod) -> _Mod:
    return lambda b, h, q, kv: functools.reduce(
        operator.and_, (mod(b, h, q, kv) for mod in mask_mods), noop_mask(b, h, q, kv)
    )


def or_masks(*mask_mods: _Mod) -> _Mod:
    return lambda b, h, q, kv: functools.reduce(
        operator.or_, (mod(b, h, q, kv) for mod in mask_mods), ~noop_mask(b, h, q, kv)
    )


def _at_all_positions(mod: _Mod, shape: tuple[int, ...], device: Any, *scores: Tensor) -> Tensor:
    """Calls `mod` with each score, if there are scores, and with its four indices."""
    for dim in reversed(range(4)):
        mod = func.vmap(mod, (*[0] * len(scores), *(0 if d == dim else None for d in range(4))))
    return mod(*scores, *(aten.arange(size, device=device) for size in shape))


def create_mask(
    mod_fn: _Mod, B: int | None, H: int | None, Q_LEN: int, KV_LEN: int, device: Any = None
) -> Tensor:
    """Returns the bools that a mask_mod gives, or where a score_mod does not give minus infinity."""
    shape = B or 1, H or 1, Q_LEN, KV_LEN
    if sum(p.default is p.empty for p in inspect.signature(mod_fn).parameters.values()) == 5:
        return ~_at_all_positions(mod_fn, shape, device, aten.zeros(shape, device=device)).isneginf()
    return _at_all_positions(mod_fn, shape, device)


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the number of true blocks in each row, and the columns with those blocks first."""
    flags = blocks.to(_C.dtype.int32)
    return flags.sum(-1).to(flags.dtype), flags.argsort(stable=True, dim=-1, descending=True).to(flags.dtype)


def _unlisted(counts: Tensor, indices: Tensor, columns: int) -> Tensor:
    is_listed = aten.arange(indices.size(-1), device=indices.device) < counts.unsqueeze(-1)
    places = aten.where(is_listed, indices, columns).to(_C.dtype.int64)
    return is_listed.new_zeros((*counts.shape, columns + 1)).scatter(-1, places, True)[..., :columns]


class BlockMask:
    """The blocks of scores that count: for each row of blocks, how many there are and their columns.

    In a "full" block every score counts. In the others, `mask_mod` decides. Make one with `create_block_mask`
    or `from_kv_blocks`.
    """

    def __init__(
        self,
        seq_lengths: tuple[int, int],
        kv_num_blocks: Tensor,
        kv_indices: Tensor,
        full_kv_num_blocks: Tensor | None,
        full_kv_indices: Tensor | None,
        *,
        BLOCK_SIZE: tuple[int, ...] = (128, 128),
        mask_mod: _Mod = noop_mask,
    ) -> None:
        self.seq_lengths = seq_lengths
        self.kv_num_blocks = kv_num_blocks
        self.kv_indices = kv_indices
        self.full_kv_num_blocks = full_kv_num_blocks
        self.full_kv_indices = full_kv_indices
        self.BLOCK_SIZE = BLOCK_SIZE
        self.mask_mod = mask_mod

    @classmethod
    def from_kv_blocks(
        cls,
        kv_num_blocks: Tensor,
        kv_indices: Tensor,
        full_kv_num_blocks: Tensor | None = None,
        full_kv_indices: Tensor | None = None,
        BLOCK_SIZE: int | tuple[int, ...] = 128,
        mask_mod: _Mod | None = None,
        seq_lengths: tuple[int, int] | None = None,
    ) -> BlockMask:
        size = repeated(BLOCK_SIZE, 2)
        lengths = seq_lengths or (kv_indices.size(-2) * size[0], kv_indices.size(-1) * size[1])
        lists = kv_num_blocks, kv_indices, full_kv_num_blocks, full_kv_indices
        return cls(lengths, *lists, BLOCK_SIZE=size, mask_mod=mask_mod or noop_mask)

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.kv_indices.shape[:-2], *self.seq_lengths

    def numel(self) -> int:
        return math.prod(self.shape)

    def sparsity(self) -> float:
        """Returns the percentage of the scores that lie in no block."""
        return 100 * (1 - int(self.to_dense().sum()) * math.prod(self.BLOCK_SIZE) / self.numel())

    def to(self, device: Any) -> BlockMask:
        lists = self.kv_num_blocks, self.kv_indices, self.full_kv_num_blocks, self.full_kv_indices
        moved: list[Any] = [None if t is None else t.to(device) for t in lists]
        return BlockMask(self.seq_lengths, *moved, BLOCK_SIZE=self.BLOCK_SIZE, mask_mod=self.mask_mod)

    def _partial_and_full(self) -> tuple[Tensor, Tensor]:
        columns = math.ceil(self.seq_lengths[1] / self.BLOCK_SIZE[1])
        partial = _unlisted(self.kv_num_blocks, self.kv_indices, columns)
        if self.full_kv_num_blocks is None or self.full_kv_indices is None:
            return partial, aten.zeros_like(partial)
        return partial, _unlisted(self.full_kv_num_blocks, self.full_kv_indices, columns)

    def to_dense(self) -> Tensor:
        """Returns 1 for each block that counts, and 0 for the others."""
        return operator.or_(*self._partial_and_full()).to(_C.dtype.int32)

    def _for_scores(self, scores: Tensor) -> Tensor:
        """Returns whether each score counts."""
        if scores.shape[-2:] != tuple(self.seq_lengths):
            raise ArgumentError(
                f"the block mask is for the lengths {self.seq_lengths}, not {tuple(scores.shape[-2:])}"
            )
        rows, columns = (
            aten.arange(length, device=scores.device) // size
            for length, size in zip(self.seq_lengths, self.BLOCK_SIZE)
        )
        partial, full = (t.index_select(-2, rows).index_select(-1, columns) for t in self._partial_and_full())
        return full | (partial & _at_all_positions(self.mask_mod, scores.shape, scores.device))

    def __repr__(self) -> str:
        return f"BlockMask(shape={self.shape}, sparsity={self.sparsity():.2f}%)"


def create_block_mask(
    mask_mod: _Mod,
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: Any = None,
    BLOCK_SIZE: int | tuple[int, int] = 128,
) -> BlockMask:
    height, width = repeated(BLOCK_SIZE, 2)
    mask = aten.pad(
        create_mask(mask_mod, B, H, Q_LEN, KV_LEN, device), (0, -KV_LEN % width, 0, -Q_LEN % height)
    )
    counts = mask.unflatten(3, (-1, width)).unflatten(2, (-1, height)).sum((3, 5))
    is_full = counts == height * width
    lists = *_listed((counts > 0) & ~is_full), *_listed(is_full)
    return BlockMask.from_kv_blocks(*lists, (height, width), mask_mod, (Q_LEN, KV_LEN))


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: _Mod | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: AuxRequest | None = None,
) -> Any:
    """A query that may see no key gives zeros. `kernel_options` tunes Triton's kernels, and has no effect
    here.
    """
    for t in (query, key, value):
        check_rank("flex_attention", t, 4)
    if query.size(1) != key.size(1):
        if not enable_gqa or query.size(1) % key.size(1):
            raise ArgumentError(
                f"{query.size(1)} query heads must share {key.size(1)} key heads evenly, with enable_gqa"
            )
        key, value = (t.repeat_interleave(query.size(1) // t.size(1), 1) for t in (key, value))
    wide = _C._promote_types(query.dtype, _C.dtype.float32)
    scores = query.to(wide) @ key.to(wide).mT * (query.size(-1) ** -0.5 if scale is None else scale)
    if score_mod is not None:
        scores = _at_all_positions(score_mod, scores.shape, scores.device, scores)
    if block_mask is not None:
        scores = scores.masked_fill(~block_mask._for_scores(scores), -math.inf)
    output = aten._safe_softmax(scores, -1).to(value.dtype) @ value
    if return_aux is None:
        return (output, scores.logsumexp(-1)) if return_lse else output
    lse = scores.logsumexp(-1) if return_aux.lse else None
    return output, AuxOutput(lse, scores.amax(-1) if return_aux.max_scores else None)
