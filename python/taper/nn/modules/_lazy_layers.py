"""Linear, convolution and norm layers that take their number of input features from their first input."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..._C import Tensor
from .._checks import ArgumentError, check_rank
from ..parameter import UninitializedBuffer, UninitializedParameter
from .batchnorm import BatchNorm1d, BatchNorm2d, BatchNorm3d, _NormBase
from .conv import Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d
from .instancenorm import InstanceNorm1d, InstanceNorm2d, InstanceNorm3d
from .lazy import LazyModuleMixin
from .linear import Linear

__all__ = [
    "LazyBatchNorm1d",
    "LazyBatchNorm2d",
    "LazyBatchNorm3d",
    "LazyConv1d",
    "LazyConv2d",
    "LazyConv3d",
    "LazyConvTranspose1d",
    "LazyConvTranspose2d",
    "LazyConvTranspose3d",
    "LazyInstanceNorm1d",
    "LazyInstanceNorm2d",
    "LazyInstanceNorm3d",
    "LazyLinear",
]

_Sizes = int | Sequence[int]


class _LazyLayer(LazyModuleMixin):
    """Builds its layer with no input features, and replaces the layer's tensors with uninitialized ones."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._is_built = False
        super().__init__(*args, **kwargs)
        del self._is_built
        for name, tensor in (*self.named_parameters(), *self.named_buffers()):
            if name != "num_batches_tracked":
                kind = UninitializedParameter if name in self._parameters else UninitializedBuffer
                setattr(self, name, kind(device=tensor.device, dtype=tensor.dtype))

    def reset_parameters(self) -> None:
        if getattr(self, "_is_built", True) and not self.has_uninitialized_params():
            super().reset_parameters()  # type: ignore[misc]


class LazyLinear(_LazyLayer, Linear):
    cls_to_become = Linear

    def __init__(self, out_features: int, bias: bool = True, device: Any = None, dtype: Any = None) -> None:
        super().__init__(0, out_features, bias, device, dtype)

    def initialize_parameters(self, input: Tensor) -> None:
        self._materialize(weight=(self.out_features, input.size(-1)), bias=(self.out_features,))
        self.in_features = self.weight.size(1)


class _LazyConvolution(_LazyLayer):
    def initialize_parameters(self, input: Tensor, *args: Any, **kwargs: Any) -> None:
        dims = len(self.kernel_size)
        check_rank(type(self).__name__, input, dims + 1, dims + 2)
        inputs = input.size(-dims - 1)
        if inputs % self.groups:
            raise ArgumentError(f"{inputs} channels cannot form {self.groups} groups")
        rows, columns = (inputs, self.out_channels) if self.transposed else (self.out_channels, inputs)
        self._materialize(weight=(rows, columns // self.groups, *self.kernel_size), bias=(self.out_channels,))
        self.in_channels = self.weight.size(0) if self.transposed else self.weight.size(1) * self.groups


class _LazyConv(_LazyConvolution):
    def __init__(
        self,
        out_channels: int,
        kernel_size: _Sizes,
        stride: _Sizes = 1,
        padding: str | _Sizes = 0,
        dilation: _Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        window = kernel_size, stride, padding, dilation
        super().__init__(0, out_channels, *window, groups, bias, padding_mode, device, dtype)


class _LazyConvTranspose(_LazyConvolution):
    def __init__(
        self,
        out_channels: int,
        kernel_size: _Sizes,
        stride: _Sizes = 1,
        padding: _Sizes = 0,
        output_padding: _Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: _Sizes = 1,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        window = kernel_size, stride, padding, output_padding
        super().__init__(0, out_channels, *window, groups, bias, dilation, padding_mode, device, dtype)


class _LazyNorm(_LazyLayer, _NormBase):
    def __init__(
        self,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(0, eps, momentum, affine, track_running_stats, device, dtype, bias=bias)

    def _channel_dim(self) -> int:
        return 1

    def initialize_parameters(self, input: Tensor) -> None:
        self._check_input_dim(input)
        self.num_features = input.size(self._channel_dim())
        names = "weight", "bias", "running_mean", "running_var"
        self._materialize(**dict.fromkeys(names, (self.num_features,)))


class _LazyInstanceNorm(_LazyNorm):
    def _channel_dim(self) -> int:
        return -self._get_no_batch_dim()


class LazyConv1d(_LazyConv, Conv1d):
    cls_to_become = Conv1d


class LazyConv2d(_LazyConv, Conv2d):
    cls_to_become = Conv2d


class LazyConv3d(_LazyConv, Conv3d):
    cls_to_become = Conv3d


class LazyConvTranspose1d(_LazyConvTranspose, ConvTranspose1d):
    cls_to_become = ConvTranspose1d


class LazyConvTranspose2d(_LazyConvTranspose, ConvTranspose2d):
    cls_to_become = ConvTranspose2d


class LazyConvTranspose3d(_LazyConvTranspose, ConvTranspose3d):
    cls_to_become = ConvTranspose3d


class LazyBatchNorm1d(_LazyNorm, BatchNorm1d):
    cls_to_become = BatchNorm1d


class LazyBatchNorm2d(_LazyNorm, BatchNorm2d):
    cls_to_become = BatchNorm2d


class LazyBatchNorm3d(_LazyNorm, BatchNorm3d):
    cls_to_become = BatchNorm3d


class LazyInstanceNorm1d(_LazyInstanceNorm, InstanceNorm1d):
    cls_to_become = InstanceNorm1d


class LazyInstanceNorm2d(_LazyInstanceNorm, InstanceNorm2d):
    cls_to_become = InstanceNorm2d


class LazyInstanceNorm3d(_LazyInstanceNorm, InstanceNorm3d):
    cls_to_become = InstanceNorm3d
