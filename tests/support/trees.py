"""Three functions of PyTorch's pytree module, with the same results in a fraction of the time.

The operator tests call them millions of times, nearly always on tensors and numbers in plain containers.
Any other type is left to PyTorch.
"""

import torch
from torch.utils import _pytree as pytree

import taper

LEAF_TYPES = {torch.Tensor, taper.Tensor, torch.dtype, int, float, bool, complex, str, type(None)}


def tree_leaves(tree):
    kind = type(tree)
    if kind in LEAF_TYPES:
        return [tree]
    if kind not in (tuple, list, dict):
        return pytree.tree_leaves(tree)
    leaves = []
    for item in tree.values() if kind is dict else tree:
        leaves += tree_leaves(item)
    return leaves


def tree_map(function, tree):
    kind = type(tree)
    if kind in LEAF_TYPES:
        return function(tree)
    if kind is tuple or kind is list:
        return kind([tree_map(function, item) for item in tree])
    if kind is dict:
        return {key: tree_map(function, item) for key, item in tree.items()}
    return pytree.tree_map(function, tree)


def tree_map_only(types, function, tree):
    return tree_map(lambda leaf: function(leaf) if isinstance(leaf, types) else leaf, tree)
