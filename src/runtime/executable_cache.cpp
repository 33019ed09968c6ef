#include "runtime/executable_cache.h"

namespace taper::detail {
namespace {

// Enough for both modes, each with and without substitutes.
constexpr size_t kMostExecutables = 4;

}  // namespace

std::shared_ptr<Executable> ExecutableCache::find_or_make(Kept& kept, const Variant& variant,
                                                          const TensorList& weights,
                                                          const TensorList& substitutes,
                                                          FunctionRef<std::shared_ptr<Executable>()> make) {
  const auto serves = [&](const std::shared_ptr<Executable>& executable) {
    return executable && executable->variant() == variant && executable->is_current() &&
           executable->suits(weights, substitutes);
  };
  const std::lock_guard lock(mutex_);
  if (const auto found = std::ranges::find_if(kept, serves); found != kept.end()) return *found;

  // The old packed weights go first. Those of weights that are now trained will never serve again.
  std::erase_if(kept, [&](const std::shared_ptr<Executable>& executable) {
    return !executable->is_current() || (substitutes.empty() && executable->variant() == variant);
  });
  if (kept.size() == kMostExecutables) kept.erase(kept.begin());
  std::erase_if(all_, [](const std::weak_ptr<Executable>& other) { return other.expired(); });
  for (const std::weak_ptr<Executable>& other : all_) {
    if (std::shared_ptr<Executable> executable = other.lock(); serves(executable))
      return kept.emplace_back(std::move(executable));
  }
  std::shared_ptr<Executable> made = make();
  all_.push_back(made);
  return kept.emplace_back(std::move(made));
}

ExecutableCache::Kept ExecutableCache::copy_of(const Kept& kept) {
  const std::lock_guard lock(mutex_);
  return kept;
}

}  // namespace taper::detail
