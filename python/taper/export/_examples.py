"""Copies of the example inputs, at their own sizes and at others."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils import _pytree as pytree


def map_tensors(function: Callable[[Any], Any], values: Any) -> Any:
    return pytree.tree_map_only(torch.Tensor, function, values)


def tensors_in(values: Any) -> list[Any]:
    return [leaf for leaf in pytree.tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def shapes_of(values: Any) -> list[tuple[int, ...]]:
    return [tuple(tensor.shape) for tensor in tensors_in(values)]


def has_axis(tensor: Any, axis: int) -> bool:
    return -tensor.dim() <= axis < tensor.dim()


def resized(inputs: Any, sizes: Mapping[int, Callable[[int], int]]) -> Any:
    """Returns copies of the inputs in which each axis in `sizes` has the size `sizes[axis](old_size)`.

    An axis grows by repeating its entries. With no sizes, the result is a plain copy.
    """

    def resize(tensor: Any) -> Any:
        result = tensor.detach().clone()
        for axis, new_size in sizes.items():
            if has_axis(tensor, axis) and tensor.shape[axis] > 0:
                entries = torch.arange(max(new_size(tensor.shape[axis]), 1), device=tensor.device)
                result = result.index_select(axis, entries % tensor.shape[axis])
        return result

    return map_tensors(resize, inputs)


def varied(inputs: Any) -> Any:
    """Returns the inputs with noise in their floating-point tensors.

    With repeated rows or all zeros, a normalization layer divides one rounding error by another, and
    differences between two gradients stay hidden.
    """
    generator = torch.Generator().manual_seed(0)

    def vary(tensor: Any) -> Any:
        if not tensor.is_floating_point():
            return tensor
        noise = torch.rand(tensor.shape, generator=generator).to(tensor)
        return tensor * (0.5 + noise / 2) if tensor.any() else noise

    return map_tensors(vary, inputs)
