"""Temporary replacements for the parts of PyTorch that torch.export cannot trace as they are."""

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
    """Returns empty results of the right shapes for aten.lstm, aten.gru and the plain RNN operators."""
    states = hidden if isinstance(hidden, (list, tuple)) else [hidden]
    time_major = input.transpose(0, 1) if batch_first else input
    directions = 2 if bidirectional else 1
    output = states[0].new_empty(*time_major.shape[:2], states[0].shape[-1] * directions)
    if batch_first:
        output = output.transpose(0, 1)
    return (output, *(state.new_empty(state.shape) for state in states))


@contextlib.contextmanager
def _recurrent_layers_of_any_length() -> Iterator[None]:
    """Keeps the sequence length of recurrent layers dynamic.

    To find a recurrent layer's shapes, PyTorch unrolls the layer, which fixes its length. The exported
    graph keeps the operator whole, so a function that gives only the shapes is enough.
    """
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
    """The forward of a batch norm with `momentum=None`.

    PyTorch's version converts the count of batches to a Python number, which cannot be traced.
    """
    norm._check_input_dim(input)
    mean = torch.zeros_like(norm.running_mean)
    variance = torch.zeros_like(norm.running_var)
    output = torch.nn.functional.batch_norm(
        input, mean, variance, norm.weight, norm.bias, True, 1.0, norm.eps
    )
    norm.num_batches_tracked.add_(1)
    batch_weight = norm.num_batches_tracked.to(mean.dtype).reciprocal()
    norm.running_mean.lerp_(mean, batch_weight)
    norm.running_var.lerp_(variance, batch_weight)
    return output


def _is_cumulative_batch_norm(module: Any) -> bool:
    return (
        type(module).forward is torch.nn.modules.batchnorm._BatchNorm.forward
        and module.training
        and module.track_running_stats
        and module.momentum is None
    )


def _slots(model: Any) -> Iterator[Any]:
    """Yields each `nn.Identity` outside the model's lists of blocks, such as a head that was left out.

    Such a module leaves no node, so a program could not put another in its place.
    """
    for name, module in model.named_modules():
        if type(module) is torch.nn.Identity and not any(part.isdigit() for part in name.split(".")):
            yield module


def _alias(input: Any) -> Any:
    return torch.ops.aten.alias(input) if isinstance(input, torch.Tensor) else input


@contextlib.contextmanager
def exportable(model: Any) -> Iterator[None]:
    """Applies every patch that the model needs, inside a `with` block."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(_recurrent_layers_of_any_length())
        if _detectors.is_detector(model):
            stack.enter_context(_detectors.without_branches_on_counts())
        for norm in filter(_is_cumulative_batch_norm, model.modules()):
            stack.enter_context(
                mock.patch.object(norm, "forward", functools.partial(_cumulative_batch_norm, norm))
            )
        for slot in _slots(model):
            stack.enter_context(mock.patch.object(slot, "forward", _alias))
        yield
