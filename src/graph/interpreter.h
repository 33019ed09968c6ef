// Runs a graph node by node. Each value is released after its last use, so that the allocator can reuse its
// memory for a later one.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "graph/graph.h"

namespace taper::detail {

class Interpreter {
 public:
  explicit Interpreter(Graph graph);

  // The working memory of one run. It is empty again when the run returns, and can serve another.
  struct Frame {
    explicit Frame(const Graph& graph) : slots(graph.symbol_count()) {}

    Values slots;  // By symbol: the values that are alive.
    // These belong to the node that is running. They are kept here so that a node allocates no vector.
    Values arguments;
    Values results;
  };

  // Any number of threads may call this at once.
  Values run(std::span<const Value> inputs) const;
  // Calls `run_ahead` with the index of each node that it is about to run. That function may run the node and
  // some that follow in another way, such as by a plan. It returns the index of the first node that it left.
  Values run(std::span<const Value> inputs, Frame& frame, FunctionRef<size_t(size_t)> run_ahead) const;
  // Reads the node's arguments from the frame's slots, and leaves its results there.
  void run_node(size_t index, Frame& frame) const;
  const Graph& graph() const { return graph_; }

 private:
  // What the constructor works out about each node.
  struct PreparedNode {
    const Op* op;                   // The operator to call.
    std::vector<bool> is_constant;  // By argument.
    std::vector<Symbol> last_uses;  // The values to release after the node.
    std::vector<Interpreter> blocks;
  };

  // Puts `value` in the slot of `declared`. If that is pinned to another memory order, it stores a copy.
  void store(const Value& declared, Value value, Values& slots) const;
  static void run_control_flow(const Node& node, const PreparedNode& prepared, Values& inputs,
                               Values& results);

  Graph graph_;
  std::vector<PreparedNode> prepared_;
  std::vector<std::optional<Shape>> pinned_orders_;  // By symbol.
};

}  // namespace taper::detail
