#include "backends/gpu/codegen/prelude.h"

namespace taper::detail::gpu {
namespace {

constexpr std::string_view kTypes = R"(typedef signed char i8;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long u64;
typedef struct { long low, high; } u128;
)";

// No dialect may contract a * b + c into a fused multiply-add. A fused program with a reduction computes some
// values twice, and if the compiler contracted only one of the two, x * y - min(x * y) could be negative. A
// loop that wants a fused multiply-add writes MULTIPLY_ADD. Stored binaries are looked up by their source, so
// each dialect's prelude states this rule, even CUDA's, where it is a compiler option.

// An OpenCL buffer argument cannot point into the middle of a buffer, so BUFFER adds an offset.
constexpr std::string_view kOpenCl = R"(#pragma OPENCL FP_CONTRACT OFF
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
#ifdef cl_khr_int64_base_atomics
#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable
#endif
#define KERNEL __kernel __attribute__((reqd_work_group_size(256, 1, 1))) void
#define FUNCTION static inline
#define GLOBAL __global
#define SHARED __local
#define THREAD ((int)get_local_id(0))
#define GROUP ((long)get_group_id(0))
#define BARRIER barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#define BUFFER(base, offset) (base + offset)
#define SWAP32(place, old, next) atomic_cmpxchg((volatile __global u32*)(place), old, next)
#define SWAP64(place, old, next) atom_cmpxchg((volatile __global u64*)(place), old, next)
#define HIGH_PRODUCT mul_hi
#define HIGH_PRODUCT64 mul_hi
FUNCTION float from_float16(u16 bits) { return vload_half(0, (const half*)&bits); }
FUNCTION u16 to_float16(float x) { u16 bits; vstore_half_rte(x, 0, (half*)&bits); return bits; }
)";

constexpr std::string_view kCudaAndHip = R"(#define KERNEL extern "C" __global__ __launch_bounds__(256) void
#define FUNCTION static __device__ inline
#define GLOBAL
#define SHARED __shared__
#define THREAD ((int)threadIdx.x)
#define GROUP ((long)blockIdx.x)
#define BARRIER __syncthreads()
#define BUFFER(base, offset) (base)
#define SWAP32(place, old, next) atomicCAS((u32*)(place), old, next)
#define SWAP64(place, old, next) ((u64)atomicCAS((unsigned long long*)(place), (unsigned long long)(old), (unsigned long long)(next)))
#define ATOMIC_ADD atomicAdd
#define HIGH_PRODUCT __umulhi
#define HIGH_PRODUCT64 __umul64hi
#define as_float __uint_as_float
#define as_uint __float_as_uint
#define as_double __longlong_as_double
#define as_ulong(x) ((u64)__double_as_longlong(x))
)";

constexpr std::string_view kCuda =
    R"(// Compile this with --fmad=false.
FUNCTION float from_float16(u16 bits) { float x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits)); return x; }
FUNCTION u16 to_float16(float x) { u16 bits; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); return bits; }
)";

constexpr std::string_view kHip =
    R"(#pragma clang fp contract(off)
FUNCTION float from_float16(u16 bits) { return __builtin_bit_cast(_Float16, bits); }
FUNCTION u16 to_float16(float x) { return __builtin_bit_cast(u16, (_Float16)x); }
)";

constexpr std::string_view kAllDialects = R"(#define THREADS 256
#define INF as_float(0x7f800000u)
#define NOT_A_NUMBER as_float(0x7fc00000u)
FUNCTION float from_bfloat16(u16 bits) { return as_float((u32)bits << 16); }
FUNCTION u16 to_bfloat16(float x) {
  const u32 bits = as_uint(x);
  return x != x ? (u16)0x7fc0 : (u16)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}
)";

}  // namespace

std::string prelude(Device::Type dialect) {
  std::string text(kTypes);
  if (dialect == Device::Type::opencl) {
    text += kOpenCl;
  } else {
    text += kCudaAndHip;
    text += dialect == Device::Type::cuda ? kCuda : kHip;
  }
  text += kAllDialects;
  return text;
}

}  // namespace taper::detail::gpu
