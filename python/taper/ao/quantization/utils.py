"""Finds the inputs that each submodule of a model receives."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

from ... import _C, _quantize
from ...nn import _module


def get_fqn_to_example_inputs(
    model: _module.Module | _C.Program, example_inputs: Any
) -> dict[str, tuple[Any, ...]]:
    """Calls the model, and returns the inputs of each submodule by its name. The model's own name is "".

    A loaded program has no calls of submodules. For a program, a submodule's inputs are the tensors that
    it reads from outside itself, in the order of their first use.
    """
    args, kwargs = _quantize.as_call(example_inputs)
    if isinstance(model, _C.Program):
        return model._inputs_by_module(args, kwargs)
    inputs_by_name = {}

    def record(name: str, _: _module.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        inputs_by_name[name] = (*args, *kwargs.values())

    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            hook = module.register_forward_pre_hook(functools.partial(record, name), with_kwargs=True)
            hooks.callback(hook.remove)
        model(*args, **kwargs)
    return inputs_by_name
