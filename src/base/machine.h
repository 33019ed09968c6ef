// What this CPU offers to kernels: its instruction sets and its cache.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace taper::detail {

// The instruction sets that the SIMD kernels are compiled for. On x86, `baseline` is SSE4.2.
enum class Isa : uint8_t { baseline, avx2, avx512, neon };

std::string to_string(Isa isa);

// The instruction sets that both this build and this CPU have. The best one comes last.
std::vector<Isa> available_isas();
// The instruction set that kernels use: the best available one, or the one that TAPER_ISA names.
Isa active_isa();

// The instructions that multiply several low-precision numbers and add them up in each 32-bit lane.
struct DotProducts {
  bool bytes = false;     // VNNI on x86, and SDOT on Arm.
  bool bfloat16 = false;  // AVX-512 BF16.
};
// The dot product instructions that this CPU has at the vector width of `isa`, which must be available.
DotProducts dot_products(Isa isa);

// The size of one core's L2 cache. It is a typical size if the system does not report one.
int64_t l2_cache_bytes();

// Tells the thread pool that `processes` processes, this one included, run on the same CPUs. The default
// number of threads then becomes this process's share of those CPUs.
void share_cpus(int processes);

}  // namespace taper::detail
