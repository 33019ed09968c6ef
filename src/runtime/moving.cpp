#include "runtime/moving.h"

#include "core/device.h"

namespace taper::detail {

void move_session(ProgramSession& session, Device device) {
  if (device == session.device()) return;
  const EagerScope eagerly;
  check(!device.is_meta() && !session.own_weights().is_meta(),
        "a loaded program cannot move to or from the meta device");
  check(!session.has_clones(), "a program cannot move while it has clones. Move it first, and then clone it");
  if (SessionParts* parts = session.parts()) parts->forget_model();
  const auto lock = session.lock_state();

  // Everything is copied before the session changes, so that a failure leaves the session where it was.
  DeviceCopier move(device);
  TensorList weights;
  for (const Tensor& weight : session.weights()) weights.push_back(move(weight));
  TensorDict extra_state;
  for (const auto& [name, tensor] : session.extra_state()) extra_state[name] = move(tensor);
  backend_of(device).synchronize(device);

  session.rebind(device, weights);
  session.set_extra_state(std::move(extra_state));
}

}  // namespace taper::detail
