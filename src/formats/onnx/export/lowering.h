// The mode under which operator calls become ONNX nodes. An ONNX value never changes, so a write gives the
// tensor's base a new value, and a view of that base is computed again when it is next read.
#pragma once

#include <unordered_map>

#include "formats/onnx/export/mapping.h"
#include "graph/graph.h"

namespace taper::detail::onnx {

class Lowering : public Mode {
 public:
  Lowering();
  ~Lowering() override;

  // Returns the lowering that is running on this thread.
  static Lowering& active();

  // Returns a new symbolic tensor or number like `example`, which stands for an ONNX value.
  Value define(const Value& example, const OnnxValue& name);
  // Returns `value` with the example and the dynamic sizes that the graph declares for it.
  Value declare(const Value& declared, const Value& value);
  // Lowers the nodes, and returns the graph's outputs.
  Values run(const Graph& graph, const Values& inputs);
  // Returns the ONNX value that a tensor or a number has now.
  OnnxValue onnx_value(const Value& value);
  bool is_base(const Tensor& t) const;

  Builder builder;

 private:
  // The present ONNX value of one symbol.
  struct SymbolValue {
    OnnxValue name = {};
    // The rest is set only for a view. It is the call that takes the view.
    const Op* view = nullptr;
    Values arguments = {};
    Tensor example = {};
    // The name that the viewed tensor had when `name` was computed. If that has changed, `name` is stale.
    std::string source = {};
    // How many views lie between this one and its base.
    int64_t depth = 0;
  };

  void handle(const Op& op, std::span<const Value> arguments, Values& results) override;
  void run_node(const Node& node, const Values& arguments, Values& results);
  void lower(const Op& op, std::span<const Value> arguments, Values& results);
  Values examples_for(const Op& op, std::span<const Value> arguments) const;
  // Computes a call by its mapping, or by constant folding. Returns nothing if neither applies.
  std::optional<OnnxValues> compute(const Op& op, std::span<const Value> arguments, const Values& examples);
  std::optional<OnnxValues> fold(const Op& op, std::span<const Value> arguments);
  // Gives a tensor a new value. For a view, the change is written back to the base.
  void assign(const Tensor& target, const OnnxValue& value);
  // Returns a placeholder that blames the node which is being lowered.
  OnnxValue refuse(const Value& example, std::string_view reason = "");

  Graph symbols_;
  std::vector<std::shared_ptr<SymbolValue>> values_;  // By symbol.
  std::map<std::string, Scalar> numbers_;             // By name, so that refs see which sizes are equal.
  std::unordered_map<const Op*, const Mapping*> mappings_;
  std::vector<const Op*> callers_;  // The calls in progress, outermost first.
  const Node* node_ = nullptr;      // The node of Taper's graph that is being lowered.
};

// Returns the dtype that a tensor or a number has in ONNX.
DType dtype_of(const Value& value);
// Marks each size of the results that may differ from the example's in a run.
void mark_varying_sizes(const Op& op, std::span<const Value> arguments, Values& results);
// Lowers a cond, while_loop or scan node, and returns its results.
OnnxValues lower_control(const Node& node, const Values& arguments);

}  // namespace taper::detail::onnx
