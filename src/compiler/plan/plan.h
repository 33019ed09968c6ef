// The bound calls for a stretch of a graph, at one set of input sizes. The stretch ends at the graph's end,
// or before a node that needs data to know its result's size, is control flow, or fails.
#pragma once

#include "compiler/plan/trace.h"
#include "core/dispatch/output_ready.h"
#include "graph/interpreter.h"

namespace taper::detail {

class Plan {
 public:
  // `slots` holds the values that are alive before node `first`. With `examples` they have no data, and
  // the plan can only be read.
  Plan(const Interpreter& interpreter, size_t first, const Values& slots, bool examples = false);

  bool suits(size_t first, const Values& slots) const;
  // Leaves in `slots` what is alive before node end(). One thread at a time may run a plan.
  void run(Values& slots, Buffer& arena, const OutputReadyCallback* early);
  // After which call each of the graph's outputs can be handed over. Until this is called, none is.
  void find_early_outputs(const Graph& graph);

  size_t end() const { return end_; }
  const std::vector<Call>& calls() const { return trace_.calls; }
  int64_t arena_bytes() const { return arena_bytes_; }
  // About what the plan itself takes up.
  int64_t bytes() const { return bytes_; }

 private:
  struct Port {
    Symbol symbol;
    Value value;  // A number, or a traced tensor.
  };

  struct Early {
    size_t call, output, port;
  };

  // Returns the writes to its inputs, which have then begun.
  std::vector<Write> bind(const Values& slots, std::byte* arena);
  void run_calls(const Values& slots, const OutputReadyCallback* early);
  // For PlanRun::addresses.
  std::vector<std::byte*> replay_addresses(std::byte* arena) const;
  void hand_over(const Early& ready, const Values& slots, const OutputReadyCallback& early);
  void record(const Interpreter& interpreter, const Values& slots, bool examples);
  void add_input(Symbol symbol, const Value& live, bool is_example, Values& traced);
  Value result_of(const Value& traced, const Values& slots) const;

  size_t first_, end_;
  Trace trace_;
  std::vector<Port> inputs_, outputs_;
  std::vector<Symbol> released_;
  // The regions that outlive a run, each with the storage of the run in progress.
  std::vector<std::pair<Region*, std::shared_ptr<Storage>>> fresh_;
  std::optional<std::vector<Early>> early_;  // In the order of the calls.
  std::vector<bool> written_;                // By input.
  int64_t arena_bytes_ = 0, bytes_ = 0;
  const std::byte* bound_to_ = nullptr;
  Values ignored_;
  Device device_ = dispatch_state().device;
  std::shared_ptr<void> backend_data_;
};

}  // namespace taper::detail
