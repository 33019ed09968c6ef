// The parts of cuBLAS and hipBLAS, and of cuSOLVER and hipSOLVER, that Taper calls. Matrices are
// column-major.
#pragma once

#include "backends/gpu/driver.h"
#include "backends/gpu/drivers/library.h"

namespace taper::detail::gpu {

struct BlasApi : PairedApi {
  static constexpr int kSuccess = 0;  // CUBLAS_STATUS_SUCCESS, HIPBLAS_STATUS_SUCCESS, rocblas_status_success
  static constexpr int kArchMismatch = 8;         // CUBLAS_STATUS_ARCH_MISMATCH, HIPBLAS_STATUS_ARCH_MISMATCH
  const int not_supported = either(15, 7);        // CUBLAS_STATUS_NOT_SUPPORTED, HIPBLAS_STATUS_NOT_SUPPORTED
  const int no_transpose = either(0, 111);        // CUBLAS_OP_N, HIPBLAS_OP_N
  const int transpose = either(1, 112);           // CUBLAS_OP_T, HIPBLAS_OP_T
  const int default_algorithm = either(-1, 160);  // CUBLAS_GEMM_DEFAULT, HIPBLAS_GEMM_DEFAULT
  const int compute_float32 = either(68, 2);      // CUBLAS_COMPUTE_32F, HIPBLAS_COMPUTE_32F
  const int compute_float64 = either(70, 7);      // CUBLAS_COMPUTE_64F, HIPBLAS_COMPUTE_64F
  static constexpr int kComputeTf32 = 77;         // CUBLAS_COMPUTE_32F_FAST_TF32
  const int full_precision_mode =
      either(16, 0);  // CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION, HIPBLAS_DEFAULT_MATH
  static constexpr int kTf32Mode = 1;   // HIPBLAS_XF32_XDL_MATH
  static constexpr int kFloat32 = 0;    // CUDA_R_32F, HIP_R_32F
  static constexpr int kFloat64 = 1;    // CUDA_R_64F, HIP_R_64F
  static constexpr int kFloat16 = 2;    // CUDA_R_16F, HIP_R_16F
  static constexpr int kBFloat16 = 14;  // CUDA_R_16BF, HIP_R_16BF

  using Gemm = int(Handle, int, int, int, int, int, const void*, const void*, int, int, int64_t, const void*,
                   int, int, int64_t, const void*, void*, int, int, int64_t, int, int, int);

  Function<int(Handle*)> create{library, either("cublasCreate_v2", "hipblasCreate")};
  Function<int(Handle, Handle)> set_stream{library, either("cublasSetStream_v2", "hipblasSetStream")};
  Function<int(Handle, int)> set_math_mode{library, either("cublasSetMathMode", "hipblasSetMathMode")};
  // A hipBLAS handle is a rocBLAS handle, and hipBLAS links to rocBLAS, so this function is found through it.
  Function<int(Handle, void*, size_t)> set_workspace{
    library, either("cublasSetWorkspace_v2", "rocblas_set_workspace")};
  Function<Gemm> gemm{library, either("cublasGemmStridedBatchedEx", "hipblasGemmStridedBatchedEx")};
  // In ROCm 6, the function without the _v2 suffix takes other enumerations.
  Function<Gemm> gemm_rocm6{library, "hipblasGemmStridedBatchedEx_v2"};
};

struct SolverApi : PairedApi {
  static constexpr int kSuccess = 0;      // CUSOLVER_STATUS_SUCCESS, HIPSOLVER_STATUS_SUCCESS
  const int fill_lower = either(0, 122);  // CUBLAS_FILL_MODE_LOWER, HIPSOLVER_FILL_MODE_LOWER

  // potrf is LAPACK's name for the Cholesky factorization.
  using PotrfBatched = int(Handle, int, int, void*, int, int*, int);
  using PotrfWorkspaceSize = int(Handle, int, int, void*, int, int*);
  using Potrf = int(Handle, int, int, void*, int, void*, int, int*);

  Function<int(Handle*)> create{library, either("cusolverDnCreate", "hipsolverDnCreate")};
  Function<int(Handle, Handle)> set_stream{library, either("cusolverDnSetStream", "hipsolverDnSetStream")};
  Function<PotrfBatched> potrf_batched32{library,
                                         either("cusolverDnSpotrfBatched", "hipsolverDnSpotrfBatched")};
  Function<PotrfBatched> potrf_batched64{library,
                                         either("cusolverDnDpotrfBatched", "hipsolverDnDpotrfBatched")};
  Function<PotrfWorkspaceSize> potrf_workspace_size32{library, "cusolverDnSpotrf_bufferSize"};
  Function<PotrfWorkspaceSize> potrf_workspace_size64{library, "cusolverDnDpotrf_bufferSize"};
  Function<Potrf> potrf32{library, "cusolverDnSpotrf"};
  Function<Potrf> potrf64{library, "cusolverDnDpotrf"};
};

}  // namespace taper::detail::gpu
