"""Records the outputs, state and gradients of a call in PyTorch or in Taper, and compares two calls."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils import _pytree as pytree

import taper

from ._draws import to_taper, to_torch
from ._examples import copied, map_tensors, shapes_of, tensors_in


class Mismatch(taper.Error):
    """The exported program behaves differently from the model."""


@dataclass(frozen=True)
class Tolerance:
    """The largest error allowed, relative to a tensor's largest value, or for a gradient to its norm."""

    values: float
    gradients: float


# For comparing the exported graph with the model. Both run in PyTorch, and mostly with the same kernels.
IN_PYTORCH = Tolerance(1e-3, 2e-3)
# The check is for exports that are wrong, not for rounding. On Whisper's pretrained encoder, Taper and eager
# each lie 3e-5 from the float64 answer, and on some inputs over 1e-4 from each other. A gradient jumps
# wherever rounding moves a value across the corner of a ReLU.
IN_TAPER = Tolerance(1e-3, 5e-2)
IN_16_BITS = Tolerance(5e-2, 2e-1)


@dataclass
class Outcome:
    """What one call of a model did."""

    shapes: list[tuple[int, ...]]  # The shapes of the inputs.
    outputs: list[Any]
    state: dict[str, Any]  # The buffers afterwards, and the parameters that the call wrote.
    gradients: dict[str, Any] = field(default_factory=dict)
    # For each custom autograd function that the call used: the parameters and inputs that it affects.
    custom_functions: dict[str, set[str]] = field(default_factory=dict)


def _state_of(model: Any) -> dict[str, Any]:
    """Returns the buffers, and also the tensors that are plain attributes, as a key-value cache may be."""
    attributes = {}
    for prefix, module in model.named_modules():
        for name, value in vars(module).items():
            if isinstance(value, torch.Tensor):
                attributes[f"{prefix}.{name}".lstrip(".")] = value
    return attributes | dict(model.named_buffers(remove_duplicate=False))


@contextlib.contextmanager
def preserving_state(model: Any, written_parameters: Sequence[Any] = ()) -> Iterator[None]:
    """Afterwards restores the model's buffers and tensor attributes, and the values of
    `written_parameters`.
    """
    bindings = []
    for module in model.modules():
        for table in (module._buffers, vars(module)):
            bindings += [
                (table, name, value) for name, value in table.items() if isinstance(value, torch.Tensor)
            ]
    tensors = {id(tensor): tensor for _, _, tensor in bindings}
    tensors |= {id(tensor): tensor for tensor in written_parameters}
    values = [(tensor, tensor.detach().clone()) for tensor in tensors.values()]
    try:
        yield
    finally:
        for table, name, tensor in bindings:
            table[name] = tensor
        for tensor, value in values:
            if not torch.equal(tensor, value):
                tensor.data.copy_(value)


def _loss_weights(index: int, shape: Sequence[int]) -> Any:
    """Returns fixed random weights for an output in the loss. With equal weights, a softmax has no
    gradient.
    """
    return torch.randn(tuple(shape), generator=torch.Generator().manual_seed(index))


