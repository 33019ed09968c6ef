"""Each operator's rows through ONNX: right in ONNX Runtime, or refused by name, and never wrong."""

from pathlib import Path

import pytest
import torch

import taper
from onnx_runner import open_checked, run
from operator_checks import ask_pytorch, assert_matches
from oracle import to_taper
from samples import Sampler
from taper import _C
from training_table import ROWS
from trees import tree_leaves

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

REFUSED = set(Path(__file__).with_name("onnx_refusals.txt").read_text().split())
# The sample to export with, and the one to run on.
PAIRS = [
    (Sampler("float32"), Sampler("float32")),
    (Sampler("float32"), Sampler("other sizes", a=5, b=7, c=9)),
    (Sampler("int64", torch.int64), Sampler("int64", torch.int64)),
    (Sampler("bool", torch.bool), Sampler("bool", torch.bool)),
    (Sampler("0-d", no_dimensions=True), Sampler("0-d", no_dimensions=True)),
]


def converts(name, row, first, second, path):
    """None where there is nothing to judge."""
    first, second = ask_pytorch(name, row, first), ask_pytorch(name, row, second)
    if not first or not second:
        return None
    expected = [x for x in tree_leaves(second[2]) if x is not None]
    if not expected or any(isinstance(x, torch.Tensor) and x.is_complex() for x in tree_leaves(second)):
        return None
    try:
        inputs = _C._export_call(name, *to_taper(first[0]), *to_taper(second[0]), str(path))
    except taper.Error as error:
        assert f"cannot be expressed in ONNX: {name}" in str(error)
        return False
    if inputs is NotImplemented:
        return None
    inputs = inputs if isinstance(inputs, tuple) else () if inputs is None else (inputs,)
    results = [x for port, x in run(open_checked(path), *inputs).items() if port.startswith("output")]
    results = [
        got if isinstance(want, torch.Tensor) else got.item()
        for got, want in zip(results, expected, strict=True)
    ]
    assert_matches(name, row, results, expected, torch.float32)
    return True


@pytest.mark.parametrize("name", sorted(ROWS))
def test_operator(name, tmp_path):
    refused, failures = False, []
    for index, row in enumerate(ROWS[name]):
        for first, second in PAIRS:
            try:
                outcome = converts(name, row, first, second, tmp_path / "m.onnx")
                refused |= outcome is False and second.name == "float32"
            except Exception as error:
                # The checker has passed it, and ONNX Runtime lacks many kernels for float64.
                if "NOT_IMPLEMENTED" in str(error) and first.name != "float32":
                    continue
                failures.append(f"row {index}, {second.name}: {' '.join(str(error).split())[:300]}")
    assert not failures, "\n".join(failures)
    assert refused == (name in REFUSED), "onnx_refusals.txt lists those with a float32 row that is refused"
