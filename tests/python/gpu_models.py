"""The long GPU tests, which tools/test-gpu runs: whole models, random graphs, and the kernels' operator rows."""

import functools
import os

import pytest
import torch

import taper
import test_operators
import test_random_graphs
import workloads
from gpu_device import DEVICE, on_device, on_the_device_alone  # noqa: F401
from oracle import assert_close_to_largest, is_compiled, save, to_taper, to_torch
from test_models import worst_error


@pytest.mark.parametrize("name", workloads.WORKLOADS)
def test_workload(name, tmp_path):
    module, inputs = workloads.build(name)
    program = taper.load(save(tmp_path / "m.pt2", module, *inputs), device=DEVICE)
    with torch.no_grad():
        assert_close_to_largest(program(*inputs), module(*inputs))
    (tmp_path / "m.pt2").unlink()
