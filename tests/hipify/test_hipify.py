"""The translation of one source from CUDA to HIP, and the table of names."""

import random
import re
from pathlib import Path

import pytest
from generate_hipify_names import read_names
from torch.utils.hipify.hipify_python import PYTORCH_MAP

import taper
from hipify import HUGE, MISTAKES, ROOT, huge, pytorch_mistakes
from taper.hipify import translate

RUNTIME = '#include "hip/hip_runtime.h"\n'
NAMES = read_names(sorted(ROOT.glob("src/hipify/names/*.txt")))


def hip(source, **options):
    text = translate(source, **options)[0]
    assert translate(text, **options)[0] == text, "a second translation changes something"
    return text


def warned(source, **options):
    return [(warning.kind, warning.name) for warning in translate(source, **options)[1]]


@pytest.mark.parametrize("hip_launch", [False, True])
@pytest.mark.parametrize(
    "source",
    [
        "return std::max(0.25f, 0.5f);",
        "#include <hip/device_functions.h>",
        '#include "my/cuda_fp16.h"',
        'auto p = "c:\\\\"; auto q = "<<<";',
        'R"(a" x<<<1,2>>>(y) )"',
        'u8R"x()" cudaFree(p); )x"',
        "#define GO(f) f<<<1,2>>>\nGO(k)(3);",
        "#if CUDA_VERSION >= 11020 && __CUDA_ARCH__ >= 700\n#endif",
        "// cudaFree \\\ncudaFree(p);",
        '/* cudaFree */ "cudaFree" my_cudaFree cudaFree2 écudaFree',
        "#error cudaFree isn't here",
        "template <> Out& operator<<<int>(Out&, std::vector<std::vector<std::vector<int>>>);",
        "int cub = 1, cuda = cub;",
        "#ifdef CUDART_CB\n#endif",
        "#include <ATen/cuda/CUDAContext.h>\n#ifdef USE_CUDA\n#endif",
        "",
    ],
)
def test_what_stays(source, hip_launch):
    assert hip(source, hip_launch=hip_launch) == source


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("__shfl_xor_sync(0xffffffffu, v, 1, 32)", "__shfl_xor_sync(0xffffffffffffffffull, v, 1, 32)"),
        (
            "#define ALL 0xFFFFFFFF\n__any_sync(ALL, p)",
            "#define ALL 0xFFFFFFFF\n__any_sync(0xffffffffffffffffull, p)",
        ),
        ("__ballot_sync(0xffffu, p)", "__ballot_sync(0xffffull, p)"),
        (
            "cudaFuncSetCacheConfig(a::t<1,2>, cudaFuncCachePreferL1);",
            "hipFuncSetCacheConfig(reinterpret_cast<const void*>(a::t<1,2>), hipFuncCachePreferL1);",
        ),
        ("cudaMemcpyToSymbol(g<1,2>, h, 4);", "hipMemcpyToSymbol(HIP_SYMBOL((g<1,2>)), h, 4);"),
        ("cudaEventCreate(e); cudaEventCreate(e, f);", "hipEventCreate(e); hipEventCreateWithFlags(e, f);"),
        ("cudaGraphInstantiate(e, g);", "hipGraphInstantiateWithFlags(e, g, 0);"),
        ("cudaGraphInstantiate(e, g, 0, 0, 0);", "hipGraphInstantiate(e, g, 0, 0, 0);"),
        ("cudaMalloc3DArray(a, d, {1, 2, 3});", "hipMalloc3DArray(a, d, {1, 2, 3}, 0);"),
        ("cudaMemcpyFromSymbol(h, g, 4);", "hipMemcpyFromSymbol(h, HIP_SYMBOL(g), 4);"),
        (
            "#ifdef A\ncudaFree(p);\n#else\ncudaFreeHost(p);\n#endif",
            "#ifdef A\nhipFree(p);\n#else\nhipHostFree(p);\n#endif",
        ),
        (b"// caf\xe9\r\ncudaFree(p);\r\n", b"// caf\xe9\r\nhipFree(p);\r\n"),
        ("cuda\\\nFree(p);", "hipFree\\\n(p);"),
        ("f(1'000, '\"', cudaSuccess, '\\'')", "f(1'000, '\"', hipSuccess, '\\'')"),
        ("#  include /* a */ <cuda_fp16.h>", "#  include /* a */ <hip/hip_fp16.h>"),
        ("#if __has_include(<nccl.h>)", "#if __has_include(<rccl/rccl.h>)"),
        ("#include <cub/block/block_scan.cuh>", "#include <hipcub/hipcub.hpp>"),
        ("namespace c = cub; thrust::cuda::par", "namespace c = hipcub; thrust::hip::par"),
        ("void CUDART_CB f(); char* CUDAAPI g();", "void  f(); char*  g();"),
        ("k << < 1, 2 >> > (3);", "k <<<  1, 2 >>>  (3);"),
        (
            "cublasSgemm cublasLtMatmul cusparseSpMV cusolverDnSgetrf cufftExecC2C curand_init",
            "hipblasSgemm hipblasLtMatmul hipsparseSpMV hipsolverDnSgetrf hipfftExecC2C hiprand_init",
        ),
        (
            "cuInit cudnnCreate nvrtcCompileProgram nvtxRangePop ncclSum",
            "hipInit miopenCreate hiprtcCompileProgram roctxRangePop ncclSum",
        ),
    ],
)
def test_what_changes(source, expected):
    assert hip(source) == expected


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("k<<<dim3{2,3}, std::min(n,64)>>>(n);", "L((k), dim3(dim3{2,3}), dim3(std::min(n,64)), 0, 0, n);"),
        ("k<<<n<8?1:2, 64, 0, 0>>>(n);", "L((k), dim3(n<8?1:2), dim3(64), 0, 0, n);"),
        ("a :: k<<<1,2>>>(3);", "L((a :: k), dim3(1),dim3(2), 0, 0, 3);"),
        ("s->fn<<<1,2>>>(3);", "L((s->fn), dim3(1),dim3(2), 0, 0, 3);"),
        ("a::t<4,(8>2)><<<1,2>>>(3);", "L((a::t<4,(8>2)>), dim3(1),dim3(2), 0, 0, 3);"),
        (
            "if (a) (*f[i])<<<n >> 1, 2, m<3, 4> >>>();",
            "if (a) L(((*f[i])), dim3(n >> 1), dim3(2), (m<3, 4>) , 0);",
        ),
        ("#define GO(T) k_##T<<<1, \\\n2>>>(p)", "#define GO(T) L((k_##T), dim3(1), \\\ndim3(2), 0, 0, p)"),
        ("k<<<1, /* >>> */ 2>>>(3);", "L((k), dim3(1), /* >>> */ dim3(2), 0, 0, 3);"),
    ],
)
def test_launches(source, expected):
    assert hip(source) == source
    assert hip(source, hip_launch=True) == RUNTIME + expected.replace("L((", "hipLaunchKernelGGL((")


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("return k<<<1, 2>>>(3);", "not a statement"),
        ("k<<<CONFIGURATION>>>(3);", "two to four"),
        ("k<<<1, 2>>>(\n#if A\n3\n#endif\n);", "preprocessor line"),
        ("k<<<1, 2", "was not found"),
    ],
)
def test_a_launch_that_cannot_be_a_macro_call_stays(source, reason):
    text, (warning,) = translate(source, hip_launch=True)
    assert (text, warning.kind) == (source, "launch") and reason in warning.message


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("a.cuh", "\ufeff#pragma once\n@__global__ void k() {}\n"),
        ("a.cu", "\ufeff@__global__ void k() {}\r\n"),
        ("a.cu", "@int main() { return hipLaunchKernelGGL; }"),
        ("a.cu", "@struct Point { float4 place; };"),
        ("a.cu", '@#include "own.h"\n#include <hip/hip_runtime.h>\nvoid f() {}'),
        ("a.cu", "@#include <hip/hip_cooperative_groups.h>\n#include <hip/hip_runtime.h>\nvoid f() {}"),
        ("a.cu", '#include <vector>\n#include <hip/hip_runtime.h>\n#include "own.h"\n__global__ void k() {}'),
        ("a.cpp", '#include "own.h"\n#define __device__\nstruct float4 {};'),
    ],
)
def test_where_the_runtime_is_included(name, source):
    line = RUNTIME.replace("\n", "\r\n") if "\r" in source else RUNTIME
    assert hip(source.replace("@", ""), file_name=name) == source.replace("@", line)


