// A model's products, grouped by their weights.
#pragma once

#include "graph/exported.h"

namespace taper::detail {

// One use of a weight. Or a `shortcut`: a sum whose second input is a convolution's result, as is its first.
struct Product {
  enum class Kind : uint8_t { linear, convolution, table, shortcut };

  size_t node;
  Kind kind;
  int input, weight;  // Among the node's arguments.
  Tensor matrix;      // The graph's value that is the weight. A batched product reads a repetition of it.
  bool is_transposed;
  Tensor balance =
      {};  // If it is defined, the weight's columns are divided by it, and the activations multiplied.
  std::pair<float, float> range = {};  // Of the input, once it has been observed.
};

// The products that share one stored weight. They are quantized together or not at all.
struct Layer {
  // Whether a module of that name is one of them or holds one.
  bool is_inside(const std::string& module) const;

  std::string name;
  std::vector<std::string> paths;  // For each product, that of its module and that of its weight.
  std::vector<Product> products;
};

// Those whose weights are constant, finite and of 32 bits or fewer. Depthwise convolutions have too few
// weights to gain.
std::vector<Layer> find_layers(const Exported& model);
// The counterparts of those layers in the model's graph of training mode, with their ranges. Nothing if that
// uses a weight in another way.
std::optional<std::vector<Layer>> same_layers_in_training(const Exported& model,
                                                          std::span<const Layer> layers);

bool is_sum(const Node& node);
bool is_batch_norm(const Node& node);

inline bool is_inside(std::string_view path, std::string_view module) {
  return path.starts_with(module) && (path.size() == module.size() || path[module.size()] == '.');
}

}  // namespace taper::detail
