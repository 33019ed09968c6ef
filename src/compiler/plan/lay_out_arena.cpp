// Gives each intermediate region an offset in the arena, by first fit in the order in which the regions are
// first used. Reusing the lowest free offsets keeps a model in a few stretches of memory that stay in cache.
#include <algorithm>
#include <vector>

#include "base/machine.h"
#include "compiler/plan/trace.h"

namespace taper::detail {

int64_t lay_out_arena(Trace& trace) {
  const auto first_use = [](const Region* region) { return region->uses.front().call; };
  std::vector<Region*> regions;
  for (const auto& region : trace.regions) {
    if (region->kind == Region::Kind::inner && !region->uses.empty()) regions.push_back(region.get());
  }
  std::ranges::stable_sort(regions, {}, first_use);

  std::vector<const Region*> alive;  // Sorted by offset.
  int64_t arena_size = 0;
  for (Region* region : regions) {
    std::erase_if(alive, [&](const Region* other) { return other->uses.back().call < first_use(region); });
    // Move past each live region until the gap before the next one is large enough.
    auto next = alive.begin();
    for (; next != alive.end() && (*next)->arena_offset - region->arena_offset < region->size; ++next)
      region->arena_offset = round_up(checked_add((*next)->arena_offset, (*next)->size), kCacheLine);
    alive.insert(next, region);
    arena_size = std::max(arena_size, checked_add(region->arena_offset, region->size));
  }
  return arena_size;
}

}  // namespace taper::detail
