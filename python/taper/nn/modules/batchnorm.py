"""Batch normalization layers."""

from __future__ import annotations

from typing import Any

from ... import _C, _optional
from ..._C import Tensor
from ...ops import aten
from .. import functional as F
from .. import init
from .._checks import check_rank
from .._module import Module, as_module
from .utils import _add_parameter, _Layer

__all__ = ["BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "SyncBatchNorm"]


class _NormBase(_Layer):
    __constants__ = ("num_features", "eps", "momentum", "affine", "track_running_stats")
    _version = 2
    _optional_state = ("num_batches_tracked",)  # Older checkpoints have no such count.
    _ranks: tuple[int, ...] = ()  # The numbers of dimensions that an input may have.

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.num_features = num_features
        self.eps = eps
        self.momentum = momentum
        self.affine = affine
        self.track_running_stats = track_running_stats
        _add_parameter(self, "weight", (num_features,), device, dtype, affine)
        _add_parameter(self, "bias", (num_features,), device, dtype, affine and bias)
        buffers = {
            "running_mean": aten.zeros(num_features, device=device, dtype=dtype),
            "running_var": aten.ones(num_features, device=device, dtype=dtype),
            "num_batches_tracked": aten.zeros((), device=device, dtype=_C.dtype.int64),
        }
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer if track_running_stats else None)
        self.reset_parameters()

    def reset_running_stats(self) -> None:
        if self.track_running_stats:
            init.zeros_(self.running_mean)
            init.ones_(self.running_var)
            init.zeros_(self.num_batches_tracked)

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        if self.weight is not None:
            init.ones_(self.weight)
        if self.bias is not None:
            init.zeros_(self.bias)

    def _check_input_dim(self, input: Tensor) -> None:
        if self._ranks:
            check_rank(type(self).__name__, input, *self._ranks)


class _BatchNorm(_NormBase):
    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        mean = self.running_mean
        variance = self.running_var
        momentum = self.momentum
        if self.training and not self.track_running_stats:
            mean = variance = None
        elif self.training and self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
            if momentum is None:
                momentum = 1 / float(self.num_batches_tracked)
        use_input_stats = self.training or (mean is None and variance is None)
        return self._normalize(input, mean, variance, use_input_stats, momentum or 0.0)

    def _normalize(
        self,
        input: Tensor,
        mean: Tensor | None,
        variance: Tensor | None,
        use_input_stats: bool,
        momentum: float,
    ) -> Tensor:
        return F.batch_norm(
            input, mean, variance, self.weight, self.bias, use_input_stats, momentum, self.eps
        )


class BatchNorm1d(_BatchNorm):
    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    _ranks = (4,)


class BatchNorm3d(_BatchNorm):
    _ranks = (5,)


class SyncBatchNorm(_BatchNorm):
    """A batch norm that, in training mode, takes its statistics over the batches of all ranks of a group.

    It runs on the CPU too. Outside a distributed job, it is an ordinary batch norm.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias)
        self.process_group = process_group

    def _check_input_dim(self, input: Tensor) -> None:
        if input.ndim < 2:
            raise ValueError(f"SyncBatchNorm takes an input of 2 dimensions or more, not {input.ndim}")

    def _normalize(
        self,
        input: Tensor,
        mean: Tensor | None,
        variance: Tensor | None,
        use_input_stats: bool,
        momentum: float,
    ) -> Tensor:
        from ...distributed._groups import is_initialized, require_group

        if self.training and is_initialized() and (group := require_group(self.process_group)).size() > 1:
            return _optional.distributed.sync_batch_norm(
                input, mean, variance, self.weight, self.bias, momentum, self.eps, group
            )
        return super()._normalize(input, mean, variance, use_input_stats, momentum)

    @classmethod
    def convert_sync_batchnorm(cls, module: Any, process_group: Any = None) -> Any:
        """Returns the module, with each batch norm replaced by a SyncBatchNorm that has the same tensors."""
        if not isinstance(module, _BatchNorm):
            parent: Module = as_module(module)
            for name, child in list(parent.named_children()):
                if (converted := cls.convert_sync_batchnorm(child, process_group)) is not child:
                    setattr(parent, name, converted)
            return module
        synced = cls(
            module.num_features,
            module.eps,
            module.momentum,
            module.affine,
            module.track_running_stats,
            process_group,
        )
        for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
            setattr(synced, name, getattr(module, name))
        return synced.train(module.training)
