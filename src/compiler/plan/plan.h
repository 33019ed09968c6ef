// A plan runs consecutive nodes of a graph at one set of input sizes, as kernel calls whose arguments are
// bound in advance, with all intermediate values in one arena.
//
// A plan ends at the end of the graph, or before the first node that cannot be traced: control flow, a node
// whose result's size depends on data, or a node that fails. The interpreter runs that node, and another plan
// follows.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "compiler/plan/bands.h"
#include "compiler/plan/read_ahead.h"
#include "core/dispatch/output_ready.h"
#include "graph/interpreter.h"

namespace taper::detail {

class Plan {
 public:
  // Plans from node `first` on. `slots` holds, by symbol, the values that are alive before that node. With
  // `from_examples` they are meta tensors, and the plan can be examined but not run.
  Plan(const Interpreter& interpreter, size_t first, const Values& slots, bool from_examples = false);

  // Whether this plan starts at node `first`, and was made for values with these shapes, strides and numbers.
  bool suits(size_t first, const Values& slots) const;
  // Leaves in `slots` the values that are alive before node end(). Only one thread at a time may run a plan.
  void run(Values& slots, Buffer& arena, const OutputReadyCallback* on_ready);
  // Works out after which call each output of the graph is complete. Until then, run() reports none as ready.
  void find_early_outputs(const Graph& graph);

  // The index of the first node that the plan does not cover.
  size_t end() const { return end_; }
  const std::vector<Call>& calls() const { return trace_.calls; }
  const std::vector<BandChain>& chains() const { return chains_; }
  int64_t arena_bytes() const { return arena_bytes_; }
  // An estimate of the memory that the plan itself holds, including its folded constants.
  int64_t bytes() const { return bytes_; }

 private:
  // A value of the graph that enters or leaves the plan.
  struct Port {
    Symbol symbol;
    Value value;  // A number, or a traced tensor.
  };

  // A region that outlives a run, with its storage for the run in progress.
  struct OutputBuffer {
    Region* region;
    std::shared_ptr<Storage> storage = {};
    bool is_late = false;  // Whether `late_outputs_` has it.
  };

  // A large input or output, with the last call that reads it or the first call that writes it.
  struct Turnover {
    size_t call;
    size_t position;  // In `inputs_` or in `output_buffers_`.
  };

  // An output of the graph that is complete before the plan ends.
  struct EarlyOutput {
    size_t call;    // The last call that touches it.
    size_t output;  // Its position among the graph's outputs.
    size_t port;    // Its position in `outputs_`.
  };

  // Making the plan.
  void record(const Interpreter& interpreter, const Values& slots, bool from_examples);
  void add_input(Symbol symbol, const Value& live, bool is_example, Values& traced);
  void find_turnovers();
  int64_t estimate_bytes() const;

  // Running it.

  // Gives each region its address. It returns the writes to the plan's inputs, which have then begun.
  std::vector<Write> bind(const Values& slots, std::byte* arena);
  void allocate_output(OutputBuffer& buffer) const;
  void run_calls(Values& slots, const OutputReadyCallback* on_ready);
  // For PlanRun::addresses.
  std::vector<std::byte*> replay_addresses(std::byte* arena) const;
  void hand_over(const EarlyOutput& ready, const Values& slots, const OutputReadyCallback& on_ready);
  // The real value, in this run, of a traced one.
  Value result_of(const Value& traced, const Values& slots) const;

  size_t first_;
  size_t end_;
  Trace trace_;
  std::vector<BandChain> chains_;  // In the order of the calls.
  ReadAhead read_ahead_;
  std::vector<Port> inputs_;
  std::vector<bool> is_input_written_;
  std::vector<Symbol> released_inputs_;  // The inputs whose last use is in this plan.
  std::vector<Port> outputs_;
  std::vector<OutputBuffer> output_buffers_;
  // A run drops these inputs after their last use, and allocates these outputs only before their first, so
  // that the gradients of a backward pass can take the memory of its activations. Both are in the order of
  // the calls.
  std::vector<Turnover> early_inputs_;
  std::vector<Turnover> late_outputs_;
  std::optional<std::vector<EarlyOutput>> early_outputs_;  // In the order of the calls.
  int64_t arena_bytes_ = 0;
  int64_t bytes_ = 0;
  const std::byte* bound_arena_ = nullptr;  // The arena that the inner regions point into now.
  Values ignored_;                          // For Call::run().
  Device device_ = dispatch_state().device;
  std::shared_ptr<void> backend_data_;
};

}  // namespace taper::detail
