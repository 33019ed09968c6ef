// What this CPU offers to kernels: its instruction sets and its cache.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace taper::detail {

inline constexpr int64_t kCacheLine = 64;

// The instruction sets that the SIMD kernels are compiled for. On x86, `baseline` is SSE4.2.
enum class Isa : uint8_t { baseline, avx2, avx512, neon };

std::string to_string(Isa isa);

// The instruction sets that both this build and this CPU have. The best one comes last.
std::vector<Isa> available_isas();
// The instruction set that kernels use: the best available one, or the one that TAPER_ISA names.
Isa active_isa();

// What a CPU may have beyond its instruction set, and a micro-kernel may need.
struct CpuFeatures {
  // Instructions that multiply several low-precision numbers and add them up in each 32-bit lane.
  bool byte_dots = false;      // VNNI on x86, and SDOT on Arm.
  bool bfloat16_dots = false;  // AVX-512 BF16 on x86, and BFDOT on Arm.
  // Instructions that multiply whole matrices of such numbers.
  bool byte_matrices = false;      // AMX-INT8 on x86, and I8MM on Arm.
  bool bfloat16_matrices = false;  // AMX-BF16 on x86, and BFMMLA on Arm.
  // Two vector adders that work beside the two FMA units, as on AMD's Zen 3 and later. TAPER_PAIRED_MATMUL
  // overrides what the CPU says.
  bool separate_adders = false;
};
// The features that this CPU has at the vector width of `isa`, which must be available.
CpuFeatures cpu_features(Isa isa);

// The size of one core's L2 cache. It is a typical size if the system does not report one.
int64_t l2_cache_bytes();

// Tells the thread pool that `processes` processes, this one included, run on the same CPUs. The default
// number of threads then becomes this process's share of those CPUs.
void share_cpus(int processes);

}  // namespace taper::detail
