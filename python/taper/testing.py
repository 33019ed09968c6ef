"""Comparing tensors in tests, with the names and the default tolerances of `torch.testing`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from . import _C
from ._C import Tensor, dtype
from ._creation import from_data, promote_types
from ._functions import unravel_index
from .ops import aten

__all__ = ["assert_close"]

# The relative and the absolute tolerance. All other dtypes must match exactly.
_TOLERANCES = {
    dtype.float16: (1e-3, 1e-5),
    dtype.bfloat16: (1.6e-2, 1e-5),
    dtype.float32: (1.3e-6, 1e-5),
    dtype.float64: (1e-7, 1e-7),
}
_NUMBERS = (bool, int, float, complex)


def _is_sequence(item: object) -> bool:
    return isinstance(item, Sequence) and not isinstance(item, (str, bytes))


@dataclasses.dataclass
class _Comparison:
    """Each method returns a description of the first difference, or None."""

    allow_subclasses: bool
    tolerances: tuple[float, float] | None
    equal_nan: bool
    attributes: list[str]  # Those that two tensors must have in common.

    def of_trees(self, actual: Any, expected: Any) -> str | None:
        keys: Any
        if _is_sequence(actual) and _is_sequence(expected):
            if len(actual) != len(expected):
                return f"the lengths differ: {len(actual)} and {len(expected)}"
            keys = range(len(actual))
        elif isinstance(actual, Mapping) and isinstance(expected, Mapping):
            if actual.keys() != expected.keys():
                return f"only one side has the keys {list(actual.keys() ^ expected.keys())}"
            keys = actual.keys()
        else:
            return self.of_leaves(actual, expected)
        for key in keys:
            if difference := self.of_trees(actual[key], expected[key]):
                return f"[{key!r}]: {difference}"
        return None

    def of_leaves(self, actual: Any, expected: Any) -> str | None:
        if actual is None or expected is None:
            return None if actual is expected else f"only one of {actual} and {expected} is None"
        are_numbers = isinstance(actual, _NUMBERS) and isinstance(expected, _NUMBERS)
        if are_numbers and isinstance(actual, bool) == isinstance(expected, bool):
            pair = [from_data(number, _C._as_dtype(_number_type(number))) for number in (actual, expected)]
            if "dtype" in self.attributes and pair[0].dtype is not pair[1].dtype:
                return f"the types differ: {actual!r} and {expected!r}"
            return self.of_values(*pair)
        are_related = isinstance(actual, type(expected)) or isinstance(expected, type(actual))
        are_related = are_related or (isinstance(actual, Tensor) and isinstance(expected, Tensor))
        is_array = hasattr(actual, "__dlpack__") or hasattr(actual, "__array_interface__")
        if not (is_array and (are_related if self.allow_subclasses else type(actual) is type(expected))):
            raise TypeError(f"a {type(actual).__name__} cannot be compared with a {type(expected).__name__}")
        actual, expected = (x if isinstance(x, Tensor) else from_data(x, None) for x in (actual, expected))
        for name in self.attributes:
            first, second = (x.stride() if name == "stride" else getattr(x, name) for x in (actual, expected))
            if first != second:
                return f"the {name}s differ: {first} and {second}"
        if actual.is_meta or expected.is_meta:
            return None
        return self.of_values(*(_plain(x) for x in (actual, expected)))

    def of_values(self, actual: Tensor, expected: Tensor) -> str | None:
        defaults = [_TOLERANCES.get(x.dtype.to_real(), (0, 0)) for x in (actual, expected)]
        rtol, atol = self.tolerances or map(max, *defaults)
        common = promote_types(actual.dtype, expected.dtype)
        actual, expected = actual.to(common), expected.to(common)
        is_exact = rtol == atol == 0 and not self.equal_nan
        differs = (
            actual != expected if is_exact else ~aten.isclose(actual, expected, rtol, atol, self.equal_nan)
        )
        if not differs.any():
            return None
        wide = promote_types(common, dtype.float64)
        errors = (actual.to(wide) - expected.to(wide)).abs().masked_fill(~differs, -1)
        place = tuple(map(int, unravel_index(errors.argmax(), errors.shape)))
        return (
            f"{int(differs.sum())} of {differs.numel()} elements differ by more than rtol={rtol} and "
            f"atol={atol} allow. The largest difference is at {list(place)}, "
            f"between {actual[place].item()} and the expected {expected[place].item()}"
        )


def _number_type(number: complex) -> type:
    return next(kind for kind in _NUMBERS if isinstance(number, kind))


def _plain(tensor: Tensor) -> Tensor:
    return (tensor.dequantize() if tensor.is_quantized else tensor.to_dense()).detach().cpu()


def assert_close(
    actual: Any,
    expected: Any,
    *,
    allow_subclasses: bool = True,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    check_device: bool = True,
    check_dtype: bool = True,
    check_layout: bool = True,
    check_stride: bool = False,
    msg: str | Callable[[str], str] | None = None,
) -> None:
    """Raises AssertionError unless `|actual - expected| <= atol + rtol * |expected|` for every element.

    It takes tensors, arrays and numbers, also inside sequences and mappings.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line.
    if (rtol is None) != (atol is None):
        raise ValueError("give both rtol and atol, or neither")
    checked = {"device": check_device, "dtype": check_dtype, "layout": check_layout, "stride": check_stride}
    attributes = ["shape", *(name for name, is_checked in checked.items() if is_checked)]
    tolerances = None if rtol is None or atol is None else (rtol, atol)
    difference = _Comparison(allow_subclasses, tolerances, equal_nan, attributes).of_trees(actual, expected)
    if difference is not None:
        raise AssertionError(msg(difference) if callable(msg) else msg or difference)
