#include "base/caller_slots.h"

namespace taper::detail {

size_t index_of_this_thread() {
  static constinit std::atomic<size_t> threads_seen{0};
  static constinit thread_local size_t index = 0;
  if (index == 0) index = threads_seen.fetch_add(1, std::memory_order_relaxed) + 1;
  return index;
}

}  // namespace taper::detail
