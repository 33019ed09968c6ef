// An exported model as its file holds it. No pass changes its graph or its weights.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "graph/graph.h"
#include "graph/signature.h"

namespace taper::detail {

// Any tensor that the model holds.
struct Weight {
  // Parameters and buffers make up the state dict. A transient buffer was registered with persistent=False,
  // and a constant is a plain tensor attribute or a literal.
  enum class Kind : uint8_t { parameter, buffer, transient_buffer, constant };

  // Whether it requires grad in a program that is loaded with `trainable`.
  bool is_trainable() const { return kind == Kind::parameter && !is_frozen && !is_integral(tensor.dtype()); }

  std::string name;
  Kind kind;
  Tensor tensor;
  bool is_frozen = false;  // Whether the file records that this parameter does not require grad.
};

// A weight that a .taper file stores only in packed form. Several weights may be packed into one tensor.
struct Tiling {
  Tensor weight;
  Tensor packed;    // What pack_weight or pack_words made.
  int64_t first;    // The output channel of `packed` at which this weight starts.
  int64_t outputs;  // The number of output channels in all of `packed`.
};

// The weights and inputs whose gradients would be wrong, because the export lost something that they need.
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

// One module of the model's tree.
struct ModuleRecord {
  std::string path;  // Such as "layer1.0.conv1". The root's is empty.
  std::string type;  // Such as "torch.nn.modules.conv.Conv2d". It is empty if the export did not record it.
};

// One call of a module. The caller need not be the module's parent in the tree.
struct ModuleCall {
  std::string path;
  int32_t caller = -1;  // The index of an earlier call, or -1 for the root.
};

struct Exported {
  // The graph's inputs are the weights, and then those of the signature's inputs that are not constants.
  Graph graph;
  std::vector<Weight> weights;
  Signature signature;
  LostGradients lost_gradients;

  // The modules in the order of named_modules(), and their calls in both graphs. Either list may be
  // incomplete, and runtime/modules/module_tree.h adds what the names of weights and nodes imply.
  std::vector<ModuleRecord> modules;
  std::vector<ModuleCall> calls;

  bool is_training = false;  // The mode in which `graph` was exported.
  // If there is no training graph, the other mode is made by setting the flags of dropout and batch norm.
  std::optional<TrainingGraph> training;
  std::string training_refusal;  // Why training would differ from PyTorch's, or empty if it would not.
  // The user's choice to allow training and gradients in spite of `training_refusal` and `lost_gradients`.
  bool approximate_training = false;

  std::set<std::string> operators;  // Every operator that the file names.
  // The operators that this build lacks. The graph leaves out their nodes, and cannot run if there are any.
  std::set<std::string> missing_operators;
  std::vector<std::string> warnings;
  std::map<std::string, std::string> extra_files;
  Bytes sample_inputs;  // A nested .pt file, or empty.
  std::string torch_version;
  bool lacks_checksums = false;

  // What is needed to save the model as a .pt2 archive again. `archive` is empty once the graph has been
  // edited, and so differs from the archive's.
  Bytes archive;
  // For each storage, the name of the archive's entry that holds it. In older archives that entry is itself
  // an archive, and the second name is of the entry inside it.
  std::map<const Storage*, std::pair<std::string, std::string>> payloads;
  // If this is not 0, `archive` is deflated, and the entries that held the storages are empty.
  int64_t deflated_archive_size = 0;

  // The rest is what a .taper file adds.
  std::optional<bool> starts_training;  // The mode in which the program was saved.
  std::set<std::string> in_other_mode;  // The modules that were then in the other mode.
  std::optional<DType> precision;       // The autocast dtype with which it was saved.
  std::optional<Graph> optimized;       // The cached graph for that mode and precision, if it suits this CPU.
  std::set<std::string> optimized_operators;  // The operators of the cached graph, even if it does not.
  // These weights have no values until adopt_tilings() takes them. The optimized graph does not read them.
  std::vector<Tiling> tilings;
};

inline TensorList weights_of(const Exported& model) {
  TensorList tensors;
  for (const Weight& weight : model.weights) tensors.push_back(weight.tensor);
  return tensors;
}

}  // namespace taper::detail
