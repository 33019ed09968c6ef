// An exported model as its file holds it. No pass changes its graph or its weights.
#pragma once

#include <map>
#include <set>

#include "graph/graph.h"
#include "graph/signature.h"

namespace taper::detail {

struct Weight {
  // The first two make up the state dict.
  enum class Kind : uint8_t { parameter, buffer, transient_buffer, constant };

  std::string name;
  Kind kind;
  Tensor tensor;
};

// A weight that lies in rows [first, first + its size) of what pack_weight or pack_words made.
struct Tiling {
  Tensor weight, packed;
  int64_t first, outputs;
};

// The weights and inputs whose gradients through a graph would not be the model's own, and why.
struct LostGradients {
  std::set<std::string> names;
  std::string reason;
};

// The model as it was exported in training mode. Its inputs are those of the main graph.
struct TrainingGraph {
  Graph graph;
  Signature signature;
  LostGradients lost_gradients;
};

struct Exported {
  // Its inputs are the weights, then the signature's inputs that are not constants.
  Graph graph;
  std::vector<Weight> weights;
  Signature signature;
  LostGradients lost_gradients;

  bool is_training = false;  // The mode of `graph`.
  // Without this, the other mode is made by setting the flags of dropout and batch norm in `graph`.
  std::optional<TrainingGraph> training;
  std::string training_refusal;       // Why training would not be the model's own, or nothing.
  bool approximate_training = false;  // The caller's choice, which lifts that and the refusal of gradients.

  // The graph leaves out the nodes of missing operators, and cannot run if there are any.
  std::set<std::string> operators, missing_operators;
  std::vector<std::string> warnings;
  std::map<std::string, std::string> extra_files;
  Bytes sample_inputs;  // A nested .pt file, or nothing.
  std::string torch_version;
  bool lacks_checksums = false;
  // For saving: the file, and the entry that holds each storage. In an older one that is an archive itself,
  // and the second name is of an entry in it.
  Bytes archive;
  std::map<const Storage*, std::pair<std::string, std::string>> payloads;
  int64_t deflated_archive_size = 0;  // If it is not 0, `archive` is deflated and its payloads are empty.

  // The rest is what a .taper file adds.
  std::optional<bool> starts_training;
  std::optional<DType> precision;             // Of autocast.
  std::optional<Graph> optimized;             // For that mode and precision.
  std::set<std::string> optimized_operators;  // Of the file's, whichever CPU that is for.
  // These weights have no values until a WeightStore unpacks them. The optimized graph does not read them.
  std::vector<Tiling> tilings;
};

inline TensorList weights_of(const Exported& model) {
  TensorList tensors;
  for (const Weight& weight : model.weights) tensors.push_back(weight.tensor);
  return tensors;
}

}  // namespace taper::detail