@pytest.mark.parametrize(
    ("options", "source", "expected"),
    [
        (
            {"roc": True},
            "cublasSgemm CUBLAS_OP_N cufftExecC2C",
            "rocblas_sgemm rocblas_operation_none hipfftExecC2C",
        ),
        (
            {"roc": True},
            "CUSPARSE_ORDER_ROW CUSPARSE_ORDER_COL",
            "rocsparse_order_row rocsparse_order_column",
        ),
        ({"roc": True}, "CUBLAS_STATUS_ALLOC_FAILED", "rocblas_status_memory_error"),
        ({"roc": True}, "#include <cublas_v2.h>", "#include <rocblas/rocblas.h>"),
        ({"extension": True}, "#include <ATen/cuda/CUDAContext.h>", "#include <ATen/hip/HIPContext.h>"),
        (
            {"extension": True},
            "at::cuda::cub::sort(USE_CUDA, CUDA_VERSION)",
            "at::cuda::cub::sort(USE_ROCM, TORCH_HIP_VERSION)",
        ),
        ({"extension": True}, "#if CUDA_VERSION >= 11020", "#if CUDA_VERSION >= 11020"),
        ({"comments": True}, '/* cudaFree */ "cudaFree"', '/* hipFree */ "cudaFree"'),
        (
            {"strings": True},
            '/* cudaFree */ "\\ncudaFree <cuda_fp16.h>"',
            '/* cudaFree */ "\\nhipFree <hip/hip_fp16.h>"',
        ),
        (
            {"custom_map": {"cudaFree": "drop", "a": "b"}},
            "cudaFree(a, aa); cudaFreeHost",
            "drop(b, aa); hipHostFree",
        ),
        ({"custom_map": {"at::cuda": "at::hip", "f": "my::f"}}, "at::cuda::f();", "at::hip::my::f();"),
        (
            {"custom_map": {"CUDAContext": "HIPContext"}, "extension": True},
            "#include <ATen/cuda/CUDAContext.h>",
            "#include <ATen/hip/HIPContext.h>",
        ),
        ({"custom_map": {"a": "b c"}, "strings": True}, 'R"a(a cuInit)a"', 'R"a(b c hipInit)a"'),
        ({"custom_map": {"cuda.h": "mine.h"}}, "#include <cuda.h>", "#include <mine.h>"),
    ],
)
def test_options(options, source, expected):
    assert hip(source, **options) == expected


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (
            "#if CUDA_VERSION >= 11020 && __CUDA_ARCH__ >= 700",
            "unsupported CUDA_VERSION, unsupported __CUDA_ARCH__",
        ),
        ("#include <mma.h>\nusing namespace nvcuda;", "unsupported mma.h, unsupported nvcuda"),
        ("f(CUDNN_CONVOLUTION, CUDNN_CROSS_CORRELATION)", "unsupported CUDNN_CONVOLUTION"),
        ('asm volatile("mov.u32 %0, %%laneid;" : "=r"(i));', "ptx asm"),
        ('asm volatile("pause"); asm("" ::: "memory");', ""),
        ("__shfl_xor_sync(0xffffffffu, v, 1, 32)", "warp-size __shfl_xor_sync"),
        (
            "#define WARP_SIZE 32\nint lane = threadIdx.x & 31, bits = n % 32;",
            "warp-size WARP_SIZE, warp-size threadIdx",
        ),
        ("cudaFrobnicate(p); cudaCheck(e); void cudaMine(); cudaMine();", "unknown cudaFrobnicate"),
        ("#define CALL(name) cublas##name", "unknown cublas"),
        ('dlsym(library, "cuInit"); puts("cuInit");', "string cuInit"),
    ],
)
def test_warnings(source, expected):
    assert ", ".join(map(" ".join, warned(source))) == expected


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_warning_has_its_place_and_advice(end):
    (warning,) = translate(f"\ufeff/*{end}*/ a; \\{end}  __syncwarp(~0);")[1]
    assert (warning.line, warning.column) == (3, 3) and "64 lanes" in warning.message
    assert "warpSize" in warning.message


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_wide_encodings_are_refused(encoding):
    with pytest.raises(taper.Error, match="Save it as UTF-8"):
        translate("cudaFree(p);".encode(encoding))


