// Finding a model's products, and rewriting them. Quantizing is two steps, so that training may come between:
// rounding is first imitated in floats, and then the weights are replaced.
#pragma once

#include "graph/exported.h"

namespace taper::detail {

enum class Scheme : uint8_t { int8_dynamic, int8_static, int8_weight, int4_weight };

// One use of a weight. Or a `shortcut`: a sum whose second input is a convolution's result, as is its first.
struct Product {
  enum class Kind : uint8_t { linear, convolution, table, shortcut };

  size_t node;
  Kind kind;
  int input, weight;  // Among the node's arguments.
  Tensor matrix;      // The graph's value that is the weight. A batched product reads a repetition of it.
  bool is_transposed;
  std::pair<float, float> range = {};  // Of the input, once it has been observed.
};

// The products that share one stored weight. They are quantized together or not at all.
struct Layer {
  // Whether a module of that name is one of them or holds one.
  bool is_inside(const std::string& module) const;

  std::string name;
  std::vector<std::string> paths;  // Of its modules and its weights.
  std::vector<Product> products;
};

// Those whose weights are constant, finite and of 32 bits or fewer. Depthwise convolutions have too few
// weights to gain.
std::vector<Layer> find_layers(const Exported& model);

Exported with_fake_quantization(Exported model, std::span<const Layer> layers, Scheme scheme);
// Replaces each weight that is fake-quantized with integers and scales, and drops those that are left unused.
Exported with_quantized_weights(Exported model);

inline bool is_inside(std::string_view path, std::string_view module) {
  return path.starts_with(module) && (path.size() == module.size() || path[module.size()] == '.');
}

}  // namespace taper::detail
