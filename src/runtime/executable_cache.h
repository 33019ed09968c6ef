// The executables that a program and its clones have made.
#pragma once

#include "runtime/executable.h"

namespace taper::detail {

// The cache owns no executable. Each session keeps alive the few that it has used, and finds those of the
// other sessions here. So clones share packed weights, and a clone whose state has diverged cannot evict
// another's executable.
class ExecutableCache {
 public:
  // One session's executables. The list is touched only under the cache's lock.
  using InUse = std::vector<std::shared_ptr<Executable>>;

  // Returns an executable that is up to date and suits these weights, and adds it to `in_use`. It calls
  // `make` only if no session has one.
  std::shared_ptr<Executable> find_or_make(InUse& in_use, const ExecutableKey& key, const TensorList& weights,
                                           const TensorList& substitutes,
                                           FunctionRef<std::shared_ptr<Executable>()> make);
  InUse copy_of(const InUse& in_use);

 private:
  Mutex mutex_;
  std::vector<std::weak_ptr<Executable>> all_;
};

}  // namespace taper::detail
