// The tape: each tracked tensor points to the step that made it, and each step to those of its inputs.
#pragma once

#include "base/mutex.h"
#include "core/dispatch/op.h"
#include "core/dispatch/output_ready.h"
#include "core/source_info.h"

namespace taper::detail {

class Backward;

// One output of a step. With no step, it takes no gradient.
struct Edge {
  bool operator==(const Edge&) const = default;

  std::shared_ptr<Backward> node;
  size_t index = 0;
};

struct Hook {
  size_t index;                                   // Of the output.
  std::function<Tensor(const Tensor&)> function;  // Empty once it is removed.
};

class Leaf;

// A step of the backward pass.
class Backward {
 public:
  Backward();
  Backward(const Backward&) = delete;
  Backward& operator=(const Backward&) = delete;
  virtual ~Backward() = default;

  // From a gradient for each output, of which some may be undefined, to one for each input that `needs` it.
  virtual TensorList apply(TensorList grads, const std::vector<bool>& needs,
                           const std::shared_ptr<Backward>& self) = 0;
  // The same, for a step that is long enough to give some gradients early.
  virtual TensorList apply_early(TensorList grads, const std::vector<bool>& needs,
                                 const std::shared_ptr<Backward>& self,
                                 const OutputReadyCallback* /*early*/) {
    return apply(std::move(grads), needs, self);
  }
  // Frees what was saved.
  virtual void release() {}
  virtual std::string name() const = 0;
  virtual bool is_leaf() const { return false; }
  // Where the whole gradient of an output can be seen, if not here: a step may stand for many.
  virtual Edge inner_edge(size_t /*index*/, const std::shared_ptr<Backward>& /*self*/) { return {}; }

  std::vector<Edge> inputs;
  TensorList outputs;  // Without data. Undefined where there is no gradient.
  uint64_t sequence;   // In the order in which steps were made.
  std::vector<std::shared_ptr<Hook>> hooks;
  std::vector<std::pair<size_t, std::weak_ptr<Leaf>>> retained;  // Outputs that keep their gradient.
  std::string origin;  // Where in the user's code it was made, under anomaly detection.
  SourceInfos places;  // Of the node that made it, if one did.
  Backward* next_to_dispose = nullptr;
};

// Where a gradient is added up.
class Leaf : public Backward {
 public:
  TensorList apply(TensorList grads, const std::vector<bool>& needs,
                   const std::shared_ptr<Backward>& self) override;
  std::string name() const override { return "AccumulateGrad"; }
  bool is_leaf() const override { return true; }

  // It is called after each addition, for as long as it lives, and told whether that made the gradient.
  using Listener = std::function<void(bool is_new)>;
  void listen(const std::shared_ptr<Listener>& listener);

  Mutex mutex;
  Tensor grad;
  std::vector<std::weak_ptr<Listener>> listeners;

 private:
  bool add(Tensor added);
};

// Whether this thread is in a backward pass, and in one that adds to the gradient of every leaf.
bool is_in_backward();
bool reaches_all_leaves();
// Has the thread's outermost backward pass call that at its end, or when an exception ends it.
void after_backward(std::function<void(bool has_succeeded)> callback);

struct Variable : Tracking {
  Edge edge;
  Edge base_edge;              // Of a view: its base's, when `edge` was made.
  std::shared_ptr<Leaf> leaf;  // A leaf's own step, or where another tensor keeps its gradient.
  bool anchored = false;       // A program reads this memory, so the tensor cannot be given other memory.
};

// Deletes steps in a loop, however long the chain that the first one holds.
void dispose(Backward* node) noexcept;
template <class T, class... Arguments>
std::shared_ptr<T> make_step(Arguments&&... arguments) {
  return std::shared_ptr<T>(new T(std::forward<Arguments>(arguments)...), dispose);
}

// Made on first use.
Variable& variable_of(const Tensor& t);
// The step of a leaf, or the place for another tensor's gradient.
const std::shared_ptr<Leaf>& leaf_of(const Tensor& t);
Edge edge_of(const Tensor& t);
// The same for what watches or asks for the gradient of `t`.
Edge watched_edge(const Tensor& t);
void set_history(const Tensor& t, Edge edge);
// The same elements, with that history.
Tensor with_history(const Tensor& t, Edge edge);
// The shape, strides and type of `t`, without its memory.
Tensor outline(const Tensor& t);
// A view and its base may differ in being complex, so both are seen as real.
Tensor as_real(const Tensor& t);

// Refuses a write to a leaf that requires grad.
void check_writable(const Tensor& t);
// Gives a tensor that was written, and its base if it is a view, the history of the new values.
void rebase(const Tensor& t, const Edge& edge);

// The step for a call of `op`, which has yet to get its outputs.
std::shared_ptr<Backward> make_operator_step(const Op& op, std::span<const Value> arguments);

// Gives `t` other memory, as assigning to `data` does in Python.
void set_data(const Tensor& t, const Tensor& data);

// Says where the user's code is, for anomaly detection. A front end may set it, before any other thread runs.
extern std::string (*describe_caller)();

}  // namespace taper::detail
