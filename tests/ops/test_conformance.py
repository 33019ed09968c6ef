"""A seeded slice of PyTorch's own operator tests. tools/conformance runs them all."""

import pytest
import torch

import taper
from conformance import compare, modules, public, suite
from conformance.calls import Call, Mismatch, record

SAMPLES = 2  # Of each entry in each column.


@pytest.mark.parametrize("name", sorted(suite.ENTRIES))
def test_entry(name):
    """A known failure runs until it fails, so that one which has been fixed is noticed."""
    surprises = []
    for column in suite.COLUMNS:
        is_known = (name, column) in suite.known_failures()
        if is_known or column != "reference":  # Those samples are slow to make.
            outcome = suite.run(name, column, share=None if is_known else SAMPLES)
            surprises.append(suite.surprise(name, column, outcome))
    assert not any(surprises), "\n".join(filter(None, surprises))


@pytest.mark.parametrize("name", sorted(modules.MODULES))
def test_module(name):
    assert modules.check(name, share=4) > 0


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda x: tuple(t + 1 for t in x.unbind()), "element"),
        (lambda x: list(x.unbind()), "nested as"),
        (lambda x: x.no_such_method(), "no_such_method"),
    ],
)
def test_the_harness_notices_a_wrong_public_function(wrong, message, monkeypatch):
    call = next(public.calls(suite.ENTRIES["unbind"], ((torch.arange(3.0),), {})))
    public.check_values(call, "cpu")
    monkeypatch.setattr(taper, "unbind", wrong)
    with pytest.raises(Mismatch, match=message):
        public.check_values(call, "cpu")


@pytest.mark.parametrize(
    ("check", "wrong", "message"),
    [
        (compare.check_values, lambda x: x.clone() * 1.001, "element"),
        (compare.check_values, lambda x: x.double(), "the results are"),
        (compare.check_values, lambda x: x[None].clone(), "the results are"),
        (compare.check_values, lambda x: x, "share memory"),
        (compare.check_meta, lambda x: x[1:], "the results are"),
        (compare.check_gradients, lambda x: x + x - x.detach(), "element"),
    ],
)
def test_the_harness_notices_a_wrong_answer(check, wrong, message, monkeypatch):
    (call,) = record(torch.clone, ((torch.arange(3.0, dtype=torch.float32),), {}))
    check(call, "cpu")
    monkeypatch.setattr(Call, "ours", lambda _, arguments: wrong(*arguments[0]))
    with pytest.raises(Mismatch, match=message):
        check(call, "cpu")


def test_the_harness_notices_a_missing_error(monkeypatch):
    (call,) = record(torch.dot, ((torch.ones(2), torch.ones(3)), {}))
    compare.check_values(call, "cpu")
    monkeypatch.setattr(Call, "ours", lambda *_: taper.ones(1))
    with pytest.raises(Mismatch, match="PyTorch refuses"):
        compare.check_values(call, "cpu")


def test_a_failure_gives_its_command_and_a_stale_entry_is_a_surprise():
    failure = suite.run("chalf", "float32")
    assert failure.endswith("tools/conformance chalf --column float32 --sample 0 --device cpu")
    assert not suite.surprise("chalf", "float32", failure) and suite.surprise("add", "float32", failure)
    assert "no longer fails" in suite.surprise("chalf", "float32", "")
