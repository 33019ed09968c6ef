// The tree of a model's modules, with what the model's graphs tell about each.
#pragma once

#include "runtime/modules/call_graph.h"

namespace taper::detail {

struct TreeModule {
  std::string path;
  std::string type;  // As in ModuleRecord.
  // The class of torch.nn that the module is, or is known to derive from, such as "Conv2d". It may be empty.
  std::string layer;
  size_t parent = 0;
  std::vector<size_t> children = {};
  std::vector<size_t> weights = {};  // Its own parameters and buffers, as indices of the model's weights.
  // A module that the model holds under several names has an entry for each. This is the one that stands for
  // them all.
  size_t canonical = 0;

  bool is_called = false;         // Whether a call of it left nodes in the graph of either mode.
  bool has_called_parts = false;  // Whether that is true of a module inside it.
  bool has_weights = false;       // Whether it, or a module inside it, has any.
  bool is_in_block = false;       // Whether it is called inside control flow.
  bool has_modes = false;         // Whether its own work differs between training and eval mode.

  // Whether it is one of PyTorch's layers with nothing inside it.
  bool is_leaf_layer() const;
  // A module that returns its argument leaves no node, and neither does one that is never called.
  bool leaves_no_trace() const { return !is_called && !has_called_parts && !has_weights && !is_in_block; }
};

class ModuleTree {
 public:
  // The model must outlive the tree.
  explicit ModuleTree(const Exported& exported);

  // The index of the module with this path. The root's is 0.
  std::optional<size_t> find(const std::string& path) const;
  const CallGraph& main_graph() const { return graphs_[0]; }
  // The first call of a module, and the graph that it is in. The graph is null if the module has no call.
  std::pair<const CallGraph*, size_t> first_call_of(size_t module) const;

  const Exported& model;
  std::vector<TreeModule> modules;  // A parent comes before its children.
  // For each weight, the first weight that is tied to it, which may be itself.
  std::vector<size_t> first_tied;
  // For each weight, whether another layer than its owner uses it as its own.
  std::vector<bool> is_borrowed;

 private:
  size_t add(const std::string& path);
  void read_calls(const CallGraph& source);
  void find_modules_in_blocks(const Graph& graph, const std::string* outer);
  void find_modes();
  void find_borrowed_weights(const CallGraph& source);
  void find_shared_modules();
  bool merge(size_t alias, size_t original, bool is_trial);

  std::map<std::string, size_t> indices_;
  std::vector<CallGraph> graphs_;  // The main graph, and that of training mode if there is one.
};

}  // namespace taper::detail