def test_over_5000_names_map_and_the_others_warn():
    words = {cuda: name for cuda, name in NAMES.items() if cuda.isidentifier() and name.library != "PyTorch"}
    words = [
        cuda for cuda, name in words.items() if name.hip or not name.roc
    ]  # The rest are HIP's names too.
    text, warnings = translate("\n".join(words))
    mapped = {cuda for cuda, line in zip(words, text.splitlines()) if line != cuda}
    assert len(mapped - {warning.name for warning in warnings}) > 5000
    silent = set(words) - mapped - {warning.name for warning in warnings}
    # These count only as namespaces.
    assert silent == {"cooperative_groups", "cub", "cuda", "cute", "nvcomp", "nvtx3", "thrust"}


@pytest.mark.parametrize("roc", [False, True])
def test_no_result_is_translated_again(roc):
    source = "\n".join(f"#include <{cuda}>" if re.search("[./]", cuda) else cuda for cuda in NAMES)
    assert hip(source, roc=roc, extension=True) != source


def test_each_of_pytorchs_names_maps_alike_or_is_a_listed_mistake():
    contexts = {"cub": "{}::a", "<nccl.h>": "#include {}", "thrust/system/cuda": "#include <{}/a.h>"}
    contexts |= {'include "cuda.h': '#{}"', "include <cuda.h": "#{}>"}
    differing = {}
    for cuda, theirs in PYTORCH_MAP.items():
        form = contexts.get(cuda, "#include <{}>" if re.search("[./]", cuda) else "{}")
        if translate(form.format(cuda), extension=True, file_name="a.h")[0] != form.format(theirs):
            differing[cuda] = theirs
    assert differing == pytorch_mistakes()


