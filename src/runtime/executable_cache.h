// The executables that a program and its clones have made.
#pragma once

#include "runtime/executable.h"

namespace taper::detail {

// Each session keeps the few executables that it has used alive, and finds those of the others here. So
// clones share packed weights, and a clone whose state has diverged cannot push out another's executable.
class ExecutableCache {
 public:
  using Kept = std::vector<std::shared_ptr<Executable>>;

  // `kept` is the session's, and is touched only under this cache's lock.
  std::shared_ptr<Executable> find_or_make(Kept& kept, const Variant& variant, const TensorList& weights,
                                           const TensorList& substitutes,
                                           FunctionRef<std::shared_ptr<Executable>()> make);
  Kept copy_of(const Kept& kept);

 private:
  Mutex mutex_;
  std::vector<std::weak_ptr<Executable>> all_;
};

}  // namespace taper::detail
