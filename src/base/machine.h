// What this machine offers: instruction sets, cache, processors and memory.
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

// Instructions that multiply and add several narrow numbers in each lane.
struct DotProducts {
  bool bytes = false, bfloat16 = false;
};
// Those that this CPU has at the width of an available set.
DotProducts dot_products(Isa isa);

int64_t l2_cache_bytes();

// The CPUs that the affinity mask and the cgroup quota leave to this process.
int usable_cpus();
// That many processes have the same ones, so the default number of threads becomes a share of them.
void share_cpus(int processes);
// Memory and swap, or the cgroup's limit if that is less.
int64_t usable_memory();
// The tightest limit of `group` and its ancestors in a cgroup tree, in whole CPUs and in bytes. Where there
// is none, the highest integer.
int64_t cgroup_cpu_limit(const std::string& root, const std::string& group);
int64_t cgroup_memory_limit(const std::string& root, const std::string& group);

}  // namespace taper::detail
