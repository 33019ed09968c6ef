"""Sources that are ported in part, and the names of CUDA's that a translation leaves."""

import random
import re
from pathlib import Path

import pytest

from oracle import CUDA
from taper.hipify import translate

PTX = 'asm("mov.u32 %0, %%laneid;" : "=r"(i));'
FOR_CUDA = f"""#include <cuda_fp16.h>
#include <mma.h>
cudaFree(__ldcs(p)); __shfl_sync(~0, v, 0); {PTX} // cuInit
"""


def reported(source, **options):
    return [warning.name for warning in translate(source, **options)[1]]


@pytest.mark.parametrize(
    "source",
    [
        "namespace hipcub { struct Sum {}; }\nnamespace cub = hipcub;\ncub::Sum s;",
        "namespace cub = ::hipcub; namespace mine = ::cub;",
        "namespace cub { using namespace hipcub; }",
        "cudaFree(p);\n#ifndef cudaFree\n#define cudaFree hipFree\n#endif",
        "#define cudaMemcpyToSymbol(s, ...) hipMemcpyToSymbol(s, __VA_ARGS__)\ncudaMemcpyToSymbol(a, b);",
        "typedef hipStream_t cudaStream_t; cudaStream_t s;",
        "typedef struct ihipStream_t* cudaStream_t;",
        "typedef __half nv_half;",
        "using cudaError_t = hipError_t;",
        "constexpr auto cudaSuccess = hipSuccess;",
        "enum { cudaSuccess = hipSuccess, cudaErrorNotReady = hipErrorNotReady };",
        "inline hipError_t cudaFree(void* p) { return hipFree(p); }",
        "#define cublasCreate hipblasCreate\n#define CUBLAS_OP_N 111\n#define __CUDA_ARCH__ 1300",
        "#ifdef USE_ROCM\n#define CUBLAS_OP_N 111\n#endif\nf(CUBLAS_OP_N);",
        "#define __shfl_sync(mask, v, lane) __shfl(v, lane)\n__shfl_sync(0xffffffff, v, 0);",
        "int __dp4a(int a, int b, int c) { return c; } int x = __dp4a(1, 2, 3);",
        "#define __grid_constant__\nvoid f(const __grid_constant__ P p);",
        "#ifdef __HIP_PLATFORM_AMD__\n#define WARP_SIZE 32\nauto m = __ballot(p);\n#endif",
        '#include "own.h"\n#ifdef __HIPCC__\n#include <hip/hip_runtime.h>\n#else\n#include <cuda.h>\n#endif\n'
        "__global__ void k() {}",
        "#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__)\n#endif",
        "#if defined(__CUDACC__) || defined(__HIPCC__)\n#endif",
        "#if !defined(__CUDACC__) && !defined(__HIPCC__)\n#endif",
    ],
)
def test_what_a_source_has_ported_stays(source):
    assert translate(source, file_name="a.cu" if "own.h" in source else "a.h") == (source, [])


@pytest.mark.parametrize(
    "frame",
    [
        "#ifndef USE_ROCM\n@#endif",
        "#ifdef __HIPCC__\n#else\n@#endif",
        "#if defined(__HIP__) || defined(OTHER)\n#elif CUDA_VERSION > 1\n@#else\n@#endif",
        "#if defined __HIP_PLATFORM_NVIDIA__\n@#endif",
        "#if MYLIB_WITH_HIP == 1\n#else\n@#endif",
        "#if !(defined(USE_ROCM) || A) && (__CUDA_ARCH__ >= 800)\n#ifdef B\n@#else\n@#endif\n@#endif",
        "#if __CUDA_ARCH__ >= 800\n@#elif defined(__HIP_PLATFORM_AMD__)\n#endif",
        "#ifdef __CUDACC__\n@#elif defined(__HIPCC__)\n#endif",
        "#ifdef __CUDACC__\n@#endif\n#ifdef __HIPCC__\n#endif",
        "#ifdef __CUDACC__\n@#else\n#ifdef __HIPCC__\n#endif\n#endif",
        "#ifdef __CUDACC__\n@#else\n#include <hip/hip_runtime.h>\n#endif",
        "#ifndef __NVCC__\n#define cudaMalloc hipMalloc\n#else\n@#endif",
        "#ifdef USE_CUDA\n@#elif defined(USE_ROCM)\n#endif",
    ],
)
def test_a_branch_for_cuda_alone_stays(frame):
    source = frame.replace("@", FOR_CUDA)
    assert translate(source + "\ncuInit", extension=True, comments=True) == (source + "\nhipInit", [])


