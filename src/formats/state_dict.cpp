#include "formats/state_dict.h"

#include "base/cancel.h"
#include "core/op.h"

namespace taper::detail {

void copy_state_dict(const TensorDict& own, const TensorDict& state, bool strict) {
  const Eagerly eagerly;
  const NoGrad no_grad;
  const Uninterrupted whole;
  std::vector<std::string> problems;
  std::vector<std::pair<Tensor, Tensor>> copies;
  for (const auto& [name, target] : own) {
    if (!state.contains(name)) {
      if (strict) problems.push_back(format("'{}' is missing", name));
    } else if (const Tensor& source = state.at(name); source.shape() != target.shape() || is_meta(source)) {
      problems.push_back(
          format("'{}' must hold data of shape {}, not {}", name, target.shape(), source.shape()));
    } else {
      about(name, [&] { begin_write(target); });
      copies.emplace_back(target, source);
    }
  }
  for (const auto& [name, tensor] : state) {
    if (strict && !own.contains(name)) problems.push_back(format("'{}' is not expected", name));
  }
  check(problems.empty(), "cannot load the state dict: {}", join(problems, "; "));
  for (const auto& [target, source] : copies) target.copy_(source);
}

}  // namespace taper::detail
