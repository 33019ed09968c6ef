"""What one call of a model does, in PyTorch and in Taper, and whether two calls did the same."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils import _pytree as pytree

import taper

from ._draws import to_taper, to_torch
from ._examples import map_tensors, resized, shapes_of, tensors_in


class Mismatch(taper.Error):
    """The export does something else than the model."""


@dataclass(frozen=True)
class Tolerance:
    """The largest error, as a share of a tensor's largest value, or for a gradient of its norm."""

    values: float
    gradients: float


# For the graph against the model, both in PyTorch, which mostly run the same kernels.
IN_PYTORCH = Tolerance(1e-3, 2e-3)
# The check is for exports that are wrong, not for rounding. On Whisper's pretrained encoder, Taper and eager
# each lie 3e-5 from the float64 answer, and on some inputs over 1e-4 from each other. A gradient jumps
# wherever rounding moves a value across the corner of a ReLU.
IN_TAPER = Tolerance(1e-3, 5e-2)
IN_16_BITS = Tolerance(5e-2, 2e-1)


@dataclass
class Outcome:
    shapes: list[tuple[int, ...]]  # Of the inputs.
    outputs: list[Any]
    state: dict[str, Any]  # The buffers afterwards, and the parameters that the call wrote.
    gradients: dict[str, Any] = field(default_factory=dict)
    # For each custom autograd function that the call used: the parameters and inputs behind it.
    custom_functions: dict[str, set[str]] = field(default_factory=dict)


def _state_of(model: Any) -> dict[str, Any]:
    """Also the tensors that are plain attributes, as a key-value cache may be."""
    attributes = {
        f"{prefix}.{name}".lstrip("."): value
        for prefix, part in model.named_modules()
        for name, value in vars(part).items()
        if isinstance(value, torch.Tensor)
    }
    return attributes | dict(model.named_buffers(remove_duplicate=False))


@contextlib.contextmanager
def kept_as_it_is(model: Any, written_parameters: Sequence[Any] = ()) -> Iterator[None]:
    """Afterwards gives the model back its buffers, and those of its parameters, with their values."""
    tables = [table for part in model.modules() for table in (part._buffers, vars(part))]
    bindings = [(t, name, v) for t in tables for name, v in t.items() if isinstance(v, torch.Tensor)]
    tensors = {id(t): t for t in (*(value for *_, value in bindings), *written_parameters)}
    values = [(tensor, tensor.detach().clone()) for tensor in tensors.values()]
    try:
        yield
    finally:
        for table, name, tensor in bindings:
            table[name] = tensor
        for tensor, value in values:
            if not torch.equal(tensor, value):
                tensor.data.copy_(value)


def _probe(index: int, shape: Sequence[int]) -> Any:
    """The weights of an output's elements in the loss. With equal ones, a softmax would have no gradient."""
    return torch.randn(tuple(shape), generator=torch.Generator().manual_seed(index))


def _find_custom_functions(loss: Any, leaves: Mapping[str, Any]) -> dict[str, set[str]]:
    names: dict[int, set[str]] = {}
    for name, tensor in leaves.items():
        names.setdefault(id(tensor), set()).add(name)
    found: dict[str, set[str]] = {}
    pending, seen = [(loss.grad_fn, "")], set()
    while pending:
        step, function = entry = pending.pop()
        if step is None or entry in seen:
            continue
        seen.add(entry)
        # torch.library makes such a function for an operator's gradient, which taper.library supplies too.
        kind = type(step).__name__
        if isinstance(step, torch.autograd.function.BackwardCFunction) and not kind.startswith(
            "GeneratedBackward"
        ):
            function = function or kind.removesuffix("Backward")
        if function and hasattr(step, "variable"):
            found.setdefault(function, set()).update(names.get(id(step.variable), ()))
        pending += [(following, function) for following, _ in step.next_functions]
    return found


def _differentiable(tensors: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: t
        for name, t in tensors.items()
        if isinstance(t, (torch.Tensor, taper.Tensor)) and t.is_floating_point()
    }


