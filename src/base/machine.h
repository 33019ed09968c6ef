// What this machine offers: instruction sets, cache and processors.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace taper::detail {

enum class Isa : uint8_t { baseline, avx2, avx512, neon };

std::string to_string(Isa isa);

// The instruction sets that both this build and this CPU have, best last.
std::vector<Isa> available_isas();
// The best of those, or the one that TAPER_ISA names.
Isa active_isa();

int64_t l2_cache_bytes();

// The CPUs that the affinity mask and the cgroup quota leave to this process.
int usable_cpus();
// The quota, in whole CPUs, of `group` and its ancestors in a cgroup tree; 0 where there is none.
int cgroup_cpu_limit(const std::string& root, std::string group);

}  // namespace taper::detail
