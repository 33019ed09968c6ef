#include "base/machine.h"

#include <algorithm>
#include <array>
#include <cstdlib>

#include "base/optional_parts.h"
#include "base/platform/host.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace taper::detail {
namespace {

std::vector<Isa> isas_of_cpu() {
  std::vector<Isa> isas{Isa::baseline};
#ifdef __x86_64__
  check(__builtin_cpu_supports("sse4.2"), "this CPU lacks SSE4.2, which Taper needs");
  const bool has_avx2 =
      __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2");
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw");
  if (has_avx2) isas.push_back(Isa::avx2);
  if (has_avx2 && has_avx512) isas.push_back(Isa::avx512);
#elif defined(__aarch64__)
  isas.push_back(Isa::neon);
#endif
  return isas;
}

#ifdef __x86_64__
// Returns EDX of CPUID's leaf 7, which has the bits of AMX. Clang's __builtin_cpu_supports does not know
// them.
unsigned structured_feature_flags() {
  unsigned unused = 0;
  unsigned flags = 0;
  __get_cpuid_count(7, 0, &unused, &unused, &unused, &flags);
  return flags;
}

// No flag of CPUID tells this, so it goes by the family. Zen 3 is the first of family 0x19. Intel's cores add
// whole vectors on the ports of their FMA units.
bool has_separate_adders() {
  if (const char* chosen = std::getenv("TAPER_PAIRED_MATMUL"); chosen && *chosen != '\0') {
    const std::string_view text = chosen;
    check(text == "0" || text == "1", "TAPER_PAIRED_MATMUL is '{}', but must be 0 or 1", text);
    return text == "1";
  }
  unsigned signature = 0;
  unsigned unused = 0;
  __get_cpuid(1, &signature, &unused, &unused, &unused);
  const unsigned family = (signature >> 8 & 0xF) + (signature >> 20 & 0xFF);
  return __builtin_cpu_is("amd") && family >= 0x19;
}
#endif

bool is_built(Isa isa) {
  return std::array{kHasBaseline, kHasAvx2, kHasAvx512, kHasNeon}[static_cast<size_t>(isa)];
}

Isa choose_isa() {
  const std::vector<Isa> isas = available_isas();
  const char* wanted = std::getenv("TAPER_ISA");
  if (!wanted || *wanted == '\0') return isas.back();
  for (const Isa isa : isas) {
    if (to_string(isa) == wanted) return isa;
  }
  fail("TAPER_ISA is '{}', but this machine has only: {}", wanted, join(isas));
}

}  // namespace

std::string to_string(Isa isa) {
  return std::array{"baseline", "avx2", "avx512", "neon"}[static_cast<size_t>(isa)];
}

std::vector<Isa> available_isas() {
  std::vector<Isa> isas = isas_of_cpu();
  const Isa best = isas.back();
  std::erase_if(isas, [](Isa isa) { return !is_built(isa); });
  check(!isas.empty(), "this CPU's best instruction set is {}, and this build of Taper has only later ones",
        best);
  return isas;
}

Isa active_isa() {
  static const Isa active = choose_isa();
  return active;
}

CpuFeatures cpu_features(Isa isa) {
#ifdef __x86_64__
  if (isa == Isa::avx512) {
    const unsigned flags = structured_feature_flags();
    const bool has_tiles = (flags >> 24 & 1) != 0;
    return {.byte_dots = __builtin_cpu_supports("avx512vnni") != 0,
            .bfloat16_dots = __builtin_cpu_supports("avx512bf16") != 0,
            .byte_matrices = has_tiles && (flags >> 25 & 1) != 0,
            .bfloat16_matrices = has_tiles && (flags >> 22 & 1) != 0,
            .separate_adders = has_separate_adders()};
  }
  if (isa == Isa::avx2)
    return {.byte_dots = __builtin_cpu_supports("avxvnni") != 0, .separate_adders = has_separate_adders()};
#endif
  if (isa != Isa::neon) return {};
  const platform::ArmFeatures arm = platform::arm_features();
  return {.byte_dots = arm.dot_product,
          .bfloat16_dots = arm.bf16,
          .byte_matrices = arm.i8mm,
          .bfloat16_matrices = arm.bf16};
}

int64_t l2_cache_bytes() {
  constexpr int64_t kTypicalBytes = int64_t{512} << 10;
  static const int64_t reported = platform::reported_l2_cache_bytes();
  return reported > 0 ? reported : kTypicalBytes;
}

}  // namespace taper::detail
