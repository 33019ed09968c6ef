"""Copies of the example inputs, at their own sizes and at others."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree


def map_tensors(function: Callable[[Any], Any], values: Any) -> Any:
    return pytree.tree_map_only(torch.Tensor, function, values)


def tensors_in(values: Any) -> list[Any]:
    return [leaf for leaf in pytree.tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def shapes_of(values: Any) -> list[tuple[int, ...]]:
    return [tuple(tensor.shape) for tensor in tensors_in(values)]


class Axis(NamedTuple):
    """One axis of one example input."""

    leaf: int  # The tensor's position among the leaves of the inputs.
    dim: int  # It is not negative.


def dynamic_axes(inputs: Sequence[Any], dynamic: Sequence[Any]) -> dict[int, list[Axis]]:
    """Returns the axes that may vary, grouped by the number that `dynamic` gives them.

    `dynamic` holds either axes for all inputs, or a sequence of axes for each input.
    """
    if all(isinstance(axis, int) for axis in dynamic):
        dynamic = [dynamic] * len(inputs)
    elif len(dynamic) != len(inputs) or not all(isinstance(axes, (tuple, list)) for axes in dynamic):
        raise TypeError(
            f"`dynamic` must hold axes, such as (0, 1), or a tuple of axes for each of the {len(inputs)} "
            f"inputs, such as [(0, 1), (0,)]. It is {dynamic!r}"
        )
    leaves = [(leaf, axes) for value, axes in zip(inputs, dynamic) for leaf in pytree.tree_leaves(value)]
    groups: dict[int, list[Axis]] = {}
    for index, (leaf, axes) in enumerate(leaves):
        for axis in axes:
            if isinstance(leaf, torch.Tensor) and -leaf.dim() <= axis < leaf.dim():
                groups.setdefault(axis, []).append(Axis(index, axis % leaf.dim()))
    return groups


def group_by_size(inputs: Any, axes: Collection[Axis]) -> list[list[Axis]]:
    leaves = pytree.tree_leaves(inputs)
    groups: dict[int, list[Axis]] = {}
    for axis in axes:
        groups.setdefault(leaves[axis.leaf].shape[axis.dim], []).append(axis)
    return list(groups.values())


def copied(inputs: Any) -> Any:
    return map_tensors(lambda tensor: tensor.detach().clone(), inputs)


def resized(inputs: Any, axes: Collection[Axis], new_size: Callable[[int], int]) -> Any:
    """Returns copies of the inputs in which each of the axes has the size `new_size(old_size)`.

    An axis grows by repeating its entries.
    """
    leaves, structure = pytree.tree_flatten(copied(inputs))
    for leaf, dim in set(axes):
        tensor = leaves[leaf]
        if tensor.shape[dim] > 0:
            entries = torch.arange(max(new_size(tensor.shape[dim]), 1), device=tensor.device)
            leaves[leaf] = tensor.index_select(dim, entries % tensor.shape[dim])
    return pytree.tree_unflatten(leaves, structure)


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
