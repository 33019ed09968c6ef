"""What taper.compile records, and when it compiles again. Each result is compared with PyTorch's."""

import pytest
import torch

import taper

LARGE = 20_000


@pytest.fixture(autouse=True)
def default_policy(monkeypatch):
    monkeypatch.delenv("TAPER_COMPILE_ALL")


def pair(*shape, dtype=torch.float32):
    theirs = torch.randn(*shape, dtype=dtype, generator=torch.Generator().manual_seed(0))
    return taper.tensor(theirs.numpy(), requires_grad=True), theirs.requires_grad_()


def assert_same(ours, theirs):
    torch.testing.assert_close(torch.from_dlpack(ours.detach()), theirs.detach(), equal_nan=True)


def compilations(compiled):
    return compiled._compiler.compilations


def midpoint(y, h):
    return y + h * (1 - (y + h / 2 * (1 - y * y)) ** 2) - h + y / (2 + h)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_number_that_changes_becomes_an_input(dtype):
    compiled = taper.compile(midpoint)
    ours, theirs = pair(LARGE, dtype=dtype)
    for h in [0.1, 0.1, 0.25, 1, 0, -0.0, 1e-3, float("nan"), 0.1, *(i / 50 for i in range(20))]:
        found, expected = compiled(ours, h), midpoint(theirs, h)
        assert_same(found, expected)
        assert_same(taper.autograd.grad(found.sum(), ours)[0], torch.autograd.grad(expected.sum(), theirs)[0])
    assert compilations(compiled) == 2


def test_a_number_keeps_the_dtype_that_it_would_give():
    scale = lambda x, h: x * h  # noqa: E731
    compiled = taper.compile(scale)
    for dtype in ("int64", "bfloat16", "bool"):
        for h in (2, 3, 0.5, 0.75, True):
            ours = taper.arange(LARGE).to(getattr(taper, dtype))
            assert_same(compiled(ours, h), torch.arange(LARGE).to(getattr(torch, dtype)) * h)


def test_small_tensors_are_recorded_only_under_a_memory_budget():
    ours, theirs = pair(100)
    for options, expected in [({}, 0), ({"memory_budget": 0.5}, 1)]:
        compiled = taper.compile(midpoint, **options)
        assert_same(compiled(ours, 0.1), midpoint(theirs, 0.1))
        assert compilations(compiled) == expected


def test_a_small_write_waits_for_the_recorded_operators_that_read_its_target():
    def function(large, small):
        small += 1
        result = large * small
        small *= 3
        return result + small * small

    ours, theirs = (t.detach() for t in pair(LARGE))
    assert_same(taper.compile(function)(ours, taper.ones(1)), function(theirs, torch.ones(1)))


def test_graphs_that_never_repeat_stop_being_compiled():
    compiled = taper.compile(midpoint)
    ours, theirs = pair(LARGE + 300)
    for size in range(LARGE, LARGE + 300):
        assert_same(compiled(ours[:size], 0.1), midpoint(theirs[:size], 0.1))
    so_far = compilations(compiled)
    assert 64 <= so_far < 70
    for _ in range(200):
        found = compiled(ours, 0.1)
    assert_same(found, midpoint(theirs, 0.1))
    assert compilations(compiled) == so_far + 1


def test_code_with_higher_derivatives_goes_back_to_eager_mode():
    def second_derivative(library, function, x):
        (first,) = library.autograd.grad(function(x, 0.1).sum(), x, create_graph=True)
        return library.autograd.grad(first.sum(), x)[0]

    compiled = taper.compile(midpoint)
    for size in (LARGE, LARGE, LARGE + 1, LARGE + 2):
        ours, theirs = pair(size)
        assert_same(second_derivative(taper, compiled, ours), second_derivative(torch, midpoint, theirs))
    assert compilations(compiled) == 1
    with taper.no_grad():
        assert_same(compiled(ours, 0.1), midpoint(theirs, 0.1))
    assert compilations(compiled) == 2
