// An exported model as its file holds it. No pass changes its graph or its weights.
#pragma once

#include <functional>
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

struct Exported {
  // Its inputs are the weights, then the signature's inputs that are not constants.
  Graph graph;
  std::vector<Weight> weights;
  Signature signature;

  // The graph leaves out the nodes of missing operators, and cannot run if there are any.
  std::set<std::string> operators, missing_operators;
  std::vector<std::string> warnings;
  std::map<std::string, std::string> extra_files;
  Bytes sample_inputs;  // A nested .pt file, or nothing.
  std::string torch_version;
  bool is_training = false, is_decomposed = false, has_stochastic_depth = false, lacks_checksums = false;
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
  // If it is set, some weights have no values until it is called. The optimized graph does not read those.
  std::function<void()> restore_weights;
};

}  // namespace taper::detail
