// The executables that a program and its clones have made.
#pragma once

#include "base/caller_slots.h"
#include "runtime/executable.h"

namespace taper::detail {

// The cache owns no executable. Each session keeps alive the few that it has used, and finds those of the
// other sessions here. So clones share packed weights, and a clone whose state has diverged cannot evict
// another's executable.
class ExecutableCache {
 public:
  // One session's executables. The list is touched only under the cache's lock.
  using InUse = std::vector<std::shared_ptr<Executable>>;

  // The executables of one session's latest calls, in which a warm call finds its own without the lock.
  using Recent = CallerSlots<std::weak_ptr<Executable>>;

  // Returns an executable that is up to date and suits these weights, and adds it to `in_use`. It calls
  // `make` only if no session has one.
  std::shared_ptr<Executable> find_or_make(InUse& in_use, Recent& recent, const ExecutableKey& key,
                                           const TensorList& weights, const TensorList& substitutes,
                                           FunctionRef<std::shared_ptr<Executable>()> make);
  InUse copy_of(const InUse& in_use);

 private:
  std::shared_ptr<Executable> search_or_make(InUse& in_use, const ExecutableKey& key, bool has_substitutes,
                                             FunctionRef<bool(const std::shared_ptr<Executable>&)> serves,
                                             FunctionRef<std::shared_ptr<Executable>()> make);

  Mutex mutex_;
  std::vector<std::weak_ptr<Executable>> all_;
};

}  // namespace taper::detail
