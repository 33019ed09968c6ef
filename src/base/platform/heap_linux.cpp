// The heap of glibc. Other C libraries give free memory back by themselves.
#include <malloc.h>

#include "base/platform/heap.h"

namespace taper::detail::platform {

#ifdef __GLIBC__
void limit_free_heap() {
  constexpr int kBytes = 512 << 10;
  mallopt(M_MMAP_THRESHOLD, kBytes);
  mallopt(M_TRIM_THRESHOLD, kBytes);
}

void trim_heap() { malloc_trim(0); }
#else
void limit_free_heap() {}
void trim_heap() {}
#endif

}  // namespace taper::detail::platform
