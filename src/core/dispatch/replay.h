// Running a computation again as it first ran, and leaving no trace of that.
#pragma once

#include <optional>
#include <vector>

#include "core/dispatch/tracking.h"
#include "core/random.h"

namespace taper::detail {

// While it lives, this thread draws from a copy of `draws` in place of the default generator. At its end, all
// that was written to older tensors, such as running statistics, is undone.
class Replay {
 public:
  explicit Replay(const std::optional<RandomEngine>& draws);
  ~Replay();

  void before_write(const std::shared_ptr<Storage>& storage);
  const Generator& generator() const { return generator_; }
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
