// The autograd graph, or tape. Each tensor that requires grad points to the backward node of the operator
// that made it, and each node points to the nodes of that operator's inputs. A tensor's history is that edge.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "base/mutex.h"
#include "core/dispatch/op.h"
#include "core/dispatch/output_ready.h"
#include "core/dispatch/transform_hooks.h"
#include "core/source_info.h"

namespace taper::detail {

class BackwardNode;
class AccumulateGrad;

// Names one output of the forward call that `node` differentiates. Without a node, no gradient is wanted.
struct Edge {
  bool operator==(const Edge&) const = default;

  std::shared_ptr<BackwardNode> node;
  size_t index = 0;
};

// A user's function that sees, and may replace, the gradient of output `index`.
struct Hook {
  size_t index;
  std::function<Tensor(const Tensor&)> function;  // Empty once the hook is removed.
};

// A node of the backward pass, like PyTorch's grad_fn. "Inputs" and "outputs" are those of the forward call.
class BackwardNode {
 public:
  BackwardNode();
  BackwardNode(const BackwardNode&) = delete;
  BackwardNode& operator=(const BackwardNode&) = delete;
  virtual ~BackwardNode() = default;

  // Takes a gradient for each output, of which some may be undefined. Returns one for each input, which may
  // be left undefined where `needs` is false. `self` is this node.
  virtual TensorList apply(TensorList grads, const std::vector<bool>& needs,
                           const std::shared_ptr<BackwardNode>& self) = 0;
  // Like apply(). A long-running node overrides this to hand some gradients to `early` as they are finished.
  virtual TensorList apply_early(TensorList grads, const std::vector<bool>& needs,
                                 const std::shared_ptr<BackwardNode>& self,
                                 const OutputReadyCallback* /*early*/) {
    return apply(std::move(grads), needs, self);
  }
  // Says that release() will follow the next apply(), which may therefore free saved tensors as it goes.
  virtual void expect_release() {}
  // Frees the saved tensors.
  virtual void release() {}
  virtual std::string name() const = 0;
  virtual bool is_leaf() const { return false; }
  // A node that stands for a whole graph may itself read one of its outputs, and then only part of that
  // output's gradient arrives from outside. It returns an edge that gets all of the gradient.
  virtual Edge inner_edge(size_t /*index*/, const std::shared_ptr<BackwardNode>& /*self*/) { return {}; }

  std::vector<Edge> inputs;
  // The outputs' shapes and types, without data. An entry is undefined if that output has no gradient.
  TensorList outputs;
  // Nodes are numbered as they are created, and the backward pass runs the newest first.
  uint64_t sequence;
  std::vector<std::shared_ptr<Hook>> hooks;
  // For retain_grad(): an output's index, and where its gradient is kept.
  std::vector<std::pair<size_t, std::weak_ptr<AccumulateGrad>>> retained;
  // Under anomaly detection, the user's stack when the node was created.
  std::string origin;
  // The source of the graph node whose call created this node, if there was one.
  SourceInfos sources;
  // Links the list that dispose() works through.
  BackwardNode* next_to_dispose = nullptr;
};

// The node that accumulates a tensor's `grad`.
class AccumulateGrad : public BackwardNode {
 public:
  TensorList apply(TensorList grads, const std::vector<bool>& needs,
                   const std::shared_ptr<BackwardNode>& self) override;
  std::string name() const override { return "AccumulateGrad"; }
  bool is_leaf() const override { return true; }

  // A listener is called after each accumulation, for as long as its owner keeps it alive. `is_new` says that
  // there was no gradient before. Data parallelism uses this to start its reductions.
  using Listener = std::function<void(bool is_new)>;
  void listen(const std::shared_ptr<Listener>& listener);

  Mutex mutex;  // Guards `grad`.
  Tensor grad;
  std::vector<std::weak_ptr<Listener>> listeners;

 private:
  // Returns whether there was no gradient before.
  bool accumulate(Tensor added);
};

bool is_in_backward();
// Whether this thread's backward pass accumulates into every leaf, as it does unless it was given `inputs`.
bool reaches_all_leaves();
// Registers a callback for the end of this thread's outermost backward pass. It also runs if the pass throws.
void after_backward(std::function<void(bool has_succeeded)> callback);

// What autograd keeps for a tensor.
struct AutogradMeta : Tracking {
  Edge edge;
  // For a view: its base's edge at the time `edge` was set. If the two no longer match, the base has been
  // written since, and the view's history must be derived again.
  Edge base_edge;
  // Holds the `grad` of a leaf, or of another tensor after retain_grad().
  std::shared_ptr<AccumulateGrad> leaf;
  // A program reads this tensor's memory, so set_data() must not replace that memory.
  bool anchored = false;
};

// The deleter of all nodes. It frees a chain in a loop, since recursion would overflow the stack on a long
// one.
void dispose(BackwardNode* node) noexcept;
template <class T, class... Arguments>
std::shared_ptr<T> make_backward_node(Arguments&&... arguments) {
  return std::shared_ptr<T>(new T(std::forward<Arguments>(arguments)...), dispose);
}

// These two create what they return on first use.
AutogradMeta& variable_of(const Tensor& t);
const std::shared_ptr<AccumulateGrad>& leaf_of(const Tensor& t);

// The history of `t`, which is empty unless `t` requires grad.
Edge edge_of(const Tensor& t);
// Like edge_of(), for a caller that must see all of the gradient of `t`. See BackwardNode::inner_edge().
Edge watched_edge(const Tensor& t);
void set_history(const Tensor& t, Edge edge);
// Another handle to the elements of `t`, with the given history.
Tensor with_history(const Tensor& t, Edge edge);
// The shape, strides, type and device of `t`, without its memory.
Tensor outline(const Tensor& t);
// Views a complex tensor as pairs of reals. A view and its base may differ in being complex, so offsets
// between the two are counted in reals.
Tensor as_real(const Tensor& t);

// Raises an Error if `t` is a leaf that requires grad, or a view of one.
void check_writable(const Tensor& t);
// After an in-place write to `t`, makes `edge` its history. If `t` is a view, its base gets a new history
// too.
void rebase(const Tensor& t, const Edge& edge);

// Creates the node for a call of `op`. The caller fills in its `outputs`.
std::shared_ptr<BackwardNode> make_operator_node(const Op& op, std::span<const Value> arguments);

// Runs an in-place or `out` variant as its functional operator and a copy. Every tape that saves the old
// value of the target meanwhile saves a copy of it.
void call_overwriting(const Op& op, std::span<const Value> arguments, Values& results);

// The backward pass itself. If it `accumulates`, it adds to the `grad` of the inputs, or of all leaves.
// Otherwise it returns the inputs' gradients.
TensorList run_backward_pass(const TensorList& outputs, const TensorList& inputs,
                             const autograd::Options& options, bool accumulates);

// Points `t` at the memory of `data`, as assigning to `t.data` does in Python.
void set_data(const Tensor& t, const Tensor& data);

// Returns the user's stack, for anomaly detection. A front end may set it before it starts other threads.
extern std::string (*describe_caller)();

}  // namespace taper::detail
