// Finds what can be quantized in a model: the nodes that use a weight, grouped into layers by that weight.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "quantization/constants.h"

namespace taper::detail {

enum class Scheme : uint8_t { int8_dynamic, int8_static, int8_weight, int4_weight, int4_dynamic };

inline bool has_int4_weights(Scheme scheme) {
  return scheme == Scheme::int4_weight || scheme == Scheme::int4_dynamic;
}

// The lowest and the highest value of an activation.
struct ValueRange {
  float low = 0;
  float high = 0;
};

// One node that uses a layer's weight. Or a `skip_connection`, which uses none: it is a sum of two
// convolutions' results, whose second operand the layer makes and is to be quantized too.
struct WeightUse {
  enum class Kind : uint8_t { linear, convolution, embedding, skip_connection };

  // Returns the size of a linear layer's input.
  int64_t input_count() const { return matrix.size(is_transposed ? 0 : 1); }
  // Whether it is a linear layer whose inputs make whole groups of kInt4Group.
  bool has_whole_groups() const;

  size_t node;  // Its index in the graph.
  Kind kind;
  // The names of two of the node's arguments. `input` is the activation, or an embedding's indices.
  std::string_view input;
  std::string_view weight = {};
  // The graph's value that is the weight. For bmm, it is the matrix that the argument repeats.
  Tensor matrix = {};
  bool is_transposed = false;  // Whether `matrix` is [in, out], and not [out, in].
  // If this is defined, the weight's columns are divided by it before quantizing, and activations are
  // multiplied by it. That gives an embedding's columns equal magnitudes, and a 4-bit layer's equal costs.
  Tensor column_scales = {};
  ValueRange input_range = {};  // observe_ranges() sets it.
  bool has_outliers = false;    // observe_outliers() sets it.
};

// What quantize_weight returns.
struct IntegerWeight {
  Tensor values = {};
  Tensor scales = {};
};

// The uses of one stored weight. They are quantized together or not at all.
struct Layer {
  // Whether any use, or the weight, lies in the module with that path or in one of its children.
  bool is_inside(const std::string& module) const;

  std::string name;
  // For each use of the weight, the path of its module and then the name of the weight.
  std::vector<std::string> paths;
  std::vector<WeightUse> uses;       // Skip connections come last.
  const Storage* storage = nullptr;  // That of the weight.
  // If these are defined, they were chosen on calibration data. Otherwise the weight is rounded by itself.
  IntegerWeight integers = {};
};

// Returns how the node at that index uses a weight, if it is a matmul, a convolution or a lookup. The weight
// may be any value of the graph.
std::optional<WeightUse> match_weight_use(const Graph& graph, size_t index, const ConstantValues& constants);

int64_t weight_bits(const Layer& layer, Scheme scheme);

// Returns the layers whose weights are constant, finite and floats of at most 32 bits. Depthwise convolutions
// are left out, as they have too few weights to gain.
std::vector<Layer> find_layers(const Exported& model);

// Returns the counterparts of those layers in the model's graph of training mode, with the same ranges. It
// returns nothing if that graph uses one of the weights in another way.
std::optional<std::vector<Layer>> same_layers_in_training(const Exported& model,
                                                          std::span<const Layer> layers);

// Whether the node is add.Tensor or add_.Tensor, whose operands are called `self` and `other`.
bool is_tensor_sum(const Node& node);
bool is_batch_norm(const Node& node);

// Whether `path` is `module` or one of its children. For example, "a.b.c" is inside "a.b", and "a.bc" is not.
inline bool is_inside(std::string_view path, std::string_view module) {
  return path.starts_with(module) && (path.size() == module.size() || path[module.size()] == '.');
}

}  // namespace taper::detail
