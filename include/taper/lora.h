// LoRA: training a small low-rank update beside each of some frozen layers, which may be quantized.
#pragma once

#include <taper/program.h>

#include <string>
#include <vector>

namespace taper::lora {

// Options of add(). An adapter adds `alpha / rank * B(A(dropout(x)))` to its layer's result.
struct Options {
  // The number of rows of A, and of columns of B.
  int64_t rank = 8;
  // Scales the update.
  double alpha = 16;
  // The probability of dropping an element of the adapter's input in training mode.
  double dropout = 0;
  // Divides `alpha` by the square root of the rank, and not by the rank.
  bool use_rslora = false;
};

// Gives an adapter to each linear layer, convolution or embedding whose name is one of `targets`, or ends in
// a dot and one of them. The target "all-linear" stands for every linear layer but a text model's head.
// Afterwards only the adapters require grad, and until they are trained the results are as before. It changes
// the program in place and returns it. No call may be in progress, and earlier clones stay as they were.
Program add(const Program& program, const std::vector<std::string>& targets, const Options& options = {});

// Adds each adapter's update to its layer's weight, removes the adapters, and returns the program. A
// quantized layer's sum is rounded to 8 bits, even if the layer had 4, since a step of a 4-bit weight is far
// larger than a typical update. With `dequantize`, the layer becomes a float layer and nothing is rounded.
Program merge(const Program& program, bool dequantize = false);

// Removes the adapters without merging them, and returns the program.
Program remove(const Program& program);

// Writes adapter_config.json and adapter_model.safetensors into `folder`, as PEFT does, and makes the folder
// if need be. Any other parameter that requires grad, such as a new head, is saved too.
void save(const Program& program, const std::string& folder);

// Reads the adapters that save() or PEFT wrote into `folder`, and returns the program. With `trainable`, all
// that was read requires grad. Nothing else does. If the program already has the same adapters, their values
// are replaced.
Program load(const Program& program, const std::string& folder, bool trainable = false);

// Returns a clone that takes one more input, "target", and gives the mean cross entropy of the logits. The
// classes are the logits' last dimension, and the target has their other sizes. If the logits come straight
// from a linear layer, they are computed in chunks and never held whole. The clone shares the parameters and
// their gradients, so make it after adding the adapters.
Program with_cross_entropy(const Program& program, int64_t ignore_index = -100);

}  // namespace taper::lora
