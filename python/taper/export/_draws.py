"""Runs an exported graph in PyTorch with the random numbers that Taper would draw."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils import _pytree as pytree

import taper

from ._examples import map_tensors, tensors_in


def to_taper(tensor: Any) -> taper.Tensor:
    return taper.from_dlpack(tensor.detach().to("cpu", copy=True))


def to_torch(tensor: taper.Tensor) -> Any:
    return torch.from_dlpack(tensor.detach()).clone()


def draws_numbers(operator: Any, args: Any, kwargs: Any) -> bool:
    """Returns whether this call of an ATen operator draws random numbers.

    Dropout, for example, does so only in training and with a probability above 0.
    """
    if torch.Tag.nondeterministic_seeded not in getattr(operator, "tags", ()):
        return False
    parameters = operator._schema.arguments
    given = {p.name: p.default_value for p in parameters if p.has_default_value()}
    given.update(zip((p.name for p in parameters), args))
    given.update(kwargs)
    switches = ("train", "p", "dropout") if "train" in given else ("training", "dropout_p")
    return all(given[name] for name in switches if given.get(name) is not None)


def is_random(exported: Any) -> bool:
    graphs = [module.graph for module in exported.graph_module.modules() if hasattr(module, "graph")]
    nodes = (node for graph in graphs for node in graph.nodes)
    return any(draws_numbers(node.target, node.args, node.kwargs) for node in nodes)


def _taper_value(value: Any) -> Any:
    """Converts an argument that is not a tensor from PyTorch's type to Taper's."""
    if isinstance(value, (torch.dtype, torch.layout, torch.memory_format)):
        return getattr(taper, str(value).removeprefix("torch."))
    return "cpu" if isinstance(value, torch.device) else value


class _InTaper(torch.autograd.Function):
    """Runs one operator inside a PyTorch graph, taking its results and gradients from Taper."""

    @staticmethod
    def forward(context: Any, operator: Any, arguments: Any, *tensors: Any) -> tuple[Any, ...]:
        context.inputs = [to_taper(t).requires_grad_(t.requires_grad) for t in tensors]
        if tensors:
            context.device = tensors[0].device
        else:  # A factory function names its device among the keyword arguments.
            context.device = arguments[1].get("device") or "cpu"
        # The operator gets copies, because it may write to an argument, and a leaf must not be written.
        copies = iter([t.clone() for t in context.inputs])
        with_copies = map_tensors(lambda _: next(copies), arguments)
        args, kwargs = pytree.tree_map(_taper_value, with_copies)
        name, overload = operator.__name__.split(".")
        results = getattr(getattr(taper.ops.aten, name), overload)(*args, **kwargs)
        context.results = list(results) if isinstance(results, tuple) else [results]
        return tuple(to_torch(result).to(context.device) for result in context.results)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[Any, ...]:
        pairs = [(r, to_taper(g)) for r, g in zip(context.results, gradients) if r.requires_grad]
        if pairs:
            taper.autograd.backward([r for r, _ in pairs], [g for _, g in pairs])
        input_grads = (
            None if t.grad is None else to_torch(t.grad).to(context.device) for t in context.inputs
        )
        return (None, None, *input_grads)


class TaperDraws(torch.overrides.TorchFunctionMode):
    """Sends each random operator to Taper. The graph calls them in the same order as Taper's program does."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not draws_numbers(function, args, kwargs):
            return function(*args, **kwargs)
        results = _InTaper.apply(function, (args, kwargs), *tensors_in((args, kwargs)))
        alias = function._schema.arguments[0].alias_info
        if alias is not None and alias.is_write:
            return args[0].copy_(results[0])
        return results[0] if len(results) == 1 else results
