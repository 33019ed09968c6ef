#include "core/dispatch/replay.h"

#include "core/device.h"

namespace taper::detail {

Replay::Replay(const std::optional<RandomEngine>& draws) {
  static std::atomic<uint64_t> count{0};
  id_ = ++count;
  if (draws) generator_.state_().engine = *draws;
}

Replay::~Replay() {
  for (const auto& [storage, contents, writes] : undos_) {
    try {
      copy_bytes(storage->data, storage->device, contents.data(), {}, std::ssize(contents));
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
      // The device has failed. Its next use raises the error.
    }
    storage->writes = writes;
  }
}

void Replay::before_write(const std::shared_ptr<Storage>& storage) {
  const bool is_temporary = storage->replay >= id_ || storage->planned;
  if (is_temporary || std::ranges::count(undos_, storage, &Undo::storage) > 0) return;
  std::vector<std::byte> contents(storage->size);
  copy_bytes(contents.data(), {}, storage->data, storage->device, storage->size);
  undos_.push_back({storage, std::move(contents), storage->writes});
}

}  // namespace taper::detail
