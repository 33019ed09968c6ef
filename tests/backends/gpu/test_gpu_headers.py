"""Has the compiler hold what src/backends/gpu/drivers/*_api.h declare to the vendors' headers.

Debian has none for hipBLAS, rocBLAS, hipSOLVER, MIOpen, RCCL or a HIP later than 5. With ROCm 6 or 7 at hand:

    test_gpu_headers.py /opt/rocm/include
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
CUDA = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
# By vendor: how each library's names begin, its header, and its file if this machine has that.
LIBRARIES = {
    "nvidia": [
        ("cublas|CUBLAS", "cublas_v2.h", CUDA / "lib64/libcublas.so.13"),
        ("cusolver|CUSOLVER", "cusolverDn.h", CUDA / "lib64/libcusolver.so.12"),
        ("cudnn|CUDNN", "cudnn.h", CUDA / "lib64/libcudnn.so.9"),
        ("cu|CU", "cuda.h", CUDA / "lib64/stubs/libcuda.so"),
        ("nvrtc|NVRTC", "nvrtc.h", CUDA / "lib64/libnvrtc.so.13"),
        ("nccl", "nccl.h", CUDA / "lib64/libnccl.so.2"),
    ],
    "amd": [
        ("hipblas|HIPBLAS", "hipblas/hipblas.h", None),
        ("hipsolver|HIPSOLVER", "hipsolver/hipsolver.h", None),
        ("rocblas", "rocblas/rocblas.h", None),
        ("miopen|MIOPEN", "miopen/miopen.h", None),
        ("nccl", "rccl/rccl.h", None),
        ("hiprtc|HIPRTC", "hip/hiprtc.h", "libamdhip64.so.5"),
        ("hip|HIP", "hip/hip_runtime_api.h", "libamdhip64.so.5"),
        ("amd_comgr|AMD_COMGR", "amd_comgr.h", "libamd_comgr.so.2"),
    ],
    "opencl": [("cl|CL", "CL/cl.h", "libOpenCL.so.1")],
}
# What a release lacks.
AFTER_ROCM = {
    5: "hipGetDevicePropertiesR0600|HIP_R_16BF",
    6: "MIOPEN_CONVOLUTION_ATTRIB_MATH_TYPE|miopenMathDefault",
}
# A function's name that is a macro stands for a later one, and so is a fault. But the drivers of CUDA 12 lack
# the first one's successor, the second is called only in ROCm 5, and the third is defined below.
MACROS = "cuEventElapsedTime", "hipGetDeviceProperties", "cublasGemmStridedBatchedEx"

FIRST = ", ".join(f"P{i}" for i in range(21))
# What follows a header.
SEQUELS = {
    # C++ has an overload of this function, which the library does not export.
    "cublas_v2.h": f"""template <{FIRST.replace("P", "class P")}>
        constexpr auto exported(cublasStatus_t (*f)({FIRST}, cublasComputeType_t, cublasGemmAlgo_t)) {{
          return f;
        }}
        #define cublasGemmStridedBatchedEx exported(cublasGemmStridedBatchedEx)""",
    "nccl.h": "FIELD(NcclApi::Id, internal, ncclUniqueId, internal)",
    "rccl/rccl.h": "FIELD(NcclApi::Id, internal, ncclUniqueId, internal)",
    "miopen/miopen.h": "".join(
        f"FIELD(MiopenApi::Solution, {name}, miopenConvSolution_t, {name})"
        for name in ("time", "workspace_size", "solution_id", "algorithm")
    ),
    "hip/hip_runtime_api.h": """#include <hip/library_types.h>
        using Ours =
            std::conditional_t<HIP_VERSION_MAJOR == 5, RuntimeApi::Properties5, RuntimeApi::Properties6>;
        FIELD(Ours, architecture, hipDeviceProp_t, gcnArchName)""",
}


def declarations():
    """The structs, without what they include."""
    texts = [path.read_text() for path in sorted(ROOT.glob("src/backends/gpu/drivers/*_api.h"))]
    return "".join(re.findall(r"(?ms)^struct .*?^};\n", "".join(texts)))


