"""nn.attention's causal masks and flex_attention, beside PyTorch's."""

import importlib

import pytest
import torch

import taper
from layer_calls import gradients
from oracle import assert_same_in_both, data

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def part_of(library, name):
    return importlib.import_module(f"{library.__name__}.nn.attention.{name}")


def operands(library, heads=2, grad=False):
    shapes = (2, 4, 5, 16), (2, heads, 7, 16), (2, heads, 7, 16)
    return [data(library, *shape, seed=seed, grad=grad) for seed, shape in enumerate(shapes)]


@pytest.mark.parametrize(
    "mask",
    ["causal_upper_left(5, 7)", "causal_lower_right(5, 7)", "CausalBias(CausalVariant.LOWER_RIGHT, 5, 7)"],
)
def test_causal_masks(mask):
    def run(torch):
        with torch.nn.attention.sdpa_kernel([torch.nn.attention.SDPBackend.MATH], set_priority=True):
            bias = eval(mask, vars(part_of(torch, "bias")))
            return torch.nn.functional.scaled_dot_product_attention(
                *operands(torch, 4), bias
            ), bias.seq_len_kv

    assert_same_in_both(run)


@pytest.mark.parametrize(
    ("score_mod", "mask_mod"),
    [
        ("None", "noop_mask"),
        ("lambda s, b, h, q, k: s + table[h][q] * (q - k)", "lambda b, h, q, k: q + b > k"),
        (
            "lambda s, b, h, q, k: s.tanh()",
            "or_masks(lambda b, h, q, k: k < h, and_masks(lambda b, h, q, k: q >= k))",
        ),
    ],
)
def test_flex_attention(score_mod, mask_mod):
    def run(torch):
        flex = part_of(torch, "flex_attention")
        names = {name: getattr(flex, name) for name in flex.__all__}
        modify, allow = eval(f"lambda table: ({score_mod}, {mask_mod})", names)(data(torch, 4, 5))
        mask = flex.create_block_mask(allow, 2, 4, 5, 7, "cpu", 2).to("cpu")
        lists = mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices
        again = flex.BlockMask.from_kv_blocks(*lists, 2, allow, (5, 7))
        output = flex.flex_attention(*operands(torch), modify, again, 0.3, enable_gqa=True)
        return (
            output,
            lists,
            mask.to_dense(),
            mask.shape,
            mask.sparsity(),
            flex.create_mask(allow, None, 3, 4, 4, "cpu"),
        )

    assert_same_in_both(run)


def test_flex_attentions_gradients_and_statistics():
    """PyTorch has neither on a CPU, so its side is written out."""

    def run(library):
        query, key, value = inputs = operands(library, 4, grad=True)
        if library is torch:
            scores = (query @ key.mT / 4).sin() + torch.full((5, 7), -torch.inf).triu(1)
            outputs = scores.softmax(-1) @ value, scores.logsumexp(-1), scores.amax(-1)
        else:
            flex = part_of(taper, "flex_attention")
            mask = flex.create_block_mask(lambda b, h, q, k: q >= k, None, None, 5, 7)
            request = flex.AuxRequest(lse=True, max_scores=True)
            output, aux = flex.flex_attention(*inputs, lambda s, *_: s.sin(), mask, return_aux=request)
            outputs = output, *flex.AuxOutput(*aux)
        return outputs, gradients(library, outputs, inputs)

    assert_same_in_both(run)
