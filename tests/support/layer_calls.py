"""The names in which the tests of taper.nn write their cases, for either library."""

import torch

from oracle import data


def names_for(library):
    """x() is data, i() indices and m() a mask. The list receives each x(), which requires grad."""
    made = []

    def x(*shape):
        made.append(data(library, *shape, seed=len(made), grad=True))
        return made[-1]

    def i(high, *shape):
        return (data(library, *shape).abs() * 100).long() % high

    def m(*shape):
        return (data(library, *shape) > 0.3) & (library.arange(shape[-1]) > 0)

    return {"torch": library, "nn": library.nn, "F": library.nn.functional, "x": x, "i": i, "m": m}, made


def gradients(library, outputs, inputs):
    outputs = [t for t in torch.utils._pytree.tree_leaves(outputs) if t is not None and t.requires_grad]
    total = sum((t * data(library, *t.shape)).sum() for t in outputs)
    return library.autograd.grad(total, inputs, allow_unused=True)


def with_known_state(library, module):
    """Gives the floating-point parameters and buffers the same values in either library."""
    for seed, (name, t) in enumerate(module.state_dict().items(), 100):
        if t.is_floating_point():
            values = data(library, *t.shape, seed=seed) / 2
            t.copy_(values.abs() + 0.5 if name.endswith("running_var") else values)
    return module
