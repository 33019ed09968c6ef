#include "core/autocast.h"

namespace taper::detail {

void Autocast::handle(const Op& op, std::span<const Value> arguments, Values& results) {
  if (!op.has(Tag::autocast_low | Tag::autocast_float)) {
    // A ref that has a gradient of its own must reach autograd whole.
    return op.rules->has_kernel || op.is_derived() || op.has_gradient() ? call(op, arguments, results)
                                                                        : decompose(op, arguments, results);
  }
  const DType dtype = op.has(Tag::autocast_low) ? low_ : DType::float32;
  Values cast(arguments.begin(), arguments.end());
  for (Value& argument : cast) {
    for_tensors(argument, [&](Tensor& t) {
      if (is_half(t.dtype()) || t.dtype() == DType::float32) t = t.to(dtype);
    });
  }
  call(op, cast, results);
}

}  // namespace taper::detail
