"""Convolutions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ... import _C
from ..._C import Tensor
from .. import functional as F
from .._checks import ArgumentError, choice, repeated
from .utils import _add_parameter, _Layer

__all__ = ["Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d"]


class _ConvNd(_Layer):
    __constants__ = (
        "in_channels",
        "out_channels",
        "kernel_size",
        "stride",
        "padding",
        "dilation",
        "groups",
        "padding_mode",
    )

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: tuple[int, ...],
        stride: Any,
        padding: Any,
        dilation: Any,
        transposed: bool,
        output_padding: Any,
        groups: int,
        bias: bool,
        padding_mode: str,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        if groups <= 0 or in_channels % groups or out_channels % groups:
            raise ArgumentError(f"{in_channels} and {out_channels} channels cannot form {groups} groups")
        choice("padding mode", padding_mode, "zeros", "reflect", "replicate", "circular")
        if transposed and (padding_mode != "zeros" or isinstance(padding, str)):
            raise ArgumentError("a transposed convolution takes only a number of zeros as padding")
        dims = len(kernel_size)
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.kernel_size = kernel_size
        self.transposed = transposed
        self.groups = groups
        self.padding_mode = padding_mode
        self.stride = repeated(stride, dims)
        self.dilation = repeated(dilation, dims)
        self.padding: Any = padding if isinstance(padding, str) else repeated(padding, dims)
        self.output_padding = repeated(output_padding, dims)
        # F.pad takes the padding before and after each dimension, starting with the last dimension.
        self._reversed_padding_repeated_twice: list[int] = []
        for total in reversed(self._total_padding()):
            self._reversed_padding_repeated_twice += [total // 2, total - total // 2]
        rows, columns = (in_channels, out_channels) if transposed else (out_channels, in_channels)
        _add_parameter(self, "weight", (rows, columns // groups, *kernel_size), device, dtype)
        _add_parameter(self, "bias", (out_channels,), device, dtype, bias)
        self.reset_parameters()

    def _total_padding(self) -> list[int]:
        """Returns the padding of each spatial dimension, with both sides added together."""
        if not isinstance(self.padding, str):
            return [2 * n for n in self.padding]
        is_same = choice("padding", self.padding, "valid", "same") == 1
        if is_same and set(self.stride) != {1}:
            raise ArgumentError(f"the padding 'same' needs a stride of 1, not {self.stride}")
        return [step * (n - 1) if is_same else 0 for step, n in zip(self.dilation, self.kernel_size)]

    def reset_parameters(self) -> None:
        _C._nn.reset_uniformly([self.weight, self.bias], math.prod(self.weight.shape[1:]))

    def _convolve(self, function: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.padding_mode == "zeros":
            return function(input, weight, bias, self.stride, self.padding, self.dilation, self.groups)
        padded = F.pad(input, self._reversed_padding_repeated_twice, self.padding_mode)
        return function(padded, weight, bias, self.stride, 0, self.dilation, self.groups)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, bias={self.bias is not None}"


class Conv1d(_ConvNd):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] = 1,
        padding: str | int | Sequence[int] = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        kernel = repeated(kernel_size, 1)
        super().__init__(
            in_channels,
            out_channels,
            kernel,
            stride,
            padding,
            dilation,
            False,
            0,
            groups,
            bias,
            padding_mode,
            device,
            dtype,
        )

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self._convolve(F.conv1d, input, weight, bias)

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.weight, self.bias)


class Conv2d(_ConvNd):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] = 1,
        padding: str | int | Sequence[int] = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        kernel = repeated(kernel_size, 2)
        super().__init__(
            in_channels,
            out_channels,
            kernel,
            stride,
            padding,
            dilation,
            False,
            0,
            groups,
            bias,
            padding_mode,
            device,
            dtype,
        )

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self._convolve(F.conv2d, input, weight, bias)

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.weight, self.bias)


class Conv3d(_ConvNd):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] = 1,
        padding: str | int | Sequence[int] = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        kernel = repeated(kernel_size, 3)
        super().__init__(
            in_channels,
            out_channels,
            kernel,
            stride,
            padding,
            dilation,
            False,
            0,
            groups,
            bias,
            padding_mode,
            device,
            dtype,
        )

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self._convolve(F.conv3d, input, weight, bias)

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.weight, self.bias)


class _ConvTransposeNd(_ConvNd):
    def _output_padding(
        self,
        input: Tensor,
        output_size: Sequence[int] | None,
        stride: Sequence[int],
        padding: Sequence[int],
        kernel_size: Sequence[int],
        num_spatial_dims: int,
        dilation: Sequence[int] | None = None,
    ) -> Sequence[int]:
        """Returns the output padding that gives `output_size`, or the layer's own if no size is given."""
        if output_size is None:
            return self.output_padding
        dims = num_spatial_dims
        if len(output_size) not in (dims, input.ndim):
            raise ArgumentError(f"output_size must have {dims} or {input.ndim} numbers, not {output_size}")
        columns = zip(input.shape[-dims:], stride, padding, kernel_size, dilation or [1] * dims)
        minimum = [
            (n - 1) * step - 2 * pad + spacing * (kernel - 1) + 1 for n, step, pad, kernel, spacing in columns
        ]
        extra = [wanted - n for wanted, n in zip(output_size[-dims:], minimum)]
        if not all(0 <= n < step for n, step in zip(extra, stride)):
            raise ArgumentError(
                f"output_size must be {minimum}, or less than a stride more, not {output_size}"
            )
        return extra

    def _convolve_transposed(self, function: Any, input: Tensor, output_size: Sequence[int] | None) -> Tensor:
        dims = len(self.kernel_size)
        extra = self._output_padding(
            input, output_size, self.stride, self.padding, self.kernel_size, dims, self.dilation
        )
        return function(
            input, self.weight, self.bias, self.stride, self.padding, extra, self.groups, self.dilation
        )


class ConvTranspose1d(_ConvTransposeNd):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] = 0,
        output_padding: int | Sequence[int] = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: int | Sequence[int] = 1,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        kernel = repeated(kernel_size, 1)
        super().__init__(
            in_channels,
            out_channels,
            kernel,
            stride,
            padding,
            dilation,
            True,
            output_padding,
            groups,
            bias,
            padding_mode,
            device,
            dtype,
        )

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        return self._convolve_transposed(F.conv_transpose1d, input, output_size)


class ConvTranspose2d(_ConvTransposeNd):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] = 0,
        output_padding: int | Sequence[int] = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: int | Sequence[int] = 1,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        kernel = repeated(kernel_size, 2)
        super().__init__(
            in_channels,
            out_channels,
            kernel,
            stride,
            padding,
            dilation,
            True,
            output_padding,
            groups,
            bias,
            padding_mode,
            device,
            dtype,
        )

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        return self._convolve_transposed(F.conv_transpose2d, input, output_size)


class ConvTranspose3d(_ConvTransposeNd):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] = 0,
        output_padding: int | Sequence[int] = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: int | Sequence[int] = 1,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        kernel = repeated(kernel_size, 3)
        super().__init__(
            in_channels,
            out_channels,
            kernel,
            stride,
            padding,
            dilation,
            True,
            output_padding,
            groups,
            bias,
            padding_mode,
            device,
            dtype,
        )

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        return self._convolve_transposed(F.conv_transpose3d, input, output_size)
