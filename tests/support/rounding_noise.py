"""How far rounding alone can move eager's results.

A comparison, a ReLU's gradient or a cancellation magnifies a difference in the last bit. Running eager again
with such differences shows which elements that happens to.
"""

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

# A sum's error goes with the magnitudes of its terms, and a function's with that of its result.
SUMS = {"mm", "addmm", "bmm", "mv", "dot", "convolution", "sum", "mean"}
FUNCTIONS = {
    *(
        "tanh",
        "sigmoid",
        "exp",
        "erf",
        "erfc",
        "cos",
        "rsqrt",
        "pow",
        "gelu",
        "silu",
        "hardswish",
        "hardsigmoid",
    ),
    *("_softmax", "_safe_softmax", "native_layer_norm", "_scaled_dot_product_flash_attention_for_cpu"),
}


class RoundingNoise(TorchDispatchMode):
    """Moves each result by a few units in the last place, unless IEEE 754 says how that result is rounded."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        results = function(*args, **kwargs)
        name = function.overloadpacket.__name__
        result = pytree.tree_leaves(results)[0] if name in SUMS | FUNCTIONS else None
        if result is not None and result.is_floating_point():
            size = (
                function(*pytree.tree_map_only(torch.Tensor, torch.abs, args), **kwargs)
                if name in SUMS
                else result
            )
            unit = 4 * torch.finfo().eps if result.dtype == torch.float32 else torch.finfo(result.dtype).eps
            noise = size.float() * unit * (torch.rand(result.shape) * 2 - 1)
            result.add_(noise.nan_to_num(0, 0, 0))
        return results


def spread_of(compute, expected, trials=24):
    """The most that each element from compute() moves. It is infinite where one stops being finite."""
    spreads = [torch.zeros_like(t, dtype=torch.float32) for t in expected]
    for _ in range(trials):
        with RoundingNoise():
            moved = compute()
        for spread, got, want in zip(spreads, moved, expected, strict=True):
            is_same = (got == want) | (got.isnan() & want.isnan())
            distance = (got.float() - want.float()).abs().nan_to_num(torch.inf, torch.inf)
            spread.copy_(spread.maximum(distance.masked_fill(is_same, 0)))
    return spreads
