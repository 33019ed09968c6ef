// A model whose weights exceed the caches pushes everything else out of them in each run: the plan's own
// arguments too, and small constants such as biases. A step on a few rows would wait for those one by one,
// while its other threads idle. So a plan prefetches what its next calls will read.
#pragma once

#include <span>
#include <vector>

#include "base/prefetch.h"
#include "compiler/plan/trace.h"

namespace taper::detail {

class ReadAhead {
 public:
  ReadAhead() = default;
  // The calls must stay where they are. If their constants fit in the cache, this prefetches nothing.
  explicit ReadAhead(std::span<const Call> calls);

  // Precedes the call with that index.
  void before(size_t call) const {
    if (!steps_.empty()) run(call);
  }
  int64_t bytes() const;

 private:
  struct Step {
    size_t first_range = 0;    // The step's ranges end where those of the next step begin.
    AddressRange next_weight;  // That of the first later call that has one.
  };

  void run(size_t call) const;

  std::vector<Step> steps_;  // One for each call, and a last one.
  std::vector<AddressRange> ranges_;
};

}  // namespace taper::detail
