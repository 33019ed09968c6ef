// What a front end tells the runtime about the tree of modules that it shows for a program.
//
// Python and C++ each show a program as a tree of their own ordinary modules. A module of that tree which
// stands for one of the model's is a part. The user changes the tree as any other, and before each use the
// runtime compares it with the model's. So there is no change that the runtime could miss.
#pragma once

#include "graph/exported.h"

namespace taper::detail {

// The present state of one module.
struct FrontModule {
  std::string name;  // Within its parent.
  void* object;      // The front end's own module.
  // If it is a part of this program, its index in the ModuleTree.
  std::optional<size_t> part = {};
  bool training = false;
  bool has_hooks = false;
  // Whether it is a part that no longer runs the graph's nodes, as after a change of a layer's options.
  bool is_altered = false;
  std::vector<Weight> tensors = {};  // Its own, by their names within it.
  std::vector<FrontModule> children = {};
};

struct FrontTree {
  FrontModule root;
  std::shared_ptr<void> owner;  // It keeps the objects alive.
};

class Front {
 public:
  Front() = default;
  Front(const Front&) = delete;
  Front& operator=(const Front&) = delete;
  virtual ~Front() = default;

  // Returns nothing if the program's tree no longer exists.
  virtual std::optional<FrontTree> describe() const = 0;
  // Sets the mode of the whole tree.
  virtual void train(bool mode) const = 0;
  // Brings the parts up to date, after the program has been given an edited model.
  // With `absorbs_changes` that model holds the user's changes, and the user's own modules give way to parts.
  virtual void refresh(bool absorbs_changes) const = 0;

  // Calls a module with its hooks, and returns the tensors among its results.
  virtual TensorList call(const FrontModule& module, const TensorList& arguments) const = 0;
  // Sets the mode of one module, and not of those inside it.
  virtual void set_training(const FrontModule& module, bool training) const = 0;
  // Returns the module's class as in ModuleRecord, with PyTorch's name for a built-in layer.
  virtual std::string type_of(const FrontModule& module) const = 0;
  // While the result lives, `listener` is called with true as each call of the module begins, and with false
  // as it ends.
  virtual std::shared_ptr<void> watch(const FrontModule& module,
                                      std::function<void(bool)> listener) const = 0;
};

// Calls `body` with the path of each module, starting with `module` itself, whose path is `path`.
void for_front_modules(const FrontModule& module, const std::string& path,
                       FunctionRef<void(const FrontModule&, const std::string&)> body);
// Returns the parameters and buffers of the module and of those inside it, by their paths.
std::vector<Weight> named_weights_of(const FrontModule& module);

// While it lives, the module and all inside it are in one mode.
class ModeScope {
 public:
  ModeScope(const Front& front, const FrontModule& module, bool training);
  ModeScope(const ModeScope&) = delete;
  ModeScope& operator=(const ModeScope&) = delete;
  ~ModeScope();

 private:
  const Front& front_;
  std::vector<const FrontModule*> switched_;
};

}  // namespace taper::detail
