"""Running a line of Python in both libraries, and comparing what it gives.

A line is statements joined by semicolons, of which the last is an expression. In it, `t` is the library.
"""

import ast
import copy
import math
import pickle
import warnings

import numpy as np
import pytest
import torch

import taper
from oracle import data, to_torch

REFUSALS = (RuntimeError, TypeError, ValueError, IndexError, AssertionError)


def lines(text):
    """A line that starts with a space continues the one before."""
    return [line for line in text.replace("\n ", " ").splitlines() if line]


def run(line, t, setup=""):
    names = {"t": t, "nn": t.nn, "F": t.nn.functional, "np": np, "math": math, "copy": copy, "pickle": pickle}
    names["data"] = lambda *shape, **options: data(t, *shape, **options)
    *statements, last = ast.parse(f"{setup}\n{line}").body
    with warnings.catch_warnings(action="ignore"):
        exec(compile(ast.Module(statements, []), "<line>", "exec"), names)
        return eval(compile(ast.Expression(last.value), "<line>", "eval"), names)


def _sparse_parts(tensor):
    if tensor.is_sparse:
        merged = tensor.coalesce()
        return merged.indices(), merged.values()
    if tensor.is_sparse_csr:
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    return tensor.ccol_indices(), tensor.row_indices(), tensor.values()


def _plain_name(value):
    return str(value).removeprefix("taper.").removeprefix("torch.")


def assert_alike(ours, theirs, tolerance=1):
    """`tolerance` multiplies the tolerances of each dtype."""
    if isinstance(theirs, torch.Tensor):
        assert isinstance(ours, taper.Tensor)
        for attribute in ("dtype", "layout", "device", "requires_grad", "is_quantized"):
            assert _plain_name(getattr(ours, attribute)) == _plain_name(getattr(theirs, attribute)), attribute
        assert tuple(ours.shape) == tuple(theirs.shape)
        if theirs.is_quantized:
            assert_alike((ours.int_repr(), ours.dequantize()), (theirs.int_repr(), theirs.dequantize()))
        elif theirs.layout != torch.strided:
            assert_alike(*(_sparse_parts(tensor.detach()) for tensor in (ours, theirs)), tolerance)
        elif not theirs.is_meta:
            is_exact = not (theirs.is_floating_point() or theirs.is_complex())
            error = 0 if is_exact else tolerance * min(torch.finfo(theirs.dtype).eps * 50, 2e-2)
            torch.testing.assert_close(
                to_torch(ours), theirs.detach(), rtol=error, atol=error, equal_nan=True
            )
    elif isinstance(theirs, (tuple, list, dict)):
        assert isinstance(ours, next(kind for kind in (tuple, list, dict) if isinstance(theirs, kind)))
        for pair in zip(*(x.items() if isinstance(x, dict) else x for x in (ours, theirs)), strict=True):
            assert_alike(*pair, tolerance)
    elif isinstance(theirs, (torch.dtype, torch.layout, torch.device, torch.qscheme)):
        assert _plain_name(ours) == _plain_name(theirs)
    else:
        assert type(ours) is type(theirs)
        assert ours == (pytest.approx(theirs, rel=1e-6) if isinstance(theirs, float) else theirs)


def check_line(line, setup="", tolerance=1):
    expected = run(line, torch, setup)
    assert_alike(run(line, taper, setup), expected, tolerance)


def check_both_refuse(line, setup=""):
    for library in (torch, taper):
        with pytest.raises(REFUSALS):
            run(line, library, setup)