@pytest.mark.parametrize(
    "frame",
    [
        "#ifdef USE_ROCM\n@#endif",
        "#if defined(__CUDACC__) || defined(__HIPCC__)\n@#else\n@#endif",
        "#if defined(USE_ROCM) && ROCM_VERSION >= 60000\n@#else\n@#endif",
        "#if !defined(USE_ROCM) || defined(OTHER)\n@#endif",
        "#ifdef __HIP_DEVICE_COMPILE__\n@#else\n@#endif",
        "#if defined(__CUDACC__) && defined(USE_ROCM)\n@#endif",
        "#ifdef __CUDACC__\n@#else\n@#endif",
        "#if " + "(" * 5000 + "!USE_ROCM" + ")" * 5000 + "\n@#endif",
    ],
    ids=lambda frame: frame[:60],
)
def test_a_branch_that_hip_may_take_is_translated(frame):
    text = translate(frame.replace("@", "cuInit(0);\n"))[0]
    assert text.count("hipInit") == frame.count("@")
    assert ("__CUDACC__" in text) == ("__HIPCC__" in frame)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("typedef struct CUstream_st* cudaStream_t;", "typedef struct ihipStream_t* hipStream_t;"),
        ("#define cudaFree(p) traced(p)", "#define hipFree(p) traced(p)"),
        ("#define CUDA_API_PER_THREAD_DEFAULT_STREAM", "#define HIP_API_PER_THREAD_DEFAULT_STREAM"),
        (
            "#ifndef USE_ROCM\n#define cuInit 0\n#endif\ncuInit",
            "#ifndef USE_ROCM\n#define cuInit 0\n#endif\nhipInit",
        ),
        (
            "namespace cub { template <> struct T<hip_a>; }",
            "namespace hipcub { template <> struct T<hip_a>; }",
        ),
    ],
)
def test_other_definitions_are_translated(source, expected):
    assert translate(source, file_name="a.h")[0] == expected


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("float f(const float* p) { return __ldcs(p); }", "__ldcs"),
        ("#include <cudnn_frontend.h>", "cudnn_frontend.h"),
        ("#include <ATen/cuda/CUDAContext.h>", "ATen/cuda/CUDAContext.h"),
        ("namespace fe = cudnn_frontend;", "cudnn_frontend"),
        ("cutlass::half_t h;", "cutlass"),
        ("using namespace cute;", "cute"),
        ("nvtx3::scoped_range r;", "nvtx3"),
        ("const ::cuda::atomic<int> a;", "cuda::atomic"),
        ("static cuda::barrier<S> b;", "cuda::barrier"),
        ("namespace g = cooperative_groups; g::reduce(t, v, op);", "cooperative_groups::reduce"),
        ("cg::this_cluster();", "cooperative_groups::this_cluster"),
        ("const nvmlDevice_t d;", "nvmlDevice_t"),
        ("if (x == CUPTI_SUCCESS) {}", "CUPTI_SUCCESS"),
        ("cuptiCheckpointSave(p);", "cuptiCheckpointSave"),
        ("#ifdef __CUDA_ARCH_FEAT_SM90_ALL\n#endif", "__CUDA_ARCH_FEAT_SM90_ALL"),
        ("#ifdef __INTELLISENSE__\n#define __CUDA_ARCH__ 800\n#endif", "__CUDA_ARCH__"),
        ("unsigned __nvvm_get_smem_pointer(void*);", "__nvvm_get_smem_pointer"),
        ("cusparseOfTomorrow(h);", "cusparseOfTomorrow"),
        ("cudaOfTomorrow_t t;", "cudaOfTomorrow_t"),
        ("#ifdef __NVCC__\n#define __ldcs(p) 0\n#elif USE_ROCM\n#endif\n__ldcs(p);", "__ldcs"),
        ("#define CALLBACK CUDART_CB", "CUDART_CB"),
        ('asm volatile(LOAD : "=f"(x) : "l"(p));', "asm"),
        ("#define hipFree cudaFree", "cudaFree"),
        ("namespace hipcub = cub;", "cub"),
    ],
)
def test_a_name_that_stays_is_reported(source, name):
    assert translate(source, file_name="a.h")[0] == source
    assert reported(source) == [name]


