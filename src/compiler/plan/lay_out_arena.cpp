// Each region takes the lowest place that is free for its lifetime, so that a model runs in a few
// stretches of memory that stay in cache.
#include "compiler/plan/trace.h"

namespace taper::detail {

int64_t lay_out_arena(Trace& trace) {
  constexpr int64_t kLine = 64;
  std::vector<Region*> waiting;
  for (const auto& region : trace.regions) {
    if (region->kind == Region::Kind::inner && !region->uses.empty()) waiting.push_back(region.get());
  }
  std::ranges::stable_sort(waiting, {}, [](const Region* region) { return region->uses[0].call; });
  std::vector<const Region*> alive;  // By place.
  int64_t size = 0;
  for (Region* region : waiting) {
    std::erase_if(alive, [&](const Region* other) { return other->uses.back().call < region->uses[0].call; });
    auto next = alive.begin();
    for (; next != alive.end() && (*next)->place - region->place < region->size; ++next)
      region->place = round_up(checked_add((*next)->place, (*next)->size), kLine);
    alive.insert(next, region);
    size = std::max(size, checked_add(region->place, region->size));
  }
  return size;
}

}  // namespace taper::detail
