"""Which calls each entry of `op_db` gives for each column, and the list of known failures."""

import fnmatch
import functools
import itertools
import random
import re
import warnings
from pathlib import Path

import numpy as np
import torch
from torch.testing._internal import common_utils
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo import core as opinfo_core
from torch.utils import _pytree as pytree

import taper

from . import compare, public
from .calls import Mismatch, copied, record


def _seed(seed):
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


# PyTorch's own format the whole stack for each sample: to find a unittest method, and to seed absent GPUs.
common_utils.extract_test_fn = opinfo_core.extract_test_fn = lambda: None
common_utils.set_rng_seed = _seed

DTYPES = ("float32", "float64", "int64", "bool", "bfloat16", "complex64")
COLUMNS = (*DTYPES, "reference", "compiled", "gradient", "in-place", "out", "meta", "errors", "python")
ENTRIES = {e.full_name: e for e in op_db if e.supported_dtypes("cpu") and "sparse" not in e.full_name}
KNOWN_FILE = Path(__file__).with_name("known_failures.txt")


@functools.cache
def known_failures():
    """From (entry, column) to the reason."""
    known, reason = {}, ""
    for line in KNOWN_FILE.read_text().splitlines():
        if line.startswith(" "):
            name, *columns = line.split()
            assert fnmatch.filter(ENTRIES, name) and set(columns) <= set(COLUMNS), line
            known |= dict.fromkeys(itertools.product(fnmatch.filter(ENTRIES, name), columns), reason)
        elif line and not line.startswith("#"):
            reason = line
    return known


def _arguments(sample):
    return (sample.input, *sample.args), sample.kwargs


def usual_dtype(entry):
    supported = entry.supported_dtypes("cpu")
    return (
        torch.float32 if torch.float32 in supported else min(supported, key=lambda t: (-t.itemsize, str(t)))
    )


def _out_calls(entry, arguments):
    """With tensors to write that fit, have gaps, must be resized, or cannot hold the result."""
    args, kwargs = copied(arguments)
    results = entry.op(*args, **kwargs)
    if not isinstance(results, (torch.Tensor, tuple, list)):
        return
    for make in (
        torch.ones_like,
        lambda t: t.new_ones(*t.shape, 2)[..., 0],
        lambda t: t.new_ones(0),
        lambda t: t.new_ones(t.numel() + 1),
        lambda t: torch.ones_like(t, dtype=torch.int64),
    ):
        out = (
            make(results)
            if isinstance(results, torch.Tensor)
            else tuple(pytree.tree_map(make, list(results)))
        )
        yield from record(entry.op, (arguments[0], arguments[1] | {"out": out}), levels=[True])


def _public_cases(entry):
    """Gradients and errors are those of the operators, except where a function is more than an operator."""
    if entry.name.startswith(("torch.", "jiterator")) or re.match(r"_[a-z]|.*_backward", entry.name):
        return

    def each(check, samples, **options):
        return ((check, functools.partial(public.calls, entry, _arguments(s), **options)) for s in samples)

    usual = usual_dtype(entry)
    yield from each(public.check_values, entry.sample_inputs("cpu", usual))
    for dtype in sorted({torch.int64, torch.complex64} & entry.supported_dtypes("cpu") - {usual}, key=str):
        yield from each(public.check_values, itertools.islice(entry.sample_inputs("cpu", dtype), 10))
    if entry.name.startswith("nn.functional") or entry.name in taper._functions.OPERATOR_REPLACEMENTS:
        if entry.supports_autograd and torch.float64 in entry.supported_backward_dtypes("cpu"):
            yield from each(compare.check_gradients, entry.sample_inputs("cpu", torch.float64))
        refused = entry.error_inputs("cpu") if entry.error_inputs_func else ()
        yield from each(public.check_values, (e.sample_input for e in refused), is_error=True)


def cases(entry, column):
    """Yields (check, function that records the calls). It yields nothing where the column does not apply."""
    supported, usual = entry.supported_dtypes("cpu"), usual_dtype(entry)

    def each(check, samples, calls=lambda arguments: record(entry.op, arguments)):
        return ((check, functools.partial(calls, _arguments(sample))) for sample in samples)

    def above(function):
        return lambda arguments: record(function, arguments, levels=[True])

    def errors(check):
        found = entry.error_inputs("cpu") if entry.error_inputs_func else ()
        return each(
            check, (e.sample_input for e in found), lambda a: [c for c in above(entry.op)(a) if c.raises]
        )

    if column in DTYPES and getattr(torch, column) in supported:
        yield from each(compare.check_values, entry.sample_inputs("cpu", getattr(torch, column)))
    elif column == "reference" and entry.reference_inputs_func:
        yield from each(compare.check_values, entry.reference_inputs("cpu", usual))
    elif column == "compiled":
        yield from each(compare.check_compiled, entry.sample_inputs("cpu", usual))
    elif column == "gradient" and entry.supports_autograd:
        for dtype in (torch.float64, torch.complex128):
            if dtype in entry.supported_backward_dtypes("cpu"):
                yield from each(
                    compare.check_gradients,
                    entry.sample_inputs("cpu", dtype, requires_grad=True),
                    above(entry.op),
                )
    elif column == "in-place" and entry.inplace_variant:
        yield from each(compare.check_values, entry.sample_inputs("cpu", usual), above(entry.inplace_variant))
    elif column == "out" and entry.supports_out:
        yield from each(
            compare.check_values, entry.sample_inputs("cpu", usual), functools.partial(_out_calls, entry)
        )
    elif column == "meta":
        yield from each(compare.check_meta, entry.sample_inputs("cpu", usual))
        yield from errors(compare.check_meta)
    elif column == "errors":
        yield from errors(compare.check_values)
    elif column == "python":
        yield from _public_cases(entry)


def run(name, column, device="cpu", only=None, share=None):
    """None if there is no call to compare, and otherwise "" or the first failure.

    `only` picks one sample. `share` picks that many, by a fixed seed, among the first hundred.
    """
    outcome = None
    with warnings.catch_warnings(action="ignore"), torch.backends.mkldnn.flags(enabled=False):
        _seed(0)
        chosen = enumerate(cases(ENTRIES[name], column))
        if share:
            first = list(itertools.islice(chosen, 100))
            chosen = random.Random(name + column).sample(first, min(share, len(first)))
        for index, (check, calls) in chosen:
            call = None
            try:
                for call in calls() if only in (None, index) else ():
                    outcome = ""
                    check(call, device)
            except (Mismatch, *compare.REFUSALS) as error:
                repeat = f"tools/conformance {name} --column {column} --sample {index} --device {device}"
                return f"{call.name if call else name}: {' '.join(str(error).split())[:300]}\n    {repeat}"
    return outcome


def surprise(name, column, outcome):
    """What the list of known failures does not expect of this outcome, or None."""
    if (name, column) not in known_failures():
        return outcome or None
    return None if outcome else f"{name} no longer fails in {column}. Take it out of {KNOWN_FILE.name}"
