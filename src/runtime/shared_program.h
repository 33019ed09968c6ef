// The part of a program that all of its clones share.
#pragma once

#include "runtime/executable_cache.h"

namespace taper::detail {

struct SharedProgram {
  SharedProgram(Exported exported, std::string name, bool is_optimized)
      : store(std::exchange(exported.tilings, {})),
        model(std::move(exported)),
        state(model),
        path(std::move(name)),
        optimize(is_optimized) {}

  WeightStore store;
  // The file's contents. A weight that the store holds only in packed form has no values here, so read
  // weights through ProgramSession::weights().
  const Exported model;
  const StateLayout state;
  const std::string path;  // Errors name the program by this.
  const bool optimize;
  Device device;  // It changes only while there is a single session.
  ExecutableCache executables;
};

}  // namespace taper::detail
