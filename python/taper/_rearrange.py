"""`rearrange`, which spells a reshape and a permutation as one pattern, in the notation of einops."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

from ._C import Tensor
from .ops import aten

_ELLIPSIS = "..."


def _parse(side: str) -> list[list[str] | None]:
    """Returns the axes that make up each dimension. None stands for an ellipsis outside parentheses."""
    dimensions: list[list[str] | None] = []
    group: list[str] | None = None
    for token in re.findall(r"\.\.\.|\w+|\S", side):
        if token == "(" and group is None:
            group = []
            dimensions.append(group)
        elif token == ")" and group is not None:
            group = None
        elif token == _ELLIPSIS and group is None:
            dimensions.append(None)
        elif token in (_ELLIPSIS, "1") or token.isidentifier():
            axes = [] if token == "1" else [token]
            if group is None:
                dimensions.append(axes)
            else:
                group += axes
        else:
            raise ValueError(f"rearrange: {token!r} cannot stand where it does in {side.strip()!r}")
    if group is not None:
        raise ValueError(f"rearrange: a parenthesis is not closed in {side.strip()!r}")
    return dimensions


def _names(dimensions: list[list[str] | None]) -> list[str]:
    return [name for axes in dimensions for name in ([_ELLIPSIS] if axes is None else axes)]


def _spell_out(dimensions: list[list[str] | None], skipped: list[str]) -> list[list[str]]:
    """Replaces the ellipsis with the axes that it stands for."""
    result = []
    for axes in dimensions:
        if axes is None:
            result += [[name] for name in skipped]
        else:
            result.append([name for axis in axes for name in (skipped if axis == _ELLIPSIS else [axis])])
    return result


def rearrange(tensor: Tensor | Sequence[Tensor], pattern: str, **axes_lengths: int) -> Tensor:
    """Splits, reorders and joins dimensions by a pattern such as "b (h w) c -> b c h w".

    `axes_lengths` gives the sizes that the shape does not. A list of tensors is stacked first.
    """
    source: Tensor = tensor if isinstance(tensor, Tensor) else aten.stack(list(tensor))
    if pattern.count("->") != 1:
        raise ValueError(f"rearrange: the pattern must have one '->', but it is {pattern!r}")
    left, right = map(_parse, pattern.split("->"))
    names = _names(left)
    if len(set(names)) < len(names) or sorted(names) != sorted(_names(right)):
        raise ValueError(f"rearrange: each axis must stand once on each side of {pattern!r}")
    if _ELLIPSIS in names and None not in left:
        raise ValueError(f"rearrange: on the left of {pattern!r}, the ellipsis cannot be in parentheses")
    if unknown := sorted(axes_lengths.keys() - set(names)):
        raise ValueError(f"rearrange: {pattern!r} has no axis {unknown[0]!r}")
    spare = source.ndim - sum(axes is not None for axes in left)
    if spare < 0 or (spare > 0 and None not in left):
        raise ValueError(f"rearrange: {pattern!r} does not fit shape {list(source.shape)}")
    skipped = [str(i) for i in range(spare)]

    sizes: dict[str, int] = {}
    for axes, size in zip(_spell_out(left, skipped), source.shape):
        known = math.prod(axes_lengths.get(name, 1) for name in axes)
        free = [name for name in axes if name not in axes_lengths]
        if len(free) > 1:
            raise ValueError(f"rearrange: give the lengths of all but one of the axes {', '.join(free)}")
        rest = size // known if free and known else 1
        if known * rest != size:
            raise ValueError(f"rearrange: the axes ({' '.join(axes)}) do not fit a dimension of size {size}")
        sizes |= {name: axes_lengths.get(name, rest) for name in axes}
    joined = _spell_out(right, skipped)
    order = [list(sizes).index(name) for axes in joined for name in axes]
    shape = [math.prod(sizes[name] for name in axes) for axes in joined]
    return source.reshape(list(sizes.values())).permute(order).reshape(shape)
