"""Every operator's gradient: against finite differences to second order, and against PyTorch's."""

import dataclasses
import os
import re

import pytest
import torch
from torch.utils import _pytree as pytree

import taper
from operator_checks import REFUSALS, TABLE, ask_pytorch, assert_matches, overload, taper_operator
from oracle import copy_exactly, data, to_taper, to_torch
from samples import Sampler, samplers
from training_table import ROWS
from trees import tree_leaves

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# Why finite differences of the operator say nothing of its gradient.
NOT_CHECKED = {
    "aten::linalg_cholesky": "it reads one triangle, and its gradient is that among symmetric matrices",
    "aten::linalg_cholesky_ex": "the same",
    "aten::cholesky_solve": "as in PyTorch, the triangle that it does not read gets a gradient too",
    "taper::apply_pointwise": "only optimized graphs hold it, and they are differentiated beforehand",
    "taper::fused": "the same",
    "taper::combine_at_": "only the refs of scatters hold it, and those have their own gradients",
    "aten::_unique2": "moving one of two equal elements changes the size of the result",
    "aten::atan2.out": "an `out` that requires grad cannot be resized",
    "aten::to.dtype": "a cast to a narrower type rounds the step away",
    "aten::to.device": "the same",
    "aten::resize_": "as in PyTorch, a tensor that requires grad cannot be resized",
}
# On some rows of these, PyTorch's gradient is not that of its own result. The test confirms that.
WRONG_IN_PYTORCH = re.compile(
    r"upsample.*\.vec|atan2|arctan2|as_strided_scatter|logical_.*_$|embedding_dense_backward|native_(batch|layer)_norm_backward"
)
CRASHES_PYTORCH = re.compile(r"(batch_norm|pdist).* empty|pdist.* ones|group_norm.* channels-last")
SAMPLERS = [s for s in samplers() if s.name in ("float32", "float64", "gaps", "empty", "0-d")]
SAMPLERS += [
    Sampler("ones", torch.float64, 1, 1, 1),
    Sampler("medium", a=2, b=7, c=35),
    Sampler("channels-last", a=2, b=19, c=5, layout="channels_last"),
]


def is_float(t):
    return hasattr(t, "dtype") and (t.dtype.is_floating_point or t.dtype.is_complex)


def as_function(operator, call, places, written):
    """The call as a function of the leaves at `places`, which gives every float that it makes or writes."""
    leaves, structure = pytree.tree_flatten(call)

    def function(*inputs):
        taper.manual_seed(0)
        given = dict(zip(places, inputs))
        own = [given.get(i, leaf) for i, leaf in enumerate(leaves)]
        args, kwargs = pytree.tree_unflatten(
            [t.clone() if written and is_float(t) else t for t in own], structure
        )
        return [t for t in tree_leaves(operator(*args, **kwargs)) if is_float(t)]

    return function, [leaves[i].detach().requires_grad_() for i in places]


def weighted(library, outputs):
    total = 0
    for i, output in enumerate(outputs):
        real = library.view_as_real(output) if output.dtype.is_complex else output
        weights = (library.arange(real.numel(), dtype=library.float64) * 0.7 + i).cos()
        total = total + (real * weights.view(real.shape).to(real.dtype)).sum()
    return total


def pull(library, outputs, inputs):
    """The gradients for fixed weights on the outputs."""
    return library.autograd.grad(weighted(library, outputs), inputs, materialize_grads=True)


def contradicts_itself(function, inputs):
    """Whether PyTorch's gradient disagrees with its own finite differences, along one direction."""
    steps = [1e-6 * data(torch, *x.shape).double() for x in inputs]
    ends = [
        weighted(torch, function(*(x + sign * step for x, step in zip(inputs, steps)))) for sign in (1, -1)
    ]
    change = sum((grad * step).sum() for grad, step in zip(pull(torch, function(), inputs), steps))
    return not torch.isclose(ends[0] - ends[1], 2 * change, rtol=1e-4, atol=1e-12)


def projected(function, inputs):
    """The function along a few random directions of each input and of each output."""

    def directions(t, seed):
        return data(taper, 4, t.numel(), seed=seed).double()

    def along(*steps):
        moved = [x.detach() + (step @ directions(x, 1)).view(x.shape) for x, step in zip(inputs, steps)]
        reals = [taper.view_as_real(y) if y.is_complex() else y for y in function(*moved)]
        return [directions(y, 2) @ y.flatten().double() for y in reals]

    return along, [taper.zeros(4, dtype=taper.float64, requires_grad=True) for _ in inputs]


