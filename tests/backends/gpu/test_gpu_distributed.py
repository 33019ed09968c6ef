"""Collectives and replicas on GPUs: through the CPU on OpenCL, and through the mocks of NCCL and RCCL."""

import pytest

from gpu_mocks import gpu_scenario, mocked
from jobs import all_passed, by_variables, outcomes
from oracle import command


def job(folder, variables, size, *scenarios, odd=None):
    """`odd` has the variables that the last rank has alone."""
    ranks = [variables | own for own in by_variables(size)]
    ranks[-1] |= odd or {}
    return outcomes(gpu_scenario(*scenarios), folder, ranks)


def test_tensors_on_opencl_go_through_the_cpu(tmp_path):
    all_passed(job(tmp_path, {"DEVICE": "opencl"}, 2, "collectives", "replicas"), 2)


@pytest.mark.parametrize(
    ("kind", "version", "backend", "size", "scenarios"),
    [
        ("cuda", 13, "nccl", 3, "collectives"),
        ("cuda", 13, "cpu:gloo,cuda:nccl", 2, "replicas"),
        ("hip", 7, "rccl", 2, "collectives replicas"),
        ("hip", 7, "gloo", 2, "collectives replicas"),
    ],
)
def test_collectives_and_replicas(tmp_path, kind, version, backend, size, scenarios):
    all_passed(
        job(tmp_path, mocked(tmp_path, kind, version, BACKEND=backend), size, *scenarios.split()), size
    )


@pytest.mark.parametrize(
    ("odd", "message", "verdict"),
    [
        ({"ON_CPU": 1}, "called all_reduce of 3 float32 by sum between GPUs", "different_argument"),
        (
            {"MOCK_NCCL_FAULT": "network"},
            "a transfer failed in NCCL (the mock's words): a cable is out",
            "unfinished",
        ),
        ({"MOCK_NCCL_FAULT": "hangs", "SECONDS": 2}, "timed out after 2 s", "unfinished"),
        ({"MOCK_NCCL_FAULT": "dies"}, "rank 1 has left or died, and has not finished it", "missing_dump"),
    ],
)
def test_a_failure_ends_the_wait_of_every_rank(tmp_path, odd, message, verdict):
    results = job(tmp_path, mocked(tmp_path, "cuda", 13, BACKEND="nccl"), 2, "fault", odd=odd)
    for status, output in results[: 1 if "dies" in odd.values() else 2]:
        assert status == 0 and message in output, output
    assert f'"{verdict}"' in command("flight", "--json", tmp_path / "taper-flight").stdout


def test_a_missing_gpu_or_library_is_named(tmp_path):
    variables = mocked(tmp_path, "hip", 7, BACKEND="nccl", CUDA_VISIBLE_DEVICES="")
    ((_, output),) = job(tmp_path, variables | {"MOCK_DEVICES": 0}, 1, "fault")
    assert "cannot start the nccl back end: there is no CUDA or HIP device" in output
    (tmp_path / "librccl.so.1").unlink()
    ((_, output),) = job(tmp_path, variables, 1, "fault")
    assert "cannot find librccl.so.1. Install RCCL" in output
