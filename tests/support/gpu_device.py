"""The device that the GPU tests run on, and what they share."""

import os

import pytest
import torch
from torch.utils import _pytree as pytree

import gpu_kernels
import taper
from oracle import to_taper, to_torch

DEVICE = os.environ.get("TAPER_TEST_DEVICE", "opencl")
# PoCL then compiles in a quarter of the time. tools/test gpu leaves its optimizer on.
os.environ.setdefault("POCL_EXTRA_BUILD_FLAGS", "-cl-opt-disable")
API = getattr(taper, DEVICE.partition(":")[0])


@pytest.fixture(autouse=True)
def on_the_device_alone(tmp_path_factory, capfd):
    """Nothing may fall back to the CPU. Each new kernel must also compile with NVRTC, unless a cache was
    named: tools/test gpu compiles all of that one's at its end."""
    own = tmp_path_factory.mktemp("kernels")
    with taper.gpu.flags(allow_fallback=False, cache_directory=os.environ.get("TAPER_KERNEL_CACHE", own)):
        yield
        API.synchronize()
    said = capfd.readouterr().err
    assert "\tKernel: " not in said, f"Oclgrind found a fault:\n{said[:2000]}"
    for path in own.glob("*/*.cl"):
        gpu_kernels.compile_as(path, "sm_90")


def on_device(value):
    return to_taper(value, DEVICE)


def assert_same_on_device(script, *inputs, rtol=1e-4, atol=1e-5):
    """Runs `script(torch, *inputs)`, and again with Taper on the device."""
    actual, expected = script(taper, *on_device(inputs)), script(torch, *inputs)
    actual, expected = pytree.tree_leaves(actual), pytree.tree_leaves(expected)
    assert {t.device.type for t in actual} == {DEVICE.partition(":")[0]}
    torch.testing.assert_close(to_torch(actual), expected, rtol=rtol, atol=atol, equal_nan=True)


class Counted:
    """How much each of the statistics has grown since this was made."""

    def __init__(self):
        self.before = taper.gpu.get_statistics()

    def __getattr__(self, name):
        return getattr(taper.gpu.get_statistics(), name) - getattr(self.before, name)
