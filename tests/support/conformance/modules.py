"""PyTorch's `module_db` through taper.nn: the constructor, the state dict, and both passes in both modes."""

import copy
import random
import warnings

import torch
from torch.testing._internal.common_modules import module_db
from torch.utils import _pytree as pytree

import taper
from oracle import loss_of, to_torch

from . import public
from .calls import copied

MODULES = {entry.module_cls.__name__: entry for entry in module_db}


def _layer_in_taper(leaf):
    """A stack is given a layer to copy, whose weights the state dict then brings."""
    if not isinstance(leaf, torch.nn.TransformerEncoderLayer):
        return public.in_taper(leaf)
    attention, activation = leaf.self_attn, public.in_taper(leaf.activation)
    sizes = attention.embed_dim, attention.num_heads, leaf.linear1.out_features, leaf.dropout.p
    options = leaf.norm1.eps, attention.batch_first, leaf.norm_first, leaf.linear1.bias is not None
    return taper.nn.TransformerEncoderLayer(*sizes, activation, *options)


def _without_dropout(module):
    """The libraries draw different numbers."""
    for part in module.modules():
        for name in ("p",) if "Dropout" in type(part).__name__ else ("dropout",):
            if isinstance(getattr(part, name, None), float):
                setattr(part, name, 0.0)
    return module


def _results(library, module, arguments):
    """The outputs, the gradients, and then the state."""
    args, kwargs = pytree.tree_map_only(
        library.Tensor, lambda t: t.detach().requires_grad_(t.is_floating_point()), arguments
    )
    # PyTorch has no gradient for some targets and masks, so only the first input asks for one.
    for t in pytree.tree_leaves((args[1:], kwargs)):
        if isinstance(t, library.Tensor):
            t.requires_grad_(False)
    inputs = [t for t in pytree.tree_leaves(args[:1]) if t.requires_grad] + list(module.parameters())
    outputs = module(*(arg.clone() if getattr(module, "inplace", False) else arg for arg in args), **kwargs)
    loss = loss_of(library, outputs)
    grads = library.autograd.grad(loss, inputs, materialize_grads=True) if inputs else ()
    return outputs, grads, dict(module.state_dict())


def check_sample(name, sample, training):
    made = sample.constructor_input.args, sample.constructor_input.kwargs
    given = sample.forward_input.args, sample.forward_input.kwargs
    theirs = MODULES[name].module_cls(*made[0], **made[1]).double()
    args, kwargs = pytree.tree_map(_layer_in_taper, copied(made, "cpu"))
    ours = getattr(taper.nn, name)(*args, **kwargs).double()
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert [key for key, _ in ours.named_modules()] == [key for key, _ in theirs.named_modules()]
    if name.startswith("Lazy"):
        # The first call must find the same sizes. The values that it draws then give way to PyTorch's.
        for module, (args, kwargs) in [(theirs, copied(given)), (ours, copied(given, "cpu"))]:
            module(*args, **kwargs)
        assert type(ours).__name__ == type(theirs).__name__
    ours.load_state_dict(theirs.state_dict())
    ours, theirs = (_without_dropout(module).train(training) for module in (copy.deepcopy(ours), theirs))
    expected, actual = _results(torch, theirs, copied(given)), _results(taper, ours, copied(given, "cpu"))
    assert public.nesting(actual[0]) == public.nesting(expected[0])
    torch.testing.assert_close(to_torch(actual), expected, equal_nan=True)


def check(name, share=None):
    """`share` picks that many samples in each mode, by a fixed seed. It returns how many were compared."""
    entry, count = MODULES[name], 0
    for training in (True, False):
        torch.manual_seed(0)
        with warnings.catch_warnings(action="ignore"):
            found = entry.module_inputs_func(entry, "cpu", torch.float64, False, training)
            samples = list(enumerate(found))
            if share:
                samples = random.Random(f"{name} {training}").sample(samples, min(share, len(samples)))
            for index, sample in samples:
                try:
                    check_sample(name, sample, training)
                except Exception as error:
                    where = f"{name}, sample {index} ({sample.desc}), training={training}"
                    raise AssertionError(
                        f"{where}: {error}\n    tools/conformance --modules {name}"
                    ) from error
                count += 1
    return count
