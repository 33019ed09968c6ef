// Quantization: making a program smaller and faster with weights of 8 or 4 bits, and activations of 8 bits.
#pragma once

#include <taper/program.h>

namespace taper {

// Options of quantize() and prepare_qat().
struct QuantizeOptions {
  // The names of modules to leave in float, with everything inside them.
  std::vector<std::string> exclude = {};
  // How "int8-static" finds an activation's range: "histogram" clips outliers, and "min-max" does not.
  std::string observer = "histogram";
  // Leaves the most sensitive layers in float, until the relative error of the outputs is at most this.
  std::optional<double> max_error = {};
};

// Returns a quantized copy of a program. `scheme` is "int8-dynamic", "int8-static", "int8-weight",
// "int4-dynamic" or "int4-weight". Each item of `calibration` holds the inputs of one call. "int8-static"
// needs calibration data, and the 4-bit schemes lose far less with it. Without any, `max_error` is measured
// on the archive's sample inputs.
Program quantize(const Program& program, const std::string& scheme,
                 const std::vector<TensorList>& calibration = {}, const QuantizeOptions& options = {});

namespace ao::quantization {

// Returns a copy of a program for quantization-aware training. The copy keeps float weights, rounds as the
// quantized program will, and has straight-through gradients. The arguments are those of quantize().
Program prepare_qat(const Program& program, const std::string& scheme,
                    const std::vector<TensorList>& calibration = {}, const QuantizeOptions& options = {});

// Returns the quantized program for a program that prepare_qat() made, with its present weights.
Program convert(const Program& prepared);

// Runs the program, and returns the inputs of each submodule by the submodule's name. These are the tensors
// that the submodule reads from outside itself, in the order of their first use.
std::map<std::string, TensorList> get_fqn_to_example_inputs(const Program& program, const TensorList& inputs);

}  // namespace ao::quantization
}  // namespace taper
