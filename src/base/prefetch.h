// Hints to the CPU's caches. They take addresses as integers, because an address may be invalid.
#pragma once

#include <cstdint>

#include "base/machine.h"

namespace taper::detail {

struct AddressRange {
  uintptr_t begin = 0;
  int64_t bytes = 0;
};

[[gnu::always_inline]] inline void prefetch_to_l2(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

}  // namespace taper::detail