@pytest.mark.parametrize(
    "source",
    [
        "CUDA_CHECK(a); cublasCheck(b); NVML_TRY(c); CUPTI_CALL(d); CUTLASS_CHECK(e); NVTX_RANGE(f);",
        "f(cudaStatus, cublasHandle, cudnnWorkspace, CUDA_NUM_THREADS, current, cute, nvmlike);",
        "at::cuda::stream(); cv::cuda::minimum(a); namespace at { auto n = cuda::device_count(); }",
        "float umin, umax; umax = umin + 1;",
        "void* nvmlLibrary; f(nvmlLibrary, self.nvjpegState, self->cuptiBuffer, Mine::nvmlLoad());",
        "typedef int cudaMine_t; cudaMine_t a; struct nvtxMine { nvtxMine(); }; nvtxMine();",
        "#ifndef __CUDA_UTILS_H__\n#define __CUDA_UTILS_H__\n#endif",
        "namespace cute { int a; } int b = cute::a;",
        '#include "cuda/ops.h"\n#include "nvml_wrap.h"',
    ],
)
def test_a_programs_own_names_are_not_reported(source):
    assert reported(source) == []


def code_in(paths):
    text = "".join(path.read_text(errors="replace") for path in paths)
    return re.sub(r'//.*|/\*[\s\S]*?\*/|"(?:\\.|[^"\n])*"', " ", text)


def unmentioned(lines):
    text, warnings = translate("\n".join(lines), file_name="a.h")
    warned = {warning.line for warning in warnings}
    pairs = enumerate(zip(lines, text.splitlines()[-len(lines) :]), 1)
    return [line for number, (line, result) in pairs if line == result and number not in warned]


def test_each_of_the_toolkits_headers_is_mapped_or_reported():
    include = CUDA / "include"
    names = [path.relative_to(include) for path in [*include.glob("*.h*"), *include.glob("nvtx3/*.h*")]]
    names += [f"cuda/{path.name}" for path in include.glob("cccl/cuda/[a-z]*") if path.is_file()]
    assert len(names) > 50 and unmentioned([f"#include <{name}>" for name in names]) == []


def test_each_of_the_toolkits_functions_is_mapped_reported_or_hips_too():
    include = CUDA / "include"
    devices = (
        "sm_*.h crt/sm_*_rt.h crt/device_f*.h device_atomic_functions.h cuda_[fb][pf]*.h cuda_*_primitives.h"
    )
    on_device = code_in(path for pattern in devices.split() for path in include.glob(pattern))
    names = set(re.findall(r"\b(__[a-z]\w*[a-z0-9])\s*\(", on_device))
    hosts = code_in(
        include / name for name in ("cuda.h", "cuda_runtime_api.h", "nvrtc.h", "nvtx3/nvToolsExt.h")
    )
    names |= set(re.findall(r"\b((?:cu|cuda|nvrtc|nvtx)[A-Z]\w*)\s*\(", hosts))
    hips = [
        *Path("/usr/include/hip/amd_detail").glob("*.h"),
        *Path("/usr/lib").glob("llvm-*/lib/clang/*/include/__clang_hip_*"),
    ]
    names -= set(re.findall(r"\w+", code_in(hips)))
    left = unmentioned([f"{name}(a);" for name in sorted(names)])
    # Any C++ compiler has the first few, and ROCm 6.3 has the rest, though the HIP that is installed may not.
    others = r"__(builtin_bswap|declspec|has_trivial|is_trivially|h(max|min)(2|_nan)?\(|fns\(|\w*bfloat16)"
    assert len(names) > 1000 and [call for call in left if not re.match(others, call)] == []


def test_any_soup_of_branches_and_definitions_is_translated_once():
    lines = """#ifdef __CUDACC__|#ifndef __CUDACC__|#ifdef __HIPCC__|#ifndef USE_ROCM|#ifdef USE_CUDA|#if A
        |#else|#endif|#endif|#elif defined(__HIP__)|#if defined(__CUDACC__) && USE_ROCM|#include <cuda.h>
        |#include "own.h"|#define cudaFree hipFree|#define cuInit cudaFree|#define hipInit cuInit|cuInit(0);
        |cudaFree(p);|__global__ void k() {}|__shfl_sync(~0, v, 0);|namespace cub = hipcub;|cub::a;
        |#ifdef __NVCC__|#ifdef __CUDA_ARCH__|k<<<1, 2>>>();"""
    draw = random.Random(0)
    for _ in range(3000):
        source = "\n".join(draw.choices(lines.split("|"), k=draw.randrange(12)))
        options = {"hip_launch": draw.random() < 0.5, "extension": True}
        text = translate(source, **options)[0]
        assert translate(text, **options)[0] == text, (source, options)
