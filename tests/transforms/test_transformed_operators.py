"""Every row of the operator table under each transform.

The expected values come from the plain operator and its gradient, which other tests hold to PyTorch's.
"""

import functools
import os

import pytest
import torch
from torch.utils import _pytree as pytree

import taper
from operator_checks import REFUSALS, TABLE, build, taper_operator
from oracle import to_taper
from samples import Sampler
from taper import func
from training_table import ROWS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

QUICK = [Sampler("float64", torch.float64, 2, 2, 3)]
REPEATS = [
    Sampler("float32"),
    Sampler("0-d", torch.float64, 2, 2, 3, no_dimensions=True),
    Sampler("gaps", torch.float64, 2, 2, 3, layout="gaps"),
    Sampler("int32", torch.int32, 2, 2, 3),
    Sampler("ones", torch.float64, 1, 1, 1),
    Sampler("empty", torch.float64, 0, 2, 3),
]
# What vmap must refuse, as PyTorch's does.
REFUSED_BY_VMAP = (
    "cannot become one number",
    "depends on the data",
    "a mask selects",
    "cannot be resized",
)
# Only optimized graphs and the refs of other operators hold these, and no gradient passes through them there.
WITHOUT_DERIVATIVE = ("has no gradient", "has no derivative", "has no rule for forward mode", "be resized")


def is_float(t):
    return isinstance(t, taper.Tensor) and (t.dtype.is_floating_point or t.dtype.is_complex)


class Call:
    """A row on a sample, as a function of its tensors. It returns every tensor that it makes or writes."""

    def __init__(self, name, row, sampler):
        self.operator = taper_operator(name)
        self.writes = "!" in TABLE[name][0] or "_norm" in name
        self.is_recorded = not TABLE[name][0].endswith("-> ()")  # An optimizer's step is not.
        self.leaves, self.structure = pytree.tree_flatten(to_taper(build(row, sampler)))
        self.places = [i for i, t in enumerate(self.leaves) if isinstance(t, taper.Tensor)]
        self.inputs = [self.leaves[i] for i in self.places]
        if "as_strided" in name:  # It addresses memory, and a stack of examples has no gaps.
            self.inputs = [t.contiguous() for t in self.inputs]
        self.tolerance = 1e-9 if sampler.dtype == torch.float64 else 1e-4

    def __call__(self, *inputs):
        leaves = list(self.leaves)
        for i, t in zip(self.places, inputs):
            leaves[i] = t.clone() if self.writes else t
        args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        results = pytree.tree_leaves(self.operator(*args, **kwargs))
        results += [leaves[i] for i in self.places] if self.writes else []
        return [t for t in results if isinstance(t, taper.Tensor)]

    def of_floats(self):
        """Returns the function from the float inputs to the float results, and those inputs."""

        def function(*floats):
            given = iter(floats)
            return [t for t in self(*(next(given) if is_float(t) else t for t in self.inputs)) if is_float(t)]

        return function, [t for t in self.inputs if is_float(t)]

    def assert_close(self, actual, expected, what):
        assert len(actual) == len(expected), what
        for got, want in zip(actual, expected):
            assert (got.shape, got.dtype) == (want.shape, want.dtype), f"{what}: {got} is not like {want}"
            if not is_float(want):
                assert got.tolist() == want.tolist(), f"{what}: {got} != {want}"
                continue
            tolerance = max(self.tolerance, 200 * taper.finfo(want.dtype).eps)
            scale = 1 + want.nan_to_num(0, 0, 0).abs().max().item() if want.numel() else 1
            is_close = bool(taper.isclose(got, want, tolerance, tolerance * scale, equal_nan=True).all())
            assert is_close, f"{what}: {got} != {want}"


def for_calls(test, name, samplers, check):
    failures = []
    for index, row in enumerate(ROWS[name]):
        for sampler in samplers:
            sample = f"{index}-{sampler.name}"
            if os.environ.get("SAMPLE", sample) != sample:
                continue
            try:
                call = Call(name, row, sampler)
                call(*call.inputs)
            except (*REFUSALS, RuntimeError, ValueError, ZeroDivisionError):
                continue  # The operator does not take this sample.
            try:
                check(call, row)
            except (AssertionError, *REFUSALS) as error:
                repeat = f"SAMPLE={sample} tools/test -k '{test}[{name}]'"
                failures.append(f"{repeat}\n    {' '.join(str(error).split())[:400]}")
    assert not failures, "\n".join(failures)


def other_example(t):
    """Another value for an argument, which is still valid if the argument is an index, a mask or a pivot."""
    return t * 0.75 if is_float(t) else t


def pattern(t, phase):
    """Fixed, irregular values of the shape and dtype of `t`."""
    real = taper.view_as_real(t) if t.dtype.is_complex else t
    values = (taper.arange(real.numel(), dtype=taper.float64) * 0.7 + phase).cos().view(real.shape)
    return taper.view_as_complex(values.to(real.dtype)) if t.dtype.is_complex else values.to(t.dtype)


def stacked(rows):
    return [taper.stack(column) for column in zip(*rows)]


