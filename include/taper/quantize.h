// Making a program smaller and faster with weights, and perhaps activations, of 8 or 4 bits.
#pragma once

#include <taper/program.h>

namespace taper {

struct QuantizeOptions {
  // Modules to leave in float, with all that is inside them.
  std::vector<std::string> exclude = {};
  // How "int8-static" finds an activation's range: "histogram" clips outliers, and "min-max" does not.
  std::string observer = "histogram";
  // Leaves the most sensitive layers in float, until the outputs' relative error is no larger.
  std::optional<double> max_error = {};
};

// A new program. The schemes are "int8-dynamic", "int8-static", "int8-weight" and "int4-weight". Each item of
// `calibration` is the inputs of one call. "int8-static" needs some; for `max_error` the others use the
// archive's sample inputs in their absence.
Program quantize(const Program& program, const std::string& scheme,
                 const std::vector<TensorList>& calibration = {}, const QuantizeOptions& options = {});

namespace ao::quantization {

// A new program with float weights, which rounds as the quantized one will, and has straight-through
// gradients.
Program prepare_qat(const Program& program, const std::string& scheme,
                    const std::vector<TensorList>& calibration = {}, const QuantizeOptions& options = {});
// The quantized program for one that prepare_qat() made, with its present weights.
Program convert(const Program& prepared);
// The tensors that each submodule reads from outside itself in one call, in the order of their first use.
std::map<std::string, TensorList> get_fqn_to_example_inputs(const Program& program, const TensorList& inputs);

}  // namespace ao::quantization
}  // namespace taper
