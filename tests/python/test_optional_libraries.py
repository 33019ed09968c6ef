"""The Python module and the C++ tests in a build without the GPU library or the distributed library."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from check_layers import ROOT

import taper

# Such a build differs only in that the extension module lacks a submodule. Removing the submodules before the
# package is imported therefore gives the same package without a second build.
REMOVE_SUBMODULES = """
import importlib.util, sys
spec = importlib.util.spec_from_file_location("taper._C", sys.argv[1])
extension = sys.modules["taper._C"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(extension)
for name in sys.argv[2:]:
    vars(extension).pop(name, None)
"""

CHECK_THE_PACKAGE = """
import taper
import taper.distributed as dist

def refuses(option, *calls):
    for call in calls:
        try:
            call()
        except taper.Error as error:
            assert f"-D{option}=ON" in str(error), error
        else:
            raise AssertionError(f"{call} did not raise an error")

for name in taper._support.LATE_NAMES:
    getattr(taper, name)
layer = taper.nn.Linear(2, 1)
layer(taper.ones(2)).backward()
assert layer.weight.grad.tolist() == [[1, 1]]

if "_gpu" in sys.argv:
    for module in (taper.cuda, taper.hip, taper.opencl):
        assert module.is_available() is False and module.device_count() == 0
        module.manual_seed_all(0)
        module.empty_cache()
        refuses("TAPER_GPU", module.Stream, module.Event, module.synchronize, module.current_device)
    refuses("TAPER_GPU", taper.gpu.get_statistics, lambda: taper.gpu.settings.debug)
    assert taper.profiler.supported_activities() == {taper.profiler.ProfilerActivity.CPU}

if "_distributed" in sys.argv:
    for query in (dist.is_available, dist.is_initialized, dist.is_gloo_available, dist.is_nccl_available):
        assert query() is False
    refuses(
        "TAPER_DISTRIBUTED",
        dist.init_process_group,
        dist.get_rank,
        lambda: dist.all_reduce(taper.ones(1), dist.ReduceOp.MAX),
        lambda: dist.checkpoint.load({}, checkpoint_id="absent"),
        lambda: taper.nn.parallel.DistributedDataParallel(layer),
        lambda: taper.utils.data.DistributedSampler([1]),
    )
"""


@pytest.mark.parametrize("removed", ["_gpu", "_distributed", "_gpu _distributed"])
def test_the_package_works_without_a_library(removed):
    command = [sys.executable, "-c", REMOVE_SUBMODULES + CHECK_THE_PACKAGE, taper._C.__file__]
    result = subprocess.run([*command, *removed.split()], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


def compile_commands(build, *options):
    """Configures the project, and returns the command that compiles each source file."""
    subprocess.run(["cmake", "-S", ROOT, "-B", build, "-G", "Ninja", *options], check=True)
    entries = json.loads((build / "compile_commands.json").read_text())
    return {(Path(entry["file"]), entry["command"]) for entry in entries}


@pytest.mark.unsanitized
def test_leaving_the_libraries_out_recompiles_only_the_front_ends(tmp_path):
    python = f"-DPython_EXECUTABLE={sys.executable}"
    full = compile_commands(tmp_path, python, "-DTAPER_PYTHON=ON", "-DTAPER_TESTS=ON")
    reduced = compile_commands(tmp_path, "-DTAPER_GPU=OFF", "-DTAPER_DISTRIBUTED=OFF")
    assert {"gpu_test.cpp", "ranks.cpp"} <= {file.name for file, _ in full - reduced}
    changed = [file.name for file, command in reduced - full if "taper_cli.dir" not in command]
    assert changed == ["optional_libraries.cpp"]
