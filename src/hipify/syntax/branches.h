// Finds the branches of #if with which a source itself tells CUDA from HIP.
#pragma once

#include "hipify/syntax/lexer.h"

namespace taper::detail::hipify {

// The GPU platforms for which a part of a source is compiled. `neither` is code for the host's compiler, for
// example. Such code may still call the runtime, but what it defines does not count as ported to HIP.
enum class Target : uint8_t { both, cuda, hip, neither };

// An #if counts as ported, with branches for one platform only, if it tests one of HIP's macros or uses HIP's
// names in a branch that CUDA does not take. In any other #if, a test of __CUDACC__ means "any GPU compiler",
// and is translated with the rest of the source.
class Branches {
 public:
  explicit Branches(const Tokens& tokens);

  // The target of the byte at this offset. In the condition of a ported #if, the parts that are about CUDA
  // have the target `cuda`, so that they stay as they are.
  Target target_at(uint32_t offset) const { return regions_.empty() ? Target::both : find(offset); }

 private:
  // A region lasts until the next one begins.
  struct Region {
    uint32_t begin;
    Target target;
  };

  Target find(uint32_t offset) const;
  void begin_region(uint32_t offset, Target target);

  std::vector<Region> regions_;  // In the order of the source.
};

}  // namespace taper::detail::hipify
