// Repeating a computation for the backward pass, with the same random numbers and without side effects.
#pragma once

#include <optional>
#include <vector>

#include "core/dispatch/tracking.h"
#include "core/random.h"

namespace taper::detail {

// While a Replay lives, this thread draws from a copy of `draws` in place of the default generator. Its
// destructor undoes all writes to storages that existed before it, such as updates of running statistics.
class Replay {
 public:
  explicit Replay(const std::optional<RandomEngine>& draws);
  ~Replay();

  // Keeps a copy of the storage, if it is older than this replay and has not been copied yet.
  void before_write(const std::shared_ptr<Storage>& storage);
  const Generator& generator() const { return generator_; }
  // Later replays have larger ids.
  uint64_t id() const { return id_; }

 private:
  struct Undo {
    std::shared_ptr<Storage> storage;
    std::vector<std::byte> contents;
    uint64_t writes;
  };

  uint64_t id_;
  Generator generator_;
  std::vector<Undo> undos_;
  DispatchGuard active_{dispatch_state().with_replay(this)};
};

}  // namespace taper::detail
