"""Takes nested tuples, lists and dicts apart into their leaves, and puts them together again."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

from ._C import Size

# None for a leaf. For a container: its type, its keys if it is a dict, and the structures of its items.
Structure: TypeAlias = "tuple[type, Any, list[Structure]] | None"


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    leaves: list[Any] = []
    return leaves, _collect(tree, leaves)


def _collect(tree: Any, leaves: list[Any]) -> Structure:
    if isinstance(tree, dict):
        return type(tree), list(tree), [_collect(item, leaves) for item in tree.values()]
    if isinstance(tree, (tuple, list)) and not isinstance(tree, Size):
        return type(tree), None, [_collect(item, leaves) for item in tree]
    leaves.append(tree)
    return None


def unflatten(leaves: Iterable[Any], structure: Structure) -> Any:
    return _build(iter(leaves), structure)


def _build(leaves: Iterator[Any], structure: Structure) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, parts = structure
    items = [next(leaves) if part is None else _build(leaves, part) for part in parts]
    if keys is None:
        return kind(*items) if hasattr(kind, "_fields") else kind(items)
    if kind is collections.defaultdict:
        return kind(None, zip(keys, items))
    return kind(zip(keys, items))


def leaves_like(tree: Any, structure: Structure, spreads: bool = False) -> list[Any] | None:
    """Returns the leaves of `tree` in the order of `structure`, or None if it has another structure.

    With `spreads`, a leaf of `tree` may stand for a whole container, and is repeated for each leaf of that.
    """
    is_container = isinstance(tree, (tuple, list, dict))
    if structure is None:
        return None if is_container else [tree]
    _, keys, parts = structure
    if not is_container:
        if not spreads:
            return None
        items = [tree] * len(parts)
    elif isinstance(tree, dict):
        if keys is None or tree.keys() != set(keys):
            return None
        items = [tree[key] for key in keys]
    elif keys is not None or len(tree) != len(parts):
        return None
    else:
        items = tree
    leaves = []
    for item, part in zip(items, parts):
        found = leaves_like(item, part, spreads)
        if found is None:
            return None
        leaves += found
    return leaves


def describe(structure: Structure) -> str:
    """Writes a structure as Python would, with a star for each leaf."""
    if structure is None:
        return "*"
    kind, keys, parts = structure
    if keys is not None:
        return "{" + ", ".join(f"{key!r}: {describe(part)}" for key, part in zip(keys, parts)) + "}"
    text = ", ".join(map(describe, parts))
    return f"[{text}]" if issubclass(kind, list) else f"({text}{',' if len(parts) == 1 else ''})"
