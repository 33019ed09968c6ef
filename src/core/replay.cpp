#include "core/replay.h"

namespace taper::detail {

constinit thread_local Replay* Replay::current = nullptr;

Replay::Replay(const std::optional<RandomEngine>& draws) {
  static std::atomic<uint64_t> count{0};
  id_ = ++count;
  if (draws) generator_.state_().engine = *draws;
}

Replay::~Replay() {
  for (const auto& [storage, contents, writes] : undos_) {
    std::ranges::copy(contents, storage->data);
    storage->writes = writes;
  }
}

void Replay::before_write(const std::shared_ptr<Storage>& storage) {
  if (storage->replay >= id_ || storage->planned || std::ranges::count(undos_, storage, &Undo::storage) > 0)
    return;
  undos_.push_back({storage, {storage->data, storage->data + storage->size}, storage->writes});
}

}  // namespace taper::detail
