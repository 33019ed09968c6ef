"""Stand-ins, during an export, for the parts of PyTorch that it cannot trace as they are."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch._decomp import decomposition_table

from . import _detectors


def _recurrent_shapes(
    input: Any,
    hidden: Any,
    parameters: Any,
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Any, ...]:
    states = hidden if isinstance(hidden, (list, tuple)) else [hidden]
    steps = input.transpose(0, 1) if batch_first else input
    output = states[0].new_empty(*steps.shape[:2], states[0].shape[-1] * (2 if bidirectional else 1))
    return (output.transpose(0, 1) if batch_first else output, *(s.new_empty(s.shape) for s in states))


@contextlib.contextmanager
def _recurrent_layers_of_any_length() -> Iterator[None]:
    """To find a recurrent layer's shapes, PyTorch unrolls it, which fixes its length. The graph keeps the
    operator whole, so the shapes are all that the export needs."""
    aten = torch.ops.aten
    operators = [aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input]
    with contextlib.ExitStack() as stack:
        for operator in operators:
            key = torch._C.DispatchKey.CompositeImplicitAutograd
            stack.callback(operator._dispatch_cache.clear)
            stack.enter_context(mock.patch.dict(operator.py_kernels, {key: _recurrent_shapes}))
            operator._dispatch_cache.clear()
        stack.enter_context(mock.patch.dict(decomposition_table, dict.fromkeys(operators, _recurrent_shapes)))
        yield


def _cumulative_batch_norm(norm: Any, input: Any) -> Any:
    """PyTorch's own makes a Python number of the count of batches."""
    norm._check_input_dim(input)
    mean, variance = torch.zeros_like(norm.running_mean), torch.zeros_like(norm.running_var)
    output = torch.nn.functional.batch_norm(
        input, mean, variance, norm.weight, norm.bias, True, 1.0, norm.eps
    )
    norm.num_batches_tracked.add_(1)
    share = norm.num_batches_tracked.to(mean.dtype).reciprocal()
    norm.running_mean.lerp_(mean, share)
    norm.running_var.lerp_(variance, share)
    return output


def _is_cumulative_batch_norm(part: Any) -> bool:
    return (
        type(part).forward is torch.nn.modules.batchnorm._BatchNorm.forward
        and part.training
        and part.track_running_stats
        and part.momentum is None
    )


@contextlib.contextmanager
def exportable(model: Any) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(_recurrent_layers_of_any_length())
        if _detectors.is_detector(model):
            stack.enter_context(_detectors.without_branches_on_counts())
        for norm in filter(_is_cumulative_batch_norm, model.modules()):
            stack.enter_context(
                mock.patch.object(norm, "forward", functools.partial(_cumulative_batch_norm, norm))
            )
        yield