def _find_custom_functions(loss: Any, leaves: Mapping[str, Any]) -> dict[str, set[str]]:
    """Walks the autograd graph, and returns the names of the leaves behind each custom autograd function."""
    names: dict[int, set[str]] = {}
    for name, tensor in leaves.items():
        names.setdefault(id(tensor), set()).add(name)
    found: dict[str, set[str]] = {}
    # Each entry is a node, and the name of the first custom function between the loss and that node.
    pending = [(loss.grad_fn, "")]
    seen = set()
    while pending:
        entry = pending.pop()
        node, function = entry
        if node is None or entry in seen:
            continue
        seen.add(entry)
        kind = type(node).__name__
        is_custom = isinstance(node, torch.autograd.function.BackwardCFunction)
        # torch.library generates a custom function for an operator's gradient. taper.library can supply that.
        if is_custom and not kind.startswith("GeneratedBackward"):
            function = function or kind.removesuffix("Backward")
        if function and hasattr(node, "variable"):
            found.setdefault(function, set()).update(names.get(id(node.variable), ()))
        pending += [(following, function) for following, _ in node.next_functions]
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
    """Calls the model and leaves it unchanged. `written` names the parameters that a call writes."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    inputs = copied(inputs)
    leaves = _differentiable(parameters | dict(zip(input_names, pytree.tree_leaves(inputs))))
    frozen = [t for t in leaves.values() if with_gradients and not t.requires_grad]
    with contextlib.ExitStack() as stack:
        stack.enter_context(preserving_state(model, [parameters[name] for name in written]))
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(torch.set_grad_enabled(with_gradients))
        for tensor in frozen:
            tensor.requires_grad_(True)
            stack.callback(tensor.requires_grad_, False)
        torch.manual_seed(0)
        outputs = pytree.tree_leaves(model(*map_tensors(torch.clone, inputs)))
        state = _state_of(model) | {name: parameters[name] for name in written}
        copies = map_tensors(lambda t: t.detach().to("cpu", copy=True), (outputs, state))
        outcome = Outcome(shapes_of(inputs), *copies)
        terms = [
            (output * _loss_weights(index, output.shape).to(output.device)).sum()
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
    """Calls a clone of the program, so that the program's own state stays unchanged."""
    given = map_tensors(to_taper, inputs)
    program = program.clone()
    leaves = _differentiable(dict(zip(input_names, pytree.tree_leaves(given))))
    if with_gradients:
        program.requires_grad_()
        leaves = {name: t.requires_grad_() for name, t in leaves.items()}
        leaves.update(program.named_parameters())
    with taper.set_grad_enabled(with_gradients):
        arguments = pytree.tree_map_only(taper.Tensor, taper.Tensor.clone, given)
        outputs = pytree.tree_leaves(program(*arguments))
        terms = [
            (output * to_taper(_loss_weights(index, output.shape))).sum()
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


def check_value(what: str, actual: Any, expected: Any, tolerance: Tolerance) -> None:
    try:
        if not isinstance(expected, torch.Tensor):
            assert actual == expected, f"{actual} is not {expected}"
            return
        has_float_values = (expected.is_floating_point() or expected.is_complex()) and expected.numel() > 0
        largest = expected.abs().nan_to_num(0, 0, 0).max().item() if has_float_values else 0
        relative = max(tolerance.values, IN_16_BITS.values if expected.itemsize <= 2 else 0)
        torch.testing.assert_close(actual, expected, rtol=0, atol=relative * largest, equal_nan=True)
    except (AssertionError, TypeError) as error:
        raise Mismatch(f"{what}: {error}") from None


def check_values(actual: Outcome, expected: Outcome, tolerance: Tolerance) -> None:
    """Compares the outputs, and the state that both have."""
    where = f"differs from eager for inputs of shapes {expected.shapes}"
    if len(actual.outputs) != len(expected.outputs):
        raise Mismatch(f"the number of outputs of the export {where}")
    for index, pair in enumerate(zip(actual.outputs, expected.outputs)):
        check_value(f"output {index} of the export {where}", *pair, tolerance)
    for name in sorted(actual.state.keys() & expected.state.keys()):
        check_value(f"after a call, '{name}' {where}", actual.state[name], expected.state[name], tolerance)


def _norm(tensor: Any) -> float:
    """Returns the norm of the finite elements."""
    norm: float = torch.linalg.vector_norm(tensor.float()).item()
    return (
        norm if math.isfinite(norm) else torch.linalg.vector_norm(tensor.float().nan_to_num(0, 0, 0)).item()
    )


def differing_gradients(
    actual: Outcome, expected: Outcome, tolerance: Tolerance, names: set[str]
) -> set[str]:
    """Returns those of `names` whose gradients differ. A missing gradient counts as 0."""
    # Some gradients, such as that of a bias before a normalization, are only rounding noise. They are judged
    # against a fraction of the largest gradient instead of their own size.
    floor = 1e-3 * max(map(_norm, tensors_in(expected.gradients)), default=0)
    zero = torch.zeros(())

    def differs(name: str) -> bool:
        got = actual.gradients.get(name, zero)
        wanted = expected.gradients.get(name, zero)
        is_lost = not got.sum().isfinite() and bool((wanted.isfinite() & ~got.isfinite()).any())
        return is_lost or _norm(got - wanted) > tolerance.gradients * max(_norm(wanted), floor)

    return set(filter(differs, names))
