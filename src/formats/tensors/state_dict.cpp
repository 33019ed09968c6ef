#include "formats/tensors/state_dict.h"

#include <taper/ops.h>

#include "base/cancel.h"
#include "core/dispatch/op.h"

namespace taper::detail {
namespace {

// Whether `source` may be converted to `dtype`. Users expect rounding to a lower precision, but not the loss
// of fractions or imaginary parts.
bool fits_dtype(const Tensor& source, DType dtype) {
  if (source.dtype() == dtype || is_complex(dtype)) return true;
  if (is_complex(source.dtype())) return false;
  return !is_integral(dtype) || equal(source.to(dtype).to(source.dtype()), source);
}

}  // namespace

IncompatibleKeys copy_state_dict(const TensorDict& own, const TensorDict& state, bool strict) {
  const EagerScope eagerly;
  const NoGrad no_grad;
  const Uninterrupted whole;
  IncompatibleKeys keys;
  std::vector<std::string> problems;
  std::vector<std::pair<Tensor, Tensor>> copies;
  for (const auto& [name, target] : own) {
    if (!state.contains(name)) {
      keys.missing_keys.push_back(name);
      if (strict) problems.push_back(format("'{}' is missing", name));
      continue;
    }
    const Tensor& source = state.at(name);
    if (source.shape() != target.shape() || is_meta(source)) {
      problems.push_back(
          format("'{}' must hold data of shape {}, not {}", name, target.shape(), source.shape()));
    } else if (!fits_dtype(source, target.dtype())) {
      const bool may_be_quantized = itemsize(target.dtype()) == 1;
      const char* cure = may_be_quantized ? ". Load them into the float model, and quantize that again" : "";
      problems.push_back(format("'{}' is {}, which cannot hold these {} values{}", name, target.dtype(),
                                source.dtype(), cure));
    } else {
      with_error_context(name, [&] { check_can_write(target); });
      copies.emplace_back(target, source);
    }
  }
  for (const auto& [name, tensor] : state) {
    if (own.contains(name)) continue;
    keys.unexpected_keys.push_back(name);
    if (strict) problems.push_back(format("'{}' is not expected", name));
  }
  check(problems.empty(), "cannot load the state dict: {}", join(problems, "; "));
  for (const auto& [target, source] : copies) target.copy_(source);
  return keys;
}

}  // namespace taper::detail
