#include "compiler/plan/read_ahead.h"

#include <algorithm>

#include "base/machine.h"
#include "base/thread_pool.h"

namespace taper::detail {
namespace {

// A constant up to this size is prefetched whole. A larger one is a weight, which kernels stream.
constexpr int64_t kMaxSmallBytes = 16 << 10;

template <class T>
AddressRange range_of(const T* items, size_t count = 1) {
  return {reinterpret_cast<uintptr_t>(items), static_cast<int64_t>(count * sizeof(T))};
}

// The elements of a constant, or an empty range for another tensor.
AddressRange constant_range(const Tensor& t) {
  const Region* region = region_of(t);
  if (is_meta(t) || (region && region->kind != Region::Kind::folded)) return {};
  return range_of(address(t), extent(t.shape(), t.strides()) * itemsize(t.dtype()));
}

// Returns the call's largest constant, unless that is small.
AddressRange weight_of(const Call& call) {
  AddressRange largest;
  for (const Value& argument : call.arguments) {
    for_tensors(argument, [&](const Tensor& t) {
      const AddressRange constant = constant_range(t);
      if (constant.bytes > std::max(largest.bytes, kMaxSmallBytes)) largest = constant;
    });
  }
  return largest;
}

// Lists the memory that running a call reads, besides weights and activations.
void add_ranges_of(const Call& call, std::vector<AddressRange>& ranges) {
  const auto add_items = [&](const auto& items) {
    if (!items.empty()) ranges.push_back(range_of(items.data(), items.size()));
  };
  const auto add_tensor = [&](const Tensor& t) {
    if (!t.defined() || is_meta(t)) return;
    ranges.push_back(range_of(&t.impl_()));
    ranges.push_back(range_of(&storage_of(t)->data));
    ranges.push_back(range_of(&storage_of(t)->device));
    const AddressRange constant = constant_range(t);
    if (constant.bytes > 0 && constant.bytes <= kMaxSmallBytes) ranges.push_back(constant);
  };
  ranges.push_back(range_of(&call));
  ranges.push_back(range_of(call.node));
  add_items(call.arguments);
  add_items(call.results);
  for (const Value& argument : call.arguments) {
    for_tensors(argument, add_tensor);
    if (argument.is<TensorList>()) add_items(argument.get<TensorList>());
    if (argument.is<FusedProgram>()) add_items(argument.get<FusedProgram>().instructions());
  }
  std::ranges::for_each(call.results, add_tensor);
}

// GCC drops a call to a function that only prefetches.
[[gnu::always_inline]] inline void prefetch_range(AddressRange range) {
  const uintptr_t end = range.begin + range.bytes;
  for (uintptr_t line = range.begin - range.begin % kCacheLine; line < end; line += kCacheLine)
    prefetch_to_l2(line);
}

}  // namespace

ReadAhead::ReadAhead(std::span<const Call> calls) {
  std::vector<AddressRange> weights;
  weights.reserve(calls.size());
  int64_t weight_bytes = 0;
  for (const Call& call : calls) weight_bytes += weights.emplace_back(weight_of(call)).bytes;
  if (weight_bytes < 4 * l2_cache_bytes()) return;

  // A call with a weight takes long enough to hide the misses of all calls up to the next such one.
  steps_.resize(calls.size() + 1);
  for (size_t first = 0; first < calls.size();) {
    size_t next = first + 1;
    while (next < calls.size() && weights[next].bytes == 0) ++next;
    for (size_t i = first + 1; i <= next && i < calls.size(); ++i) add_ranges_of(calls[i], ranges_);
    for (size_t i = first; i < next; ++i) {
      steps_[i + 1].first_range = ranges_.size();
      if (next < calls.size()) steps_[i].next_weight = weights[next];
    }
    first = next;
  }
}

void ReadAhead::run(size_t call) const {
  Team::expect(steps_[call].next_weight);
  const size_t first = steps_[call].first_range;
  const size_t end = steps_[call + 1].first_range;
  if (first == end) return;
  for (size_t i = first; i < end; ++i) prefetch_range(ranges_[i]);
  // These lists have left the cache too.
  constexpr size_t kStepsAhead = 16;
  constexpr size_t kRangesAhead = 128;
  prefetch_range(range_of(steps_.data() + call, kStepsAhead));
  prefetch_range(range_of(ranges_.data() + end, kRangesAhead));
}

int64_t ReadAhead::bytes() const {
  return static_cast<int64_t>(std::span(steps_).size_bytes() + std::span(ranges_).size_bytes());
}

}  // namespace taper::detail
