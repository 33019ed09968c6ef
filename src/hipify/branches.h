// Finds the branches of #if by which a source tells CUDA from HIP itself.
#pragma once

#include "hipify/lexer.h"

namespace taper::detail::hipify {

// `neither` is for the host's compiler, say. It may still call the runtime, but defines nothing for HIP.
enum class Platform : uint8_t { both, cuda, hip, neither };

// An #if has branches for one platform only if it tests one of HIP's macros, or uses HIP's names where CUDA
// does not go. In any other, a test of __CUDACC__ means "a GPU's compiler", and is translated with the rest.
class Branches {
 public:
  explicit Branches(const Tokens& tokens);

  // For which platform the byte at that place is meant. The parts of a condition that are about CUDA count as
  // CUDA's.
  Platform at(uint32_t place) const { return starts_.empty() ? Platform::both : find(place); }

 private:
  struct Start {
    uint32_t place;
    Platform platform;
  };

  Platform find(uint32_t place) const;
  void start(uint32_t place, Platform platform);

  std::vector<Start> starts_;  // In the order of the source.
};

}  // namespace taper::detail::hipify