def check_refusal(error, may_share_target):
    reasons = (*REFUSED_BY_VMAP, "all examples share") if may_share_target else REFUSED_BY_VMAP
    assert any(text in str(error) for text in reasons), error


def check_vmap(call, row):
    count = len(call.inputs)
    # Every tensor is mapped, and then each alone. An unused argument makes a batch even where there is none.
    for mapped in dict.fromkeys([tuple(range(count)), *((i,) for i in range(min(count, 5)))]):
        second = [other_example(t) if i in mapped else t for i, t in enumerate(call.inputs)]
        try:
            expected = stacked([call(*call.inputs), call(*second), call(*call.inputs)])
        except REFUSALS:
            second = call.inputs
            expected = stacked([call(*second)] * 3)
        batches = [
            taper.stack([t, u, t]) if i in mapped else t for i, (t, u) in enumerate(zip(call.inputs, second))
        ]
        in_dims = (0, *(0 if i in mapped else None for i in range(count)))
        try:
            actual = func.vmap(lambda _, *x: call(*x), in_dims, randomness="different")(
                taper.zeros(3), *batches
            )
        except taper.Error as error:
            check_refusal(error, may_share_target=call.writes and len(mapped) < count)
            continue
        if row.values:
            call.assert_close(actual, expected, f"mapping {mapped}")
        assert [(t.shape, t.dtype) for t in actual] == [(t.shape, t.dtype) for t in expected]


def pull(function, inputs, cotangents):
    """The gradients by the ordinary tape."""
    leaves = [t.detach().requires_grad_() for t in inputs]
    pairs = [(y, v) for y, v in zip(function(*leaves), cotangents) if y.requires_grad]
    if not pairs:
        return [taper.zeros_like(t) for t in inputs]
    return taper.autograd.grad([y for y, _ in pairs], leaves, [v for _, v in pairs], materialize_grads=True)


def inner_product(left, right):
    terms = [(a.conj() * b).sum() for a, b in zip(left, right)]
    return sum((t.real if t.dtype.is_complex else t).double() for t in terms)


def check_derivatives(call, row):
    function, inputs = call.of_floats()
    outputs = function(*inputs) if inputs and row.values and call.is_recorded else []
    vmap = functools.partial(func.vmap, randomness="same")
    if not outputs or not all(t.isfinite().all() for t in outputs):
        return
    cotangents = [[pattern(y, phase) for y in outputs] for phase in (0, 1)]
    tangents = [tuple(pattern(x, phase) for x in inputs) for phase in (2, 3)]
    try:
        gradients = [pull(function, inputs, v) for v in cotangents]
    except taper.Error as error:
        assert any(text in str(error) for text in WITHOUT_DERIVATIVE), error
        return
    if not all(g.isfinite().all() for g in gradients[0]):
        return

    results, pull_back = func.vjp(function, *inputs)
    call.assert_close(results, outputs, "vjp's outputs")
    call.assert_close(pull_back(cotangents[0]), gradients[0], "vjp")

    # Forward mode is the transpose of reverse mode.
    def push(*directions):
        return func.jvp(function, tuple(inputs), directions)[1]

    changes = [push(*t) for t in tangents]
    for v, g in zip(cotangents, gradients):
        left, right = inner_product(v, changes[0]), inner_product(g, tangents[0])
        eps = max(taper.finfo(t.dtype).eps for t in (*inputs, *outputs))
        scale = 1 + sum(t.abs().sum().item() for t in (*g, *changes[0]))
        assert abs(left - right) <= max(call.tolerance, 20 * eps) * scale, f"jvp: {left} != {right}"

    def pull_both(x, v):
        return func.vjp(function, *x)[1](v)

    def pull_through_vmap(v):
        return pull(lambda *x: vmap(function)(*x), stacked([inputs, inputs]), v)

    try:
        call.assert_close(vmap(pull_back)(stacked(cotangents)), stacked(gradients), "vmap of a backward pass")
        call.assert_close(vmap(push)(*stacked(tangents)), stacked(changes), "vmap of jvp")
        both = vmap(pull_both)(stacked([inputs, inputs]), stacked(cotangents))
        call.assert_close(both, stacked(gradients), "vmap of vjp")
        call.assert_close(pull_through_vmap(stacked(cotangents)), stacked(gradients), "the gradient of vmap")
    except taper.Error as error:
        check_refusal(error, may_share_target=call.writes and not is_float(call.inputs[0]))


def check_functionalize(call, row):
    actual, expected = func.functionalize(call)(*call.inputs), call(*call.inputs)
    if row.values:
        call.assert_close(actual, expected, "functionalize")
    assert [(t.shape, t.dtype) for t in actual] == [(t.shape, t.dtype) for t in expected]


@pytest.mark.parametrize("name", sorted(ROWS))
def test_transformed(name):
    for check in (check_vmap, check_derivatives, check_functionalize):
        for_calls("test_transformed", name, QUICK, check)


@pytest.mark.repeat
@pytest.mark.parametrize("name", sorted(ROWS))
def test_transformed_on_other_samples(name):
    for check in (check_vmap, check_derivatives, check_functionalize):
        for_calls("test_transformed_on_other_samples", name, REPEATS, check)
