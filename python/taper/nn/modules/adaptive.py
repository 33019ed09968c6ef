"""A softmax over many classes, which scores the rare ones in clusters and only where it must."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ... import _C
from ..._C import Tensor
from .._checks import ArgumentError
from .._containers import ModuleList, Sequential
from .._module import Module
from .linear import Linear

__all__ = ["AdaptiveLogSoftmaxWithLoss"]


class _ASMoutput(NamedTuple):
    output: Tensor
    loss: Tensor


class AdaptiveLogSoftmaxWithLoss(Module):
    def __init__(
        self,
        in_features: int,
        n_classes: int,
        cutoffs: Sequence[int],
        div_value: float = 4.0,
        head_bias: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        if any(cutoff != int(cutoff) for cutoff in cutoffs):
            raise ArgumentError(f"the cutoffs must be whole numbers, not {cutoffs}")
        self.cutoffs = [*map(int, cutoffs), n_classes]
        try:
            sizes = _C._nn.adaptive_tail_sizes(in_features, n_classes, self.cutoffs[:-1], div_value)
        except _C.Error as error:
            raise ArgumentError(str(error)) from None
        self.in_features = in_features
        self.n_classes = n_classes
        self.div_value = div_value
        self.head_bias = head_bias
        self.shortlist_size = self.cutoffs[0]
        self.n_clusters = len(sizes)
        self.head_size = self.shortlist_size + self.n_clusters
        self.head = Linear(in_features, self.head_size, head_bias, device, dtype)
        self.tail = ModuleList(
            Sequential(
                Linear(in_features, hidden, False, device, dtype),
                Linear(hidden, classes, False, device, dtype),
            )
            for hidden, classes in sizes
        )

    def reset_parameters(self) -> None:
        for layer in (self.head, *(layer for cluster in self.tail for layer in cluster)):
            layer.reset_parameters()

    def _softmax(self) -> Any:
        return _C._nn.AdaptiveSoftmax(self.cutoffs, self.head, self.tail)

    def forward(self, input_: Tensor, target_: Tensor) -> _ASMoutput:
        return _ASMoutput(*self._softmax().loss(input_, target_))

    def log_prob(self, input: Tensor) -> Tensor:
        return self._softmax().log_prob(input)

    def predict(self, input: Tensor) -> Tensor:
        return self._softmax().predict(input)
