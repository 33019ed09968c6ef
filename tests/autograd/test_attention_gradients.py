"""The gradient of attention at sizes where its kernel skips hidden keys, and shares out the query heads."""

import pytest
import torch

import taper
from oracle import assert_close_to_largest, to_taper

LENGTH = 150
POSITIONS = torch.arange(LENGTH)
DISTANCES = POSITIONS[:, None] - POSITIONS
CAUSAL = DISTANCES >= 0
MASKS = {
    "none": {},
    "is_causal": {"is_causal": True},
    "causal": {"attn_mask": CAUSAL},
    "window": {"attn_mask": CAUSAL & (DISTANCES < 20)},
    "holes": {"attn_mask": CAUSAL & (DISTANCES % 3 != 1)},
    "padding": {"attn_mask": torch.tensor([LENGTH, 70]).view(2, 1, 1, 1) > POSITIONS},
    "hidden rows": {"attn_mask": CAUSAL & (POSITIONS >= 5)},
    "bias": {"attn_mask": torch.where(CAUSAL, DISTANCES / -50, -torch.inf)},
    "lowest": {"attn_mask": torch.where(CAUSAL, 0, torch.finfo().min)},
}


@pytest.mark.parametrize("key_heads", [2, 6])
@pytest.mark.parametrize("mask", MASKS)
def test_gradients(mask, key_heads):
    torch.manual_seed(0)
    tensors = [torch.randn(2, heads, LENGTH, 24) for heads in (6, key_heads, key_heads, 6)]

    def gradients(library, tensors, options):
        leaves = [t.clone().requires_grad_() for t in tensors[:3]]
        result = library.nn.functional.scaled_dot_product_attention(*leaves, **options, enable_gqa=True)
        return list(library.autograd.grad(result, leaves, tensors[3]))

    expected = gradients(torch, tensors, MASKS[mask])
    assert_close_to_largest(gradients(taper, to_taper(tensors), to_taper(MASKS[mask])), expected, 1e-5)
