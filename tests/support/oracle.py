"""Moving values between PyTorch and Taper, and comparing results."""

import contextlib
import json
import os
import subprocess
from pathlib import Path

import torch

import taper
from trees import tree_leaves, tree_map, tree_map_only

COMMAND = Path(os.environ.get("TAPER_TEST_COMMAND", Path(taper.__file__).parent / "bin" / "taper"))
BUILD = Path(taper.__file__).parent.parent.parent
LIBRARY, EXAMPLES = BUILD / "src/libtaper.so", BUILD / "examples"
CUDA = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
ENUMS = (torch.dtype, torch.layout, torch.memory_format)


def whole_storage(tensor):
    return torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage().clone())


def copy_exactly(value):
    """A deep copy whose tensors keep their strides and offsets, gaps and overlaps included."""
    return tree_map_only(
        torch.Tensor,
        lambda t: t.new_empty(0).set_(t.untyped_storage().clone(), t.storage_offset(), t.shape, t.stride()),
        value,
    )


def to_taper(value, device="cpu"):
    """A deep copy in Taper's types."""

    def convert(leaf):
        if isinstance(leaf, torch.Tensor):
            storage = taper.from_dlpack(whole_storage(leaf)).to(device, copy=True)
            return storage.as_strided(list(leaf.shape), leaf.stride(), leaf.storage_offset())
        return getattr(taper, str(leaf).removeprefix("torch.")) if isinstance(leaf, ENUMS) else leaf

    return tree_map(convert, value)


def to_torch(value):
    return tree_map_only(taper.Tensor, lambda t: torch.from_dlpack(t.detach().to("cpu", copy=True)), value)


def assert_close_to_largest(actual, expected, tolerance=1e-4):
    """The bar for whole models: the largest error is under `tolerance` of the largest value."""
    actual, expected = tree_leaves(to_torch(actual)), tree_leaves(expected)
    assert len(actual) == len(expected)
    for got, want in zip(actual, expected):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        largest, error = want.abs().max().item(), (got - want).abs().max().item()
        assert 0 < largest < float("inf"), "the expected output is degenerate"
        assert error < tolerance * largest, f"error {error:.3g} against a largest value of {largest:.3g}"


def save(path, module, *args, decompose=False, **options):
    """Exports a module, or a plain function, and returns the path."""
    if not isinstance(module, torch.nn.Module):
        module = type("Function", (torch.nn.Module,), {"forward": staticmethod(module)})()
    program = torch.export.export(module, args, **options)
    torch.export.save(program.run_decompositions() if decompose else program, path)
    return path


def command(*arguments, status=0, **environment):
    result = subprocess.run(
        [COMMAND, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | environment,
        timeout=300,
    )
    assert result.returncode == status, result.stderr
    return result


def report(*arguments, **environment):
    return json.loads(command(*arguments, "--json", **environment).stdout)


ISAS = report("config")["instruction_sets"]


def assert_same_in_both(script, *args, rtol=1e-4, atol=1e-5):
    """Runs `script(torch, *args)`, and again with Taper in PyTorch's place."""

    def plain(result):
        leaves = tree_leaves(to_torch(result))
        return [x.detach() if isinstance(x, torch.Tensor) else x for x in leaves]

    expected, actual = plain(script(torch, *args)), plain(script(taper, *args))
    assert len(actual) == len(expected) > 0, (actual, expected)
    for i, (got, want) in enumerate(zip(actual, expected)):
        if want is None or isinstance(want, str):
            assert got == want
        else:
            torch.testing.assert_close(
                got, want, rtol=rtol, atol=atol, msg=lambda text, i=i: f"result {i}: {text}"
            )


def data(library, *shape, seed=0, grad=False):
    """The same normal values in either library."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return (values if library is torch else to_taper(values)).requires_grad_(grad)


def is_compiled():
    """Whether the latest call had its backward half planned, and did not record a tape as it ran."""
    return taper._C._latest_saved_bytes() >= 0


def loss_of(library, outputs):
    floats = [t for t in tree_leaves(outputs) if getattr(t, "requires_grad", False)]
    return sum((t * data(library, *t.shape)).sum() for t in floats)


@contextlib.contextmanager
def memory_limit(count):
    """Has Taper refuse to hold more than that many bytes in all."""
    default = taper.get_limit("memory_bytes")
    taper.set_limit("memory_bytes", count)
    try:
        yield
    finally:
        taper.set_limit("memory_bytes", default)
