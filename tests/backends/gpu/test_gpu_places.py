"""Where CUDA's libraries are found. NVRTC stands for all of them, as it opens without a GPU."""

import os
import shutil
import subprocess
import sys

import pytest

from oracle import BUILD, CUDA

NVRTC = "libnvrtc.so.13"
# It prints the path by which NVRTC was opened, or why it was not.
SCRIPT = """
import ctypes, os, sys, numpy
sys.path = [folder for folder in sys.path if not folder.endswith("-packages")]  # They may hold CUDA.
sys.prefix = os.path.abspath("python")
{before}
import taper
try:
    taper._C._gpu.compile_body("k", "", "sm_1")
except taper.Error as error:
    if "does not know the architecture" not in str(error):
        sys.exit(print(error))
place = (ctypes.c_char_p * 4)()
ctypes.CDLL(None).dladdr(ctypes.CDLL("libnvrtc.so.13").nvrtcVersion, place)
print(place[0].decode())
"""
PACKAGES = "env/lib/python3.12/site-packages"
ON_THE_PATH = f"sys.path.append(os.path.abspath('{PACKAGES}'))"
AS_A_WHEEL = f"for name in 'taper.so.1', 'taper_gpu.so': ctypes.CDLL('{PACKAGES}/taper/lib/lib' + name)"


def install(folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / NVRTC).symlink_to(CUDA / "lib64" / NVRTC)
    return str(folder / NVRTC)


def opened(folder, before="", **variables):
    unset = dict.fromkeys(("CUDA_HOME", "CONDA_PREFIX", "VIRTUAL_ENV", "LD_LIBRARY_PATH"), "")
    environment = os.environ | unset | {name: str(folder / value) for name, value in variables.items()}
    command = [sys.executable, "-c", SCRIPT.format(before=before)]
    return subprocess.check_output(command, cwd=folder, env=environment, text=True).strip()


@pytest.mark.parametrize(
    ("folder", "before", "variables"),
    [
        (f"{PACKAGES}/nvidia/cu13/lib", ON_THE_PATH, {}),
        (f"{PACKAGES}/nvidia/cuda_nvrtc/lib", ON_THE_PATH, {}),
        (f"{PACKAGES}/nvidia/cu13/lib", AS_A_WHEEL, {}),
        (f"{PACKAGES}/nvidia/cu13/lib", "", {"VIRTUAL_ENV": "env"}),
        ("python/lib", "", {}),
        ("env/lib", AS_A_WHEEL, {}),
        ("env/lib", "", {"CONDA_PREFIX": "env"}),
        ("env/lib", "", {"CUDA_HOME": "env"}),
    ],
)
def test_where_pip_and_conda_put_it(tmp_path, folder, before, variables):
    (tmp_path / PACKAGES / "taper/lib").mkdir(parents=True)
    shutil.copy(BUILD / "src/libtaper_gpu.so", tmp_path / PACKAGES / "taper/lib")
    (tmp_path / PACKAGES / "taper/lib/libtaper.so.1").symlink_to(BUILD / "src/libtaper.so.1")
    expected = install(tmp_path / folder)
    assert opened(tmp_path, before, **variables) == expected


def test_what_is_named_comes_before_the_environments_copy(tmp_path):
    install(tmp_path / PACKAGES / "nvidia/cu13/lib")
    listed, home = install(tmp_path / "listed"), install(tmp_path / "home/lib64")
    assert opened(tmp_path, ON_THE_PATH, LD_LIBRARY_PATH="listed") == listed
    assert opened(tmp_path, ON_THE_PATH, LD_LIBRARY_PATH="listed", CUDA_HOME="home") == home


def test_a_copy_that_the_process_has_loaded_comes_first(tmp_path):
    loaded = install(tmp_path / "loaded")
    (tmp_path / "home/lib64").mkdir(parents=True)
    (tmp_path / "home/lib64" / NVRTC).write_text("damaged")
    assert f"home/lib64/{NVRTC}: file too short" in opened(tmp_path, CUDA_HOME="home")
    assert opened(tmp_path, f"ctypes.CDLL({loaded!r})", CUDA_HOME="home") == loaded