class Call:
    """A row on a sample, cut down to the inputs and outputs that PyTorch differentiates."""

    def __init__(self, name, row, call):
        self.name, self.call = name, call
        self.oracle = row.oracle or overload(torch.ops.aten, name)
        self.floats = [
            i for i, t in enumerate(tree_leaves(call)) if isinstance(t, torch.Tensor) and is_float(t)
        ]
        self.outputs = None
        self.places = [place for place in self.floats if self.works([place], [0])]
        count = len(self.theirs(self.places)[0]()) if self.places else 0
        self.outputs = [i for i in range(count) if self.works(self.places, [i])] or None

    def function(self, operator, call, places):
        whole, inputs = as_function(operator, call, places, "!" in TABLE[self.name][0])

        def function(*given):
            results = whole(*(given or inputs))
            return results if self.outputs is None else [results[i] for i in self.outputs]

        return function, inputs

    def theirs(self, places):
        return self.function(self.oracle, copy_exactly(self.call), places)

    def ours(self, places):
        return self.function(taper_operator(self.name), to_taper(self.call), places)

    def works(self, places, outputs):
        function, inputs = self.theirs(places)
        try:
            results = function()
            return bool(pull(torch, [results[i] for i in outputs], inputs))
        except (RuntimeError, IndexError, TypeError):
            return False


def for_samples(test, name, samplers, check):
    failures = []
    for index, row in enumerate(ROWS[name]):
        for sampler in samplers:
            sample = f"{index}-{sampler.name}"
            answer = os.environ.get("SAMPLE", sample) == sample and ask_pytorch(name, row, sampler)
            try:
                if answer and check(Call(name, row, answer[0]), row, sampler):
                    break
            except (AssertionError, *REFUSALS) as error:
                repeat = f"SAMPLE={sample} tools/test -k '{test}[{name}]'"
                failures.append(f"{repeat}\n    {' '.join(str(error).split())[:300]}")
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize("name", sorted(ROWS))
def test_gradcheck(name):
    def check(call, row, sampler):
        function, inputs = call.ours(call.places or call.floats)
        if not call.places and not (inputs and any(t.requires_grad for t in function())):
            return True
        outside.append(not all(taper.isfinite(t).all() for t in function()))
        if not outside[-1]:
            if sum(t.numel() for t in (*inputs, *function())) > 300 and all(
                t.dtype == taper.float64 for t in inputs
            ):
                function, inputs = projected(function, inputs)
            taper.autograd.gradcheck(function, inputs)
            taper.autograd.gradgradcheck(function, inputs)
        return not outside[-1]

    outside = []  # Of the operator's domain.
    sizes = [Sampler("small", torch.float64, 2, 2, 3), Sampler("float64", torch.float64)]
    sizes[1:1] = [Sampler(f"above-{low}", torch.float64, 2, 2, 3, above=low) for low in (0, 1)]
    if name not in NOT_CHECKED:
        for_samples("test_gradcheck", name, sizes, check)
        assert False in outside or not outside
        return
    with pytest.raises(AssertionError, match=r"finite differences|cannot be resized|has no gradient"):
        for_samples("test_gradcheck", name, sizes, check)


@pytest.mark.parametrize("name", sorted(ROWS))
def test_gradient(name):
    def check(call, row, sampler):
        if not call.places or not row.values or (name in NOT_CHECKED and name.startswith("taper::")):
            return
        function, inputs = call.theirs(call.places)
        expected = pull(torch, function(), inputs)
        if WRONG_IN_PYTORCH.search(name):
            exact = Call(
                name, row, ask_pytorch(name, row, dataclasses.replace(sampler, dtype=torch.float64))[0]
            )
            if sampler.a == 0 or contradicts_itself(*exact.theirs(call.places)):
                return
        # Where PyTorch's result is NaN, no gradient is right.
        undefined = [t.isnan() for t in function() if t.isnan().any()]
        for compiled in (False, True):
            function, inputs = call.ours(call.places)
            actual = pull(taper, (taper.compile(function) if compiled else function)(), inputs)
            if undefined and undefined[0].shape == expected[0].shape:
                actual = [
                    want.where(undefined[0], to_torch(got)) if got.shape == undefined[0].shape else got
                    for got, want in zip(actual, expected)
                ]
            assert_matches("", row, actual, expected, sampler.dtype)

    for_samples(
        "test_gradient", name, [s for s in SAMPLERS if not CRASHES_PYTORCH.search(f"{name} {s.name}")], check
    )


def test_cholesky_among_symmetric_matrices():
    def factor(m):
        lower = taper.linalg_cholesky(m @ m.mT + taper.eye(3))
        return lower, taper.cholesky_solve(m, lower)

    m = to_taper(Sampler("", torch.float64).w(2, 3, 3)).requires_grad_()
    assert taper.autograd.gradcheck(factor, m) and taper.autograd.gradgradcheck(factor, m)
