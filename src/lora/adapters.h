// Puts adapters into an exported model, and takes them out again.
//
// An adapter is two parameters and a few ordinary nodes after each call of its layer. They read the layer's
// float input, and leave the layer's own nodes as they are, so a quantized layer keeps its integer kernel:
//
//   h = linear(dropout(x), A) * scale
//   y = layer(x) + linear(h, B)
//
// The extra file taper/lora.json keeps the settings, so that a saved program can still merge and save its
// adapters. It is {"version": 1, "layers": {name: {"alpha", "dropout", "use_rslora"}}}.
#pragma once

#include <taper/lora.h>

#include "lora/layers.h"

namespace taper::lora {

struct Adapter {
  // What the product of B and A is multiplied by.
  double scale() const;

  Options options;
  Tensor down;  // A, which is [rank, inputs, kernel...], or [rank, entries] for an embedding.
  Tensor up;    // B, which is [outputs, rank, 1...], or [features, rank] for an embedding.
};

// By the names of their layers.
using Adapters = std::map<std::string, Adapter>;

// The names of an adapter's two parameters, which are PEFT's.
std::string down_name(const std::string& layer, LayerKind kind);
std::string up_name(const std::string& layer, LayerKind kind);

void check_options(const Options& options);
// Returns an adapter for the layer whose parameters are all zero.
Adapter zero_adapter(const BaseLayer& layer, const Options& options);
// Returns an adapter to start training from. One parameter is random and the other is zero, as in PEFT.
Adapter new_adapter(const BaseLayer& layer, const Options& options);

// Returns the adapters that the model has. Their tensors are the model's weights.
Adapters adapters_of(const Exported& model);

// The layers must be adaptable, and have no adapters yet.
void insert_adapters(Exported& model, const BaseLayers& layers, const Adapters& adapters);
void remove_adapters(Exported& model);

}  // namespace taper::lora
