// The part of a program that all of its clones share.
#pragma once

#include "runtime/executable_cache.h"

namespace taper::detail {

struct SharedProgram {
  // An edited model shares the `weight_store` of the model that it was made from.
  SharedProgram(Exported exported, std::string name, bool is_optimized,
                std::shared_ptr<WeightStore> weight_store = nullptr)
      : store(weight_store ? std::move(weight_store)
                           : std::make_shared<WeightStore>(std::exchange(exported.tilings, {}))),
        model(std::move(exported)),
        state(model),
        path(std::move(name)),
        optimize(is_optimized) {}

  const std::shared_ptr<WeightStore> store;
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
