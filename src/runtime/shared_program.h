// The part of a program that all of its clones share.
#pragma once

#include "runtime/executable_cache.h"

namespace taper::detail {

struct SharedProgram {
  SharedProgram(Exported exported, std::string name, bool is_optimized)
      : model(std::move(exported)), state(model), path(std::move(name)), optimize(is_optimized) {}

  // The file's contents.
  const Exported model;
  const StateLayout state;
  const std::string path;  // Errors name the program by this.
  const bool optimize;
  Device device;  // It changes only while there is a single session.
  ExecutableCache executables;
};

}  // namespace taper::detail
