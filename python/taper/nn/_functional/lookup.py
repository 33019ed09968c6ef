"""Embeddings and multi-head attention."""

from __future__ import annotations

from ... import _C
from ..._C import Tensor
from ...ops import aten
from .._checks import ArgumentError, check_rank, choice

__all__ = ["embedding", "embedding_bag", "multi_head_attention_forward"]


def padding_row(padding_idx: int | None, rows: int) -> int | None:
    """Checks `padding_idx`, and converts a negative index to the row that it names."""
    if padding_idx is None:
        return None
    if not -rows <= padding_idx < rows:
        raise IndexError(f"padding_idx {padding_idx} is out of range for {rows} rows")
    return padding_idx % rows


def _limit_norms(weight: Tensor, input: Tensor, max_norm: float | None, norm_type: float) -> None:
    if max_norm is not None:
        aten.embedding_renorm_(weight.detach(), input, max_norm, norm_type)


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """The gradient has the same values whatever `sparse` says, and is always dense."""
    row = -1 if padding_idx is None else padding_row(padding_idx, len(weight))
    _limit_norms(weight, input, max_norm, norm_type)
    return aten.embedding(weight, input, row, scale_grad_by_freq)


def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """The gradient has the same values whatever `sparse` says, and is always dense."""
    check_rank("embedding_bag", input, 1, 2)
    mode_code = choice("mode", mode, "sum", "mean", "max")
    if (offsets is None) != (input.ndim == 2):
        raise ArgumentError("give either a matrix of indices, or a vector with `offsets`")
    if per_sample_weights is not None and (per_sample_weights.shape != input.shape or mode != "sum"):
        raise ArgumentError(f"per_sample_weights needs the mode 'sum' and the shape {input.shape}")
    if offsets is None:
        offsets = aten.arange(len(input), dtype=input.dtype, device=input.device) * input.size(1)
        include_last_offset = False
    _limit_norms(weight, input, max_norm, norm_type)
    factors = None if per_sample_weights is None else per_sample_weights.reshape(-1)
    row = padding_row(padding_idx, len(weight))
    return aten.embedding_bag(
        weight,
        input.reshape(-1),
        offsets,
        scale_grad_by_freq,
        mode_code,
        False,
        factors,
        include_last_offset,
        row,
    )[0]


def multi_head_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Tensor | None,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    training: bool = True,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Tensor | None = None,
    k_proj_weight: Tensor | None = None,
    v_proj_weight: Tensor | None = None,
    static_k: Tensor | None = None,
    static_v: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The inputs have the sequence dimension before the batch dimension."""
    if query.size(-1) != embed_dim_to_check:
        raise ArgumentError(
            f"the query must have a width of {embed_dim_to_check}, but has shape {query.shape}"
        )
    separate = [q_proj_weight, k_proj_weight, v_proj_weight]
    attended, weights = _C._nn.attend(
        inputs=[query, key, value],
        weights=separate if use_separate_proj_weight else [in_proj_weight],
        bias=in_proj_bias,
        bias_kv=[bias_k, bias_v],
        static_kv=[static_k, static_v],
        attn_mask=attn_mask,
        key_padding_mask=key_padding_mask,
        heads=num_heads,
        dropout=dropout_p if training else 0.0,
        batch_first=False,
        add_zero_attn=bool(add_zero_attn),
        need_weights=bool(need_weights),
        average_weights=bool(average_attn_weights),
        is_causal=bool(is_causal),
    )
    return aten.linear(attended, out_proj_weight, out_proj_bias), weights