def claims(text):
    """Each of the vendors' names, with a condition on it, and whether it is a function's."""
    for struct, body in re.findall(r"(?ms)^struct (\w+)(.*?)^};", text):
        functions = re.findall(r"Function<[^;]*?>\s+(\w+)\{\s*library,([^;]*)};", body)
        constants = re.findall(r"const(?:expr)? \w+ \w+ =\s+([^;]*);\s+// ([\w, ]+)", body)
        assert len(functions) == body.count("Function<"), struct
        assert len(constants) == len(re.findall(r"(?m)^  (static constexpr|const) ", body)), struct
        for member, names in functions:
            for name in re.findall(r'"(\w+)"', names):
                yield name, f"same_call((decltype({struct}::{member})::Type*)nullptr, {name})", True
        for value, names in constants:
            pair = re.fullmatch(r"either\((.*),\s+(.*)\)", value)
            for i, name in enumerate(names.split(", ")):
                yield name, f"({pair[i + 1] if pair else value}) == {name}", False


def library_of(name, vendor):
    return next((row for row in LIBRARIES[vendor] if re.match(row[0], name)), None)


def complaints(vendor, text, folder=None):
    """The compiler's. `folder` has ROCm's headers, where Debian's are not meant."""
    rocm = 5
    if folder:
        rocm = int(re.search(r"HIP_VERSION_MAJOR (\d+)", Path(folder, "hip/hip_version.h").read_text())[1])
    lacking = [names for release, names in AFTER_ROCM.items() if rocm <= release]
    lacking += ["hipblasGemmStridedBatchedEx_v2"] * (rocm > 6)
    rows = [row for row in LIBRARIES[vendor] if row[2] or folder]
    lines = [f'#include "{ROOT}/tests/support/vendors/agreement.h"', text]
    for _, header, _ in rows:
        is_moved = header == "amd_comgr.h" and folder and Path(folder, "amd_comgr").is_dir()
        lines += [f"#include <{'amd_comgr/' if is_moved else ''}{header}>", SEQUELS.get(header, "")]
    for name, condition, is_function in claims(text):
        if library_of(name, vendor) not in rows or any(re.fullmatch(names, name) for names in lacking):
            continue
        if is_function and name not in MACROS:
            lines.append(f"#undef {name}")
        lines.append(f'static_assert({condition}, "{name}");')
    command = [
        "g++",
        "-std=c++20",
        "-fsyntax-only",
        "-w",
        "-D__HIP_PLATFORM_AMD__",
        "-D__HIP_DISABLE_CPP_FUNCTIONS__",
        "-DCL_TARGET_OPENCL_VERSION=120",
    ]
    command += [f"-I{folder or CUDA / 'include'}", "-x", "c++", "-"]
    result = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)
    errors = re.findall(r"error: (.*)", result.stderr)
    assert bool(errors) == bool(result.returncode), result.stderr
    return errors


# Faults of each kind, in a struct that is checked with the real ones.
WRONG = """struct Wrong {
  static constexpr int kOffByOne = 601;  // CUDA_ERROR_NOT_READY, hipErrorNotReady, CL_SUCCESS
  Library library;
  Function<int(void**, int)> narrow{library, "cuMemAlloc_v2"};
  Function<int(int*, int)> too_many{library, "hipGetDevice"};
  Function<int(Handle*)> indirect{library, "clFinish"};
};
"""


@pytest.mark.parametrize("vendor", LIBRARIES)
def test_declarations_agree_with_the_headers(vendor):
    planted = [name for name, _, _ in claims(WRONG) if library_of(name, vendor)]
    assert len(planted) == 2
    assert complaints(vendor, declarations() + WRONG) == [
        f"static assertion failed: {name}" for name in planted
    ]


def test_the_libraries_export_the_functions():
    exported = {}
    for name, _, is_function in claims(declarations()):
        rows = [row for vendor in LIBRARIES if (row := library_of(name, vendor))]
        assert rows, f"{name} is no library's"
        if is_function and (file := rows[0][2]) and not re.fullmatch(AFTER_ROCM[5], name):
            exported.setdefault(file, []).append(name)
    if not (CUDA / "lib64/stubs").exists():  # NVIDIA's wheels have the driver's header, but no library.
        del exported[CUDA / "lib64/stubs/libcuda.so"]
    known = subprocess.run(["/sbin/ldconfig", "-p"], capture_output=True, text=True, check=True).stdout
    for file, names in exported.items():
        path = file if isinstance(file, Path) else re.search(rf"{file} .*=> (.*)", known)[1]
        symbols = subprocess.run(["nm", "-D", "--defined-only", path], capture_output=True, text=True).stdout
        assert set(names) <= set(re.findall(r" [TW] (\w+)", symbols)), file


if __name__ == "__main__":
    sys.exit("\n".join(complaints("amd", declarations(), sys.argv[1])) or print("The declarations agree."))
