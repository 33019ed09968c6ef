#include <unordered_map>

#include "compiler/plan/trace.h"

namespace taper::detail {
namespace {

// Anything larger is cheaper to compute again than to keep for each shape.
constexpr int64_t kLargestFolded = int64_t{16} << 20;

template <class Body>
void for_regions(const Call& call, Body body) {
  const auto visit = [&](const Tensor& t) {
    if (Region* region = region_of(t)) body(*region);
  };
  for (const Value& argument : call.arguments) for_tensors(argument, visit);
  std::ranges::for_each(call.results, visit);
}

}  // namespace

void fold_shape_constants(Trace& trace) {
  // Everything starts as folded. A call that touches something else must run, and then so must whatever
  // writes a region that it writes, or that changes after it has read it.
  std::vector<bool> runs(trace.calls.size());
  std::vector<Region*> pending;
  std::unordered_map<const Region*, size_t> last_writes;
  const auto unfold = [&](Region& region) {
    if (region.kind == Region::Kind::folded) {
      region.kind = Region::Kind::inner;
      pending.push_back(&region);
    }
  };
  const auto must_run = [&](size_t call) {
    if (runs[call]) return;
    runs[call] = true;
    for_regions(trace.calls[call], [&](Region& region) {
      if (const auto last = last_writes.find(&region); last != last_writes.end() && last->second >= call)
        unfold(region);
    });
  };
  for (const auto& region : trace.regions) {
    for (const Region::Use& use : region->uses) {
      if (use.writes) last_writes[region.get()] = use.call;
    }
    if (region->kind == Region::Kind::inner && region->size <= kLargestFolded)
      region->kind = Region::Kind::folded;
    else
      pending.push_back(region.get());
  }
  for (size_t i = 0; i < runs.size(); ++i) {
    if (trace.calls[i].op->has(Tag::random | Tag::effect)) must_run(i);
  }
  while (!pending.empty()) {
    const Region* region = pending.back();
    pending.pop_back();
    for (const Region::Use& use : region->uses) must_run(use.call);
  }

  const auto allocate_folded = [](Region& region) {
    if (region.kind == Region::Kind::folded && !region.data) region.allocate_memory();
  };
  Values ignored;
  for (size_t i = 0; i < runs.size(); ++i) {
    Call& call = trace.calls[i];
    for_regions(call, allocate_folded);
    if (runs[i]) continue;
    call.run(Context(), ignored);
    call.op = nullptr;
    for_regions(call, [&](Region& region) {
      const auto is_read = [&](const Region::Use& use) { return runs[use.call] || use.call > i; };
      if (std::none_of(region.uses.rbegin(), region.uses.rend(), is_read)) {
        region.buffer = Buffer();
        region.owner.reset();
      }
    });
  }
}

}  // namespace taper::detail
