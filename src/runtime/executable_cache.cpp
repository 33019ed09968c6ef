#include "runtime/executable_cache.h"

namespace taper::detail {
namespace {

// A session keeps enough for both modes, each with and without substitutes.
constexpr size_t kMaxExecutables = 4;

}  // namespace

std::shared_ptr<Executable> ExecutableCache::find_or_make(InUse& in_use, Recent& recent,
                                                          const ExecutableKey& key, const TensorList& weights,
                                                          const TensorList& substitutes,
                                                          FunctionRef<std::shared_ptr<Executable>()> make) {
  const auto serves = [&](const std::shared_ptr<Executable>& executable) {
    return executable && executable->key() == key && executable->is_current() &&
           executable->suits(weights, substitutes);
  };
  std::unique_ptr<std::weak_ptr<Executable>> latest = recent.take();
  if (!latest) latest = std::make_unique<std::weak_ptr<Executable>>();
  std::shared_ptr<Executable> found = latest->lock();
  if (!serves(found)) {
    found.reset();  // It may be stale, and must then be freed before the next one is made.
    found = search_or_make(in_use, key, !substitutes.empty(), serves, make);
    *latest = found;
  }
  recent.put(std::move(latest));
  return found;
}

std::shared_ptr<Executable> ExecutableCache::search_or_make(
    InUse& in_use, const ExecutableKey& key, bool has_substitutes,
    FunctionRef<bool(const std::shared_ptr<Executable>&)> serves,
    FunctionRef<std::shared_ptr<Executable>()> make) {
  const std::lock_guard lock(mutex_);
  if (const auto found = std::ranges::find_if(in_use, serves); found != in_use.end()) return *found;

  // Stale executables are dropped before a new one is made, so that two sets of packed weights do not exist
  // at once. One with the same key was made for other trained weights, and is unlikely to be needed again.
  std::erase_if(in_use, [&](const std::shared_ptr<Executable>& executable) {
    return !executable->is_current() || (!has_substitutes && executable->key() == key);
  });
  if (in_use.size() == kMaxExecutables) in_use.erase(in_use.begin());
  std::erase_if(all_, [](const std::weak_ptr<Executable>& other) { return other.expired(); });
  for (const std::weak_ptr<Executable>& other : all_) {
    if (std::shared_ptr<Executable> executable = other.lock(); serves(executable))
      return in_use.emplace_back(std::move(executable));
  }
  std::shared_ptr<Executable> made = make();
  all_.push_back(made);
  return in_use.emplace_back(std::move(made));
}

ExecutableCache::InUse ExecutableCache::copy_of(const InUse& in_use) {
  const std::lock_guard lock(mutex_);
  return in_use;
}

}  // namespace taper::detail
