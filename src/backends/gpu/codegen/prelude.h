// The prelude comes before every kernel's source, and hides all the differences between CUDA, HIP and OpenCL.
// Kernels are written in the subset that OpenCL C 1.2 and C++ share, with these names:
//
//   i8, u8, u16, u32, u64, u128    integer types. `long` has 64 bits
//   KERNEL, FUNCTION               begin the definition of a kernel and of a device function
//   GLOBAL, SHARED                 the address spaces of global and of shared memory
//   THREAD, GROUP, THREADS         threadIdx.x, blockIdx.x and blockDim.x
//   BARRIER                        __syncthreads()
//   BUFFER(base, offset)           the address of a buffer argument
//   SWAP32, SWAP64                 atomicCAS
//   ATOMIC_ADD                     atomicAdd. OpenCL does not define it
//   HIGH_PRODUCT, HIGH_PRODUCT64   __umulhi and __umul64hi
//   as_float, as_uint, as_double, as_ulong   reinterpret a value's bits
//   from_float16, to_float16, from_bfloat16, to_bfloat16   convert between a float and 16 bits
//   INF, NOT_A_NUMBER              float constants
#pragma once

#include <taper/tensor.h>

#include <string>

namespace taper::detail::gpu {

std::string prelude(Device::Type dialect);

}  // namespace taper::detail::gpu
