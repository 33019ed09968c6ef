// The mode under which operator calls become ONNX statements. ONNX's values never change, so a write gives
// the tensor's base a new one, and a view that is read afterwards is taken again.
#pragma once

#include <unordered_map>

#include "formats/onnx/mapping.h"
#include "graph/graph.h"

namespace taper::detail::onnx {

class Lowering : public Mode {
 public:
  Lowering();
  ~Lowering() override;

  // The one that lives on this thread.
  static Lowering& active();

  // A tensor or a number like `example`, with that value.
  Value define(const Value& example, const Name& name);
  // The same tensor, as the graph declares it.
  Value declare(const Value& declared, const Value& value);
  // Lowers the nodes, and returns the graph's outputs.
  Values run(const Graph& graph, const Values& inputs);
  // The present value of a tensor or a number.
  Name name_of(const Value& value);
  bool is_base(const Tensor& t) const;

  Builder builder;

 private:
  struct Cell {
    Name name = {};
    // Of a view: the call that takes it, and what its first argument was called when `name` was made.
    const Op* view = nullptr;
    Values arguments = {};
    Tensor example = {};
    std::string source = {};
    int64_t depth = 0;
  };

  void handle(const Op& op, std::span<const Value> arguments, Values& results) override;
  void run_node(const Node& node, const Values& arguments, Values& results);
  void lower(const Op& op, std::span<const Value> arguments, Values& results);
  Values examples_for(const Op& op, std::span<const Value> arguments) const;
  // Nothing if neither a mapping takes the call, nor are its arguments constants.
  std::optional<Names> compute(const Op& op, std::span<const Value> arguments, const Values& examples);
  std::optional<Names> fold(const Op& op, std::span<const Value> arguments);
  void assign(const Tensor& target, const Name& value);
  Name refuse(const Value& example, std::string_view reason = "");

  Graph symbols_;
  std::vector<std::shared_ptr<Cell>> cells_;  // By symbol.
  std::map<std::string, Scalar> numbers_;     // By name, so that refs see which sizes are equal.
  std::unordered_map<const Op*, const Mapping*> mappings_;
  std::vector<const Op*> callers_;  // The calls in progress, outermost first.
  const Node* node_ = nullptr;      // The model's, which is being lowered.
};

// The ONNX type of a tensor or a number.
DType dtype_of(const Value& value);
// Marks the sizes of the results that may differ from these examples' in a run.
void mark_varying_sizes(const Op& op, std::span<const Value> arguments, Values& results);
// The results of cond, while_loop or scan.
Names lower_control(const Node& node, const Values& arguments);

}  // namespace taper::detail::onnx
