"""Pooling functions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from ..._C import Tensor
from ...ops import aten
from .._checks import ArgumentError, repeated

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool1d",
    "adaptive_max_pool1d_with_indices",
    "adaptive_max_pool2d",
    "adaptive_max_pool2d_with_indices",
    "adaptive_max_pool3d",
    "adaptive_max_pool3d_with_indices",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "fractional_max_pool2d",
    "fractional_max_pool2d_with_indices",
    "fractional_max_pool3d",
    "fractional_max_pool3d_with_indices",
    "lp_pool1d",
    "lp_pool2d",
    "lp_pool3d",
    "max_pool1d",
    "max_pool1d_with_indices",
    "max_pool2d",
    "max_pool2d_with_indices",
    "max_pool3d",
    "max_pool3d_with_indices",
    "max_unpool1d",
    "max_unpool2d",
    "max_unpool3d",
]


def _stride_argument(stride: Any) -> Any:
    """Converts None to the empty stride, which an operator reads as the kernel's size."""
    return () if stride is None else stride


def _output_size(input: Tensor, output_size: Any, dims: int) -> Any:
    """Returns the output size of an adaptive pool, where None stands for the input's size."""
    if isinstance(output_size, int):
        return output_size
    return [
        input.size(d - dims) if size is None else size for d, size in enumerate(repeated(output_size, dims))
    ]


def _lp_pool(
    dims: int, input: Tensor, norm_type: float, kernel_size: Any, stride: Any, ceil_mode: bool
) -> Tensor:
    if norm_type == 0:
        raise ArgumentError("norm_type must not be 0")
    window = kernel_size, _stride_argument(stride)
    if math.isinf(norm_type):
        sign = math.copysign(1, norm_type)
        return getattr(aten, f"max_pool{dims}d")(input.abs() * sign, *window, ceil_mode=ceil_mode) * sign
    means = getattr(aten, f"avg_pool{dims}d")(input**norm_type, *window, ceil_mode=ceil_mode)
    # With relu, a window of zeros has a gradient of 0 and not NaN.
    return (means.sign() * means.abs().relu() * math.prod(repeated(kernel_size, dims))) ** (1 / norm_type)


def _fractional_pool(
    dims: int,
    input: Tensor,
    kernel_size: Any,
    output_size: Any,
    output_ratio: Any,
    return_indices: bool,
    samples: Tensor | None,
) -> Any:
    if output_size is None:
        if output_ratio is None:
            raise ArgumentError("give either an output_size or an output_ratio")
        output_size = [
            int(n * ratio) for n, ratio in zip(input.shape[-dims:], repeated(output_ratio, dims), strict=True)
        ]
    if samples is None:
        batch = input.size(0) if input.ndim == dims + 2 else 1
        samples = aten.rand([batch, input.size(-dims - 1), dims], dtype=input.dtype, device=input.device)
    output_and_indices = getattr(aten, f"fractional_max_pool{dims}d")(
        input, kernel_size, output_size, samples
    )
    return output_and_indices if return_indices else output_and_indices[0]


def _unpooled_size(
    dims: int, input: Tensor, kernel_size: Any, stride: Any, padding: Any, output_size: Any
) -> list[int]:
    """Returns an unpooling's output size. A given size must be within a stride of the default."""
    strides = repeated(kernel_size if stride is None else stride, dims)
    columns = zip(
        input.shape[-dims:], repeated(kernel_size, dims), strides, repeated(padding, dims), strict=True
    )
    default_size = [(n - 1) * step + kernel - 2 * pad for n, kernel, step, pad in columns]
    if output_size is None:
        return default_size
    given = list(output_size)[2:] if len(output_size) == dims + 2 else list(output_size)
    if len(given) != dims or any(abs(a - b) >= step for a, b, step in zip(given, default_size, strides)):
        raise ArgumentError(f"the output_size {given} is not within a stride of {default_size}")
    return given


def max_pool1d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    pool = aten.max_pool1d_with_indices if return_indices else aten.max_pool1d
    return pool(input, kernel_size, _stride_argument(stride), padding, dilation, ceil_mode)


def max_pool2d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    pool = aten.max_pool2d_with_indices if return_indices else aten.max_pool2d
    return pool(input, kernel_size, _stride_argument(stride), padding, dilation, ceil_mode)


def max_pool3d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    pool = aten.max_pool3d_with_indices if return_indices else aten.max_pool3d
    return pool(input, kernel_size, _stride_argument(stride), padding, dilation, ceil_mode)


def avg_pool1d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    return aten.avg_pool1d(
        input, kernel_size, _stride_argument(stride), padding, ceil_mode, count_include_pad
    )


def avg_pool2d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    return aten.avg_pool2d(
        input, kernel_size, _stride_argument(stride), padding, ceil_mode, count_include_pad, divisor_override
    )


