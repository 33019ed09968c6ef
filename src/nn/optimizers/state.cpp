// Creates the state that an optimizer keeps for a parameter.
#include <taper/ops.h>

#include "core/dispatch/op.h"
#include "nn/optimizers/steps.h"

namespace taper::detail {

Tensor as_real_pairs(const Tensor& t) { return is_complex(t.dtype()) ? view_as_real(t) : t; }

Tensor empty_state(std::string_view key, const Tensor& param) {
  // These are read on every step, so they stay on the CPU.
  if (key == "step" || key == "mu_product" || key == "eta" || key == "mu")
    return empty({}, DType::float32, std::nullopt, Device());
  if (key != "row_var" && key != "col_var") return empty_like(param);
  check(param.dim() >= 2, "a parameter of shape {} has no '{}'", param.shape(), key);
  Shape shape = param.shape();
  shape[param.dim() - (key == "row_var" ? 1 : 2)] = 1;
  return param.new_empty(shape);
}

Tensor state_or_filled(const GroupState& state, size_t index, const char* key, const Tensor& param,
                       double start) {
  Tensor tensor = state.get(index, key);
  if (tensor.defined()) return tensor;
  tensor = empty_state(key, param);
  as_real_pairs(tensor).fill_(start);
  state.set(index, key, tensor);
  return tensor;
}

double change_number(const Tensor& number, FunctionRef<double(double)> change) {
  check(number.numel() == 1 && number.dtype() == DType::float32 && !is_meta(number) &&
            has_host_memory(number.device()),
        "a step count, like any state that is one number, must be one float32, on the CPU");
  const Write write = begin_write(number);
  float& value = *pointer<float>(number);
  return std::exchange(value, static_cast<float>(change(value)));
}

double count_step(const GroupState& state, size_t index, const Tensor& param) {
  return change_number(state_or_filled(state, index, "step", param), [](double n) { return n + 1; }) + 1;
}

void check_parameter(Method method, const Tensor& param) {
  check(method != Method::muon || param.dim() == 2,
        "Muon trains only matrices, but a parameter has shape {}. Give the others to another optimizer, such "
        "as "
        "AdamW",
        param.shape());
  check(!is_complex(param.dtype()) || (method != Method::muon && method != Method::adafactor),
        "Muon and Adafactor cannot train complex parameters");
}

}  // namespace taper::detail
