// What calibration needs of the stepwise decoder, beside the Decoder that it is.
#pragma once

#include "text/execution/decoder.h"

namespace taper::text {

// Returns the inputs with which a stepwise program reads the first tokens of one sequence.
TensorList first_stepwise_inputs(const Program& program, const Manifest& manifest,
                                 std::span<const Token> tokens);

}  // namespace taper::text