def avg_pool3d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    return aten.avg_pool3d(
        input, kernel_size, _stride_argument(stride), padding, ceil_mode, count_include_pad, divisor_override
    )


def adaptive_avg_pool1d(input: Tensor, output_size: Any) -> Tensor:
    return aten.adaptive_avg_pool1d(input, _output_size(input, output_size, 1))


def adaptive_avg_pool2d(input: Tensor, output_size: Any) -> Tensor:
    return aten.adaptive_avg_pool2d(input, _output_size(input, output_size, 2))


def adaptive_avg_pool3d(input: Tensor, output_size: Any) -> Tensor:
    return aten.adaptive_avg_pool3d(input, _output_size(input, output_size, 3))


def adaptive_max_pool1d(input: Tensor, output_size: Any, return_indices: bool = False) -> Any:
    output_and_indices = aten.adaptive_max_pool1d(input, _output_size(input, output_size, 1))
    return output_and_indices if return_indices else output_and_indices[0]


def adaptive_max_pool2d(input: Tensor, output_size: Any, return_indices: bool = False) -> Any:
    output_and_indices = aten.adaptive_max_pool2d(input, _output_size(input, output_size, 2))
    return output_and_indices if return_indices else output_and_indices[0]


def adaptive_max_pool3d(input: Tensor, output_size: Any, return_indices: bool = False) -> Any:
    output_and_indices = aten.adaptive_max_pool3d(input, _output_size(input, output_size, 3))
    return output_and_indices if return_indices else output_and_indices[0]


def lp_pool1d(
    input: Tensor, norm_type: float, kernel_size: Any, stride: Any = None, ceil_mode: bool = False
) -> Tensor:
    return _lp_pool(1, input, norm_type, kernel_size, stride, ceil_mode)


def lp_pool2d(
    input: Tensor, norm_type: float, kernel_size: Any, stride: Any = None, ceil_mode: bool = False
) -> Tensor:
    return _lp_pool(2, input, norm_type, kernel_size, stride, ceil_mode)


def lp_pool3d(
    input: Tensor, norm_type: float, kernel_size: Any, stride: Any = None, ceil_mode: bool = False
) -> Tensor:
    return _lp_pool(3, input, norm_type, kernel_size, stride, ceil_mode)


def fractional_max_pool2d(
    input: Tensor,
    kernel_size: Any,
    output_size: Any = None,
    output_ratio: Any = None,
    return_indices: bool = False,
    _random_samples: Tensor | None = None,
) -> Any:
    return _fractional_pool(2, input, kernel_size, output_size, output_ratio, return_indices, _random_samples)


def fractional_max_pool3d(
    input: Tensor,
    kernel_size: Any,
    output_size: Any = None,
    output_ratio: Any = None,
    return_indices: bool = False,
    _random_samples: Tensor | None = None,
) -> Any:
    return _fractional_pool(3, input, kernel_size, output_size, output_ratio, return_indices, _random_samples)


def max_unpool1d(
    input: Tensor,
    indices: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    output_size: Any = None,
) -> Tensor:
    size = _unpooled_size(1, input, kernel_size, stride, padding, output_size)
    return aten.max_unpool2d(input.unsqueeze(-1), indices.unsqueeze(-1), [*size, 1]).squeeze(-1)


def max_unpool2d(
    input: Tensor,
    indices: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    output_size: Any = None,
) -> Tensor:
    size = _unpooled_size(2, input, kernel_size, stride, padding, output_size)
    return aten.max_unpool2d(input, indices, size)


def max_unpool3d(
    input: Tensor,
    indices: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    output_size: Any = None,
) -> Tensor:
    size = _unpooled_size(3, input, kernel_size, stride, padding, output_size)
    return aten.max_unpool3d(input, indices, size, kernel_size if stride is None else stride, padding)


def _with_indices(pool: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function with the same arguments that gives the indices too, whatever
    `return_indices` says.
    """
    position = pool.__code__.co_varnames.index("return_indices")

    @functools.wraps(pool)
    def call(*args: Any, **kwargs: Any) -> Any:
        if len(args) > position:
            return pool(*args[:position], True, *args[position + 1 :], **kwargs)
        return pool(*args, **kwargs | {"return_indices": True})

    call.__name__ = call.__qualname__ = f"{pool.__name__}_with_indices"
    return call


adaptive_max_pool1d_with_indices = _with_indices(adaptive_max_pool1d)
adaptive_max_pool2d_with_indices = _with_indices(adaptive_max_pool2d)
adaptive_max_pool3d_with_indices = _with_indices(adaptive_max_pool3d)
fractional_max_pool2d_with_indices = _with_indices(fractional_max_pool2d)
fractional_max_pool3d_with_indices = _with_indices(fractional_max_pool3d)
max_pool1d_with_indices = _with_indices(max_pool1d)
max_pool2d_with_indices = _with_indices(max_pool2d)
max_pool3d_with_indices = _with_indices(max_pool3d)
