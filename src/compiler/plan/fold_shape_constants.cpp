// With the sizes known, much more is constant than the graph's passes could see: masks, position tables, and
// whatever else depends only on shapes. Such calls run once, when the plan is made, and the plan keeps their
// results.
#include <algorithm>
#include <unordered_map>
#include <vector>

#include "compiler/plan/trace.h"

namespace taper::detail {
namespace {

// Anything larger is cheaper to compute again than to keep for each set of sizes.
constexpr int64_t kMaxFoldedBytes = int64_t{16} << 20;

void for_regions(const Call& call, FunctionRef<void(Region&)> body) {
  const auto visit = [&](const Tensor& t) {
    if (Region* region = region_of(t)) body(*region);
  };
  for (const Value& argument : call.arguments) for_tensors(argument, visit);
  std::ranges::for_each(call.results, visit);
}

// Marks the regions that can be folded, and returns for each call whether it must stay in the plan.
//
// Every small inner region starts as folded. A call that touches a region that is not folded must stay. If
// that call writes a folded region, or reads one that a later call changes, that region cannot be folded
// after all, and so on.
std::vector<bool> find_remaining_calls(Trace& trace) {
  std::vector<Region*> worklist;  // Regions that are not folded, and whose uses have not been visited.
  std::unordered_map<const Region*, size_t> last_writes;
  for (const auto& region : trace.regions) {
    for (const Region::Use& use : region->uses) {
      if (use.writes) last_writes[region.get()] = use.call;
    }
    if (region->kind == Region::Kind::inner && region->size <= kMaxFoldedBytes)
      region->kind = Region::Kind::folded;
    else
      worklist.push_back(region.get());
  }

  std::vector<bool> remains(trace.calls.size());
  const auto keep = [&](size_t call) {
    if (remains[call]) return;
    remains[call] = true;
    for_regions(trace.calls[call], [&](Region& region) {
      const auto last_write = last_writes.find(&region);
      const bool changes_from_here = last_write != last_writes.end() && last_write->second >= call;
      if (!changes_from_here || region.kind != Region::Kind::folded) return;
      region.kind = Region::Kind::inner;
      worklist.push_back(&region);
    });
  };
  for (size_t i = 0; i < trace.calls.size(); ++i) {
    if (trace.calls[i].op->has(Tag::random | Tag::effect)) keep(i);
  }
  while (!worklist.empty()) {
    const Region* region = worklist.back();
    worklist.pop_back();
    for (const Region::Use& use : region->uses) keep(use.call);
  }
  return remains;
}

}  // namespace

void fold_shape_constants(Trace& trace) {
  const std::vector<bool> remains = find_remaining_calls(trace);
  Values ignored;
  for (size_t i = 0; i < trace.calls.size(); ++i) {
    Call& call = trace.calls[i];
    for_regions(call, [](Region& region) {
      if (region.kind == Region::Kind::folded && !region.data) region.allocate_memory();
    });
    if (remains[i]) continue;
    call.run(Context(), ignored);
    call.op = nullptr;
    // Free each region that was only a step on the way to another folded one.
    for_regions(call, [&](Region& region) {
      const auto is_still_to_come = [&](const Region::Use& use) { return remains[use.call] || use.call > i; };
      if (std::any_of(region.uses.rbegin(), region.uses.rend(), is_still_to_come)) return;
      region.buffer = Buffer();
      region.owner.reset();
    });
  }
}

}  // namespace taper::detail
