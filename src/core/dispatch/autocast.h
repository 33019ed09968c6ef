// The mode that inserts the casts which an autocast block implies. It stands above autograd and every other
// mode, wherever it was entered, so it is a setting of the thread and has no place among them.
#pragma once

#include "core/dispatch/op.h"

namespace taper::detail {

// Sets `autocast_type` while it lives.
using Autocast = Scoped<std::optional<DType>>;

// What a user's blocks ask for. While there is one, `autocast_type` says only that. Without one, as for the
// marks in a graph, it holds on every device.
struct AutocastBlocks {
  std::optional<DType> cpu, gpu;

  static AutocastBlocks current();
  void enter() const;
  std::optional<DType> on(Device device) const { return device.is_gpu() ? gpu : cpu; }
};
extern constinit thread_local AutocastBlocks autocast_blocks;

// False if the operator runs the same under autocast.
bool may_autocast(const Op& op);
void call_under_autocast(const Op& op, std::span<const Value> arguments, Values& results);

}  // namespace taper::detail
