"""The host code for CUDA and HIP, on the mocks of tests/support/vendors, and on the real compilers."""

import re

import pytest
import torch

from gpu_mocks import gpu_scenario, mocked
from jobs import all_passed, outcomes
from oracle import save


def run(folder, variables, *scenarios):
    return outcomes(gpu_scenario(*scenarios), folder, [variables])


@pytest.mark.parametrize(("kind", "version"), [("cuda", 13), ("hip", 7)])
def test_the_driver_and_the_libraries(tmp_path, kind, version):
    scenarios = "driver", "products", "factorizations", "convolutions", "attention", "graphs"
    assert "replays 2" in all_passed(run(tmp_path, mocked(tmp_path, kind, version), *scenarios), 1)


@pytest.mark.parametrize(("kind", "version"), [("cuda", 12), ("hip", 6)])
def test_the_release_before(tmp_path, kind, version):
    all_passed(
        run(tmp_path, mocked(tmp_path, kind, version), "products", "factorizations", "convolutions"), 1
    )


@pytest.mark.parametrize(
    ("kind", "version", "more"), [("hip", 5, {}), ("cuda", 13, {"MOCK_CAPTURE_FAILS": 1})]
)
def test_a_program_runs_where_it_cannot_be_captured(tmp_path, kind, version, more):
    assert "replays 0" in all_passed(run(tmp_path, mocked(tmp_path, kind, version, **more), "graphs"), 1)


def test_binaries_are_kept_for_their_own_device(tmp_path):
    variables = mocked(tmp_path, "cuda", 13)
    assert "compiled 1 read 0" in all_passed(run(tmp_path, variables, "kernel_files"), 1)
    assert "compiled 0 read 1" in all_passed(run(tmp_path, variables, "kernel_files"), 1)
    # One that NVRTC does not know gets PTX.
    (written,) = (tmp_path / "kernels").iterdir()
    newer = variables | {"MOCK_CAPABILITY": 130, "TAPER_KERNELS": written}
    assert "compiled 1 read 0" in all_passed(run(tmp_path, newer, "kernel_files"), 1)


def test_a_library_that_cannot_be_used_is_named_once(tmp_path):
    variables = mocked(tmp_path, "hip", 7)

    def warning(**more):
        output = all_passed(run(tmp_path, variables | more, "without_libraries"), 1)
        return re.search("1 warned: hipBLAS is not used on Mock 1, .* do its work: (.*)", output)[1]

    assert warning(MOCK_BLAS_FAILS=1) == "hipblasCreate failed with the status 1"
    (tmp_path / "rocblas/library").mkdir(parents=True)
    (tmp_path / "rocblas/library/TensileLibrary_lazy_gfx1100.dat").touch()
    assert warning().endswith("rocblas has no kernels for gfx90a")
    (tmp_path / "rocblas/library/TensileLibrary_lazy_gfx90a.dat").touch()
    assert warning(MOCK_BLAS_FAILS=1).startswith("hipblasCreate")
    (tmp_path / "libhipblas.so.3").unlink()
    assert warning().startswith("cannot find libhipblas.so.3")


@pytest.mark.parametrize(
    ("kind", "version", "more", "message"),
    [
        (
            "cuda",
            13,
            {"MOCK_DEVICES": 0},
            "CUDA finds no GPU: cuInit failed with CUDA's error 100: the mock's",
        ),
        ("hip", 7, {"MOCK_DEVICES": 0}, "HIP finds no GPU: hipInit failed with HIP's error 100: the mock's"),
        ("cuda", 11, {}, "NVIDIA's driver runs CUDA 11, and Taper needs 12 or later"),
        (
            "cuda",
            13,
            {"MOCK_CAPABILITY": 52},
            "does not know the architecture 'sm_52'. It knows sm_80, sm_90",
        ),
    ],
)
def test_what_is_missing_is_named(tmp_path, kind, version, more, message):
    ((status, output),) = run(tmp_path, mocked(tmp_path, kind, version, **more), "basics")
    assert status == 1 and message in output.splitlines()[-1], output


@pytest.mark.parametrize("kind", ["cuda", "hip"])
def test_the_real_compiler(tmp_path, kind):
    """In a process of its own, as Debian's ROCm cannot share one with PoCL."""
    save(tmp_path / "m.pt2", torch.nn.Tanh(), torch.ones(3))
    all_passed(run(tmp_path, {"DEVICE": kind}, "compiler_errors", "line_tables", "opencl_afterwards"), 1)


def test_rocm_after_opencl_does_not_end_the_process(tmp_path):
    all_passed(run(tmp_path, {"DEVICE": "hip"}, "opencl_first"), 1)
