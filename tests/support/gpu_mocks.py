"""Building the mocks of tests/support/vendors, and the environments in which Taper finds them."""

import fcntl
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from oracle import CUDA

SOURCES = Path(__file__).with_name("vendors")
SCENARIOS = Path(__file__).with_name("gpu_scenarios.py")
# The libraries' files in each release.
NVIDIA = "cuda.so.1 cudnn.so.9 nccl.so.2"
AMD = "MIOpen.so.1 rccl.so.1"
RELEASES = {
    ("cuda", 11): "cuda.so.1",
    ("cuda", 12): f"{NVIDIA} nvrtc.so.12 cublas.so.12 cusolver.so.11",
    ("cuda", 13): f"{NVIDIA} nvrtc.so.13 cublas.so.13 cusolver.so.12",
    ("hip", 5): "amdhip64.so.5 amd_comgr.so.2",
    ("hip", 6): f"{AMD} amdhip64.so.6 hiprtc.so.6 amd_comgr.so.2 hipblas.so.2 hipsolver.so.0",
    ("hip", 7): f"{AMD} amdhip64.so.7 hiprtc.so.7 amd_comgr.so.3 hipblas.so.3 hipsolver.so.1",
}


def build(folder):
    shutil.copy(SOURCES / "kernel.h", folder)
    subprocess.run(["g++", "-w", "-fPIC", "-x", "c++-header", folder / "kernel.h"], check=True)

    def build_one(kind, own, flags):
        unit = "".join(f'#include "{name}.cpp"\n' for name in ("runtime", "algebra", "nccl", own))
        command = ["g++", "-std=c++20", "-shared", "-fPIC", "-Wl,-Bsymbolic", *flags, f"-I{SOURCES}"]
        command += [f'-DCUDA_LIBRARIES="{CUDA}/lib64"']
        command += ["-idirafter", CUDA / "include", "-x", "c++", "-", "-o", folder / f"{kind}.so"]
        subprocess.run(command, input=unit, text=True, check=True)

    with ThreadPoolExecutor() as pool:
        list(
            pool.map(
                build_one, ("cuda", "hip"), ("cudnn", "miopen"), ([], ["-DAMD", "-D__HIP_PLATFORM_AMD__"])
            )
        )
    (folder / "built").touch()


def mocked(tmp_path, kind, version, **more):
    """The variables for a release, whose libraries it puts in `tmp_path`. They are built once a run."""
    folder = tmp_path.parents[1 if "PYTEST_XDIST_WORKER" in os.environ else 0] / "gpu-mocks"
    folder.mkdir(exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "built").exists():
            build(folder)
    names = RELEASES[kind, version].split()
    for name in names:
        (tmp_path / f"lib{name}").symlink_to(folder / f"{kind}.so")
    return {
        "LD_LIBRARY_PATH": f"{tmp_path}:{os.environ.get('LD_LIBRARY_PATH', tmp_path)}",
        "CUDA_HOME": "",
        "ROCM_PATH": "",
        "TAPER_KERNEL_CACHE": tmp_path / "kernels",
        "DEVICE": kind,
        "MOCK": tmp_path / f"lib{names[0]}",
        "MOCK_KERNELS": folder,
        "MOCK_VERSION": version,
    } | more


def gpu_scenario(*names):
    return [sys.executable, str(SCENARIOS), *names]
