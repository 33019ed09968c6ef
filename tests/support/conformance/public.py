"""An entry of `op_db` as a script would write it: as a function, a method, an operator and in place."""

import functools
import types
from dataclasses import dataclass

import torch

import taper
from trees import tree_map

from . import compare
from .calls import Mismatch, copied, tensors_in


def found_in(library, path):
    try:
        return functools.reduce(getattr, path.removeprefix("torch.").split("."), library)
    except AttributeError:
        raise Mismatch(f"Taper has no {path}") from None


def rebound(function, library):
    """A function of PyTorch's test suite, whose `torch` is that library, and which sets no seed."""
    names = function.__globals__ | {
        "torch": library,
        "F": library.nn.functional,
        "wrapper_set_seed": lambda op, *args, **kwargs: op(*args, **kwargs),
    }
    made = types.FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)
    made.__kwdefaults__ = function.__kwdefaults__
    return made


def is_from_the_suite(function):
    return isinstance(function, types.FunctionType) and function.__module__.startswith("torch.testing")


def in_taper(leaf):
    """An argument that is code: an activation, a distance or a layer."""
    if is_from_the_suite(leaf):
        return rebound(leaf, taper)
    if isinstance(leaf, torch.nn.Module):
        return found_in(taper.nn, type(leaf).__name__)()
    if isinstance(leaf, (types.FunctionType, types.BuiltinFunctionType)):
        return found_in(taper.nn.functional, leaf.__name__)
    return leaf


def spellings(entry):
    """For each way to call the entry: a function from a library to its callable, and whether that writes."""
    if is_from_the_suite(entry.op):
        yield functools.partial(rebound, entry.op), False
    elif not entry.name.startswith("__"):
        yield functools.partial(found_in, path=entry.name), False
    for alias in entry.aliases:
        yield functools.partial(found_in, path=alias.name), False
        for method, writes in ((alias.method_variant, False), (alias.inplace_variant, True)):
            if method is not None:
                yield functools.partial(found_in, path=f"Tensor.{method.__name__}"), writes
    for variant, writes in ((entry.method_variant, False), (entry.inplace_variant, True)):
        if is_from_the_suite(variant):
            yield functools.partial(rebound, variant), writes
        elif hasattr(variant, "__name__") and variant is getattr(torch.Tensor, variant.__name__, None):
            yield functools.partial(found_in, path=f"Tensor.{variant.__name__}"), writes
    if entry.name.startswith("__") and entry.method_variant is None:
        yield functools.partial(found_in, path=f"Tensor.{entry.name}"), False
    for variant, writes in ((entry.operator_variant, False), (entry.inplace_operator_variant, True)):
        if variant is not None:
            yield (lambda _, variant=variant: variant), writes


@dataclass
class PublicCall:
    """It has what `compare` reads of a Call."""

    name: str
    spelling: object
    arguments: tuple
    writes: bool
    raises: bool = False
    operator = types.SimpleNamespace(tags=())

    def theirs(self, arguments):
        return self.spelling(torch)(*arguments[0], **arguments[1])

    def ours(self, arguments):
        args, kwargs = tree_map(in_taper, arguments)
        try:
            return self.spelling(taper)(*args, **kwargs)
        except (AttributeError, ValueError) as error:
            raise Mismatch(repr(error)) from error


def calls(entry, arguments, is_error=False):
    """Those that PyTorch takes, or with `is_error` the first if PyTorch refuses it."""
    for spelling, writes in spellings(entry):
        call = PublicCall(f"aten::{entry.name.replace('.', '_')}", spelling, arguments, writes)
        try:
            call.theirs(copied(arguments))
        except Exception:
            call.raises = True
        if call.raises == is_error:
            yield call
        if is_error:
            return


def nesting(results):
    """The containers around the results, with the names of their fields."""
    if not isinstance(results, (tuple, list)):
        return None
    fields = getattr(results, "_fields", None) or getattr(results, "__match_args__", None)
    return isinstance(results, tuple), fields, [nesting(item) for item in results]


def _tracked(results):
    return [t.requires_grad for t in tensors_in(results)]


def _plain(results):
    return tuple(results) if isinstance(results, (torch.Size, taper.Size)) else results


def check_values(call, device):
    if call.raises:
        try:
            call.ours(copied(call.arguments, device))
        except (Mismatch, *compare.REFUSALS):
            return
        raise Mismatch("PyTorch refuses the call, and Taper takes it")
    answer, arguments = compare.Answer(call), copied(call.arguments, device)
    results = call.ours(arguments)
    if nesting(results) != nesting(answer.results):
        raise Mismatch(f"the results are nested as {nesting(results)}, not {nesting(answer.results)}")
    if _tracked(results) != _tracked(answer.results):
        raise Mismatch("other results require grad than in PyTorch")
    answer.results = _plain(answer.results)
    answer.check(_plain(results), arguments)
    if call.writes and answer.results is answer.after[0][0] and results is not arguments[0][0]:
        raise Mismatch("the result is not the tensor that was written")