def test_hips_headers_bear_out_the_mistakes_that_they_can():
    paths = [*Path("/usr/include/hip").glob("*.h"), *Path("/usr/include/hip/amd_detail").glob("*.h")]
    headers = "".join(path.read_text(errors="replace") for path in paths)
    declared = set(re.findall(r"//.*|/\*[\s\S]*?\*/|\w+", headers))
    (group,) = re.findall(r"(?s)# ROCm declares no such name.\n(.*?)\n\n", MISTAKES.read_text())
    assert "hipMalloc" in declared and not declared & {line.split("\t")[1] for line in group.splitlines()}


@pytest.mark.parametrize("name", HUGE)
def test_huge_lines_and_deep_brackets(name):
    two, three, many = (hip(huge(name, count) + "\ncudaFree", hip_launch=True) for count in (2, 3, 30002))
    assert many.endswith("\nhipFree") and len(many) == len(two) + 30000 * (len(three) - len(two))


def test_any_soup_of_tokens_keeps_its_lines_and_is_translated_once():
    pieces = """k a :: -> . < > << >> <<< >>> k<<<1,2>>>(3); ( ) [ ] { } , ; 1 32 ~0 " ' \\ R"( )" /* */
        // # ## & #define #include #pragma once <cuda.h> "cuda.h" cudaFree cudaMemcpyToSymbol( cub else é
        cudaFuncSetAttribute( thrust::cuda CUDART_CB __global__ __shfl_sync( CUDA_VERSION #if""".split()
    pieces += [" ", " ", "\n", "\n", "\r\n", "\\\n"]
    draw = random.Random(0)
    for _ in range(10000):
        source = "".join(draw.choices(pieces, k=draw.randrange(30)))
        options = {name: draw.random() < 0.5 for name in ("hip_launch", "extension", "comments", "strings")}
        assert hip(source, **options).count("\n") - source.count("\n") in (0, 1), (source, options)


def test_a_key_that_runs_on_from_a_path_in_a_string():
    text = hip('"<ATen/cuda/CUDA_LAUNCH_BLOCKING=1"', extension=True, strings=True)
    assert text == '"<ATen/hip/AMD_SERIALIZE_KERNEL=3"'
