"""How many of PyTorch's documented names Taper has. `tools/conformance --names` writes the table."""

import pytest

import taper
from conformance import names
from conformance.running import PAGE


@pytest.mark.parametrize("namespace", names.NAMESPACES)
def test_nineteen_in_twenty_exist_and_each_is_compared(namespace):
    coverage = names.coverage_of(namespace)
    assert coverage.uncompared == []
    assert coverage.covered >= 0.95 * len(coverage.documented) > 10, coverage.missing


def test_the_coverage_page_lists_the_rest():
    assert "\n".join(names.section()) in PAGE.read_text(), "run tools/conformance --names"


def test_a_name_that_is_missing_or_that_no_test_calls_is_noticed(monkeypatch):
    monkeypatch.delattr(taper, "abs")
    monkeypatch.setattr(taper, "parse_ir", print, raising=False)
    coverage = names.coverage_of("torch")
    assert "abs" in coverage.missing and "parse_ir" in coverage.uncompared
