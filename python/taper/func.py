"""Function transforms, and the means to call a module or a program as a function of its weights, as in
`torch.func`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from . import _C
from ._C import Tensor
from ._rearrange import rearrange
from ._transforms import (
    debug_unwrap,
    functionalize,
    grad,
    grad_and_value,
    hessian,
    jacfwd,
    jacrev,
    jvp,
    linearize,
    vjp,
    vmap,
)
from .nn._module import Module
from .nn.modules.batchnorm import _BatchNorm
from .ops import aten

__all__ = [
    "debug_unwrap",
    "functional_call",
    "functionalize",
    "grad",
    "grad_and_value",
    "hessian",
    "jacfwd",
    "jacrev",
    "jvp",
    "linearize",
    "rearrange",
    "replace_all_batch_norm_modules_",
    "stack_module_state",
    "vjp",
    "vmap",
]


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


def stack_module_state(
    models: Sequence[Module | _C.Program],
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Stacks the parameters, and the buffers, of models of one kind, for an ensemble under vmap.

    The stacked parameters are new leaves, which an optimizer can train.
    """
    if len(models) == 0:
        raise _C.Error("stack_module_state: there must be a model")
    if len({(type(model), model.training) for model in models}) > 1:
        raise _C.Error("stack_module_state: the models must be of one class, and in one mode (train or eval)")

    def stacked(states: list[dict[str, Tensor]]) -> dict[str, Tensor]:
        if any(state.keys() != states[0].keys() for state in states):
            raise _C.Error("stack_module_state: the models' parameters and buffers must have the same names")
        result = {}
        for name, first in states[0].items():
            if any(state[name].requires_grad != first.requires_grad for state in states):
                raise _C.Error(f"stack_module_state: {name!r} must require grad in all the models or in none")
            result[name] = aten.stack([state[name].detach() for state in states])
            result[name].requires_grad_(first.requires_grad)
        return result

    parameters = stacked([dict(model.named_parameters()) for model in models])
    return parameters, stacked([dict(model.named_buffers()) for model in models])


def replace_all_batch_norm_modules_(root: Module) -> Module:
    """Makes each batch norm in `root` use its input's statistics alone, so that it writes to no buffer."""
    for module in root.modules():
        if isinstance(module, _BatchNorm) and module.track_running_stats:
            module.running_mean = module.running_var = module.num_batches_tracked = None
            module.track_running_stats = False
    return root
