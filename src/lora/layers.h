// Finds the layers of a model that can take an adapter, and the nodes that do each one's work.
//
// A layer is found by its matmul, convolution or lookup, and not by its class. So it makes no difference
// whether the export was decomposed or quantized, or whether the module is nn.Linear or GPT-2's Conv1D.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "quantization/adapter_modules.h"
#include "quantization/layers.h"

namespace taper::lora {

using namespace detail;

using LayerKind = WeightUse::Kind;

// One call of a layer in one graph.
struct Site {
  WeightUse use;
  Tensor input;          // What the layer reads, before any scaling or rounding that quantization added.
  Tensor column_scales;  // The graph's value for WeightUse::column_scales, if quantization added one.
  size_t last;           // The node that gives the result. Only column scales make it differ from use.node.
  bool is_detached;      // Whether the call is in a no_grad block.
};

struct BaseLayer {
  LayerKind kind;
  // The weight's shape, as [outputs, inputs, kernel...] or [entries, features], and its dtype as floats.
  Shape shape;
  DType dtype;
  size_t weight;  // The index of the stored weight, or of the first one that the layer computes its own from.
  bool is_stored = true;  // Whether the layer only transposes and dequantizes what is stored.
  bool is_stored_transposed = false;
  bool is_quantized = false;
  bool is_uncalled = false;  // Whether the parent uses the weight, as nn.MultiheadAttention uses out_proj's.
  std::string refusal = {};  // Why the layer cannot take an adapter, or empty.
  std::vector<Site> sites = {};
};

// By the names of their modules.
using BaseLayers = std::map<std::string, BaseLayer>;

// Returns the layers of model.graph.
BaseLayers find_base_layers(const Exported& model);
// Returns the layers that either mode runs. The sites are those of the first graph that has any.
BaseLayers find_base_layers_in_any_mode(Exported& model);

// Returns the names of all modules that have a node or a weight, and of their parents.
std::set<std::string> module_names(const Exported& model);
// Whether `name` is `target`, or ends in a dot and `target`.
bool matches_target(std::string_view name, std::string_view target);
// Returns the names of the layers that `targets` choose, as lora::add() describes. It throws if a target
// chooses nothing, or chooses a module that cannot take an adapter.
std::set<std::string> choose_layers(const Exported& model, const BaseLayers& layers,
                                    const std::vector<std::string>& targets);
// Returns the layer of that name, or throws if there is none that can take an adapter.
const BaseLayer& adaptable_layer(const BaseLayers& layers, const std::string& name);

// "a.b" and "c" for "a.b.c". A name without a dot has the parent "".
std::string parent_of(std::string_view name);
std::string leaf_of(std::string_view name);

// Returns the index of the weight with that name, if there is one.
std::optional<size_t> find_weight(const Exported& model, std::string_view name);

}  // namespace taper::lora
