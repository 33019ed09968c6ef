"""Calls a module or a program as a function of its weights, as in `torch.func`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from . import _C
from ._C import Tensor
from .nn._module import Module

__all__ = ["functional_call"]


def functional_call(
    module: Module | _C.Program,
    parameter_and_buffer_dicts: Mapping[str, Tensor] | Sequence[Mapping[str, Tensor]],
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    *,
    tie_weights: bool = True,
    strict: bool = False,
) -> Any:
    """Calls `module` with the given tensors in place of the parameters and buffers that have the
    same names.
    """
    given = parameter_and_buffer_dicts
    parts = [given] if isinstance(given, Mapping) else given
    tensors = {name: t for part in parts for name, t in part.items()}
    if len(tensors) < sum(map(len, parts)):
        raise ValueError("a name appears in more than one of the dicts")
    if args is None:
        args = ()
    elif not isinstance(args, tuple):
        args = (args,)
    if strict:
        weights = (*module.named_parameters(), *module.named_buffers())
        missing = [name for name, _ in weights if name not in tensors]
        if missing:
            raise _C.Error(f"these weights were not given: {', '.join(missing)}")
    if isinstance(module, _C.Program):
        return module._call_with(tensors, tie_weights, args, kwargs or {})

    # For each weight's full name: the dict that holds the weight, its key in that dict, and its own tensor.
    slots = {}
    for prefix, submodule in module.named_modules(remove_duplicate=False):
        for group in (submodule._parameters, submodule._buffers):
            for name, t in group.items():
                slots[f"{prefix}.{name}" if prefix else name] = (group, name, t)
    tied: dict[Tensor, Tensor] = {}  # The replacement for an original tensor, under all of its names.
    for name, t in tensors.items():
        if name not in slots:
            raise _C.Error(f"there is no parameter or buffer {name!r}")
        original = slots[name][2]
        if tie_weights and original is not None and tied.setdefault(original, t) is not t:
            raise _C.Error(f"{name!r} is tied to a weight that was given another value")
    try:
        for path, (group, name, original) in slots.items():
            default = None if original is None else tied.get(original, original)
            group[name] = tensors.get(path, default)
        return module(*args, **(kwargs or {}))
    finally:
        for group, name, original in slots.values():
            group[name] = original
