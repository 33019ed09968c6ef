"""Functions such as `_foreach_add_`, which apply an operator to each tensor of a list."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from . import _C
from ._C import Tensor
from .ops import aten


def _with_value(operator: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda self, tensor1, tensor2, value=1: operator(self, tensor1, tensor2, value=value)


def _power_sum(self: Tensor, ord: float = 2, dtype: _C.dtype | None = None) -> Tensor:
    return self.to(dtype=dtype).abs().pow(ord).sum()


# These have an in-place form too.
_ELEMENTWISE = """abs acos add asin atan ceil clamp_max clamp_min cos cosh div erf erfc exp expm1 floor frac
    lerp lgamma log log10 log1p log2 mul neg pow reciprocal round rsqrt sigmoid sign sin sinh sqrt sub tan
    tanh trunc""".split()
_OPERATORS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(aten, name) for base in _ELEMENTWISE for name in (base, f"{base}_")},
    **{name: getattr(aten, name) for name in ("clone", "copy_", "max", "mm", "zero_")},
    **{name: _with_value(getattr(aten, name)) for name in ("addcdiv", "addcdiv_", "addcmul", "addcmul_")},
    "maximum": aten.clamp_min,
    "maximum_": aten.clamp_min_,
    "minimum": aten.clamp_max,
    "minimum_": aten.clamp_max_,
    "norm": lambda self, ord=2, dtype=None: aten.linalg_vector_norm(self, ord, dtype=dtype),
    "powsum": _power_sum,
}


def _for_each_tensor(argument: Any, count: int) -> Sequence[Any]:
    """A list, or a vector of numbers, has an item for each tensor. Anything else serves them all."""
    if isinstance(argument, Tensor) and argument.ndim == 1:
        argument = argument.tolist()
    if not isinstance(argument, (list, tuple)):
        return [argument] * count
    if len(argument) != count:
        raise _C.Error(f"the lists must have one length, but have {count} and {len(argument)} items")
    return argument


@functools.cache
def function_named(name: str) -> Callable[..., Any]:
    operator = _OPERATORS.get(name.removeprefix("_foreach_"))
    if operator is None:
        raise AttributeError(f"module 'taper' has no attribute {name!r}")

    def function(*args: Any, **options: Any) -> Any:
        lists = [argument for argument in args if isinstance(argument, (list, tuple))]
        if not lists or not lists[0]:
            raise _C.Error(f"{name} needs a list of at least one tensor")
        columns = [_for_each_tensor(argument, len(lists[0])) for argument in args]
        results = tuple(operator(*row, **options) for row in zip(*columns))
        return args[0] if name.endswith("_") else results

    function.__name__ = name
    return function