def run_in_pytorch(
    model: Any, inputs: Any, input_names: Sequence[str], written: Sequence[str], with_gradients: bool
) -> Outcome:
    """`written` names the parameters that a call writes. The model is left as it was."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    inputs = resized(inputs, {})
    leaves = _differentiable(parameters | dict(zip(input_names, pytree.tree_leaves(inputs))))
    frozen = [t for t in leaves.values() if with_gradients and not t.requires_grad]
    with contextlib.ExitStack() as stack:
        stack.enter_context(kept_as_it_is(model, [parameters[name] for name in written]))
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(torch.set_grad_enabled(with_gradients))
        for tensor in frozen:
            stack.callback(tensor.requires_grad_(True).requires_grad_, False)
        torch.manual_seed(0)
        outputs = pytree.tree_leaves(model(*map_tensors(torch.clone, inputs)))
        state = _state_of(model) | {name: parameters[name] for name in written}
        outcome = Outcome(
            shapes_of(inputs), *map_tensors(lambda t: t.detach().to("cpu", copy=True), (outputs, state))
        )
        terms = [
            (output * _probe(index, output.shape).to(output.device)).sum()
            for index, output in enumerate(outputs)
            if isinstance(output, torch.Tensor) and output.is_floating_point() and output.requires_grad
        ]
        if with_gradients and terms:
            loss = torch.stack([term.float() for term in terms]).sum()
            outcome.custom_functions = _find_custom_functions(loss, leaves)
            gradients = torch.autograd.grad(loss, list(leaves.values()), allow_unused=True)
            outcome.gradients = {name: g.cpu() for name, g in zip(leaves, gradients) if g is not None}
    return outcome


def run_in_taper(
    program: taper.Program, inputs: Any, input_names: Sequence[str], with_gradients: bool
) -> Outcome:
    """The program's state is left as it was."""
    given = map_tensors(to_taper, inputs)
    program = program.clone()
    leaves = _differentiable(dict(zip(input_names, pytree.tree_leaves(given))))
    if with_gradients:
        program.requires_grad_()
        leaves = {n: t.requires_grad_() for n, t in leaves.items()} | dict(program.named_parameters())
    with taper.set_grad_enabled(with_gradients):
        outputs = pytree.tree_leaves(program(*pytree.tree_map_only(taper.Tensor, taper.Tensor.clone, given)))
        terms = [
            (output * to_taper(_probe(index, output.shape))).sum()
            for index, output in enumerate(outputs)
            if isinstance(output, taper.Tensor) and output.is_floating_point() and output.requires_grad
        ]
    state = dict(program.named_buffers())
    outcome = Outcome(shapes_of(inputs), *pytree.tree_map_only(taper.Tensor, to_torch, (outputs, state)))
    if with_gradients and terms:
        leaves = {name: t for name, t in leaves.items() if t.requires_grad}
        gradients = taper.autograd.grad(terms, list(leaves.values()), allow_unused=True)
        outcome.gradients = {
            n: torch.zeros(()) if g is None else torch.from_dlpack(g) for n, g in zip(leaves, gradients)
        }
    return outcome


def _check_value(what: str, actual: Any, expected: Any, tolerance: Tolerance) -> None:
    try:
        if not isinstance(expected, torch.Tensor):
            assert actual == expected, f"{actual} is not {expected}"
            return
        is_real = (expected.is_floating_point() or expected.is_complex()) and expected.numel() > 0
        largest = expected.abs().nan_to_num(0, 0, 0).max().item() if is_real else 0
        share = max(tolerance.values, IN_16_BITS.values if expected.itemsize <= 2 else 0)
        torch.testing.assert_close(actual, expected, rtol=0, atol=share * largest, equal_nan=True)
    except (AssertionError, TypeError) as error:
        raise Mismatch(f"{what}: {error}") from None


def check_values(actual: Outcome, expected: Outcome, tolerance: Tolerance) -> None:
    """Compares the outputs, and the state that both have."""
    where = f"differs from eager for inputs of shapes {expected.shapes}"
    if len(actual.outputs) != len(expected.outputs):
        raise Mismatch(f"the number of outputs of the export {where}")
    for index, pair in enumerate(zip(actual.outputs, expected.outputs)):
        _check_value(f"output {index} of the export {where}", *pair, tolerance)
    for name in sorted(actual.state.keys() & expected.state.keys()):
        _check_value(f"after a call, '{name}' {where}", actual.state[name], expected.state[name], tolerance)


def _norm(tensor: Any) -> float:
    return torch.linalg.vector_norm(tensor.float().nan_to_num(0, 0, 0)).item()


def differing_gradients(
    actual: Outcome, expected: Outcome, tolerance: Tolerance, names: set[str]
) -> set[str]:
    """Of those names. A gradient that is missing counts as 0."""
    # Some gradients are 0 but for rounding, such as that of a bias before a norm.
    floor = 1e-3 * max(map(_norm, tensors_in(expected.gradients)), default=0)
    zero = torch.zeros(())

    def differs(name: str) -> bool:
        got, wanted = actual.gradients.get(name, zero), expected.gradients.get(name, zero)
        is_lost = bool((wanted.isfinite() & ~got.isfinite()).any())
        return is_lost or _norm(got - wanted) > tolerance.gradients * max(_norm(wanted), floor)

    return set(filter(differs, names))
