#include "transforms/gradcheck.h"

#include <taper/func.h>
#include <taper/ops.h>

#include "autograd/gradcheck.h"
#include "autograd/tape.h"

namespace taper::detail {

void check_transformed_jacobian(const TensorFunction& function, const TensorList& inputs,
                                const autograd::Tolerance& tolerance, bool is_forward, bool is_batched) {
  // The flattened outputs, as a function of one vector of steps for all the inputs that require grad.
  const auto of_steps = [&](const TensorList& steps) {
    TensorList moved = inputs;
    int64_t first = 0;
    for (Tensor& t : moved) {
      if (!is_tracked(t)) continue;
      const Tensor real = as_real(t.detach());
      const Tensor step = steps[0].slice(0, first, first + real.numel()).view(real.shape());
      const Tensor sum = (real + step.to(real.device(), real.dtype())).contiguous();
      t = is_complex(t.dtype()) ? view_as_complex(sum) : sum;
      first += real.numel();
    }
    return TensorList{flatten_all(function(moved))};
  };
  check_jacobian(function, inputs, tolerance, [&](const Tensor& /*outputs*/, const TensorList& tracked) {
    const Tensor origin = zeros_like(flatten_all(tracked));
    if (is_batched) return (is_forward ? func::jacfwd(of_steps) : func::jacrev(of_steps))({origin})[0];
    TensorList columns;
    for (const Tensor& direction : eye(origin.numel(), DType::float64).unbind(0))
      columns.push_back(func::jvp(of_steps, {origin}, {direction}).tangents[0]);
    return stack(columns, 1);
  });
}

}  // namespace taper::detail
