"""Exports a PyTorch module to an archive that Taper has run and compared with eager.

PyTorch is imported only when something is exported.
"""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import taper

from . import _detectors

__all__ = ["module"]

# The largest error, as a share of an output's largest value, by the bits in its coarsest float type.
# The check is for exports that are wrong, not for rounding. On Whisper's pretrained encoder, Taper and
# eager each lie 3e-5 from the float64 answer, and on some inputs over 1e-4 from each other.
_TOLERANCE = {16: 5e-2, 32: 1e-3, 64: 1e-3}


def _import_torch() -> Any:
    try:
        import torch
    except ImportError as error:
        raise taper.Error(f"exporting needs PyTorch (pip install torch), but: {error}") from error
    return torch


def _map_tensors(function: Any, values: Any) -> Any:
    torch = _import_torch()
    return torch.utils._pytree.tree_map_only(torch.Tensor, function, values)


def _resized(inputs: Any, sizes: Mapping[int, Any]) -> Any:
    """Copies of the inputs in which each axis has size sizes[axis](size), by repeating their entries."""
    torch = _import_torch()

    def resize(tensor: Any) -> Any:
        result = tensor.detach().clone()
        for axis, new_size in sizes.items():
            if -tensor.dim() <= axis < tensor.dim() and tensor.shape[axis] > 0:
                entries = torch.arange(max(new_size(tensor.shape[axis]), 1), device=tensor.device)
                result = result.index_select(axis, entries % tensor.shape[axis])
        return result

    return _map_tensors(resize, inputs)


@contextlib.contextmanager
def _for_inference(model: Any) -> Iterator[None]:
    """Puts the model in eval mode, and afterwards gives it back its modes and its buffers' values."""
    torch = _import_torch()
    modes = [(part, part.training) for part in model.modules()]
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for part, training in modes:
            part.training = training
        with torch.no_grad():
            for buffer, value in buffers:
                buffer.copy_(value)


def _compare(actual: Any, expected: Any, inputs: Any, bits: int) -> None:
    torch = _import_torch()
    leaves = torch.utils._pytree.tree_leaves
    shapes = [tuple(t.shape) for t in leaves(inputs) if isinstance(t, torch.Tensor)]
    for index, (got, want) in enumerate(zip(leaves(actual), leaves(expected), strict=True)):
        try:
            if not isinstance(want, torch.Tensor):
                assert got == want, f"{got} is not {want}"
                continue
            largest = (
                want.abs().nan_to_num(0, 0, 0).max().item()
                if want.is_floating_point() and want.numel()
                else 0
            )
            coarsest = min(bits, 8 * want.itemsize) if largest else bits
            torch.testing.assert_close(
                torch.from_dlpack(got),
                want.cpu(),
                rtol=0,
                atol=_TOLERANCE[coarsest] * largest,
                equal_nan=True,
            )
        except AssertionError as error:
            raise taper.Error(
                f"output {index} of the export differs from eager for inputs of shapes {shapes}: {error}"
            ) from None


def _verify(path: str, model: Any, examples: Any, dynamic: Sequence[int]) -> None:
    program = taper.load(path)
    floats = [p for p in model.parameters() if p.is_floating_point()]
    bits = min((8 * p.itemsize for p in floats), default=32)

    def run(inputs: Any) -> Any:
        return program(*_map_tensors(lambda t: t.detach().to("cpu", copy=True), inputs))

    _compare(run(examples), model(*_resized(examples, {})), examples, bits)
    # The model may take only some sizes, such as even ones or none past its positions.
    refusal = None
    for new_size in (lambda n: n + 1, lambda n: 2 * n, lambda n: n - 1, lambda n: n // 2) if dynamic else ():
        inputs = _resized(examples, dict.fromkeys(dynamic, new_size))
        try:
            actual = run(inputs)
        except taper.Error as error:
            refusal = refusal or str(error).removeprefix(f"{path}: ")
            continue
        return _compare(actual, model(*inputs), inputs, bits)
    if refusal:
        raise taper.Error(f"the export takes no shape but the example's: {refusal}")


def module(
    module: Any,
    *inputs: Any,
    path: str | os.PathLike[str],
    dynamic: Sequence[int] = (0,),
    extra_files: Mapping[str, str] | None = None,
) -> None:
    """Writes `module`, in eval mode, to the .pt2 archive `path`.

    `inputs` are example arguments. The axes in `dynamic` may vary in every input tensor that has them,
    even where the example's size is 1. The archive is run beside the module, on the example and at a
    second shape; if they disagree, this raises taper.Error and writes nothing.

    A torchvision detector takes a list of images. Their number is fixed, and so is axis 0, the channels.
    """
    torch = _import_torch()
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not a {type(module).__name__}")
    is_detector = _detectors.is_detector(module)
    dynamic = tuple(axis for axis in dynamic if axis != 0 or not is_detector)
    # Export fixes an axis of size 1. The copies also keep one tensor from standing for two inputs.
    examples = _resized(inputs, dict.fromkeys(dynamic, lambda n: max(n, 2)))
    shapes = torch.export.ShapesCollection()

    def mark(tensor: Any) -> None:
        rank = tensor.dim()
        shapes[tensor] = {axis % rank: torch.export.Dim.DYNAMIC for axis in dynamic if -rank <= axis < rank}

    _map_tensors(mark, examples)
    target = os.path.realpath(path)
    with _for_inference(module), tempfile.TemporaryDirectory(dir=os.path.dirname(target)) as folder:
        with _detectors.without_branches_on_counts() if is_detector else contextlib.nullcontext():
            exported = torch.export.export(module, examples, dynamic_shapes=shapes if dynamic else None)
        draft = os.path.join(folder, "model.pt2")
        torch.export.save(exported, draft, extra_files=dict(extra_files or {}))
        _verify(draft, module, examples, dynamic)
        os.replace(draft, target)
