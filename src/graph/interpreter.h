// Runs a graph node by node. Each value is released after its last use, and the allocator hands its
// buffer to the next one.
#pragma once

#include "graph/graph.h"

namespace taper::detail {

class Interpreter {
 public:
  explicit Interpreter(Graph graph);

  // What one run works in. Its slots are empty again when a run returns.
  struct Frame {
    explicit Frame(const Graph& graph) : slots(graph.symbol_count()) {}
    Values slots, arguments, results;
  };

  // Any number of threads may call it at once.
  Values run(std::span<const Value> inputs) const;
  // Before each node, `shortcut` may run it and some after it in another way. It returns the first that it
  // left.
  Values run(std::span<const Value> inputs, Frame& frame, FunctionRef<size_t(size_t)> shortcut) const;
  void run_node(size_t index, Frame& frame) const;
  const Graph& graph() const { return graph_; }

 private:
  struct Prepared {
    const Op* op;
    std::vector<bool> constant;  // By input.
    std::vector<Symbol> last_uses;
    std::vector<Interpreter> blocks;
  };

  void store(const Value& declared, Value value, Values& slots) const;
  static void run_control(const Node& node, const Prepared& prepared, Values& inputs, Values& results);

  Graph graph_;
  std::vector<Prepared> prepared_;
  std::vector<std::optional<Shape>> orders_;  // Of the pinned values, by symbol.
};

}  // namespace taper::detail
